"""A message, whole or in events."""

from collections.abc import Iterator
from typing import Any

import jiter
import msgspec

from vlm.outputs import RequestOutput
from vlm.protocol.blocks import Block, BlockResponder, Step
from vlm.protocol.common import Fault, Json
from vlm.protocol.mapping import pack_reasoning
from vlm.protocol.messages.errors import messages_error
from vlm.protocol.messages.request import MessagesMapping

# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ENDING = ("stop_reason", "stop_sequence", "stop_details")  # the last explains a refusal, so it stays null


class MessagesResponder(BlockResponder):
    _mapping: MessagesMapping

    def error_chunks(self, fault: Fault) -> Iterator[Json]:
        yield messages_error(fault)

    def _finish(self, output: RequestOutput) -> Json:
        choice = output.outputs[0]
        matched = choice.stop_reason if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str) else None
        usage = _usage(len(output.prompt_token_ids), output.num_cached_tokens, len(choice.token_ids))
        return self._message(usage | {"output_tokens_details": {"thinking_tokens": choice.reasoning_tokens}}) | {
            "content": map(self._content, self._cutter.blocks),
            "stop_reason": "stop_sequence" if matched else self._stop_reason(output),
            "stop_sequence": matched,
        }

    def _stop_reason(self, output: RequestOutput) -> str:
        choice = output.outputs[0]
        if not self._cutter.cut_off:
            return "tool_use" if choice.tool_calls else "end_turn"
        room = self._llm.max_model_len - len(output.prompt_token_ids)
        filled = room <= len(choice.token_ids) < (self._params.max_tokens or 0)
        return "model_context_window_exceeded" if filled else "max_tokens"

    def _message(self, usage: Json) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": [], **dict.fromkeys(_ENDING), "usage": usage}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
        shown = "" if self._mapping.hides_thinking else block.text
        return {"type": "thinking", "thinking": shown, "signature": self._signature(block) if block.pieces else ""}

    def _signature(self, block: Block) -> str:
        """Clients send back only thinking that has a signature. It carries the text that they asked not to see."""
        return pack_reasoning(block.text if self._mapping.hides_thinking else "")

    def _first_events(self) -> Iterator[Json]:
        # How much of the prompt was cached is known only with the first token. `message_delta` has the final counts.
        usage = _usage(len(self._replies[0].output.prompt_token_ids), 0, 0)
        yield {"type": "message_start", "message": self._message(usage)}

    def _block_events(self, step: Step) -> Iterator[Json]:
        action, block = step
        if action == "open":
            yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}
        elif action == "close":
            if block.kind == "reasoning":
                yield _delta(block, "signature_delta", "signature", self._signature(block))
            yield {"type": "content_block_stop", "index": block.index}
        elif block.kind != "reasoning" or not self._mapping.hides_thinking:
            yield _delta(block, *_DELTAS[block.kind], block.pieces[-1])

    def _last_events(self, whole: Json) -> Iterator[Json]:
        ending = {key: whole[key] for key in _ENDING}
        yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
        yield {"type": "message_stop"}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _input(call: Block) -> Any:
    """Of a call that was cut off, the values that are whole: what the client would make of its stream."""
    if call.pieces and not call.cut_off:
        return msgspec.Raw(call.text)  # which a grammar has kept to JSON
    try:
        return jiter.from_json(call.text.encode(), partial_mode=True)
    except ValueError:  # such as for no text at all
        return {}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Here, unlike in OpenAI's APIs, `input_tokens` leaves out those that were cached."""
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": generated}
