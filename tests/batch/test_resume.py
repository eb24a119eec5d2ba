"""What a second run makes of the first one's files, with a backend that needs no model."""

import asyncio
import errno
import json
import os
from contextlib import asynccontextmanager

import pytest

from vlm import ConfigError, EngineError, VLMError
from vlm.batch.job import run_job
from vlm.batch.jsonl import JsonlSource
from vlm.batch.rows import Outcome
from vlm.batch.store import Journal


class Echo:
    concurrency = 4

    def __init__(self, model="echo", dies_at=None, refuses=(), meanwhile=lambda: None):
        self.model, self.dies_at, self.refuses, self.meanwhile = model, dies_at, refuses, meanwhile
        self.asked, self.sessions, self.open, self.most_open = [], 0, 0, 0

    def identity(self):
        return {"model": self.model}

    @asynccontextmanager
    async def session(self):
        self.sessions += 1
        self.meanwhile()
        yield

    async def answer(self, body, endpoint):
        text = body["messages"][0]["content"]
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(body["seed"] % 5 / 1000)  # so that rows finish out of order
        self.open -= 1
        if text == self.dies_at:
            raise EngineError("the engine died")
        self.asked.append(text)
        if text in self.refuses:
            return Outcome.failure("refused")
        choice = {"message": {"content": text}, "finish_reason": "length" if text == "3" else "stop"}
        return Outcome(200, {"choices": [choice], "seed": body["seed"], "model": self.model})


def line(name, text=None, **body):
    body["messages"] = [{"role": "user", "content": str(name) if text is None else text}]
    request = {"custom_id": f"r{name}", "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(request, ensure_ascii=False)


class Job:
    def __init__(self, folder):
        self.input, self.output, self.journal = (folder / n for n in ("in.jsonl", "out.jsonl", "out.jsonl.journal"))
        self.fill(map(line, range(20)))

    def fill(self, lines):
        self.input.write_text("".join(f"{text}\n" for text in lines))

    def run(self, backend=None, **options):
        self.backend = backend or Echo()
        return run_job(JsonlSource(self.input, self.output), self.backend, **options)

    def lines(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))

    def files(self):
        return {path.name: path.read_bytes() for path in self.input.parent.iterdir()}

    def assert_refused(self, match, backend=None, **options):
        before = self.files()
        with pytest.raises(ConfigError, match=match):
            self.run(backend, **options)
        assert self.files() == before


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    other = Job(tmp_path_factory.mktemp("unbroken"))
    other.run()
    return other.output.read_bytes()


def test_the_output_is_in_input_order_and_the_backend_is_kept_full(job):
    summary = job.run()
    assert job.backend.asked != list(map(str, range(20)))
    assert job.backend.most_open == Echo.concurrency
    assert [row["custom_id"] for row in job.lines()] == [f"r{n}" for n in range(20)]
    assert (summary.total, summary.answered, summary.failed, summary.cut_off) == (20, 20, 0, 1)


def test_large_rows_are_sent_fewer_at_a_time(job, monkeypatch):
    monkeypatch.setattr("vlm.batch.job.MAX_BYTES_IN_FLIGHT", 1500)
    job.fill(line(n, "x" * 1000) for n in range(8))
    job.run()
    assert job.backend.most_open == 2


def test_a_finished_job_opens_no_session_and_changes_nothing(job):
    job.run()
    before = job.files()
    summary = job.run()
    assert (job.backend.sessions, summary.answered, summary.total, summary.cut_off) == (0, 0, 20, 1)
    assert job.files() == before


def test_new_and_edited_rows_are_done_and_removed_ones_can_return(job, unbroken):
    job.run()
    job.fill([line("new"), line(5, "edited"), json.dumps(json.loads(line(4)), sort_keys=False, separators=(",", ":"))])
    assert job.run().removed == 18
    assert sorted(job.backend.asked) == ["edited", "new"]
    assert [row["custom_id"] for row in job.lines()] == ["rnew", "r5", "r4"]
    job.fill(map(line, range(20)))
    assert job.run().answered == 0
    assert job.output.read_bytes() == unbroken


def test_a_seed_follows_the_id_and_the_job_unless_the_row_has_its_own(job):
    def seeds(lines, seed):
        job.fill(lines)
        job.run(seed=seed, overwrite=True)
        return [row["response"]["body"]["seed"] for row in job.lines()]

    first, second, own = seeds([line(1), line(2), line(3, seed=0)], 0)
    assert first != second and own == 0
    assert seeds([line(2), line(1)], 0) == [second, first]
    assert seeds([line(1)], 1) != [first]


def test_an_engines_death_is_not_the_rows_fault(job, unbroken):
    with pytest.raises(EngineError, match="finished rows are kept"):
        job.run(Echo(dies_at="12"))
    done = job.backend.asked
    assert done and not job.output.exists()
    job.run()
    assert sorted(done + job.backend.asked, key=int) == list(map(str, range(20)))
    assert job.output.read_bytes() == unbroken


def test_errors_are_redone_only_when_asked(job, unbroken):
    assert job.run(Echo(refuses=("2", "7"))).failed == 2
    assert job.lines()[2]["response"]["status_code"] == 400 and job.lines()[2]["error"]["message"] == "refused"
    assert job.run().answered == 0
    assert job.run(retry_failed=True).answered == 2
    assert job.output.read_bytes() == unbroken


