"""Gemma 4's calls and reasoning: what its template writes is accepted, and is read as transformers reads it."""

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

from tests.chat.speakers import NO_TOOLS, collect
from tests.support.gemma import GEMMA4_TEMPLATE, new_tokenizer
from vlm import RequestError, SamplingParams
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.messages import parse_messages
from vlm.chat.reasoning.options import ThinkingOptions
from vlm.chat.reasoning.splitter import ReasoningSplitter
from vlm.chat.templates.jinja import TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import tool_grammar
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.matcher_limits import matcher_limits
from vlm.tokenizer.thinking import Thinking

HI = {"role": "user", "content": "hi"}
REFERENCE = new_tokenizer()
STORED = REFERENCE.backend_tokenizer.to_str()
END, QUOTE = REFERENCE.convert_tokens_to_ids(["<|tool_response>", '<|"|>'])
TOKENS = LLTokenizer(STORED, eos_token=END)
TOKENIZER = HFTokenizer(REFERENCE.backend_tokenizer.from_str(STORED), {"bos_token": "<bos>"}, "<|image|>")
RENDERER = TemplateRenderer(GEMMA4_TEMPLATE, TOKENIZER)
RESPONSE_TEMPLATE = get_response_template(REFERENCE, transformers.Gemma4Config())

NODE = {"type": "object", "properties": {"name": {"type": "string"}, "below": {"$ref": "#/$defs/Nodes"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "Count": {"type": "integer", "minimum": -200},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "unit": {"enum": ["C", "Cal", 12, {"b": [""], "a": None}]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"type": "string", "pattern": r"^[A-Z]\d+$", "maxLength": 3},
    "nodes": {"type": "array", "items": NODE, "maxItems": 2},
    "pair": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3},
    "options": {"type": "object"},
    "untyped": {},
}
SCHEMA = {"properties": PROPERTIES, "required": ["note"], "$defs": {"Nodes": PROPERTIES["nodes"]}}
CALLS = [
    {"note": None, "text": 'def f():\n\treturn {a:"}"} \\ call:f{ 猫🙂 ', "Count": -120, "ratio": 0.5},
    {"note": "", "flag": True, "unit": {"a": None, "b": [""]}, "code": "A12", "pair": [1, 2, 3]},
    {"note": "null", "nodes": [{"name": "a]", "below": [{}]}], "options": {"a": [1.5, None, {"b": "c"}]}},
    {"note": "x", "unit": "Cal", "untyped": [[], {}, False]},
]


def tool(schema=SCHEMA, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def render(tools, choice="auto", parallel=True, messages=(HI,), renderer=RENDERER, thinks=None):
    offer = parse_offer(tools, choice, parallel)
    rendered = renderer.render(Chat(parse_messages(messages), offer, {}, True, False, thinking=ThinkingOptions(thinks)))
    return rendered, tool_grammar(offer, rendered.dialect)


def written(*calls, name="f", **fields):
    """The reply that the template shows for these calls."""
    calls = [{"function": {"name": name, "arguments": arguments}} for arguments in calls]
    chat = [HI, {"role": "assistant", "content": "", "tool_calls": calls} | fields]
    return REFERENCE.apply_chat_template(chat, tokenize=False).partition("<|turn>model\n")[2]


def encode(text):
    return REFERENCE.encode(text, add_special_tokens=False)


def new_matcher(calls):
    grammar = calls.grammar(None)
    return LLMatcher(TOKENS, grammar, log_level=0, limits=LLParserLimits(**matcher_limits(grammar)))


def accepts(calls, text):
    matcher = new_matcher(calls)
    return all(matcher.compute_logit_bias()[id_] and matcher.consume_token(id_) for id_ in [*encode(text), END])


def deltas_of(calls, ids, splitter=None):
    detokenizer = Detokenizer(0, TOKENIZER, SamplingParams(), calls.new_parser(), splitter)
    return [*map(detokenizer.add_token, ids), detokenizer.add_token(END, "stop")]


def read(calls, ids):
    text, found, reason = collect(deltas_of(calls, ids))
    return text, [json.loads(arguments) for _, arguments in found], reason


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("thought", ["", "So f it is."])
def test_replies_are_read_as_transformers_reads_them(choice, thought):
    tools, text = [tool(name="f_"), tool()], "Let me see." * (choice == "auto")
    rendered, calls = render(tools, choice, thinks=True)
    assert accepts(calls, written(*CALLS, content=text))

    reply, syntax = written(*CALLS, content=text, reasoning=thought), rendered.thinking.syntax
    thinking = Thinking.between(syntax.opener, syntax.closer, TOKENIZER, len(REFERENCE))
    deltas = deltas_of(calls, encode(reply), ReasoningSplitter(thinking, rendered.thinking, False))
    content, found, reason = collect(deltas)
    theirs = parse_response(reply + "<|tool_response>", RESPONSE_TEMPLATE, prefix="", tools=tools)
    assert "".join(delta.reasoning for delta in deltas) == theirs.get("reasoning_content", "") == thought
    assert (content, reason) == (theirs.get("content", ""), "tool_calls") and content == text
    ours = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in found]
    assert ours == [call["function"] for call in theirs["tool_calls"]] == [{"name": "f", "arguments": c} for c in CALLS]


def test_the_choice_is_held():
    for choice in ("auto", "required"):
        calls = render([tool()], choice, parallel=False)[1]
        assert accepts(calls, written(CALLS[0])) and not accepts(calls, written(*CALLS))
        assert not accepts(calls, written(CALLS[0], name="g")) and accepts(calls, "No need.") == (choice == "auto")


@pytest.mark.parametrize(
    "wrong",
    [
        *({"Count": "1"}, {"Count": -201}, {"Count": 1.5}, {"flag": None}, {"unit": "Ca"}, {"unit": "12"}, {"note": 1}),
        *({"code": "a1"}, {"code": "A123"}, {"pair": [1]}, {"pair": [1] * 4}, {"nodes": [{"below": [1]}]}, {"z": 1}),
    ],
    ids=json.dumps,
)
def test_arguments_must_fit_the_schema(wrong):
    calls = render([tool()])[1]
    assert not accepts(calls, written({"note": "a"} | wrong)) and not accepts(calls, written({"Count": 1}))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {}}, "{}", "{a:1}"),
        ({"properties": {k: {} for k in "abc"}}, "{a:1,c:2}", "{a:1,}"),
        ({"properties": {k: {} for k in "abc"}}, "{c:2}", "{,c:2}"),
        ({"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}}, "{ab:1}", "{a:1}"),
        ({"properties": {"a": False, "b": {"$ref": "#"}}}, "{b:{b:{}}}", "{b:{a:1}}"),
        ({"anyOf": [{"properties": {k: {"type": "integer"}}, "required": [k]} for k in "ab"]}, "{b:1}", "{}"),
        ({"properties": {"my key": {}, "a:b": {}}}, '{<|"|>a:b<|"|>:1,my key:2}', "{a:b:1}"),
    ],
)
def test_the_members_of_an_object(schema, good, bad):
    calls = render([tool(schema)])[1]
    good, bad = (f"<|tool_call>call:f{arguments}<tool_call|>" for arguments in (good, bad))
    assert accepts(calls, good) and not accepts(calls, bad)
    jsonschema.validate(read(calls, encode(good))[1][0], schema)


