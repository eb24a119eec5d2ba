"""An argument parser with vLLM's spelling rules."""

import argparse
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from vlm.cli import values
from vlm.errors import ConfigError

# A question that begins with a dash, or a negative number, is not a flag.
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?:=(?P<value>.*))?", re.DOTALL)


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

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        argv = list(self._normalised(argv))
        args = self._parse(argv, argparse.Namespace())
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

    def _parse_config_file(self, path: str) -> argparse.Namespace:
        from vlm.cli.config_file import read_settings  # imports yaml, which most runs do not need

        args = argparse.Namespace()
        for line, name, texts in read_settings(path):
            try:
                self.parse_args(list(self._normalised(self._as_flags(name, texts))), args)
            except (ConfigError, argparse.ArgumentTypeError) as error:
                raise ConfigError(f"{path}, line {line}: {error}") from None
        return args

    def _as_flags(self, name: str, texts: list[str]) -> list[str]:
        """One setting of a config file, as words of a command line."""
        if name == "config":
            raise ConfigError("one config file cannot name another")
        if not (flag := _FLAG.fullmatch(f"--{name}")):
            raise ConfigError(f"{name!r} is not the name of a flag")
        action = self._action(flag["name"].replace("_", "-"))
        if len(texts) != 1 and action.nargs == "+":
            return [f"--{name}", *texts]
        if len(texts) != 1 and not isinstance(action, argparse._AppendAction):
            raise ConfigError(f"{name} takes one value, not a list")
        if action.const is True:  # a switch with no negative
            return [f"--{name}"] if values.boolean(texts[0]) else []
        return [f"--{name}={text}" for text in texts]

    def _normalised(self, argv: Sequence[str]) -> Iterator[str]:
        """Rewrite each flag in the spelling that was registered with argparse."""
        words = iter(argv)
        for word in words:
            if word == "--":
                yield from (word, *words)
            elif flag := _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word)):
                yield self._respelled(flag["name"].replace("_", "-"), flag["keys"], flag["value"], words)
            else:
                yield word

    def _respelled(self, name: str, keys: str, value: Any, following: Iterator[str]) -> str:
        action = self._action(name)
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

    def _action(self, name: str) -> argparse.Action:
        if action := self._option_string_actions.get(name):
            return action
        for pattern, reason in self.refusals.items():
            if re.fullmatch(pattern, name):
                raise ConfigError(f"{name} is not supported: {reason}")
        close = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.8)
        raise ConfigError(f"unknown flag {name}; " + (f"did you mean {close[0]}?" if close else "see --help"))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
