"""Loads a tokenizer.json and the settings beside it into what transformers' `AutoTokenizer` would make of them.

Importing transformers takes seconds, so the forms in which checkpoints are published are read with `tokenizers` alone.
Any other form goes through transformers: a slower start is better than other token ids.
"""

import copy
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from vlm.errors import ConfigError
from vlm.tokenizer.base import PLAIN_CLASS, TokenizerClass
from vlm.tokenizer.tekken_regex import fix_tekken_regex

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger(__name__)

Json = Mapping[str, Any]


class HFTokenizerFiles(NamedTuple):
    backend: Tokenizer | None  # None if transformers tokenizes this checkpoint in Python
    named_tokens: dict[str, Any]  # bos_token and its like
    chat_template: str | None  # from tokenizer_config.json or additional_chat_templates/


def read_hf_files(folder: str, model_config: Json, rule: TokenizerClass | None) -> HFTokenizerFiles:
    """Without the family's `rule`, only transformers knows the class."""
    try:
        return read_without_transformers(Path(folder), model_config, rule)
    except Exception as error:  # broken files too: transformers either copes, or says what is wrong
        _log.debug("loading the tokenizer in %s with transformers: %s", folder, error)
    tokenizer = auto_tokenizer(folder, model_config)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return HFTokenizerFiles(backend, dict(tokenizer.special_tokens_map), _default_template(tokenizer.chat_template))


def auto_tokenizer(folder: str, model_config: Json) -> "PreTrainedTokenizerBase":
    """transformers' own tokenizer for the folder."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**copy.deepcopy(dict(model_config)) | {"_name_or_path": folder})
        return from_pretrained(folder, config=config)
    except Exception as error:  # the Rust library raises the base class
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error


def from_pretrained(folder: str, **options: Any) -> "PreTrainedTokenizerBase":
    """`AutoTokenizer.from_pretrained`, with Tekken's regex corrected as it is for prompts."""
    from transformers import AutoTokenizer

    # With mistral-common installed, transformers would pass over tokenizer.json for a tekken.json beside it.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **options)
    fix_tekken_regex(getattr(tokenizer, "backend_tokenizer", None), tokenizer.init_kwargs)
    return tokenizer


class NeedsTransformers(Exception):
    """The files use a tokenizer class or a setting whose effect is not reproduced here."""


# Of the other settings, `add_bos_token` and `add_eos_token` have no effect: tokenizer.json's post-processor decides.
_UNREPRODUCED_SETTINGS = ("fast_tokenizer_files", "fix_mistral_regex", "gguf_file", "init_inputs", "post_processor")


def read_without_transformers(folder: Path, model_config: Json, rule: TokenizerClass | None) -> HFTokenizerFiles:
    settings = _read_json(folder / "tokenizer_config.json")
    if unreproduced := [key for key in _UNREPRODUCED_SETTINGS if settings.get(key)]:
        raise NeedsTransformers(f"it sets {unreproduced[0]}")
    data = (folder / "tokenizer.json").read_bytes()
    class_name = _class_name(settings, model_config, rule, byte_level=b'"ByteLevel"' in data)
    stored = Tokenizer.from_buffer(data)

    rebuild, default_tokens = _CLASSES[class_name]
    if stored.padding:
        default_tokens = {"pad_token": stored.padding["pad_token"], **default_tokens}
    named, unnamed = _special_tokens(folder, settings, default_tokens)
    backend = rebuild(stored, settings)
    fix_tekken_regex(backend, settings)
    tokens = _added_tokens(folder, settings, stored)
    for token in tokens:
        if token.content in named.values():
            token.special = True
    backend.add_tokens(tokens)  # one that it has already takes the new flags

    # transformers would add a special token that is missing, and for Qwen2 reset the flags of one that is not.
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for text in (*named.values(), *unnamed):
        if text not in added or (class_name == "Qwen2Tokenizer" and added[text] != AddedToken(text, special=True)):
            raise NeedsTransformers(f"the special token {text} is not listed as one")
    return HFTokenizerFiles(backend, named, _chat_template(folder, settings))


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _class_name(settings: Json, model_config: Json, rule: TokenizerClass | None, byte_level: bool) -> str:
    """The class that `AutoTokenizer` chooses, as a key of `_CLASSES`."""
    declared = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    own_code = settings.get("auto_map", {})
    if isinstance(own_code, list) or own_code.get("AutoTokenizer"):
        raise NeedsTransformers("it comes with code of its own")
    if model_config.get("model_name") or (model_config.get("tokenizer_class") and not declared):
        raise NeedsTransformers("the model's config has a say in its class")
    if rule is None:
        raise NeedsTransformers("its family does not name its class")
    if rule.forced and declared != "MistralCommonBackend":
        return rule.name
    if declared == "PreTrainedTokenizer" or (declared == "LlamaTokenizer" and byte_level):
        return PLAIN_CLASS
    if declared and declared not in _CLASSES:
        raise NeedsTransformers(f"its class is {declared}")
    return declared or rule.name


