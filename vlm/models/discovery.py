"""Turns a model's name into its spec."""

import json
from pathlib import Path
from typing import Any

import msgspec

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.models.files import fetch_settings, fetch_weights, mistral_tokenizer_file, read_json
from vlm.models.quantization import rounding, scale_blocks
from vlm.models.registry import FAMILIES, family_of
from vlm.models.spec import ModelSpec
from vlm.sampling_params import SamplingParams

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def describe(config: EngineConfig) -> ModelSpec:
    """Fetch the checkpoint if need be. What cannot be served is refused before any weight is downloaded."""
    spec = describe_settings(config)
    if config.load_format != "dummy":
        fetch_weights(config, Path(spec.folder))
    return spec


def describe_settings(config: EngineConfig) -> ModelSpec:
    """The same spec, with no weight fetched."""
    folder = fetch_settings(config)
    settings = _filled_config(folder, config.model)
    text = settings.get("text_config") or settings
    generation = read_json(folder / "generation_config.json")
    quantization = settings.get("quantization_config") or text.get("quantization_config")
    fields = {
        "folder": str(folder),
        "config": settings,
        "image_config": _image_config(folder),
        "dtype": stored_dtype(settings) if config.dtype == "auto" else _DTYPE_ALIASES.get(config.dtype, config.dtype),
        "vocab_size": text["vocab_size"],
        "stop_token_ids": _stop_token_ids(folder, generation, text),
        "sampling_defaults": _sampling_defaults(generation) if config.generation_config == "auto" else {},
        "max_model_len": None if config.max_model_len in ("auto", -1) else config.max_model_len,
        "scale_blocks": scale_blocks(quantization),
        "rounding": rounding(config, quantization),
        "mistral_tokenizer": _mistral_tokenizer(config, folder),
    }
    try:
        spec = msgspec.convert(fields, ModelSpec)
        decoder = family_of(spec).decoder
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise ConfigError(f"the config of {config.model} has a missing or bad setting: {error}") from None
    query_heads, layers = decoder.heads.query, decoder.layers
    if config.tensor_parallel_size > query_heads:
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but the model has {query_heads} query heads; "
            f"any size from 1 to {query_heads} works"
        )
    if config.pipeline_parallel_size > layers:
        raise ConfigError(
            f"pipeline_parallel_size is {config.pipeline_parallel_size}, but the model has {layers} layers; "
            f"any size from 1 to {layers} works"
        )
    return spec


def stored_dtype(settings: dict[str, Any]) -> str:
    """The type that a config says its weights are saved in."""
    return settings.get("dtype") or (settings.get("text_config") or {}).get("dtype") or "float32"


def _mistral_tokenizer(config: EngineConfig, folder: Path) -> str | None:
    file = mistral_tokenizer_file(folder)
    if config.tokenizer_mode == "mistral" and not file:
        raise ConfigError(f"tokenizer_mode is 'mistral', but {config.model} has no tekken.json or tokenizer.model.v*")
    # Mistral's tokenizer has no template to replace.
    templated = config.chat_template and (folder / "tokenizer.json").is_file()
    return file if config.tokenizer_mode == "mistral" or (config.tokenizer_mode == "auto" and not templated) else None


def _filled_config(folder: Path, model: str) -> dict[str, Any]:
    stored = read_json(folder / "config.json")
    if not stored:
        raise ConfigError(f"{model} has no config.json")
    if (kind := str(stored.get("model_type"))) not in FAMILIES:
        raise ConfigError(f"the model type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")

    from transformers import CONFIG_MAPPING

    try:
        return json.loads(CONFIG_MAPPING[kind].from_dict(stored).to_json_string(use_diff=False))
    except Exception as error:  # transformers' validators share no base class
        raise ConfigError(f"the config.json of {model} is not valid: {error}") from None


def _image_config(folder: Path) -> dict[str, Any]:
    nested = read_json(folder / "processor_config.json").get("image_processor")
    stored = nested or read_json(folder / "preprocessor_config.json")
    return {name: value for name, value in stored.items() if value is not None}


def _stop_token_ids(folder: Path, generation: dict[str, Any], text: dict[str, Any]) -> list[int]:
    """The generation config's, else the model config's, and the tokenizer's own end token."""
    listed = generation.get("eos_token_id", text.get("eos_token_id"))
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    tokenizer = read_json(folder / "tokenizer_config.json")
    end = tokenizer.get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    added = tokenizer.get("added_tokens_decoder", {})
    ids = [*ids, *(int(index) for index, token in added.items() if token.get("content") == end)]
    return [token for token in dict.fromkeys(ids) if 0 <= token < text["vocab_size"]]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in _SAMPLING_KEYS if generation.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"in generation_config.json, {error}") from None
    return defaults
