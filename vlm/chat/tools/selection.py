"""Chooses a model's dialect: the one that tool_call_parser names, else the one in which its template writes a call."""

import re

from vlm.chat.messages import Call, Message
from vlm.chat.tools.definitions import Tool
from vlm.chat.tools.dialect import Dialect
from vlm.chat.tools.dialects import LlamaDialect, generic, hermes, mistral
from vlm.chat.tools.gemma import Gemma4Dialect
from vlm.chat.tools.qwen_xml import QwenXML
from vlm.errors import ConfigError
from vlm.tokenizer.base import Tokenizer

_BY_NAME = {
    "gemma4": Gemma4Dialect,
    "generic": generic,
    "hermes": hermes,
    "llama3_json": LlamaDialect,
    "llama4_json": LlamaDialect,
    "qwen3_coder": QwenXML,
    "qwen3_xml": QwenXML,
}
_NAMES = sorted([*_BY_NAME, "mistral"])

# A template's source may mention a tag that it uses otherwise, so it is judged by how it renders this chat, the probe.
_CALL = Call("probe0000", "probe", '{"key": "value"}')
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOLS = (Tool("probe", {"name": "probe", "description": "A tool.", "parameters": _SCHEMA}, "tools[0]"),)
PROBE_MESSAGES = (
    Message("user", ("Hi",)),
    Message("assistant", (), calls=(_CALL,)),
    Message("tool", ("Ok",), answers=_CALL),
)
_JSON_CALL = r'\s*\{"name":\s*"probe",\s*"%s":\s*\{"key"'
_PROBE_CALL_PATTERNS = {
    "mistral": r"\[TOOL_CALLS\](?:probe\[|\s*\[\s*\{)",
    "hermes": "<tool_call>" + _JSON_CALL % "arguments",
    "qwen3_xml": r"<tool_call>\s*<function=probe>\s*<parameter=key>\s*value",
    "gemma4": r'<\|tool_call>call:probe\{key:<\|"\|>value',
    "llama3_json": _JSON_CALL % "parameters",
}


def named_dialect(name: str, tokenizer: Tokenizer, rendered_probe: str | None = None) -> Dialect:
    """The dialect of that parser name. `rendered_probe` is None if the prompt shows tools as ordinary text."""
    if name != "mistral":
        return _BY_NAME[name](tokenizer)
    if rendered_probe and detect_parser_name(rendered_probe) == "mistral":
        return mistral(tokenizer, listed="[ARGS]" not in rendered_probe)
    return mistral(tokenizer, listed="[ARGS]" not in tokenizer.added_tokens, spellable=rendered_probe is None)


def check_parser_name(name: str | None) -> None:
    if name is not None and name not in _NAMES:
        raise ConfigError(f"tool_call_parser {name!r} is not supported; these are: {', '.join(_NAMES)}")


def detect_parser_name(rendered_probe: str) -> str | None:
    """The name of the dialect in which a template wrote the probe's call, if it is a known one."""
    return next((name for name, pattern in _PROBE_CALL_PATTERNS.items() if re.search(pattern, rendered_probe)), None)
