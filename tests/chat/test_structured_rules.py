"""What a constraint lets through, and the constraints that are refused before the engine sees them."""

import threading
import time

import pytest
from llguidance import LLMatcher, LLTokenizer

from vlm import EngineError, RequestError, StructuredOutputsParams
from vlm.chat.grammar import check as grammar_check
from vlm.chat.grammar.structured import text_rule
from vlm.errors import VLMError
from vlm.protocol.common import describe_error


def chain(links, nesting):
    def nested(schema):
        for _ in range(nesting):
            schema = {"items": schema}
        return schema

    definitions = {str(link): nested({"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions | {str(links): {"type": "string"}}}


def terminals(count, body):
    rules = [f"A{index}: " + body.format(f"A{index + 1}") for index in range(count)]
    return "\n".join(["start: A0", *rules, f'A{count}: "a"'])


def accepts(text, **constraint):
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {text_rule(StructuredOutputsParams(**constraint))}", log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


OPEN = {"type": "object", "properties": {"a": {"type": "integer"}}, "additionalProperties": True}


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json_object": True}, '{"a": [1.5, {"b": null}]}', "[]"),
        ({"json_object": True}, '{"a": [[123]]}', '{"a": [[' + "1" * 30 + "]]}"),
        ({"json": {}}, "[0.25]", "[0." + "3" * 30 + "]"),
        ({"json": OPEN}, '{"a": 1, "b": "é\\n"}', '{"a": 1, "\\u0061": "x"}'),
        ({"json": {"const": "\x01/"}}, '"\\u0001/"', '""'),
        ({"json": {"type": "number", "minimum": 1e16}}, "20000000000000000", "1"),
        ({"json": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}}, "0.001", "0"),
        ({"json": {"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}}, "-1.25", "-1"),
        ({"json": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}}, "0.9", "1"),
        ({"json": {"type": "array", "x-guidance": {"whitespace_flexible": True}}}, "[1, 2]", "[1,\n2]"),
        ({"json": {"allOf": [{"properties": {"a": {}}}]}, "disable_additional_properties": True}, "{}", '{"b": 1}'),
        ({"json": chain(20, 1)}, '{"a": []}', '{"b": []}'),
        ({"choice": [str(number) for number in range(5000)]}, "4999", "5000"),
    ],
)
def test_what_fits(constraint, good, bad):
    assert accepts(good, **constraint) and not accepts(bad, **constraint)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": "{"}, "not JSON"),
        ({"json": "[" * 50_000}, "not JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"const": float("nan")}}, "must be JSON"),
        ({"json": {"const": "x" * 100_000}}, "limit is 100000"),
        ({"json": {"enum": [0] * 1_000_000}}, "limit is 100000"),
        ({"choice": [""] * 1_000_000}, "limit is 100000"),
        ({"json": {"properties": dict.fromkeys(map(str, range(1025)), True)}}, "1025 optional .* limit is 1024"),
        ({"json": chain(1, 70)}, "nested more than 64"),
        ({"json": chain(60, 50)}, "levels deep"),
        ({"json": chain(2800, 0)}, "levels deep"),
        ({"json": chain(1400, 1)}, "levels deep"),
        ({"json": {"$ref": "#/$defs/Missing"}}, "Missing"),
        ({"json": {"$ref": "https://example.invalid/schema"}}, "does not fetch"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "[a&&b]"}, "no text can match"),
        ({"regex": "(" * 3000 + ")" * 3000}, "nest"),
        ({"regex": r"(?-u:\xff).*"}, "invalid UTF-8"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"grammar": ""}, "no start rule"),
        ({"grammar": "root ::= missing"}, "GBNF"),
        ({"grammar": "root ::= " + "(" * 2000 + ")" * 2000}, "nested too deeply"),
        ({"grammar": 'start: "a <image>'}, "names a token"),
        ({"grammar": "start: <image>"}, "names a token"),
        ({"grammar": 'start: "a" <[3]>'}, "names a token"),
        ({"grammar": 'start: "a" }\nother: %lark { start: "b"'}, "closes nothing"),
        ({"grammar": '%llguidance {"allow_invalid_utf8": true}\nstart: "a"'}, "%llguidance"),
        ({"grammar": "start: a\na[temperature=0.5]: /a+/"}, "temperature"),
        ({"grammar": terminals(7000, "{}")}, "out of stack"),
    ],
)
def test_what_is_refused(constraint, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        text_rule(StructuredOutputsParams(**constraint))
    assert caught.value.param == "structured_outputs" and len(str(caught.value)) < 400


def test_a_slow_grammar_is_cut_short_and_the_next_is_unharmed(monkeypatch):
    grammar_check._close_idle()
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="takes more than"):
        patch.setattr(grammar_check, "MAX_CPU_SECONDS", 0.02)
        text_rule(StructuredOutputsParams(grammar=terminals(60, "{0} {0}")))
    assert accepts("next", regex="ne[x]t")


def test_a_killed_checker_fails_one_request_and_is_replaced():
    assert accepts("first", regex="fi[r]st")
    checker = grammar_check._idle[-1]

    def kill_once_it_is_asked():
        while checker in grammar_check._idle:
            time.sleep(0.001)
        time.sleep(0.05)
        checker.process.kill()

    threading.Thread(target=kill_once_it_is_asked, daemon=True).start()
    slow = terminals(61, "{0} {0}")
    with pytest.raises(VLMError, match="checks grammars") as caught:
        text_rule(StructuredOutputsParams(grammar=slow))
    assert not isinstance(caught.value, EngineError | RequestError)
    assert "stopped" not in describe_error(caught.value)["error"]["message"]
    assert accepts("second", regex="se[c]ond")

    grammar_check._idle[-1].process.kill()  # between requests, it costs none
    grammar_check._idle[-1].process.wait()
    assert accepts("third", regex="th[i]rd")
