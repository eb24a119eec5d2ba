"""Tokenizing and detokenizing, as vLLM offers them."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec

from vlm.errors import RequestError
from vlm.prompt import RawInput
from vlm.protocol.chat import PROMPT_FIELDS, UNSUPPORTED_IN_PROMPTS, ChatRequest
from vlm.protocol.common import Json, check_model, convert, given_fields
from vlm.sdk.serving import ServingLLM


class TokenizeRequest(msgspec.Struct, frozen=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(msgspec.Struct, frozen=True):
    tokens: list[int]
    model: str | None = None


async def tokenize(body: Any, llm: ServingLLM, model_names: Sequence[str]) -> Json:
    fields = given_fields(body, {"chat_template": ()})
    request = convert(fields, TokenizeRequest)
    check_model(request.model, model_names)
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError("give either prompt or messages", "prompt")
    if request.prompt is not None:
        if fields.get("tools"):
            raise RequestError.about("tools", "needs messages in place of prompt")
        token_ids, image_tokens = await llm.tokenize(RawInput(request.prompt, request.add_special_tokens))
    else:
        # The rest of a chat request may come along, and has no bearing on its prompt.
        names = (*PROMPT_FIELDS, *UNSUPPORTED_IN_PROMPTS)
        chat = ChatRequest.parse({name: fields.get(name) for name in names}, model_names)
        token_ids, image_tokens = await llm.tokenize(chat.chat_input())
    texts = (llm.tokenizer.token_bytes(id_).decode(errors="replace") for id_ in token_ids)
    return {
        "count": len(token_ids),
        "max_model_len": llm.max_model_len,
        "tokens": token_ids,
        "token_strs": await asyncio.to_thread(list, texts) if request.return_token_strs else None,
        "image_tokens": image_tokens,
    }


async def detokenize(body: Any, llm: ServingLLM, model_names: Sequence[str]) -> Json:
    request = convert(given_fields(body, {}), DetokenizeRequest)
    check_model(request.model, model_names)
    return {"prompt": await llm.detokenize(request.tokens)}
