"""Engine options. Each field is a keyword of `LLM` and a flag of the commands."""

import difflib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from vlm.errors import ConfigError

Positive = Annotated[int, Meta(gt=0)]
Gibibytes = Annotated[float, Meta(ge=0, le=2**20)]

# vLLM's options that change no answer, and ask for what is always done here or has no meaning here.
NO_OPS = (
    *("async_scheduling", "compilation_config", "disable_custom_all_reduce", "disable_log_requests"),
    *("disable_log_stats", "enable_auto_tool_choice", "enable_chunked_prefill", "enable_log_requests"),
    *("enable_prompt_tokens_details", "guided_decoding_backend", "max_seq_len_to_capture", "swap_space"),
    *("trust_remote_code", "use_tqdm_on_load", "uvicorn_log_level", "disable_uvicorn_access_log"),
    *("attention_backend", "enable_expert_parallel", "mm_encoder_attn_backend", "mm_processor_cache_type"),
    *("num_scheduler_steps", "prefix_caching_hash_algo", "scheduling_policy", "skip_mm_profiling"),
    *("runner", "task", "convert"),
    *("max_lora_rank", "max_loras", "max_cpu_loras", "lora_dtype", "lora_extra_vocab_size", "fully_sharded_loras"),
    *("enable_tower_connector_lora", "specialize_active_lora"),
)
# Those that change nothing only with one of these values.
NO_OP_VALUES = {
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "convert": ("auto", "none"),
    "mm_processor_cache_type": ("lru", "shm"),
    "scheduling_policy": ("fcfs", "priority"),
}
# The keys of `media_io_kwargs.video` that choose and tune vLLM's decoder.
_DECODER_KEYS = ("backend", "video_backend", "device", "hw_decoders", "pool_size", "num_ffmpeg_threads", "seek_mode")
# Why there is no such option, by a pattern for its name.
REFUSALS = {
    r".*lora.*": "one adapter, given as the model or in --lora-modules, is merged whole as the model loads",
    r"nnodes|node.rank|headless": "for several machines, use --distributed-executor-backend ray",
    r"reasoning.config": "the markers of reasoning are those of the model's template, or of --reasoning-parser",
}


