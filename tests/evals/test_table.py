import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import binomtest

from tests.support.photos import noise
from tests.support.server import running_server
from vlm.batch.rows import Outcome
from vlm.cli import main
from vlm.errors import EngineError

HEADER = ["file", "question", "answer"]
ROWS = [["a.png", "City?", '["Zürich", "Zurich"]'], ["a.png", "Total?", "1,200"], ["b.png", "Name?", "report.pdf"]]
REPLIES = [" zurich.", "1230", "report.pdf"]
RUN = ["table", "--data", "qa.csv", "--model", "m", "-o", "run"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.png", "b.png"]):
        noise(32, 32, seed).save(name)
    write(ROWS)


def write(rows, header=HEADER, name="qa.csv", encoding="utf-8", **dialect):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])


def scores(result):
    return [summary["score"] for summary in result["metrics"].values()]


def saved_rows(folder="run", **dialect):
    with Path(folder, "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


EXPECTED = pytest.approx([2 / 3, (6 / 7 + 3 / 5 + 1) / 3, 1, (2 / 7 + 2 / 5) / 3])


def test_a_run_is_scored_saved_and_rescored_without_its_table(model, report, capsys):
    model.replies = [*REPLIES]
    result = report(*RUN)
    assert scores(result) == EXPECTED
    assert (result["metric"], result["score"], result["total"]) == ("anls", scores(result)[1], 3)
    wilson = binomtest(2, 3).proportion_ci(method="wilson")
    assert result["metrics"]["exact_match"]["confidence_interval"] == pytest.approx(list(wilson))
    body = model.bodies[0]
    image, text = body["messages"][0]["content"]
    assert (image["image_url"]["url"].name, body["max_tokens"], body["temperature"]) == ("a.png", 128, 0)
    assert text["text"].startswith("City?\n")
    assert json.loads(Path("run/report.json").read_text()) == result
    assert [(row["id"], row["reply"], row["anls"]) for row in saved_rows()][1] == ("row 2", "1230", "0.6")

    Path("qa.csv").unlink()
    assert report("table", "--rescore", "run") == result
    assert report("table", "--rescore", "run", "--metric", "exact-match")["correct"] == 2
    assert main(["eval", "table", "--rescore", "run"]) == 0
    printed = capsys.readouterr().out
    assert "Scored 3 of 3 questions" in printed and "final full stop, which anls counts as an error: 1" in printed


@pytest.mark.parametrize("form", ["excel", "tsv", "columns", "separator", "parquet", "jsonl"])
def test_every_form_of_a_table_gives_the_same_run(model, report, form):
    model.replies = [*REPLIES]
    report(*RUN)
    name, flags = "other.csv", []
    lists = [[file, question, json.loads(answer) if "[" in answer else [answer]] for file, question, answer in ROWS]
    objects = [dict(zip(["image", "query", "label"], row, strict=True)) for row in lists]
    if form == "excel":
        write([["File", "Question ", "Ground Truth"], *ROWS, ["", "", ""]], ["Quiz"], name, "cp1252", delimiter=";")
    elif form == "tsv":
        write(ROWS, ["file", "Frage", "Antwort"], name := "other.tsv", "utf-16", delimiter="\t")
        flags = ["--question-column", "Frage", "--answer-column", "Antwort"]
    elif form == "columns":
        write([[*row[:2], *row[2]] for row in lists], [*HEADER, "Answer 2"], name)
    elif form == "separator":
        write([[*row[:2], " | ".join(row[2])] for row in lists], name=name)
        flags = ["--answer-separator", "|"]
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(objects), name := "other.parquet")
    else:
        Path(name := "other.jsonl").write_text("\n".join(map(json.dumps, objects)))
    model.replies = [*REPLIES]
    assert scores(report("table", name, "--model", "m", *flags)) == EXPECTED
    assert model.bodies[:3] == model.bodies[3:]
    assert report("table", "--compare", "run", "eval-results/m/table-other")["same_reply"] == 3
    assert scores(report("table", "--rescore", "eval-results/m/table-other", "--data", name)) == EXPECTED


