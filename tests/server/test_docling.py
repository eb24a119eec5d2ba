"""What Docling's API client sends, and the recipe in docs/docling.md."""

import base64
import io
import json
import re
from pathlib import Path

import httpx
import pytest
from PIL import Image
from tokenizers import Tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "docling.md"
CONTEXT = 2048
# Special tokens of the tiny model, which stand in for DocTags and for the end token.
TAG, CLOSING_TAG, END = "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "</s>"


@pytest.fixture
def convert(server, tiny_pixtral):
    """Sends the fields of Docling 2.155's `granite_docling` preset, and makes the model repeat one token."""
    tokenizer = Tokenizer.from_file(f"{tiny_pixtral}/tokenizer.json")
    Image.new("RGBA", (61, 79), "white").save(page := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(page.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "Convert this page to docling."}]
    preset = {"model": "org/alias", "temperature": 0.0, "max_tokens": CONTEXT, "stop": [CLOSING_TAG, END]}

    def convert(token, **fields):
        body = {"messages": [{"role": "user", "content": content}], **preset, **fields}
        body["logit_bias"] = {tokenizer.token_to_id(token): 100}
        return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)

    return convert


@pytest.mark.slow
def test_a_limit_of_the_whole_context_means_the_rest_of_it(convert):
    reply = convert(TAG).raise_for_status().json()
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["finish_reason"], usage["total_tokens"]) == ("length", CONTEXT)
    assert choice["message"]["content"] == TAG * usage["completion_tokens"]
    for limit in (CONTEXT - 1, CONTEXT + 1):
        assert "maximum context length" in convert(TAG, max_tokens=limit).text


@pytest.mark.slow
def test_the_closing_tag_stops_the_reply(convert):
    [choice] = convert(CLOSING_TAG).json()["choices"]
    assert (choice["finish_reason"], choice["stop_reason"], choice["message"]["content"]) == ("stop", CLOSING_TAG, "")


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"skip_special_tokens": True}, {"stop": [END, "plain"]}])
def test_other_requests_still_get_no_special_tokens(convert, fields):
    assert convert(TAG, max_tokens=3, **fields).json()["choices"][0]["message"]["content"] == ""


@pytest.mark.slow
def test_a_stream_has_the_tags_and_names_its_encoding(convert):
    response = convert(TAG, max_tokens=3, stream=True)
    assert response.charset_encoding == "utf-8"  # or `requests` would read it as Latin-1
    chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == TAG * 3
