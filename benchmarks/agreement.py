"""How far each number format strays from transformers in float32, on replies about real photos.

    python benchmarks/agreement.py [FORMAT ...]

Every format is fed the same greedy replies, a token at a time in our engine, and is compared before each token.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from skimage import data
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vlm import LLM, SamplingParams
from vlm.kernels.cpu import CpuKernels

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE = 512
PHOTOS = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "hubble_deep_field", "moon", "page", "brick")
QUESTION = "Describe this image in detail."
OUR_FORMATS: dict[str, dict[str, str]] = {
    "default": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}
FORMATS = [*OUR_FORMATS, "transformers-bfloat16"]


@dataclass(frozen=True)
class Example:
    photo: Image.Image
    prompt: list[int]
    reply: list[int]


def conversation(photo: Image.Image) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [{"type": "image_pil", "image_pil": photo}, {"type": "text", "text": QUESTION}]}
    ]


def examples(tokens: int) -> Iterator[Example]:
    with LLM(MODEL, dtype="float32", device="cpu", max_image_edge=EDGE) as llm:
        photos = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOS]
        outputs = llm.chat(list(map(conversation, photos)), SamplingParams(temperature=0, max_tokens=tokens))
    for photo, output in zip(photos, outputs, strict=True):
        yield Example(photo, list(output.prompt_token_ids), list(output.outputs[0].token_ids))


def our_logits(cases: Sequence[Example], model: str = MODEL, edge: int = EDGE, **options: str) -> Tensor:
    """Stands in for the sampler, which sees all the logits and decides the next input."""
    rows, forced = [], (token for case in cases for token in case.reply)

    def sample(logits: Tensor, _: object) -> Tensor:
        rows.append(logits.clone())
        return torch.tensor([next(forced)])

    llm = LLM(model, device="cpu", kernels="native", max_image_edge=edge, speculation=False, **options)
    with llm, mock.patch.object(CpuKernels, "sample", side_effect=sample):
        for case in cases:
            llm.chat(conversation(case.photo), SamplingParams(max_tokens=len(case.reply), ignore_eos=True), False)
    return torch.cat(rows)


class WideProducts(TorchFunctionMode):
    """Products summed in float32 and rounded once, as bfloat16 hardware does. Without it PyTorch takes far longer."""

    def __torch_function__(self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None) -> Any:
        if func not in (functional.linear, functional.conv2d, functional.scaled_dot_product_attention):
            return func(*args, **kwargs or {})

        def widen(x: object) -> object:
            return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x

        return func(*map(widen, args), **{name: widen(x) for name, x in (kwargs or {}).items()}).to(args[0].dtype)


@torch.no_grad()
def transformers_logits(cases: Sequence[Example], dtype: torch.dtype) -> Tensor:
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).eval()
    images = transformers.Idefics3Processor.from_pretrained(MODEL).image_processor
    rows = []
    for case in cases:
        pixels = images([case.photo], size={"longest_edge": EDGE}, return_tensors="pt")
        with WideProducts():
            logits = model(input_ids=torch.tensor([case.prompt + case.reply[:-1]]), **pixels).logits
        rows.append(logits[0, -len(case.reply) :].float())
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=f"any of {', '.join(FORMATS)}")
    parser.add_argument("--tokens", type=int, default=128, help="the most in each reply")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(FORMATS):
        parser.error(f"unknown formats: {', '.join(sorted(unknown))}")

    cases = list(examples(args.tokens))
    exact = transformers_logits(cases, torch.float32).log_softmax(1)
    print(f"{len(exact)} tokens about {len(cases)} photos\n\n{'':24}{'top-1':>8}{'mean KL':>10}")
    for name in args.formats:
        ours = name in OUR_FORMATS
        logits = our_logits(cases, **OUR_FORMATS[name]) if ours else transformers_logits(cases, torch.bfloat16)
        agreement = (logits.argmax(1) == exact.argmax(1)).float().mean()
        divergence = (exact.exp() * (exact - logits.log_softmax(1))).sum(1).mean()
        print(f"{name:24}{agreement:8.1%}{divergence:10.1e}", flush=True)


if __name__ == "__main__":
    main()
