"""Chat and text completions, and the routes about the server and its tokens."""

from vlm.sampling_params import MAX_CHOICES, MAX_PATTERN_SIZE, MAX_WHITELIST
from vlm.server.schemas.parts import (
    BOOLEAN,
    COUNT,
    NUMBER,
    OBJECT,
    TEXT,
    Schema,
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
    typed,
)

_IDS = array(COUNT)
MODEL = typed("string", "A served name.")
_ADD_SPECIAL_TOKENS = typed("boolean", "Whether text gets the tokenizer's first token.", default=True)
STOP = typed("string", minLength=1)
PAGES = any_of(typed("integer", minimum=1), TEXT, description='Of a PDF or TIFF, from 1: 3, or "1-3,7".')
URL = typed("string", "A data:, http(s): or file: URL.")


def _pattern_size(description: str) -> Schema:
    return typed("integer", description, minimum=0, maximum=MAX_PATTERN_SIZE)


SAMPLING = {
    "model": MODEL,
    "n": typed("integer", "Choices for each prompt.", minimum=1, maximum=MAX_CHOICES, default=1),
    "temperature": typed("number", "0 is greedy. The checkpoint sets the default.", minimum=0, maximum=1e6),
    "top_p": typed("number", exclusiveMinimum=0, maximum=1),
    "top_k": typed("integer", "0 and -1 set no limit.", minimum=-1, maximum=2**31 - 1),
    "min_p": typed("number", minimum=0, maximum=1),
    "presence_penalty": typed("number", minimum=-2, maximum=2),
    "frequency_penalty": typed("number", minimum=-2, maximum=2),
    "repetition_penalty": typed("number", minimum=1e-6, maximum=1e6),
    "repeat_penalty": typed("number", "llama.cpp's, on the last repeat_last_n tokens.", minimum=1e-6, maximum=1e6),
    "repeat_last_n": typed("integer", "0 is none, and -1 all.", minimum=-1, maximum=2**31 - 1, default=64),
    "no_repeat_ngram_size": _pattern_size("Repeat no n-gram of the prompt or the reply. 0 is off."),
    "vllm_xargs": ref("ExtraArgs"),
    "repetition_detection": ref("RepetitionDetection"),
    "logit_bias": map_of(NUMBER, "From token id to a bias of -100 to 100.", propertyNames={"pattern": "^[0-9]+$"}),
    "seed": typed("integer", "Makes the reply repeatable.", format="int64"),
    "min_tokens": COUNT,
    "thinking_token_budget": typed(
        "integer", "The most tokens of reasoning. -1 sets no limit. Chats only.", minimum=-1
    ),
    "stop": any_of(STOP, array(STOP, maxItems=256)),
    "stop_token_ids": _IDS,
    "ignore_eos": BOOLEAN,
    "include_stop_str_in_output": BOOLEAN,
    "skip_special_tokens": typed("boolean", default=True),
    "prompt_logprobs": typed("integer", "Alternatives for each prompt token. Not streamed.", minimum=-1),
    "return_token_ids": BOOLEAN,
    "response_format": ref("ResponseFormat"),
    "structured_outputs": ref("StructuredOutputs"),
    "guided_json": any_of(OBJECT, TEXT, description="The former name of structured_outputs.json."),
    "guided_regex": TEXT,
    "guided_choice": array(TEXT),
    "guided_grammar": TEXT,
    "stream": typed("boolean", "Reply with server-sent events."),
    "stream_options": ref("StreamOptions"),
    "priority": typed("integer", "Lower goes first.", format="int64", default=0),
    "cache_salt": typed("string", "Only requests with the same salt share cached prefixes.", minLength=1),
}
_REASONING = {"reasoning": TEXT, "reasoning_content": typed("string", "Another name for reasoning.")}
_OTHER_BUDGET = typed("integer", "llama.cpp's name for thinking_token_budget.", minimum=-1)
_MESSAGES = array(ref("Message"), minItems=1)
_CHAT_PROMPT = {
    "tools": array(ref("Tool")),
    "tool_choice": any_of(enum("none", "auto", "required"), ref("NamedTool"), ref("AllowedTools")),
    "parallel_tool_calls": typed("boolean", default=True),
    "chat_template_kwargs": typed("object", "Variables for the model's template."),
    "add_generation_prompt": BOOLEAN,
    "continue_final_message": typed("boolean", "Go on with the last message in place of a new turn."),
    "mm_processor_kwargs": typed("object", "Image settings for this request."),
    "media_io_kwargs": ref("MediaOptions"),
    "reasoning_effort": typed("string", "none, minimal, low, medium, high, xhigh or max."),
    "enable_thinking": BOOLEAN,
}
_REQUESTS = {
    "ChatRequest": request(
        {"messages": _MESSAGES},
        max_completion_tokens=typed("integer", "Left out, the rest of the context.", minimum=1),
        max_tokens=typed("integer", "The former name of max_completion_tokens.", minimum=1),
        logprobs=BOOLEAN,
        top_logprobs=typed("integer", "Alternatives for each token. Needs logprobs.", minimum=-1),
        prediction=ref("Prediction"),
        include_reasoning=typed("boolean", "Whether the reply shows its reasoning.", default=True),
        reasoning_budget_tokens=_OTHER_BUDGET,
        thinking_budget_tokens=_OTHER_BUDGET,
        **_CHAT_PROMPT,
        **SAMPLING,
    ),
    "CompletionRequest": request(
        {"prompt": any_of(TEXT, _IDS, array(TEXT), array(_IDS), description="Text, token ids, or several.")},
        max_tokens=typed("integer", "0 needs echo.", minimum=0, default=16),
        echo=typed("boolean", "Put the prompt, and with logprobs its scores, before the reply."),
        logprobs=typed("integer", "Alternatives for each token.", minimum=-1),
        add_special_tokens=_ADD_SPECIAL_TOKENS,
        **SAMPLING,
    ),
    "TokenizeText": request(
        {"prompt": TEXT}, model=MODEL, add_special_tokens=_ADD_SPECIAL_TOKENS, return_token_strs=BOOLEAN
    ),
    "TokenizeChat": request({"messages": _MESSAGES}, model=MODEL, return_token_strs=BOOLEAN, **_CHAT_PROMPT),
    "DetokenizeRequest": request({"tokens": _IDS}, model=MODEL),
    "Message": request(
        {"role": enum("system", "developer", "user", "assistant", "tool")},
        content=any_of(TEXT, array(refs("TextPart ImagePart FilePart VideoPart ThinkingPart"))),
        tool_calls=array(ref("ToolCall")),
        tool_call_id=typed("string", "The call that a tool message answers."),
        **_REASONING,
    ),
    "ThinkingPart": tagged("thinking", {"thinking": any_of(TEXT, array(ref("TextPart")))}, closed=BOOLEAN),
    "TextPart": request({"type": enum("text"), "text": TEXT}),
    "Prediction": request({"type": enum("content"), "content": any_of(TEXT, array(ref("TextPart")))})
    | {"description": "Text that the reply will mostly repeat. It changes only the speed."},
    "ImagePart": request({"type": enum("image_url"), "image_url": ref("ImageUrl")}),
    "ImageUrl": request({"url": URL}, detail=enum("auto", "low", "high", "original"), pages=PAGES),
    "FilePart": request({"type": enum("file"), "file": ref("File")}),
    "File": request({"file_data": typed("string", "A data: URL, or base64.")}, filename=TEXT, pages=PAGES)
    | {"description": "A PDF or TIFF. Each page is an image."},
    "VideoPart": request({"type": enum("video_url"), "video_url": request({"url": URL})}),
    "MediaOptions": request(
        {}, video=request({}, num_frames=typed("integer", minimum=-1), fps=typed("number", minimum=-1))
    )
    | {"description": "How many frames are taken from each video. -1 leaves a setting to the checkpoint."},
    "Tool": request({"type": enum("function"), "function": ref("Function")}),
    "Function": request({"name": TEXT}, description=TEXT, parameters=typed("object", "A JSON schema."), strict=BOOLEAN),
    "NamedTool": request({"type": enum("function"), "function": request({"name": TEXT})}),
    "AllowedTools": request(
        {
            "type": enum("allowed_tools"),
            "allowed_tools": request({"mode": enum("auto", "required"), "tools": array(ref("NamedTool"))}),
        }
    ),
    "ResponseFormat": request(
        {"type": enum("text", "json_object", "json_schema")},
        json_schema=request({}, schema=OBJECT, name=TEXT, description=TEXT, strict=BOOLEAN),
    ),
    "StructuredOutputs": request(
        {}, json=any_of(OBJECT, TEXT), regex=TEXT, choice=array(TEXT), grammar=TEXT, json_object=BOOLEAN
    )
    | {"description": "Give exactly one."},
    "ExtraArgs": request(
        {},
        no_repeat_ngram_size=_pattern_size("MinerU's: repeat no n-gram of the reply."),
        ngram_size=_pattern_size("DeepSeek-OCR's: repeat no n-gram of the reply's last window_size tokens."),
        window_size=typed("integer", minimum=1, default=100),
        whitelist_token_ids=array(COUNT, "Tokens that ngram_size never bans.", maxItems=MAX_WHITELIST),
        debug=typed("boolean", "MinerU sends it. It has no effect."),
    )
    | {"description": "Other keys are refused."},
    "RepetitionDetection": request(
        {},
        max_pattern_size=_pattern_size("In tokens. 0 is off."),
        min_pattern_size=_pattern_size("At most max_pattern_size."),
        min_count=typed("integer", "At least 2, unless detection is off.", minimum=0, maximum=2**31 - 1),
    )
    | {"description": "Ends a reply at min_count adjacent copies of a pattern, with the finish_reason repetition."},
    "StreamOptions": request({}, include_usage=BOOLEAN, continuous_usage_stats=BOOLEAN)
    | {"description": "It has no effect without stream."},
}

