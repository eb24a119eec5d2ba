"""Reads adapter_config.json, and refuses the options that a merged matrix cannot reproduce."""

import json
import math
import re
from pathlib import Path
from typing import Any

import msgspec

from vlm.checkpoint.files import read_json
from vlm.config import Positive
from vlm.errors import ConfigError

CONFIG_FILE = "adapter_config.json"

# These matter only in training, or choose the modules, which the stored tensors name too. Any other option that is
# set may change the answers, so it is refused.
_NO_EFFECT = {
    *("auto_mapping", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("lora_dtype", "lorap_emb_lr", "lorap_lr_ratio"),  # ms-swift's
    "fan_in_fan_out",  # peft overrides it by the kind of layer
}
_CHANGES_THE_BASE = (
    "it changes the base's weights too; save the adapter with peft's path_initial_model_for_weight_conversion"
)
_WITHIN_LORA = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # these leave the base as it is
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")


class AdapterConfig(msgspec.Struct, frozen=True):
    """The options of peft's LoraConfig that a merge needs, with peft's defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    peft_version: str = ""
    r: Positive = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Positive] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []

    @classmethod
    def read(cls, folder: Path) -> "AdapterConfig":
        path = folder / CONFIG_FILE
        stored = {name: value for name, value in read_json(path).items() if value is not None}
        if problems := _unsupported(stored):
            raise ConfigError(f"{path} has what cannot be merged at load: {'; '.join(problems)}")
        try:
            config = msgspec.convert(stored, cls)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _matches(pattern, "")
        except (msgspec.ValidationError, re.error) as error:
            raise ConfigError(f"{path} is not valid: {error}") from None
        return config

    def rank(self, module: str) -> int:
        return next((rank for pattern, rank in self.rank_pattern.items() if _matches(pattern, module)), self.r)

    def scale(self, module: str) -> float:
        """What this module's B·A is multiplied by."""
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if _matches(pattern, module))
        return next(alphas, self.lora_alpha) / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def copies(self, module: str) -> bool:
        """Whether peft trained a copy of this module, which is then no longer tied to another."""
        within = any(f"{saved}." in f"{module}." for saved in self.modules_to_save)
        return within and not self.ensure_weight_tying

    def trained_tokens(self, module: str) -> list[int]:
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        # A head that is tied to the embedding has its rows, without being listed.
        listed = (tokens for name, tokens in indices.items() if module.endswith(name))
        return next(listed, next((tokens for name, tokens in indices.items() if name.endswith("embed_tokens")), []))


def _matches(pattern: str, module: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))


def _unsupported(stored: dict[str, Any]) -> list[str]:
    others = dict(stored)
    if (kind := others.pop("peft_type", None)) != "LORA":
        return [f"peft_type is {json.dumps(kind)}, and only LORA is supported"]
    problems = []
    if (task := others.pop("task_type", None)) not in _TASKS:
        problems.append(f"task_type is {json.dumps(task)}, which generates no text")
    start = others.pop("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _WITHIN_LORA:
        problems.append(f"init_lora_weights is {json.dumps(start)}, so {_CHANGES_THE_BASE}")
    known = _NO_EFFECT | set(AdapterConfig.__struct_fields__)
    return problems + [f"{name} is set" for name, value in others.items() if value and name not in known]
