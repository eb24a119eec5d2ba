"""Qwen3.5's calls: what its template writes is accepted, and is read as transformers reads it."""

import json
import random
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import transformers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import parse_response

from tests.chat.speakers import NO_TOOLS, Speaker, collect, new_tokenizer
from tests.support.families import full_only
from tests.support.qwen3_5 import TAGS, TEMPLATE
from vlm import RequestError, SamplingParams
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.messages import parse_messages
from vlm.chat.templates.jinja import TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import tool_grammar
from vlm.outputs import Delta
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.matcher_limits import matcher_limits

HI = {"role": "user", "content": "hi"}
SAMPLE = "<tool_call>\n<function=NAME>\n<parameter=n>\nJSON\n</parameter>\n</function>\n</tool_call>"
REFERENCE, _ = new_tokenizer(Speaker(TEMPLATE, SAMPLE, special=("<|im_start|>", "<|im_end|>"), added=TAGS))
_, SPELL = new_tokenizer(Speaker(TEMPLATE, SAMPLE))
EOS = REFERENCE.eos_token_id
TOKENS = LLTokenizer(REFERENCE.backend_tokenizer.to_str(), eos_token=EOS)
TOKENIZER = HFTokenizer(REFERENCE.backend_tokenizer.from_str(REFERENCE.backend_tokenizer.to_str()), {}, "[IMG]")
RENDERER = TemplateRenderer(TEMPLATE, TOKENIZER)
RESPONSE_TEMPLATE = get_response_template(REFERENCE, transformers.Qwen3_5Config())