def _bare_bpe(stored: Tokenizer, byte_fallback: bool) -> Tokenizer:
    """The vocabulary, merges and post-processor, which are all that a model's own class keeps of tokenizer.json."""
    model = stored.model
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix:
        raise NeedsTransformers("its model is not plain BPE")
    model.dropout = model.unk_token = model.end_of_word_suffix = None
    model.byte_fallback, model.ignore_merges = byte_fallback, False
    backend = Tokenizer(model)
    if stored.post_processor is not None:
        backend.post_processor = stored.post_processor
    return backend


def _llama(stored: Tokenizer, settings: Json) -> Tokenizer:
    backend = _bare_bpe(stored, byte_fallback=True)
    adds_space = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = _pieces_decoder()
    return backend


def _gemma(stored: Tokenizer, settings: Json) -> Tokenizer:
    backend = _bare_bpe(stored, byte_fallback=True)
    backend.model.unk_token, backend.model.fuse_unk = _text(settings.get("unk_token") or "<unk>"), True
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = _pieces_decoder()
    return backend


def _pieces_decoder() -> decoders.Decoder:
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


def _gpt2(stored: Tokenizer, settings: Json) -> Tokenizer:
    backend = _bare_bpe(stored, byte_fallback=False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    return backend


_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A combining mark is part of its word.
_QWEN3_5_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


def _qwen2(stored: Tokenizer, settings: Json, words: str = _QWEN2_WORDS) -> Tokenizer:
    backend = _bare_bpe(stored, byte_fallback=False)
    backend.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


_END = "<|endoftext|>"
_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
# For each class of transformers: how it rebuilds the stored tokenizer, and its default named tokens.
_CLASSES: dict[str, tuple[Callable[[Tokenizer, Json], Tokenizer], Json]] = {
    PLAIN_CLASS: (lambda stored, _: stored, {}),
    "GemmaTokenizer": (_gemma, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}),
    "GPT2Tokenizer": (_gpt2, {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": None}),
    "LlamaTokenizer": (_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "Qwen2Tokenizer": (_qwen2, _QWEN_TOKENS),
    "Qwen3_5Tokenizer": (partial(_qwen2, words=_QWEN3_5_WORDS), _QWEN_TOKENS),
}

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _special_tokens(folder: Path, settings: Json, defaults: Json) -> tuple[dict[str, str], list[str]]:
    """The special tokens that have a name, such as eos_token or image_token, and those that are only listed."""
    # special_tokens_map.json counts only where added_tokens_decoder is absent, and then it has the last word.
    token_map = {} if "added_tokens_decoder" in settings else _read_json(folder / "special_tokens_map.json")
    named, unnamed = dict(defaults), []
    for source in (settings, token_map):
        for key, value in source.items():
            is_token = isinstance(value, str) or (isinstance(value, dict) and "__type" in value)
            if key in _STANDARD_NAMES or (source is settings and key.endswith("_token") and is_token):
                named[key] = value
            elif key in ("additional_special_tokens", "extra_special_tokens") and isinstance(value, list):
                unnamed += value
            elif source is token_map and value:
                raise NeedsTransformers(f"special_tokens_map.json sets {key}")
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    if not named.keys() >= set(settings.get("model_specific_special_tokens") or ()):
        raise NeedsTransformers("it names a token only in model_specific_special_tokens")
    return {key: _text(token) for key, token in named.items() if token is not None}, list(map(_text, unnamed))


def _text(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_tokens(folder: Path, settings: Json, stored: Tokenizer) -> list[AddedToken]:
    """The tokens that are matched whole, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        by_id = {int(id_): AddedToken(**fields) for id_, fields in settings["added_tokens_decoder"].items()}
    else:
        by_id = stored.get_added_tokens_decoder()
        if not by_id.keys() >= set(_read_json(folder / "added_tokens.json").values()):
            raise NeedsTransformers("added_tokens.json has tokens that tokenizer.json lacks")
    return [by_id[id_] for id_ in sorted(by_id)]


def _chat_template(folder: Path, settings: Json) -> str | None:
    if files := {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}:
        return files["default"].read_text(encoding="utf-8") if "default" in files else None
    return _default_template(settings.get("chat_template"))


def _default_template(templates: Any) -> str | None:
    """A checkpoint may have several templates by name, in a list or in an object."""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    return templates.get("default") if isinstance(templates, dict) else templates
