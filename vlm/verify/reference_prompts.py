"""Prompt ids and pixels, as transformers makes them."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from vlm.chat.templates.jinja import given_template
from vlm.config import EngineConfig
from vlm.verify.cases import Case
from vlm.verify.reference_images import PREPARERS, Prepared


@dataclass(frozen=True)
class Inputs:
    token_ids: list[int]
    tiles: list[Tensor]
    arguments: dict[str, Any]


def reference_inputs(config: EngineConfig, folder: str, settings: Any, cases: list[Case]) -> list[Inputs]:
    prepare = PREPARERS.get(settings.model_type)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    template = None
    if config.chat_template:
        template = given_template(config.chat_template)
    elif prepare:
        template = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
        template = template.get("default") if isinstance(template, dict) else template
    inputs = []
    for case in cases:
        messages = [{"role": "user", "content": list(map(_part, case.parts)) if prepare else case.parts[0]}]
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        one = Prepared(text, [], {})
        if prepare and case.images:
            one = prepare(folder, settings, text, case.images, config.max_image_edge)
        # Processors, unlike tokenizers, add a first token that the template left out.
        add_first = bool(prepare) and not text.startswith(tokenizer.bos_token or "")
        inputs.append(Inputs(tokenizer.encode(one.text, add_special_tokens=add_first), one.tiles, one.arguments))
    return inputs


def _part(part: object) -> dict[str, str]:
    # The first Pixtral template reads `content` where the others read `text`.
    return {"type": "text", "text": part, "content": part} if isinstance(part, str) else {"type": "image"}