PET = {"type": "object", "properties": {"name": {"type": "string"}, "young": {"$ref": "#/$defs/Pets"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": -200},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "unit": {"enum": ["C", "Cal", "12"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"type": "string", "pattern": r"^[A-Z]\d+$", "maxLength": 3},
    "pets": {"type": "array", "items": PET, "maxItems": 2},
    "options": {"type": "object"},
    "untyped": {},
}
SCHEMA = {"properties": PROPERTIES, "required": ["text"], "$defs": {"Pets": PROPERTIES["pets"]}}
CALLS = [
    {"text": 'def f():\n    return "<parameter=a>" \\ </function> </param 猫🙂', "count": -120, "ratio": 0.5},
    {"text": "12", "flag": True, "unit": "12", "note": None, "either": 7, "code": "A12"},
    {"text": "", "flag": False, "unit": "Cal", "note": "None of it", "either": "7 days", "untyped": "1"},
    {"text": "null", "pets": [{"name": "a\n}", "young": [{}]}], "options": {"a": [1, None]}},
]


def tool(schema=SCHEMA, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def render(tools, choice="auto", parallel=True, messages=(HI,), renderer=RENDERER):
    offer = parse_offer(tools, choice, parallel)
    rendered = renderer.render(Chat(parse_messages(messages), offer, {"enable_thinking": False}, True, False))
    return rendered, tool_grammar(offer, rendered.dialect)


def written(*calls, text="", name="f"):
    """The reply that the template shows for these calls."""
    calls = [{"function": {"name": name, "arguments": arguments}} for arguments in calls]
    chat = [HI, {"role": "assistant", "content": text, "tool_calls": calls}]
    return REFERENCE.apply_chat_template(chat, tokenize=False).partition("</think>\n\n")[2][: -len("<|im_end|>\n")]


def new_matcher(calls):
    grammar = calls.grammar(None)
    return LLMatcher(TOKENS, grammar, log_level=0, limits=LLParserLimits(**matcher_limits(grammar)))


def accepts(calls, text, encode=REFERENCE.encode):
    matcher = new_matcher(calls)
    return all(matcher.compute_logit_bias()[id_] and matcher.consume_token(id_) for id_ in [*encode(text), EOS])


def read(calls, ids):
    detokenizer = Detokenizer(0, TOKENIZER, SamplingParams(), calls.new_parser())
    text, found, reason = collect([*map(detokenizer.add_token, ids), detokenizer.add_token(EOS, "stop")])
    return text, [json.loads(arguments) for _, arguments in found], reason


def one_value(schema, **fields):
    return render([tool({"properties": {"x": schema}, "required": ["x"]}, **fields)], "required")[1]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("encode", [REFERENCE.encode, SPELL], ids=["tokens", "spelled"])
def test_calls_are_read_as_transformers_reads_them(choice, encode):
    tools, text = [tool(name="f_"), tool()], "Let me see." * (choice == "auto")
    calls, reply = render(tools, choice)[1], written(*CALLS, text=text)
    assert accepts(calls, reply, encode) and read(calls, encode(reply)) == (text, CALLS, "tool_calls")
    theirs = parse_response(reply + "<|im_end|>", RESPONSE_TEMPLATE, prefix="", tools=tools)
    assert [call["function"] for call in theirs["tool_calls"]] == [{"name": "f", "arguments": each} for each in CALLS]
    assert theirs.get("content", "") == text

    single = render(tools, choice, parallel=False)[1]
    assert accepts(single, written(CALLS[0])) and not accepts(single, written(*CALLS))
    assert not accepts(calls, written(CALLS[0], name="g")) and accepts(calls, "No need.") == (choice == "auto")


@pytest.mark.parametrize(
    "wrong",
    [
        *({"count": "many"}, {"count": -201}, {"count": 1.5}, {"flag": "yes"}, {"flag": None}, {"unit": "Ca"}),
        *({"code": "a1"}, {"code": "A123"}, {"pets": [1]}, {"pets": [{"young": [{}] * 3}]}, {"other": "a"}),
    ],
    ids=json.dumps,
)
def test_arguments_must_fit_the_schema(wrong):
    calls = render([tool()])[1]
    assert not accepts(calls, written({"text": "a"} | wrong)) and not accepts(calls, written({"count": 1}))


@pytest.mark.parametrize(
    ("schema", "value", "meant"),
    [
        ({"type": "string"}, "\n  indented \n", "\n  indented \n"),  # transformers would strip it
        ({"type": "boolean"}, "true", True),
        ({"type": ["integer", "null"]}, "null", None),
        ({"enum": ["None", None, 3]}, "None", "None"),
        ({"enum": ["None", None, 3]}, "3", 3),
        ({"type": ["string", "array"]}, "[NaN]", "[NaN]"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"const": "</parameter>"}, '"</parameter>"', "</parameter>"),
        ({"allOf": [{"$ref": "#/properties/x/$defs/a"}], "$defs": {"a": {"enum": ["a b"]}}}, "a b", "a b"),
        ({"type": "string", "pattern": "b|c$"}, "anything", "anything"),
        ({"type": "string", "maxLength": 5000}, "<b></param <</b>", "<b></param <</b>"),
        ({"type": "string", "pattern": "b|c", "minLength": 2, "maxLength": 5000}, "a\nb", "a\nb"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, value, meant):
    calls, reply = one_value(schema), written({"x": value})
    assert accepts(calls, reply) and read(calls, REFERENCE.encode(reply))[1] == [{"x": meant}]


def test_the_closing_tag_ends_a_value_that_has_rules():
    calls = one_value({"type": "string", "minLength": 3})
    assert not accepts(calls, written({"x": "a"})) and not accepts(calls, written({"x": "a\n</parameter> and more"}))


def test_an_empty_value_may_lack_its_line():
    calls, reply = one_value({"type": "string"}), written({"x": ""}).replace("\n\n</parameter>", "\n</parameter>")
    assert accepts(calls, reply) and read(calls, REFERENCE.encode(reply))[1] == [{"x": ""}]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object"}, {"a": "1", "b": "x"}, None),
        ({"properties": {}}, {}, {"a": "1"}),
        ({"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}}, {"ab": 1}, {"a": 1}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": {"type": "integer"}}}}}, {"a": 1}, {"a": "x"}),
        ({"properties": {"a": {"type": "integer"}, "b": {"$ref": "#"}}}, {"b": {"a": 1}}, {"b": {"a": "x"}}),
        ({"allOf": [{"required": ["a"]}, {"properties": {"a": {"type": "integer"}}}]}, {"a": 1}, {}),
        ({"anyOf": [{"properties": {k: {"type": "integer"}}, "required": [k]} for k in "ab"]}, {"b": 1}, None),
    ],
)
def test_the_top_level_of_a_schema(schema, good, bad):
    calls = render([tool(schema)])[1]
    assert accepts(calls, written(good)) and read(calls, REFERENCE.encode(written(good)))[1] == [good]
    assert bad is None or not accepts(calls, written(bad))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "a combination of schemas cannot be enforced"),
        ({"minProperties": 1}, "minProperties cannot be enforced"),
        ({"properties": {"a>b": {}}}, "'a>b' cannot name a parameter"),
    ],
)
def test_a_strict_tool_is_enforced_or_refused(schema, cause):
    with pytest.raises(RequestError, match=cause):
        render([tool(schema, strict=True)])


