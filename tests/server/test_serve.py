"""The official client against real `vlm serve` processes."""

import json
import os
import signal
import socket
from pathlib import Path

import httpx
import jsonschema
import openai
import pytest

from tests.server.asking import ENDLESS, WEATHER_CALL, WEATHER_SCHEMA, ask, png, question
from tests.support.checkpoints import SMOLVLM
from tests.support.processes import assert_gone, children_of, descendants_of
from tests.support.server import running_server
from vlm.cli import main

pytestmark = pytest.mark.slow


def test_the_default_address_is_loopback(server):
    # The server announces the address that its socket reports.
    assert httpx.URL(server.url).host == "127.0.0.1"
    health = httpx.get(f"{server.url}/health")
    assert (health.status_code, health.content) == (200, b"")


def test_model_names(client, tiny_pixtral):
    cards = [(card.id, card.root, card.max_model_len) for card in client.models.list()]
    assert cards == [("tiny", str(tiny_pixtral), 2048), ("org/alias", str(tiny_pixtral), 2048)]
    assert [client.models.retrieve(card.id) for card in client.models.list()] == client.models.list().data
    assert ask(client, model="org/alias").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="`org/other` does not exist"):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        ask(client, model="other")


@pytest.mark.parametrize("tools", [{}, WEATHER_CALL], ids=["text", "call"])
def test_streamed_equals_not_streamed(client, tools):
    messages = question("What is this?", png("astronaut"))
    fields = {"n": 2, "seed": 7, "max_tokens": 24, "logprobs": True, "top_logprobs": 2, **tools}
    fields["extra_body"] = {"return_token_ids": True}
    whole = ask(client, messages, **fields)
    *chunks, last = ask(client, messages, stream=True, stream_options={"include_usage": True}, **fields)

    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert whole.choices[0].token_ids != whole.choices[1].token_ids
    for choice in whole.choices:
        opening, *parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert opening.delta.to_dict() == {"role": "assistant", "content": ""}
        assert "".join(part.delta.content or "" for part in parts) == (choice.message.content or "")
        arguments = "".join(call.function.arguments for part in parts for call in part.delta.tool_calls or ())
        assert arguments == (choice.message.tool_calls[0].function.arguments if tools else "")
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]
        assert [len(entry.top_logprobs) for entry in streamed] == [2] * len(choice.token_ids)

    generated = sum(len(choice.token_ids) for choice in whole.choices)
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(whole.prompt_token_ids), generated)
        assert usage.total_tokens == usage.prompt_tokens + generated
    assert last.usage.prompt_tokens_details.cached_tokens >= last.usage.prompt_tokens - 16