_FINISH = {
    "finish_reason": or_null(enum("stop", "length", "repetition", "tool_calls", "abort")),
    "stop_reason": or_null(any_of(TEXT, COUNT, description="A stop string or token id, or repetition_detected.")),
}
_CHAT_CHOICE = {"index": COUNT, "logprobs": or_null(reply({"content": array(ref("TokenLogprob"))})), **_FINISH}
_LOGPROB = {"token": TEXT, "logprob": NUMBER, "bytes": _IDS}
_PROMPT_LOGPROBS = array(or_null(map_of(reply({"logprob": NUMBER, "rank": COUNT, "decoded_token": TEXT}))))


def _envelope(kind: str, choice: str) -> dict[str, Schema]:
    return {"id": TEXT, "object": enum(kind), "created": COUNT, "model": TEXT, "choices": array(ref(choice))}


_REPLIES = {
    "ChatCompletion": reply(
        _envelope("chat.completion", "ChatChoice") | {"usage": ref("Usage")},
        prompt_logprobs=_PROMPT_LOGPROBS,
        prompt_token_ids=_IDS,
    ),
    "ChatChoice": reply(_CHAT_CHOICE | {"message": ref("Answer")}, token_ids=_IDS),
    "Answer": reply(
        {"role": enum("assistant"), "content": or_null(TEXT)}, tool_calls=array(ref("ToolCall")), **_REASONING
    ),
    "ToolCall": request({"id": TEXT, "type": enum("function"), "function": request({"name": TEXT, "arguments": TEXT})}),
    "ChatChunk": reply(_envelope("chat.completion.chunk", "ChunkChoice"), usage=ref("Usage"), prompt_token_ids=_IDS),
    "ChunkChoice": reply(_CHAT_CHOICE | {"delta": ref("Delta")}, token_ids=_IDS),
    "Delta": reply(
        {"content": or_null(TEXT)}, role=enum("assistant"), tool_calls=array(ref("ToolCallDelta")), **_REASONING
    ),
    "ToolCallDelta": reply(
        {"index": COUNT, "function": reply({"arguments": TEXT}, name=TEXT)}, id=TEXT, type=enum("function")
    ),
    "TokenLogprob": reply(_LOGPROB | {"top_logprobs": array(reply(_LOGPROB))}),
    "Completion": reply(_envelope("text_completion", "CompletionChoice"), usage=ref("Usage")),
    "CompletionChoice": reply(
        {"index": COUNT, "text": TEXT, "logprobs": or_null(ref("CompletionLogprobs")), **_FINISH},
        token_ids=_IDS,
        prompt_token_ids=_IDS,
        prompt_logprobs=_PROMPT_LOGPROBS,
    ),
    "CompletionLogprobs": reply(
        {
            "tokens": array(TEXT),
            "text_offset": _IDS,
            "token_logprobs": array(or_null(NUMBER)),
            "top_logprobs": array(or_null(map_of(NUMBER))),
        }
    ),
    "Usage": reply(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), COUNT),
        prompt_tokens_details=reply({"cached_tokens": COUNT, "image_tokens": COUNT}),
        completion_tokens_details=reply(
            {"reasoning_tokens": COUNT}, accepted_prediction_tokens=COUNT, rejected_prediction_tokens=COUNT
        ),
    ),
    "Tokens": reply(
        {
            "count": COUNT,
            "max_model_len": COUNT,
            "tokens": _IDS,
            "token_strs": or_null(array(TEXT)),
            "image_tokens": array(COUNT, "The positions that each image or video fills."),
        }
    ),
    "Prompt": reply({"prompt": TEXT}),
    "Models": reply({"object": enum("list"), "data": array(ref("Model"))}),
    "Model": reply(
        {
            "id": TEXT,
            "object": enum("model"),
            "created": COUNT,
            "owned_by": TEXT,
            "root": TEXT,
            "max_model_len": COUNT,
        }
    ),
    "Version": reply({"version": TEXT}),
    "Error": reply({"error": reply({"message": TEXT, "type": TEXT, "param": or_null(TEXT), "code": COUNT})}),
}

SCHEMAS = _REQUESTS | _REPLIES
