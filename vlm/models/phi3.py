"""Phi-3: Llama with q, k and v in one tensor, gate and up in another, a sliding window, and LongRoPE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vlm.config import Positive
from vlm.models.config import TextConfig
from vlm.models.llama import Llama
from vlm.tokenizer.base import TokenizerClass

if TYPE_CHECKING:
    from vlm.parallel.loader import Loader
    from vlm.text.layers import Attention, FeedForward


class Phi3Config(TextConfig, kw_only=True):
    fills_head_dim = False

    vocab_size: Positive = 32064
    hidden_size: Positive = 3072
    intermediate_size: Positive = 8192
    max_position_embeddings: Positive = 4096
    original_max_position_embeddings: Positive = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    eos_token_id: int | list[int] | None = 32000
    # These change no answer.
    pad_token_id: Any = 32000
    resid_pdrop: Any = 0.0
    embd_pdrop: Any = 0.0

    def __post_init__(self) -> None:
        rope = self.rope_parameters
        if rope["rope_type"] in ("longrope", "su", "yarn"):  # the first checkpoints have the last two names for it
            trained = self.original_max_position_embeddings
            self.rope_parameters = rope | {"rope_type": "longrope", "original_max_position_embeddings": trained}
        elif rope["rope_type"] != "default":
            raise ValueError(f"Phi-3's rotary scaling must be longrope, not {rope['rope_type']!r}")
        super().__post_init__()


class Phi3(Llama):
    config_class = Phi3Config
    tokenizer_class = TokenizerClass(forced=True)
    config: Phi3Config

    def build_attention(self, loader: Loader, index: int, **choices: Any) -> Attention:
        return super().build_attention(loader, index, window=self.config.sliding_window, fused="qkv_proj", **choices)

    def build_mlp(self, loader: Loader, index: int) -> FeedForward:
        return self.gated_mlp(loader.at("mlp"), "gate_up_proj", "gate_up_proj")
