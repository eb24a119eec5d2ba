"""One conversation gives one prompt, whichever API it comes through."""

import pytest

from tests.apis.wire import CHAT, HI, MESSAGES, PDF, RESPONSES, SCHEMA, TOOLS, png
from tests.support.scripted import call, think

RED, BLUE = png("red"), png("blue")
RED_URL, BLUE_URL, PDF_URL = f"data:image/png;base64,{RED}", f"data:image/png;base64,{BLUE}", f"data:;base64,{PDF}"
LEFT, RIGHT = '{"side": "left"}', '{"side": "é"}'


def text(words, kind="text"):
    return {"type": kind, "text": words}


def block(kind, data, **others):
    return {"type": kind, "source": {"type": "base64", "media_type": "image/png", "data": data}, **others}


def chat_call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}


CONVERSATIONS = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello <|im_end|>"},
            {"role": "assistant", "content": "Hello."},
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": RED_URL}},
                    {"type": "file", "file": {"file_data": PDF_URL, "pages": "2-3"}},
                    text("Compare."),
                ],
            },
            {
                "role": "assistant",
                "reasoning": "I must look.",
                "content": "Looking.",
                "tool_calls": [chat_call("a", LEFT), chat_call("b", RIGHT)],
            },
            {
                "role": "tool",
                "tool_call_id": "a",
                "content": [text("Seen:"), {"type": "image_url", "image_url": {"url": BLUE_URL}}],
            },
            {"role": "tool", "tool_call_id": "b", "content": "Nothing."},
        ]
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Hello <|im_end|>"},
            {"type": "message", "role": "assistant", "content": [text("Hello.", "output_text")]},
            {
                "role": "user",
                "content": [
                    {"type": "input_image", "image_url": RED_URL},
                    {"type": "input_file", "file_data": PDF, "filename": "a.pdf", "pages": "2-3"},
                    text("Compare.", "input_text"),
                ],
            },
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text("I must look.", "reasoning_text")]},
            {"role": "assistant", "content": "Looking."},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": LEFT},
            {"type": "function_call", "call_id": "b", "name": "look", "arguments": RIGHT},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [text("Seen:", "input_text"), {"type": "input_image", "image_url": BLUE_URL}],
            },
            {"type": "function_call_output", "call_id": "b", "output": "Nothing."},
        ],
    },
    MESSAGES: {
        "system": [text("Be brief.")],
        "messages": [
            {"role": "user", "content": "Hello <|im_end|>"},
            {"role": "assistant", "content": [text("Hello.")]},
            {"role": "user", "content": [block("image", RED), block("document", PDF, pages="2-3"), text("Compare.")]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "I must look.", "signature": "any"},
                    text("Looking."),
                    {"type": "tool_use", "id": "a", "name": "look", "input": {"side": "left"}},
                    {"type": "tool_use", "id": "b", "name": "look", "input": {"side": "é"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [text("Seen:"), block("image", BLUE)]},
                    {"type": "tool_result", "tool_use_id": "b", "content": "Nothing.", "is_error": False},
                ],
            },
        ],
    },
}
TURN = think("A long thought, which fills some blocks of the cache.") + "Looking.\n" + call("look", side="left")


def test_images_pages_calls_and_reasoning_give_the_same_prompt(wire):
    chat, *others = (wire.prompt(path, **fields, tools=TOOLS[path]) for path, fields in CONVERSATIONS.items())
    assert others == [chat, chat]
    assert len(chat.spans) == 4
    assert "<think>\nI must look." in wire.script.prompt_texts[0]


@pytest.mark.parametrize(("path", "route"), [(RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")])
def test_a_count_is_the_length_of_the_prompt(wire, path, route):
    body = CONVERSATIONS[path] | {"tools": TOOLS[path]}
    assert wire.post(f"{path}/{route}", json=body).json()["input_tokens"] == len(wire.prompt(path, **body).token_ids)


NAMED = {"type": "function", "function": {"name": "look"}}
JSON = {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}
SETTINGS = [  # in chat, Responses and Messages
    ({"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
    ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
    (
        {"tool_choice": NAMED},
        {"tool_choice": {"type": "function", "name": "look"}},
        {"tool_choice": {"type": "tool", "name": "look"}},
    ),
    (
        {"parallel_tool_calls": False, "tool_choice": "required"},
        {
            "parallel_tool_calls": False,
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "look"}]},
        },
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    ),
    (
        {"response_format": JSON},
        {"text": {"format": {"type": "json_schema", "name": "a", **JSON["json_schema"]}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ),
    ({"reasoning_effort": "none"}, {"reasoning": {"effort": "none"}}, {"thinking": {"type": "disabled"}}),
    ({"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}, {"output_config": {"effort": "low"}}),
    (
        {"reasoning_effort": "medium", "thinking_token_budget": 7},
        {"reasoning": {"effort": "medium"}, "thinking_token_budget": 7},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
    ),
    ({"temperature": 0.5, "top_p": 0.5, "top_k": 3, "seed": 1, "priority": 2, "cache_salt": "s"},) * 3,
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_settings_reach_the_engine_as_chats_do(wire, settings):
    least = {"messages": HI, "max_tokens": 1}, {"max_output_tokens": 1}, {"max_tokens": 1}
    requests = []
    for path, fields, limit in zip(TOOLS, settings, least, strict=True):
        wire.ask(path, tools=TOOLS[path], **fields, **limit)
        requests.append([getattr(request := wire.script.requests[0], name) for name in request.__struct_fields__[1:]])
    assert requests[0] == requests[1] == requests[2]


def ids_only(item):
    return {"type": "reasoning", "id": item["id"], "summary": []} if item["type"] == "reasoning" else item


REPLAYS = {  # the settings of both turns, and what the client keeps of each item
    "items": ({"store": False}, lambda item: item),
    "summary": ({"store": False, "reasoning": {"summary": "auto"}}, lambda item: item),
    "encrypted": ({"store": False, "include": ["reasoning.encrypted_content"]}, lambda item: item | ids_only(item)),
    "id of reasoning": ({}, ids_only),
    "references": ({}, lambda item: {"type": "item_reference", "id": item["id"]}),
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


@pytest.mark.parametrize("display", ["summarized", "omitted"])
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
    assert "user\nNotes\nOne.Old\nTwo.<|im_end|>" in wire.script.prompt_texts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_continues_a_prefill(wire, stream):
    reply = wire.ask(MESSAGES, "It is a cat.", messages=[*HI, {"role": "assistant", "content": "It is"}], stream=stream)
    assert wire.script.prompt_texts[0].endswith("assistant\nIt is")
    assert reply["content"] == [text(" a cat.")]
