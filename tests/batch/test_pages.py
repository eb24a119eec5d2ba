"""A row for each page of a PDF or a TIFF, and one for each video."""

import base64
import io
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.documents import edited, heic, pdf, tiff
from vlm.batch.rows import Outcome
from vlm.batch.tables import pages, table_source
from vlm.cli import main
from vlm.errors import ConfigError, EngineError

GREY = Image.new("RGB", (8, 8), "grey")
THREE, FAX = pdf(*"abc"), tiff(GREY, GREY)
MP4 = b"\0\0\0\x18ftypmp42" + bytes(30)


@pytest.fixture(autouse=True)
def files(echoed):
    save({"in/a.pdf": THREE, "in/b.PDF": pdf("a")})


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def cells(rows, *names):
    return [tuple(row[name] for name in names) if len(names) > 1 else row[names[0]] for row in rows]


@pytest.mark.parametrize(("output", "number"), [("out.csv", str), ("out.jsonl", int), ("out.parquet", int)])
def test_a_folder_of_pdfs(output, number, echoed):
    save({"in/2305.03393v1": pdf("a"), "in/notes": "Begins with %PDF-"})
    rows = echoed("in", output, "page {page}")
    assert list(rows[0]) == ["image", "page", "reply", "finish_reason", "error"]
    expected = [("2305.03393v1", 1), ("a.pdf", 1), ("a.pdf", 2), ("a.pdf", 3), ("b.PDF", 1)]
    assert cells(rows, "image", "page", "reply") == [(f, number(n), f"{f}#{n} page {n}") for f, n in expected]


def test_images_alone_have_no_page_column(echoed, caplog):
    save({"in/scan.tif": tiff(GREY), "in/phone.HEIC": heic(GREY), "in/clip.mp4": MP4})
    rows = echoed("in", pages=2)
    assert (list(rows[0])[:2], cells(rows, "reply")) == (["image", "reply"], ["phone.HEIC ?", "scan.tif ?"])
    assert echoed.summary.skipped == 3
    assert "without --file-types image pdf video, left out 3 files" in caplog.text
    assert "no pages to select" in caplog.text
    with pytest.raises(ConfigError, match="only PDFs and TIFFs have pages"):
        echoed("in", "other.csv", "{page}")


def test_the_flags_of_a_mixed_folder(echoed):
    save({"in/fax.tiff": FAX, "in/photo.png": b"\x89PNG", "in/clip.mov": MP4})
    assert cells(echoed("in"), "image", "page") == [("fax.tiff", 1), ("fax.tiff", 2), ("photo.png", None)]
    command = "run-batch -i in -o out.jsonl --model m --prompt ? --file-types image pdf video --pages 1,3-"
    echoed.replies.clear()
    assert main(command.split()) == 0
    assert echoed.replies == ["a.pdf#1 ?", "a.pdf#3 ?", "b.PDF#1 ?", "video:clip.mov ?"]
    assert cells(echoed("in", file_types="video"), "reply") == ["video:clip.mov ?"]


def test_videos_need_no_flag_in_a_folder_of_their_own_or_a_table(echoed):
    save({"clips/a.webm": b"", "clips/download": MP4, "t.csv": "clip,q\nclips/a.webm,x\nhttp://x.invalid/b.mp4?c,y"})
    rows = echoed("clips")
    assert (cells(rows, "reply"), "page" in rows[0]) == (["video:a.webm ?", "video:download ?"], False)
    assert cells(echoed("t.csv", "t.jsonl", "{q}"), "reply") == ["video:a.webm x", "video:http://x.invalid/b.mp4?c y"]


