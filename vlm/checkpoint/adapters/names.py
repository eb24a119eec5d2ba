"""One name for each tensor, whichever version of transformers or peft saved it."""

import re
from typing import Literal, NamedTuple

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")
STACKS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}  # where each part of an expert is stacked

# transformers has moved and renamed modules over time, and saves a model, but not an adapter, under the old names.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^((model|language_model|text_model)\.)+", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^(vision_embedder|embed_vision\.multimodal_embedder)\.", "embed_vision."),
        (r"\.block_sparse_moe\b", ".mlp"),
        (r"(\.experts\.\d+)\.w1\b", r"\1.gate_proj"),
        (r"(\.experts\.\d+)\.w2\b", r"\1.down_proj"),
        (r"(\.experts\.\d+)\.w3\b", r"\1.up_proj"),
    )
]

Role = Literal["whole", "a", "b", "embedding_a", "embedding_b", "bias", "magnitude", "tokens"]
_ROLES: dict[str, Role] = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "trainable_tokens_delta": "tokens",
}
# What peft puts around a module. "default" is the adapter's own name, which some trainers leave in.
_WRAPPERS = ("base_layer", "original_module", "modules_to_save", "token_adapter", "default")


class Key(NamedTuple):
    """What the name of an adapter's tensor says."""

    module: str  # as the model was named in training, which is what the config's patterns match
    leaf: str
    role: Role
    wrappers: tuple[str, ...]

    @classmethod
    def parse(cls, name: str) -> "Key":
        words = name.removeprefix("base_model.model.").split(".")
        wrappers = tuple(word for word in words if word in _WRAPPERS)
        plain = ".".join(word for word in words if word not in _WRAPPERS)
        for leaf, role in _ROLES.items():
            if plain.endswith(f".{leaf}"):
                return cls(plain.removesuffix(f".{leaf}"), leaf, role, wrappers)
        module, _, leaf = plain.rpartition(".")
        return cls(module, leaf, "whole", wrappers)


def canonical(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name
