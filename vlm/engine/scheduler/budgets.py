"""The limits that the scheduler works within, chosen from the options, the model and what the ranks report."""

import sys
from collections import Counter
from dataclasses import dataclass

from vlm.config import EngineConfig
from vlm.engine.commands import Loaded, Pools
from vlm.engine.scheduler.pools import PoolSizer, most_running
from vlm.errors import ConfigError
from vlm.media.geometry import Slots
from vlm.models.family import Family, VisionFamily

_GIB = 2**30
# A CPU's memory is shared with other programs. The pool has address space for busy moments, or for one full
# context, and touches it only when used. New sequences take released blocks once more than a few are cached.
_CPU_POOL_BYTES = 8 * _GIB
_CPU_IDLE_TOKENS = 4096
_CPU_IDLE_STATES = 16  # a request leaves up to five
_STEP_LOGPROBS = 2**24  # prompt logprobs in one step; a device holds them all, 16 bytes each, until it ends
# Tokens of the sequences that one step admits, cached or not. Each costs the driver and the ranks some bookkeeping.
_STEP_ADMISSIONS = 2**18
_LEAST_DECODE_ROWS = 32  # so that a small max_num_seqs leaves room for drafts
HUGE_EDGE = 2**14  # in pixels; every family shrinks such an image


