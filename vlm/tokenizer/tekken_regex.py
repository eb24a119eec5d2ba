"""Corrects the tokenizer.json files of Tekken, Mistral's tokenizer, that were converted with another model's regex.

transformers' `fix_mistral_regex` goes by the model's type and the version that saved it, so it misses Pixtral and
fine-tunes that were saved again. Here the vocabulary decides.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

_CONVERTERS_DEFAULT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# `config.pattern` in tekken.json.
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_TOKENS = {1256: "ĠĠ", 1257: "Ġt", 2000: "Ġ`", 66536: "Ġpeligro"}


def fix_tekken_regex(backend: Tokenizer | None, settings: Mapping[str, Any]) -> None:
    """`settings` is tokenizer_config.json, where a model that was trained with the wrong regex can ask to keep it."""
    if backend is None or settings.get("fix_mistral_regex") is False:
        return
    if any(backend.id_to_token(id_) != token for id_, token in _TEKKEN_TOKENS.items()):
        return
    steps: Any = backend.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence):
        for index, step in enumerate(json.loads(steps.__getstate__())["pretokenizers"]):
            if step.get("pattern") == {"Regex": _CONVERTERS_DEFAULT}:
                steps[index] = pre_tokenizers.Split(Regex(_TEKKEN), "isolated")
