"""What a client and an engine say to each other."""

import hashlib
from typing import Literal

import msgspec
from msgspec.structs import replace

from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.executor.ray.handshake import RankEndpoint
from vlm.prompt import ImageSpan, Prompt
from vlm.sampling_params import SamplingParams
from vlm.tokenizer.thinking import Thinking


class StartRanks(msgspec.Struct, frozen=True, tag=True):
    """The first message to an engine process. Its ranks import torch while the client looks for the model."""

    config: EngineConfig
    replica: int
    endpoints: list[RankEndpoint] | None = None  # of ranks that the client has started on Ray, with their tokens


class LoadModel(msgspec.Struct, frozen=True, tag=True):
    """The second message to an engine process, which answers with its `Limits`."""

    spec: ModelSpec


class Request(msgspec.Struct, frozen=True, tag=True):
    id: str
    prompt: Prompt
    params: SamplingParams  # stop strings are the client's to apply, with an Abort
    grammar: str | None = None  # an llguidance grammar that each choice must follow
    priority: int = 0  # lower goes first
    cache_salt: str | None = None  # cached blocks and encodings are shared only between equal salts
    prediction: list[int] = []  # tokens that the reply is expected to repeat, whole or in parts: a source of drafts
    thinking: Thinking | None = None  # set if the grammar waits for the end of the thinking, or that has a budget


class Abort(msgspec.Struct, frozen=True, tag=True):
    id: str
    choice: int | None = None  # all of them by default


class EnableStats(msgspec.Struct, frozen=True, tag=True):
    """Asks each replica to send its `Stats` from now on, whenever they change."""


Message = Request | Abort | EnableStats


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own distribution at one position, before penalties, masks and temperature."""

    logprob: float
    rank: int  # from 1
    top_ids: list[int]
    top_logprobs: list[float]


class Update(msgspec.Struct, array_like=True, gc=False):
    """One more token of one choice. A token that ends the reply is included."""

    id: str
    choice: int
    token_id: int
    logprobs: TokenLogprobs | None = None
    finish_reason: Literal["stop", "length", "repetition"] | None = None
    stop_token_id: int | None = None  # set when one of the request's own stop_token_ids ended it
    # These come with a choice's first token. Prompt logprobs start at the second prompt token, and come only with
    # choice 0, whose token is then the request's first.
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    prompt_logprobs: list[TokenLogprobs] | None = None
    predicted: bool = False  # whether a token of the request's prediction foretold it


class Failure(msgspec.Struct, array_like=True):
    """A request has been dropped, with all its choices. Unless a flag says otherwise, its grammar is the cause."""

    id: str
    message: str
    replica_died: bool = False
    too_large: bool = False  # an image of it would exhaust a rank's memory


class Stats(msgspec.Struct, frozen=True, array_like=True):
    """One replica's state, and its totals since it started. Each choice counts as a request."""

    replica: int
    running: int
    waiting: int
    kv_usage: float  # from 0 to 1
    encoder_rows: int  # of the cached tile encodings that sequences are using
    preemptions: int
    prefix_queries: int  # tokens
    prefix_hits: int
    encoder_queries: int  # tiles
    encoder_hits: int
    drafts: int  # one for each sequence in each step that gave it draft tokens
    draft_tokens: int
    accepted_tokens: int
    accepted_by_position: tuple[int, ...]  # in the draft
    encode_seconds: list[float]  # of each encoder pass since the last Stats
    cache_config: dict[str, str] | None  # only in the first Stats after an EnableStats


class Updates(msgspec.Struct, tag=True):
    """All that has happened since the last `Updates`."""

    tokens: list[Update] = []
    failures: list[Failure] = []
    stats: Stats | None = None
    lost_replica: int | None = None  # one that has just died, while others live


class Limits(msgspec.Struct, frozen=True, tag=True):
    """What a started engine can take. Any request inside these is served, if its images fit in memory."""

    max_model_len: int
    kv_blocks: int
    weight_bytes: list[int]  # for each rank
    summary: str  # for the start-up log
    tokens_in_flight: int  # the most that its unfinished steps hold together
    image_allowance: int  # bytes of the host's memory that each store of resized images may grow to; 0 on a CPU


UNSALTED = bytes(32)


def salted(request: Request) -> tuple[Request, bytes]:
    """Mix the request's `cache_salt` into its tile keys. Also returns the parent hash of its first block."""
    if request.cache_salt is None:
        return request, UNSALTED
    # Not the blocks' own hash function, so that no salt can be chosen to match another client's block.
    root = hashlib.blake2s(request.cache_salt.encode()).digest()
    spans = [
        ImageSpan(replace(span.tile, key=hashlib.blake2s(span.tile.key, key=root).digest()), span.slots)
        for span in request.prompt.spans
    ]
    return replace(request, prompt=replace(request.prompt, spans=spans)), root
