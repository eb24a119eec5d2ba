"""Jobs over folders and tables, through the job function and a backend that echoes."""

import base64
import codecs
import csv
import datetime
import decimal
import json
import os
import re
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from tests.support.documents import pdf
from vlm.batch.job import run_job
from vlm.batch.rows import Outcome
from vlm.batch.tables import table_source
from vlm.batch.tables.output import ReplyColumns
from vlm.cli.parser import FlagParser
from vlm.cli.table_flags import add_table_flags, table_options
from vlm.errors import ConfigError
from vlm.sampling_params import SamplingParams
from vlm.user_files import read_text

PNG = b"\x89PNG"
ADDED = ["reply", "finish_reason", "error"]


class Echo:
    """Replies with what follows each image's signature, then the prompt. A prompt that ends in ... is cut off."""

    concurrency = 4

    def __init__(self):
        self.bodies = []

    def identity(self):
        return {"model": "echo"}

    def session(self):
        return nullcontext()

    async def answer(self, body, endpoint=None):
        self.bodies.append(body)
        *images, text = body["messages"][-1]["content"]
        sources = [part["image_url"]["url"] for part in images]
        try:
            sources = [source.read_bytes() if isinstance(source, Path) else source for source in sources]
        except OSError as error:
            return Outcome.failure(str(error))
        seen = [source if isinstance(source, str) else source.removeprefix(PNG).decode() for source in sources]
        reason = "length" if text["text"].endswith("...") else "stop"
        choice = {"message": {"content": " ".join([*seen, text["text"]])}, "finish_reason": reason}
        return Outcome(200, {"choices": [choice]})


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images("a.png", "b.png")


