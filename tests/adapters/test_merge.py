"""A merged adapter answers as peft's own model does, unmerged."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data

from tests.support import checkpoints, qwen
from tests.support.adapters import Tuned
from tests.support.drafts import engine_of
from tests.support.families import FAMILIES, full_only, takes_images
from tests.support.mistral import save_mistral_layout
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import assert_same, traced
from vlm import LLM
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import forecast

IMAGE = [user("Describe ", noise(100, 70), " the weather.")]
TEXT = [{"role": "user", "content": "Describe the weather in this picture."}]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
SEEN = [3, 4, 200]  # the first two are in every prompt


def reply(model, chat=TEXT, **options):
    with LLM(model, max_model_len=512, **options) as llm:
        return llm.chat(chat, traced(6))[0]


def check(tuned, chat=TEXT, **options):
    tuned.check(reply(tuned.folder, chat, **options), chat, options.get("dtype", "float32"))


def rewrite(folder, change):
    file = Path(folder, "adapter_model.safetensors")
    save_file({name: tensor.clone().contiguous() for name, tensor in change(load_file(file)).items()}, file)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """With more rows than its tokenizer has tokens, as Qwen's have."""
    folder = tmp_path_factory.mktemp("tied")
    return checkpoints.save_text_model(folder, "qwen2", tie_word_embeddings=True, vocab_size=352)


@pytest.fixture(scope="module")
def tuned_pixtral(tiny_pixtral, tmp_path_factory):
    targets = r".*(_proj|linear_\d|patch_conv|embed_tokens|lm_head)"
    return Tuned(tiny_pixtral, tmp_path_factory.mktemp("dora"), target_modules=targets, use_dora=True, strength=0.02)


def test_tower_projector_and_decoder(tuned_pixtral, tiny_pixtral):
    check(tuned_pixtral, IMAGE)
    with pytest.raises(AssertionError, match="token 0"):
        tuned_pixtral.check(reply(tiny_pixtral, IMAGE), IMAGE)


@pytest.mark.parametrize(("ranks", "stages"), [(3, 1), full_only(3, 2)])
def test_uneven_tensor_parallelism_and_stages(tuned_pixtral, ranks, stages):
    check(tuned_pixtral, IMAGE, tensor_parallel_size=ranks, pipeline_parallel_size=stages)


@pytest.mark.parametrize("dtype", ["bfloat16", full_only("float16")])
def test_16_bits(tuned_pixtral, dtype):
    check(tuned_pixtral, IMAGE, dtype=dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"q_proj": 2, r"^model\.text_model.*\.1\..*": 7}, "alpha_pattern": {"fc[12]": 3, "proj": 20}},
        {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "fan_in_fan_out": True},
        {"target_modules": ["patch_embedding", "position_embedding", "fc1"], "bias": "all"},
        {"target_modules": ["patch_embedding", "out_proj"], "lora_bias": True, "bias": "lora_only"},
        {"target_modules": ["q_proj"], "modules_to_save": ["connector", "post_layernorm", "lm_head"]},
        {"target_modules": [], "target_parameters": ["o_proj.weight"], "alpha_pattern": {"o_proj.weight": 20}},
        full_only({"init_lora_weights": "mica", "target_modules": ["q_proj"]}),
        full_only({"init_lora_weights": "nora"}),
        full_only({"init_lora_weights": "orthogonal"}),
    ],
    ids=lambda options: "+".join(options),
)
def test_options(tiny_idefics3, tmp_path, options):
    check(Tuned(tiny_idefics3, tmp_path, **options), IMAGE)


EMBEDDINGS = {
    "lora on the embedding": {"target_modules": ["embed_tokens"]},
    "lora on the head": {"target_modules": ["lm_head"]},
    "lora, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a copy of the embedding": {"modules_to_save": ["embed_tokens"]},
    "a copy of the head": {"modules_to_save": ["lm_head"]},
    "copies, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"tokens": 400},
    "shrunk": {"tokens": 340},
    "resized, with lora": {"tokens": 400, "target_modules": ["embed_tokens", "lm_head"]},
    "resized, with a copy": {"tokens": 400, "modules_to_save": ["embed_tokens"]},
    "trained tokens": {"trainable_token_indices": SEEN},
    "trained tokens of each": {"trainable_token_indices": {"embed_tokens": SEEN, "lm_head": [*range(100, 300)]}},
    "resized, with trained tokens": {"tokens": 400, "trainable_token_indices": [*SEEN, *range(340, 400)]},
}


