"""Turns a model's name into its spec: finds the checkpoint, reads its settings, and refuses what cannot be served."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from vlm.architecture import DecoderConfig
from vlm.checkpoint.adapters.changes import needed_vocabulary
from vlm.checkpoint.adapters.config import AdapterConfig
from vlm.checkpoint.adapters.find import NAME_THE_BASE, Located, find_model
from vlm.checkpoint.files import (
    CONFIG_FILES,
    choose_config_format,
    choose_weights_format,
    fetch_settings,
    fetch_weights,
    has_weights,
    mistral_tokenizer_file,
    read_json,
    weight_files,
)
from vlm.checkpoint.generation import eos_token_ids, generation_fields
from vlm.checkpoint.headers import file_entries, stored_entries
from vlm.checkpoint.mistral import translate
from vlm.checkpoint.quantization import own_quantization, read_quantization, rounding, stated_quantization
from vlm.checkpoint.spec import AdapterSpec, CheckpointFormat, ModelSpec
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.models.config import overridden
from vlm.models.family import VisionFamily
from vlm.models.registry import family_of, filled_config
from vlm.tokenizer.mistral import ImageSizes, tokenizer_facts

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_WIDE_DTYPES = {"F32": "float32", "F16": "float16"}
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.json")


def resolve_model(config: EngineConfig) -> ModelSpec:
    """Fetch the checkpoint if need be. What cannot be served is refused before any weight is downloaded."""
    (config, folder), adapter = find_model(config)
    if adapter:
        AdapterConfig.read(adapter.folder)
        fetch_weights(*adapter, "adapter")  # they are small, and may change the number of tokens
    spec = _spec(config, folder, choose_weights_format(config, folder), adapter)
    if config.load_format == "dummy":
        return spec
    _check_image_settings(config, spec)
    if adapter:
        _log_adapter(config, folder, adapter)
    if has_weights(folder, spec.weights_format):
        return spec
    fetch_weights(config, folder, spec.weights_format)
    # With params.json, only the weights say what type they have.
    return _spec(config, folder, spec.weights_format, adapter)


def resolve_settings(config: EngineConfig) -> ModelSpec:
    """The same spec, with no weight fetched."""
    (config, folder), adapter = find_model(config)
    return _spec(config, folder, choose_weights_format(config, folder), adapter)


def longrope_choice(config: EngineConfig, folder: Path) -> str | None:
    """Which of LongRoPE's factors `max_model_len` chooses, in words. None where the length changes no position."""
    settings, _ = _read_settings(config, folder, choose_config_format(config, folder, "hf"), "hf")
    text = settings.get("text_config") or settings
    rope = text["rope_parameters"]
    if rope.get("rope_type") != "longrope" or rope.get("short_factor") == rope.get("long_factor"):
        return None
    trained = rope["original_max_position_embeddings"]
    if (_given_length(config) or text["max_position_embeddings"]) > trained:
        return f"over {trained} (LongRoPE's long factors)"
    return f"at most {trained} (LongRoPE's short factors)"


def _given_length(config: EngineConfig) -> int | None:
    return config.max_model_len if isinstance(config.max_model_len, int) and config.max_model_len > 0 else None


def _check_image_settings(config: EngineConfig, spec: ModelSpec) -> None:
    """A fine-tune is often saved without its processor, and other settings than its own would garble its images."""
    if spec.image_config or not config.max_images or not isinstance(family := family_of(spec), VisionFamily):
        return
    missing = f"{config.model} has no preprocessor_config.json, and no image_processor in a processor_config.json"
    if not family.has_published_defaults:
        raise ConfigError(f"{missing}; copy that file from the model that it was trained from, or save its processor")
    logging.getLogger("vlm").warning("%s, so images are prepared with transformers' defaults", missing)


def _log_adapter(config: EngineConfig, folder: Path, adapter: Located) -> None:
    log, name = logging.getLogger("vlm"), adapter.config.model
    if adapter.folder == folder:
        log.warning(
            "Merging the adapter in %s into the weights beside it, as transformers does. "
            "If they already include it, move adapter_config.json and adapter_model.safetensors away",
            name,
        )
    else:
        trained_on = AdapterConfig.read(adapter.folder).base_model_name_or_path
        other = f", though it names {trained_on} as its base" if trained_on not in ("", config.model) else ""
        log.info("Merging the adapter %s into %s%s", name, config.model, other)


