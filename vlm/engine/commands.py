"""What the driver tells its ranks, and what they answer."""

import msgspec

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.messages import TokenLogprobs
from vlm.models.family import PlacedTile
from vlm.prompt import Tile
from vlm.sampling_params import SamplingParams

# In place of a token id: the token that this sequence's previous plan sampled, which the driver has not yet seen.
LAST_SAMPLED = -1


def penalises(params: SamplingParams) -> bool:
    return (params.presence_penalty, params.frequency_penalty, params.repetition_penalty) != (0, 0, 1)


class Placement(msgspec.Struct, frozen=True):
    rendezvous: str  # a file, or tcp://host:port of a store
    device_index: int
    local_ranks: int  # ranks that share its machine's cores and memory, itself included


class Load(msgspec.Struct, tag=True):
    config: EngineConfig
    spec: ModelSpec
    rank: int
    place: Placement


class RankReport(msgspec.Struct, frozen=True):
    stage: int
    layers: tuple[int, int]  # first, end
    query_heads: int
    kv_heads: int
    tower_heads: int
    weight_bytes: int
    block_bytes: int  # one KV block, over all of the rank's layers
    feature_bytes: int  # one row of encoder output; 0 on a rank that holds none


class Loaded(msgspec.Struct, tag=True):
    report: RankReport
    device_type: str
    kernels: str
    free_bytes: int  # what the rank may spend on caches
    unread: set[str] = set()  # tensors


class Allocate(msgspec.Struct, tag=True):
    blocks: int
    max_model_len: int


class Allocated(msgspec.Struct, tag=True):
    pass


class NewSequence(msgspec.Struct, array_like=True):
    """A sequence takes a batch row: its row in the workers' tables. Whatever sat there before is forgotten."""

    batch_row: int
    params: SamplingParams
    seed: int
    choice: int
    prompt_length: int
    history: list[int]  # every token so far, if penalties need them
    tiles: list[PlacedTile] = []  # from which the family works out its positions


class Features(msgspec.Struct, array_like=True):
    """Adjacent rows of a tile's encoding, and the tokens of the plan that they replace."""

    key: bytes
    first_row: int
    token_indices: list[int]


class Scoring(msgspec.Struct, array_like=True):
    """Adjacent tokens of the plan whose successors' logprobs are wanted."""

    row: int
    first_token_index: int
    successors: list[int]
    top: int


class StepPlan(msgspec.Struct, tag=True):
    # A row for each sequence: `counts[row]` tokens, from position `starts[row]`.
    batch_rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    token_ids: list[int] = []
    sampling_rows: list[int] = []
    scorings: list[Scoring] = []

    new_sequences: list[NewSequence] = []
    new_blocks: list[tuple[int, int, list[int]]] = []  # batch row, first index in its block table, blocks

    evict: list[bytes] = []  # before `encode`
    encode: list[Tile] = []
    features: list[Features] = []
    timed: bool = False  # whether `EncodeTimes` are wanted


class EncodeTimes(msgspec.Struct, tag=True):
    """From rank 0, whenever timed encoder passes have ended. Nothing waits for it."""

    seconds: list[float]


class Sample(msgspec.Struct, tag=True):
    masks: dict[int, bytes] = {}  # index in `sampling_rows`: one bit per token, set if it is allowed


class StepResult(msgspec.Struct, tag=True):
    token_ids: list[int] = []  # for each of `sampling_rows`
    logprobs: dict[int, TokenLogprobs] = {}  # by index in `sampling_rows`
    scores: list[list[TokenLogprobs]] = []  # for each of `scorings`


Command = Load | Allocate | StepPlan | Sample
Answer = Loaded | Allocated | StepResult | EncodeTimes