@pytest.mark.parametrize("base", ["tied", full_only("tiny_llama")])
@pytest.mark.parametrize("case", EMBEDDINGS)
def test_embeddings_and_heads(request, base, tmp_path, case):
    tuned = Tuned(request.getfixturevalue(base), tmp_path, strength=0.1, **EMBEDDINGS[case])
    with LLM(tuned.folder, max_logprobs=-1) as llm:
        tuned.check(llm.chat(TEXT, traced(4, logprobs=-1))[0], TEXT)


def test_the_plan_counts_an_untied_head_and_merged_matrices(tmp_path):
    base = checkpoints.save_text_model(tmp_path / "base", dtype=torch.bfloat16, tie_word_embeddings=True)
    folder = Tuned(base, tmp_path / "adapter", 400, modules_to_save=["lm_head"]).folder
    for options in ({"dtype": "float32", "kernels": "reference"}, {"quantization": "int8"}):
        plans = [forecast(EngineConfig(model=model, **options)) for model in (base, folder)]
        alone, merged = (plan.capacity.ranks[0].weight_bytes for plan in plans)
        with LLM(folder, **options) as llm:
            assert alone < merged == pytest.approx(engine_of(llm).limits.weight_bytes[0], rel=0.05)


def test_new_tokens_that_are_stored_only_as_trained_rows(tied, tmp_path):
    size = json.loads(Path(tied, "config.json").read_text())["vocab_size"]
    tokens = [*range(size, size + 5)]
    tuned = Tuned(tied, tmp_path, size + 5, trainable_token_indices=tokens, save_embedding_layers=False)
    with LLM(tuned.folder, max_logprobs=-1) as llm:
        tuned.check(llm.chat(TEXT, traced(4, logprobs=-1))[0], TEXT)


def test_a_head_that_is_untied_on_the_last_stage(tied, tmp_path):
    check(Tuned(tied, tmp_path, target_modules=["lm_head"]), pipeline_parallel_size=2)


def test_a_bfloat16_checkpoint_in_float32_keeps_a_change_that_bfloat16_would_lose(tmp_path):
    base = checkpoints.save_text_model(tmp_path / "base", dtype=torch.bfloat16)
    tuned = Tuned(base, tmp_path / "adapter", strength=0.002)
    check(tuned, dtype="float32")
    tuned.check(reply(tuned.folder), TEXT, "bfloat16")


@pytest.mark.parametrize("quantization", [None, "int8", "int4", full_only("fp8")])
def test_the_merge_comes_before_any_rounding(tmp_path, quantization):
    """So the answer is that of a checkpoint which peft has merged in float32."""
    base = checkpoints.save_text_model(tmp_path / "base", dtype=torch.bfloat16)
    adapter = Tuned(base, tmp_path / "adapter").folder
    merged = shutil.copytree(base, tmp_path / "merged")
    peft.PeftModel.from_pretrained(Oracle(base).model, adapter).merge_and_unload().save_pretrained(merged)
    options = {"quantization": quantization, "dtype": "bfloat16"}
    assert_same(reply(adapter, **options), reply(merged, **options), "float32")


def test_the_names_of_an_older_transformers(tuned_pixtral, tmp_path):
    def old(name):
        name = name.removeprefix("base_model.model.").removeprefix("model.")
        name = name.replace("language_model", "language_model.model").replace("lm_head", "language_model.lm_head")
        return f"base_model.model.{name}"

    folder = shutil.copytree(tuned_pixtral.folder, tmp_path / "old")
    rewrite(folder, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    assert any("language_model.model.layers" in name for name in load_file(folder / "adapter_model.safetensors"))
    tuned_pixtral.check(reply(folder, IMAGE), IMAGE)
    new_base = checkpoints.save_pixtral(tmp_path / "new", save_original_format=False)
    tuned_pixtral.check(reply(new_base, IMAGE, lora_modules=[f"old={folder}"]), IMAGE)


def test_a_base_in_mistrals_layout(tuned_pixtral, tiny_pixtral, tmp_path):
    base = save_mistral_layout(Oracle(tiny_pixtral).model, tiny_pixtral, tmp_path / "native")
    tuned_pixtral.check(reply(base, IMAGE, lora_modules=[f"tuned={tuned_pixtral.folder}"]), IMAGE)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_parameters": [*STACKS, "mlp.gate.weight"], "rank_pattern": {"experts.down_proj": 2}}),
        ("qwen3_vl_moe", {"target_parameters": STACKS}),
        ("qwen3_vl_moe", {"target_parameters": ["down_proj"]}),
        full_only("qwen3_vl_moe", {"target_parameters": STACKS[:1]}),
        full_only("qwen3_moe", {"modules_to_save": ["experts"]}),
        full_only("qwen3_5_moe", {"target_parameters": STACKS}),
        full_only("gemma4_moe", {"target_parameters": STACKS}),
    ],
)
def test_stacked_experts(saved, tmp_path, family, options):
    check(
        Tuned(
            saved(family),
            tmp_path,
            target_modules=r"model\.(language_model\.)?layers\.\d\.self_attn\.q_proj",
            **options,
        )
    )


