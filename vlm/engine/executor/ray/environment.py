"""The environment variables that ranks take from where the engine starts, since an actor has its node's.

They include secrets. So they travel as the arguments of a call, and never in Ray's `runtime_env`, which Ray logs.
"""

import os
from pathlib import Path

# Ranks must agree on these, so the engine's values replace a node's.
_IMPOSED = ("OMP_", "VLM_FP8_", "VLM_KERNEL_FALLBACK")
# A node may need its own network card, mirror or token, so these only fill in what it has not set.
_OFFERED = ("HF_", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_OFFLINE", "NCCL_", "TORCH_NCCL_")
_PATHS = ("_HOME", "_CACHE", "_PATH")


def forwarded_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_IMPOSED + _OFFERED)}


def adopt_variables(forwarded: dict[str, str]) -> None:
    """Set them on a node. Call it before huggingface_hub and torch are imported, which is when they read most."""
    for name, value in forwarded.items():
        if name.startswith(_IMPOSED):
            os.environ[name] = value
        elif not name.endswith(_PATHS) or _exists(value):
            os.environ.setdefault(name, value)


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # another machine's home folder, which this node may not read
        return False
