"""What a checkpoint's files say of the tokens that may be sampled, in the forms that Gemma's are published in."""

import json
import re

import pytest
import torch
import transformers

from tests.support.fp8 import edited
from tests.support.same import traced
from vlm import LLM, ConfigError, SamplingParams, StructuredOutputsParams
from vlm.config import EngineConfig
from vlm.models import resolve_model

IDS = [1, 60, 61, 62]
PROMPT = {"prompt_token_ids": IDS}


def with_generation_config(source, folder, **settings):
    folder = edited(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_suppressed_tokens_are_passed_over_as_in_transformers(tiny_llama, tmp_path):
    with LLM(tiny_llama) as llm:
        [free] = llm.generate(PROMPT, traced(8))[0].outputs
    folder = with_generation_config(tiny_llama, tmp_path / "model", suppress_tokens=[*free.token_ids, 10**6])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = reference.generate(torch.tensor([IDS]), do_sample=False, max_new_tokens=8)[0, len(IDS) :].tolist()
    with LLM(folder) as llm:
        [choice] = llm.generate(PROMPT, traced(8))[0].outputs
    assert list(choice.token_ids) == expected != list(free.token_ids)
    best = free.token_ids[0]
    assert choice.logprobs[0][best].logprob == free.logprobs[0][best].logprob


def test_suppressed_tokens_must_be_ids(tiny_llama, tmp_path):
    with pytest.raises(ConfigError, match="suppress"):
        LLM(with_generation_config(tiny_llama, tmp_path / "model", suppress_tokens=["a"]))


def test_without_a_generation_config_the_whole_models_end_tokens_apply(saved, tmp_path):
    folder = edited(saved("gemma3"), tmp_path / "model", eos_token_id=[1, 106])
    (folder / "generation_config.json").unlink()
    expected = transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained(folder))
    assert resolve_model(EngineConfig(model=str(folder))).stop_token_ids[:2] == expected.eos_token_id == [1, 106]


def test_a_grammar_works_where_the_tokenizer_has_more_tokens_than_the_model(tiny_llama, tmp_path):
    folder = edited(tiny_llama, tmp_path / "model")
    tokenizer, spec = transformers.AutoTokenizer.from_pretrained(folder), resolve_model(EngineConfig(model=tiny_llama))
    tokenizer.add_tokens([f"<extra{n}>" for n in range(spec.vocab_size + 1 - len(tokenizer))], special_tokens=True)
    tokenizer.save_pretrained(folder)
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(regex=r"[0-9]{3}"))
    with LLM(folder) as llm:
        assert re.fullmatch(r"[0-9]{3}", llm.generate(PROMPT, params)[0].outputs[0].text)
