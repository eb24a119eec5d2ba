"""Compiles grammars into token matchers, off the step loop."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from vlm.models.spec import ModelSpec
from vlm.models.tekken import MistralTokenizer, read_tokenizer


class GrammarCompiler:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vlm-grammar")
        self._compile_once = lru_cache(maxsize=64)(self._compile)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """A matcher to be copied, never advanced."""
        return self._thread.submit(self._compile_once, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        spec = self._spec
        definition: str | TokenizerWrapper
        if spec.mistral_tokenizer:
            tokenizer = read_tokenizer(Path(spec.folder, spec.mistral_tokenizer))
            definition = TokenizerWrapper(_MistralTokens(tokenizer, spec.vocab_size))
        else:
            definition = Path(spec.folder, "tokenizer.json").read_text(encoding="utf-8-sig")
        return LLTokenizer(definition, n_vocab=spec.vocab_size, eos_token=spec.stop_token_ids or None)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _MistralTokens:
    """What llguidance asks of a tokenizer that has no tokenizer.json."""

    def __init__(self, tokenizer: MistralTokenizer, vocab_size: int) -> None:
        if (padding := vocab_size - len(tokenizer.tokens)) < 0:
            raise ValueError(f"the tokenizer has {len(tokenizer.tokens)} tokens, but the model only {vocab_size}")
        self.tokens = tokenizer.tokens + [b""] * padding
        self.special_token_ids = list(tokenizer.controls.values())
        self.bos_token_id, self.eos_token_id = tokenizer.controls["<s>"], tokenizer.controls["</s>"]
        self._encode = tokenizer.encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
