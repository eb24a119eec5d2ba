"""What releases have promised. Add to these lists, and never take from them."""

import inspect
from operator import attrgetter

import pytest

import vlm
from vlm.config import EngineConfig

CHAT = (
    "tools tool_choice parallel_tool_calls chat_template chat_template_kwargs add_generation_prompt "
    "continue_final_message mm_processor_kwargs media_io_kwargs reasoning_effort enable_thinking"
)
# Those before the * may be given by position, so their order counts.
ARGUMENTS = {
    "LLM": "model *",
    "LLM.chat": f"messages sampling_params use_tqdm * {CHAT} lora_request",
    "LLM.chat_iter": f"conversations sampling_params * {CHAT}",
    "LLM.generate": "prompts sampling_params use_tqdm * lora_request",
    "AsyncLLM": "model *",
    "AsyncLLM.chat": f"messages sampling_params * {CHAT} priority cache_salt request_id",
    "AsyncLLM.generate": "prompt sampling_params request_id * priority cache_salt lora_request",
    "EngineArgs": "model *",
    "SamplingParams": (
        "* n temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty logit_bias seed "
        "max_tokens min_tokens stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens logprobs "
        "prompt_logprobs structured_outputs guided_decoding prediction "
        "repeat_penalty repeat_last_n no_repeat_ngram_size extra_args repetition_detection thinking_token_budget"
    ),
    "StructuredOutputsParams": (
        "* json regex choice grammar json_object disable_any_whitespace disable_additional_properties "
        "disable_fallback backend whitespace_pattern structural_tag"
    ),
    "run_batch": (
        "input output model * prompt system_prompt schema sampling_params image_columns id_column delimiter encoding "
        "pages file_types url api_key concurrency served_model_name seed retry_failed overwrite progress"
    ),
}
MEMBERS = {
    "LLM": "chat chat_iter generate get_tokenizer close get_default_sampling_params",
    "AsyncLLM": "chat generate get_tokenizer close max_model_len sampling_defaults error",
    "Reply": "start deltas output abort",
    "RequestOutput": (
        "request_id prompt prompt_token_ids prompt_logprobs outputs finished num_cached_tokens image_tokens metrics"
    ),
    "CompletionOutput": (
        "index text token_ids logprobs cumulative_logprob finish_reason stop_reason tool_calls parsed finished "
        "accepted_prediction_tokens rejected_prediction_tokens reasoning reasoning_tokens"
    ),
    "Delta": "index text token_ids logprobs finish_reason stop_reason tool_calls reasoning",
    "ToolCall": "id name arguments",
    "ToolCallDelta": "index id name arguments",
    "Logprob": "logprob rank decoded_token token_bytes",
    "RequestMetrics": "arrival_time first_token_time finished_time",
    "BatchSummary": "output total failed cut_off answered prompt_tokens completion_tokens seconds removed skipped",
}
ERRORS = "VLMError ConfigError RequestError EngineError"
PROMPTS = {"TextPrompt": "prompt", "TokensPrompt": "prompt_token_ids"}
OPTIONS = """
    model revision tokenizer hf_overrides download_dir dtype quantization kv_cache_dtype load_format config_format
    tokenizer_mode device kernels enforce_eager tensor_parallel_size pipeline_parallel_size data_parallel_size
    mm_encoder_tp_mode distributed_executor_backend rank_timeout max_model_len max_num_seqs max_num_batched_tokens
    block_size num_gpu_blocks_override kv_cache_memory_bytes gpu_memory_utilization enable_prefix_caching
    limit_mm_per_prompt max_image_edge keep_newest_images mm_processor_kwargs media_io_kwargs allowed_media_domains
    allowed_local_media_path mm_processor_cache_gb mm_encoder_cache_gb chat_template tool_call_parser
    override_generation_config generation_config seed max_logprobs
    rope_scaling hf_token language_model_only chat_template_content_format default_chat_template_kwargs
    speculation speculative_config reasoning_parser enable_lora lora_modules
"""


def test_names():
    assert set(vlm.__all__) == {name.partition(".")[0] for name in (*ARGUMENTS, *MEMBERS, *PROMPTS, *ERRORS.split())}
    assert all(issubclass(getattr(vlm, name), vlm.VLMError) for name in ERRORS.split())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    given = [each for each in inspect.signature(attrgetter(name)(vlm)).parameters.values() if each.name != "self"]
    positional, keywords = map(str.split, ARGUMENTS[name].split("*"))
    assert [each.name for each in given if each.kind == each.POSITIONAL_OR_KEYWORD] == positional
    assert {each.name for each in given if each.kind == each.KEYWORD_ONLY} == set(keywords)


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    kind = getattr(vlm, name)
    members = {*dir(kind), *inspect.get_annotations(kind)}
    assert {member for member in members if not member.startswith("_")} == set(MEMBERS[name].split())


@pytest.mark.parametrize("name", PROMPTS)
def test_prompt_keys(name):
    extras = {"multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "media_io_kwargs"}
    assert set(getattr(vlm, name).__annotations__) == {PROMPTS[name], *extras}


def test_engine_options():
    assert set(EngineConfig.__struct_fields__) == set(OPTIONS.split())
