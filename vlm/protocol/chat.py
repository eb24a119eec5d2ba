"""Chat completions: the request, and the reply whole or in chunks. Replies are plain dicts, as each token makes one."""

from collections.abc import AsyncGenerator, Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from vlm.errors import RequestError
from vlm.outputs import CompletionOutput, Delta, RequestOutput, ToolCall, ToolCallDelta
from vlm.prompt import ChatInput
from vlm.protocol.common import Json, Unsupported, header, token_counts, usage
from vlm.protocol.logprobs import chat_logprobs, prompt_logprobs
from vlm.protocol.responder import Responder
from vlm.protocol.sampling import SamplingRequest, StreamOptions
from vlm.sampling_params import SamplingParams

# The fields of a request that go into its `ChatInput`. Only the SDK may bring a template of its own.
PROMPT_FIELDS = [name for name in ChatInput.__struct_fields__ if name != "chat_template"]
UNSUPPORTED_IN_PROMPTS: Unsupported = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
}


class TextPart(msgspec.Struct, frozen=True):
    type: Literal["text"]
    text: str


class Prediction(msgspec.Struct, frozen=True):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class ChatRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **SamplingRequest.unsupported,
        **UNSUPPORTED_IN_PROMPTS,
        "audio": (),
        "echo": (False,),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=-1)] = 0
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    prediction: Prediction | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    # llama.cpp's names for thinking_token_budget.
    reasoning_budget_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    thinking_budget_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        overrides: dict[str, Any] = {"prediction": self.prediction.text} if self.prediction else {}
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            overrides["logprobs"] = self.top_logprobs
        for budget in self._budgets().values():
            overrides["thinking_token_budget"] = budget
        return self._sampling_params(defaults, **overrides)

    def chat_input(self) -> ChatInput:
        return ChatInput(**{name: getattr(self, name) for name in PROMPT_FIELDS})

    def _client_fields(self) -> dict[str, str]:
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        fields = {"max_tokens": limit, "logprobs": "top_logprobs"}
        return super()._client_fields() | fields | {"thinking_token_budget": next(iter(self._budgets()), "")}

    def _budgets(self) -> dict[str, Any]:
        """The budget for thinking, under each name that the request gives it."""
        budgets = {
            "thinking_token_budget": self.sampling.get("thinking_token_budget"),
            "reasoning_budget_tokens": self.reasoning_budget_tokens,
            "thinking_budget_tokens": self.thinking_budget_tokens,
        }
        return {name: budget for name, budget in budgets.items() if budget is not None}

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise RequestError.about("top_logprobs", "needs logprobs to be true")
        for (name, budget), (other, other_budget) in pairwise(self._budgets().items()):
            if budget != other_budget:
                raise RequestError.about(other, f"contradicts {name}")
        if "chat_template" in (self.chat_template_kwargs or ()):
            raise RequestError.about("chat_template_kwargs", "cannot hold a chat_template")


class ChatResponder(Responder[ChatRequest]):
    async def _start(self) -> None:
        request = self.request
        params = request.sampling_params(self._llm.sampling_defaults)
        # A client that stops at a special token expects to see such tokens. Docling stops at "</doctag>".
        left_open = "skip_special_tokens" not in request.sampling and not params.structured_outputs
        if left_open and any(map(self._llm.is_markup, params.stop or ())):
            params = msgspec.structs.replace(params, skip_special_tokens=False)
        self._submit([request.chat_input()], params)
        await self._start_reply(self._replies[0], prompt_copies=int("prompt_logprobs" in request.sampling))

    def _whole(self) -> Json:
        request, output = self.request, self._replies[0].output
        choices = (_choice(request, choice, "message", _message(request, choice)) for choice in output.outputs)
        completion = header("chatcmpl", "chat.completion", self._model)
        completion |= {"choices": choices, "usage": _usage(request, output)}
        if output.prompt_logprobs is not None:
            completion["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        if request.return_token_ids:
            completion["prompt_token_ids"] = output.prompt_token_ids
        return completion

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        request, reply = self.request, self._replies[0]
        common = header("chatcmpl", "chat.completion.chunk", self._model)
        options = request.stream_options or StreamOptions()
        prompt_token_ids = reply.output.prompt_token_ids
        generated = [0] * len(reply.output.outputs)

        def chunk(choice: Json) -> Json:
            if options.include_usage and options.continuous_usage_stats:
                so_far = token_counts(len(prompt_token_ids), generated[choice["index"]])
                return common | {"choices": [choice], "usage": so_far}
            return common | {"choices": [choice]}

        for index in range(len(generated)):
            opening = chunk(_choice(request, Delta(index), "delta", {"role": "assistant", "content": ""}))
            yield opening | {"prompt_token_ids": prompt_token_ids} if request.return_token_ids else opening
        async for delta in reply.deltas():
            generated[delta.index] += len(delta.token_ids)
            yield chunk(_choice(request, delta, "delta", _delta(request, delta)))
        if options.include_usage:
            yield common | {"choices": [], "usage": _usage(request, reply.output)}


def _usage(request: ChatRequest, output: RequestOutput) -> Json:
    names = ["reasoning_tokens"]
    if request.prediction is not None:
        names += ["accepted_prediction_tokens", "rejected_prediction_tokens"]
    details = {name: sum(getattr(choice, name) for choice in output.outputs) for name in names}
    return usage([output]) | {"completion_tokens_details": details}


def _choice(request: ChatRequest, source: CompletionOutput | Delta, key: str, content: Json) -> Json:
    choice = {
        "index": source.index,
        key: content,
        "logprobs": chat_logprobs(source.logprobs, request.top_logprobs, lazy=not request.stream),
        "finish_reason": source.finish_reason,
        "stop_reason": source.stop_reason,
    }
    if request.return_token_ids:
        choice["token_ids"] = source.token_ids
    return choice


def _message(request: ChatRequest, choice: CompletionOutput) -> Json:
    calls = {"tool_calls": list(map(_call, choice.tool_calls))} if choice.tool_calls else {}
    return {"role": "assistant"} | _texts(request, choice) | calls


def _delta(request: ChatRequest, delta: Delta) -> Json:
    texts = _texts(request, delta)
    return texts | {"tool_calls": list(map(_call_delta, delta.tool_calls))} if delta.tool_calls else texts


def _texts(request: ChatRequest, source: CompletionOutput | Delta) -> Json:
    texts: Json = {"content": source.text or (None if source.reasoning or source.tool_calls else "")}
    if source.reasoning and request.include_reasoning:  # clients read one name or the other
        texts["reasoning"] = texts["reasoning_content"] = source.reasoning
    return texts


def _call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: ToolCallDelta) -> Json:
    # Clients concatenate every string that repeats, so the id and the name go out once.
    return {"index": call.index} | (_call(call) if call.id else {"function": {"arguments": call.arguments}})