def _help(text: str) -> Meta:
    return Meta(description=text)


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `speculative_config`, under vLLM's names."""

    num_speculative_tokens: Annotated[int, Meta(ge=1, le=64)] = 15  # the most for one sequence in one step
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] = 2  # the lengths of the n-grams that are looked for
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] = 8
    disable_by_batch_size: Positive | None = None  # a step of more sequences has no drafts

    @classmethod
    def of(cls, given: dict[str, Any] | None) -> "Speculation":
        keys = {key: value for key, value in (given or {}).items() if value is not None}
        for key in ("method", "model"):
            if (name := keys.pop(key, "ngram")) not in ("ngram", "[ngram]"):
                raise ConfigError(f"speculative_config's {key} {name!r} is not supported; the only method is 'ngram'")
        try:
            settings = msgspec.convert(keys, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(f"bad value for speculative_config: {error}") from None
        least, most = settings.prompt_lookup_min, settings.prompt_lookup_max
        if least <= most:
            return settings
        if keys.keys() >= {"prompt_lookup_min", "prompt_lookup_max"}:
            raise ConfigError(f"speculative_config's prompt_lookup_min ({least}) is above prompt_lookup_max ({most})")
        length = keys.get("prompt_lookup_min", most)  # the one that was given
        return msgspec.structs.replace(settings, prompt_lookup_min=length, prompt_lookup_max=length)


class VideoSampling(msgspec.Struct, frozen=True):
    """The keys of `media_io_kwargs.video`, under vLLM's names. `None` leaves the choice to the checkpoint."""

    num_frames: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    fps: Annotated[float, Meta(ge=-1, le=10**6)] | None = None

    @classmethod
    def of(cls, given: object) -> "tuple[VideoSampling, list[str]]":
        """The sampling that `media_io_kwargs` asks for, and its keys for video that are not implemented."""
        if not isinstance(given, Mapping):
            raise ConfigError("media_io_kwargs must be a JSON object")
        for kind in (kind for kind in given if kind not in ("video", "audio") and given[kind] != {}):
            raise ConfigError(f"media_io_kwargs.{ascii(str(kind)[:64])[1:-1]} is not supported")
        keys = given.get("video") or {}
        try:
            asked = msgspec.structs.astuple(msgspec.convert(keys, cls))
        except msgspec.ValidationError as error:
            raise ConfigError(f"bad value for media_io_kwargs.video: {error}") from None
        unknown = [key for key in keys if key not in (*cls.__struct_fields__, *_DECODER_KEYS) and keys[key] is not None]
        return cls(*(value if value and value > 0 else None for value in asked)), unknown  # vLLM's -1 is "not set"


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of `lora_modules`, under vLLM's names."""

    name: Annotated[str, Meta(min_length=1)]
    path: Annotated[str, Meta(min_length=1)]
    # These two change nothing.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False

    @classmethod
    def of(cls, given: str | dict[str, Any]) -> "LoraModule":
        try:
            if isinstance(given, str) and not given.lstrip().startswith("{"):
                name, _, path = given.partition("=")
                given = {"name": name, "path": path}
            return msgspec.convert(json.loads(given) if isinstance(given, str) else given, cls)
        except (ValueError, msgspec.ValidationError) as error:
            raise ConfigError(f"lora_modules takes NAME=PATH, or JSON with a name and a path: {error}") from None


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """`None` leaves the choice to the engine, which knows the model and the device."""

    model: Annotated[str, _help("a Hugging Face model name, or a folder; either may be a PEFT adapter")]
    revision: Annotated[str | None, _help("the hub branch, tag or commit")] = None
    enable_lora: Annotated[bool, _help("goes with lora_modules, as in vLLM, and does nothing alone")] = False
    lora_modules: Annotated[
        list[str | dict[str, Any]] | None, _help("one PEFT adapter, as NAME=PATH, to merge and to serve as NAME")
    ] = None
    tokenizer: Annotated[str | None, _help("a name or folder with the tokenizer and template, if not MODEL's")] = None
    hf_overrides: Annotated[dict[str, Any] | None, _help("settings that replace those in the model's config")] = None
    rope_scaling: Annotated[
        dict[str, Any] | None, _help("rotary scaling; with a factor, max_model_len may pass the model's limit")
    ] = None
    download_dir: Annotated[str | None, _help("where hub downloads are cached")] = None
    hf_token: Annotated[str | bool | None, _help("a token for the hub; by default $HF_TOKEN, or the saved login")] = (
        None
    )
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
        _help("the number format of weights and KV cache; auto is the checkpoint's"),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "fp8", "int4", "compressed-tensors"]
        | Literal["awq", "awq_marlin", "gptq", "gptq_marlin", "modelopt", "modelopt_fp4"]
        | None,
        _help("int8, fp8 and int4 round weights as they load; a quantized checkpoint needs no option"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"], _help("auto is dtype; fp8 and fp8_e4m3 use the checkpoint's scales, or 1")
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "hf", "safetensors", "mistral", "dummy"],
        _help("which weight files to read; auto prefers Mistral's, and dummy makes weights up"),
    ] = "auto"
    config_format: Annotated[
        Literal["auto", "hf", "mistral"],
        _help("config.json or Mistral's params.json; auto follows the weights"),
    ] = "auto"
    tokenizer_mode: Annotated[
        Literal["auto", "hf", "mistral"],
        _help("tokenizer.json or Mistral's tekken.json, which auto prefers"),
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], _help("auto is cuda where there is a GPU")] = "auto"
    kernels: Annotated[
        Literal["auto", "native", "triton", "reference"],
        _help("auto is native on a CPU and triton on a GPU; reference is plain PyTorch"),
    ] = "auto"
    enforce_eager: Annotated[bool, _help("never replay a captured step or tower")] = False
    tensor_parallel_size: Annotated[Positive, _help("ranks that share each layer of tower and decoder")] = 1
    pipeline_parallel_size: Annotated[Positive, _help("stages that each hold some of the decoder's layers")] = 1
    data_parallel_size: Annotated[Positive, _help("replicas of the model, which share out the requests")] = 1
    mm_encoder_tp_mode: Annotated[
        Literal["weights", "data"], _help("weights shards the tower; data copies it to each rank, and shares out tiles")
    ] = "weights"
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"], _help("mp and uni run ranks on this machine; ray, on a Ray cluster")
    ] = "mp"
    rank_timeout: Annotated[
        float,
        Meta(ge=2, le=86400),
        _help("seconds that a rank may be silent, or a step may stall, before it has failed"),
    ] = 300.0

    max_model_len: Annotated[
        Annotated[int, Meta(ge=-1)] | Literal["auto"] | None,
        _help("most tokens of prompt and reply; the model's limit by default, and auto is the longest that fits"),
    ] = None
    max_num_seqs: Annotated[Positive, _help("most sequences that run at once")] = 256
    max_num_batched_tokens: Annotated[
        Positive | None, _help("tokens per step; 512 on a CPU (96 with stages), 8192 on a GPU")
    ] = None
    block_size: Annotated[Positive, _help("tokens per KV block")] = 16
    num_gpu_blocks_override: Annotated[Positive | None, _help("the number of KV blocks, on any device")] = None
    kv_cache_memory_bytes: Annotated[
        Positive | None, _help("the size of each rank's KV cache, with any recurrent states")
    ] = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1), _help("this engine's share of a GPU's memory")] = 0.92
    enable_prefix_caching: Annotated[bool, _help("reuse the KV blocks of a prompt's known beginning")] = True
    speculation: Annotated[bool, _help("verify guessed tokens, several in a step; replies stay the same")] = True
    speculative_config: Annotated[
        dict[str, Any] | None, _help('tunes speculation, as {"method": "ngram", "num_speculative_tokens": 5}')
    ] = None

    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None, _help('most images and videos in a request, as {"image": 5, "video": 1}; 999 each')
    ] = None
    language_model_only: Annotated[bool, _help("take no images or videos, whatever the limits say")] = False
    max_image_edge: Annotated[
        Positive | None, _help("cap the longest edge of an image or a frame, in pixels, for fewer tokens")
    ] = None
    keep_newest_images: Annotated[
        Annotated[int, Meta(ge=0)] | None, _help("show the model only this many of a chat's images, the newest")
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None, _help("image sizing, under the image processor's names; a request's own keys win")
    ] = None
    media_io_kwargs: Annotated[
        dict[str, Any] | None, _help('which frames to take, as {"video": {"num_frames": 16, "fps": 1}}')
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None,
        _help("fetch media from these hosts alone, even private ones; by default, from any public host"),
    ] = None
    allowed_local_media_path: Annotated[str | None, _help("the folder that file: URLs may name media in")] = None
    mm_processor_cache_gb: Annotated[
        Gibibytes | None, _help("GiB of resized images to keep; 0.05 on a CPU, up to 4 with a GPU, and 0 keeps none")
    ] = None
    mm_encoder_cache_gb: Annotated[
        Gibibytes | None, _help("GiB of encoded images to keep on each rank; 0.03 on a CPU, 1 on a GPU")
    ] = None

    chat_template: Annotated[str | None, _help("a Jinja file or text, in place of the model's template")] = None
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        _help("whether a template first gets a message's text as a string or as parts; auto is as it was sent"),
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, _help("variables for the template; a request's chat_template_kwargs win")
    ] = None
    tool_call_parser: Annotated[str | None, _help("the dialect of tool calls; inferred from the model by default")] = (
        None
    )
    reasoning_parser: Annotated[
        str | None, _help("how reasoning is marked; inferred from the model by default, and none leaves it in the text")
    ] = None
    override_generation_config: Annotated[
        dict[str, Any] | None, _help("sampling defaults that replace the checkpoint's")
    ] = None
    generation_config: Annotated[
        Literal["auto", "vllm"], _help("auto takes sampling defaults from the checkpoint; vllm does not")
    ] = "auto"
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1), _help("seeds the requests that bring no seed")] = 0
    max_logprobs: Annotated[int, Meta(ge=-1), _help("most logprobs per token; -1 allows the whole vocabulary")] = 20

    def __post_init__(self) -> None:
        for kind in ("image", "video"):
            _media_limit(self.limit_mm_per_prompt, kind)
        VideoSampling.of(self.media_io_kwargs or {})
        Speculation.of(self.speculative_config)
        if len(names := [LoraModule.of(module).name for module in self.lora_modules or ()]) > 1:
            raise ConfigError(f"only one adapter is served, but lora_modules has {', '.join(names)}")
        if self.speculative_config and not self.speculation:
            raise ConfigError("speculative_config tunes speculation, which is turned off")
        if self.max_model_len in (0, 1):
            raise ConfigError("max_model_len must be at least 2, or auto")
        if isinstance(self.hf_token, str):
            # An HTTP client would quote a token that it cannot send.
            if not re.fullmatch(r"\s*[!-~]*\s*", self.hf_token):
                raise ConfigError("hf_token must be printable ASCII, with no spaces")
            msgspec.structs.force_setattr(self, "hf_token", self.hf_token.strip() or None)

    def __repr__(self) -> str:
        shown = msgspec.structs.asdict(self) | {"hf_token": self.hf_token and "***"}
        return f"EngineConfig({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @classmethod
    def from_options(cls, **options: Any) -> "EngineConfig":
        """Check names, types and ranges, which the plain constructor does not. The error names every mistake."""
        plain = {name: value.__fspath__() if hasattr(value, "__fspath__") else value for name, value in options.items()}
        if isinstance(plain.get("lora_modules"), str | dict):
            plain["lora_modules"] = [plain["lora_modules"]]
        refuse_all([problem for name, value in plain.items() if (problem := cls._problem(name, value))])
        try:
            return msgspec.convert(without_no_ops(plain), cls)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error)) from None

    @classmethod
    def _problem(cls, name: str, value: Any) -> str | None:
        if name in NO_OPS:
            return no_op_problem(name, value)
        if name not in cls.__struct_fields__:
            for reason in (reason for pattern, reason in REFUSALS.items() if re.fullmatch(pattern, name)):
                return f"{name} is not supported: {reason}"
            close = difflib.get_close_matches(name, cls.__struct_fields__, n=1, cutoff=0.8)
            return f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        try:
            msgspec.convert(value, kind := cls.__annotations__[name])
        except msgspec.ValidationError as error:
            choices = f"; use one of {', '.join(_words(kind))}" if str(error).startswith("Invalid enum value") else ""
            return f"bad value for {name}: {error}{choices}"
        return None

    @property
    def ranks(self) -> int:
        """In one replica. Rank `r` is member `r % tensor_parallel_size` of stage `r // tensor_parallel_size`."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def lora_module(self) -> LoraModule | None:
        return LoraModule.of(self.lora_modules[0]) if self.lora_modules else None

    def served_names(self, given: Sequence[str]) -> list[str]:
        """The names that requests may ask for. In vLLM, `given` ones name the base, which an adapter replaces here."""
        if not (module := self.lora_module):
            return list(given) or [self.model]
        if others := [name for name in given if name != module.name]:
            message = "Not serving %s: served_model_name names the base, and only the adapter %s is served"
            logging.getLogger("vlm").warning(message, ", ".join(others), module.name)
        return [module.name]

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else _media_limit(self.limit_mm_per_prompt, "image")

    @property
    def max_videos(self) -> int:
        return 0 if self.language_model_only else _media_limit(self.limit_mm_per_prompt, "video")

    def image_cache_bytes(self, allowance: int = 0) -> int:
        """`allowance` is the engine's `Limits.image_allowance`."""
        if self.mm_processor_cache_gb is None:
            return max(int(0.05 * 2**30), allowance)
        return int(self.mm_processor_cache_gb * 2**30)

    @property
    def video_sampling(self) -> VideoSampling:
        return VideoSampling.of(self.media_io_kwargs or {})[0]