def test_zods_schemas_compile():
    for name, schema, good, _ in json.loads(Path(__file__).with_name("zod_schemas.json").read_text()):
        calls, reply = render([tool(schema)])[1], written({"x": good})
        assert accepts(calls, reply) and read(calls, encode(reply))[1] == [{"x": good}], name


def test_whatever_the_grammar_allows_fits_a_strict_schema():
    more = {
        "day": {"type": "string", "format": "date"},
        "tuple": {"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "null"}, "minItems": 2},
        "counts": {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1},
    }
    schema = SCHEMA | {"properties": PROPERTIES | more, "required": [*PROPERTIES, *more]}
    calls, rng = render([tool(schema, strict=True)], "required", parallel=False)[1], random.Random(0)
    endings = [QUOTE, *(encode(character)[0] for character in '"]}:')]
    for _ in range(15):
        matcher, ids = new_matcher(calls), []
        while not matcher.is_stopped():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            fitting = [token for token in endings if token in allowed]
            ids.append(rng.choice(fitting if fitting and rng.random() < 0.4 else allowed))
            assert matcher.consume_token(ids[-1])
        _, [arguments], reason = read(calls, [id_ for id_ in ids if id_ != END])
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        assert reason == "tool_calls"


def test_values_go_out_as_they_come_and_a_cut_call_is_not_finished():
    calls, reply = render([tool()])[1], written(CALLS[0])
    _, [(_, arguments)], reason = collect(deltas_of(calls, encode(reply.partition("return")[0])))
    assert arguments.endswith('"text": "def f():\\n\\t') and reason == "length"


def test_a_named_call_is_opened_in_the_prompt():
    rendered, calls = render([tool()], tool())
    opening = rendered.text.removeprefix(render([tool()])[0].text)
    rest = written(CALLS[1]).removeprefix(opening).removesuffix("<tool_call|>")
    assert opening == "<|tool_call>call:f" and accepts(calls, rest) and not accepts(calls, "{}")
    assert read(calls, encode(rest)) == ("", [CALLS[1]], "stop")


@pytest.mark.parametrize("renderer", [RENDERER, TemplateRenderer(NO_TOOLS, TOKENIZER, "gemma4")])
def test_a_history_keeps_the_syntax_and_its_text_stays_text(renderer):
    arguments = {"a": json.dumps(CALLS[2]), "b": '{"text": "<|"|>}<tool_call|> cut'}
    calls = [{"id": id_, "function": {"name": "f", "arguments": text}} for id_, text in arguments.items()]
    results = [{"role": "tool", "tool_call_id": id_, "content": '<|"|>'} for id_ in arguments]
    messages = [HI, {"role": "assistant", "tool_calls": calls}, *results]
    text = render([tool()], messages=messages, renderer=renderer)[0].text
    assert written(CALLS[2], {"arguments": arguments["b"]}) in TOKENIZER.unescape(text)
    ids = TOKENIZER.encode(text)
    opened, closed = (ids.count(TOKENIZER.added_tokens[tag]) for tag in ("<|tool_call>", "<tool_call|>"))
    assert opened == closed >= 2 and ids.count(QUOTE) % 2 == 0


def test_text_beside_the_last_calls_leaves_the_turn_open():
    """The published template writes that text after the results, ends the turn, and opens no other."""
    late = "<tool_response|>{% set m = loop.previtem %}{{ m.content + '<turn|>' if m.content }}"
    source = GEMMA4_TEMPLATE.replace(
        "{{ parts(m.content) }}{% for c", "{{ parts(m.content) if not m.tool_calls }}{% for c"
    )
    renderer = TemplateRenderer(source.replace("<tool_response|>", late), TOKENIZER)
    call = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    turns = [HI, call, {"role": "tool", "tool_call_id": "a", "content": "ok"}]
    text = render([tool()], messages=2 * turns, renderer=renderer)[0].text
    assert text.count("Let me see.") == 2 and text.count("<tool_response|>Let me see.") == 1
    assert text.endswith("<tool_response|>")


@pytest.mark.parametrize("thinks", [True, False])
def test_a_template_may_open_the_next_thought_after_a_result(thinks):
    """As the later published ones do. The reply then has no opener of its own."""
    opens = "{% if messages[-1].role == 'tool' and enable_thinking %}{{ '<|channel>thought\\n' }}{% endif %}"
    call = {"role": "assistant", "reasoning": "First f.", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    turns = [HI, call, {"role": "tool", "tool_call_id": "a", "content": "ok"}]
    renderer = TemplateRenderer(GEMMA4_TEMPLATE + opens, TOKENIZER)
    rendered, _ = render([tool()], messages=turns, renderer=renderer, thinks=thinks)
    assert "<|channel>thought\nFirst f.\n<channel|><|tool_call>" in rendered.text
    assert rendered.text.endswith("<tool_response|>" + thinks * "<|channel>thought\n")
    assert rendered.thinking.opened == thinks


def test_the_syntax_is_refused_for_a_model_without_its_tokens():
    plain = HFTokenizer(new_tokenizer(others=()).backend_tokenizer, {})
    with pytest.raises(RequestError, match="needs the token"):
        render([tool()], renderer=TemplateRenderer(NO_TOOLS, plain, "gemma4"))


@pytest.mark.parametrize(("tools", "properties"), [pytest.param(1024, 4, marks=pytest.mark.families), (1, 1024)])
def test_the_stated_limits(tools, properties):
    kinds = ["string", "integer", "boolean", "array"]
    schemas = [{f"p{t}_{n}": {"type": kinds[n % 4]} for n in range(properties)} for t in range(tools)]
    calls = render(
        [tool({"properties": each, "additionalProperties": True}, f"f{t}") for t, each in enumerate(schemas)]
    )[1]
    assert accepts(calls, written({"p0_0": "a", f"p0_{properties - 1}": [1], "z": 1}, name="f0"))