def test_a_job_resumes_page_by_page_and_counts_each_file_once(echoed, monkeypatch):
    answer, page_count, counted = echoed.answer, pages.page_count, []

    async def die_at_the_third(body, endpoint):
        if len(echoed.replies) == 2:
            raise EngineError("the engine died")
        return await answer(body, endpoint)

    echoed.answer = die_at_the_third
    with pytest.raises(EngineError):
        echoed("in")
    echoed.answer = answer
    monkeypatch.setattr(pages, "page_count", lambda file: counted.append(file.name) or page_count(file))
    assert len(echoed("in")) == 4
    assert (echoed.replies, counted) == (["a.pdf#3 ?", "b.PDF#1 ?"], ["a.pdf", "b.PDF"])
    save({"in/b.PDF": pdf("new", "pages")})
    echoed("in")
    assert echoed.replies == ["b.PDF#1 ?", "b.PDF#2 ?"]


@pytest.mark.parametrize("selection", ["2-3,7", " 3, 2 ", range(2, 1000), [3, 2]])
def test_a_selection_that_misses_a_file_is_an_error_row_and_a_wider_one_adds_pages(selection, echoed):
    rows = echoed("in", pages=selection)
    assert cells(rows, "image", "page") == [("a.pdf", 2), ("a.pdf", 3), ("b.PDF", None)]
    assert rows[2]["error"].startswith("b.PDF: pages is")
    assert rows[2]["error"].endswith("the file has 1 page")
    assert cells(echoed("in"), "error") == [None] * 4
    assert echoed.replies == ["a.pdf#1 ?", "b.PDF#1 ?"]


def test_a_file_that_cannot_be_read_is_one_error_row(echoed):
    save({"in/cut.pdf": THREE[:-400], "in/locked.pdf": edited(THREE, lambda writer: writer.encrypt("secret"))})
    *good, cut, locked = echoed("in")
    assert cells(good, "error") == [None] * 4
    assert cut["error"].startswith("cut.pdf: ") and "cut off" in cut["error"]
    assert locked["error"].startswith("locked.pdf: ") and "encrypted" in locked["error"]


def test_one_pdf_as_the_input_resumes_even_from_a_pipe(echoed, monkeypatch):
    assert cells(echoed("in/a.pdf"), "image", "page") == [("a.pdf", 1), ("a.pdf", 2), ("a.pdf", 3)]
    for content, answered in [(THREE, 3), (THREE, 0), (pdf(*"abd"), 3)]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert (len(echoed("-", "piped.csv")), echoed.summary.answered) == (3, answered)


def test_a_tables_own_page_column_selects(echoed):
    save({"x.png": b"\x89PNG", "t.csv": "file,Page\nin/a.pdf,2.0\nin/a.pdf,1\nx.png,iv\nin/a.pdf,iv\nin/a.pdf,4"})
    rows = echoed("t.csv")
    assert (list(rows[0])[:3], echoed.replies) == (["file", "Page", "reply"], ["a.pdf#2 ?", "a.pdf#1 ?", "x.png ?"])
    assert rows[3]["error"].startswith("in/a.pdf: the row's page is 'iv'")
    assert rows[4]["error"].endswith("the file has 3 pages")

    save({"t.csv": "file,page\nin/a.pdf,2-\nin/b.PDF,"})
    assert cells(echoed("t.csv", "2.csv"), "page", "page_2") == [("2-", "2"), ("2-", "3"), ("", "1")]
    assert cells(echoed("t.csv", "3.csv", pages=1), "reply") == ["a.pdf#1 ?", "b.PDF#1 ?"]


def test_an_image_goes_with_each_page_and_two_documents_go_whole(echoed, caplog):
    save({"x.png": b"", "t.csv": "l,r\nx.png,in/a.pdf\nin/b.PDF,in/a.pdf\nhttp://x.invalid/c.pdf,"})
    replies = cells(echoed("t.csv", image_columns=["l", "r"], pages="1-2"), "reply")
    assert replies == ["x.png a.pdf#1 ?", "x.png a.pdf#2 ?", "b.PDF#1 a.pdf#1-2 ?", "http://x.invalid/c.pdf#1-2 ?"]
    assert "a PDF named by URL stays one row (1 here)" in caplog.text
    replies = cells(echoed("t.csv", image_columns=["l", "r"]), "reply")
    assert replies[2:] == ["x.png a.pdf#3 ?", "b.PDF a.pdf ?", "http://x.invalid/c.pdf ?"]