def test_continuous_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = ask(client, stream=True, stream_options=options, extra_body={"ignore_eos": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert (counts[0], counts[-2], counts[-1]) == (0, 8, 8)


def test_a_stop_string_is_reported_and_not_sent(client):
    text = ask(client, temperature=0, max_tokens=24).choices[0].message.content
    stop = next(letter for letter in reversed(text) if letter.isalnum())
    (choice,) = ask(client, temperature=0, max_tokens=24, stop=stop).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == (text.partition(stop)[0], "stop", stop)


def test_prompt_logprobs(client):
    reply = ask(client, extra_body={"prompt_logprobs": 1, "return_token_ids": True})
    assert reply.prompt_logprobs[0] is None
    pairs = zip(reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True)
    assert all(position[str(token)]["logprob"] < 0 for token, position in pairs)


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_name_their_cause_and_harm_nothing(client, stream):
    image = png("chelsea")
    expected = ask(client, question("Hello", image), temperature=0).choices[0].message.content
    bad_requests = {
        "image is corrupt or truncated": question("Hello", image[: len(image) // 2]),
        "too many images": question("Hello", image, image, image),
        "maximum context length is 2048": question("many words " * 4000),
    }
    for cause, messages in bad_requests.items():
        with pytest.raises(openai.BadRequestError, match=cause) as raised:
            ask(client, messages, stream=stream)
        assert (raised.value.body["type"], raised.value.body["code"]) == ("BadRequestError", 400)
        assert ask(client, question("Hello", image), temperature=0).choices[0].message.content == expected


def test_a_request_cannot_read_the_servers_files(client, tmp_path):
    (path := tmp_path / "private.png").write_bytes(png("chelsea"))
    urls = [{"type": "image_url", "image_url": {"url": url}} for url in (str(path), path.as_uri())]
    for part in [*urls, {"type": "image", "image": str(path)}, {"type": "image_pil", "image_pil": str(path)}]:
        with pytest.raises(openai.BadRequestError):
            ask(client, [{"role": "user", "content": [part]}])


def test_leaving_a_stream_aborts_it(client):
    with ask(client, stream=True, **ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.role is None)
    assert ask(client, timeout=30).usage.completion_tokens > 0


def test_leaving_before_a_whole_reply_aborts_it(client):
    with pytest.raises(openai.APITimeoutError):
        ask(client, timeout=1, **ENDLESS)
    assert ask(client, timeout=30).usage.completion_tokens > 0


def test_leaving_in_the_middle_of_an_upload(server, client):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\n{")
    assert ask(client).usage.completion_tokens > 0
    assert "Traceback" not in server.log()


def test_bench_runs_every_workload(server, capsys):
    flags = ["--json", "--repeat", "1", "--max-tokens", "4", "--concurrency", "2"]
    assert main(["bench", server.url, *flags]) == 0
    workloads = json.loads(capsys.readouterr().out)["workloads"]
    cached = {name: summary["cached_tokens"]["median"] for name, summary in workloads.items()}
    assert cached.pop("follow-up") > workloads["new-image"]["prompt_tokens"]["median"] - 20
    assert cached == dict.fromkeys(["new-image", "seen-image", "concurrent-images", "text", "concurrent-text"], 0)


def assert_light(server):
    """torch is in the engine's processes alone, and no process has imported transformers."""

    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    assert not has_torch(server.process.pid)
    assert any(map(has_torch, descendants_of(server.process.pid)))
    assert server.imported_packages() & {"torch", "transformers"} == {"torch"}


def ask_for_json(client, **fields):
    as_json = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER_SCHEMA}}
    return ask(client, response_format=as_json, **fields).choices[0].message.content


def test_images_schemas_and_tools_need_no_torch_in_the_http_process_and_no_transformers(server, client):
    assert ask(client, question("What is this?", png("chelsea"))).usage.prompt_tokens_details.image_tokens
    assert ask_for_json(client).lstrip().startswith("{")
    assert ask(client, **WEATHER_CALL).choices[0].message.tool_calls
    assert_light(server)


@pytest.fixture(scope="module")
def smolvlm():
    with running_server(SMOLVLM, "-tp", "2", "--max-image-edge", "512", trace_imports=True) as server:
        yield server


def test_smolvlm_on_two_ranks_describes_a_photo_and_calls_a_tool(smolvlm):
    client, fields = smolvlm.client(), {"model": SMOLVLM, "temperature": 0}
    stream = ask(client, question("Describe this photo.", png("chelsea")), stream=True, max_tokens=32, **fields)
    pieces = [chunk.choices[0].delta.content for chunk in stream]
    assert len(pieces) > 3
    assert "cat" in "".join(pieces).lower()

    messages = question("What is the weather like where this rocket stands?", png("rocket"))
    with client.chat.completions.stream(messages=messages, max_tokens=96, **fields, **WEATHER_CALL) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_current_weather", "stop")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER_SCHEMA)
    assert ask_for_json(client, **fields).lstrip().startswith("{")
    assert_light(smolvlm)


def test_ctrl_c_ends_open_streams_and_every_process(smolvlm):
    """It stops the server, so it comes last."""
    stream = ask(smolvlm.client(), model=SMOLVLM, stream=True, **ENDLESS)
    engines, with_ranks = children_of(smolvlm.process.pid), descendants_of(smolvlm.process.pid)
    os.killpg(smolvlm.process.pid, signal.SIGINT)
    with pytest.raises(openai.APIError, match="engine has stopped"):
        list(stream)
    assert smolvlm.process.wait(60) == 130
    assert "Traceback" not in smolvlm.log()
    assert {Path(f"/proc/{pid}").exists() for pid in engines} == {False}
    assert_gone(with_ranks)
