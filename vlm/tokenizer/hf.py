"""The tokenizer for a checkpoint's tokenizer.json, on the `tokenizers` library.

`encode` puts a secret number before the control tokens that escaping left whole, and tokenizes once, with a tokenizer
that knows control tokens only under those aliases. So ordinary text merges, and gets its prefix spaces, exactly as it
does in transformers.
"""

import re
from typing import Any

import tokenizers
from tokenizers import AddedToken

from vlm.errors import ConfigError
from vlm.tokenizer.base import Tokenizer, secret_number

# Byte-level BPE writes the bytes that print as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_TOOL_MARKER = re.compile(r"</?tool_\w+>|\[/?(?:TOOL_\w+|AVAILABLE_TOOLS|CALL_ID|ARGS)\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class HFTokenizer(Tokenizer):
    def __init__(
        self, backend: tokenizers.Tokenizer | None, named_tokens: dict[str, Any], placeholder: str | None = None
    ) -> None:
        """Takes the backend over: it is of no other use afterwards."""
        decoder = backend.decoder.__getstate__().decode() if backend and backend.decoder else ""
        self._byte_level = "ByteLevel" in decoder
        if backend is None or not (self._byte_level or "▁" in decoder):
            raise ConfigError("the checkpoint needs a tokenizer.json of the byte-level or the SentencePiece kind")
        self._added = backend.get_added_tokens_decoder()
        special = {id_ for id_, token in self._added.items() if token.special or token.content == placeholder}
        controls = {id_: t for id_, t in self._added.items() if id_ in special or _TOOL_MARKER.fullmatch(t.content)}
        self._size = max([backend.get_vocab_size(with_added_tokens=False) - 1, *self._added]) + 1
        # One token at a time, since `get_vocab` would copy the whole vocabulary twice.
        longest = max(map(len, filter(None, map(backend.id_to_token, range(self._size)))))
        super().__init__({token.content: id_ for id_, token in controls.items()}, named_tokens, longest, placeholder)
        # Tool-call markers that are not special are escaped like the rest, but are shown in a reply.
        self._escaped_ids, self.control_ids = self.control_ids, frozenset(special)
        self.added_tokens |= {token.content: id_ for id_, token in self._added.items()}
        self._bytes: dict[int, bytes] = {}
        self._alias = secret_number()

        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # which means: as ordinary text
        backend.add_tokens(
            [
                AddedToken(self._alias + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in controls.values()
            ]
        )
        self._id_of_alias = {backend.token_to_id(self._alias + t.content): id_ for id_, t in controls.items()}
        self._tokenizer = backend

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        aliased = self.unescape(self._control.sub(rf"{self._alias}\g<0>", text))
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._tokenizer.encode_batch([aliased], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for id_, added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if id_ in self._escaped_ids and not added:
                ids += self._spelled_out(id_)
            else:
                ids.append(self._id_of_alias.get(id_, id_))
        return ids

    def _spelled_out(self, control_id: int) -> list[int]:
        """A control token's name as ordinary tokens. Some vocabularies reach one by merging ordinary text."""
        model, name = self._tokenizer.model, self._added[control_id].content
        if name == getattr(model, "unk_token", None):
            return [control_id]
        return [token.id for character in name for token in model.tokenize(character)]

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._look_up_bytes(token_id)
        return self._bytes[token_id]

    def _look_up_bytes(self, token_id: int) -> bytes:
        # A model's vocabulary is often padded beyond its tokenizer's.
        piece = (token_id < self._size and self._tokenizer.id_to_token(token_id)) or ""
        if not self._byte_level:
            byte = _BYTE_TOKEN.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
        return piece.encode() if token_id in self._added else piece.translate(_BYTE_OF).encode("latin-1", "replace")