def refuse_all(problems: Sequence[str]) -> None:
    """Raise one error for all of these, so that a long command line is not mended one start at a time."""
    if len(problems := list(dict.fromkeys(problems))) > 1:
        listed = " ".join(f"({number}) {problem}" for number, problem in enumerate(problems, start=1))
        raise ConfigError(f"{len(problems)} mistakes: {listed}")
    if problems:
        raise ConfigError(problems[0])


def no_op_problem(name: str, value: Any) -> str | None:
    """Why this value of an option in NO_OPS cannot be ignored, or None."""
    if value is None:
        return None
    if name in NO_OP_VALUES and value not in NO_OP_VALUES[name]:
        return f"{name}={value!r} is not supported; use {' or '.join(NO_OP_VALUES[name])}"
    return None


def without_no_ops(options: dict[str, Any]) -> dict[str, Any]:
    if ignored := [name for name in NO_OPS if name in options]:
        logging.getLogger("vlm").info("Ignoring options that have no effect here: %s", " ".join(ignored))
    return {name: value for name, value in options.items() if name not in NO_OPS}


def _words(annotation: Any) -> list[str]:
    """The strings that a type's Literals allow."""
    return [annotation] if isinstance(annotation, str) else [w for part in get_args(annotation) for w in _words(part)]


def _media_limit(limits: dict[str, Any] | None, kind: str) -> int:
    limit = (limits or {}).get(kind, 999)
    if isinstance(limit, dict):
        limit = limit.get("count", 999)
    if unknown := set(limits or {}) - {"image", "video", "audio"}:
        raise ConfigError(f"limit_mm_per_prompt has the unknown kind {min(unknown)!r}; use 'image' or 'video'")
    if type(limit) is not int or limit < 0:
        raise ConfigError(f"limit_mm_per_prompt needs a count of {kind}s, 0 or more, not {limit!r}")
    return limit