def save_images(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_bytes(PNG + ascii(name.stem)[1:-1].encode())


def save(content, name="in.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def run(input, prompt, output="out.jsonl", **options):
    """The rows of the output, and the requests that were sent."""
    backend = Echo()
    run_job(table_source(input, output, prompt, **options), backend, progress=False)
    if output.lower().endswith(".parquet"):
        return pq.read_table(output), backend.bodies
    with Path(output).open(encoding="utf-8-sig", newline="") as file:
        return list(map(json.loads, file) if output.endswith(".jsonl") else csv.DictReader(file)), backend.bodies


def column(rows, name):
    return [row[name] for row in rows]


def cells_of(content, **options):
    """The first cell of each row as it is read, or None for a row with a problem."""
    rows = table_source(save(content), "out.csv", "{q}", **options).rows()
    return [None if row.payload.problem else row.payload.cells[0] for row in rows]


PLAIN = 'image,zip,text\na.png,007,"café, ""x"""\nb.png,010,€5\n'
SEMICOLONS = 'image;zip;text\na.png;007;"café, ""x"""\nb.png;010;€5\n'
SAVED = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "blank lines": "\n" + PLAIN.replace("\n", "\n\n,,\n"),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "utf-16 tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "utf-16 unmarked": PLAIN.encode("utf-16-be"),
    "windows-1252 semicolons": SEMICOLONS.encode("cp1252"),
    "sep line": "sep=~\r\n" + SEMICOLONS.replace(";", "~"),
    "title": "Photos of May\n\n" + SEMICOLONS,
    "fenced": f"```csv\n{PLAIN}```\n",
    "spaced": SEMICOLONS.replace(";", ", "),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(content):
    rows, _ = run(save(content, "IN.CSV"), "{text}")
    assert [list(row.values()) for row in rows] == [
        ["a.png", "007", 'café, "x"', 'a café, "x"', "stop", None],
        ["b.png", "010", "€5", "b €5", "stop", None],
    ]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["一级", "分类"])  # one byte of 一 is zero, as of a Latin letter
def test_unmarked_utf_16_may_begin_with_any_letter(word, encoding):
    table = save(f"{word},image\ncat,a.png\n".encode(encoding))
    prompt = save(f"{word}: is it a {{{word}}}?".encode(encoding), "prompt.txt")
    assert column(run(table, Path(prompt))[0], "reply") == [f"a {word}: is it a cat?"]


def test_another_encoding_and_delimiter_must_be_named():
    save("q!n\nПривет мир!1\n".encode("cp1251"))
    with pytest.raises(ConfigError, match="--encoding"):
        run("in.csv", "{q}")
    assert column(run("in.csv", "{q}", encoding="cp1251", delimiter="!")[0], "reply") == ["Привет мир"]


WORDS = {
    "utf-8": ["é", "Kraków", "猫", "🙂", "PAR1 é", "<meta charset=latin-1> é", "\x1b[1m é", "Ã©"],
    "cp1252": ["café", "€5", "PAR1 é", "<meta charset=utf-8> é", "\x1b[1m é", "«\xa0été\xa0»", "ÉTÉ…"],
    **{name: ["a cat", "é猫🙂"] for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize(("encoding", "word"), [(name, word) for name, words in WORDS.items() for word in words])
def test_one_word_is_enough_to_tell_the_encoding(encoding, word):
    assert cells_of(f"q\n{word}".encode(encoding)) == [word]
    if encoding != "cp1252":
        assert read_text(Path(save(f"{word}\r\n?".encode(encoding)))) == f"{word}\n?"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_only_accent_may_end_a_large_file(encoding):
    cells = ["x" * 10_000] * 100 + ["café"]
    assert cells_of("\n".join(["q", *cells]).encode(encoding)) == cells


def test_windows_1252_may_begin_with_what_is_also_utf_8():
    cells = ["CAFÉ…", "crème", "brûlée", "“PÅ”", "IRMÃ…", "“på…”", "«è…»"]
    assert cells_of("\n".join(["q", *cells]).encode("cp1252")) == cells


@pytest.mark.parametrize("word", ["crème brûlée", "да", "猫", "🙂"])
def test_utf_8_that_is_damaged_at_its_start_is_not_garbled(word):
    content = b"q\ncaf\xe9\n" + word.encode()
    with pytest.raises(ConfigError, match="--encoding"):
        cells_of(content)
    assert cells_of(content, encoding="utf-8") == cells_of(codecs.BOM_UTF8 + content) == [None, word]


@pytest.mark.parametrize("content", ["Müller".encode("cp1252"), PNG + b"\r\n\x1a\n\0\0\0\rIHDR", bytes(40)])
def test_a_prompt_file_must_be_unicode_text(content):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read_text(Path(save(content)))


def test_a_bad_row_is_one_error_row():
    lines = ["image,q", 'a.png,"open', "b.png,é é", "a.png,x,extra", "gone.png,x", ",x", "a.png,\udcff", 'b.png,"a\nb"']
    rows, _ = run(save("\n".join(lines).encode(errors="surrogateescape")), "{q}", "out.csv")
    assert column(rows, "reply") == ["", "b é é", "", "", "", "", "b a\nb"]
    for row, cause in zip(rows, ["line 2.*quote", "^$", "extra", "gone.png", "no image", "utf-8", "^$"], strict=True):
        assert re.search(cause, row["error"])


def test_a_folder_with_strays_and_the_output_inside():
    odd = ["in/10.JPG", "in/2.png", "in/=x {y}, 'z'\n.webp", "in/download", "in/sub/é.png"]
    save_images(*odd, "in/._2.png", "in/.cache/x.png", "in/__MACOSX/y.png")
    save("notes", "in/notes.txt")
    save("notes", "in/README")
    Path("in/sub/loop").symlink_to("..")
    rows, _ = run("in", "{image}", "in/out.jsonl")
    assert column(rows, "image") == [name[3:] for name in (odd[1], odd[0], *odd[2:])]
    assert rows[0] == {"image": "2.png", "reply": "2 2.png", "finish_reason": "stop", "error": None}
    assert run("in", "{image}", "in/out.jsonl") == (rows, [])


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "OUT.PARQUET"])
def test_a_file_name_that_is_not_utf8(output):
    save_images(os.fsdecode(b"in/caf\xe9.png"))
    rows, sent = run("in", "{image}", output)
    assert len(rows) == len(sent) == 1


def test_image_cells():
    save_images("data/sub/c.png", "data/e\u0301.png")
    cells = ["sub/c.png", " sub\\c.png", "é.png", str(Path("a.png").absolute()), "https://example.invalid/x?y"]
    rows, _ = run(save("\n".join(["photo", *cells]), "data/in.csv"), "?")
    assert column(rows, "reply") == ["c ?", "c ?", r"e\u0301 ?", "a ?", "https://example.invalid/x?y ?"]


def save_table(name, **columns):
    if name.endswith(".parquet"):
        pq.write_table(pa.table(columns), name)
        return name
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if name.endswith(".tsv") else ",")
        writer.writerows([columns, *zip(*columns.values(), strict=True)])
    return name


UNSEEN = {
    "documents": ("file", ["report.pdf", "b.docx"]),
    "files that exist": ("source", ["notes", "notes"]),
    "paths that do not": ("input_file", ["scans/0001", "scans/0002"]),
    "a bucket": ("source", ["s3://bucket/1", "s3://bucket/2"]),
    "a list as text": ("pages", ["['a.png', 'b.png']", '["a.png"]']),
    "after the sample": ("extra", [""] * 70 + ["report.pdf"]),
    "an image after the sample": ("extra", [""] * 70 + ["a.png"]),
}


