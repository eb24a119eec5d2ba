"""One choice of a text completion, written a piece at a time or all at once."""

import codecs
from typing import TYPE_CHECKING

from vlm.outputs import CompletionOutput, Delta, PositionLogprobs, RequestOutput
from vlm.protocol.completion_request import CompletionRequest
from vlm.protocol.logprobs import completion_logprobs
from vlm.protocol.replies import Json

if TYPE_CHECKING:
    from vlm.tokenizer.base import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class ChoiceWriter:
    def __init__(self, request: CompletionRequest, index: int, echo: str, vocabulary: "Vocabulary") -> None:
        """`echo` is the text that goes before the reply."""
        self._request = request
        self._index = index
        self._echo = echo
        self._vocabulary = vocabulary
        self._utf8 = _Utf8Decoder(errors="replace")
        self._offset = len(echo)
        self.generated = 0

    def write(self, new: CompletionOutput | Delta, prompt: RequestOutput | None) -> Json:
        """`prompt` comes with the first piece only."""
        request = self._request
        if not request.max_tokens:
            new = Delta(new.index, finish_reason="length")
        self.generated += len(new.token_ids)
        choice = {
            "index": self._index,
            "text": self._echo + new.text if prompt else new.text,
            "logprobs": None if request.logprobs is None else self._logprobs(new, prompt, request.logprobs),
            "finish_reason": new.finish_reason,
            "stop_reason": new.stop_reason,
        }
        if request.return_token_ids:
            choice["token_ids"] = new.token_ids
            if prompt:
                choice["prompt_token_ids"] = prompt.prompt_token_ids
        return choice

    def _logprobs(self, new: CompletionOutput | Delta, prompt: RequestOutput | None, top: int) -> Json:
        token_ids, offsets = new.token_ids, list(map(self._advance, new.token_ids))
        positions: list[PositionLogprobs | None] = list(new.logprobs or ())
        if prompt and prompt.prompt_logprobs and self._request.echo:
            token_ids = prompt.prompt_token_ids + token_ids
            offsets = self._offsets_in_echo(prompt.prompt_token_ids) + offsets
            positions = prompt.prompt_logprobs + positions
        tokens = [self._vocabulary.token_bytes(token_id).decode(errors="replace") for token_id in token_ids]
        return {"tokens": tokens, "text_offset": offsets} | completion_logprobs(positions, top)

    def _advance(self, token_id: int) -> int:
        start = self._offset
        hidden = token_id in self._vocabulary.control_ids and self._request.sampling.get("skip_special_tokens", True)
        self._offset += len(self._utf8.decode(b"" if hidden else self._vocabulary.token_bytes(token_id)))
        return start

    def _offsets_in_echo(self, token_ids: list[int]) -> list[int]:
        """What the tokenizer added to the text, a first token or a space, takes no room in it."""
        utf8, offset, offsets = _Utf8Decoder(errors="replace"), 0, []
        for token_id in token_ids:
            offsets.append(offset)
            piece = utf8.decode(self._vocabulary.token_bytes(token_id))
            if self._echo.startswith(piece, offset):
                offset += len(piece)
            elif token_id not in self._vocabulary.control_ids:
                offset = min(offset + len(piece.removeprefix(" ")), len(self._echo))
        return offsets
