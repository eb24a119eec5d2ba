"""A chat completion, whole or in chunks. These are plain dicts, because a chunk is built for every token."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from vlm.outputs import CompletionOutput, Delta, RequestOutput, ToolCall, ToolCallDelta
from vlm.protocol.chat import ChatRequest
from vlm.protocol.logprobs import chat_logprobs, prompt_logprobs
from vlm.protocol.replies import Json, counts, header, usage
from vlm.protocol.sampling import StreamOptions

if TYPE_CHECKING:
    from vlm.sdk import Reply


def chat_completion(request: ChatRequest, output: RequestOutput, model: str) -> Json:
    choices = [_choice(request, choice, "message", _message(choice)) for choice in output.outputs]
    completion = header("chatcmpl", "chat.completion", model) | {"choices": choices, "usage": usage([output])}
    if output.prompt_logprobs is not None:
        completion["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
    if request.return_token_ids:
        completion["prompt_token_ids"] = output.prompt_token_ids
    return completion


async def chat_chunks(request: ChatRequest, reply: "Reply", model: str) -> AsyncGenerator[Json, None]:
    """`reply` has started."""
    common = header("chatcmpl", "chat.completion.chunk", model)
    options = request.stream_options or StreamOptions()
    prompt_token_ids = reply.output.prompt_token_ids
    generated = [0] * len(reply.output.outputs)

    def chunk(choice: Json) -> Json:
        if options.include_usage and options.continuous_usage_stats:
            return common | {"choices": [choice], "usage": counts(len(prompt_token_ids), generated[choice["index"]])}
        return common | {"choices": [choice]}

    for index in range(len(generated)):
        opening = chunk(_choice(request, Delta(index), "delta", {"role": "assistant", "content": ""}))
        yield opening | {"prompt_token_ids": prompt_token_ids} if request.return_token_ids else opening
    async for delta in reply.deltas():
        generated[delta.index] += len(delta.token_ids)
        yield chunk(_choice(request, delta, "delta", _delta(delta)))
    if options.include_usage:
        yield common | {"choices": [], "usage": usage([reply.output])}


def _choice(request: ChatRequest, source: CompletionOutput | Delta, key: str, content: Json) -> Json:
    choice = {
        "index": source.index,
        key: content,
        "logprobs": chat_logprobs(source.logprobs, request.top_logprobs),
        "finish_reason": source.finish_reason,
        "stop_reason": source.stop_reason,
    }
    if request.return_token_ids:
        choice["token_ids"] = source.token_ids
    return choice


def _message(choice: CompletionOutput) -> Json:
    if not choice.tool_calls:
        return {"role": "assistant", "content": choice.text}
    return {"role": "assistant", "content": choice.text or None, "tool_calls": list(map(_call, choice.tool_calls))}


def _delta(delta: Delta) -> Json:
    if not delta.tool_calls:
        return {"content": delta.text}
    return {"content": delta.text or None, "tool_calls": list(map(_call_delta, delta.tool_calls))}


def _call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: ToolCallDelta) -> Json:
    # Clients concatenate every string that repeats, so the id and the name go out once.
    return {"index": call.index} | (_call(call) if call.id else {"function": {"arguments": call.arguments}})
