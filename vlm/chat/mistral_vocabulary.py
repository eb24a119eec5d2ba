"""Mistral's own tokenizer, which encodes each stretch of text between control tokens by itself."""

from vlm.errors import RequestError
from vlm.tokenizer.base import Vocabulary, secret_number
from vlm.tokenizer.mistral import MistralTokenizer

_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


class MistralVocabulary(Vocabulary):
    def __init__(self, tokenizer: MistralTokenizer, placeholder: str | None = None) -> None:
        named = {key: name for key, name in _NAMED_TOKENS.items() if name in tokenizer.controls}
        super().__init__(tokenizer.controls, named, max(map(len, tokenizer.tokens)), placeholder)
        self.seam = secret_number()  # ends a stretch where no control token does
        self._tokenizer = tokenizer

    def unescape(self, text: str) -> str:
        return super().unescape(text).replace(self.seam, "")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        controls = self._tokenizer.controls
        if text and not self._control.match(text):
            text = self._tokenizer.prefix + text
        ids = [controls["<s>"]] if add_special_tokens else []
        for stretch in text.split(self.seam):
            for index, piece in enumerate(self._control.split(stretch)):
                ids += [controls[piece]] if index % 2 else self._encode_text(self.unescape(piece))
        return ids

    def _encode_text(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text) if text else []
        except ValueError:  # tiktoken's pattern runs out of stack
            raise RequestError("the prompt has too long a run of like characters to be tokenized") from None

    def token_bytes(self, token_id: int) -> bytes:
        tokens = self._tokenizer.tokens
        return tokens[token_id] if token_id < len(tokens) else b""
