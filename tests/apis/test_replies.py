"""Replies and their streams. `Wire` checks each one's types, and the order of its events."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.apis.wire import HI, MESSAGES, RESPONSES, TOOLS
from tests.support.scripted import call, think

LIMIT = {RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
LOOPS = {"repetition_detection": {"max_pattern_size": 4, "min_count": 4}}


def comparable(reply):
    """Without what differs between two requests: ids, times, and how much was cached."""
    usage = reply["usage"]
    prompt = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    reply = reply | {"usage": [prompt, usage["output_tokens"], usage["output_tokens_details"]]}
    return re.sub(r'"(id|call_id|created_at|completed_at)": ("\w+"|\d+)', "", json.dumps(reply, sort_keys=True))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_joined_stream_equals_the_whole_reply(wire, path, seed):
    rng = random.Random(seed)

    def words():
        return "".join(rng.choices(["a", " b", "é", "猫", '"', "\n.", "<", "{"], k=rng.randint(1, 3)))

    calls = [call("look", side=words()) for _ in range(seed % 3)]
    reply = think(words()) * (seed % 2) + "\n".join([words()] * (seed % 4 > 0) + calls)
    fields = {"tools": TOOLS[path], LIMIT[path]: rng.randint(1, len(reply)) if seed > 4 else 512}
    if path == RESPONSES and seed == 3:
        fields |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    whole, streamed = (wire.ask(path, reply, stream=stream, **fields) for stream in (False, True))
    assert comparable(whole) == comparable(streamed)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_reply_that_is_cut_off_in_any_block_equals_its_stream(wire, path):
    reply = think("é") + "猫\n" + call("look", side='"é')
    length = wire.ask(path, reply, tools=TOOLS[path])["usage"]["output_tokens"]
    limits = [*range(1, 15), *range(length - 10, length + 1, 2)]  # between them, the call's name is written
    wire.script.say(*[reply] * 2 * len(limits))

    def is_same(limit):
        fields = {"tools": TOOLS[path], LIMIT[path]: limit}
        return comparable(wire.answer(path, **fields)) == comparable(wire.answer(path, stream=True, **fields))

    with ThreadPoolExecutor(len(limits)) as threads:
        assert list(threads.map(is_same, limits)) == [True] * len(limits)


def test_a_response_holds_reasoning_text_and_calls(wire):
    reply = think("Hm.") + "Looking.\n" + call("look", side="left") + "\n" + call("look", side="right")
    response = wire.ask(RESPONSES, reply, tools=TOOLS[RESPONSES], metadata={"a": "b"}, temperature=0.5)
    reasoning, message, left, right = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Hm.", "Looking.")
    assert [json.loads(each["arguments"])["side"] for each in (left, right)] == ["left", "right"]
    assert (response["status"], response["metadata"], response["temperature"]) == ("completed", {"a": "b"}, 0.5)
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < response["usage"]["output_tokens"]


@pytest.mark.parametrize(
    ("reply", "fields", "stop_reason", "last"),
    [
        ("A cat.", {}, "end_turn", "A cat."),
        ("", {}, "end_turn", ""),
        ("A cat. END more", {"stop": ["END"]}, "stop_sequence", "A cat. "),
        ("E\n" + call("look", side="a"), {"stop": ["END"]}, "tool_use", {"side": "a"}),
        ("A cat.", {"max_tokens": 1}, "max_tokens", "A"),
        ("xzxzxzxzxzxzxz", LOOPS, "max_tokens", "xzxzxzxz"),
        (think("z" * 30), {"max_tokens": 6}, "max_tokens", "zzzz"),
        (call("look", side="a", also="z" * 80), {"max_tokens": 80}, "max_tokens", {"side": "a"}),
    ],
)
def test_each_ending_has_its_word(wire, reply, fields, stop_reason, last):
    names = {"stop": "stop_sequences"}
    settings = {names.get(name, name): value for name, value in fields.items()}
    open_tool = {"name": "look", "input_schema": {"type": "object"}}
    message = wire.ask(MESSAGES, reply, tools=[open_tool], **settings)
    assert comparable(wire.ask(MESSAGES, reply, tools=[open_tool], stream=True, **settings)) == comparable(message)
    assert (message["stop_reason"], message["stop_sequence"]) == (stop_reason, "END" if "END" in reply else None)
    block = message["content"][-1]
    assert block.get(block["type"], block.get("input")) == last

    settings = {name.replace("max_", "max_output_"): value for name, value in fields.items()}
    tool = {"type": "function", "name": "look", "parameters": {"type": "object"}}
    response = wire.ask(RESPONSES, reply, tools=[tool], **settings)
    status = "incomplete" if stop_reason == "max_tokens" else "completed"
    assert (response["status"], response["output"][-1]["status"]) == (status, status)
    assert bool(response["incomplete_details"]) == (status == "incomplete")
    assert len(response["output"]) == len(message["content"])


def test_a_named_call_stops_for_tool_use(wire):
    fields = {"tools": TOOLS[MESSAGES], "tool_choice": {"type": "tool", "name": "look"}}
    message = wire.ask(MESSAGES, call("look", side="a"), thinking={"type": "disabled"}, **fields)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("tool_use", {"side": "a"})


@pytest.mark.parametrize("max_tokens", [1024, 64000])
def test_max_tokens_may_pass_the_end_of_the_context(wire, served, max_tokens):
    room = (
        served.llm.max_model_len - wire.post(f"{MESSAGES}/count_tokens", json={"messages": HI}).json()["input_tokens"]
    )
    long = [{"role": "user", "content": "Hi" + "z" * (room - 5)}]
    message = wire.ask(MESSAGES, "z" * 20, messages=long, max_tokens=max_tokens)
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("model_context_window_exceeded", 5)
    response = wire.ask(RESPONSES, "z" * 20, input=long, max_output_tokens=max_tokens)
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 5)
