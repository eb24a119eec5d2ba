"""Dummy plans that a GPU runs at start, to compile its kernels and to show how much memory a step can take."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from msgspec.structs import replace
from PIL import Image

from vlm.config import EngineConfig
from vlm.engine.commands import NO_STATE, Features, NewSequence, Sample, Scoring, StepPlan
from vlm.engine.scheduler.budgets import HUGE_EDGE, most_logprobs, step_budgets, step_scores, tile_rows, tower_copies
from vlm.models.family import Family, VisionFamily
from vlm.sampling_params import SamplingParams

_SMALL_EDGE = 64
_GREEDY = SamplingParams(temperature=0)


def warmup_steps(config: EngineConfig, family: Family, length: int) -> Iterator[tuple[StepPlan, Sample]]:
    """The largest step, then ever smaller ones, since kernels choose their tiles by size. They use only block 0."""
    tokens, pixels = step_budgets(config, family, on_cpu=False)
    whole_image = family.decoder.bidirectional_tokens  # one may pass the budgets
    tokens = min(tokens + whole_image, config.max_num_seqs * length)
    edge, top = _largest_edge(config, family, length), most_logprobs(config, family)
    costly = SamplingParams(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=top)
    plan = _plan(config, tokens, min(tokens, config.max_num_seqs), length, costly)
    plan.scorings = [Scoring(0, 0, [0] * min(tokens, step_scores(config, family) + whole_image), top)]
    _add_tiles(plan, config, family, edge, pixels)
    sample = Sample({row: [b"\xff" * -(-family.decoder.vocab_size // 8)] for row in plan.sampling_rows})
    yield plan, sample
    if paused := _beside_a_paused_pass(plan, family, pixels // tower_copies(config)):
        yield paused, sample
        plan = replace(plan, encode=plan.encode + paused.encode)  # for the next step to evict
    while tokens := tokens // 2:
        previous, plan = plan, _plan(config, tokens, -(-tokens // length), length, _GREEDY)
        plan.evict = list({tile.key for tile in previous.encode})
        if (edge := edge // 2) >= _SMALL_EDGE:
            _add_tiles(plan, config, family, edge, 1)
        yield plan, Sample()


def _plan(config: EngineConfig, tokens: int, rows: int, length: int, params: SamplingParams) -> StepPlan:
    """Long prompts, then sequences of one token."""
    plan = StepPlan(
        batch_rows=list(range(rows)), starts=[0] * rows, token_ids=[0] * tokens, sampling_rows=list(range(rows))
    )
    plan.state_reads, plan.state_writes = [NO_STATE] * rows, [NO_STATE] * tokens
    for batch_row in plan.batch_rows:
        count = min(length, tokens - (rows - batch_row - 1))
        tokens -= count
        plan.counts.append(count)
        plan.new_sequences.append(NewSequence(batch_row, params, 0, 0, count, [0]))
        plan.new_blocks.append((batch_row, 0, [0] * -(-count // config.block_size)))
    return plan


def _beside_a_paused_pass(plan: StepPlan, family: Family, pixels: int) -> StepPlan | None:
    """The same step while the tower holds the activations of the plan's tile, if one so large would be paused."""
    if not (plan.encode and isinstance(family, VisionFamily) and family.tower.layers > 1):
        return None
    if (tile := plan.encode[0]).width * tile.height <= pixels:
        return None
    return replace(plan, encode=[replace(tile, key=b"paused")], pause_after=family.tower.layers - 1)


def _largest_edge(config: EngineConfig, family: Family, length: int) -> int:
    """Of a square image whose tile is as large as any that a prompt can hold; 0 if there are no images."""
    if not (rows := min(length, tile_rows(config, family, HUGE_EDGE))):
        return 0
    edge = HUGE_EDGE
    while edge > _SMALL_EDGE and tile_rows(config, family, edge // 2) >= rows:
        edge //= 2
    return edge


def _add_tiles(plan: StepPlan, config: EngineConfig, family: Family, edge: int, pixels: int) -> None:
    if not (edge and isinstance(family, VisionFamily)):
        return
    tile = family.geometry(config.max_image_edge).cut(Image.new("RGB", (edge, edge)))[0]
    rows, tokens = tile_rows(config, family, edge), len(plan.token_ids)
    # A chunk may end just inside its last tile.
    plan.encode = [tile] * min(-(-pixels // (tile.width * tile.height)), tokens // rows + 1)
    image_tokens = min(tokens, rows * len(plan.encode))
    # Features stay within one sequence.
    cuts = sorted({*range(0, image_tokens, rows), *(min(stop, image_tokens) for stop in accumulate(plan.counts))})
    plan.features = [Features(tile.key, 0, list(range(start, stop))) for start, stop in pairwise(cuts)]