def test_changed_settings_are_refused_until_overwrite(job):
    job.run()
    job.assert_refused('model was "echo" and is now "other"', Echo("other"))
    job.assert_refused("seed was 0 and is now 1", seed=1)
    with pytest.raises(EngineError):
        job.run(Echo("other", dies_at="12"), overwrite=True)
    job.run(Echo("other"))
    assert [row["response"]["body"]["model"] for row in job.lines()] == ["other"] * 20


def test_overwrite_discards_nothing_if_the_model_does_not_load(job):
    def fail():
        raise ConfigError("no such model")

    job.run()
    job.assert_refused("no such model", Echo(meanwhile=fail), overwrite=True)


@pytest.mark.parametrize("lines", [[], [line("other")]])
def test_a_wholly_different_input_is_refused(job, lines):
    job.run()
    job.fill(lines)
    job.assert_refused("another input")


@pytest.mark.parametrize("kept", [0, 9, 60, 400, -200, -1])
def test_a_torn_journal(job, unbroken, kept):
    job.run()
    job.output.unlink()
    job.journal.write_bytes(job.journal.read_bytes()[:kept])
    job.run()
    assert job.output.read_bytes() == unbroken
    assert all(map(json.loads, job.journal.read_bytes().splitlines()))


def test_a_damaged_line_costs_only_its_row(job, unbroken):
    job.run()
    lines = job.journal.read_bytes().split(b"\n")
    job.journal.write_bytes(b"\n".join([*lines[:5], b"\0" * 40, *lines[6:]]))
    assert job.run().answered == 1
    assert job.output.read_bytes() == unbroken


def test_a_torn_output_is_mended_and_an_edited_one_is_left_alone(job, unbroken):
    job.run()
    job.output.write_bytes(unbroken[:-30])
    assert job.run().answered == 0
    assert job.output.read_bytes() == unbroken
    job.output.write_bytes(unbroken + b"my notes")
    job.assert_refused("not as this job wrote it")


def test_files_that_are_not_the_jobs_own_are_left_alone(job):
    job.output.write_text("precious")
    job.assert_refused(r"has no out\.jsonl\.journal")
    job.output.rename(job.journal)
    job.assert_refused("not the journal")
    job.journal.unlink()
    job.output.symlink_to(job.input)
    job.assert_refused("is the input", overwrite=True)
    job.output.unlink()
    with pytest.raises(VLMError, match="changed while the job ran"):
        job.run(Echo(meanwhile=lambda: job.output.write_text("precious")))
    assert job.output.read_text() == "precious"


def test_a_second_writer_is_refused(job):
    job.run()
    with Journal(job.journal):
        job.assert_refused("another job is writing", overwrite=True)


def test_a_full_disk_keeps_what_fitted(job, unbroken, monkeypatch):
    write = os.write

    def write_within_1500_bytes(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), job.journal.stat()):
            return write(descriptor, data)
        if (room := 1500 - job.journal.stat().st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room])

    with monkeypatch.context() as patch, pytest.raises(VLMError, match="No space left"):
        patch.setattr(os, "write", write_within_1500_bytes)
        job.run()
    assert 0 < job.run().answered < 20
    assert job.output.read_bytes() == unbroken


def test_a_newer_format_is_refused(job):
    job.run()
    job.journal.write_text(job.journal.read_text().replace('"format_version":1', '"format_version":2'))
    job.assert_refused("format version 2.*upgrade")


def test_each_bad_line_gets_one_error(job):
    bad = {
        "{oops": "line 2: not valid JSON",
        "7": "must be a JSON object",
        '{"body": {}}': "custom_id is missing",
        '{"custom_id": [], "body": {}}': "must be a string",
        '{"custom_id": "a"}': "body must be",
        '{"custom_id": "b", "url": "/v1/embeddings", "body": {}}': "url must be",
        '{"custom_id": "\\ud800", "method": "GET", "body": {}}': "must be POST",
        "[" * 100_000: "nested too deeply",
        line("s", stream=True): "cannot be streamed",
        line(0, "again"): "which an earlier row has too",
        line("é"): "not UTF-8",
    }
    job.input.write_text("\n".join([line(0), *bad, line(1)]), encoding="latin-1")
    assert job.run().failed == len(bad)
    assert sorted(job.backend.asked) == ["0", "1"]
    for row, message in zip(job.lines()[1:-1], bad.values(), strict=True):
        assert row["response"] is None and message in row["error"]["message"]
    assert [row["custom_id"] for row in job.lines()].count("r0") == 1
    job.run(retry_failed=True)
    assert job.backend.sessions == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n \n"])
def test_files_as_people_save_them(job, encoding, ending):
    texts = ["café \u2028 猫", "plain"]
    job.input.write_bytes((ending + ending.join(map(line, range(2), texts))).encode(encoding))
    job.run()
    assert [row["response"]["body"]["choices"][0]["message"]["content"] for row in job.lines()] == texts


def test_inside_a_running_loop(job):
    async def cell():
        return job.run()

    assert asyncio.run(cell()).total == 20


def test_a_row_changes_with_its_image_file(tmp_path):
    (image := tmp_path / "cat.png").write_bytes(b"one")
    content = [{"type": "image_url", "image_url": {"url": image.as_uri()}}]
    row = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": content}]}}
    (path := tmp_path / "in.jsonl").write_text(json.dumps(row))
    source = JsonlSource(path, tmp_path / "out.jsonl")
    [first], [again] = source.rows(), source.rows()
    image.write_bytes(b"another")
    assert first.digest == again.digest != next(source.rows()).digest
