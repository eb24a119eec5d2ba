"""What a job does with the engine's options and refusals, with no engine loaded."""

import json
from pathlib import Path

import httpx
import pytest

import vlm
from vlm.batch.local import LocalBackend
from vlm.errors import ConfigError, OverloadedError, VLMError

REPLY = {"choices": [{"message": {"content": "fine"}, "finish_reason": "stop"}]}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.fixture(autouse=True)
def refusals(tmp_path, monkeypatch):
    """The errors that the engine raises before it answers."""
    errors = []

    async def reply(*_):
        if errors:
            raise errors.pop()
        return REPLY

    class Engine:
        image_allowance = 0
        error = None

        def __init__(self, **_):
            pass

        def close(self):
            pass

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vlm.batch.local.ServingLLM", Engine)
    monkeypatch.setattr(LocalBackend, "_reply", reply)
    save_phi3(rope_scaling=LONGROPE)
    return errors


def save_phi3(**settings):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(
        json.dumps({"model_type": "phi3", "max_position_embeddings": 2**17, **settings})
    )


def run(rows, **options):
    Path("in.csv").write_text("\n".join(["q", *map(str, range(rows))]))
    return vlm.run_batch("in.csv", "out.csv", "model", prompt="{q}", progress=False, **options)


@pytest.mark.parametrize(("first", "alike", "other"), [(4096, 2048, 4097), (None, 8192, 4096), (4096, 512, "auto")])
def test_a_length_that_chooses_other_rotary_factors_does_not_resume(first, alike, other):
    run(1, max_model_len=first)
    assert run(2, max_model_len=alike).answered == 1
    with pytest.raises(ConfigError, match=r"max_model_len was .*LongRoPE"):
        run(3, max_model_len=other)


@pytest.mark.parametrize("changed", [{"speculation": False}, {"speculative_config": {"num_speculative_tokens": 3}}])
def test_a_job_resumes_with_other_speculation(changed):
    run(1)
    assert run(2, **changed).answered == 1


def test_other_frames_of_a_video_do_not_resume():
    run(1)
    assert run(2, media_io_kwargs={"video": {"num_frames": -1}}).answered == 1
    with pytest.raises(ConfigError, match="media_io_kwargs was unset"):
        run(3, media_io_kwargs={"video": {"num_frames": 4}})


def test_without_longrope_any_length_resumes():
    save_phi3()
    run(1, max_model_len=4096)
    assert run(2, max_model_len=8192, hf_token="hf_other").answered == 1


@pytest.mark.parametrize("length", [4096, None])
def test_a_longrope_job_of_the_first_release_resumes(length, caplog):
    run(1, max_model_len=length)
    header, *results = (journal := Path("out.csv.journal")).read_text().splitlines(keepends=True)
    del (header := json.loads(header))["settings"]["backend"]["max_model_len"]
    journal.write_text("".join([json.dumps(header), "\n", *results]))
    assert run(2, max_model_len=length).answered == 1
    assert "does not say what max_model_len" in caplog.text
    with pytest.raises(ConfigError, match="seed was 0"):
        run(3, max_model_len=length, seed=1)


def test_a_row_waits_for_an_overloaded_engine(refusals):
    refusals += [OverloadedError("no room")] * 3
    summary = run(1)
    assert (summary.answered, summary.failed, refusals) == (1, 0, [])


def test_a_download_that_times_out_says_so(monkeypatch):
    def time_out(*_, **__):
        raise httpx.ReadTimeout("")

    monkeypatch.setattr(httpx, "stream", time_out)
    with pytest.raises(VLMError, match=r"cannot download the input: ReadTimeout$"):
        vlm.run_batch("http://unused.invalid/in.jsonl", "out.jsonl", "model")
