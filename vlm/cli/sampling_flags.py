"""The sampling flags that `vlm chat`, `vlm run-batch` and `vlm eval table` share."""

import argparse
import difflib
from typing import Any

import msgspec

from vlm.cli import values
from vlm.cli.parser import MergeObjects
from vlm.errors import ConfigError, RequestError, excerpt
from vlm.sampling_params import SamplingParams, StructuredOutputsParams

_FIELDS = SamplingParams.__struct_fields__
_ALIASES = {"vllm_xargs": "extra_args"}  # as in a request's body
_OWN_FLAGS = ("max_tokens", "temperature")
# The fields that JSON cannot spell as SamplingParams takes them.
_CONVERTED: dict[str, Any] = {
    "logit_bias": dict[int, float],
    "structured_outputs": StructuredOutputsParams,
    "guided_decoding": StructuredOutputsParams,
}


def add_sampling_flags(group: argparse._ActionsContainer, max_tokens_default: str = "all that fit") -> None:
    add = group.add_argument
    add(
        "--max-tokens",
        type=values.positive,
        metavar="N",
        help=f"most tokens in a reply (default: {max_tokens_default})",
    )
    add("--temperature", type=float, metavar="X", help="0 is greedy (default: 0)")
    add("--keep-special-tokens", action="store_true", help="leave special tokens, such as layout tags, in the reply")
    add(
        "--sampling-params",
        type=values.json_object,
        action=MergeObjects,
        metavar="JSON",
        help="""any fields of SamplingParams, such as '{"top_k": 20, "stop": ["</doctag>"]}'""",
    )


def sampling_options(args: argparse.Namespace, *more_flags: str) -> dict[str, Any]:
    """Checked keywords for `SamplingParams`. Only what was given is there, so the caller supplies temperature 0.

    `more_flags` are fields for which the command has flags of its own, such as "top_p".
    """
    given = {_ALIASES.get(name, name): value for name, value in (args.sampling_params or {}).items()}
    options = {name: _field(name, value) for name, value in given.items() if value is not None}
    flags = {name: (f"--{name.replace('_', '-')}", getattr(args, name)) for name in (*_OWN_FLAGS, *more_flags)}
    if args.keep_special_tokens:
        flags["skip_special_tokens"] = ("--keep-special-tokens", False)
    for name, (flag, value) in flags.items():
        if value is not None and options.setdefault(name, value) != value:
            raise ConfigError(f"{flag} and the {name} in --sampling-params disagree; give one of them")
    try:
        SamplingParams(**options)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    return options


def _field(name: str, value: Any) -> Any:
    if name not in _FIELDS:
        close = difflib.get_close_matches(name, _FIELDS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(_FIELDS)}"
        raise ConfigError(f"--sampling-params has no field {excerpt(name)}; {hint}")
    try:
        return msgspec.convert(value, _CONVERTED.get(name, Any), str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"--sampling-params: {name}: {error}") from None
