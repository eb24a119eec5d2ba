"""FP8 weights and KV caches, against transformers on the dequantized values."""

from functools import cache

import pytest
import torch

from tests.support import fp8
from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.same import traced
from vlm import LLM, ConfigError

TEXT = [{"role": "user", "content": "Describe the weather in this picture, then compare the two images. " * 3}]
IMAGES = [user("Compare ", noise(33, 120, 1), noise(100, 70))]
DOWN = "model.layers.1.mlp.down_proj."
# Blocks of 24 by 40 are cut by heads, by MLP shards and by each matrix's edge.
SCHEMES = {
    "tensor": {"strategy": "tensor"},
    "channel": {"strategy": "channel"},
    "block": {"strategy": "block", "block_structure": [128, 128]},
    "small block": {"strategy": "block", "block_structure": [24, 40]},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def reply(folder, conversation=TEXT, **options):
    with LLM(folder, max_num_batched_tokens=29, **options) as llm:
        return llm.chat(conversation, traced(24))[0]


def by_channel(shape):
    return 1, shape[1]


@pytest.fixture(scope="module")
def compressed(tiny_pixtral, tmp_path_factory):
    @cache
    def saved(scheme):
        # One of the three fused projections is left unquantized in one layer. With small blocks, the tower is FP8 too.
        ignore = ["lm_head", "re:.*layers.2.self_attn.k_proj", *["re:.*vision_tower.*"] * (scheme != "small block")]
        return fp8.save_compressed(tiny_pixtral, tmp_path_factory.mktemp("fp8") / "model", ignore, **SCHEMES[scheme])

    return saved


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """No width is a multiple of a vector, whole or halved."""
    sizes = {"hidden_size": 88, "intermediate_size": 106, "query_heads": 32, "kv_heads": 8}
    folder = tmp_path_factory.mktemp("mixtral")
    source = save_text_model(folder / "wide", "mixtral", **sizes)
    return source, fp8.save_fp8_method(source, folder, by_channel, "weight_scale")[1]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in SCHEMES),
        ("small block", {"kernels": "reference"}),
        slow("channel", {"tensor_parallel_size": 2}),
        slow("block", {"tensor_parallel_size": 4}),
        slow("small block", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_compressed_tensors(compressed, scheme, options):
    folder, oracle = compressed(scheme)
    oracle.check(reply(folder, IMAGES, **options), IMAGES)


def test_the_tolerance_would_notice_the_unrounded_weights(compressed, tiny_pixtral):
    with pytest.raises(AssertionError, match="token"):
        compressed("channel")[1].check(reply(tiny_pixtral, IMAGES), IMAGES)


@pytest.fixture(scope="module", params=["llama", "phi3", "mixtral"])
def text_model(request, tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp(request.param), request.param, pad_token_id=0)


@pytest.mark.parametrize(
    ("block", "scale_name"), [(None, "weight_scale"), (None, "weight_scale_inv"), ([32, 32], "weight_scale_inv")]
)
def test_the_fp8_method(tmp_path, text_model, block, scale_name):
    folder, dequantized = fp8.save_fp8_method(
        text_model, tmp_path, lambda all_: block or all_, scale_name, weight_block_size=block
    )
    Oracle(dequantized).check(reply(folder, quantization="fp8"), TEXT)


def test_rounding_at_load_leaves_out_the_tower_and_the_vocabulary(tiny_pixtral, tmp_path):
    _, dequantized = fp8.save_fp8_method(
        tiny_pixtral, tmp_path, by_channel, "weight_scale", "language_model.*" + fp8.LAYERS
    )
    Oracle(dequantized).check(reply(tiny_pixtral, IMAGES, quantization="fp8"), IMAGES)


def test_weights_stay_in_eight_bits(tmp_path):
    source = save_text_model(tmp_path / "wide", hidden_size=256, intermediate_size=1024, dtype=torch.bfloat16)

    def held(folder, **options):
        with LLM(folder, kernels="native", **options) as llm:
            return sum(llm._frontend.engine.engine.limits.weight_bytes)

    stored, _ = fp8.save_fp8_method(
        source, tmp_path, lambda _: (128, 128), "weight_scale", weight_block_size=[128, 128]
    )
    assert max(held(stored), held(source, quantization="fp8")) < 0.56 * held(source)


@pytest.mark.parametrize("ranks", [1, slow(2), slow(3)])
def test_mixtral_rounded_at_load(mixtral, ranks):
    source, dequantized = mixtral
    Oracle(dequantized).check(reply(source, quantization="fp8", tensor_parallel_size=ranks), TEXT)


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_mixtral_with_an_fp8_cache_too(mixtral, ranks):
    source, dequantized = mixtral
    output = reply(source, quantization="fp8", kv_cache_dtype="fp8_e4m3", tensor_parallel_size=ranks)
    fp8.with_fp8_cache(Oracle(dequantized), lambda _: (1.0, 1.0)).check(output, TEXT, "fp8_cache")
    with pytest.raises(AssertionError, match="token"):
        Oracle(dequantized).check(output, TEXT, "fp8_cache")


@pytest.mark.parametrize(
    ("names", "scales", "options"),
    [
        (["k_scale", "v_scale"], (0.004, 0.003), {}),
        (["k_scale", "v_scale"], (0.004, 0.003), {"kernels": "reference"}),
        (["k_proj.output_scale", "v_proj.output_scale"], (0.004, 0.003), {}),
        (["k_proj.k_scale", "v_proj.v_scale"], (0.004, 0.003), {}),
        (["kv_scale"], (0.003, 0.003), {}),
        slow(["k_scale", "v_scale"], ([0.004, 0.002], [0.001, 0.003]), {"tensor_parallel_size": 3}),
    ],
    ids=str,
)
def test_the_cache_takes_the_checkpoints_scales(tiny_llama, tmp_path, names, scales, options):
    """These scales are so small that they clamp, which makes each one matter."""

    def scales_of(layer):
        return [torch.tensor(scale) * (1 + layer / 2) for scale in scales]

    def add(tensors):
        for layer in range(3):
            for name, scale in zip(names, scales_of(layer), strict=False):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = scale

    folder = fp8.edited(tiny_llama, tmp_path / "model", add)
    output = reply(folder, kv_cache_dtype="fp8", **options)
    fp8.with_fp8_cache(Oracle(tiny_llama), scales_of).check(output, TEXT, "fp8_cache")
    with pytest.raises(AssertionError, match="token"):
        fp8.with_fp8_cache(Oracle(tiny_llama), lambda _: (1.0, 1.0)).check(output, TEXT, "fp8_cache")
    Oracle(tiny_llama).check(reply(folder), TEXT)


def test_an_fp8_cache_holds_twice_the_tokens(tiny_llama):
    def tokens(**options):
        with LLM(tiny_llama, dtype="bfloat16", kv_cache_memory_bytes=6144 * 8, max_model_len="auto", **options) as llm:
            return llm._frontend.max_model_len

    # With AVX-512, a head of 16 is padded to 32.
    assert (tokens(), tokens(kv_cache_dtype="fp8")) in [(128, 256), (64, 128)]


@pytest.fixture(scope="module")
def fp8_llama(tiny_llama, tmp_path_factory):
    return fp8.save_fp8_method(tiny_llama, tmp_path_factory.mktemp("fp8_llama"), tuple, "weight_scale")[0]


def compressed_config(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("change", "quantization", "options", "cause"),
    [
        (lambda t: t.pop(DOWN + "weight_scale"), None, {}, f"no tensor {DOWN}weight_scale"),
        (lambda t: t.update({DOWN + "weight_scale": torch.ones(3, 2)}), None, {}, r"weight_scale has shape \[3, 2\]"),
        (lambda t: t[DOWN + "weight_scale"].fill_(torch.nan), None, {}, "down_proj.weight_scale holds a scale"),
        (lambda t: t.update({DOWN + "weight": t[DOWN + "weight"].half()}), None, {}, f"such as {DOWN}weight_scale"),
        (lambda t: t.update({DOWN + "weight": t[DOWN + "weight"].to(torch.float8_e5m2)}), None, {}, "F8_E5M2"),
        (
            lambda t: t.update({"model.layers.0.self_attn.k_scale": torch.tensor(0.0)}),
            None,
            {"kv_cache_dtype": "fp8"},
            "k_scale must hold 1 or 2 positive scales",
        ),
        (None, {"quant_method": "hqq"}, {}, "'hqq' is not supported; these are: fp8, compressed-tensors"),
        (None, compressed_config(type="int", num_bits=3), {}, "int3 weights is not supported"),
        (None, compressed_config(type="float", num_bits=8, symmetric=False), {}, "asymmetric float8"),
        (None, {"quant_method": "fp8", "weight_block_size": [0, 128]}, {}, "must be positive"),
        (None, {"quant_method": "fp8", "weight_block_size": 128}, {}, "quantization_config is not valid"),
        (None, None, {"quantization": "int8"}, "already in FP8"),
    ],
)
def test_refusals_name_the_cause(fp8_llama, tmp_path, change, quantization, options, cause):
    folder = fp8.edited(
        fp8_llama, tmp_path / "bad", change, quantization_config=quantization or {"quant_method": "fp8"}
    )
    with pytest.raises(ConfigError, match=cause):
        LLM(folder, **options)
