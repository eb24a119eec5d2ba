"""A request becomes a prompt in two stages: rendering, which touches no image, then tokens and pixels."""

import asyncio
import operator
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from vlm.chat.checks import as_flag, as_json, as_object, as_text
from vlm.chat.loading import load_chat
from vlm.chat.messages import ImagePart, Message, parse_messages, with_newest_images
from vlm.chat.templates.jinja import RESERVED_VARIABLES, TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import ToolGrammar, tool_grammar
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.media.cache import TileCache
from vlm.media.geometry import PARAM, ImageGeometry, Slots
from vlm.media.images import Picture
from vlm.media.sources import Fetched, Sources, needs_fetching
from vlm.prompt import ImageSpan, Prompt
from vlm.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class RenderedPrompt:
    content: str | list[int]  # with one placeholder for each image; a chat's client text is escaped
    param: str
    images: Sequence[ImagePart] = field(default_factory=list)
    add_special_tokens: bool = False
    calls: ToolGrammar | None = None  # if the reply may hold tool calls
    image_settings: object = None  # the request's mm_processor_kwargs, not yet checked
    fetch_seconds: Sequence[float] = ()  # for each URL that has been replaced by its content


@dataclass(frozen=True)
class ContextLimit:
    """The context, and the part of it that a request has asked to keep for its reply."""

    max_model_len: int
    reply_tokens: int = 1
    reply_param: str | None = None

    def check(self, prompt_tokens: int, param: str, at_least: bool = False) -> None:
        if (need := prompt_tokens + self.reply_tokens) > self.max_model_len:
            raise RequestError(
                f"this model's maximum context length is {self.max_model_len} tokens, but the request needs "
                f"{'at least ' * at_least}{need}: {prompt_tokens} in the prompt, images included, "
                f"and {self.reply_tokens} for {self.reply_param or 'the reply'}",
                self.reply_param if prompt_tokens < self.max_model_len else param,
            )