@pytest.mark.parametrize("table", ["in.csv", "in.tsv", "in.parquet"])
@pytest.mark.parametrize(("name", "cells"), UNSEEN.values(), ids=UNSEEN)
def test_files_that_the_model_would_not_see_stop_the_job(table, name, cells):
    save("text", "notes")
    save_table(table, **{name: cells}, question=["Why?"] * len(cells))
    with pytest.raises(ConfigError, match=f"'{name}'.*--no-images") as caught:
        run(table, "{question}")
    assert len(str(caught.value)) < 400
    assert set(column(run(table, "{question}", image_columns=[])[0], "reply")) == {"Why?"}


@pytest.mark.parametrize("cell", [b"%PDF" * 99, {"bytes": b"RIFF" * 99, "path": "a.wav"}, {"name": "a.pdf"}])
def test_parquet_cells_that_hold_other_files_stop_the_job(cell):
    with pytest.raises(ConfigError, match="'data' holds files"):
        run(save_table("in.parquet", data=[cell], question=["Why?"]), "{question}")


def test_the_file_that_cannot_be_sent_is_the_one_named():
    with pytest.raises(ConfigError, match=r"such as 'b\.docx'"):
        run(save_table("in.csv", file=["a.pdf", "b.docx"], question=["Why?"] * 2), "{question}")


def test_text_is_not_taken_for_files(caplog):
    Path("cat").mkdir()
    others = {"label": ["cat"] * 3, "note": ["see a.pdf", "N/A", "1.5"], "mail": ["a@example.com"] * 3, "x": [""] * 3}
    assert len(run(save_table("in.csv", q=list("abc"), **others), "{q}")[1]) == 3
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("content", "prompt"), [("file\na.pdf", "{file}"), ("image,file\na.png,a.pdf", "?")])
def test_files_in_the_prompt_or_beside_images_get_a_warning(content, prompt, caplog):
    assert len(run(save(content), prompt)[1]) == 1
    assert "'file' holds files that the model would not see" in caplog.text


@pytest.mark.parametrize("table", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_an_image_in_bare_base64(table, encode):
    text = encode(PNG + b"~?>" * 99).decode()
    save_table(table, data=[text, text.rstrip("=\n")], origin=["gone.png"] * 2)
    assert column(run(table, "?")[0], "reply") == ["~?>" * 99 + " ?"] * 2


def test_a_folders_other_files_are_counted_but_not_the_jobs_own(caplog):
    save("?", "prompt.txt"), save("%PDF", "a.pdf"), save("%PDF", "b.pdf")
    for _ in range(2):
        caplog.clear()
        summary = run_job(table_source(".", "out.csv", Path("prompt.txt")), Echo(), progress=False)
        assert (summary.total, summary.skipped) == (2, 2)
        [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
        assert warning.endswith("not images: 2 .pdf")


def test_several_image_columns_come_in_the_order_given():
    rows, _ = run(save("before,after\na.png,b.png\na.png,\n"), "?", image_columns=["after", "before"])
    assert column(rows, "reply") == ["b a ?", "a ?"]


@pytest.mark.parametrize("first", ["id", "note"])
def test_rows_are_known_wherever_they_move(first):
    def sent(*lines):
        rows, bodies = run(save("\n".join([f"{first},image,q", *lines])), "{q}")
        assert [",".join(list(row.values())[:3]) for row in rows] == list(lines)
        assert column(rows, "reply") == [f"{line[2]} {line[8:]}" for line in lines]
        return sorted(body["messages"][0]["content"][-1]["text"] for body in bodies)

    one, two, clash, three = "1,a.png,one", "2,b.png,two", "2,a.png,clash", "3,a.png,three"
    assert sent(one, two, one, clash) == ["clash", "one", "one", "two"]
    assert sent(clash, three, two, one, one) == ["three"]
    assert sent(one, two, clash) == []
    assert sent(one, one, one, two, clash, "3,a.png,edited") == ["edited", "one"]
    os.utime("b.png", ns=(1, 1))
    assert sent(one, two, clash) == ["two"]


def test_a_resume_opens_no_image(monkeypatch):
    run(".", "?")
    monkeypatch.setattr(Path, "read_bytes", None)
    assert run(".", "?")[1] == []


def test_parquet_columns_keep_their_types():
    table = pa.table(
        {
            "picture": [{"bytes": PNG + b"x", "path": "x.png"}, {"bytes": None, "path": "a.png"}, None],
            "file_name": ["x.png", "a.png", "c.png"],
            "id": pa.array([1, 2, None], pa.int8()),
            "when": pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2020, 1, 2)] * 3,
            "price": [decimal.Decimal("1.50")] * 3,
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
            "tags": [["p"], [], None],
            "score": [float("inf"), 0.5, None],
        }
    )
    pq.write_table(table, "in.parquet", row_group_size=2)
    out, _ = run("in.parquet", "{price} {tags}", "out.parquet")
    assert out.select(table.column_names).schema == pq.read_schema("in.parquet")
    assert all(out[name].combine_chunks().equals(table[name].chunk(0)) for name in ("picture", "id", "when", "score"))
    assert out["kind"].to_pylist() == ["u", "v", "u"]
    assert out["reply"].to_pylist() == ['x 1.50 ["p"]', "a 1.50 []", None]
    [row, *_], _ = run("in.parquet", "?")
    assert (row["day"], row["price"], row["tags"], row["score"]) == ("2020-01-02", "1.50", ["p"], "inf")
    assert re.match(r"1970-01-01.00:00:00\.000000001", row["when"])  # pandas, if it is installed, puts a T there


