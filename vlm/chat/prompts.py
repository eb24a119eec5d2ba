"""Requests become prompts in two stages: a cheap draft that touches no image, then tokens and pixels."""

import operator
from collections.abc import Mapping
from typing import Any

from vlm.chat.builder import Assembler
from vlm.chat.checks import as_flag, as_json, as_object, as_text
from vlm.chat.draft import Draft, Room
from vlm.chat.loading import load_chat
from vlm.chat.messages import ImagePart, parse_messages
from vlm.chat.templates.jinja import RESERVED_VARIABLES, TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import enforcement
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.media.geometry import ImageGeometry
from vlm.prompt import Prompt


class PromptBuilder:
    """Safe to use from several threads."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, geometry: ImageGeometry | None) -> None:
        self._placeholder = geometry.placeholder if geometry else None
        self._parser_name = config.tool_call_parser
        self.vocabulary, self._renderer = load_chat(spec, config.chat_template, self._placeholder, self._parser_name)
        self.assembler = Assembler(config, spec, self.vocabulary, geometry)

    def build(self, draft: Draft, room: Room) -> Prompt:
        return self.assembler.assemble(draft, room).prompt

    def draft_chat(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: object = True,
        chat_template: object = None,
        chat_template_kwargs: object = None,
        add_generation_prompt: object = None,
        continue_final_message: object = False,
        mm_processor_kwargs: object = None,
    ) -> Draft:
        conversation = self.assembler.admit_images(parse_messages(messages))
        offer = parse_offer(tools, tool_choice, parallel_tool_calls)

        renderer = self._renderer
        if chat_template is not None:
            renderer = TemplateRenderer(as_text(chat_template, "chat_template"), self.vocabulary, self._parser_name)
        if renderer is None:
            raise RequestError("this model has no chat template; give one with the chat_template option", "messages")
        variables = _template_variables(chat_template_kwargs)
        ending = _ending(add_generation_prompt, continue_final_message)
        text, images, dialect = renderer.render(Chat(conversation, offer, variables, **ending))
        # transformers' processors, unlike its tokenizers, add a first token that the template left out.
        first = self.vocabulary.named_tokens.get("bos_token", "")
        add_first = self._placeholder is not None and not text.startswith(first)
        return Draft(text, "messages", images, add_first, enforcement(offer, dialect), mm_processor_kwargs)

    def draft_raw(self, prompt: object) -> Draft:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or ("prompt" in fields) == ("prompt_token_ids" in fields):
            raise RequestError("a prompt is a string, or an object with either prompt or prompt_token_ids", "prompt")
        _refuse_other_keys(fields, "prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")
        media = as_object(fields.get("multi_modal_data") or {}, "multi_modal_data")
        _refuse_other_keys(media, "image")
        sources = media.get("image", [])
        sources = sources if isinstance(sources, list | tuple) else [sources]
        images = [ImagePart(source, f"multi_modal_data.image[{index}]") for index, source in enumerate(sources)]
        self.assembler.check_image_count(len(images), "multi_modal_data")
        settings = fields.get("mm_processor_kwargs")
        if "prompt" in fields:
            return Draft(
                as_text(fields["prompt"], "prompt"), "prompt", images, add_special_tokens=True, image_settings=settings
            )
        try:
            token_ids = list(map(operator.index, fields["prompt_token_ids"]))
        except TypeError:
            raise RequestError("prompt_token_ids must be a list of integers", "prompt_token_ids") from None
        return Draft(token_ids, "prompt_token_ids", images, image_settings=settings)


def _template_variables(given: object) -> dict[str, Any]:
    param = "chat_template_kwargs"
    variables = as_json(dict(as_object({} if given is None else given, param)), param)
    if reserved := RESERVED_VARIABLES & variables.keys():
        raise RequestError(f"{param} may not set {min(reserved)}", param)
    return variables


def _ending(add_generation_prompt: object, continue_final_message: object) -> dict[str, bool]:
    continues = as_flag(continue_final_message, "continue_final_message")
    opens = not continues if add_generation_prompt is None else as_flag(add_generation_prompt, "add_generation_prompt")
    if opens and continues:
        raise RequestError(
            "add_generation_prompt and continue_final_message cannot both be true", "continue_final_message"
        )
    return {"add_generation_prompt": opens, "continue_final_message": continues}


def _refuse_other_keys(fields: Mapping[str, Any], *known: str) -> None:
    for key in fields.keys() - set(known):
        raise RequestError(f"{key!r} is not supported in a prompt", str(key))
