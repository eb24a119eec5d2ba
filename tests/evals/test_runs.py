import json
import shutil

import pytest

from tests.evals.hub_files import write_mmmu
from tests.support.server import running_server
from vlm.cli import main
from vlm.errors import EngineError
from vlm.evals.results import load_run

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def command(tmp_path):
    return ["mmmu", "--model", "m", "--data", str(write_mmmu(tmp_path / "data")), "-o", str(tmp_path / "out")]


def test_a_run_states_its_settings_and_rescores_without_the_data(tmp_path, model, command, report, capsys):
    model.replies = ["Final Answer: B", "It is B", "Final Answer: A"]
    result = report(*command, "--protocol", "mistral", "--max-image-edge", 512, "-tp", 2)
    assert [each["correct"] for each in result["metrics"].values()] == [1, 2]
    assert (model.bodies[0]["max_tokens"], model.bodies[0]["temperature"]) == (2048, 0)
    settings = result["settings"]
    assert [settings[name] for name in ("protocol", "split", "rows", "max_tokens")] == [
        "mistral",
        "validation",
        6,
        2048,
    ]
    assert settings["images"] == {"max_image_edge": 512}
    assert settings["answered_with"][0]["engine_options"]["tensor_parallel_size"] == 2
    assert json.loads((tmp_path / "out/report.json").read_text()) == result

    shutil.rmtree(tmp_path / "data")
    kept = (tmp_path / "out/results.jsonl").rename(tmp_path / "kept.jsonl")
    assert report("mmmu", "--rescore", kept) == result
    assert main(["eval", "mmmu", "--rescore", str(kept)]) == 0
    assert "Not the benchmark's score: 6 questions; the split has 900" in capsys.readouterr().out


def test_a_stopped_run_resumes_and_counts_all_its_time(tmp_path, model, command, report, refusal):
    model.replies = ["B"] * 4 + [EngineError("gone"), "A"]
    assert main(["eval", *command]) == 1
    assert "unfinished" in refusal("mmmu", "--rescore", tmp_path / "out")
    result = report(*command, "-tp", 2)
    assert (result["correct"], len(model.bodies)) == (4, 6)
    assert result["seconds"] == 6 * model.SECONDS and result["questions_per_second"] == 6 / result["seconds"]
    assert len(result["settings"]["answered_with"]) == 2
    assert report(*command, "-tp", 4) == result
    assert "max_tokens was 128" in refusal(*command, "--max-tokens", 5)


def test_an_overwrite_discards_the_old_run_at_its_first_reply(tmp_path, model, command, report, refusal):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    report(*command)
    old, again = files(), ["eval", *command, "--max-tokens", "5", "--overwrite"]
    model.replies = [EngineError("gone")]
    assert main(again) == 1
    assert files() == old
    model.replies = ["A", EngineError("gone")]
    assert main(again) == 1
    assert list(files()) == ["results.jsonl.journal"]
    assert "unfinished" in refusal("mmmu", "--rescore", tmp_path / "out")


def test_an_overwrite_discards_a_report_whose_results_were_moved(tmp_path, model, command, report):
    report(*command)
    (tmp_path / "out/results.jsonl").unlink()
    model.replies = ["A", EngineError("gone")]
    assert main(["eval", *command, "--overwrite"]) == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["results.jsonl.journal"]


def test_failures_score_wrong_until_retried(model, command, report):
    model.replies = [None, "B"]
    result = report(*command, status=1)
    assert (result["total"], result["correct"], result["failed"], result["unparsed"]) == (6, 5, 1, 0)
    assert report(*command, "--retry-failed")["correct"] == 6
    assert len(model.bodies) == 7


def test_a_split_without_answers_gives_predictions(tmp_path, model, command, report, capsys):
    write_mmmu(tmp_path / "data", ["Art"], ["test"], answer="?")
    result = report(*command, "--split", "test")
    assert (result["total"], result["correct"], result["accuracy"], result["without_answer"]) == (2, None, None, 2)
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == {"test_Art_1": "B", "test_Art_2": "B"}
    assert main(["eval", *command, "--split", "test"]) == 0
    assert "2 questions have no published answer" in capsys.readouterr().out
    write_mmmu(tmp_path / "data", ["Art"], ["test"])
    assert (report(*command, "--split", "test")["correct"], len(model.bodies)) == (2, 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a benchmark"),
        ("mmmu", "name a model"),
        ("mmmu m --subjects Mathh", "did you mean Math?"),
        ("mmmu m --protocol cot", "use official or mistral"),
        ("mmmu m --variant vision", "use vlm eval mmmu-pro"),
        ("mmmu-pro m --split dev", "only test"),
        ("mmmu m --data /no/such/folder", "is not a folder"),
        ("mmmu --url unused --max-image-edge 512", "--max-image-edge has no effect with --url"),
        ("mmmu --rescore x --limit 3", "--limit has no effect with --rescore"),
        ("mmmu --compare x", "two runs"),
    ],
)
def test_bad_flags(refusal, words, cause):
    assert cause in refusal(*words.split())


@pytest.mark.slow
def test_smolvlm_answers_real_questions_alike_in_process_and_over_http(shared, tmp_path, report):
    flags = ["mmmu-pro", "--data", shared / "questions", "--limit", 3, "--max-tokens", 8, "--concurrency", 1]
    engine = ["--max-image-edge", "512"]
    local = report(*flags, "--model", SMOLVLM, *engine, "-o", tmp_path / "local")
    with running_server(SMOLVLM, *engine) as server:
        remote = report(*flags, "--url", server.url, "-o", tmp_path / "remote")
        comparison = report("mmmu-pro", "--compare", tmp_path / "local", tmp_path / "remote")
    assert (local["total"], local["failed"], local["unparsed"]) == (3, 0, 0)
    assert local["prompt_tokens"] == remote["prompt_tokens"] > 3 * 64
    assert all(record.reply for record in load_run(tmp_path / "remote", "mmmu-pro").records)
    assert comparison["same_reply"] == 3
