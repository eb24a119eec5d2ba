"""One conversation gives one prompt, whichever API it comes through."""

import msgspec
import pytest

from tests.apis.conversations import CONVERSATIONS, SETTINGS, text
from tests.apis.mutants import builder_of, render
from tests.apis.wire import CHAT, HI, LEAST, MESSAGES, RESPONSES, TOOLS
from tests.support.scripted import call, think
from vlm.prompt import ContextLimit

TURN = think("A long thought, which fills some blocks of the cache.") + "Looking.\n" + call("look", side="left")


def test_images_pages_calls_and_reasoning_give_the_same_prompt(wire):
    chat, *others = (wire.prompt(path, **fields, tools=TOOLS[path]) for path, fields in CONVERSATIONS.items())
    assert others == [chat, chat]
    assert len(chat.spans) == 4
    assert "<think>\nI must look." in wire.script.prompt_texts[0]


@pytest.mark.parametrize("family", ["tiny_idefics3", "tiny_pixtral"])
def test_other_templates_give_the_same_prompt_too(request, family):
    builder = builder_of(request.getfixturevalue(family))
    chat, *others = (
        builder.build(render(builder, path, LEAST.get(path, {}) | fields | {"tools": TOOLS[path]}), ContextLimit(2**16))
        for path, fields in CONVERSATIONS.items()
    )
    assert others == [chat, chat]
    assert len({span.tile.key for span in chat.spans}) >= 4


@pytest.mark.parametrize(("path", "route"), [(RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")])
def test_a_count_is_the_length_of_the_prompt(wire, path, route):
    body = CONVERSATIONS[path] | {"tools": TOOLS[path]}
    assert wire.post(f"{path}/{route}", json=body).json()["input_tokens"] == len(wire.prompt(path, **body).token_ids)


@pytest.mark.parametrize("settings", SETTINGS)
def test_settings_reach_the_engine_as_chats_do(wire, settings):
    least = {"messages": HI, "max_tokens": 1}, {"max_output_tokens": 1}, {"max_tokens": 1}
    requests = []
    for path, fields, limit in zip(TOOLS, settings, least, strict=True):
        wire.ask(path, tools=TOOLS[path], **fields, **limit)
        requests.append(msgspec.structs.replace(wire.script.requests[0], id=""))
    assert requests[0] == requests[1] == requests[2]


def ids_only(item):
    return {"type": "reasoning", "id": item["id"], "summary": []} if item["type"] == "reasoning" else item


REPLAYS = {  # the settings of both turns, and what the client keeps of each item
    "items": ({"store": False}, lambda item: item),
    "summary": ({"store": False, "reasoning": {"summary": "auto"}}, lambda item: item),
    "encrypted": ({"store": False, "include": ["reasoning.encrypted_content"]}, lambda item: item | ids_only(item)),
    "id of reasoning": ({}, ids_only),
    "references": ({}, lambda item: {"type": "item_reference", "id": item["id"]}),
    "references with no type": ({}, lambda item: {"type": None, "id": item["id"]}),
    "previous": ({}, None),
}


@pytest.mark.parametrize("way", REPLAYS)
def test_a_replayed_response_is_read_from_the_cache(wire, way):
    settings, kept = REPLAYS[way]
    settings = settings | {"tools": TOOLS[RESPONSES], "cache_salt": way, "instructions": "Be brief."}
    first = wire.ask(RESPONSES, TURN, input=HI, **settings)
    before = wire.script.prompt_texts[0]
    result = [{"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "A cat."}]
    if way == "encrypted":
        first["output"][0]["content"] = None
    replay = {"input": [*HI, *map(kept, first["output"]), *result]} if kept else {"input": result}
    second = wire.ask(RESPONSES, **replay, **settings, previous_response_id=None if kept else first["id"])
    assert wire.script.prompt_texts[0].startswith(f"{before}{TURN}<|im_end|>")
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= (first["usage"]["total_tokens"] - 1) // 16 * 16


@pytest.mark.parametrize("display", ["summarized", "omitted", "updates"])
def test_a_replayed_message_is_read_from_the_cache(wire, display):
    settings = {"tools": TOOLS[MESSAGES], "cache_salt": display, "thinking": {"type": "adaptive", "display": display}}
    first = wire.ask(MESSAGES, TURN, stream=True, **settings)
    before = wire.script.prompt_texts[0]
    assert bool(first["content"][0]["thinking"]) == (display == "summarized")
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": "A cat."}
    turns = [{"role": "assistant", "content": first["content"]}, {"role": "user", "content": [result]}]
    usage = wire.ask(MESSAGES, messages=HI + turns, **settings)["usage"]
    assert wire.script.prompt_texts[0].startswith(f"{before}{TURN}<|im_end|>")
    total = first["usage"]["input_tokens"] + first["usage"]["output_tokens"]
    assert usage["cache_read_input_tokens"] >= (total - 1) // 16 * 16
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(wire.script.prompts[0].token_ids)


def test_what_codex_and_claude_code_add_changes_nothing(wire):
    plain = wire.prompt(CHAT, messages=[{"role": "system", "content": "Be brief."}, *HI], reasoning_effort="medium")
    codex = {
        "input": [{"role": "developer", "content": "Be brief."}, {"type": "reasoning", "encrypted_content": "gA"}, *HI],
        **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "store": False, "truncation": "disabled"},
        **{"reasoning": {"effort": "medium", "summary": "auto"}, "include": ["reasoning.encrypted_content"]},
        **{"prompt_cache_key": "k", "client_metadata": {"a": "b"}, "metadata": {"a": "b"}, "service_tier": "auto"},
        "text": {"verbosity": "medium"},
    }
    cached = {"cache_control": {"type": "ephemeral"}}
    claude_code = {
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=5f3a9;"), text("Be brief.") | cached],
        "messages": [{"role": "user", "content": [text("Hi") | cached]}],
        **{"max_tokens": 64000, "metadata": {"user_id": "u"}, "thinking": {"type": "adaptive"}},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert wire.prompt(RESPONSES, **codex) == wire.prompt(MESSAGES, **claude_code) == plain


def test_the_model_sees_a_failed_result_and_a_documents_title_and_text(wire):
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": "no such side", "is_error": True},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One."}},
        {"type": "document", "context": "Old", "source": {"type": "content", "content": [text("Two.")]}},
    ]
    wire.ask(MESSAGES, messages=[*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": blocks}])
    assert "Error: no such side\n</tool_response>" in wire.script.prompt_texts[0]
    assert "user\nNotes\nOne.\n\nOld\nTwo.\n\n<|im_end|>" in wire.script.prompt_texts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_continues_a_prefill(wire, stream):
    reply = wire.ask(MESSAGES, "It is a cat.", messages=[*HI, {"role": "assistant", "content": "It is"}], stream=stream)
    assert wire.script.prompt_texts[0].endswith("assistant\nIt is")
    assert reply["content"] == [text(" a cat.")]
