"""A checkpoint that is only a params.json and one of Mistral's tokenizers."""

import json

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.photos import noise, user
from tests.support.tekken import reference_ids, save_tokenizer
from vlm import LLM, SamplingParams

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PARAMS = {
    "dim": 32,
    "n_layers": 1,
    "head_dim": 16,
    "hidden_dim": 32,
    "n_heads": 2,
    "n_kv_heads": 1,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "vision_encoder": TOWER | {"patch_size": 16, "image_size": 1024, "image_token_id": 10},
}
SCHEMA = {
    "type": "object",
    "properties": {"side": {"enum": ["left", "右"]}},
    "required": ["side"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}


@pytest.mark.parametrize(("kind", "vocab_size"), [("tekken-v3", 131_072), ("sentencepiece-v7m1", 32_768)])
def test_a_chat_and_forced_calls(tmp_path, kind, vocab_size):
    reference = MistralTokenizer.from_file(save_tokenizer(tmp_path, kind))
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": vocab_size}))
    # Shrunk to 1024 wide, it is 16.8 high: one row of patches if floored, and two if rounded as Mistral does.
    messages = [{"role": "system", "content": "Be brief."}, user("What is this [IMG]?", noise(2560, 42))]
    with LLM(tmp_path, load_format="dummy", max_model_len=1024) as llm:
        [reply] = llm.chat(messages, SamplingParams(max_tokens=4, seed=0))
        assert reply.prompt_token_ids == reference_ids(reference, messages)
        [choice] = reply.outputs
        assert choice.text.lstrip() == reference.decode(choice.token_ids).lstrip()
        [completion] = llm.generate("Hi 猫", SamplingParams(max_tokens=1))
        assert llm.get_tokenizer().encode("Hi 猫") == completion.prompt_token_ids

        for tool_choice in (TOOL, "required"):
            options = {"tools": [TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
            [reply] = llm.chat(messages, SamplingParams(max_tokens=99, seed=0), **options)
            [call] = reply.outputs[0].tool_calls
            assert call.name == "look" and json.loads(call.arguments) in ({"side": "left"}, {"side": "右"})
