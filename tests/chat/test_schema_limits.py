"""Schemas that would overflow the grammar compiler's stack, and so end the process."""

import pytest

from vlm import LLM, SamplingParams
from vlm.errors import RequestError


def chain(links, nesting):
    def nested(schema):
        for _ in range(nesting):
            schema = {"items": schema}
        return schema

    definitions = {str(link): nested({"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions | {str(links): {"type": "string"}}}


def call(llm, schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return llm.chat(
        [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3), tools=tools, tool_choice="required"
    )


@pytest.mark.parametrize(("links", "nesting"), [(60, 50), (2800, 0), (1400, 1)])
def test_a_deep_chain_of_references_is_refused(tiny_llama, links, nesting):
    with LLM(tiny_llama) as llm:
        with pytest.raises(RequestError, match="levels deep"):
            call(llm, chain(links, nesting))
        assert call(llm, chain(20, 1))[0].finished
