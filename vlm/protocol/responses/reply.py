"""A response, whole or in events."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import msgspec

from vlm.outputs import RequestOutput
from vlm.protocol.blocks import Block, BlockResponder, Step
from vlm.protocol.common import Fault, Json, openai_error
from vlm.protocol.mapping import AssistantTurn, Part, pack_reasoning
from vlm.protocol.responses.request import ResponsesMapping
from vlm.protocol.responses.store import item_id
from vlm.sdk.serving import ServingLLM


class _Form(NamedTuple):
    """How a kind of block is written as an output item."""

    item_type: str
    id_prefix: str
    text_events: str  # what the events about its text are named after
    parts_key: str = ""  # the item's list that holds its one part, if it has one
    part_type: str = ""
    part_events: str = ""


_FORMS = {
    "reasoning": _Form("reasoning", "rs", "reasoning_text", "content", "reasoning_text", "content_part"),
    "text": _Form("message", "msg", "output_text", "content", "output_text", "content_part"),
    "call": _Form("function_call", "fc", "function_call_arguments"),
}
# A client that asks for a summary shows only that. It gets the whole reasoning there.
_SUMMARY = _Form("reasoning", "rs", "reasoning_summary_text", "summary", "summary_text", "reasoning_summary_part")
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesResponder(BlockResponder):
    _mapping: ResponsesMapping

    def __init__(self, mapping: ResponsesMapping, llm: ServingLLM, model: str) -> None:
        super().__init__(mapping, llm, model)
        self._id = f"resp_{self._id}"
        self._created = int(time.time())
        self._sequence_numbers = count()
        self._announced = False
        self._forms = _FORMS | {"reasoning": _SUMMARY} if mapping.echo["reasoning"]["summary"] else _FORMS

    def error_chunks(self, fault: Fault) -> Iterator[Json]:
        if not self._announced:  # the status went out with a keep-alive, while images loaded
            yield from self._first_events()
        if fault.overflow:  # the words by which LangChain knows it in a stream
            fault = fault._replace(message=f"the input exceeds the context window: {fault.message}")
        code, message = _FAILURE_CODES.get(fault.status, "server_error"), fault.safe_message
        # The event's type has flat fields, but the openai client raises only at one that has `error`.
        yield self._event("error", code=code, message=message, param=fault.param, **openai_error(fault))
        failed = self._response("failed") | {"error": {"code": code, "message": message}, "store": False}
        yield self._event("response.failed", response=failed)

    def _finish(self, output: RequestOutput) -> Json:
        response = self._response("incomplete" if self._cutter.cut_off else "completed")
        response |= {"output": list(map(self._item, self._cutter.blocks)), "usage": _usage(output)}
        if self._cutter.cut_off:  # also by a guard against loops, for which the API has no word
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        if response["store"]:
            self._mapping.keep(self._id, msgspec.json.encode(response), _as_turn(self._cutter.blocks))
        return response

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "max_output_tokens": self._params.max_tokens,
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            "truncation": "disabled",
            **self._mapping.echo,
        }

    def _item(self, block: Block, opening: bool = False) -> Json:
        form = self._forms[block.kind]
        status = "in_progress" if opening else "incomplete" if block.cut_off else "completed"
        item: Json = {"type": form.item_type, "id": item_id(form.id_prefix, self._id, block.index), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        if block.kind == "text":
            item["role"] = "assistant"
        else:
            item |= {"content": [], "summary": []}
            if self._mapping.packs_reasoning and not opening:
                item["encrypted_content"] = pack_reasoning(block.text)
        return item | {form.parts_key: [] if opening else [_part(form, block)]}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}

    def _first_events(self) -> Iterator[Json]:
        self._announced = True
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def _block_events(self, step: Step) -> Iterator[Json]:
        action, block = step
        form = self._forms[block.kind]
        place: Json = {"item_id": item_id(form.id_prefix, self._id, block.index), "output_index": block.index}
        if form.parts_key:
            place[f"{form.parts_key}_index"] = 0
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if action == "grow":
            yield self._event(f"response.{form.text_events}.delta", **place, delta=block.pieces[-1], **logprobs)
        elif action == "open":
            item = self._item(block, opening=True)
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if form.parts_key:
                yield self._event(f"response.{form.part_events}.added", **place, part=_part(form, block))
        else:
            whole = {"text": block.text} if form.parts_key else {"name": block.name, "arguments": block.text}
            yield self._event(f"response.{form.text_events}.done", **place, **whole, **logprobs)
            if form.parts_key:
                yield self._event(f"response.{form.part_events}.done", **place, part=_part(form, block))
            yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _last_events(self, whole: Json) -> Iterator[Json]:
        yield self._event(f"response.{whole['status']}", response=whole)


def _part(form: _Form, block: Block) -> Json:
    part: Json = {"type": form.part_type, "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _as_turn(blocks: list[Block]) -> AssistantTurn:
    turn = AssistantTurn("output")
    for block in blocks:
        if block.kind == "reasoning":
            turn.reasoning.append(block.text)
        elif block.kind == "text":
            turn.parts.append(Part.text(block.text, "output"))
        else:
            turn.add_call(block.call_id, block.name, block.text, "output")
    return turn


def _usage(output: RequestOutput) -> Json:
    prompt, generated = len(output.prompt_token_ids), len(output.outputs[0].token_ids)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": output.outputs[0].reasoning_tokens},
        "total_tokens": prompt + generated,
    }
