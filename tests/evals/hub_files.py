"""Parquet files with the hub datasets' schemas, and made-up questions."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_COMMON = ["id", "question", "options", "explanation", *(f"image_{n}" for n in range(1, 8))]
_COMMON += ["img_type", "answer", "topic_difficulty"]
MMMU = [*_COMMON, "question_type", "subfield"]
PRO = [*_COMMON, "subject"]
VISION = ["id", "image", "options", "answer", "subject"]


def png(shade=0, mode="RGB"):
    file = io.BytesIO()
    Image.new("L", (32, 32), shade).convert(mode).save(file, "PNG")
    return file.getvalue()


def cell(data):
    return {"bytes": data, "path": "made_up.png"}


def row(question_id, **columns):
    return {
        "id": question_id,
        "question": f"What is {question_id}? <image 1>",
        "options": "['a cat', 'a dog', 'a newt']",
        "explanation": "",
        "image_1": cell(png()),
        "image": cell(png()),
        "img_type": "['Photographs']",
        "answer": "B",
        "topic_difficulty": "Easy",
        "question_type": "multiple-choice",
    } | columns


def write(path, rows, columns=MMMU, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema([(name, _IMAGE if name.startswith("image") else pa.string()) for name in columns])
    pq.write_table(pa.Table.from_pylist(rows, schema), path, **options)


def write_mmmu(folder, subjects=("Art", "Art_Theory", "Math"), splits=("dev", "validation"), count=2, **columns):
    for subject in subjects:
        for split in splits:
            rows = [row(f"{split}_{subject}_{n + 1}", **columns) for n in range(count)]
            write(folder / subject / f"{split}-00000-of-00001.parquet", rows)
    return folder
