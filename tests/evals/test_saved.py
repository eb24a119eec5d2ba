import json

import pytest

from vlm.cli import main

# As the first release wrote it. Never edit this: add a sample for each new version.
VERSION_1 = """\
{"format": "vlm-eval-results", "format_version": 1, "total": 3, \
"settings": {"benchmark": "mmmu", "protocol": "mistral"}}
{"question": {"id": "dev_Art_1", "subject": "Art", "options": ["x", "y"], "answers": ["B"]}, \
"reply": "Final Answer: B", "error": null, "finish_reason": "stop", "prompt_tokens": 9, "completion_tokens": 4, \
"seconds": 0.5}
{"question": {"id": "dev_Math_1", "subject": "Math", "options": [], "answers": ["7"]}, "reply": "It is 7 or", \
"error": null, "finish_reason": "length", "prompt_tokens": 9, "completion_tokens": 4, "seconds": 0.5}
{"question": {"id": "dev_Math_2", "subject": "Math", "options": [], "answers": ["7"]}, "reply": null, \
"error": "too long", "finish_reason": null, "prompt_tokens": null, "completion_tokens": null, "seconds": 0.0}
"""


def pro_output(path, replies, answer="A"):
    rows = [
        {"id": f"test_Art_{n}", "options": "['x', 'y']", "answer": answer, "response": reply}
        for n, reply in enumerate(replies)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, report, encoding):
    (tmp_path / "results.jsonl").write_text(VERSION_1, encoding, newline="\r\n")
    result = report("mmmu", "--rescore", tmp_path)
    names = ("total", "correct", "unparsed", "failed", "cut_off", "questions_per_second")
    assert [result[name] for name in names] == [3, 1, 1, 1, 1, 2]
    assert result["metrics"]["anywhere_in_answer_relaxed_correctness"]["correct"] == 2
    other = report("mmmu", "--rescore", tmp_path, "--protocol", "official")
    assert (other["correct"], other["settings"]["protocol"], other["settings"]["parser"]) == (2, "mistral", "mmmu")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
        (VERSION_1[:-20], "line 4: not valid JSON"),
        ("".join(VERSION_1.splitlines(keepends=True)[:-1]), "has 2 replies, but was written with 3"),
        (VERSION_1.replace("dev_Math_2", "dev_Math_1"), "2 replies to dev_Math_1"),
        (VERSION_1.replace('"mmmu"', '"mmmu-pro"'), "use vlm eval mmmu-pro"),
        ('{"validation_Art_1": "A"}', "not a saved reply"),
        ("", "holds no replies"),
    ],
    ids=range(7),
)
def test_what_cannot_be_rescored(tmp_path, refusal, text, cause):
    (tmp_path / "results.jsonl").write_text(text)
    assert cause in refusal("mmmu", "--rescore", tmp_path)


def test_the_output_of_mmmu_pro(tmp_path, report, refusal):
    path = pro_output(tmp_path / "out.jsonl", ["Answer: A", "B. y", {"error": "timeout"}])
    result = report("mmmu-pro", "--rescore", path)
    assert (result["total"], result["correct"], result["failed"], result["unparsed"]) == (3, 1, 1, 0)
    assert "use vlm eval mmmu-pro" in refusal("mmmu", "--rescore", path)


def test_comparing(tmp_path, report, refusal, capsys):
    a, b = pro_output(tmp_path / "a.jsonl", "AAAAAAAABBA"), pro_output(tmp_path / "b.jsonl", "ABBBBBBBAB")
    result = report("mmmu-pro", "--compare", a, b)
    assert (result["total"], result["same_reply"], result["a"]["left_out"]) == (10, 2, 1)
    assert (len(result["only_a_correct"]), result["only_b_correct"]) == (7, ["test_Art_8"])
    assert (result["difference"], result["p_value"]) == pytest.approx((-0.6, 18 / 256))
    assert main(["eval", "mmmu-pro", "--compare", str(a), str(b)]) == 0
    assert "no evidence that the accuracies differ" in capsys.readouterr().out
    assert "different data" in refusal("mmmu-pro", "--compare", a, pro_output(b, "AA", answer="B"))