@pytest.mark.parametrize("cell", [PNG + b"x" * 99, [PNG + b"x" * 99]])
def test_parquet_binary_images(cell):
    pq.write_table(pa.table({"data": [cell]}), "in.parquet")
    [row], _ = run("in.parquet", "?", "out.csv")
    assert row["reply"] == "x" * 99 + " ?"
    assert "<103 bytes>" in row["data"]


class Animal(BaseModel):
    name: str
    legs: int | None
    error: bool
    tags: list[str]


def test_schema_fields_clashes_and_cut_off_replies():
    whole = {"name": "cat", "legs": 4, "error": False, "tags": ["é"]}
    replies = [json.dumps(whole), '{"name": "ca...', json.dumps(whole | {"legs": 2**70, "more": 1})]
    pq.write_table(pa.table({"name": list("xyz"), "reply": replies}), "in.parquet")
    out, sent = run("in.parquet", "{reply}", "out.parquet", schema=Animal)
    assert sent[0]["structured_outputs"] == {"json": Animal.model_json_schema()}
    assert out.column_names == ["name", "reply", "name_2", "legs", "error_2", "tags", "reply_2", *ADDED[1:]]
    assert [list(row.values())[2:] for row in out.to_pylist()] == [
        ["cat", 4, False, '["é"]', None, "stop", None],
        [None, None, None, None, replies[1], "length", None],
        ["cat", None, False, '["é"]', replies[2], "stop", None],
    ]


def test_repeated_and_missing_column_names():
    [row], _ = run(save(",q,q,q_2\n0,a,b,c\n"), "{q}{q_3}")
    assert list(row.items())[:5] == [("column_1", "0"), ("q", "a"), ("q_3", "b"), ("q_2", "c"), ("reply", "ab")]


def test_no_csv_cell_is_a_formula():
    formulas, numbers = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "＝1"], ["-5", "+1.5", "007"]
    rows, _ = run(save("\n".join(["=q", *formulas, *numbers])), "{=q}", "out.csv")
    assert column(rows, "'=q") == column(rows, "reply") == [f"'{text}" for text in formulas] + numbers
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)


