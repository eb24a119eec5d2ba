"""Chooses between a checkpoint's tokenizer.json with its template, and Mistral's own tokenizer with its format."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from vlm.chat.reasoning.syntax import check_reasoning_parser, find_syntax
from vlm.chat.templates.jinja import TemplateRenderer, given_template, template_in
from vlm.chat.templates.mistral import MistralRenderer
from vlm.chat.templates.renderer import Renderer
from vlm.chat.tools.selection import check_parser_name
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.models.registry import tokenizer_class_of
from vlm.tokenizer.base import Tokenizer
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.hf_files import auto_tokenizer, read_hf_files
from vlm.tokenizer.mistral import MistralTokenizer, read_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_chat(
    spec: ModelSpec,
    template: str | None,
    placeholder: str | None,
    parser_name: str | None,
    reasoning_parser: str | None = None,
) -> tuple[Tokenizer, Renderer | None]:
    """`template` is the chat_template option. A base model has no renderer without it."""
    check_parser_name(parser_name)
    check_reasoning_parser(reasoning_parser)
    source = _adapter_template(spec, over_tokenizer=True) if template is None else given_template(template)
    tokenizer: Tokenizer
    if spec.mistral_tokenizer:
        file = read_tokenizer(Path(spec.tokenizer_folder, spec.mistral_tokenizer))
        tokenizer = MistralTokenizer(file, placeholder)
        if source is None:
            usual_prompt = _usual_prompt(spec.tokenizer_folder, tokenizer)
            return tokenizer, MistralRenderer(file, tokenizer, parser_name, reasoning_parser, usual_prompt)
    else:
        files = read_hf_files(spec.tokenizer_folder, spec.config, tokenizer_class_of(spec))
        if source is None:
            source = template_in(spec.tokenizer_folder, files.chat_template)
            source = source or _adapter_template(spec) or template_in(spec.folder)
        tokenizer = HFTokenizer(files.backend, files.named_tokens, placeholder)
    return tokenizer, None if source is None else TemplateRenderer(source, tokenizer, parser_name, reasoning_parser)


def _adapter_template(spec: ModelSpec, *, over_tokenizer: bool = False) -> str | None:
    """An adapter's template file. It wins over the template of the base's tokenizer, but not of another."""
    if not spec.adapter or spec.adapter.folder == spec.folder:
        return None
    return None if over_tokenizer and spec.tokenizer_folder != spec.folder else template_in(spec.adapter.folder)


def _usual_prompt(folder: str, tokenizer: Tokenizer) -> str:
    """The system prompt that Mistral publishes with a model, in a file of its own or as its template's default."""
    with suppress(OSError):
        return Path(folder, "SYSTEM_PROMPT.txt").read_text(encoding="utf-8", errors="replace")
    with suppress(ConfigError):  # the template is not otherwise used
        if (source := template_in(folder)) and find_syntax(None, source, tokenizer):
            return TemplateRenderer(source, tokenizer).first_prompt({}) or ""
    return ""


def load_transformers_tokenizer(spec: ModelSpec) -> "PreTrainedTokenizerBase":
    """The checkpoint's tokenizer as transformers presents it, for `get_tokenizer()`. Prompts do not use it."""
    folder = spec.tokenizer_folder
    if not spec.mistral_tokenizer:
        return auto_tokenizer(folder, spec.config)
    if not find_spec("mistral_common"):
        raise ConfigError(f"get_tokenizer needs a package for {spec.mistral_tokenizer}: pip install mistral-common")
    try:
        from transformers.tokenization_mistral_common import MistralCommonBackend

        return MistralCommonBackend(Path(folder, spec.mistral_tokenizer))
    except Exception as error:  # mistral-common has exceptions of its own, and assertions
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
