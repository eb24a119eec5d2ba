"""The engine's flags, spelled as in vLLM. They are made from EngineConfig, so a new field needs no change here."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import inspect

from vlm.cli import values
from vlm.cli.parser import FlagParser, MergeObjects
from vlm.config import NO_OP_VALUES, NO_OPS, REFUSALS, EngineConfig, no_op_problem, without_no_ops
from vlm.errors import ConfigError

_SHORT_NAMES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "compilation_config": ["-O", "-cc"],
}
# The flags in NO_OPS that take JSON, and those that take a word. The others are switches.
_JSON_NO_OPS = ("compilation_config",)
_TEXT_NO_OPS = (
    *("guided_decoding_backend", "max_seq_len_to_capture", "swap_space", "uvicorn_log_level", "attention_backend"),
    *("mm_encoder_attn_backend", "num_scheduler_steps", "prefix_caching_hash_algo", *NO_OP_VALUES),
    *("max_lora_rank", "max_loras", "max_cpu_loras", "lora_dtype", "lora_extra_vocab_size"),
)
_IGNORED = "ignored_"  # begins a no-op's name in the namespace, where a command's own flag may have the plain one
# For each type of field: its metavar, and the function that parses its value.
_CONVERTERS: dict[type[inspect.Type], tuple[str, Callable[[str], Any]]] = {
    inspect.IntType: ("N", values.size),
    inspect.FloatType: ("X", float),
    inspect.DictType: ("JSON", values.json_object),
    inspect.StrType: ("TEXT", str),
}


def add_engine_flags(parser: FlagParser) -> None:
    """Call this last: where the command has a flag of its own with the name of a no-op, the command's stays."""
    parser.add_argument(
        "model_argument", nargs="?", metavar="MODEL", help="a model or a PEFT adapter: a hub name, or a folder"
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    group = parser.add_argument_group("engine", "N takes units: 1k is 1000, 1K is 1024, and likewise m, M, g, G")
    config = inspect.type_info(EngineConfig)
    assert isinstance(config, inspect.StructType)
    for field in config.fields:
        names = _spellings(field.name)
        group.add_argument(*names, default=argparse.SUPPRESS, help=_help(field), **_syntax(_alternatives(field.type)))
    for name in NO_OPS:
        if not parser.has_flag((names := _spellings(name))[0]):
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(*names, dest=_IGNORED + name, **hidden, **_no_op_syntax(name))
    parser.refusals |= {f"--({pattern})": reason for pattern, reason in REFUSALS.items()}


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The engine's options that were given, as keywords for the SDK. The no-ops are logged and left out."""
    no_ops = {name.removeprefix(_IGNORED): value for name, value in vars(args).items() if name.startswith(_IGNORED)}
    options = {name: value for name, value in vars(args).items() if name in EngineConfig.__struct_fields__}
    return without_no_ops(options | no_ops) | ({"model": args.model_argument} if args.model_argument else {})


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The same, checked now so that a mistake is reported before an engine starts."""
    options = given_options(args)
    if not options.get("model"):
        raise ConfigError("name a model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or a folder")
    EngineConfig.from_options(**options)
    return options


def _spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *_SHORT_NAMES.get(name, [])]


def _no_op_syntax(name: str) -> dict[str, Any]:
    if name not in (*_JSON_NO_OPS, *_TEXT_NO_OPS):
        return {"action": argparse.BooleanOptionalAction}

    def value(text: str) -> Any:
        given = values.json_or_text(text) if name in _JSON_NO_OPS else text
        if problem := no_op_problem(name, given):
            raise argparse.ArgumentTypeError(problem)
        return given

    return {"type": value, "action": MergeObjects if name in _JSON_NO_OPS else "store"}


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
        case [inspect.StrType(), inspect.BoolType()]:
            switch = {"true": True, "false": False}
            return {"type": lambda text: switch.get(text.lower(), text), "nargs": "?", "const": True, "metavar": "TEXT"}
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
