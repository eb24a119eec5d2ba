"""Chooses between a checkpoint's tokenizer.json with its template, and Mistral's own tokenizer with its format."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from vlm.chat.templates.jinja import TemplateRenderer, find_template, given_template
from vlm.chat.templates.mistral import MistralRenderer
from vlm.chat.templates.renderer import Renderer
from vlm.chat.tools.dialects import check_parser_name
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.tokenizer.base import Tokenizer
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.mistral import MistralTokenizer, read_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_chat(
    spec: ModelSpec, template: str | None, placeholder: str | None, parser_name: str | None
) -> tuple[Tokenizer, Renderer | None]:
    """`template` is the chat_template option. A base model has no renderer without it."""
    check_parser_name(parser_name)
    source = None if template is None else given_template(template)
    vocabulary: Tokenizer
    if spec.mistral_tokenizer:
        file = read_tokenizer(Path(spec.tokenizer_folder, spec.mistral_tokenizer))
        vocabulary = MistralTokenizer(file, placeholder)
        if source is None:
            return vocabulary, MistralRenderer(file, vocabulary, parser_name)
    else:
        tokenizer = load_tokenizer(spec)
        if source is None:
            source = find_template(spec.tokenizer_folder, tokenizer.chat_template) or find_template(spec.folder, None)
        vocabulary = HFTokenizer(tokenizer, placeholder)
    return vocabulary, None if source is None else TemplateRenderer(source, vocabulary, parser_name)


def load_tokenizer(spec: ModelSpec) -> "PreTrainedTokenizerBase":
    """The checkpoint's tokenizer, as transformers presents it."""
    from transformers import AutoConfig, AutoTokenizer

    folder = spec.tokenizer_folder
    if spec.mistral_tokenizer and not find_spec("mistral_common"):
        raise ConfigError(f"get_tokenizer needs a package for {spec.mistral_tokenizer}: pip install mistral-common")
    try:
        if spec.mistral_tokenizer:
            from transformers.tokenization_mistral_common import MistralCommonBackend

            return MistralCommonBackend(Path(folder, spec.mistral_tokenizer))
        config = AutoConfig.for_model(**copy.deepcopy(spec.config) | {"_name_or_path": folder})
        # With mistral-common installed, transformers would pass over tokenizer.json for a tekken.json beside it.
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # the Rust library raises the base class
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
