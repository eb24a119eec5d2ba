"""The engine's flags, spelled as in vLLM. They are made from EngineConfig, so a new field needs no change here."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import inspect

from vlm.cli import values
from vlm.cli.parser import FlagParser, MergeObjects
from vlm.config import NO_OPS, REFUSALS, EngineConfig, without_no_ops
from vlm.errors import ConfigError

_SHORT_NAMES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "compilation_config": ["-O", "-cc"],
}
# The flags in NO_OPS that take a value, with their keywords for `add_argument`. The others are switches.
_NO_OPS_WITH_VALUES: dict[str, dict[str, Any]] = {
    "compilation_config": {"action": MergeObjects},
    **{name: {} for name in ("guided_decoding_backend", "max_seq_len_to_capture", "swap_space", "uvicorn_log_level")},
}
# For each type of field: its metavar, and the function that parses its value.
_CONVERTERS: dict[type[inspect.Type], tuple[str, Callable[[str], Any]]] = {
    inspect.IntType: ("N", values.size),
    inspect.FloatType: ("X", float),
    inspect.DictType: ("JSON", values.json_object),
    inspect.StrType: ("TEXT", str),
}


def add_engine_flags(parser: FlagParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a Hugging Face model name, or a folder")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    group = parser.add_argument_group("engine", "N takes units: 1k is 1000, 1K is 1024, and likewise m, M, g, G")
    config = inspect.type_info(EngineConfig)
    assert isinstance(config, inspect.StructType)
    for field in config.fields:
        names = _spellings(field.name)
        group.add_argument(*names, default=argparse.SUPPRESS, help=_help(field), **_syntax(_alternatives(field.type)))
    for name in NO_OPS:
        syntax = _NO_OPS_WITH_VALUES.get(name, {"action": argparse.BooleanOptionalAction})
        parser.add_argument(*_spellings(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **syntax)
    parser.refusals |= {f"--({pattern})": reason for pattern, reason in REFUSALS.items()}


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for the SDK, checked now so that a mistake is reported before an engine starts."""
    options = {
        name: value for name, value in without_no_ops(vars(args)).items() if name in EngineConfig.__struct_fields__
    }
    if args.model_argument:
        options["model"] = args.model_argument
    if not options.get("model"):
        raise ConfigError("name a model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or a folder")
    EngineConfig.from_options(**options)
    return options


def _spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *_SHORT_NAMES.get(name, [])]


def _help(field: inspect.Field) -> str:
    text = (getattr(field.type, "extra_json_schema", None) or {}).get("description", "")
    if field.default is not None and field.default is not inspect.NODEFAULT:
        text += f" (default: {field.default})"
    return text.replace("%", "%%")


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    """The members of a union, without None and without their metadata."""
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [alternative for member in kind.types for alternative in _alternatives(member)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def _syntax(kinds: Sequence[inspect.Type]) -> dict[str, Any]:
    """The arguments of `add_argument` for a value of any of these types."""
    match kinds:
        case [inspect.BoolType()]:
            return {"action": argparse.BooleanOptionalAction}
        case [inspect.CollectionType(item_type=item)]:
            return _syntax(_alternatives(item)) | {"nargs": "+"}
    words = {str(word): word for kind in kinds if isinstance(kind, inspect.LiteralType) for word in kind.values}
    converters = [_CONVERTERS[type(kind)] for kind in kinds if not isinstance(kind, inspect.LiteralType)]
    metavar = "|".join([*(name for name, _ in converters), *words])

    def value(text: str) -> Any:
        if text in words:
            return words[text]
        if not converters:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(words)}")
        return converters[0][1](text)

    return {"type": value, "metavar": metavar, "action": MergeObjects if metavar == "JSON" else "store"}
