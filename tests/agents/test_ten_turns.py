"""A conversation that gains a screenshot a turn encodes each one once, and prefills only what is new."""

import io
import itertools
from typing import NamedTuple

import anthropic
import openai
import pytest

from benchmarks.soak import scrape
from tests.agents.clients import KEY, chat_image, image_block, input_image
from tests.support.photos import noise
from tests.support.scripted import MODEL, call, think

pytestmark = pytest.mark.slow

TURNS, BLOCK = 10, 16
TOOL = {"name": "screenshot", "description": "Capture the screen."}
NO_ARGUMENTS = {"type": "object", "properties": {}}
_seeds = itertools.count(100)


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


def screenshots():
    for seed in itertools.islice(_seeds, TURNS):
        noise(192, 128, seed).save(file := io.BytesIO(), "PNG")
        yield file.getvalue()


# Each of these sends a screenshot as the result of the last reply's call, or else as the user's next message.


def chat(url):
    messages, calls, tools = [], None, [{"type": "function", "function": TOOL | {"parameters": NO_ARGUMENTS}}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        for png in screenshots():
            role = {"role": "tool", "tool_call_id": calls[0].id} if calls else {"role": "user"}
            messages.append(role | {"content": [chat_image(png)]})
            reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
            messages.append(reply.choices[0].message)
            calls, usage = messages[-1].tool_calls, reply.usage
            yield Usage(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)


def responses(url, stored=False):
    items, last, tools = [], None, [TOOL | {"type": "function", "parameters": NO_ARGUMENTS}]
    previous = openai.omit
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        for png in screenshots():
            if last and last.type == "function_call":
                items.append({"type": "function_call_output", "call_id": last.call_id, "output": [input_image(png)]})
            else:
                items.append({"role": "user", "content": [input_image(png)]})
            reply = client.responses.create(model=MODEL, input=items, tools=tools, previous_response_id=previous)
            items, previous = ([], reply.id) if stored else (items + reply.output, openai.omit)
            last, usage = reply.output[-1], reply.usage
            yield Usage(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


def stored_responses(url):
    return responses(url, stored=True)


def messages(url):
    history, last, tools = [], None, [TOOL | {"input_schema": NO_ARGUMENTS}]
    with anthropic.Anthropic(base_url=url, api_key=KEY) as client:
        for png in screenshots():
            content = [image_block(png)]
            if last and last.type == "tool_use":
                content = [{"type": "tool_result", "tool_use_id": last.id, "content": content}]
            history.append({"role": "user", "content": content})
            reply = client.messages.create(model=MODEL, messages=history, tools=tools, max_tokens=1024)
            history.append({"role": "assistant", "content": reply.content})
            last, usage = reply.content[-1], reply.usage
            cached = usage.cache_read_input_tokens  # which this API leaves out of `input_tokens`
            yield Usage(usage.input_tokens + cached, cached, usage.output_tokens)


@pytest.mark.parametrize(
    ("api", "sender"), [(chat, "user"), (responses, "tool"), (stored_responses, "tool"), (messages, "tool")]
)
def test_only_the_new_turn_is_computed(scripted, api, sender):
    reply = call("screenshot") if sender == "tool" else "The same."
    scripted.script.say(*(think(f"Screen {turn}.") + reply for turn in range(TURNS)))
    before = scrape(scripted.url)
    turns = list(api(scripted.url))
    counted = {name: total - before.get(name, 0) for name, total in scrape(scripted.url).items()}

    assert [len(prompt.spans) for prompt in scripted.script.prompts] == list(range(1, TURNS + 1))
    assert [turn.prompt for turn in turns] == [len(prompt.token_ids) for prompt in scripted.script.prompts]
    for last, turn in itertools.pairwise(turns):
        # A reply's last token has no KV. After a user's message the template drops the reasoning, and with it the
        # two tokens of `<think>\n` that ended the last prompt.
        shared = last.prompt + last.generated - 1 if sender == "tool" else last.prompt - 2
        assert turn.cached == shared // BLOCK * BLOCK
    assert counted["prompt_tokens_total"] == sum(turn.prompt for turn in turns)
    assert counted["prefix_cache_hits_total"] == sum(turn.cached for turn in turns)
    assert counted["encoder_cache_queries_total"] - counted["encoder_cache_hits_total"] == TURNS
    assert counted["image_encode_time_seconds_count"] == counted["image_decode_time_seconds_count"] == TURNS