def _spec(config: EngineConfig, folder: Path, weights_format: CheckpointFormat, adapter: Located | None) -> ModelSpec:
    """`config` and `folder` are the base's. Of the files beside the weights, an adapter's win, except the config."""
    source = choose_config_format(config, folder, weights_format)
    settings, image_config = _read_settings(config, folder, source, weights_format)
    folders = [adapter.folder, folder] if adapter else [folder]
    adapter_spec = None
    if adapter:
        settings = _with_vocabulary_of(adapter, settings)
        own_images = _processor_config(folders[:1], "image_processor")
        image_config, processor_folder = (own_images, adapter.folder) if own_images else (image_config, folder)
        adapter_spec = AdapterSpec(adapter.config.model, str(adapter.folder), config.model, str(processor_folder))
    text = settings.get("text_config") or settings
    generation = next(filter(None, (read_json(each / "generation_config.json") for each in folders)), {})

    tokenizer_folder = _tokenizer_folder(config, folder, adapter)
    own_template = folders[0] != folder == tokenizer_folder and any(folders[0].glob("chat_template.*"))
    if tokenizer := _mistral_tokenizer(config, tokenizer_folder, own_template):
        facts = tokenizer_facts(tokenizer_folder / tokenizer)
        # params.json names no end token, and a family's default is only a guess.
        eos_ids = [*eos_token_ids(tokenizer_folder, generation, {} if source == "mistral" else settings), facts.end_id]
        if facts.images and text is not settings:
            image_config |= _mistral_image_config(facts.images)
    else:
        eos_ids = eos_token_ids(tokenizer_folder, generation, settings)

    in_config = bool(own_quantization(settings))
    if stated := stated_quantization(settings, folder, weights_format):
        settings = settings | {"quantization_config": stated}
    if stated and adapter:
        raise ConfigError(
            f"the adapter {adapter.config.model} cannot be merged into {config.model}, which is already quantized; "
            f"from the unquantized model, --quantization rounds after the merge: {NAME_THE_BASE}"
        )
    quantization = read_quantization(stated)
    fields = {
        "folder": str(folder),
        "tokenizer_folder": str(tokenizer_folder),
        "config": settings,
        "image_config": image_config,
        "video_config": _processor_config(folders, "video_processor", "video_preprocessor_config.json"),
        "dtype": stored_dtype(settings) if config.dtype == "auto" else _DTYPE_ALIASES.get(config.dtype, config.dtype),
        "vocab_size": text["vocab_size"],
        "stop_token_ids": [token for token in dict.fromkeys(eos_ids) if 0 <= token < text["vocab_size"]],
        "suppressed_token_ids": generation.get("suppress_tokens") or [],
        **generation_fields(config, generation),
        "max_model_len": _given_length(config),
        "quantization": quantization,
        "rounding": rounding(config, quantization, in_config=in_config),
        "weights_format": weights_format,
        "mistral_tokenizer": tokenizer,
        "adapter": adapter_spec,
    }
    try:
        spec = msgspec.convert(fields, ModelSpec)
        decoder = family_of(spec).decoder
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise ConfigError(f"the config of {config.model} has a missing or bad setting: {error}") from None
    _check_parallel_sizes(config, decoder)
    return spec


def _read_settings(
    config: EngineConfig, folder: Path, source: CheckpointFormat, weights_format: CheckpointFormat
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, with defaults and overrides, and the image processor's."""
    if source == "mistral":
        stored, image_config = _from_params(config, folder, weights_format)
    else:
        stored, image_config = read_json(folder / "config.json"), _processor_config([folder], "image_processor")
    settings = _filled_config(stored, f"the {CONFIG_FILES[source]} of {config.model}")
    if config.hf_overrides:
        settings = _filled_config(overridden(settings, config.hf_overrides), "the config, with hf_overrides,")
    if config.rope_scaling:
        settings = _with_rope_scaling(settings, config.rope_scaling, _given_length(config))
    return settings, image_config


def _with_vocabulary_of(adapter: Located, settings: dict[str, Any]) -> dict[str, Any]:
    text, entries = settings.get("text_config") or settings, stored_entries(*adapter, "adapter")
    size = needed_vocabulary(AdapterConfig.read(adapter.folder), entries, text["vocab_size"])
    return settings | ({"vocab_size": size} if text is settings else {"text_config": text | {"vocab_size": size}})


def _with_rope_scaling(settings: dict[str, Any], scaling: dict[str, Any], length: int | None) -> dict[str, Any]:
    origin = "the config, with rope_scaling,"
    settings = _filled_config(overridden(settings, {"rope_scaling": scaling}), origin)
    # Given the factor, no angle depends on the number of positions.
    if "factor" in scaling and (length or 0) > (settings.get("text_config") or settings)["max_position_embeddings"]:
        settings = _filled_config(overridden(settings, {"max_position_embeddings": length}), origin)
    return settings


def _check_parallel_sizes(config: EngineConfig, decoder: DecoderConfig) -> None:
    query_heads, layers = decoder.heads.query, decoder.layers
    if config.tensor_parallel_size > query_heads:
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but the model has {query_heads} query heads; "
            f"any size from 1 to {query_heads} works"
        )
    if config.pipeline_parallel_size > (most := decoder.max_stages):
        sharing = f", and the last {layers - most + 1} share their KV cache" if most < layers else ""
        raise ConfigError(
            f"pipeline_parallel_size is {config.pipeline_parallel_size}, but the model has {layers} layers{sharing}; "
            f"any size from 1 to {most} works"
        )


