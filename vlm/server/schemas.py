"""The JSON schemas of the OpenAPI document. They describe; requests are checked in `vlm.protocol` and the SDK."""

from typing import Any

from vlm.sampling_params import MAX_CHOICES

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _of(kind: str, description: str = "", **keywords: Any) -> Schema:
    return {"type": kind, **keywords} | ({"description": description} if description else {})


def _list(items: Schema, description: str = "", **keywords: Any) -> Schema:
    return _of("array", description, items=items, **keywords)


def _word(*words: str) -> Schema:
    return _of("string", enum=list(words))


def _either(*schemas: Schema, description: str = "") -> Schema:
    return {"anyOf": list(schemas)} | ({"description": description} if description else {})


def _or_null(schema: Schema) -> Schema:
    outer = {key: value for key, value in schema.items() if key in ("description", "default")}
    inner = {key: value for key, value in schema.items() if key not in outer}
    return _either(*inner.get("anyOf", [inner]), _of("null")) | outer


def _taken(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a request: an optional field may be null, and unknown fields are ignored."""
    properties = required | {name: _or_null(schema) for name, schema in optional.items()}
    return _of("object", properties=properties, required=list(required))


def _given(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a reply, which has no other fields."""
    return _of("object", properties=required | optional, required=list(required), additionalProperties=False)


def _map(values: Schema, description: str = "", **keywords: Any) -> Schema:
    return _of("object", description, additionalProperties=values, **keywords)


_TEXT, _NUMBER, _FLAG, _OBJECT = _of("string"), _of("number"), _of("boolean"), _of("object")
_COUNT = _of("integer", minimum=0)
_IDS = _list(_COUNT)
_MODEL = _of("string", "A served name.")
_SPECIAL = _of("boolean", "Whether text gets the tokenizer's first token.", default=True)
_STOP = _of("string", minLength=1)

_SAMPLING = {
    "model": _MODEL,
    "n": _of("integer", "Choices for each prompt.", minimum=1, maximum=MAX_CHOICES, default=1),
    "temperature": _of("number", "0 is greedy. The checkpoint sets the default.", minimum=0, maximum=1e6),
    "top_p": _of("number", exclusiveMinimum=0, maximum=1),
    "top_k": _of("integer", "0 and -1 set no limit.", minimum=-1, maximum=2**31 - 1),
    "min_p": _of("number", minimum=0, maximum=1),
    "presence_penalty": _of("number", minimum=-2, maximum=2),
    "frequency_penalty": _of("number", minimum=-2, maximum=2),
    "repetition_penalty": _of("number", minimum=1e-6, maximum=1e6),
    "logit_bias": _map(_NUMBER, "From token id to a bias of -100 to 100.", propertyNames={"pattern": "^[0-9]+$"}),
    "seed": _of("integer", "Makes the reply repeatable.", format="int64"),
    "min_tokens": _COUNT,
    "stop": _either(_STOP, _list(_STOP, maxItems=256)),
    "stop_token_ids": _IDS,
    "ignore_eos": _FLAG,
    "include_stop_str_in_output": _FLAG,
    "skip_special_tokens": _of("boolean", default=True),
    "prompt_logprobs": _of("integer", "Alternatives for each prompt token. Not streamed.", minimum=-1),
    "return_token_ids": _FLAG,
    "response_format": ref("ResponseFormat"),
    "structured_outputs": ref("StructuredOutputs"),
    "guided_json": _either(_OBJECT, _TEXT, description="The former name of structured_outputs.json."),
    "guided_regex": _TEXT,
    "guided_choice": _list(_TEXT),
    "guided_grammar": _TEXT,
    "stream": _of("boolean", "Reply with server-sent events."),
    "stream_options": ref("StreamOptions"),
    "priority": _of("integer", "Lower goes first.", format="int64", default=0),
    "cache_salt": _of("string", "Only requests with the same salt share cached prefixes.", minLength=1),
}
_MESSAGES = _list(ref("Message"), minItems=1)
_CHAT_PROMPT = {
    "tools": _list(ref("Tool")),
    "tool_choice": _either(_word("none", "auto", "required"), ref("NamedTool")),
    "parallel_tool_calls": _of("boolean", default=True),
    "chat_template_kwargs": _of("object", "Variables for the model's template."),
    "add_generation_prompt": _FLAG,
    "continue_final_message": _of("boolean", "Go on with the last message in place of a new turn."),
    "mm_processor_kwargs": _of("object", "Image settings for this request."),
}
_REQUESTS = {
    "ChatRequest": _taken(
        {"messages": _MESSAGES},
        max_completion_tokens=_of("integer", "Left out, the rest of the context.", minimum=1),
        max_tokens=_of("integer", "The former name of max_completion_tokens.", minimum=1),
        logprobs=_FLAG,
        top_logprobs=_of("integer", "Alternatives for each token. Needs logprobs.", minimum=-1),
        **_CHAT_PROMPT,
        **_SAMPLING,
    ),
    "CompletionRequest": _taken(
        {"prompt": _either(_TEXT, _IDS, _list(_TEXT), _list(_IDS), description="Text, token ids, or several.")},
        max_tokens=_of("integer", "0 needs echo.", minimum=0, default=16),
        echo=_of("boolean", "Put the prompt, and with logprobs its scores, before the reply."),
        logprobs=_of("integer", "Alternatives for each token.", minimum=-1),
        add_special_tokens=_SPECIAL,
        **_SAMPLING,
    ),
    "TokenizeText": _taken({"prompt": _TEXT}, model=_MODEL, add_special_tokens=_SPECIAL, return_token_strs=_FLAG),
    "TokenizeChat": _taken({"messages": _MESSAGES}, model=_MODEL, return_token_strs=_FLAG, **_CHAT_PROMPT),
    "DetokenizeRequest": _taken({"tokens": _IDS}, model=_MODEL),
    "Message": _taken(
        {"role": _word("system", "developer", "user", "assistant", "tool")},
        content=_either(_TEXT, _list(_either(ref("TextPart"), ref("ImagePart")))),
        tool_calls=_list(ref("ToolCall")),
        tool_call_id=_of("string", "The call that a tool message answers."),
    ),
    "TextPart": _taken({"type": _word("text"), "text": _TEXT}),
    "ImagePart": _taken({"type": _word("image_url"), "image_url": ref("ImageUrl")}),
    "ImageUrl": _taken(
        {"url": _of("string", "A data:, http(s): or file: URL.")}, detail=_word("auto", "low", "high", "original")
    ),
    "Tool": _taken({"type": _word("function"), "function": ref("Function")}),
    "Function": _taken({"name": _TEXT}, description=_TEXT, parameters=_of("object", "A JSON schema."), strict=_FLAG),
    "NamedTool": _taken({"type": _word("function"), "function": _taken({"name": _TEXT})}),
    "ResponseFormat": _taken(
        {"type": _word("text", "json_object", "json_schema")},
        json_schema=_taken({"schema": _OBJECT}, name=_TEXT, description=_TEXT, strict=_FLAG),
    ),
    "StructuredOutputs": _taken(
        {}, json=_either(_OBJECT, _TEXT), regex=_TEXT, choice=_list(_TEXT), grammar=_TEXT, json_object=_FLAG
    )
    | {"description": "Give exactly one."},
    "StreamOptions": _taken({}, include_usage=_FLAG, continuous_usage_stats=_FLAG),
}

_ENDING = {
    "finish_reason": _or_null(_word("stop", "length", "tool_calls", "abort")),
    "stop_reason": _or_null(_either(_TEXT, _COUNT, description="The stop string or stop token id that matched.")),
}
_CHAT_CHOICE = {"index": _COUNT, "logprobs": _or_null(_given({"content": _list(ref("TokenLogprob"))})), **_ENDING}
_SCORED = {"token": _TEXT, "logprob": _NUMBER, "bytes": _IDS}
_PROMPT_SCORES = _list(_or_null(_map(_given({"logprob": _NUMBER, "rank": _COUNT, "decoded_token": _TEXT}))))


def _envelope(kind: str, choice: str) -> dict[str, Schema]:
    return {"id": _TEXT, "object": _word(kind), "created": _COUNT, "model": _TEXT, "choices": _list(ref(choice))}


_REPLIES = {
    "ChatCompletion": _given(
        _envelope("chat.completion", "ChatChoice") | {"usage": ref("Usage")},
        prompt_logprobs=_PROMPT_SCORES,
        prompt_token_ids=_IDS,
    ),
    "ChatChoice": _given(_CHAT_CHOICE | {"message": ref("Answer")}, token_ids=_IDS),
    "Answer": _given({"role": _word("assistant"), "content": _or_null(_TEXT)}, tool_calls=_list(ref("ToolCall"))),
    "ToolCall": _taken(
        {"id": _TEXT, "type": _word("function"), "function": _taken({"name": _TEXT, "arguments": _TEXT})}
    ),
    "ChatChunk": _given(_envelope("chat.completion.chunk", "ChunkChoice"), usage=ref("Usage"), prompt_token_ids=_IDS),
    "ChunkChoice": _given(_CHAT_CHOICE | {"delta": ref("Delta")}, token_ids=_IDS),
    "Delta": _given({"content": _or_null(_TEXT)}, role=_word("assistant"), tool_calls=_list(ref("ToolCallDelta"))),
    "ToolCallDelta": _given(
        {"index": _COUNT, "function": _given({"arguments": _TEXT}, name=_TEXT)}, id=_TEXT, type=_word("function")
    ),
    "TokenLogprob": _given(_SCORED | {"top_logprobs": _list(_given(_SCORED))}),
    "Completion": _given(_envelope("text_completion", "CompletionChoice"), usage=ref("Usage")),
    "CompletionChoice": _given(
        {"index": _COUNT, "text": _TEXT, "logprobs": _or_null(ref("CompletionLogprobs")), **_ENDING},
        token_ids=_IDS,
        prompt_token_ids=_IDS,
        prompt_logprobs=_PROMPT_SCORES,
    ),
    "CompletionLogprobs": _given(
        {
            "tokens": _list(_TEXT),
            "text_offset": _IDS,
            "token_logprobs": _list(_or_null(_NUMBER)),
            "top_logprobs": _list(_or_null(_map(_NUMBER))),
        }
    ),
    "Usage": _given(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _COUNT),
        prompt_tokens_details=_given({"cached_tokens": _COUNT, "image_tokens": _COUNT}),
    ),
    "Tokens": _given(
        {
            "count": _COUNT,
            "max_model_len": _COUNT,
            "tokens": _IDS,
            "token_strs": _or_null(_list(_TEXT)),
            "image_tokens": _list(_COUNT, "The positions that each image fills."),
        }
    ),
    "Prompt": _given({"prompt": _TEXT}),
    "Models": _given({"object": _word("list"), "data": _list(ref("Model"))}),
    "Model": _given(
        {
            "id": _TEXT,
            "object": _word("model"),
            "created": _COUNT,
            "owned_by": _TEXT,
            "root": _TEXT,
            "max_model_len": _COUNT,
        }
    ),
    "Version": _given({"version": _TEXT}),
    "Error": _given({"error": _given({"message": _TEXT, "type": _TEXT, "param": _or_null(_TEXT), "code": _COUNT})}),
}

SCHEMAS = _REQUESTS | _REPLIES
