"""FP8 checkpoints in the published formats, each with a dequantized copy for transformers."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import Oracle

FP8 = torch.float8_e4m3fn
LAYERS = r"layers\.\d+\.(self_attn|mlp|block_sparse_moe\.experts)\..*(proj|w\d)\.weight"


def edited(source, folder, change=None, **config):
    """A copy of a checkpoint, after `change` has edited its tensors."""
    folder = Path(shutil.copytree(source, folder))
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def spread(scales, block, shape):
    """A scale for each element."""
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def quantized(matrix, block):
    """Values, the scale of each block, and what the two stand for."""
    bands = matrix.abs().split(block[0])
    scales = torch.tensor([[piece.max() for piece in band.split(block[1], 1)] for band in bands]) / 448
    values = (matrix / spread(scales, block, matrix.shape)).clamp(-448, 448).to(FP8)
    return values, scales, values.float() * spread(scales, block, matrix.shape)


def save_fp8_method(source, folder, block_of, scale_name, layers=LAYERS, **quantization):
    """As `quant_method: fp8`. `block_of` takes a matrix's shape. Returns the checkpoint and its dequantized copy."""
    dequantized = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(layers, name)]:
            tensors[name], scales, dequantized[name] = quantized(tensors[name], block_of(tensors[name].shape))
            module = name.removesuffix("weight")
            tensors[module + scale_name] = scales.reshape(()) if scales.numel() == 1 else scales
            tensors[module + "input_scale"] = torch.tensor(0.01)

    stored = edited(source, folder / "fp8", quantize, quantization_config={"quant_method": "fp8", **quantization})
    return stored, edited(source, folder / "dequantized", lambda tensors: tensors.update(dequantized))


def save_compressed(source, folder, ignore, **weights):
    """Written by the compressed-tensors library. Returns the checkpoint, and an oracle with its weights dequantized."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, oracle = Oracle(source).model, Oracle(source)
    activations = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    config = QuantizationConfig(config_groups={"group_0": group | {"input_activations": activations}}, ignore=ignore)
    apply_quantization_config(model, config)
    blocks = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            rows, columns = module.weight.shape
            block = weights.get("block_structure") or (1 if weights["strategy"] == "channel" else rows, columns)
            peaks = 448 * quantized(module.weight.data, block)[1].view_as(module.weight_scale)
            module.weight_scale.data.copy_(calculate_qparams(-peaks, peaks, module.quantization_scheme.weights)[0])
            blocks[name] = block
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    for name, block in blocks.items():
        module = model.get_submodule(name)
        assert module.weight.dtype == FP8
        scales = spread(module.weight_scale.data.view(len(module.weight_scale), -1), block, module.weight.shape)
        oracle.model.get_submodule(name).weight.data = module.weight.data.float() * scales
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder, oracle


def with_fp8_cache(oracle, scales_of):
    """Make the oracle attend to rounded keys and values. `scales_of(layer)` gives their two scales."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def attend(module, query, key, value, *rest, **options):
        scales = [torch.as_tensor(scale).view(-1, 1, 1) for scale in scales_of(module.layer_idx)]
        rounded = [(x / s).clamp(-448, 448).to(FP8).float() * s for x, s in zip((key, value), scales, strict=True)]
        return sdpa_attention_forward(module, query, *rounded, *rest, **options)

    name = f"fp8_cache_{id(oracle)}"
    transformers.AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    oracle.model.set_attn_implementation(name)
    return oracle
