"""The options that replace a checkpoint's own settings."""

from typing import Any

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.sampling_params import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OVERRIDABLE = (*_SAMPLING_KEYS, "presence_penalty", "frequency_penalty", "max_new_tokens")


def overridden(settings: dict[str, Any], overrides: dict[str, Any], path: str = "") -> dict[str, Any]:
    """`settings` has its defaults filled in, so a name that it lacks would have no effect."""
    settings = dict(settings)
    for name, value in overrides.items():
        if name in ("rope_theta", "rope_scaling", "rope_parameters") and "rope_parameters" in settings:
            settings["rope_parameters"] = settings["rope_parameters"] | _rotary(name, value)
        elif name.endswith("_config") and isinstance(value, dict) and isinstance(settings.get(name), dict):
            settings[name] = overridden(settings[name], value, f"{path}{name}.")
        elif name in settings or name in ("architectures", "quantization_config"):
            settings[name] = value
        elif "text_config" in settings:
            settings["text_config"] = overridden(settings["text_config"], {name: value}, path)
        else:
            raise ConfigError(f"hf_overrides sets {path}{name}, which this model's config does not have")
    return settings


def _rotary(name: str, value: Any) -> dict[str, Any]:
    if name == "rope_theta":
        return {name: value}
    if value is None:
        return {"rope_type": "default"}
    if not isinstance(value, dict):
        raise ConfigError(f"in hf_overrides, {name} must be an object")
    return {"rope_type": value["type"]} | value if "type" in value else value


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