def test_semicolons_are_kept_for_the_spreadsheet_that_wrote_them():
    run(save(SEMICOLONS), "?", "out.csv")
    assert Path("out.csv").read_bytes()[3:].startswith(b'"image";"zip"')


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_table_with_no_rows(output):
    assert len(run(save("image,q\n"), "{q}", output)[0]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_and_their_files(encoding):
    save('{{"say": "{Q}"}}\r\n'.encode(encoding), "prompt.txt")
    save('{"properties": {"say": {"type": "string"}}}'.encode(encoding), "schema.json")
    parser = FlagParser()
    add_table_flags(parser)
    assert table_options(parser.parse([])) == {}
    flags = "--prompt-file prompt.txt --schema schema.json --system-prompt {q}! --max-tokens 9 --temperature 1"
    [row], [body] = run(save("q,image\né,a.png\n"), **table_options(parser.parse([*flags.split(), "--no-images"])))
    assert row["say"] == "é"
    assert (body["max_tokens"], body["temperature"], body["messages"][0]["content"]) == (9, 1, "é!")


@pytest.mark.parametrize(
    ("params", "sent"), [(None, (0, None)), (SamplingParams(), (1, 0)), ({"top_k": 0}, (0, 0)), ({"top_k": 2}, (0, 2))]
)
def test_what_was_asked_for_is_not_left_to_the_models_defaults(params, sent):
    [body, _] = run(".", "?", sampling_params=params)[1]
    assert (body["temperature"], body.get("top_k")) == sent


def test_a_prediction_is_sent_as_the_api_takes_it():
    [body, _] = run(".", "?", sampling_params={"prediction": "A cat."})[1]
    assert body["prediction"] == {"type": "content", "content": "A cat."}


@pytest.mark.parametrize("change", [{"prompt": "!"}, {"schema": Animal}, {"sampling_params": {"max_tokens": 3}}])
def test_other_settings_do_not_resume(change):
    run(".", "?")
    with pytest.raises(ConfigError, match=next(iter(change.get("sampling_params", change)))):
        run(".", **{"prompt": "?"} | change)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (PLAIN, {"prompt": "{txt}"}, "'txt'.*'image', 'zip', 'text'"),
        (PLAIN, {"prompt": 'Say {"a": 1}'}, "literal braces"),
        (PLAIN, {"prompt": "a { b"}, "lone {"),
        (PLAIN, {"prompt": None}, "needs a prompt"),
        (PLAIN, {"id_column": "key"}, "--id-column.*'key'"),
        (PLAIN, {"output": "out.xlsx"}, "must end in"),
        (PLAIN, {"input": "gone.csv"}, "No such file"),
        (PLAIN, {"input": ".", "delimiter": ";"}, "for a CSV input"),
        (PLAIN, {"encoding": "klingon"}, "unknown encoding"),
        (PLAIN, {"schema": '{"animal": "string"}'}, "not a JSON schema"),
        (PLAIN, {"schema": '{"type": "object",}'}, "comma"),
        (PLAIN, {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (PLAIN, {"sampling_params": {"n": 2}}, "one reply"),
        (PLAIN, {"sampling_params": {"prediction": [5]}}, "must be text"),
        (PLAIN, {"sampling_params": [SamplingParams()]}, "not list"),
        (PLAIN, {"sampling_params": {"temperature": -1}}, "temperature"),
        ("x,y\na.png,b.png\n", {}, "several columns.*'x', 'y'"),
        ("link,q\nhttps://example.invalid/1,x\n", {"prompt": "{q}"}, "cannot tell.*'link'"),
        ("q\nx\n", {}, "every row would ask the same"),
        ("a.png\nb.png\n", {}, "names the columns"),
        ("", {}, "is empty"),
        (b"PK\x03\x04", {}, "workbook"),
        (PNG + b"\r\n\x1a\n\0\0\0\rIHDR", {}, "not UTF-8, UTF-16 or Windows-1252 text"),
    ],
)
def test_refused_before_any_work(content, options, cause):
    with pytest.raises(ConfigError, match=cause):
        table_source(**{"input": save(content), "output": "out.csv", "prompt": "?"} | options)


def rows_of_text(count):
    return save("id,q\n" + "".join(f"{i},text\n" for i in range(count))), "{q}"


def pages_of_a_pdf(count):
    return save(pdf(*[""] * (count // 3)), "in.pdf"), "{page}"


# With pages, Python's free lists are still filling up. To keep the rows would take a megabyte.
@pytest.mark.parametrize(("make", "slack"), [(rows_of_text, 50_000), (pages_of_a_pdf, 200_000)])
def test_memory_does_not_grow_with_rows(make, slack):
    def peak(count):
        input, prompt = make(count)
        source = table_source(input, "out.csv", prompt)
        tracemalloc.start()
        try:
            source.write(((row, Outcome.failure("no")) for row in source.rows()), Path("out.csv"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(300)
    assert peak(3000) < small + slack


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_detecting_the_encoding_does_not_load_the_file(encoding):
    assert cells_of("q\ncafé".encode(encoding)) == ["café"]  # loads the detector
    table = save(("q\n" + ("x" * 1000 + "\n") * 4000 + "café").encode(encoding))
    tracemalloc.start()
    try:
        table_source(table, "out.csv", "{q}")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_reply_in_parts_or_a_refusal_reaches_the_table():
    columns = ReplyColumns({"type": "object", "properties": {"n": {"type": "integer"}}}, [])

    def cells(**message):
        return columns.cells(Outcome(200, {"choices": [{"message": message, "finish_reason": "stop"}]}))

    assert cells(content=[{"type": "thinking"}, {"type": "text", "text": '{"n": 1}'}]) == [1, None, "stop", None]
    assert cells(content=None, refusal="No.") == [None, "No.", "stop", None]
