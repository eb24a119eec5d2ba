"""The JSON schemas of the OpenAPI document. They describe; requests are checked in `vlm.protocol` and the SDK."""

from typing import Any

from vlm.sampling_params import MAX_CHOICES, MAX_PATTERN_SIZE, MAX_WHITELIST

Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _type(kind: str, description: str = "", **keywords: Any) -> Schema:
    return {"type": kind, **keywords} | ({"description": description} if description else {})


def _list(items: Schema, description: str = "", **keywords: Any) -> Schema:
    return _type("array", description, items=items, **keywords)


def _enum(*words: str) -> Schema:
    return _type("string", enum=list(words))


def _any_of(*schemas: Schema, description: str = "") -> Schema:
    return {"anyOf": list(schemas)} | ({"description": description} if description else {})


def _or_null(schema: Schema) -> Schema:
    outer = {key: value for key, value in schema.items() if key in ("description", "default")}
    inner = {key: value for key, value in schema.items() if key not in outer}
    return _any_of(*inner.get("anyOf", [inner]), _type("null")) | outer


def _request(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a request: an optional field may be null, and unknown fields are ignored."""
    properties = required | {name: _or_null(schema) for name, schema in optional.items()}
    return _type("object", properties=properties, required=list(required))


def _reply(required: dict[str, Schema], **optional: Schema) -> Schema:
    """An object in a reply, which has no other fields."""
    return _type("object", properties=required | optional, required=list(required), additionalProperties=False)


def _map(values: Schema, description: str = "", **keywords: Any) -> Schema:
    return _type("object", description, additionalProperties=values, **keywords)


_TEXT, _NUMBER, _BOOLEAN, _OBJECT = _type("string"), _type("number"), _type("boolean"), _type("object")
_COUNT = _type("integer", minimum=0)
_IDS = _list(_COUNT)
_MODEL = _type("string", "A served name.")
_ADD_SPECIAL_TOKENS = _type("boolean", "Whether text gets the tokenizer's first token.", default=True)
_STOP = _type("string", minLength=1)
_PAGES = _any_of(_type("integer", minimum=1), _TEXT, description='Of a PDF or TIFF, from 1: 3, or "1-3,7".')
_URL = _type("string", "A data:, http(s): or file: URL.")


def _pattern_size(description: str) -> Schema:
    return _type("integer", description, minimum=0, maximum=MAX_PATTERN_SIZE)


_SAMPLING = {
    "model": _MODEL,
    "n": _type("integer", "Choices for each prompt.", minimum=1, maximum=MAX_CHOICES, default=1),
    "temperature": _type("number", "0 is greedy. The checkpoint sets the default.", minimum=0, maximum=1e6),
    "top_p": _type("number", exclusiveMinimum=0, maximum=1),
    "top_k": _type("integer", "0 and -1 set no limit.", minimum=-1, maximum=2**31 - 1),
    "min_p": _type("number", minimum=0, maximum=1),
    "presence_penalty": _type("number", minimum=-2, maximum=2),
    "frequency_penalty": _type("number", minimum=-2, maximum=2),
    "repetition_penalty": _type("number", minimum=1e-6, maximum=1e6),
    "repeat_penalty": _type("number", "llama.cpp's, on the last repeat_last_n tokens.", minimum=1e-6, maximum=1e6),
    "repeat_last_n": _type("integer", "0 is none, and -1 all.", minimum=-1, maximum=2**31 - 1, default=64),
    "no_repeat_ngram_size": _pattern_size("Repeat no n-gram of the prompt or the reply. 0 is off."),
    "vllm_xargs": ref("ExtraArgs"),
    "repetition_detection": ref("RepetitionDetection"),
    "logit_bias": _map(_NUMBER, "From token id to a bias of -100 to 100.", propertyNames={"pattern": "^[0-9]+$"}),
    "seed": _type("integer", "Makes the reply repeatable.", format="int64"),
    "min_tokens": _COUNT,
    "stop": _any_of(_STOP, _list(_STOP, maxItems=256)),
    "stop_token_ids": _IDS,
    "ignore_eos": _BOOLEAN,
    "include_stop_str_in_output": _BOOLEAN,
    "skip_special_tokens": _type("boolean", default=True),
    "prompt_logprobs": _type("integer", "Alternatives for each prompt token. Not streamed.", minimum=-1),
    "return_token_ids": _BOOLEAN,
    "response_format": ref("ResponseFormat"),
    "structured_outputs": ref("StructuredOutputs"),
    "guided_json": _any_of(_OBJECT, _TEXT, description="The former name of structured_outputs.json."),
    "guided_regex": _TEXT,
    "guided_choice": _list(_TEXT),
    "guided_grammar": _TEXT,
    "stream": _type("boolean", "Reply with server-sent events."),
    "stream_options": ref("StreamOptions"),
    "priority": _type("integer", "Lower goes first.", format="int64", default=0),
    "cache_salt": _type("string", "Only requests with the same salt share cached prefixes.", minLength=1),
}
_MESSAGES = _list(ref("Message"), minItems=1)
_CHAT_PROMPT = {
    "tools": _list(ref("Tool")),
    "tool_choice": _any_of(_enum("none", "auto", "required"), ref("NamedTool"), ref("AllowedTools")),
    "parallel_tool_calls": _type("boolean", default=True),
    "chat_template_kwargs": _type("object", "Variables for the model's template."),
    "add_generation_prompt": _BOOLEAN,
    "continue_final_message": _type("boolean", "Go on with the last message in place of a new turn."),
    "mm_processor_kwargs": _type("object", "Image settings for this request."),
    "media_io_kwargs": ref("MediaOptions"),
}
_REQUESTS = {
    "ChatRequest": _request(
        {"messages": _MESSAGES},
        max_completion_tokens=_type("integer", "Left out, the rest of the context.", minimum=1),
        max_tokens=_type("integer", "The former name of max_completion_tokens.", minimum=1),
        logprobs=_BOOLEAN,
        top_logprobs=_type("integer", "Alternatives for each token. Needs logprobs.", minimum=-1),
        prediction=ref("Prediction"),
        **_CHAT_PROMPT,
        **_SAMPLING,
    ),
    "CompletionRequest": _request(
        {"prompt": _any_of(_TEXT, _IDS, _list(_TEXT), _list(_IDS), description="Text, token ids, or several.")},
        max_tokens=_type("integer", "0 needs echo.", minimum=0, default=16),
        echo=_type("boolean", "Put the prompt, and with logprobs its scores, before the reply."),
        logprobs=_type("integer", "Alternatives for each token.", minimum=-1),
        add_special_tokens=_ADD_SPECIAL_TOKENS,
        **_SAMPLING,
    ),
    "TokenizeText": _request(
        {"prompt": _TEXT}, model=_MODEL, add_special_tokens=_ADD_SPECIAL_TOKENS, return_token_strs=_BOOLEAN
    ),
    "TokenizeChat": _request({"messages": _MESSAGES}, model=_MODEL, return_token_strs=_BOOLEAN, **_CHAT_PROMPT),
    "DetokenizeRequest": _request({"tokens": _IDS}, model=_MODEL),
    "Message": _request(
        {"role": _enum("system", "developer", "user", "assistant", "tool")},
        content=_any_of(_TEXT, _list(_any_of(*map(ref, ("TextPart", "ImagePart", "FilePart", "VideoPart"))))),
        tool_calls=_list(ref("ToolCall")),
        tool_call_id=_type("string", "The call that a tool message answers."),
    ),
    "TextPart": _request({"type": _enum("text"), "text": _TEXT}),
    "Prediction": _request({"type": _enum("content"), "content": _any_of(_TEXT, _list(ref("TextPart")))})
    | {"description": "Text that the reply will mostly repeat. It changes only the speed."},
    "ImagePart": _request({"type": _enum("image_url"), "image_url": ref("ImageUrl")}),
    "ImageUrl": _request({"url": _URL}, detail=_enum("auto", "low", "high", "original"), pages=_PAGES),
    "FilePart": _request({"type": _enum("file"), "file": ref("File")}),
    "File": _request({"file_data": _type("string", "A data: URL, or base64.")}, filename=_TEXT, pages=_PAGES)
    | {"description": "A PDF or TIFF. Each page is an image."},
    "VideoPart": _request({"type": _enum("video_url"), "video_url": _request({"url": _URL})}),
    "MediaOptions": _request(
        {}, video=_request({}, num_frames=_type("integer", minimum=-1), fps=_type("number", minimum=-1))
    )
    | {"description": "How many frames are taken from each video. -1 leaves a setting to the checkpoint."},
    "Tool": _request({"type": _enum("function"), "function": ref("Function")}),
    "Function": _request(
        {"name": _TEXT}, description=_TEXT, parameters=_type("object", "A JSON schema."), strict=_BOOLEAN
    ),
    "NamedTool": _request({"type": _enum("function"), "function": _request({"name": _TEXT})}),
    "AllowedTools": _request(
        {
            "type": _enum("allowed_tools"),
            "allowed_tools": _request({"mode": _enum("auto", "required"), "tools": _list(ref("NamedTool"))}),
        }
    ),
    "ResponseFormat": _request(
        {"type": _enum("text", "json_object", "json_schema")},
        json_schema=_request({}, schema=_OBJECT, name=_TEXT, description=_TEXT, strict=_BOOLEAN),
    ),
    "StructuredOutputs": _request(
        {}, json=_any_of(_OBJECT, _TEXT), regex=_TEXT, choice=_list(_TEXT), grammar=_TEXT, json_object=_BOOLEAN
    )
    | {"description": "Give exactly one."},
    "ExtraArgs": _request(
        {},
        no_repeat_ngram_size=_pattern_size("MinerU's: repeat no n-gram of the reply."),
        ngram_size=_pattern_size("DeepSeek-OCR's: repeat no n-gram of the reply's last window_size tokens."),
        window_size=_type("integer", minimum=1, default=100),
        whitelist_token_ids=_list(_COUNT, "Tokens that ngram_size never bans.", maxItems=MAX_WHITELIST),
        debug=_type("boolean", "MinerU sends it. It has no effect."),
    )
    | {"description": "Other keys are refused."},
    "RepetitionDetection": _request(
        {},
        max_pattern_size=_pattern_size("In tokens. 0 is off."),
        min_pattern_size=_pattern_size("At most max_pattern_size."),
        min_count=_type("integer", "At least 2, unless detection is off.", minimum=0, maximum=2**31 - 1),
    )
    | {"description": "Ends a reply at min_count adjacent copies of a pattern, with the finish_reason repetition."},
    "StreamOptions": _request({}, include_usage=_BOOLEAN, continuous_usage_stats=_BOOLEAN)
    | {"description": "It has no effect without stream."},
}

_FINISH = {
    "finish_reason": _or_null(_enum("stop", "length", "repetition", "tool_calls", "abort")),
    "stop_reason": _or_null(_any_of(_TEXT, _COUNT, description="A stop string or token id, or repetition_detected.")),
}
_CHAT_CHOICE = {"index": _COUNT, "logprobs": _or_null(_reply({"content": _list(ref("TokenLogprob"))})), **_FINISH}
_LOGPROB = {"token": _TEXT, "logprob": _NUMBER, "bytes": _IDS}
_PROMPT_LOGPROBS = _list(_or_null(_map(_reply({"logprob": _NUMBER, "rank": _COUNT, "decoded_token": _TEXT}))))


def _envelope(kind: str, choice: str) -> dict[str, Schema]:
    return {"id": _TEXT, "object": _enum(kind), "created": _COUNT, "model": _TEXT, "choices": _list(ref(choice))}


_REPLIES = {
    "ChatCompletion": _reply(
        _envelope("chat.completion", "ChatChoice") | {"usage": ref("Usage")},
        prompt_logprobs=_PROMPT_LOGPROBS,
        prompt_token_ids=_IDS,
    ),
    "ChatChoice": _reply(_CHAT_CHOICE | {"message": ref("Answer")}, token_ids=_IDS),
    "Answer": _reply({"role": _enum("assistant"), "content": _or_null(_TEXT)}, tool_calls=_list(ref("ToolCall"))),
    "ToolCall": _request(
        {"id": _TEXT, "type": _enum("function"), "function": _request({"name": _TEXT, "arguments": _TEXT})}
    ),
    "ChatChunk": _reply(_envelope("chat.completion.chunk", "ChunkChoice"), usage=ref("Usage"), prompt_token_ids=_IDS),
    "ChunkChoice": _reply(_CHAT_CHOICE | {"delta": ref("Delta")}, token_ids=_IDS),
    "Delta": _reply({"content": _or_null(_TEXT)}, role=_enum("assistant"), tool_calls=_list(ref("ToolCallDelta"))),
    "ToolCallDelta": _reply(
        {"index": _COUNT, "function": _reply({"arguments": _TEXT}, name=_TEXT)}, id=_TEXT, type=_enum("function")
    ),
    "TokenLogprob": _reply(_LOGPROB | {"top_logprobs": _list(_reply(_LOGPROB))}),
    "Completion": _reply(_envelope("text_completion", "CompletionChoice"), usage=ref("Usage")),
    "CompletionChoice": _reply(
        {"index": _COUNT, "text": _TEXT, "logprobs": _or_null(ref("CompletionLogprobs")), **_FINISH},
        token_ids=_IDS,
        prompt_token_ids=_IDS,
        prompt_logprobs=_PROMPT_LOGPROBS,
    ),
    "CompletionLogprobs": _reply(
        {
            "tokens": _list(_TEXT),
            "text_offset": _IDS,
            "token_logprobs": _list(_or_null(_NUMBER)),
            "top_logprobs": _list(_or_null(_map(_NUMBER))),
        }
    ),
    "Usage": _reply(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _COUNT),
        prompt_tokens_details=_reply({"cached_tokens": _COUNT, "image_tokens": _COUNT}),
        completion_tokens_details=_reply({"accepted_prediction_tokens": _COUNT, "rejected_prediction_tokens": _COUNT}),
    ),
    "Tokens": _reply(
        {
            "count": _COUNT,
            "max_model_len": _COUNT,
            "tokens": _IDS,
            "token_strs": _or_null(_list(_TEXT)),
            "image_tokens": _list(_COUNT, "The positions that each image or video fills."),
        }
    ),
    "Prompt": _reply({"prompt": _TEXT}),
    "Models": _reply({"object": _enum("list"), "data": _list(ref("Model"))}),
    "Model": _reply(
        {
            "id": _TEXT,
            "object": _enum("model"),
            "created": _COUNT,
            "owned_by": _TEXT,
            "root": _TEXT,
            "max_model_len": _COUNT,
        }
    ),
    "Version": _reply({"version": _TEXT}),
    "Error": _reply({"error": _reply({"message": _TEXT, "type": _TEXT, "param": _or_null(_TEXT), "code": _COUNT})}),
}

SCHEMAS = _REQUESTS | _REPLIES