@dataclass(frozen=True)
class Budgets:
    batch_rows: int  # sequences that may run at once
    step_tokens: int
    step_pixels: int  # of the tiles that one step encodes
    encoder_rows: int  # the size of the encoder cache
    blocks: int  # the size of the KV pool
    idle_blocks: int  # released blocks that stay cached while the pool has untouched ones
    block_size: int
    prefix_caching: bool
    stages: int = 1
    step_scores: int = sys.maxsize  # prompt tokens whose logprobs one step may compute
    step_admissions: int = _STEP_ADMISSIONS
    tile_pixels: int = sys.maxsize  # of the largest tile that the ranks have the memory to encode
    tower_layers: int = 0
    attention_pixels: int = sys.maxsize  # of a tile whose attention costs as much as its products
    tower_copies: int = 1  # that share `step_pixels`
    window: int = 0  # of the layers that give blocks back
    window_blocks: int = 0
    states: int = 0  # slots of recurrent state
    idle_states: int = sys.maxsize
    bidirectional_tokens: int = 0  # as in DecoderConfig

    @property
    def pools(self) -> Pools:
        return Pools(self.blocks, self.window_blocks, self.states)

    def step_layers(self, pixels: int) -> int:
        """How many layers over a tile of this size cost as much as a whole pass over one that just fits the budget."""
        fits, attention = self.step_pixels // self.tower_copies, self.attention_pixels
        return max(1, self.tower_layers * fits * (fits + attention) // (pixels * (pixels + attention)))


def choose_budgets(config: EngineConfig, family: Family, ranks: list[Loaded]) -> tuple[Budgets, int]:
    """The scheduler's budgets, and `max_model_len`."""
    on_cpu, decoder = ranks[0].device_type == "cpu", family.decoder
    default_cache_gb = 0.03 if on_cpu else 1
    encoder_bytes = int(_GIB * (default_cache_gb if config.mm_encoder_cache_gb is None else config.mm_encoder_cache_gb))
    step_tokens, step_pixels = step_budgets(config, family, on_cpu=on_cpu)
    frugal = on_cpu and not (config.num_gpu_blocks_override or config.kv_cache_memory_bytes)
    chunk = max(step_tokens, decoder.bidirectional_tokens)
    reports = [rank.report for rank in ranks]
    sizer = PoolSizer(reports, config.block_size, longest_length(config, family), decoder.window, chunk)

    if blocks := config.num_gpu_blocks_override:
        sequences = sizer.sequences_in(blocks)
    else:
        rooms = _rooms(config, family, ranks, encoder_bytes)
        sequences = sizer.sequences_that_fit(rooms)
        if frugal:
            modest = sizer.sequences_that_fit([_CPU_POOL_BYTES] * len(ranks), with_context=False)
            sequences = min(sequences, modest, config.max_num_seqs + _LEAST_DECODE_ROWS)
        blocks = sizer.blocks_that_fit(rooms, sequences)
    length = _max_model_len(config, family, blocks)
    idle_blocks = blocks
    if frugal:
        one_context = -(-length // config.block_size)
        idle_blocks = _CPU_IDLE_TOKENS // config.block_size
        all_rows_full = config.max_num_seqs * one_context + idle_blocks
        block_bytes = max(1, *(report.block_bytes for report in reports))
        blocks = min(blocks, all_rows_full, max(one_context, _CPU_POOL_BYTES // block_bytes))

    pools, tower = sizer.pools(blocks, sequences), family.tower if isinstance(family, VisionFamily) else None
    budgets = Budgets(
        batch_rows=most_running(config.max_num_seqs, pools),
        step_tokens=step_tokens,
        step_pixels=step_pixels,
        encoder_rows=encoder_bytes // max(1, reports[0].feature_bytes),
        blocks=blocks,
        idle_blocks=idle_blocks,
        block_size=config.block_size,
        prefix_caching=config.enable_prefix_caching,
        stages=config.pipeline_parallel_size,
        step_scores=step_scores(config, family),
        tile_pixels=_tile_pixels(family, ranks) if on_cpu else sys.maxsize,  # a GPU's warm-up encodes the largest
        tower_layers=tower.layers if tower else 0,
        attention_pixels=(2 * tower.width + tower.mlp_width) * tower.patch_edge**2 if tower else 0,
        tower_copies=tower_copies(config),
        window=decoder.window or 0,
        window_blocks=pools.window_blocks,
        states=pools.states,
        idle_states=_CPU_IDLE_STATES if frugal else pools.states,
        bidirectional_tokens=decoder.bidirectional_tokens,
    )
    return budgets, length


def step_budgets(config: EngineConfig, family: Family, *, on_cpu: bool) -> tuple[int, int]:
    """The tokens and the pixels of one step."""
    tokens, patches = (512, 1024) if on_cpu else (8192, 16384)
    patches *= tower_copies(config)  # a tile for each
    if on_cpu and config.pipeline_parallel_size > 1:
        tokens = 96  # still near peak on a CPU, and short enough that stages overlap in prefill
    patch_pixels = family.tower.patch_edge**2 if isinstance(family, VisionFamily) else 0
    return config.max_num_batched_tokens or tokens, patches * patch_pixels


def tower_copies(config: EngineConfig) -> int:
    return config.tensor_parallel_size if config.mm_encoder_tp_mode == "data" else 1


def decode_rows(config: EngineConfig) -> int:
    """The most tokens of a decode step, drafts included."""
    return max(config.max_num_seqs, _LEAST_DECODE_ROWS if config.speculation else 1)


def step_scores(config: EngineConfig, family: Family) -> int:
    """How many prompt tokens one step may score."""
    return _STEP_LOGPROBS // (1 + most_logprobs(config, family))


def most_logprobs(config: EngineConfig, family: Family) -> int:
    """How many top logprobs a request may ask for."""
    vocab_size = family.decoder.vocab_size
    return vocab_size if config.max_logprobs == -1 else min(config.max_logprobs, vocab_size)


def wanted_length(config: EngineConfig, family: Family) -> int | None:
    """The longest sequence that was asked for, or None for the longest that fits."""
    if isinstance(config.max_model_len, str) or config.max_model_len == -1:
        return None
    positions = family.decoder.max_positions
    length = config.max_model_len or positions
    if length > positions:
        raise ConfigError(f"max_model_len is {length}, but the model has only {positions} positions")
    return length


def longest_length(config: EngineConfig, family: Family) -> int:
    """A bound on `max_model_len` that holds before the pool is sized."""
    return wanted_length(config, family) or family.decoder.max_positions


def tile_rows(config: EngineConfig, family: Family, edge: int) -> int:
    """The encoder's rows for the largest tile of a square image. No tile of a video has more."""
    if not isinstance(family, VisionFamily) or not (config.max_images or (config.max_videos and family.takes_video)):
        return 0
    rows: Counter[int] = Counter()
    for piece in family.geometry(config.max_image_edge).layout(edge, edge):
        if isinstance(piece, Slots):
            rows[piece.tile] += piece.count
    return max(rows.values())


def _tile_pixels(family: Family, ranks: list[Loaded]) -> int:
    """The largest tile whose float32 activations fit in what each CPU rank had free after loading."""
    if not isinstance(family, VisionFamily):
        return sys.maxsize
    tower = family.tower

    def patches(rank: Loaded) -> int:
        # The residual and its copies are whole on each rank. The heads and the MLP's columns are shared out.
        shared_out = (4 * tower.width + tower.mlp_width) * rank.report.tower_heads // tower.head_count
        return max(0, rank.free_bytes) // (4 * (9 * tower.width + shared_out))

    fits = [patches(rank) * tower.patch_edge**2 for rank in ranks if rank.report.feature_bytes]
    return min(fits, default=sys.maxsize)


def _rooms(config: EngineConfig, family: Family, ranks: list[Loaded], encoder_bytes: int) -> list[int]:
    """The bytes that each rank has for its pools, beside the encoder cache if it has a tower."""
    if config.kv_cache_memory_bytes:
        return [config.kv_cache_memory_bytes] * len(ranks)
    # The encoder cache lets one tile in, however large.
    rows = min(tile_rows(config, family, HUGE_EDGE), longest_length(config, family))
    reserved = max(encoder_bytes, rows * ranks[0].report.feature_bytes)
    return [rank.free_bytes - (reserved if rank.report.feature_bytes else 0) for rank in ranks]


def _max_model_len(config: EngineConfig, family: Family, blocks: int) -> int:
    fits = blocks * config.block_size
    if fits < 2:
        raise ConfigError("there is no memory for a KV cache; free some, or raise kv_cache_memory_bytes")
    length = wanted_length(config, family) or min(family.decoder.max_positions, fits)
    if length > fits:
        raise ConfigError(
            f"a sequence of {length} tokens does not fit in the KV cache, which holds {fits}; "
            f"set max_model_len to {fits} or less, or to auto. `vlm plan` finds a layout with more room"
        )
    return length
