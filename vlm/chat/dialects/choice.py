"""Which dialect a model speaks: as its template writes a call, or as the `tool_call_parser` option says."""

import re

from vlm.chat.dialects import tagged
from vlm.chat.dialects.llama import Llama
from vlm.chat.messages import Call, Message
from vlm.chat.tools.definitions import Tool
from vlm.chat.tools.dialect import Dialect
from vlm.chat.tools.dialects import mistral
from vlm.errors import ConfigError
from vlm.tokenizer.base import Vocabulary

_BY_NAME = {"generic": tagged.generic, "hermes": tagged.hermes, "llama3_json": Llama, "llama4_json": Llama}
_NAMES = sorted([*_BY_NAME, "mistral"])

# A template's source may mention a tag that it uses otherwise, so it is judged by what it makes of this chat.
_CALL = Call("probe0000", "probe", '{"key": "value"}')
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOLS = (Tool("probe", {"name": "probe", "description": "A tool.", "parameters": _SCHEMA}, "tools[0]"),)
PROBE = (Message("user", ("Hi",)), Message("assistant", (), calls=(_CALL,)), Message("tool", ("Ok",), answers=_CALL))
_HEAD = r'\s*\{"name":\s*"probe",\s*"%s":\s*\{"key"'
_WRITTEN = {
    "mistral": r"\[TOOL_CALLS\](?:probe\[|\s*\[\s*\{)",
    "hermes": "<tool_call>" + _HEAD % "arguments",
    "llama3_json": _HEAD % "parameters",
}


def check_parser_name(name: str | None) -> None:
    if name is not None and name not in _NAMES:
        raise ConfigError(f"tool_call_parser {name!r} is not supported; these are: {', '.join(_NAMES)}")


def name_written_in(probed: str) -> str | None:
    return next((name for name, pattern in _WRITTEN.items() if re.search(pattern, probed)), None)


def named_dialect(name: str, vocabulary: Vocabulary, probed: str | None = None) -> Dialect:
    """`probed` is the template's rendering of the probe, or None if the tools are shown as ordinary text."""
    if name != "mistral":
        return _BY_NAME[name](vocabulary)
    if probed and name_written_in(probed) == "mistral":
        return mistral(vocabulary, listed="[ARGS]" not in probed)
    return mistral(vocabulary, listed="[ARGS]" not in vocabulary.added_tokens, spellable=probed is None)
