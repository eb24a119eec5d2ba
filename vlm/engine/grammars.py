"""Compiles grammars into token matchers, off the step loop."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from vlm.models.spec import ModelSpec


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
        definition = Path(self._spec.folder, "tokenizer.json").read_text(encoding="utf-8-sig")
        return LLTokenizer(definition, n_vocab=self._spec.vocab_size, eos_token=self._spec.stop_token_ids or None)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher
