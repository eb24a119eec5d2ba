"""Time one part on one GPU, with dummy weights and no network. scripts/gpu.py runs them all.

python -m benchmarks.gpu_bench PART [--out FOLDER] [--smoke]
"""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks import dummy_models, gpu_kernels, gpu_model
from benchmarks.dummy_models import PIXTRAL
from benchmarks.gpu_timing import limits_of
from benchmarks.interpreter import patch_interpreter

# Each fits in 80 GB.
ENGINES = {
    **{f"pixtral-{form}": (PIXTRAL, form) for form in gpu_model.BYTES_PER_WEIGHT},
    "qwen3-vl": ("Qwen3-VL-8B", "bf16"),
    "qwen3-vl-experts": ("Qwen3-VL-30B-A3B", "fp8"),
    "qwen2-vl": ("Qwen2-VL-7B", "bf16"),
    "qwen2.5-vl": ("Qwen2.5-VL-7B", "bf16"),
    "qwen3.5": ("Qwen3.5-9B", "bf16"),
    "qwen3.5-experts": ("Qwen3.5-35B-A3B", "awq"),
    "gemma3": ("gemma-3-12b", "bf16"),
    "gemma4": ("gemma-4-E4B", "bf16"),
    "gemma4-experts": ("gemma-4-26B-A4B", "bf16"),
    "lighton-ocr": ("LightOnOCR-2-1B", "bf16"),
}
PARTS = ("operations", "tower", *ENGINES)
SMOKE = gpu_model.Load("tiny", 32, 2, 2, requests=1, image_sizes=((480, 360),), image_edge=32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--out", type=Path, help="keep a model's rates here, to compare other formats with bfloat16")
    parser.add_argument("--smoke", action="store_true", help="check this program at tiny sizes, on the CPU")
    args = parser.parse_args()
    if args.smoke:
        os.environ["TRITON_INTERPRET"] = "1"
        patch_interpreter()
        device, load, batch, context = torch.device("cpu"), SMOKE, 4, 16
        print("SMOKE RUN on Triton's interpreter, at tiny sizes: every number below is meaningless.")
    elif torch.cuda.is_available():
        device, load, batch, context = torch.device("cuda", 0), gpu_model.Load(), 64, 4096
        print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}, dummy weights")
    else:
        sys.exit("PyTorch sees no CUDA device")

    limits = limits_of(device)
    torch.cuda.empty_cache()
    for limit in limits:
        print(f"Limits as {limit.source}: {limit.bandwidth / 1e12:.2f} TB/s, {limit.flops / 1e12:.0f} bf16 TFLOP/s")
    if args.part == "operations":
        gpu_kernels.report(
            device, dummy_models.sized(PIXTRAL, load.scale).config["text_config"], batch, context, limits[0]
        )
    elif args.part == "tower":
        gpu_model.report_tower(device, load, limits)
    else:
        gpu_model.report_engine(device, load, limits, *ENGINES[args.part], args.out)


if __name__ == "__main__":
    main()
