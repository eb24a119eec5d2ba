"""Time the Triton kernels and Pixtral-12B on one GPU, with dummy weights and no network.

python -m benchmarks.gpu_bench [kernels] [tower] [bf16] [fp8] [int4] [--smoke]
"""

import argparse
import multiprocessing
import os
import sys
from functools import partial

import torch

from benchmarks import gpu_kernels, gpu_model, pixtral_12b
from benchmarks.gpu_timing import limits_of

PARTS = ("kernels", "tower", "bf16", "fp8", "int4")
_TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
SMOKE = gpu_model.Load(
    pixtral_12b.resized(_TINY | {"num_key_value_heads": 1, "head_dim": 64, "vocab_size": 1280}, _TINY),
    prefill_tokens=32,
    question_tokens=2,
    reply_tokens=2,
    requests=2,
    image_edge=32,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--smoke", action="store_true", help="check this program at tiny sizes, on the CPU")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {min(unknown)}")
    if args.smoke:
        os.environ["TRITON_INTERPRET"] = "1"
        device, load, batch, context = torch.device("cpu"), SMOKE, 4, 16
        print("SMOKE RUN on Triton's interpreter, at tiny sizes: every number below is meaningless.")
    elif torch.cuda.is_available():
        device, load, batch, context = torch.device("cuda", 0), gpu_model.Load(pixtral_12b.CONFIG), 64, 4096
        print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}, Pixtral-12B with dummy weights")
    else:
        sys.exit("PyTorch sees no CUDA device")

    limits = limits_of(device)
    torch.cuda.empty_cache()
    for limit in limits:
        print(f"Limits as {limit.source}: {limit.bandwidth / 1e12:.2f} TB/s, {limit.flops / 1e12:.0f} bf16 TFLOP/s")
    print(f"Requests: {load.requests} at once; an image and {load.question_tokens} tokens in, {load.reply_tokens} out")
    reports = {
        "kernels": partial(gpu_kernels.report, device, load.config["text_config"], batch, context, limits[0]),
        "tower": partial(gpu_model.report_tower, device, load, limits),
        **{form: partial(gpu_model.report_engine, device, load, limits, form) for form in gpu_model.BYTES_PER_WEIGHT},
    }
    parts, failed = [part for part in PARTS if part in (args.parts or PARTS)], []
    for part in parts:
        if part == next((other for other in parts if other != "kernels"), None):
            print("\n| Model | Measured | Target on one H100 |\n|---|---|---|")
        sys.stdout.flush()
        # Each part gets the whole of the device's memory, and one that fails does not stop the rest.
        process = multiprocessing.get_context("spawn").Process(target=reports[part])
        process.start()
        process.join()
        failed += [part] if process.exitcode else []
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
