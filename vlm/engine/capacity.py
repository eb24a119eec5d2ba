"""What a layout holds, in words."""

from vlm.config import EngineConfig
from vlm.engine.plan import Loaded
from vlm.engine.scheduler import Budgets
from vlm.models.spec import ModelSpec


def summary(config: EngineConfig, spec: ModelSpec, ranks: list[Loaded], budgets: Budgets, length: int) -> str:
    mebibytes = ", ".join(f"{rank.report.weight_bytes / 2**20:.0f}" for rank in ranks)
    return (
        f"Kernels: {ranks[0].kernels}. Weights per rank: {mebibytes} MiB. "
        f"KV cache: {budgets.blocks * budgets.block_size:,} tokens in {spec.dtype}, {length:,} per sequence."
    )
