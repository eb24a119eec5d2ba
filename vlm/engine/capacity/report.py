"""What a layout holds, as data and as the table that both `vlm plan` and the start-up log show."""

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.commands import Loaded, Pools
from vlm.engine.scheduler.budgets import Budgets
from vlm.engine.scheduler.pools import most_running, window_peak
from vlm.models import family_of


class RankShare(msgspec.Struct, frozen=True, omit_defaults=True):
    rank: int
    stage: int
    layers: tuple[int, int]  # the first, and one past the last
    query_heads: int
    kv_heads: int
    tower_heads: int
    weight_bytes: int
    kv_bytes: int
    state_bytes: int = 0  # of recurrent layers


class Capacity(msgspec.Struct, frozen=True, omit_defaults=True):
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
    window: int | None = None  # of the layers that give blocks back
    window_blocks: int = 0
    states: int = 0  # slots of recurrent state
    sequences_with_state: int = 0  # how many may run at once, of any length

    @classmethod
    def of(cls, config: EngineConfig, spec: ModelSpec, ranks: list[Loaded], pools: Pools, length: int) -> "Capacity":
        blocks, window = pools.blocks, family_of(spec).decoder.window
        shares = [
            RankShare(
                rank=rank,
                stage=report.stage,
                layers=report.layers,
                query_heads=report.query_heads,
                kv_heads=report.kv_heads,
                tower_heads=report.tower_heads,
                weight_bytes=report.weight_bytes,
                kv_bytes=report.bytes_of(pools._replace(states=0)),
                state_bytes=pools.states * report.state_bytes,
            )
            for rank, report in enumerate(loaded.report for loaded in ranks)
        ]
        running, context = most_running(config.max_num_seqs, pools), -(-length // config.block_size)
        requests = min(running, blocks // context)
        if window:
            requests = min(requests, pools.window_blocks // min(context, window_peak(window, 1, config.block_size)))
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
            window=window,
            window_blocks=pools.window_blocks,
            states=pools.states,
            sequences_with_state=running if pools.states else 0,
        )

    def table(self) -> str:
        table: list[tuple[str, ...]] = [
            ("Rank", "Stage", "Layers", "Query heads", "KV heads", "Tower heads", "Weights", "KV cache")
        ]
        table += [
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
        if self.states:
            column = ["States", *(size_text(share.state_bytes) for share in self.ranks)]
            table = [(*row, cell) for row, cell in zip(table, column, strict=True)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in table]
        in_all = f" per replica, {self.requests:,} over {self.replicas} replicas" if self.replicas > 1 else ""
        lines.append(
            f"KV cache: {self.tokens:,} tokens in {self.dtype}, as {self.blocks:,} blocks of {self.block_size}."
        )
        if self.window_blocks:
            tokens = self.window_blocks * self.block_size
            lines.append(f"Layers that see only the last {self.window:,} tokens have room for {tokens:,}.")
        if self.states:
            lines.append(
                f"Recurrent states: {self.states:,}, for up to {self.sequences_with_state:,} sequences at once."
            )
        lines.append(f"Requests of {self.max_model_len:,} tokens at once: {self.requests_per_replica:,}{in_all}.")
        return "\n".join(lines)


def summary(config: EngineConfig, spec: ModelSpec, ranks: list[Loaded], budgets: Budgets, length: int) -> str:
    """For the start-up log."""
    return f"Kernels: {ranks[0].kernels}.\n{Capacity.of(config, spec, ranks, budgets.pools, length).table()}"


def size_text(size: int) -> str:
    unit, power = ("GiB", 30) if size >= 2**30 else ("MiB", 20) if size >= 2**20 else ("KiB", 10)
    return f"{size / 2**power:.2f} {unit}"
