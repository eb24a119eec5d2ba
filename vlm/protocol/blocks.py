"""What the Responses and Messages APIs share on the way out: a reply as blocks of reasoning, text and calls."""

import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from vlm.outputs import Delta, RequestOutput, ToolCallDelta
from vlm.protocol.chat import ChatResponder
from vlm.protocol.common import Json
from vlm.protocol.mapping import ChatMapping
from vlm.sdk.serving import ServingLLM

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


Step = tuple[Literal["open", "grow", "close"], Block]


class BlockCutter:
    """Cuts one choice's deltas into blocks. A block closes before the next one opens."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.cut_off = False

    def feed(self, delta: Delta) -> Iterator[Step]:
        """Each step is yielded as it is taken, so at "grow" the block's last piece is the new one."""
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.text:
            yield from self._write("text", delta.text)
        for call in delta.tool_calls:
            yield from self._write("call", call.arguments, call.id, call.name)
        if delta.finish_reason:
            self.cut_off = delta.finish_reason not in ("stop", "tool_calls")
            if not self.cut_off and all(block.kind == "reasoning" for block in self.blocks):
                yield from self._write("text", "")  # clients look for the answer, even if it is empty
            if self.blocks:
                self.blocks[-1].cut_off = self.cut_off
                yield "close", self.blocks[-1]

    def _write(self, kind: Kind, text: str, call_id: str | None = None, name: str | None = None) -> Iterator[Step]:
        if call_id or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield "close", self.blocks[-1]
            self.blocks.append(Block(kind, len(self.blocks), call_id, name))
            yield "open", self.blocks[-1]
        if text:
            self.blocks[-1].pieces.append(text)
            yield "grow", self.blocks[-1]


class BlockResponder(ChatResponder):
    """Starts as a chat does. A subclass words the blocks and their events."""

    typed_events = True
    _reserves_reply = False  # agents send one limit with every turn, and it is larger than many a context

    def __init__(self, mapping: ChatMapping, llm: ServingLLM, model: str) -> None:
        super().__init__(mapping.request, llm, model)
        self._mapping = mapping
        self._cutter = BlockCutter()
        self._id = uuid.uuid4().hex

    @contextmanager
    def _client_field_names(self) -> Iterator[None]:
        with self._mapping.client_field_names(), super()._client_field_names():
            yield

    def _whole(self) -> Json:
        output = self._replies[0].output
        choice = output.outputs[0]
        calls = [ToolCallDelta(at, call.id, call.name, call.arguments) for at, call in enumerate(choice.tool_calls)]
        whole = Delta(0, choice.text, calls, finish_reason=choice.finish_reason, reasoning=choice.reasoning)
        list(self._cutter.feed(whole))
        return self._finish(output)

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        reply = self._replies[0]
        for event in self._first_events():
            yield event
        with self._client_field_names():
            async for delta in reply.deltas():
                for step in self._cutter.feed(delta):
                    for event in self._block_events(step):
                        yield event
        for event in self._last_events(self._finish(reply.output)):
            yield event

    @abstractmethod
    def _finish(self, output: RequestOutput) -> Json:
        """The whole reply, once the cutter holds all its blocks."""

    @abstractmethod
    def _first_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _block_events(self, step: Step) -> Iterator[Json]: ...

    @abstractmethod
    def _last_events(self, whole: Json) -> Iterator[Json]: ...
