"""`run_batch` on rows from Python."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from tests.support.documents import pdf
from tests.support.photos import noise
from vlm.batch.tables import table_source
from vlm.errors import ConfigError


def test_a_generator_resumes(echoed):
    def rows(count):
        return ({"image": Image.new("L", (4, 4), n), "q": n, **({"late": "x"} if n == 2 else {})} for n in range(count))

    echoed(rows(2), prompt="{q}")
    output = echoed(rows(3), prompt="{q}")
    assert echoed.replies == ["bytes 2"]
    assert [(row["q"], row["late"], row["reply"]) for row in output] == [
        (0, None, "bytes 0"),
        (1, None, "bytes 1"),
        (2, "x", "bytes 2"),
    ]


def test_cells_may_be_paths_bytes_and_pictures(echoed):
    Path("a.pdf").write_bytes(document := pdf("one", "two"))
    (exif := Image.Exif())[0x0112] = 6
    noise(30, 20).save("turned.jpg", exif=exif)
    with Image.open("turned.jpg") as closed:
        pass
    with Image.open("turned.jpg") as turned:
        cells = [turned, np.zeros((5, 7, 3), np.uint8), Path("a.pdf"), "turned.jpg", bytearray(document), closed]
        rows = echoed({"file": cell} for cell in cells)
        upright = ImageOps.exif_transpose(turned).tobytes()
    replies = ["bytes", "bytes", "a.pdf#1", "a.pdf#2", "turned.jpg", "bytes#1", "bytes#2"]
    assert [row["reply"] for row in rows] == [*(f"{reply} ?" for reply in replies), None]
    assert rows[-1]["error"].startswith("the column 'file': ") and "closed" in rows[-1]["error"]
    sent = [Image.open(io.BytesIO(body["messages"][0]["content"][0]["image_url"]["url"])) for body in echoed.bodies[:2]]
    assert (sent[0].tobytes(), sent[1].size) == (upright, (7, 5))


def test_a_data_frames_gaps_are_empty_and_a_buffer_is_its_bytes(echoed):
    Path("a.pdf").write_bytes(document := pdf("one"))
    with Path("a.pdf").open("rb") as file:
        rows = echoed(({"f": f, "n": pd.NA, "t": pd.NaT} for f in (io.BytesIO(document), file)), prompt="[{n}{t}]")
    assert [row["reply"] for row in rows] == ["bytes#1 []", None]
    assert "an open file" in rows[1]["error"]


def test_columns_keep_their_types_in_parquet(echoed):
    first = {"n": np.int64(1), "x": 1, "ok": True, "raw": b"\x00", "mixed": 1, "big": 2**70, "gap": float("nan")}
    rows = echoed([first, first | {"x": 0.5, "mixed": "a", "gap": "text"}], "out.parquet", "{n}")
    types = [str(field.type) for field in pq.read_schema("out.parquet")]
    assert types[:7] == ["int64", "double", "bool", "binary", "string", "string", "string"]
    assert list(rows[0].values())[:7] == [1, 1.0, True, b"\x00", "1", str(2**70), None]


def test_without_a_prompt_the_rows_are_lines_of_a_batch_file(echoed):
    def lines(*ids):
        body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "é\n"}]}]}
        return ({"custom_id": name, "body": body} for name in ids)

    echoed(lines("a"), prompt=None)
    output = echoed(lines("a", "b", None), prompt=None)
    assert echoed.replies == ["é\n"]
    assert [(line["custom_id"], line["error"] and line["error"]["message"]) for line in output] == [
        ("a", None),
        ("b", None),
        (None, "line 3: custom_id is missing"),
    ]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"q": 1}, "a.png"], {}, "row 2 must be a dict"),
        ({"q": [1, 2]}, {}, "iterable of dicts, not dict"),
        (iter(()), {}, "no rows"),
        (iter(()), {"prompt": None}, "no rows"),
        ([{"q": 1}], {"delimiter": ";"}, "not for rows from Python"),
        ([{"image": "a.png"}], {"prompt": None}, "need a prompt"),
        ([{"custom_id": "a", "body": {"x": b""}}], {"prompt": None}, "row 1 is not a line"),
    ],
)
def test_refused_before_any_work(rows, options, cause, echoed):
    with pytest.raises(ConfigError, match=cause):
        echoed(rows, **options)


def test_memory_does_not_grow_with_rows(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            source = table_source(({"q": f"{n:10000}"} for n in range(count)), tmp_path / "out.csv", "{q}")
            assert sum(1 for _ in source.rows()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(100)
    assert peak(1000) < small + 100_000
