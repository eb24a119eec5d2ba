"""What rounding activations to FP8 does to a real model's answer, emulated in transformers on a CPU.

python benchmarks/fp8_activations.py
"""

import difflib
from functools import partial

import torch
import transformers
from torch import Tensor

from vlm.kernels import FP8, FP8_LARGEST

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = difflib.SequenceMatcher.__doc__ + difflib.Differ.__doc__  # prose and code that every Python has
TOKENS = 1024


def rounded(x: Tensor, like: Tensor) -> Tensor:
    """With the scale that each row of `like` has."""
    scales = like.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_LARGEST
    return (x / scales).clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).float() * scales


# From a rank's columns and the whole row to what is multiplied.
INPUTS = {
    "not rounded": lambda mine, row: mine,
    "rounded, each rank with its own scale": lambda mine, row: rounded(mine, mine),
    "rounded, with one scale for all ranks": rounded,
}


def product(weight: Tensor, ranks: int, prepare, x: Tensor) -> Tensor:
    return sum(prepare(mine, x) @ part.T for mine, part in zip(x.chunk(ranks, -1), weight.chunk(ranks, 1), strict=True))


def difference(first: Tensor, second: Tensor) -> str:
    same = (first.argmax(-1) == second.argmax(-1)).float().mean()
    return f"{same:.1%}, {(first.exp() * (first - second)).sum(-1).mean():.2g}"


@torch.inference_mode()
def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    linears = {name: layer for name, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)}

    def logprobs(prepare, ranks: int) -> Tensor:
        for name, layer in linears.items():
            cuts = ranks if name.endswith(("o_proj", "down_proj")) else 1
            layer.forward = partial(product, rounded(layer.weight, layer.weight), cuts, prepare)
        return model(ids).logits[0].log_softmax(-1)

    exact = logprobs(INPUTS["not rounded"], 1)
    print(f"Top-1 agreement and mean KL over {ids.shape[1]} tokens, with FP8 weights")
    print("| Inputs | Against unrounded inputs | One rank against two |\n|---|---|---|")
    for label, prepare in INPUTS.items():
        one, two = logprobs(prepare, 1), logprobs(prepare, 2)
        print(f"| {label} | {difference(exact, one)} | {difference(one, two)} |")


if __name__ == "__main__":
    main()