def test_whole_files_are_one_row_each():
    source = table_source(save({"t.csv": "f,page\nin/a.pdf,\nin/a.pdf,2-3"}), "out.csv", "?", whole_files=True)
    assert [row.body()["messages"][0]["content"][0]["image_url"].get("pages") for row in source.rows()] == [None, "2-3"]


@pytest.mark.parametrize("prefix", ["", "data:application/pdf;base64,"])
def test_a_pdf_in_base64_is_written_once(prefix, echoed):
    cell = prefix + base64.b64encode(THREE).decode()
    assert cells(echoed(save({"t.tsv": f"data\tn\n{cell}\t1"})), "data", "page") == [(cell, 1), (None, 2), (None, 3)]


def test_a_pdf_in_parquet_is_written_once(echoed):
    schema = pa.schema([pa.field("data", pa.binary(), nullable=False), ("name", pa.string()), ("n", pa.int8())])
    pq.write_table(pa.table([[THREE, FAX], ["a.pdf", "b.pdf"], [1, 2]], schema), "t.parquet")
    rows = echoed("t.parquet", "out.parquet")
    assert cells(rows, "data", "n", "page") == [(THREE, 1, 1), (None, 1, 2), (None, 1, 3), (FAX, 2, 1), (None, 2, 2)]


def test_a_long_page_of_doctags_comes_back_whole_from_a_csv(echoed, caplog):
    doctags = " <doctag>" + '<text><loc_1><loc_2>=1, "é";\r\n- 2</text>\n' * 4000 + "</doctag>"
    assert cells(echoed(save({"t.csv": "f\nin/b.PDF"}), "out.csv", doctags), "reply") == [f"b.PDF#1 {doctags}"]
    assert "exceed Excel's limit" in caplog.text

    async def answer(body, endpoint):
        return Outcome(200, {"choices": [{"message": {"content": doctags}, "finish_reason": "repetition"}]})

    echoed.answer = answer
    assert cells(echoed("t.csv", "2.csv"), "reply", "finish_reason") == [(doctags, "repetition")]
    assert echoed.summary.cut_off == 1


def test_sampling_flags_reach_the_request(echoed, capsys):
    command = ["run-batch", "-i", "in/b.PDF", "-o", "out.csv", "--model", "m", "--prompt", "?", "--sampling-params"]
    fields = {"top_k": 2, "stop": ["</doctag>"], "logit_bias": {"5": -1}, "no_repeat_ngram_size": 9}
    fields |= {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}}
    for bad, cause in [({"top_kk": 1}, "mean top_k?"), ({"max_tokens": 2}, "disagree"), ({"top_p": 7}, "top_p must")]:
        assert main([*command, json.dumps(bad), "--max-tokens", "3"]) == 2
        assert cause in capsys.readouterr().err
    assert main([*command, json.dumps(fields), "--keep-special-tokens"]) == 0
    assert echoed.bodies[0].items() >= (fields | {"skip_special_tokens": False, "temperature": 0}).items()


@pytest.mark.parametrize(
    ("input", "options", "cause"),
    [
        ("in", {"pages": "3-1"}, "--pages: must be page numbers"),
        ("in", {"pages": 0}, "--pages"),
        ("in", {"file_types": ["docx"]}, "image, pdf, video"),
        ("in", {"file_types": "video"}, "no videos in"),
        ("in/a.pdf", {"file_types": "pdf"}, "is for a folder"),
        ("in/a.pdf", {"prompt": None}, "needs a prompt"),
        ("in/list.csv", {}, "names the columns"),
    ],
)
def test_refused_before_any_work(input, options, cause, echoed):
    save({"in/list.csv": "a.pdf\nb.PDF"})
    with pytest.raises(ConfigError, match=cause):
        echoed(input, **options)