def stored_dtype(settings: dict[str, Any]) -> str:
    """The type that a config says its weights are saved in."""
    name = settings.get("dtype") or (settings.get("text_config") or {}).get("dtype") or "float32"
    return _DTYPE_ALIASES.get(name, name)


def _tokenizer_folder(config: EngineConfig, folder: Path, adapter: Located | None) -> Path:
    if adapter and config.tokenizer in (None, adapter.config.model):
        if any(any(adapter.folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
            return adapter.folder
        if (adapter.folder / "tokenizer_config.json").is_file():
            raise ConfigError(
                f"{adapter.config.model} has a tokenizer_config.json, but no tokenizer.json; "
                f"copy that from its base, or use the base's tokenizer with --tokenizer {config.model}"
            )
    if config.tokenizer in (None, config.model):
        return folder
    try:
        return fetch_settings(msgspec.structs.replace(config, model=config.tokenizer, revision=None))
    except ConfigError as error:
        raise ConfigError(f"cannot find the tokenizer: {error}") from None


def _mistral_tokenizer(config: EngineConfig, folder: Path, adapter_has_template: bool) -> str | None:
    file = mistral_tokenizer_file(folder)
    if config.tokenizer_mode == "mistral" and not file:
        name = config.tokenizer or config.model
        raise ConfigError(f"tokenizer_mode is 'mistral', but {name} has no tekken.json or tokenizer.model.v*")
    # Mistral's tokenizer has no template to replace.
    templated = (config.chat_template or adapter_has_template) and (folder / "tokenizer.json").is_file()
    return file if config.tokenizer_mode == "mistral" or (config.tokenizer_mode == "auto" and not templated) else None


def _from_params(
    config: EngineConfig, folder: Path, weights_format: CheckpointFormat
) -> tuple[dict[str, Any], dict[str, Any]]:
    params, beside = read_json(folder / "params.json"), read_json(folder / "config.json")
    try:
        stored, images = translate(params, (beside.get("text_config") or beside).get("max_position_embeddings"))
    except ConfigError as error:
        hint = "; config_format='hf' reads its config.json" if beside and config.config_format == "auto" else ""
        raise ConfigError(
            f"the params.json of {config.model} has a bad or unsupported setting: {error}{hint}"
        ) from None
    return stored | {"dtype": _dtype_of_norms(folder, weights_format)}, images


def _dtype_of_norms(folder: Path, weights_format: CheckpointFormat) -> str:
    """Norms are never quantized. Until the weights are here, the type is the one that Mistral publishes."""
    files = weight_files(folder, weights_format) if has_weights(folder, weights_format) else []
    kinds = (entry.kind for file in files for entry in file_entries(folder, file) if entry.name.endswith("norm.weight"))
    return _WIDE_DTYPES.get(next(kinds, ""), "bfloat16")


def _filled_config(stored: dict[str, Any], origin: str) -> dict[str, Any]:
    try:
        return filled_config(stored)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{origin} is not valid: {error}") from None


def _processor_config(folders: list[Path], part: str, own_file: str | None = None) -> dict[str, Any]:
    """The settings of one part of the processor, from the first place where transformers would find them."""
    own = (
        read_json(folder / "processor_config.json").get(part) or (read_json(folder / own_file) if own_file else {})
        for folder in folders
    )
    shared = (read_json(folder / "preprocessor_config.json") for folder in folders)
    stored: dict[str, Any] = next(filter(None, chain(own, shared)), {})
    return {name: value for name, value in stored.items() if value is not None}


def _mistral_image_config(sizes: ImageSizes) -> dict[str, Any]:
    """mistral-common sizes images by what the tokenizer's file says."""
    token_edge = sizes.image_patch_size * sizes.spatial_merge_size
    return {"size": {"longest_edge": sizes.max_image_size}, "token_edge": token_edge}