class PromptBuilder:
    """Safe to use from several threads."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, geometry: ImageGeometry | None) -> None:
        self._placeholder = geometry.placeholder if geometry else None
        self._parser_name = config.tool_call_parser
        self.vocabulary, self._renderer = load_chat(spec, config.chat_template, self._placeholder, self._parser_name)
        self.assembler = Assembler(config, spec, self.vocabulary, geometry)

    def build(self, draft: RenderedPrompt, room: ContextLimit) -> Prompt:
        return self.assembler.assemble(draft, room).prompt

    def render_chat(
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
    ) -> RenderedPrompt:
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
        return RenderedPrompt(text, "messages", images, add_first, tool_grammar(offer, dialect), mm_processor_kwargs)

    def render_raw(self, prompt: object) -> RenderedPrompt:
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
            return RenderedPrompt(
                as_text(fields["prompt"], "prompt"), "prompt", images, add_special_tokens=True, image_settings=settings
            )
        try:
            token_ids = list(map(operator.index, fields["prompt_token_ids"]))
        except TypeError:
            raise RequestError("prompt_token_ids must be a list of integers", "prompt_token_ids") from None
        return RenderedPrompt(token_ids, "prompt_token_ids", images, image_settings=settings)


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


ImageTokens = list[str | Slots]


@dataclass(frozen=True)
class TokenizedPrompt:
    prompt: Prompt
    image_tokens: Sequence[int] = ()  # the prompt positions that each image fills
    # An entry for each image that needed that work.
    fetch_seconds: Sequence[float] = ()
    decode_seconds: Sequence[float] = ()


class Assembler:
    """Safe to use from several threads."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, vocabulary: Tokenizer, geometry: ImageGeometry | None
    ) -> None:
        self.vocabulary = vocabulary
        self._placeholder = geometry.placeholder if geometry else None
        self._cache = TileCache(int(config.mm_processor_cache_gb * 2**30))
        self._sizes = Sizes(config, geometry)
        self._sources = Sources(config)
        self._newest_images = config.keep_newest_images
        self._max_images = config.max_images
        self._vocab_size = spec.vocab_size

    def admit_images(self, messages: list[Message]) -> list[Message]:
        """The conversation as it will be shown, if its images are within the limit."""
        if self._newest_images is not None:
            messages = with_newest_images(messages, self._newest_images)
        self.check_image_count(sum(len(message.images) for message in messages), "messages")
        return messages

    def check_image_count(self, count: int, param: str) -> None:
        if count and self._placeholder is None:
            raise RequestError("this model takes no images", param)
        if count > self._max_images:
            raise RequestError(
                f"too many images: the request has {count}, and limit_mm_per_prompt allows {self._max_images}", param
            )

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self._vocab_size:
                raise RequestError(f"{param}: token id {token_id} is outside 0 to {self._vocab_size - 1}", param)

    def text_of(self, draft: RenderedPrompt) -> str | None:
        return self.vocabulary.unescape(draft.content) if isinstance(draft.content, str) else None

    @contextmanager
    def fetched(self, draft: RenderedPrompt) -> Iterator[RenderedPrompt]:
        """The draft with content in place of its URLs. Assemble it inside the block, which accounts for the memory."""
        if not (urls := self._urls(draft)):
            yield draft
            return
        with self._sources.fetching(urls) as future:
            yield _with_content(draft, future.result())

    @asynccontextmanager
    async def fetched_async(self, draft: RenderedPrompt) -> AsyncIterator[RenderedPrompt]:
        """As `fetched`, but the wait holds no thread, and cancelling it drops the connections."""
        if not (urls := self._urls(draft)):
            yield draft
            return
        with self._sources.fetching(urls) as future:
            yield _with_content(draft, await asyncio.wrap_future(future))

    def _urls(self, draft: RenderedPrompt) -> dict[str, str]:
        """Each with the first field that holds it."""
        self._sizes.for_request(draft.image_settings)  # bad settings are refused before anything is fetched
        urls: dict[str, str] = {}
        for image in draft.images:
            if needs_fetching(image.source):
                urls.setdefault(image.source, image.param)
        return urls

    def assemble(self, draft: RenderedPrompt, room: ContextLimit) -> TokenizedPrompt:
        """No pixel is decoded until the prompt is known to fit. It waits for any URL that has not been fetched."""
        geometry = self._sizes.for_request(draft.image_settings)
        if text := self.text_of(draft):
            fewest_tokens = len(text) // self.vocabulary.longest_token
            if fewest_tokens > room.max_model_len:
                room.check(fewest_tokens, draft.param, at_least=True)
        if draft.images:
            assert geometry
            with self.fetched(draft) as draft:
                return self._build_with_images(draft, room, geometry)
        token_ids = draft.content
        if isinstance(token_ids, str):
            token_ids = self.vocabulary.encode(token_ids, draft.add_special_tokens)
        if not token_ids or (text == "" and draft.param == "prompt"):
            raise RequestError("the prompt is empty", draft.param)
        self.check_token_ids(token_ids, draft.param)
        room.check(len(token_ids), draft.param)
        return TokenizedPrompt(Prompt(token_ids))

    def _build_with_images(self, draft: RenderedPrompt, room: ContextLimit, geometry: ImageGeometry) -> TokenizedPrompt:
        pictures = [
            (Picture(image.source, image.param), geometry.low_detail() if image.low_detail else geometry)
            for image in draft.images
        ]
        layouts = [self._cache.layout(*picture) for picture in pictures]
        outline, slot_id = self._outline(draft, layouts, geometry.placeholder)
        self.check_token_ids(outline, draft.param)
        runs = [(image, run) for image, layout in enumerate(layouts) for run in layout if isinstance(run, Slots)]
        room.check(len(outline) + sum(run.count - 1 for _, run in runs), draft.param)

        token_ids: list[int] = []
        slots: dict[tuple[int, int], list[int]] = {}
        next_runs = iter(runs)
        for token_id in outline:
            if token_id == slot_id:
                image, run = next(next_runs)
                slots.setdefault((image, run.tile), []).extend(range(len(token_ids), len(token_ids) + run.count))
                token_ids += [slot_id] * run.count
            else:
                token_ids.append(token_id)
        tiles, seconds = zip(*(self._cache.tiles(*picture) for picture in pictures), strict=True)
        prompt = Prompt(token_ids, [ImageSpan(tiles[image][tile], at) for (image, tile), at in slots.items()])
        image_tokens = [sum(run.count for run in layout if isinstance(run, Slots)) for layout in layouts]
        return TokenizedPrompt(
            prompt, image_tokens, draft.fetch_seconds, [each for each in seconds if each is not None]
        )

    def _outline(self, draft: RenderedPrompt, layouts: list[ImageTokens], placeholder: str) -> tuple[list[int], int]:
        """The prompt's ids with each run of slots as one placeholder, and the placeholder's id."""
        encode = self.vocabulary.encode
        [slot_id] = encode(placeholder)
        content = draft.content
        found = content.count(placeholder) if isinstance(content, str) else content.count(slot_id)
        if found != len(layouts):
            raise RequestError(
                f"the prompt needs one {placeholder} for each image, but has {found} for {len(layouts)}", draft.param
            )
        texts = ("".join(piece if isinstance(piece, str) else placeholder for piece in layout) for layout in layouts)
        if isinstance(content, list):
            return [new for old in content for new in (encode(next(texts)) if old == slot_id else [old])], slot_id
        first, *others = content.split(placeholder)
        text = first + "".join(image + after for image, after in zip(texts, others, strict=True))
        return encode(text, draft.add_special_tokens), slot_id


def _with_content(draft: RenderedPrompt, fetched: Mapping[str, Fetched]) -> RenderedPrompt:
    images = [
        replace(image, source=fetched[image.source].content) if needs_fetching(image.source) else image
        for image in draft.images
    ]
    return replace(draft, images=images, fetch_seconds=[each.seconds for each in fetched.values()])


class Sizes:
    """`geometry` is the checkpoint's under `max_image_edge`. The engine has set memory aside for its largest tile."""

    def __init__(self, config: EngineConfig, geometry: ImageGeometry | None) -> None:
        self._default = geometry
        try:
            self._default = self.for_request(config.mm_processor_kwargs, more_tiles=config.max_image_edge is None)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def for_request(self, settings: object, more_tiles: bool = False) -> ImageGeometry | None:
        if settings is None or settings == {}:
            return self._default
        if self._default is None:
            raise RequestError(f"{PARAM} is given, but this model takes no images", PARAM)
        return self._default.with_settings(settings, more_tiles)
