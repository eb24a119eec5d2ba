"""Compiles grammars into token matchers, off the step loop."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from cachetools import LRUCache

from vlm.checkpoint.spec import ModelSpec
from vlm.media.memory import return_freed_memory
from vlm.tokenizer.matcher_limits import matcher_limits
from vlm.tokenizer.mistral import MistralTokenizerFile, read_tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4  # so that a slow grammar does not hold up the next
_CACHED = 64  # small grammars. A matcher's memory grows with its grammar, so a large one counts as several.
_SMALL_CHARACTERS = 100_000
# Left to itself, llguidance allows only the tokenizer's own spelling of fixed text. For the text "<image>" that is the
# control token, and for a very long text, finding it stalls a step for seconds.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
    """Compiles on threads of its own, and keeps the most recent results."""

    def __init__(self, spec: ModelSpec) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="vlm-grammar")
        # Now, because indexing the vocabulary holds the GIL, and would later pause every running stream.
        # Without llguidance this fails, and only a request with a grammar gets the error.
        self._tokenizer = self._threads.submit(_index_vocabulary, spec)
        self._tokenizer.add_done_callback(lambda _: return_freed_memory())
        self._compiled: LRUCache[str, tuple[Future[LLMatcher], int]] = LRUCache(_CACHED, lambda entry: entry[1])

    def compile(self, grammar: str) -> "Future[LLMatcher]":
        """A matcher to be copied, never advanced. The future is shared by all who ask for this Lark grammar."""
        if grammar not in self._compiled:
            weight = min(1 + len(grammar) // _SMALL_CHARACTERS, _CACHED)
            self._compiled[grammar] = self._threads.submit(self._compile, grammar), weight
        return self._compiled[grammar][0]

    @property
    def tokenizer(self) -> "LLTokenizer":
        """The vocabulary of the matchers. It is ready once any has compiled."""
        return self._tokenizer.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # A verbose error would print the whole grammar, on the step loop.
        limits = LLParserLimits(**matcher_limits(grammar), verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.result(), _OPTIONS + grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask builds lexer states, which copies inherit
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


def _index_vocabulary(spec: ModelSpec) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    definition: str | TokenizerWrapper
    if spec.mistral_tokenizer:
        tokenizer = read_tokenizer(Path(spec.tokenizer_folder, spec.mistral_tokenizer))
        definition = TokenizerWrapper(_MistralTokens(tokenizer, spec.vocab_size))
    else:
        stored = Path(spec.tokenizer_folder, "tokenizer.json").read_text(encoding="utf-8-sig")
        definition = _within_vocabulary(stored, spec.vocab_size)
    return LLTokenizer(definition, n_vocab=spec.vocab_size, eos_token=spec.stop_token_ids or None)


def _within_vocabulary(definition: str, vocab_size: int) -> str:
    """A tokenizer.json without the added tokens that have no logit, such as a text model's unused image token."""
    parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    kept = [token for token in added if token["id"] < vocab_size]
    return definition if kept == added else msgspec.json.encode({**parts, "added_tokens": kept}).decode()


class _MistralTokens:
    """What llguidance asks of a tokenizer that has no tokenizer.json."""

    def __init__(self, tokenizer: MistralTokenizerFile, vocab_size: int) -> None:
        if (padding := vocab_size - len(tokenizer.tokens)) < 0:
            raise ValueError(f"the tokenizer has {len(tokenizer.tokens)} tokens, but the model only {vocab_size}")
        self.tokens = tokenizer.tokens + [b""] * padding
        self.special_token_ids = list(tokenizer.controls.values())
        self.bos_token_id, self.eos_token_id = tokenizer.controls["<s>"], tokenizer.controls["</s>"]
        self._encode = tokenizer.encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