def test_only_a_changed_request_is_asked_again(model, report, refusal):
    model.replies = [REPLIES[0], EngineError("gone"), *REPLIES[1:]]
    assert main(["eval", *RUN]) == 1
    assert "unfinished" in refusal("table", "--rescore", "run")
    assert report(*RUN, "--limit", 1)["total"] == 1
    model.replies = REPLIES[1:]
    assert scores(report(*RUN)) == EXPECTED
    model.bodies.clear()

    rows = [[*ROWS[2], "checked"], ["a.png", "Total?", "1230", "was wrong"], [*ROWS[0], ""]]
    write(rows, [*HEADER, "notes"])
    assert report("table", "--rescore", "run")["metrics"]["exact_match"]["correct"] == 2
    assert report("table", "--rescore", "run", "--data", "qa.csv")["metrics"]["exact_match"]["correct"] == 3
    assert report(*RUN, "--metric", "exact_match")["correct"] == 3
    assert not model.bodies

    rows[1][1] = "Sum?"
    write(rows, [*HEADER, "notes"])
    assert "the run's row 2" in refusal("table", "--rescore", "run", "--data", "qa.csv")
    noise(48, 48).save("b.png")
    report(*RUN)
    assert [body["messages"][0]["content"][1]["text"][:4] for body in model.bodies] == ["Name", "Sum?"]
    assert "max_tokens was 128" in refusal(*RUN, "--max-tokens", 5)
    report(*RUN, "--max-tokens", 5, "--overwrite")
    assert len(model.bodies) == 5


def test_failed_cut_off_and_unanswered_rows_are_counted(model, report, capsys):
    write([["Q1", "x"], ["Q2", "x"], ["Q3", "x"], ["Q4", ""], ["", "x"], ["Q6", "1", "200"]], HEADER[1:])
    cut = [
        Outcome(200, {"choices": [{"message": {"content": "x"}, "finish_reason": reason}]})
        for reason in ("length", "repetition")
    ]
    model.replies = [None, *cut, "x"]
    result = report(*RUN, status=1)
    assert [result[name] for name in ("total", "scored", "failed", "cut_off", "without_answer")] == [6, 5, 3, 2, 1]
    assert scores(result) == pytest.approx([0.4, 0.4, 0.4, 0.6])
    errors = [row["error"] for row in saved_rows()]
    assert errors[4] == "the row has no question" and "3 cells for 2 columns" in errors[5]
    assert main(["eval", *RUN, "--retry-failed"]) == 1
    assert "Failed, and given the worst score: 2. Cut off, and scored as they stand: 2." in capsys.readouterr().out


def test_transcription_needs_no_questions(model, report):
    write([["a.png", "One\r\ntwo"], ["b.png", "=1+1"]], ["image", "text"], delimiter=";")
    model.replies = ["One two", "=1+2"]
    result = report(*RUN, "--prompt", "Transcribe.", "--keep-special-tokens", "--sampling-params", '{"top_k": 3}')
    assert (result["metric"], result["score"]) == ("edit_distance", 0.125)
    body = model.bodies[0]
    assert body["messages"][0]["content"][1]["text"] == "Transcribe."
    assert (body["skip_special_tokens"], body["top_k"], body.get("max_tokens")) == (False, 3, None)
    row = saved_rows(delimiter=";")[1]
    assert (row["reply"], row["edit_distance"]) == ("'=1+2", "0,25")


def test_doubtful_answers_are_named(model, report, caplog):
    write([["A?", "0,5"], ["B?", "1,250"], ["C?", "x|y"]], HEADER[1:])
    report(*RUN)
    assert "row 2: relaxed_accuracy reads '1,250' as in English" in caplog.text
    assert "row 3: 'x|y' is taken for one answer" in caplog.text


def test_comparing(model, report, refusal, capsys):
    rows = [[f"q{n}", f"Word {n}?", "abcd"] for n in range(8)]

    def run(folder, replies, *flags):
        write(rows, ["id", *HEADER[1:]])
        model.replies = replies
        report(*RUN, "-o", folder, *flags)

    run("a", ["abcx"] * 6 + ["abcd"], "--limit", 7)
    rows.reverse()
    run("b", ["abcd"], "--prompt", "Say: {question}", "--metric", "edit_distance")
    assert "A is scored by anls and B by edit_distance" in refusal("table", "--compare", "a", "b")
    for metric, change, test in [("edit_distance", -0.25, "permutation"), ("exact_match", 1, "mcnemar")]:
        result = report("table", "--compare", "a", "b", "--metric", metric)
        assert (result["total"], result["b"]["left_out"], result["same_reply"], result["test"]) == (7, 1, 1, test)
        assert (result["better_in_a"], result["better_in_b"]) == ([], [f"q{n}" for n in range(6)])
        assert (result["difference"], result["p_value"]) == pytest.approx((change * 6 / 7, 2 / 2**6))
        assert "prompt" in result["changed_settings"]
        assert main(["eval", "table", "--compare", "a", "b", "--metric", metric]) == 0
        assert "B is better" in capsys.readouterr().out

    rows[-1][2] = "abcx"
    run("c", ["abcd"])
    assert "q0 has another answer" in refusal("table", "--compare", "a", "c")
    assert report("table", "--compare", "a", "c", "--data", "qa.csv")["better_in_a"] == ["q0"]
    rows[-1][1] = "Another?"
    run("d", ["abcd"])
    assert "different tables" in refusal("table", "--compare", "c", "d")
    assert "use vlm eval table" in refusal("mmmu", "--compare", "a", "c")
    assert "use vlm eval mmmu" in refusal("table", "--rescore", Path(__file__).with_name("version_1") / "official")


@pytest.mark.parametrize(
    ("table", "flags", "cause"),
    [
        ("file,question\na.png,Q", "", "no column is named answer"),
        ("question,answer,ground_truth\nQ,a,b", "", "choose with --answer-column"),
        ("question,answer\nQ,", "", "has no answers"),
        ("question,answer", "", "has no rows"),
        ("file,answer\na.png,x", "", "no column is named question"),
        ("note,answer\nn,x", "--prompt Read", "every row would ask the same"),
        ("file,question,answer\na.png,Q,x", "--prompt Read", "put {question} in the prompt"),
        ("question,answer\nQ,x", "--prompt {question}{answer}", "holds the answers"),
        ("question,answer\nQ,x", "--answer-column answr", "did you mean 'answer'"),
        ("", "--data a.png", "is not a table"),
        ("", "--data missing.csv", "No such file"),
        ("", "--protocol mistral", "--protocol has no effect"),
        ("", "--metric bleu", "invalid choice"),
        ("", "--rescore run", "has no effect with --rescore"),
    ],
)
def test_what_is_refused_before_the_model_loads(refusal, table, flags, cause):
    Path("qa.csv").write_text(table)
    assert cause in refusal(*RUN, *flags.split())
    assert not Path("run").exists()


def test_a_tables_flags_are_refused_elsewhere(model, report, refusal):
    for flag in ("--metric=anls", "--answer-column=a", "--no-images", "--temperature=0"):
        assert f"{flag.partition('=')[0]} has no effect with mmmu" in refusal("mmmu", "m", flag)
    report(*RUN)
    assert "unless --data" in refusal("table", "--rescore", "run", "--answer-separator", "|")
    assert "would replace its table" in refusal(*RUN, "--data", "run/scores.csv", "--question-column", "question")


@pytest.mark.slow
def test_pages_and_photos_are_answered_alike_in_process_and_over_http(tiny_idefics3, report):
    noise(64, 64, 1).save("second.png")
    for name in ("three.tif", "three.pdf"):
        noise(64, 64).save(name, save_all=True, append_images=[noise(64, 64, 1), noise(64, 64, 2)])
    files = [("three.pdf", ""), ("three.pdf", "2"), ("three.tif", "2"), ("second.png", ""), ("missing.pdf", "")]
    write([[*file, "What?", "x"] for file in files], ["file", "page", "question", "answer"])
    flags = ["table", "qa.csv", "--max-tokens", 4]
    local = report(*flags, "--model", tiny_idefics3, "-o", "local", status=1)
    with running_server(tiny_idefics3) as server:
        remote = report(*flags, "--url", server.url, "-o", "remote", status=1)
    assert local["failed"] == remote["failed"] == 1 and local["first_error"].startswith("row 5: missing.pdf")
    assert local["prompt_tokens"] == remote["prompt_tokens"]
    whole, one, tiff, png, _ = map(json.loads, Path("local/results.jsonl").read_text().splitlines()[1:])
    assert whole["prompt_tokens"] > one["prompt_tokens"]
    # A PDF's page is rendered at another size for a server, so only the other rows have the same pixels.
    assert [row["reply"] for row in saved_rows("remote")[2:4]] == [row["reply"] for row in saved_rows("local")[2:4]]
    assert tiff["reply"] == png["reply"]
