"""Fuzzes the tool-call parsers: `pip install atheris; python -m fuzz.tool_calls -max_total_time=60`.

Whatever the text, a parser must not raise, and must give the same reply however the text is split.
"""

import inspect
import sys

import atheris

from tests.chat.speakers import NAMES, SPEAKERS, collect, new_tokenizer
from tests.support import gemma
from vlm.chat.tools.arguments import ObjectScanner
from vlm.chat.tools.dialects import LlamaDialect, generic, hermes, mistral
from vlm.chat.tools.gemma import BareKeyScanner, Gemma4Dialect
from vlm.chat.tools.parser import DialectParser, NamedCallParser
from vlm.chat.tools.qwen_xml import QwenXML, TagScanner
from vlm.outputs import Delta
from vlm.tokenizer.hf import HFTokenizer

TOKENIZER = HFTokenizer(new_tokenizer(SPEAKERS["mistral-v11"])[0].backend_tokenizer, {})
DIALECTS = [
    Gemma4Dialect(HFTokenizer(gemma.new_tokenizer().backend_tokenizer, {})),
    *(make(TOKENIZER) for make in (generic, hermes, LlamaDialect, QwenXML)),
    *(mistral(TOKENIZER, listed, spellable) for listed in (True, False) for spellable in (True, False)),
]
SCHEMA = (
    '%json {"properties": {"n": {"type": ["integer", "string", "null"]}, "b": {"type": "boolean"}}, "x-guidance": {}}'
)
SCANNERS = [dict.fromkeys(NAMES, dialect.arguments("rule", SCHEMA, False).new_scanner) for dialect in DIALECTS]
WORDS = [
    *("call:get{", "\ud800call:get_it{", "n:", *"[],:"),
    *("<function=get>\n", "<parameter=n>\n", "<parameter=b>\n", "<parameter=", "</parameter>", "</function>", "None"),
    *("<tool_use>", "</tool_use>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("\ud800", "\ud801", "\ud802", "\ud800get\ud802", '{"name":', '{"type": "function", "name":', '"get",'),
    *('"arguments":', '"parameters":', '{"name": "get", "parameters":', "猫", "🙂", "\u2003", *NAMES, *'{}"\\ \n'),
]


def read(mode, pieces):
    kind, required, structured = mode // 4 % (len(DIALECTS) + 1), mode & 1, mode & 2
    parser = (
        NamedCallParser("get")
        if kind == len(DIALECTS)
        else DialectParser(DIALECTS[kind], SCANNERS[kind], bool(required))
    )
    if structured:
        parser.expect_structured_output()
    deltas = [Delta(0, *parser.feed(piece), [], None, None, None) for piece in pieces]
    return collect([*deltas, Delta(0, parser.flush(), [], [], None, parser.reason_at_stop, None)])


def check(data):
    mode, *codes = data or b"\0"
    pieces = [chr(code) if code < 128 else WORDS[code % len(WORDS)] for code in codes] + [""]
    text = "".join(pieces)
    assert read(mode, [text]) == read(mode, pieces) == read(mode, [*text, ""]), (mode, text)


if __name__ == "__main__":
    for parser_class in (DialectParser, NamedCallParser, ObjectScanner, TagScanner, BareKeyScanner):
        for _, method in inspect.getmembers(parser_class, inspect.isfunction):
            atheris.instrument_func(method)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
