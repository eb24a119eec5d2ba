"""What Docling's API client sends, and the recipe in docs/docling.md."""

import base64
import csv
import io
import json
import re
import shlex
from pathlib import Path

import httpx
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests.support.documents import pdf
from vlm.cli import main

pytestmark = pytest.mark.slow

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


def test_a_limit_of_the_whole_context_means_the_rest_of_it(convert):
    reply = convert(TAG).raise_for_status().json()
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["finish_reason"], usage["total_tokens"]) == ("length", CONTEXT)
    assert choice["message"]["content"] == TAG * usage["completion_tokens"]
    for limit in (CONTEXT - 1, CONTEXT + 1):
        assert "maximum context length" in convert(TAG, max_tokens=limit).text


def test_the_closing_tag_stops_the_reply(convert):
    [choice] = convert(CLOSING_TAG).json()["choices"]
    assert (choice["finish_reason"], choice["stop_reason"], choice["message"]["content"]) == ("stop", CLOSING_TAG, "")


@pytest.mark.parametrize("fields", [{"skip_special_tokens": True}, {"stop": [END, "plain"]}])
def test_other_requests_still_get_no_special_tokens(convert, fields):
    assert convert(TAG, max_tokens=3, **fields).json()["choices"][0]["message"]["content"] == ""


def test_a_stream_has_the_tags_and_names_its_encoding(convert):
    response = convert(TAG, max_tokens=3, stream=True)
    assert response.charset_encoding == "utf-8"  # or `requests` would read it as Latin-1
    chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)]
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == TAG * 3


def test_the_recipe_writes_markdown_for_each_pdf(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("pdfs/2024").mkdir(parents=True)
    Path("pdfs/2024/größe.pdf").write_bytes(pdf("one", "two"))
    Path("pdfs/cut.pdf").write_bytes(pdf("one")[:300])
    Path("pdfs/memo.pdf").write_bytes(pdf("one"))
    command, recipe = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)[:2]
    flags = ["--url", server.url, "--model", "tiny", "--max-tokens", "1", "--concurrency", "1"]
    main([*shlex.split(command.replace("\\\n", ""))[1:], *flags])

    # The job's own rows, with DocTags in place of the random model's replies. The last is left cut off.
    box = "<loc_10><loc_10><loc_400><loc_40>"
    replies = [
        (f"<section_header_level_1>{box}Größe</section_header_level_1>", "stop"),
        (f"<otsl>{box}<ched>Part<ched>Kind<nl><fcel>Bolt<fcel>Zinc<nl></otsl></doctag>", "stop"),
        (f"<text>{box}Call back.</text><text>", "length"),
    ]
    with Path("pages.csv").open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    for row, (tags, reason) in zip([row for row in rows if not row["error"]], replies, strict=True):
        row.update(reply=f"<doctag>{tags}", finish_reason=reason)
    with Path("pages.csv").open("w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table).writerows([rows[0].keys(), *(row.values() for row in rows)])
    capsys.readouterr()

    exec(recipe, {})
    report = Path("markdown/2024/größe.pdf.md").read_text(encoding="utf-8")
    assert re.findall(r"#+|\w+", report) == ["##", "Größe", "Part", "Kind", "Bolt", "Zinc"]
    assert re.search(r"\| Bolt +\| Zinc +\|", report)
    assert Path("markdown/memo.pdf.md").read_text() == "Call back."
    failed, cut_off = capsys.readouterr().out.splitlines()
    assert failed.startswith("cut.pdf") and "the PDF" in failed
    assert cut_off == "memo.pdf, page 1: the reply was cut off"
