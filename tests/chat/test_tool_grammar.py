from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from vlm import RequestError
from vlm.prompt import ChatInput

HI = [{"role": "user", "content": "hi"}]


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def holding(item):
    return {"properties": {"x": {"$ref": "#/$defs/Item"}}, "required": ["x"], "$defs": {"Item": item}}


def call(name, arguments):
    return f'<tool_use>{{"name": "{name}", "arguments": {arguments}}}</tool_use>'


@pytest.fixture(scope="module")
def accepts(builder_for, tiny_llama):
    tokenizer = LLTokenizer(Path(tiny_llama, "tokenizer.json").read_text(), eos_token=2)

    def check(text, tools, choice, **options):
        grammar = (
            builder_for(tiny_llama)
            .render(ChatInput(HI, tools=tools, tool_choice=choice, **options))
            .compile_tools()
            .grammar(None)
        )
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()

    return check


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_names_a_tool_and_fits_that_tools_own_definitions(accepts, choice):
    tools = [tool("a", holding({"type": "integer"})), tool("b", holding({"type": "string"})), tool("c", None)]
    three = "\n".join([call("a", '{"x": 1}'), call("b", '{"x": "1"}'), call("c", "{}")])
    assert accepts(three, tools, choice)
    assert not accepts(three, tools, choice, parallel_tool_calls=False)
    for wrong in (call("a", '{"x": "1"}'), call("b", '{"x": 1}'), call("c", '{"x": 1}'), call("d", "{}"), "<tool_use>"):
        assert not accepts(wrong, tools, choice)
    for text in ("Only <text>\n", "First, text. " + three):
        assert accepts(text, tools, choice) == (choice == "auto")


@pytest.mark.parametrize(
    ("item", "good", "bad"),
    [
        ({"type": "integer", "format": "int64"}, "-1234567890123456789", "1" * 30),
        ({"type": "integer", "minimum": 5}, "5", "4"),
        ({"type": "number"}, "-122.419416", "0." + "3" * 30),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "0.25", "0"),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "null", "9" * 30),
        ({"type": "array", "items": {"type": "boolean"}}, "[true, false,true]", "[true,  false]"),
        ({"type": "array", "items": {"$ref": "#/$defs/Item"}}, "[[], [[]]]", "[1]"),
        ({"type": "object", "properties": {"format": {"const": 1}}}, '{"format": 1}', '{"other": 1}'),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', '{"a":\n1}'),
    ],
)
def test_values_fit_the_schema_and_runs_are_capped(accepts, item, good, bad):
    offer = [tool("f", holding(item))], {"function": {"name": "f"}}
    assert accepts(f'{{"x": {good}}}', *offer)
    assert not accepts(f'{{"x": {bad}}}', *offer)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"properties": 3},
        holding({"$ref": "#/$defs/Missing"}),
        holding({"$ref": "https://example.invalid/schema"}),
        holding({"type": "text"}),
        holding({"type": "string", "pattern": "("}),
        holding({"enum": ["x" * 200_000]}),
    ],
)
def test_a_bad_schema_is_refused(accepts, schema):
    with pytest.raises(RequestError, match="schema of tool 'f'") as caught:
        accepts("", [tool("f", schema)], "auto")
    assert caught.value.param == "tools[0].function.parameters"
