import json
from unittest.mock import patch

from PIL import Image

import vlm
from tests.apis.wire import KEYS, RESPONSES, valid
from tests.support.scripted import MODEL, ScriptedLLM


def run(folder, bodies, *model, **options):
    rows = [{"custom_id": str(n), "url": RESPONSES, "body": body} for n, body in enumerate(bodies)]
    summary = vlm.run_batch(rows, folder / "out.jsonl", *model, progress=False, **options)
    return summary, [json.loads(line)["response"] for line in summary.output.read_text().splitlines()]


def test_a_local_job_answers_as_a_server_does(served, checkpoint, tmp_path):
    def engine(model, image_throttle, **options):
        llm = ScriptedLLM(model, max_model_len=2048, allowed_local_media_path=str(tmp_path))
        llm.script.say(*["A cat."] * 2)
        return llm

    bodies = [{"input": "Hi"}, {"input": "Hi", "max_output_tokens": 2}, {"input": "Hi", "background": True}]
    served.script.say(*["A cat."] * 2)
    remote = run(tmp_path, bodies, MODEL, url=served.url, api_key=KEYS[0])
    with patch("vlm.batch.local.ServingLLM", engine):
        local = run(tmp_path, bodies, checkpoint, overwrite=True)
        for summary, (whole, short, bad) in (remote, local):
            whole, short = valid("Response", whole["body"]), valid("Response", short["body"])
            assert (whole.output_text, whole.store, short.status) == ("A cat.", False, "incomplete")
            assert (bad["status_code"], bad["body"]["error"]["param"]) == (400, "background")
            assert (summary.failed, summary.cut_off) == (1, 1)
            assert summary.prompt_tokens == 2 * whole.usage.input_tokens
            assert summary.completion_tokens == whole.usage.output_tokens + 2


def test_a_row_is_redone_when_its_file_changes(served, tmp_path):
    part = {"type": "input_image", "image_url": (tmp_path / "a.png").as_uri()}
    bodies, answered = [{"input": [{"role": "user", "content": [part]}]}], []
    for width in (8, None, 64):
        if width:
            Image.new("RGB", (width, 8)).save(tmp_path / "a.png")
        answered.append(run(tmp_path, bodies, MODEL, url=served.url, api_key=KEYS[0])[0].answered)
    assert answered == [1, 0, 1]
