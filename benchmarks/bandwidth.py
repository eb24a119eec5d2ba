"""A CPU server's decode speed as a share of the rate at which memory is read."""

from statistics import median
from typing import NamedTuple

import torch
from cpu_kernels import rate_probe

from vlm.bench import WORKLOADS, Load, Server, run_round
from vlm.config import EngineConfig
from vlm.engine.capacity.planner import _MetaKernels, measure_rank
from vlm.kernels import select_kernels
from vlm.models import family_of, resolve_model
from vlm.models.dummy import DummyTensors
from vlm.parallel.group import Group
from vlm.parallel.layers import VocabParallelEmbedding
from vlm.parallel.loader import Loader


class WeightBytes(NamedTuple):
    held: int
    step: int  # what a decode step reads: neither the tower nor an untied embedding


def weight_bytes(config: EngineConfig) -> WeightBytes:
    """For a dense model on one rank, from its shapes."""
    spec = resolve_model(config)
    family, source = family_of(spec), DummyTensors(spec, "meta")
    kernels = select_kernels(torch.device("cpu"), getattr(torch, spec.dtype), "native")
    held = measure_rank(config, spec, source, kernels, 0).weight_bytes
    idle = Loader(source, _MetaKernels(kernels), Group(), rounding=spec.rounding)
    family.load_encoder(idle.unquantized("fp8").in_eight_bits())
    if not family.decoder.tied:
        VocabParallelEmbedding(idle.at("embed_tokens"), family.decoder.vocab_size, family.decoder.width)
    return WeightBytes(held, held - idle.held_bytes)


def print_share(server: Server, step_bytes: int, tokens: int, rounds: int) -> None:
    """A shared machine's bandwidth changes by the second, so each reply is set against probes on both sides of it."""
    probe = rate_probe()
    reads, speeds = [probe().bytes], []
    for _ in range(rounds):
        speeds.append(1 / run_round(server, WORKLOADS["text"], Load(tokens)).time_per_token_s)
        reads.append(probe().bytes)
    shares = [speed * step_bytes / ((reads[i] + reads[i + 1]) / 2) for i, speed in enumerate(speeds)]
    print(f"Decode: {median(speeds):.3g} tokens/s ({min(speeds):.3g}-{max(speeds):.3g}) of {step_bytes / 1e6:.0f} MB")
    print(f"Memory is read at {median(reads) / 1e9:.1f} GB/s ({min(reads) / 1e9:.1f}-{max(reads) / 1e9:.1f})")
    print(f"Share of bandwidth: {median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})", flush=True)