def test_zods_schemas_compile_and_strict_ones_hold():
    for name, schema, good, bad in json.loads(Path(__file__).with_name("zod_schemas.json").read_text()):
        calls = render([tool(schema)])[1]
        assert accepts(calls, written({"x": good})), name
        try:
            calls = render([tool(schema, strict=True)])[1]
        except RequestError:
            continue
        for value, fits in ((good, True), (bad, False)):
            replies = [
                reply for reply in (written({"x": v}) for v in (value, json.dumps(value))) if accepts(calls, reply)
            ]
            assert any(read(calls, REFERENCE.encode(reply))[1] == [{"x": value}] for reply in replies) == fits, name


def test_whatever_the_grammar_allows_fits_a_strict_schema():
    more = {"day": {"type": "string", "format": "date"}, "large": {"type": ["string", "integer"], "minimum": 50}}
    schema = SCHEMA | {"properties": PROPERTIES | more, "required": [*PROPERTIES, *more]}
    calls, rng = render([tool(schema, strict=True)], "required", parallel=False)[1], random.Random(0)
    endings = [REFERENCE.encode(text) for text in ("\n</parameter>", "</parameter>", '"', "]", "}", "None", "12")]
    for _ in range(12):
        matcher, ids = new_matcher(calls), []
        while not matcher.is_stopped():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            fitting = [each for each in endings if matcher.validate_tokens(each) == len(each)]
            ids += (chosen := rng.choice(fitting) if fitting and rng.random() < 0.4 else [rng.choice(allowed)])
            assert matcher.consume_tokens(chosen)
        _, [arguments], reason = read(calls, [id_ for id_ in ids if id_ != EOS])
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        assert reason == "tool_calls"


def test_streamed_equals_whole_for_every_cut_and_values_do_not_wait():
    new_parser, reply, rng = render([tool()])[1].new_parser, written(*CALLS, text="So <tool."), random.Random(0)

    def fed(pieces):
        parser = new_parser()
        deltas = [Delta(0, *parser.feed(piece), [], None, None, None) for piece in pieces]
        return collect([*deltas, Delta(0, parser.flush(), [], [], None, parser.reason_at_stop, None)])

    for end in range(len(reply) + 1):
        cuts = sorted(rng.choices(range(end + 1), k=end // 3))
        whole = fed([reply[:end]])
        assert fed(reply[a:b] for a, b in zip([0, *cuts], [*cuts, end], strict=True)) == whole
        assert whole[2] == "length" or all(json.loads(arguments) in CALLS for _, arguments in whole[1])
    assert fed(reply.partition("return")[0])[1] == [("f", '{"text": "def f():\\n    ')]
    assert fed(reply.partition(" it")[0])[1][-1][1].endswith('"note": "None of')
    assert fed(reply.partition('"young"')[0])[1][-1][1].endswith('"pets": [{"name": "a\\n}", ')


def test_a_named_call_is_opened_in_the_prompt():
    rendered, calls = render([tool()], tool())
    opening = rendered.text.removeprefix(render([tool()])[0].text)
    rest = written(CALLS[1]).removeprefix(opening).removesuffix("\n</tool_call>")
    assert opening == "<tool_call>\n<function=f>\n" and accepts(calls, rest) and not accepts(calls, "</function>")
    assert read(calls, REFERENCE.encode(rest)) == ("", [CALLS[1]], "stop")


@pytest.mark.parametrize("renderer", [RENDERER, TemplateRenderer(NO_TOOLS, TOKENIZER, "qwen3_coder")])
def test_a_history_with_a_cut_off_call_keeps_the_dialect(renderer):
    arguments = {"a": json.dumps(CALLS[3]), "b": '{"text": "</tool_call> cut'}
    calls = [{"id": id_, "function": {"name": "f", "arguments": text}} for id_, text in arguments.items()]
    results = [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in arguments]
    messages = [HI, {"role": "assistant", "tool_calls": calls}, *results]
    text = render([tool()], messages=messages, renderer=renderer)[0].text
    assert written(CALLS[3], {"arguments": arguments["b"]}) in TOKENIZER.unescape(text)
    opened, closed = (TOKENIZER.encode(text).count(TOKENIZER.added_tokens[tag]) for tag in TAGS[:2])
    assert opened == closed >= 2


@pytest.mark.parametrize(("tools", "properties"), [full_only(1024, 4), (1, 1024)])
def test_the_stated_limits(tools, properties):
    kinds = ["string", "integer", "boolean", "array"]
    schemas = [{f"p{t}_{n}": {"type": kinds[n % 4]} for n in range(properties)} for t in range(tools)]
    calls = render([tool({"properties": schema}, f"f{t}") for t, schema in enumerate(schemas)])[1]
    assert accepts(calls, written({"p0_0": "a", f"p0_{properties - 1}": [1]}, name="f0"))
