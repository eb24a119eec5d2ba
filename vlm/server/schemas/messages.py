"""The Messages API."""

from vlm.server.schemas.chat import MODEL, PAGES, SAMPLING, STOP, URL
from vlm.server.schemas.parts import (
    BOOLEAN,
    COUNT,
    OBJECT,
    TEXT,
    any_of,
    array,
    enum,
    or_null,
    ref,
    refs,
    reply,
    request,
    tagged,
    tagged_reply,
    typed,
)

_FILE = (tagged("base64", {"data": TEXT}, media_type=TEXT), tagged("url", {"url": URL}))
_TURNS = {"messages": array(ref("Turn"), "If the last is the assistant's, the reply continues it.", minItems=1)}
_PROMPT = {
    "model": MODEL,
    "system": any_of(TEXT, array(ref("TextBlock"))),
    "tools": array(ref("CustomTool")),
    "tool_choice": request({"type": enum("auto", "any", "tool", "none")}, name=TEXT, disable_parallel_tool_use=BOOLEAN),
    "thinking": request(
        {"type": enum("enabled", "adaptive", "disabled")},
        budget_tokens=COUNT,
        display=enum("summarized", "omitted", "updates", "titles"),
    ),
    "output_config": request(
        {}, effort=enum("low", "medium", "high", "xhigh", "max"), format=tagged("json_schema", {"schema": OBJECT})
    ),
}
_REQUESTS = {
    "MessagesRequest": request(
        _TURNS | {"max_tokens": typed("integer", "Thinking included. It may exceed the context.", minimum=1)},
        stop_sequences=array(STOP, maxItems=256),
        **_PROMPT,
        **{name: SAMPLING[name] for name in ("stream", "temperature", "top_p", "top_k")},
    )
    | {"description": "ChatRequest's fields for sampling, images and scheduling, such as seed, work here too."},
    "CountTokensRequest": request(_TURNS, **_PROMPT),
    "Turn": request(
        {
            "role": enum("user", "assistant", "system"),
            "content": any_of(
                TEXT, array(refs("TextBlock ImageBlock DocumentBlock ToolUseBlock ToolResultBlock ThinkingBlock"))
            ),
        }
    ),
    "TextBlock": tagged("text", {"text": TEXT}),
    "ImageBlock": tagged("image", {"source": any_of(*_FILE)}),
    "DocumentBlock": tagged(
        "document",
        {
            "source": any_of(
                *_FILE,
                tagged("text", {"data": TEXT}),
                tagged("content", {"content": any_of(TEXT, array(refs("TextBlock ImageBlock")))}),
            )
        },
        title=TEXT,
        context=TEXT,
        pages=PAGES,
    ),
    "ToolUseBlock": tagged("tool_use", {"id": TEXT, "name": TEXT, "input": OBJECT}),
    "ToolResultBlock": tagged(
        "tool_result",
        {"tool_use_id": TEXT},
        content=any_of(TEXT, array(refs("TextBlock ImageBlock DocumentBlock"))),
        is_error=BOOLEAN,
    ),
    "ThinkingBlock": tagged("thinking", {"thinking": TEXT}, signature=TEXT),
    "CustomTool": request(
        {"name": TEXT}, description=TEXT, input_schema=typed("object", "A JSON schema."), strict=BOOLEAN
    ),
}

_BLOCK = refs("ThinkingBlock TextBlock ToolUseBlock")
_ENDING = {
    "stop_reason": or_null(
        enum("end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded")
    ),
    "stop_sequence": or_null(TEXT),
    "stop_details": typed("null"),
}
_BLOCK_DELTA = reply(
    {"type": enum("text_delta", "thinking_delta", "signature_delta", "input_json_delta")},
    **dict.fromkeys(("text", "thinking", "signature", "partial_json"), TEXT),
)
_REPLIES = {
    "AssistantMessage": tagged_reply(
        "message",
        id=TEXT,
        role=enum("assistant"),
        model=TEXT,
        content=array(_BLOCK),
        usage=ref("MessageUsage"),
        **_ENDING,
    ),
    "MessageUsage": reply(
        {
            "input_tokens": COUNT | {"description": "Without those read from the cache."},
            **dict.fromkeys(("cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"), COUNT),
        },
        output_tokens_details=reply({"thinking_tokens": COUNT}),
    ),
    "MessageEvent": reply(
        {
            "type": enum(
                *(f"{name}_{step}" for name in ("message", "content_block") for step in ("start", "delta", "stop"))
            )
        },
        message=ref("AssistantMessage"),
        index=COUNT,
        content_block=_BLOCK,
        delta=any_of(_BLOCK_DELTA, reply(_ENDING)),
        usage=ref("MessageUsage"),
    ),
    "TokenCount": reply({"input_tokens": COUNT}),
    "MessagesError": tagged_reply(
        "error", error=reply({"type": TEXT, "message": TEXT}, details=reply({"error_code": TEXT}))
    ),
}

SCHEMAS = _REQUESTS | _REPLIES
