"""Requests with many tools or properties, their limits, and allowed_tools."""

import json
import random
from importlib.resources import files
from types import SimpleNamespace

import pytest

from vlm import RequestError, StructuredOutputsParams
from vlm.chat.grammar import check
from vlm.chat.grammar.structured import text_rule
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.dialects import generic
from vlm.chat.tools.grammar import tool_grammar
from vlm.engine.grammars import GrammarCompiler
from vlm.prompt import ChatInput
from vlm.tokenizer.mistral import MistralTokenizer, read_tokenizer

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
KINDS = ("string", "integer", "number", "boolean")
VALUES = ("a b", 12, 0.5, True)
WORDS = "get list make find drop send read move user file page item note task mail repo".split()  # noqa: SIM905


def names(count):
    rng = random.Random(0)
    return ["_".join([*rng.sample(WORDS, 2), str(index)]) for index in range(count)]


def tools(count):
    def schema(name):
        return {"type": "object", "properties": {f"{name}_{kind}": {"type": kind} for kind in KINDS}}

    return [{"type": "function", "function": {"name": name, "parameters": schema(name)}} for name in names(count)]


def call(name):
    arguments = {f"{name}_{kind}": value for kind, value in zip(KINDS, VALUES, strict=True)}
    return f"<tool_use>{json.dumps({'name': name, 'arguments': arguments})}</tool_use>"


def allowed(mode, *chosen):
    entries = [{"type": "function", "function": {"name": name}} for name in chosen]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": entries}}


@pytest.fixture(scope="module")
def tekken():
    """The engine's compiler on a real vocabulary, as the cost of a mask grows with it."""
    file = read_tokenizer(TEKKEN)
    spec = SimpleNamespace(
        tokenizer_folder=TEKKEN.parent, mistral_tokenizer=TEKKEN.name, vocab_size=len(file.tokens), stop_token_ids=[2]
    )
    compiler, dialect = GrammarCompiler(spec), generic(MistralTokenizer(file))

    def accepts(grammar, text):
        matcher = compiler.compile(grammar).result().deep_copy()
        for token in [*file.encode(text), 2]:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not (mask[token // 8] >> token % 8 & 1 and matcher.consume_token(token)):
                return False
        return True

    yield SimpleNamespace(accepts=accepts, calls=lambda *offer: tool_grammar(parse_offer(*offer, None), dialect))
    compiler.close()


def test_the_most_tools_work_and_are_compiled_once(tekken, monkeypatch):
    offer, last = tools(1024), names(1024)[-1]
    grammar = tekken.calls(offer, "auto").grammar(None)
    assert tekken.accepts(grammar, f"So. {call(last)}\n{call(names(1)[0])}")
    assert not tekken.accepts(grammar, call(last).replace("12", '"12"'))
    monkeypatch.setattr(check, "_idle_or_new_checker", lambda: pytest.fail("it was compiled again"))
    monkeypatch.setattr("vlm.chat.grammar.schema.rewrite", lambda *_, **__: pytest.fail("it was read again"))
    assert tekken.calls(offer, "auto").grammar(None) == grammar


@pytest.mark.parametrize("count", [510, 1024])
def test_many_optional_properties(tekken, count):
    keys = names(count)
    schema = {"type": "object", "properties": {key: {"type": KINDS[index % 4]} for index, key in enumerate(keys)}}
    grammar = f"start: {text_rule(StructuredOutputsParams(json=schema))}"
    assert tekken.accepts(grammar, json.dumps({keys[index]: VALUES[index % 4] for index in (0, 1, 2, count - 1)}))
    assert not tekken.accepts(grammar, json.dumps({keys[0]: 1}))


def test_allowed_tools_narrows_the_calls_and_not_the_prompt(tekken, builder_for, tiny_llama):
    offer, (first, second, third) = tools(3), names(3)
    for mode in ("auto", "required"):
        calls = tekken.calls(offer, allowed(mode, third, second))
        grammar = calls.grammar(None)
        assert tekken.accepts(grammar, call(second) + call(third)) and not tekken.accepts(grammar, call(first))
        assert tekken.accepts(grammar, "Only text") == (mode == "auto")
        assert [delta.name for delta in calls.new_parser().feed(call(third))[1]] == [third]
    assert tekken.calls(offer, allowed("auto")) is None
    chats = (
        ChatInput([{"role": "user", "content": "Hi"}], tools=offer, tool_choice=c)
        for c in (None, allowed("auto", first))
    )
    whole, narrowed = map(builder_for(tiny_llama).render, chats)
    assert whole.content == narrowed.content


def function(**fields):
    return [{"function": {"name": "f"} | fields}]


@pytest.mark.parametrize(
    ("offer", "choice", "param", "cause"),
    [
        (function() * 1025, None, "tools", "at most 1024 tools"),
        (function(parameters={"enum": [0] * 100_000}), None, "tools", "at most 100000 JSON values"),
        (function(description="a" * 2_000_000), "none", "tools", "at most 2000000 characters"),
        (function(name="f" * 257), None, "tools[0].function.name", "at most 256"),
        (function(strict="yes"), None, "tools[0].function.strict", "true or false"),
        (function(), {"type": "allowed_tools"}, "tool_choice.allowed_tools", "an object"),
        (function(), allowed("none", "f"), "tool_choice.allowed_tools.mode", "auto or required"),
        (function(), allowed("required"), "tool_choice.allowed_tools.tools", "1 to 1024"),
        (function(), allowed("auto", *"f" * 1025), "tool_choice.allowed_tools.tools", "0 to 1024"),
        (function(), allowed("auto", "f", "g"), "tool_choice.allowed_tools.tools[1]", "'g', which is not among"),
    ],
)
def test_what_is_refused(offer, choice, param, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        parse_offer(offer, choice, None)
    assert caught.value.param == param


def test_a_requests_compilations_share_one_budget(tekken, monkeypatch):
    monkeypatch.setattr(check, "MAX_REQUEST_CPU_SECONDS", 0.01)
    offer = [{"function": {"name": name, "parameters": {"required": [name]}}} for name in names(1000)]
    with pytest.raises(RequestError, match="in all"):
        tekken.calls(offer, "auto")
