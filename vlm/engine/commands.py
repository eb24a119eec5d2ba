"""What the driver tells its ranks, and what they answer.

At the start: `Load` -> `Loaded`, then `Allocate` -> `Allocated`. For each step: `StepPlan`, then `Sample` ->
`StepResult`.
"""

from typing import NamedTuple

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.messages import TokenLogprobs
from vlm.models.family import PlacedTile
from vlm.prompt import Tile
from vlm.sampling_params import SamplingParams

# In place of a token id: the token that this sequence's previous step sampled, which the driver has not yet seen.
LAST_SAMPLED = -1
NO_STATE = -1  # in place of a slot of recurrent state


class Pools(NamedTuple):
    """The size of each pool. Every stage has its own layers' part of each block and each state."""

    blocks: int  # of the layers that keep KV for every token
    window_blocks: int = 0  # of those that give theirs back
    states: int = 0  # of recurrent layers


class Placement(msgspec.Struct, frozen=True):
    """Where a rank runs."""

    rendezvous: str  # where the ranks find each other: a file, or tcp://host:port of a store
    device_index: int
    local_ranks: int  # ranks that share its machine's cores and memory, itself included


class Load(msgspec.Struct, tag=True):
    config: EngineConfig
    spec: ModelSpec
    rank: int
    placement: Placement


class RankReport(msgspec.Struct, frozen=True):
    """A rank's share of the model."""

    stage: int
    layers: tuple[int, int]  # the first, and one past the last
    query_heads: int
    kv_heads: int
    tower_heads: int
    weight_bytes: int
    block_bytes: int  # one KV block, over the rank's layers that keep every token
    feature_bytes: int  # one row of encoder output; 0 on a rank that holds none
    window_block_bytes: int = 0
    state_bytes: int = 0

    def bytes_of(self, pools: Pools) -> int:
        kv_bytes = pools.blocks * self.block_bytes + pools.window_blocks * self.window_block_bytes
        return kv_bytes + pools.states * self.state_bytes


class Loaded(msgspec.Struct, tag=True):
    report: RankReport
    device_type: str
    kernels: str  # a description, for the start-up log
    free_bytes: int  # what the rank may spend on caches
    unread: set[str] = set()  # the checkpoint's tensors that this rank did not use


class Allocate(msgspec.Struct, tag=True):
    """Make the pools and the block tables."""

    pools: Pools
    max_model_len: int


class Allocated(msgspec.Struct, tag=True):
    pass


class NewSequence(msgspec.Struct, array_like=True):
    """A sequence that was just admitted. It replaces whatever the workers' tables held in its batch row."""

    batch_row: int
    params: SamplingParams
    seed: int
    choice: int
    prompt_length: int
    history: list[int]  # every token so far, if penalties need them
    tiles: list[PlacedTile] = []  # from which the family works out its positions
    recent: list[int] = []  # the last tokens that are not image slots, as many as `repeat_window`


def repeat_window(params: SamplingParams) -> int:
    """How many last tokens `repeat_penalty` applies to."""
    if params.repeat_penalty == 1:
        return 0
    return 2**31 if params.repeat_last_n < 0 else params.repeat_last_n


def has_penalties(params: SamplingParams) -> bool:
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    return penalties != (0, 0, 1) or repeat_window(params) > 0


class Features(msgspec.Struct, array_like=True):
    """Adjacent rows of a tile's encoding, and the tokens of the plan that they replace."""

    key: bytes  # of the tile
    first_row: int
    token_indices: list[int]  # in the plan's `token_ids`


class Scoring(msgspec.Struct, array_like=True):
    """A request for prompt logprobs: after each of some adjacent tokens, the logprob of the prompt's next token."""

    row: int  # of the plan
    first_token_index: int  # in the plan's `token_ids`
    next_tokens: list[int]
    top: int  # how many of the likeliest tokens to list too


class StepPlan(msgspec.Struct, tag=True):
    """One run of the model. It has a row for each sequence: `counts[row]` tokens, from position `starts[row]`.

    A row of the plan is an index in these lists. A batch row is the sequence's lasting place in the workers' tables.
    A plan with no rows only advances or ends a pass of the tower.
    """

    batch_rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    token_ids: list[int] = []  # of all rows, end to end
    sampling_rows: list[int] = []  # the rows that reach their sequence's last token
    scorings: list[Scoring] = []
    # By row: the drafts that end its tokens. Only in a plan that `decodes`.
    drafts: dict[int, list[int]] = {}

    new_sequences: list[NewSequence] = []
    new_blocks: list[tuple[int, int, list[int]]] = []  # batch row, first index in its block table, blocks
    new_window_blocks: list[tuple[int, int, list[int]]] = []
    # With recurrent layers: the slot that each row starts from, and the slot for the state after each token.
    state_reads: list[int] = []
    state_writes: list[int] = []

    evict: list[bytes] = []  # keys of tile encodings to drop, before `encode`; that of a paused pass ends it
    encode: list[Tile] = []  # start a pass of the tower
    resume: bool = False  # go on with the paused pass
    pause_after: int = 0  # layers of the pass to run in this step; 0 runs it to its end
    features: list[Features] = []
    timed: bool = False  # whether `EncodeTimes` are wanted

    @property
    def encodes(self) -> bool:
        return self.resume or bool(self.encode)

    @property
    def decodes(self) -> bool:
        """Whether each row is only its sequence's last token, and any drafts."""
        sampled = len(self.token_ids) == len(self.sampling_rows) and not (self.features or self.scorings)
        return sampled or bool(self.drafts)


class EncodeTimes(msgspec.Struct, tag=True):
    """From rank 0, whenever timed encoder passes have ended. Nothing waits for it."""

    seconds: list[float]


class Progress(msgspec.Struct, tag=True):
    """From a CPU rank, twice a second while it computes a step. Nothing waits for it."""


class Sample(msgspec.Struct, tag=True):
    """Choose the last plan's tokens. It is a command of its own so that masks can be made while the model runs."""

    # By index in `sampling_rows`: the mask for the next token, then the mask after each draft. A mask has one bit for
    # each token, set if it is allowed. A draft with no mask after it is rejected.
    masks: dict[int, list[bytes]] = {}
    # Likewise: the tokens that would repeat an n-gram. Only for sequences that have some.
    bans: dict[int, list[list[int]]] = {}


class StepResult(msgspec.Struct, tag=True):
    token_ids: list[list[int]] = []  # for each of `sampling_rows`: its accepted drafts, and one token more
    logprobs: dict[int, list[TokenLogprobs]] = {}  # of those tokens, by index in `sampling_rows`
    prompt_logprobs: list[list[TokenLogprobs]] = []  # for each of `scorings`


Command = Load | Allocate | StepPlan | Sample
Answer = Loaded | Allocated | StepResult | EncodeTimes | Progress
