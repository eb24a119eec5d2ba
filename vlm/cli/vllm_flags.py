"""vLLM's flags that have no field in EngineConfig: ignored where that is harmless, else refused by name.

A field of the same name takes the place of an entry here.
"""

import argparse
import logging
from typing import Any

from vlm.cli.parser import FlagParser, MergeObjects
from vlm.config import EngineConfig

logger = logging.getLogger("vlm")

_SHORT_NAMES = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "compilation_config": ["-O", "-cc"],
}

_SWITCH = {"action": argparse.BooleanOptionalAction}
_NO_OPS: dict[str, dict[str, Any]] = {
    "async_scheduling": _SWITCH,
    "compilation_config": {"action": MergeObjects},
    "disable_custom_all_reduce": _SWITCH,
    "disable_log_requests": _SWITCH,
    "disable_log_stats": _SWITCH,
    "enable_auto_tool_choice": _SWITCH,
    "enable_chunked_prefill": _SWITCH,
    "enable_prompt_tokens_details": _SWITCH,
    "guided_decoding_backend": {},
    "swap_space": {},
    "trust_remote_code": _SWITCH,
}

_REFUSALS = {
    r"--.*lora.*": "merge the adapter into the checkpoint",
    r"--nnodes|--node-rank|--headless": "for several machines, use --distributed-executor-backend ray",
}


def spellings(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *_SHORT_NAMES.get(name, [])]


def add_vllm_flags(parser: FlagParser) -> None:
    for name in _NO_OPS.keys() - set(EngineConfig.__struct_fields__):
        parser.add_argument(*spellings(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **_NO_OPS[name])
    parser.refusals |= _REFUSALS


def check_vllm_flags(args: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(args).items() if name not in EngineConfig.__struct_fields__}
    if ignored := [spellings(name)[0] for name in _NO_OPS if name in given]:
        logger.info("Ignoring flags that have no effect here: %s", " ".join(ignored))
