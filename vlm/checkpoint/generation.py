"""A checkpoint's end tokens and sampling defaults, from generation_config.json and the files that stand in for it."""

from pathlib import Path
from typing import Any

import msgspec

from vlm.checkpoint.files import read_json
from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.sampling_params import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")
_OVERRIDABLE = (*_SAMPLING_KEYS, "presence_penalty", "frequency_penalty", "max_new_tokens")


def eos_token_ids(folder: Path, generation: dict[str, Any], settings: dict[str, Any]) -> list[int]:
    """The generation config's, else the whole model's, else its decoder's, and the tokenizer's own end token."""
    if (listed := settings.get("eos_token_id")) is None:
        listed = (settings.get("text_config") or {}).get("eos_token_id")
    listed = generation.get("eos_token_id", listed)
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    tokenizer = read_json(folder / "tokenizer_config.json")
    end = tokenizer.get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    if end and "added_tokens_decoder" not in tokenizer:  # which transformers 5 does not save
        return [*ids, *(token.id for token in _added_tokens(folder) if token.content == end)]
    added = tokenizer.get("added_tokens_decoder", {})
    return [*ids, *(int(index) for index, token in added.items() if token.get("content") == end)]


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def _added_tokens(folder: Path) -> list[_AddedToken]:
    try:
        return msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile).added_tokens
    except (OSError, msgspec.DecodeError):  # loading the tokenizer will say what is wrong
        return []


def generation_fields(config: EngineConfig, stored: dict[str, Any]) -> dict[str, Any]:
    """The spec's fields that come from generation_config.json and its override."""
    defaults = {name: stored[name] for name in _SAMPLING_KEYS if stored.get(name) is not None}
    given = dict(config.override_generation_config or {})
    for name in given.keys() - set(_OVERRIDABLE):
        raise ConfigError(f"override_generation_config cannot set {name!r}; it can set {', '.join(_OVERRIDABLE)}")
    cap = given.pop("max_new_tokens", None)
    if cap is not None and (type(cap) is not int or not 1 <= cap < 2**63):
        raise ConfigError(f"in override_generation_config, max_new_tokens must be 1 or more, not {cap!r}")
    defaults = (defaults if config.generation_config == "auto" else {}) | given
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        origin = "override_generation_config" if error.param in given else "generation_config.json"
        raise ConfigError(f"in {origin}, {error}") from None
    return {"sampling_defaults": defaults, "max_new_tokens": cap}
