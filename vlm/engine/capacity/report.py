"""What a layout holds, as data and as the table that both `vlm plan` and the start-up log show."""

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import Loaded
from vlm.engine.scheduler.budgets import Budgets


class RankShare(msgspec.Struct, frozen=True):
    rank: int
    stage: int
    layers: tuple[int, int]  # the first, and one past the last
    query_heads: int
    kv_heads: int
    tower_heads: int
    weight_bytes: int
    kv_bytes: int


class Capacity(msgspec.Struct, frozen=True):
    """The ranks, blocks and tokens are one replica's."""

    ranks: list[RankShare]
    dtype: str  # of the KV cache
    blocks: int
    block_size: int
    tokens: int
    max_model_len: int
    requests_per_replica: int  # of full length, at once
    replicas: int
    requests: int

    @classmethod
    def of(cls, config: EngineConfig, spec: ModelSpec, ranks: list[Loaded], blocks: int, length: int) -> "Capacity":
        shares = [
            RankShare(
                rank=rank,
                stage=report.stage,
                layers=report.layers,
                query_heads=report.query_heads,
                kv_heads=report.kv_heads,
                tower_heads=report.tower_heads,
                weight_bytes=report.weight_bytes,
                kv_bytes=blocks * report.block_bytes,
            )
            for rank, report in enumerate(loaded.report for loaded in ranks)
        ]
        requests = min(config.max_num_seqs, blocks // -(-length // config.block_size))
        return cls(
            ranks=shares,
            dtype=spec.dtype if config.kv_cache_dtype == "auto" else "fp8_e4m3",
            blocks=blocks,
            block_size=config.block_size,
            tokens=blocks * config.block_size,
            max_model_len=length,
            requests_per_replica=requests,
            replicas=config.data_parallel_size,
            requests=requests * config.data_parallel_size,
        )

    def table(self) -> str:
        rows = [("Rank", "Stage", "Layers", "Query heads", "KV heads", "Tower heads", "Weights", "KV cache")]
        rows += [
            (
                str(share.rank),
                str(share.stage),
                f"{share.layers[0]}-{share.layers[1] - 1}",
                str(share.query_heads),
                str(share.kv_heads),
                str(share.tower_heads),
                size_text(share.weight_bytes),
                size_text(share.kv_bytes),
            )
            for share in self.ranks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        in_all = f" per replica, {self.requests:,} over {self.replicas} replicas" if self.replicas > 1 else ""
        lines.append(
            f"KV cache: {self.tokens:,} tokens in {self.dtype}, as {self.blocks:,} blocks of {self.block_size}."
        )
        lines.append(f"Requests of {self.max_model_len:,} tokens at once: {self.requests_per_replica:,}{in_all}.")
        return "\n".join(lines)


def summary(config: EngineConfig, spec: ModelSpec, ranks: list[Loaded], budgets: Budgets, length: int) -> str:
    """For the start-up log."""
    return f"Kernels: {ranks[0].kernels}.\n{Capacity.of(config, spec, ranks, budgets.blocks, length).table()}"


def size_text(size: int) -> str:
    unit, power = ("GiB", 30) if size >= 2**30 else ("MiB", 20) if size >= 2**20 else ("KiB", 10)
    return f"{size / 2**power:.2f} {unit}"
