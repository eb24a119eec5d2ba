"""Mistral's own tokenizer, and its files: `tekken.json`, and the SentencePiece `tokenizer.model.v*` before it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from vlm.config import Positive
from vlm.errors import ConfigError, RequestError
from vlm.tokenizer.base import Tokenizer, secret_number

T = TypeVar("T")
_VERSIONS = (1, 2, 3, 7, 11, 13, 15)
# Files up to v7 need not list their control tokens, which are then these, by id.
_UNLISTED_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
# Protobuf for `normalizer_spec { add_dummy_prefix: false }`. Appended to a model, it overrides that one field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


class MistralTokenizer(Tokenizer):
    def __init__(self, file: "MistralTokenizerFile", placeholder: str | None = None) -> None:
        named = {key: name for key, name in _NAMED_TOKENS.items() if name in file.controls}
        super().__init__(file.controls, named, max(map(len, file.tokens)), placeholder)
        # Mistral's format tokenizes each text apart. This number stands between two that no control token separates.
        self.boundary = secret_number()
        self._file = file

    def unescape(self, text: str) -> str:
        return super().unescape(text).replace(self.boundary, "")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        controls = self._file.controls
        if text and not self._control.match(text):
            text = self._file.prefix + text
        ids = [controls["<s>"]] if add_special_tokens else []
        for segment in text.split(self.boundary):
            for index, piece in enumerate(self._control.split(segment)):
                ids += [controls[piece]] if index % 2 else self._encode_text(self.unescape(piece))
        return ids

    def _encode_text(self, text: str) -> list[int]:
        try:
            return self._file.encode(text) if text else []
        except ValueError:  # tiktoken's pattern runs out of stack
            raise RequestError("the prompt has too long a run of like characters to be tokenized") from None

    def token_bytes(self, token_id: int) -> bytes:
        tokens = self._file.tokens
        return tokens[token_id] if token_id < len(tokens) else b""


class ModelSetting(msgspec.Struct):
    """Something that a v15 prompt tells the model, such as its reasoning effort."""

    default: str | None = None
    values: list[str] = []


@dataclass(frozen=True)
class MistralTokenizerFile:
    version: int  # of the prompt format
    tokens: list[bytes]  # by id; a control token has its name
    controls: dict[str, int]
    encode: Callable[[str], list[int]]  # gives no control token, and adds no space
    prefix: str = ""  # what the model expects before each text
    reasoning_effort: ModelSetting | None = None


def read_tokenizer(path: Path) -> MistralTokenizerFile:
    try:
        file = _read_tekken(path) if path.suffix == ".json" else _read_sentencepiece(path)
        if missing := {"<s>", "</s>"} - file.controls.keys():
            raise ValueError(f"it lacks the control token {min(missing)}")
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot load the tokenizer {path}: {error}") from None
    return file


class _Token(msgspec.Struct, gc=False):
    token_bytes: bytes


class _SpecialToken(msgspec.Struct):
    rank: int
    token_str: str


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _ModelSettings(msgspec.Struct):
    reasoning_effort: ModelSetting | None = None


class _Tekken(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None
    model_settings_builder: _ModelSettings | None = None


def _read_tekken(path: Path) -> MistralTokenizerFile:
    import tiktoken

    file = _decode_tekken(path, _Tekken)
    version, reserved = _version(file.config.version), file.config.default_num_special_tokens
    if file.special_tokens is not None:
        named = {control.rank: control.token_str for control in file.special_tokens}
    elif version <= 7:
        named = dict(enumerate(_UNLISTED_CONTROLS))
    else:
        raise ValueError("it has no special_tokens")
    names = [named.get(id_, f"<SPECIAL_{id_}>") for id_ in range(reserved)]

    texts = [token.token_bytes for token in file.vocab[: file.config.default_vocab_size - reserved]]
    ids = {text: id_ for id_, text in enumerate(texts, reserved)}
    if len(ids) != len(texts) or not all(bytes([byte]) in ids for byte in range(256)):
        raise ValueError("its vocab must hold every single byte, and no token twice")
    encoding = tiktoken.Encoding(path.name, pat_str=file.config.pattern, mergeable_ranks=ids, special_tokens={})
    return MistralTokenizerFile(
        version,
        [*map(str.encode, names), *texts],
        {name: id_ for id_, name in enumerate(names)},
        encoding.encode,
        reasoning_effort=(file.model_settings_builder or _ModelSettings()).reasoning_effort,
    )


def _read_sentencepiece(path: Path) -> MistralTokenizerFile:
    from sentencepiece import SentencePieceProcessor

    # Only the name tells the version. In "v7m1", the rest stands for image settings.
    version = 1 if path.suffix == ".model" else _version(re.sub(r"m\d+$", "", path.suffix[1:]))
    model = SentencePieceProcessor(model_proto=path.read_bytes() + _NO_DUMMY_PREFIX)
    pieces = model.id_to_piece(list(range(model.get_piece_size())))
    tokens = [
        bytes.fromhex(piece[3:5]) if model.is_byte(id_) else piece.replace("▁", " ").encode()
        for id_, piece in enumerate(pieces)
    ]
    controls = {piece: id_ for id_, piece in enumerate(pieces) if model.is_control(id_) or model.is_unknown(id_)}
    return MistralTokenizerFile(version, tokens, controls, model.encode, prefix=" ")


def _version(name: str) -> int:
    known = [f"v{version}" for version in _VERSIONS]
    if name not in known:
        raise ValueError(f"its version {name!r} is not supported; these are: {', '.join(known)}")
    return int(name[1:])


def _decode_tekken(path: Path, fields: type[T]) -> T:
    """Decode only these fields of the file, which may begin with a byte order mark."""
    return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=fields)


class ImageSizes(msgspec.Struct):
    image_patch_size: Positive
    max_image_size: Positive
    spatial_merge_size: Positive = 1


class TokenizerFacts(NamedTuple):
    end_id: int  # of </s>
    images: ImageSizes | None  # None for a text model


def tokenizer_facts(path: Path) -> TokenizerFacts:
    """What describing a model needs from the file, read without building the tokenizer."""
    try:
        return _tekken_facts(path) if path.suffix == ".json" else _sentencepiece_facts(path)
    except (OSError, RuntimeError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


class _TekkenFacts(msgspec.Struct):
    special_tokens: list[_SpecialToken] | None = None
    image: ImageSizes | None = None
    multimodal: ImageSizes | None = None  # the older name


def _tekken_facts(path: Path) -> TokenizerFacts:
    tekken = _decode_tekken(path, _TekkenFacts)
    ends = (token.rank for token in tekken.special_tokens or () if token.token_str == "</s>")
    return TokenizerFacts(next(ends, _UNLISTED_CONTROLS.index("</s>")), tekken.multimodal or tekken.image)


def _sentencepiece_facts(path: Path) -> TokenizerFacts:
    from sentencepiece import SentencePieceProcessor

    # The name's ending is all that says whether, and how, such a tokenizer takes images.
    images = ImageSizes(16, 1024) if path.name.endswith("m1") else None
    return TokenizerFacts(SentencePieceProcessor(model_file=str(path)).eos_id(), images)