def test_mixtrals_experts_as_each_version_of_peft_stores_them(tmp_path):
    base = checkpoints.save_text_model(tmp_path / "base", "mixtral", num_local_experts=4)
    tuned = Tuned(base, tmp_path / "adapter", target_modules=[], target_parameters=STACKS)
    check(tuned)
    stacked = load_file(Path(tuned.folder, "adapter_model.safetensors"))
    pairs = {
        name[: -len(".lora_A.weight")]: (a, stacked[name.replace("_A", "_B")])
        for name, a in stacked.items()
        if "_A" in name
    }

    swapped, one_by_one = {}, {}
    for module, (a, b) in pairs.items():
        a, b = a.unflatten(0, (4, -1)), b.unflatten(1, (-1, 4)).permute(2, 0, 1)  # by expert
        swapped |= {
            f"{module}.lora_A.weight": b.mT.flatten(0, 1),
            f"{module}.lora_B.weight": a.permute(2, 1, 0).flatten(1),
        }
        parts = ("w1", "w3") if module.endswith("base_layer") else ("w2",)
        experts = module.removesuffix(".base_layer").replace(".mlp.", ".block_sparse_moe.")
        for index in range(4):
            for part, rows in zip(parts, b[index].chunk(len(parts)), strict=True):
                one_by_one |= {
                    f"{experts}.{index}.{part}.lora_A.weight": a[index],
                    f"{experts}.{index}.{part}.lora_B.weight": rows,
                }
    for tensors in (swapped, one_by_one):
        rewrite(tuned.folder, lambda _, tensors=tensors: tensors)
        check(tuned)


def test_a_convolution_over_frames_and_a_fused_projection(tmp_path):
    base = qwen.save_qwen2_vl(tmp_path / "base")
    check(Tuned(base, tmp_path / "adapter", target_modules=["proj", "qkv", "mlp.0", "v_proj"], strength=0.02), IMAGE)


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_of_every_family(saved, tmp_path, family):
    check(Tuned(saved(family), tmp_path, strength=0.02), IMAGE if takes_images(saved(family)) else TEXT)


@pytest.mark.slow
@pytest.mark.families
def test_the_real_smolvlm_gives_pefts_tokens(tmp_path):
    options = {"r": 8, "use_dora": True, "modules_to_save": ["post_layernorm"], "strength": 0.02}
    folder = (trained := Tuned(checkpoints.SMOLVLM, tmp_path, **options)).folder
    assert json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"] == checkpoints.SMOLVLM
    chat = [user(Image.fromarray(data.astronaut()), "Describe this image.")]
    prompt, pixels = trained.inputs(chat, 512)
    greedy = {"input_ids": torch.tensor([prompt]), **pixels, "max_new_tokens": 32, "do_sample": False}
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints.SMOLVLM, dtype=torch.float32)
    untuned = model.generate(**greedy)[0].tolist()
    tuned = peft.PeftModel.from_pretrained(model, folder).generate(**greedy)[0].tolist()
    with LLM(folder, dtype="float32", max_image_edge=512, max_model_len=512) as llm:
        [output] = llm.chat(chat, traced(32, ignore_eos=False))
    assert [*output.prompt_token_ids, *output.outputs[0].token_ids] == tuned != untuned
    trained.check(output, chat, max_edge=512)
