import json
import random
from fnmatch import fnmatch

import pyarrow as pa
import pytest

from tests.evals.hub_files import PRO, VISION, cell, png, row, write, write_mmmu
from vlm.errors import ConfigError, RequestError
from vlm.evals.benchmarks import VARIANTS, parse_subjects
from vlm.evals.dataset import Dataset, Selection, find_files
from vlm.evals.prompts import message_content, read_template

TEMPLATE = "{question}\n{options}\nGo."
IMAGES = {f"image_{n}": cell(b"%d" % n) for n in (1, 2, 3)}


def load(data, benchmark="mmmu", split="validation", **options):
    selection = Selection(benchmark, split, **options)
    return Dataset(find_files(selection, data and str(data)), selection)


def flat(item, template=TEMPLATE, **options):
    return [part.get("text") or part["image_url"]["url"] for part in message_content(item, template, **options)]


@pytest.fixture
def item(tmp_path):
    def make(**columns):
        write(tmp_path / "Art/validation-00000-of-00001.parquet", [row("validation_Art_1", **columns)])
        return next(load(tmp_path).items())

    return make


def test_split_subjects_and_limit(tmp_path):
    write_mmmu(tmp_path)
    assert len(load(tmp_path).questions) == 6
    assert list(load(tmp_path, split="dev", subjects=["Art"]).questions) == ["dev_Art_1", "dev_Art_2"]
    assert [each.question.subject for each in load(tmp_path, limit=4).items()] == ["Art", "Art", "Art_Theory", "Math"]
    assert parse_subjects(["art theory,MATH", "Art & Design"]) == ["Art", "Art_Theory", "Design", "Math", "Music"]


def test_the_lmms_lab_layout(tmp_path):
    write(tmp_path / "data/validation-00000-of-00001.parquet", [row("validation_Art_1"), row("validation_Math_1")])
    assert [each.question.id for each in load(tmp_path, subjects=["Math"]).items()] == ["validation_Math_1"]
    with pytest.raises(ConfigError, match="no validation questions in Music"):
        load(tmp_path, subjects=["Math", "Music"])


def test_the_configs_of_mmmu_pro(tmp_path):
    for (variant, folder), count in zip(VARIANTS.items(), (12, 4, 10), strict=True):
        for shard, name in enumerate(["test_Art_1", "validation_Math_1"]):
            rows = [row(name, options=str([["x"] * count] if shard else ["x"] * count))]
            write(tmp_path / folder / f"test-0000{shard}-of-00002.parquet", rows, VISION if count == 10 else PRO)
        items = list(load(tmp_path, "mmmu-pro", "test", variant=variant).items())
        assert [len(each.question.options) for each in items] == [count, count]
    assert flat(items[0]) == [png(), "\nGo."]


def test_one_benchmark_does_not_pass_for_another(tmp_path):
    write_mmmu(tmp_path / "mmmu", splits=["test"])
    with pytest.raises(ConfigError, match="not data for mmmu-pro"):
        load(tmp_path / "mmmu", "mmmu-pro", "test", variant="standard-10")
    write(four := tmp_path / VARIANTS["standard-4"] / "test-0.parquet", [row("test_Art_1")], PRO)
    with pytest.raises(ConfigError, match="not data for mmmu:"):
        load(four, split="test")
    with pytest.raises(ConfigError, match="see --variant"):
        load(four, "mmmu-pro", "test", variant="standard-10")


def test_the_hub_gives_only_what_is_needed(tmp_path, monkeypatch):
    snapshot = write_mmmu(tmp_path / "abc123")
    fetched = []

    def download(name, repo_type, allow_patterns, cache_dir, token):
        assert (name, repo_type) == ("MMMU/MMMU", "dataset")
        files = [str(file.relative_to(snapshot)) for file in snapshot.glob("*/*")]
        fetched.extend(file for file in files if any(fnmatch(file, pattern) for pattern in allow_patterns))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    dataset = load(None, subjects=["Art"])
    assert fetched == ["Art/validation-00000-of-00001.parquet"]
    assert (dataset.origin, len(dataset.questions)) == ("MMMU/MMMU@abc123", 2)


def test_images_are_streamed(tmp_path):
    rows = [row(f"validation_Art_{n}", image_1=cell(random.randbytes(2**18))) for n in range(128)]
    write(tmp_path / "validation-0.parquet", rows, write_batch_size=1)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in load(tmp_path).items()) - before < 2**24


def test_answers(item):
    question = item(options="[]", question_type="open", answer="['24/7', '3.429']").question
    assert (question.options, question.answers) == ((), ("24/7", "3.429"))
    assert item(options="[]", question_type="open", answer="[0, 1)").question.answers == ("[0, 1)",)
    assert item(answer="?").question.answers == item(answer=None).question.answers == ()


def test_bad_data_is_named(tmp_path, item):
    with pytest.raises(ConfigError, match=r"no validation-\*.parquet"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="row 1: the options of validation_Art_1"):
        item(options="['a', ")
    with pytest.raises(ConfigError, match="outside its folder"):
        item(image_1={"bytes": None, "path": "../photo.png"})
    write(tmp_path / "data/validation-0.parquet", [row("validation_Art_1")])
    with pytest.raises(ConfigError, match="is also in"):
        load(tmp_path)
    (tmp_path / "data/validation-0.parquet").write_text("version https://git-lfs")
    with pytest.raises(ConfigError, match="git lfs pull"):
        load(tmp_path)


@pytest.mark.parametrize("answer", ["a dog", "b", 1, "C"])
def test_an_answer_that_no_reply_could_match_is_refused(tmp_path, answer):
    question = {"id": "q", "question": "What is it?", "options": ["a cat", "a dog"], "answer": answer}
    (tmp_path / "questions.jsonl").write_text(json.dumps(question))
    with pytest.raises(ConfigError, match="row 1: the answer to q must be one of A, B"):
        load(tmp_path)


def test_images_follow_their_markers(item):
    asked = item(question="Is <image 2> like <image 1>?", options="['<image 2>', '{question}']", **IMAGES)
    assert flat(asked) == ["Is ", b"2", " like ", b"1", "?\nA. ", b"2", "\nB. {question}\nGo."]
    once = ["Is [image 2]", b"2", " like ", b"1", "?\nA. [image 2]\nB. {question}\nGo."]
    assert flat(asked, repeat_images=False) == once


def test_without_markers_images_come_first_except_the_explanations(item):
    asked = item(question="Why?", options="[]", question_type="open", explanation="See <image 2>", **IMAGES)
    assert flat(asked) == [b"1", b"3", "Why?\nGo."]


def test_a_marker_without_an_image_fails_its_question(item):
    with pytest.raises(RequestError, match="has no image_4"):
        flat(item(question="<image 4>"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_template_file(tmp_path, item, encoding):
    path = tmp_path / "prompt.txt"
    path.write_bytes("{question}\r\n{options}\r\nRéponse: \\boxed{}\r\n".encode(encoding))
    assert flat(item(options="['x']"), read_template(path))[-1] == "\nA. x\nRéponse: \\boxed{}"


@pytest.mark.parametrize(("data", "cause"), [(b"{question}", "lacks {options}"), (b"\xe9", "save it as UTF-8")])
def test_a_bad_template(tmp_path, data, cause):
    (tmp_path / "prompt.txt").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        read_template(tmp_path / "prompt.txt")
