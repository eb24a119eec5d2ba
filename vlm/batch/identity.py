"""The identity of a local engine: the model and options that a resumed job must match."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.user_files import user_path

# These decide where and how fast a row runs, or whether it is let in. Any other option is taken to change answers.
_DO_NOT_CHANGE_ANSWERS = {
    *("device", "kernels", "enforce_eager", "distributed_executor_backend", "rank_timeout", "download_dir"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "mm_encoder_tp_mode"),
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "num_gpu_blocks_override", "kv_cache_memory_bytes"),
    *("gpu_memory_utilization", "enable_prefix_caching", "mm_processor_cache_gb", "mm_encoder_cache_gb"),
    *("max_model_len", "max_logprobs", "limit_mm_per_prompt", "language_model_only", "hf_token"),
    *("allowed_media_domains", "allowed_local_media_path", "speculation", "speculative_config", "enable_lora"),
}
# By the model's commit, the job's seed, the frames, and the adapter's files.
_COVERED_ELSEWHERE = {"revision", "seed", "media_io_kwargs", "lora_modules"}
_ALIASES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
# Journals store the fingerprint, so a change to any of these needs a new journal version.
_MODEL_FILES = re.compile(r".*config\.json|(params|tekken)\.json|(tokenizer|chat_template)\..*|.*\.safetensors")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def engine_identity(config: EngineConfig) -> dict[str, Any]:
    """The model, and the options that change answers.

    Defaults are left out, so that a release with a new option can resume an older release's job.
    """
    from vlm.checkpoint.adapters.find import find_model  # slow to import, and a job with a url does without them
    from vlm.models.discovery import longrope_choice

    identity = {
        field.name: _ALIASES.get(value, value) if isinstance(value, str) else value
        for field in msgspec.structs.fields(config)
        if field.name not in _DO_NOT_CHANGE_ANSWERS | _COVERED_ELSEWHERE
        and (value := getattr(config, field.name)) != field.default
    }
    if frames := {name: value for name, value in msgspec.structs.asdict(config.video_sampling).items() if value}:
        identity["media_io_kwargs"] = {"video": frames}
    base, adapter = find_model(config)
    for key, found in (("model", base), ("adapter", adapter)):
        if found:
            identity[key] = _fingerprint(found.config.model) or f"{found.config.model}@{found.folder.name}"
    with suppress(ConfigError):  # the engine will refuse such a model, if there is a row to do
        if choice := longrope_choice(*base):
            identity["max_model_len"] = choice
    for name in identity.keys() & {"tokenizer", "chat_template"}:
        identity[name] = _fingerprint(identity[name]) or identity[name]
    return identity


def _fingerprint(name: str) -> str | None:
    """Identify a file or folder by content, since it may move or be retrained in place. None if it does not exist."""
    if not os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path.exists raises for a long template)
        return None
    digest = hashlib.sha256()
    files = sorted(file for file in path.iterdir() if _MODEL_FILES.fullmatch(file.name)) if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        size = file.stat().st_size
        digest.update(b"%d:" % size)
        with file.open("rb") as content:
            if file.suffix != ".safetensors":
                digest.update(content.read())
                continue
            if file.name.startswith("adapter_model"):  # two runs may differ in only one small tensor
                digest.update(hashlib.file_digest(content, "sha256").digest())
                continue
            # Reading all the weights would take as long as loading them.
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(content.fileno(), _SAMPLE_BYTES, offset))
    return f"files with the fingerprint {digest.hexdigest()[:16]}"
