"""What clients, jobs and commands get from a scripted thinking model."""

import csv
import json
import random
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from pydantic import BaseModel

import vlm
from tests.support.photos import noise
from tests.support.scripted import MODEL, THINKS, call, scripted_server, think
from vlm.cli import main

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


class Animal(BaseModel):
    kind: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("model")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    """It refuses a reply or a chunk that does not fit its own types."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def ask(server, client):
    """The reasoning, content, calls and finish reason of a reply, which are the same when it is streamed."""

    def read(choice):
        message = choice.message.model_dump()
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
        return message.get("reasoning"), message["content"] or None, calls, choice.finish_reason

    def ask(reply, messages=HI, **fields):
        server.script.say(reply, reply)
        request = {"model": MODEL, "messages": messages, "extra_body": fields}
        whole = client.chat.completions.create(**request)
        stream = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in stream:
            state.handle_chunk(chunk)
        joined = state.current_completion_snapshot
        assert read(joined.choices[0]) == read(whole.choices[0])
        assert joined.usage.completion_tokens_details == whole.usage.completion_tokens_details
        ask.reasoning_tokens = whole.usage.completion_tokens_details.reasoning_tokens
        return read(whole.choices[0])

    return ask


def test_reasoning_is_apart_and_counted(server, ask):
    assert ask(think("猫? Hm.") + "A <think> cat.") == ("猫? Hm.", "A <think> cat.", [], "stop")
    assert ask.reasoning_tokens == len(server.llm.tokenizer.encode("\n猫? Hm.\n"))
    assert ask(think("Hm.") + "A cat.", include_reasoning=False) == (None, "A cat.", [], "stop")
    assert ask("A cat.") == (None, "A cat.", [], "stop") and ask.reasoning_tokens == 0
    assert ask("<think>a</think>b", enable_thinking=False)[:2] == (None, "<think>a</think>b")


def test_a_reply_that_is_cut_off_while_thinking_has_no_answer(ask):
    for fields in ({}, {"response_format": {"type": "json_object"}}, {"tools": TOOLS, "tool_choice": TOOLS[0]}):
        assert ask(think("123456789") + "{}", max_tokens=5, **fields) == ("123", None, [], "length")


@pytest.mark.parametrize("seed", range(2))
def test_a_stream_equals_the_whole_reply_wherever_it_is_cut(server, ask, seed):
    rng = random.Random(seed)
    thought, answer = ("".join(rng.choices(["a", " b", "猫", "\n.", "<", "</"], k=3)).strip() for _ in range(2))
    reply = think(thought) + answer
    for count in range(1, len(server.llm.tokenizer.encode(reply)) + 1):
        reasoning, content, _, reason = ask(reply, max_tokens=count)
        assert reason == "length" and thought.startswith((reasoning or "").removesuffix("\ufffd").rstrip())
        assert answer.startswith((content or "").removesuffix("\ufffd"))
    assert (reasoning, content) == (thought, answer)


def test_stop_strings_apply_to_the_answer_alone(ask):
    assert ask(think("Say STOP.") + "A STOP b", stop=["STOP"]) == ("Say STOP.", "A ", [], "stop")


def test_text_that_may_begin_a_stop_string_comes_before_the_calls(server):
    server.script.say("So ST" + call("look"))
    stream = server.client().chat.completions.create(model=MODEL, messages=HI, tools=TOOLS, stop="STOP", stream=True)
    deltas = [chunk.choices[0].delta for chunk in stream]
    first_call = next(index for index, delta in enumerate(deltas) if delta.tool_calls)
    assert "".join(delta.content or "" for delta in deltas[: first_call + 1]) == "So ST"


@pytest.mark.parametrize(("choice", "reason"), [("auto", "tool_calls"), ("required", "tool_calls"), (TOOLS[0], "stop")])
def test_a_call_inside_the_reasoning_is_only_a_thought(ask, choice, reason):
    reply = think(call("other")) + call("look", side="left")
    expected = (call("other"), None, [("look", '{"side": "left"}')], reason)
    assert ask(reply, tools=TOOLS, tool_choice=choice) == expected


def test_a_call_ends_the_thinking_where_the_template_is_qwen3_5s(tmp_path):
    with scripted_server(tmp_path, THINKS + "{# <function= #}") as server:
        server.script.say("<think>\nHm.\n" + call("look"))
        message = server.client().chat.completions.create(model=MODEL, messages=HI, tools=TOOLS).choices[0].message
    assert (message.reasoning, message.content, message.tool_calls[0].function.name) == ("Hm.", None, "look")


def test_a_schema_begins_when_the_thinking_ends(server):
    server.script.say(think("Not {JSON}.") + '{"kind": "cat"}')
    reply = server.client().chat.completions.parse(model=MODEL, messages=HI, response_format=Animal)
    message = reply.choices[0].message
    assert (message.reasoning, message.parsed) == ("Not {JSON}.", Animal(kind="cat"))


def test_a_low_effort_is_a_budget_that_the_request_may_replace(ask):
    reply = think("7" * 140) + "A cat."
    assert ask(reply, reasoning_effort="minimal")[1] == "A cat." and ask.reasoning_tokens == 128
    assert ask(reply, reasoning_effort="minimal", thinking_token_budget=3)[:2] == ("77", "A cat.")
    assert ask(reply, reasoning_effort="minimal", thinking_token_budget=-1)[0] == "7" * 140


def test_unfinished_reasoning_is_continued(ask):
    messages = [*HI, {"role": "assistant", "content": "<think>\nLet me"}]
    reply = think("Let me see.") + "A cat."
    assert ask(reply, messages, continue_final_message=True)[:2] == (" see.", "A cat.")


def test_a_raw_completion_is_not_split(server):
    server.script.say(think("Hm.") + "A cat.")

    def complete(**fields):
        return httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi", **fields}, timeout=180).json()

    assert complete(max_tokens=40)["choices"][0]["text"] == think("Hm.") + "A cat."
    assert "thinking_token_budget needs a chat" in complete(thinking_token_budget=3)["error"]["message"]


def test_vlm_chat_keeps_reasoning_off_stdout(server, monkeypatch, capsys):
    class Borrowed:
        def __enter__(self):
            return SimpleNamespace(chat=server.llm.chat, sampling_defaults={})

        def __exit__(self, *_):
            pass

    monkeypatch.setattr("vlm.sdk.AsyncLLM", lambda **_: Borrowed())
    server.script.say(think("Hm\x1b[2J.") + "A cat.")
    assert main(["chat", "model", "What?"]) == 0
    out, err = capsys.readouterr()
    assert out == "A cat.\n" and "[thinking]\nHm" in err and "\x1b" not in err


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(32, 32).save("a.png")
    Path("in.csv").write_text("file,question,answer\na.png,What?,cat\na.png,Who?,cat\n")
    return "in.csv"


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_has_a_reasoning_column_only_if_there_is_reasoning(server, table):
    def run(output, *replies, **options):
        server.script.say(*replies)
        options |= {"url": server.url, "prompt": "{question}", "concurrency": 1, "progress": False}
        vlm.run_batch(table, output, MODEL, **options)
        return rows_of(output)

    assert "reasoning" not in run("plain.csv", "cat", "dog")[0]
    rows = run("thought.csv", "cat", think("=Hm.") + "dog")
    assert [(row["reply"], row["reasoning"]) for row in rows] == [("cat", ""), ("dog", "'=Hm.")]
    assert run("thought.csv") == rows
    [row, _] = run("short.csv", *[think("12345") + "cat"] * 2, sampling_params={"thinking_token_budget": 3})
    assert (row["reply"], row["reasoning"]) == ("cat", "12")
    schema = {"type": "object", "properties": {"reasoning": {"type": "string"}}}
    [row, _] = run("typed.csv", *[think("Hm.") + '{"reasoning": "Own."}'] * 2, schema=schema)
    assert (row["reasoning"], row["reasoning_2"]) == ("Own.", "Hm.")


def test_an_evaluation_scores_the_answer_alone(server, table, capsys):
    server.script.say(think("A dog?") + "cat", think("cat " * 200))
    flags = ["--url", server.url, "--model", MODEL, "--concurrency", "1", "--max-tokens", "30", "-o", "run", "--json"]
    assert main(["eval", "table", "--data", table, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["score"], report["cut_off"]) == (0.5, 1)
    assert [row["reply"] for row in rows_of("run/scores.csv")] == ["cat", ""]
