"""What the files of Mistral's tokenizers say about a model: its end token, and how it sizes images."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from vlm.config import Positive
from vlm.errors import ConfigError
from vlm.tokenizer.mistral import Control, decode_tekken

_FIRST_TEKKENS_END = 2  # they list no special tokens


class ImageSizes(msgspec.Struct):
    image_patch_size: Positive
    max_image_size: Positive
    spatial_merge_size: Positive = 1


class TokenizerFacts(NamedTuple):
    end_id: int
    images: ImageSizes | None


class _Tekken(msgspec.Struct):
    special_tokens: list[Control] | None = None
    image: ImageSizes | None = None
    multimodal: ImageSizes | None = None  # the older name


def tokenizer_facts(path: Path) -> TokenizerFacts:
    try:
        return _of_tekken(path) if path.suffix == ".json" else _of_sentencepiece(path)
    except (OSError, RuntimeError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def _of_tekken(path: Path) -> TokenizerFacts:
    tekken = decode_tekken(path, _Tekken)
    ends = (token.rank for token in tekken.special_tokens or () if token.token_str == "</s>")
    return TokenizerFacts(next(ends, _FIRST_TEKKENS_END), tekken.multimodal or tekken.image)


def _of_sentencepiece(path: Path) -> TokenizerFacts:
    from sentencepiece import SentencePieceProcessor

    # The name's ending is all that says whether, and how, such a tokenizer takes images.
    images = ImageSizes(16, 1024) if path.name.endswith("m1") else None
    return TokenizerFacts(SentencePieceProcessor(model_file=str(path)).eos_id(), images)
