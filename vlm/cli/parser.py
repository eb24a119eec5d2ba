"""An argument parser with vLLM's spelling rules."""

import argparse
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NoReturn

from vlm.cli import values
from vlm.config import refuse_all
from vlm.errors import ConfigError

# A question that begins with a dash, or a negative number, is not a flag.
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?:=(?P<value>.*))?", re.DOTALL)
_UNKNOWN = "--unknown-flag"


class MergeObjects(argparse.Action):
    """Repeats of a JSON flag add up, so that `--x.a 1 --x.b 2` sets both keys."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest, None), value))


class FlagParser(argparse.ArgumentParser):
    """Raises ConfigError where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.refusals: dict[str, str] = {}
        """Flags that are refused by name: a pattern for the name, and the reason to give."""

    def has_flag(self, name: str) -> bool:
        return name in self._option_string_actions

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """The error names every flag that is unknown or has a bad value."""
        problems: list[str] = []
        argv = list(self._normalised(argv, problems))
        try:
            args = self._parse(argv, argparse.Namespace())
        except ConfigError as error:
            # What an unknown flag leaves over is no second mistake, and may be a secret.
            refuse_all([*problems, *self._bad_values(argv)] or [str(error)])
        refuse_all(problems)
        if path := getattr(args, "config", None):
            # A flag that may be repeated would otherwise add to the file's list.
            lists = {k: v for k, v in vars(args).items() if isinstance(v, list) and v != self.get_default(k)}
            args = self._parse(argv, self._parse_config_file(path))
            vars(args).update(lists)
        return args

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def _parse(self, argv: list[str], defaults: argparse.Namespace) -> argparse.Namespace:
        # Only the intermixed parser takes positionals on both sides of a flag, and only the plain one honours `--`.
        return (self.parse_args if "--" in argv else self.parse_intermixed_args)(argv, defaults)

    def _bad_values(self, argv: list[str]) -> Iterator[str]:
        """argparse stops at the first, so each flag is tried alone with the words that follow it."""
        argv = argv[: argv.index("--")] if "--" in argv else argv
        starts = [index for index, word in enumerate(argv) if _FLAG.fullmatch(word) and word not in ("-h", "--help")]
        for start, end in pairwise([*starts, len(argv)]):
            try:
                self.parse_known_args(argv[start:end])
            except ConfigError as error:
                if str(error).startswith("argument -"):
                    yield str(error)

    def _parse_config_file(self, path: str) -> argparse.Namespace:
        from vlm.cli.config_file import read_settings  # imports yaml, which most runs do not need

        args, problems = argparse.Namespace(), []
        for line, name, texts in read_settings(path):
            try:
                found: list[str] = []
                words = list(self._normalised(self._as_flags(name, texts), found))
                refuse_all(found)
                self.parse_args(words, args)
            except (ConfigError, argparse.ArgumentTypeError) as error:
                problems.append(f"{path}, line {line}: {error}")
        refuse_all(problems)
        return args

    def _as_flags(self, name: str, texts: list[str]) -> list[str]:
        """One setting of a config file, as words of a command line."""
        if not (flag := _FLAG.fullmatch(f"--{name}")):
            raise ConfigError(f"{name!r} is not the name of a flag")
        action = self._option_string_actions[self._full_name(flag["name"].replace("_", "-"))]
        if action.dest == "config":
            raise ConfigError("one config file cannot name another")
        if len(texts) != 1 and action.nargs == "+":
            return [f"--{name}", *texts]
        if len(texts) != 1 and not isinstance(action, argparse._AppendAction):
            raise ConfigError(f"{name} takes one value, not a list")
        if action.const is True and action.nargs == 0:  # a switch with no negative
            return [f"--{name}"] if values.boolean(texts[0]) else []
        return [f"--{name}={text}" for text in texts]

    def _normalised(self, argv: Sequence[str], problems: list[str]) -> Iterator[str]:
        """Rewrite each flag in the spelling that was registered with argparse. A bad one goes to `problems`."""
        words = iter(argv)
        for word in words:
            if word == "--":
                yield from (word, *words)
            elif flag := _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word)):
                try:
                    yield self._respelled(flag["name"].replace("_", "-"), flag["keys"], flag["value"], words)
                except ConfigError as error:
                    problems.append(str(error))
                    yield _UNKNOWN  # or its value would pass for one of the flag before it
            else:
                yield word

    def _respelled(self, name: str, keys: str, value: Any, following: Iterator[str]) -> str:
        action = self._option_string_actions[name := self._full_name(name)]
        if keys:
            if not isinstance(action, MergeObjects):
                raise ConfigError(f"{name} is not a JSON flag, so it has no key {keys[1:]!r}")
            if value is None and (value := next(following, None)) is None:
                raise ConfigError(f"{name}{keys} needs a value")
            value = values.json_or_text(value)
            for key in reversed(keys[1:].split(".")):
                value = {key: value}
            return f"{name}={json.dumps(value)}"
        if value is not None and isinstance(action, argparse.BooleanOptionalAction):
            try:
                enabled = values.boolean(value) != name.startswith("--no-")
            except argparse.ArgumentTypeError as error:
                raise ConfigError(f"argument {name}: {error}") from None
            return action.option_strings[0 if enabled else 1]
        return name if value is None else f"{name}={value}"

    def _full_name(self, name: str) -> str:
        """A long flag may be cut short, while only one begins so."""
        if self.has_flag(name):
            return name
        for pattern, reason in self.refusals.items():
            if re.fullmatch(pattern, name):
                raise ConfigError(f"{name} is not supported: {reason}")
        longer = [flag for flag in self._option_string_actions if name.startswith("--") and flag.startswith(name)]
        if len(longer) == 1:
            return longer[0]
        if longer:
            raise ConfigError(f"{name} could be any of {', '.join(longer)}")
        close = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.8)
        raise ConfigError(f"unknown flag {name}; " + (f"did you mean {close[0]}?" if close else "see --help"))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
