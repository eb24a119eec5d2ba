"""The Responses API."""

from vlm.server.schemas.chat import MODEL, PAGES, SAMPLING, URL
from vlm.server.schemas.parts import (
    BOOLEAN,
    COUNT,
    OBJECT,
    TEXT,
    any_of,
    array,
    enum,
    map_of,
    or_null,
    ref,
    refs,
    reply,
    request,
    tagged,
    tagged_reply,
    typed,
)

_CONTENT = any_of(TEXT, array(refs("InputText InputImage InputFile")))
_DETAIL = enum("auto", "low", "high", "original")
_NAMED_TOOL = tagged("function", {"name": TEXT})
_TOOL_CHOICE = any_of(
    enum("none", "auto", "required"),
    _NAMED_TOOL,
    tagged("allowed_tools", {"mode": enum("auto", "required"), "tools": array(_NAMED_TOOL)}),
)
_SETTINGS = {  # which a response repeats
    "instructions": typed("string", "A system message. It is not carried over from the previous response."),
    "previous_response_id": typed("string", "Go on from a stored response."),
    "store": typed("boolean", "Whether the response is kept in memory.", default=True),
    "tools": array(ref("FunctionTool")),
    "tool_choice": _TOOL_CHOICE,
    "parallel_tool_calls": typed("boolean", default=True),
    "text": request({}, format=ref("TextFormat")),
    "reasoning": ref("ReasoningOptions"),
    "max_output_tokens": typed("integer", "Reasoning included. It may exceed the context.", minimum=1),
    "metadata": map_of(typed("string", maxLength=512), maxProperties=16),
    "truncation": enum("disabled"),
    "temperature": SAMPLING["temperature"],
    "top_p": SAMPLING["top_p"],
}
_REQUESTS = {
    "ResponsesRequest": request(
        {},
        input=any_of(
            TEXT,
            array(refs("InputMessage FunctionCall FunctionCallOutput ReasoningItem ItemReference")),
            description="Required, unless there is a previous_response_id.",
        ),
        model=MODEL,
        stream=SAMPLING["stream"],
        include=array(enum("reasoning.encrypted_content")),
        **_SETTINGS,
    )
    | {"description": "ChatRequest's fields for sampling, images and scheduling, such as seed, work here too."},
    "InputMessage": request(
        {"role": enum("user", "assistant", "system", "developer"), "content": _CONTENT}, type=enum("message")
    ),
    "InputText": request({"type": enum("input_text", "output_text"), "text": TEXT}),
    "InputImage": tagged("input_image", {"image_url": URL}, detail=_DETAIL),
    "InputFile": tagged("input_file", file_data=TEXT, file_url=URL, filename=TEXT, detail=_DETAIL, pages=PAGES)
    | {"description": "A PDF or TIFF, by either file_data or file_url. Each page is an image."},
    "FunctionCall": tagged("function_call", {"call_id": TEXT, "name": TEXT, "arguments": TEXT}, id=TEXT, status=TEXT),
    "FunctionCallOutput": tagged("function_call_output", {"call_id": TEXT, "output": _CONTENT}),
    "ReasoningItem": tagged(
        "reasoning",
        id=TEXT,
        status=TEXT,
        content=array(tagged("reasoning_text", {"text": TEXT})),
        summary=array(tagged("summary_text", {"text": TEXT})),
        encrypted_content=TEXT,
    ),
    "ItemReference": tagged("item_reference", {"id": typed("string", "Of an item in a stored response's output.")}),
    "FunctionTool": tagged(
        "function", {"name": TEXT}, description=TEXT, parameters=typed("object", "A JSON schema."), strict=BOOLEAN
    ),
    "TextFormat": request(
        {"type": enum("text", "json_object", "json_schema")}, schema=OBJECT, name=TEXT, strict=BOOLEAN
    ),
    "ReasoningOptions": request(
        {},
        effort=enum("none", "minimal", "low", "medium", "high", "xhigh", "max"),
        summary=enum("auto", "concise", "detailed") | {"description": "Puts the whole reasoning in summary."},
    ),
}

_ITEM = refs("OutputMessage FunctionCall ReasoningItem")
_EVENT_TYPES = (
    *("created", "in_progress", "completed", "incomplete", "failed"),
    *(
        f"{name}.{step}"
        for name in ("output_item", "content_part", "reasoning_summary_part")
        for step in ("added", "done")
    ),
    *(
        f"{name}.{step}"
        for name in ("output_text", "reasoning_text", "reasoning_summary_text", "function_call_arguments")
        for step in ("delta", "done")
    ),
)
_REPLIES = {
    "Response": reply(
        {
            "id": TEXT,
            "object": enum("response"),
            "created_at": COUNT,
            "completed_at": or_null(COUNT),
            "model": TEXT,
            "status": enum("in_progress", "completed", "incomplete", "failed"),
            "output": array(_ITEM),
            "usage": or_null(ref("ResponseUsage")),
            "incomplete_details": or_null(reply({"reason": enum("max_output_tokens")})),
            "error": or_null(reply({"code": TEXT, "message": TEXT})),
            **{name: or_null(schema) for name, schema in _SETTINGS.items()},
        }
    ),
    "OutputMessage": tagged_reply(
        "message",
        id=TEXT,
        status=enum("in_progress", "completed", "incomplete"),
        role=enum("assistant"),
        content=array(tagged_reply("output_text", text=TEXT, annotations=array(OBJECT), logprobs=array(OBJECT))),
    ),
    "ResponseUsage": reply(
        {
            **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), COUNT),
            "input_tokens_details": reply({"cached_tokens": COUNT, "cache_write_tokens": COUNT}),
            "output_tokens_details": reply({"reasoning_tokens": COUNT}),
        }
    ),
    "ResponseEvent": reply(
        {"type": enum(*(f"response.{kind}" for kind in _EVENT_TYPES)), "sequence_number": COUNT},
        response=ref("Response"),
        item=_ITEM,
        part=OBJECT,
        logprobs=array(OBJECT),
        **dict.fromkeys(("output_index", "content_index", "summary_index"), COUNT),
        **dict.fromkeys(("item_id", "delta", "text", "name", "arguments"), TEXT),
    ),
    "ResponseErrorEvent": tagged_reply(
        "error", sequence_number=COUNT, code=TEXT, message=TEXT, param=or_null(TEXT), error=OBJECT
    )
    | {"description": "error is as in Error. The event response.failed follows."},
    "DeletedResponse": reply({"id": TEXT, "object": enum("response.deleted"), "deleted": BOOLEAN}),
    "InputTokens": reply({"object": enum("response.input_tokens"), "input_tokens": COUNT}),
}

SCHEMAS = _REQUESTS | _REPLIES
