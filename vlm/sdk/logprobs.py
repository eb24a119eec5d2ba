"""The engine's scores as a caller's logprobs: as objects, or packed until they are read."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap

import msgspec

from vlm.engine.messages import TokenLogprobs
from vlm.outputs import Logprob, PositionLogprobs
from vlm.tokenizer.base import Tokenizer

# A token and its scores. A prompt's first token has none.
Scored = tuple[int, TokenLogprobs | None]

_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(Scored).decode


def position_logprobs(tokenizer: Tokenizer, token_id: int, scores: TokenLogprobs | None) -> PositionLogprobs | None:
    if scores is None:
        return None
    ranked = {token_id: (scores.logprob, scores.rank)}
    for rank, (top_id, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), start=1):
        ranked[top_id] = (logprob, rank)
    entries = {}
    for id_, (logprob, rank) in ranked.items():
        token_bytes = tokenizer.token_bytes(id_)
        entries[id_] = Logprob(logprob, rank, token_bytes.decode(errors="replace"), token_bytes)
    return entries


class PackedLogprobs:
    """Stands in for a list of positions in the server, which only joins, copies and iterates over them.

    Millions of `Logprob`s take 15 times the memory, and every full garbage collection would stop the streams to walk
    them. It does not walk bytes.
    """

    __slots__ = ("_positions", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, scored: Iterable[Scored] = ()) -> None:
        self._tokenizer = tokenizer
        self._positions = list(map(_pack, scored))

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[PositionLogprobs | None]:
        return starmap(partial(position_logprobs, self._tokenizer), map(_unpack, self._positions))

    def extend(self, other: "PackedLogprobs") -> None:
        self._positions += other._positions

    def copy(self) -> "PackedLogprobs":
        copied = PackedLogprobs(self._tokenizer)
        copied.extend(self)
        return copied
