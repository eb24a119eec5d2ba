"""One conversation, and some settings, as each API writes them."""

from tests.apis.wire import CHAT, MESSAGES, PDF, RESPONSES, SCHEMA, png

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
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "look"}],
            },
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
