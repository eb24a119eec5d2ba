"""vLLM's short spellings, and its flags that are ignored or refused here."""

import argparse
from typing import Any

from vlm.cli.parser import FlagParser, MergeObjects
from vlm.config import NO_OPS, REFUSALS

_SHORT_NAMES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "compilation_config": ["-O", "-cc"],
}
# The no-ops that are not switches.
_WITH_VALUES: dict[str, dict[str, Any]] = {
    "compilation_config": {"action": MergeObjects},
    **{name: {} for name in ("guided_decoding_backend", "max_seq_len_to_capture", "swap_space", "uvicorn_log_level")},
}


def spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *_SHORT_NAMES.get(name, [])]


def add_vllm_flags(parser: FlagParser) -> None:
    for name in NO_OPS:
        syntax = _WITH_VALUES.get(name, {"action": argparse.BooleanOptionalAction})
        parser.add_argument(*spellings(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **syntax)
    parser.refusals |= {f"--({pattern})": reason for pattern, reason in REFUSALS.items()}
