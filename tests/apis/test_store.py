import json
import tracemalloc

import openai
import pytest

from tests.apis.wire import KEYS, RESPONSES, png
from vlm.errors import RequestError
from vlm.protocol.mapping import AssistantTurn
from vlm.protocol.responses import request
from vlm.protocol.responses.request import ResponsesMapping
from vlm.protocol.responses.store import ResponseStore


@pytest.fixture
def responses(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEYS[0], max_retries=0) as client:
        yield client.responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_retrieved_until_it_is_deleted(wire, responses, stream):
    made = wire.ask(RESPONSES, stream=stream)
    assert responses.retrieve(made["id"]).to_dict() == made
    responses.delete(made["id"])
    for again in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError, match="expired, or was deleted"):
            again(made["id"])


def test_one_key_cannot_reach_anothers_response(wire):
    made, other = wire.ask(RESPONSES), {"x-api-key": KEYS[1]}
    bodies = {"input": "Hi", "previous_response_id": made["id"]}, {"input": [{"id": made["output"][0]["id"]}]}
    statuses = [wire.post(RESPONSES, json=body, headers=other).status_code for body in bodies]
    statuses += [wire.request(way, f"{RESPONSES}/{made['id']}", headers=other).status_code for way in ("GET", "DELETE")]
    assert statuses == [404] * 4
    assert wire.get(f"{RESPONSES}/{made['id']}").json() == made


def test_the_response_used_longest_ago_expires_and_its_conversation_goes_on(wire):
    image = [{"type": "input_image", "image_url": f"data:image/png;base64,{png('red')}"}]
    first = wire.ask(RESPONSES, "One.", input=[{"role": "user", "content": image}], instructions="Only once.")
    second = wire.ask(RESPONSES, "Two.", previous_response_id=first["id"])
    unstored = wire.ask(RESPONSES, store=False)
    for _ in range(8):
        wire.ask(RESPONSES, "", previous_response_id=second["id"])
    for gone in (first, unstored):
        message = wire.refusal(RESPONSES, 404, previous_response_id=gone["id"])
        assert message.startswith(f"previous_response_id '{gone['id']}' was not found: it has expired")
        assert "the last 8 responses" in message
    prompt = wire.prompt(RESPONSES, previous_response_id=second["id"])
    assert len(prompt.spans) == 1
    assert [words in wire.script.prompt_texts[0] for words in ("One.", "Two.", "Only once.")] == [True, True, False]


def keep(store, name, text, previous=None):
    body = json.loads(json.dumps({"input": text, "previous_response_id": previous}))  # so that no text is shared
    ResponsesMapping(body, ["m"], store).keep(name, b"{}", AssistantTurn("output"))


def held_after(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_chain_takes_the_memory_of_its_turns_once():
    store = ResponseStore(1000, 6 * 10**6)
    held = held_after(lambda: [keep(store, str(n), "a" * 10**5, str(n - 1) if n else None) for n in range(50)])
    assert 5 * 10**6 < held < 6 * 10**6
    assert all(store.get(b"", str(n)) for n in range(50))


@pytest.mark.parametrize("letter", ["a", "🐈"])
def test_the_bound_in_bytes_holds_also_for_turns_that_only_later_responses_need(letter):
    store = ResponseStore(1000, 10**6)

    def chains():
        for n in range(60):
            keep(store, str(n), letter + "a" * 30_000, str(n - 1) if n % 3 else None)
            store.delete(b"", str(n - 1) if n % 3 else "")

    assert 5 * 10**5 < held_after(chains) < 1.05 * 10**6
    assert store.get(b"", "59")
    assert not store.get(b"", "2")


def test_a_request_takes_only_so_much_from_the_store(wire, monkeypatch):
    made = wire.ask(RESPONSES, input="z" * 1000)
    monkeypatch.setattr(request, "MAX_HISTORY_BYTES", 1000)
    assert wire.refusal(RESPONSES, previous_response_id=made["id"]).startswith("previous_response_id brings over 1000")
    assert "brings over 1000" in wire.refusal(RESPONSES, input=[{"id": made["output"][0]["id"]}] * 10)


def test_a_server_that_keeps_none_says_so():
    assert ResponsesMapping({"input": "Hi"}, ["m"], ResponseStore(0)).echo["store"] is False
    with pytest.raises(RequestError, match="cannot be used in a batch job"):
        ResponsesMapping({"previous_response_id": "resp_1"}, ["m"])
