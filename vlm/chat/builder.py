"""A conversation or a raw prompt becomes token ids and tiles in three steps: render, load images, tokenize."""

import json
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from vlm.chat.checks import as_flag, as_json, as_object, as_text, utf8_size
from vlm.chat.loading import load_chat
from vlm.chat.media_inputs import MediaInputs
from vlm.chat.messages import ImagePart, VideoPart, parse_messages, with_newest_images, with_pages
from vlm.chat.placeholders import lay_out
from vlm.chat.reasoning.options import thinking_options
from vlm.chat.reasoning.style import ThinkingPlan
from vlm.chat.reasoning.syntax import OFF
from vlm.chat.templates.jinja import RESERVED_VARIABLES, TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import ToolGrammar, tool_grammar
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError, counted, excerpt
from vlm.media.geometry import ImageGeometry, Slots
from vlm.media.images import held_bytes
from vlm.media.loader import ImageInput, RequestImages
from vlm.media.memory import return_freed_memory
from vlm.media.steps import Steps, Work, run_steps
from vlm.media.video import FEWER_FRAMES, is_one_video
from vlm.prompt import ChatInput, ContextLimit, ImageSpan, Prompt, PromptInput, RawInput, TextPrompt, TokensPrompt

_LONG_TEXT_BYTES = 2**18
_COUNTED_PIECE = 2**15  # characters
_TOKENS_PER_CUT = 64  # more than a cut can add, apart from the characters of a token that it splits


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt whose fields have been checked and whose template has been applied. No image has been touched."""

    content: str | list[int]  # with one placeholder for each image; a chat's client text is escaped
    param: str  # the field that the content came from, for errors
    images: Sequence[ImageInput]  # videos included
    add_special_tokens: bool = False
    # Set if the reply may hold tool calls. Its first call compiles their schemas, which can take many seconds.
    compile_tools: Callable[[], ToolGrammar | None] | None = None
    # A chat's content again, with a placeholder for each page, once its files' pages have been counted.
    with_pages: Callable[[Mapping[str, int]], str] | None = None
    thinking: ThinkingPlan | None = None  # set if the reply may begin with reasoning

    @property
    def is_long(self) -> bool:
        """Whether tokenizing it takes a good part of a second, or more."""
        return isinstance(self.content, str) and utf8_size(self.content[: _LONG_TEXT_BYTES + 1]) > _LONG_TEXT_BYTES

    @property
    def source_bytes(self) -> int:
        """The memory that the images take as the caller gave them."""
        return sum(held_bytes(image.source) for image in self.images)


@dataclass(frozen=True)
class TokenizedPrompt:
    prompt: Prompt
    text: str | None  # as a user would read it, or None if it came as token ids
    image_tokens: Sequence[int] = ()  # how many prompt positions each image or video fills
    fetch_seconds: Sequence[float] = ()  # for each URL
    decode_seconds: Sequence[float] = ()  # for each image that was not in the cache


class PromptBuilder:
    """Thread-safe, so that a caller can run each step on the threads that suit it."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, geometry: ImageGeometry | None) -> None:
        self._config = config
        self._vocab_size = spec.vocab_size
        self._placeholder = geometry.placeholder if geometry else None
        self.tokenizer, self._renderer = load_chat(
            spec, config.chat_template, self._placeholder, config.tool_call_parser, config.reasoning_parser
        )
        self._media = MediaInputs(config, spec, geometry)
        if self._media.video:
            self.tokenizer.use_video_placeholder(self._media.video.placeholder)
        try:
            self._default_variables = _template_variables(
                config.default_chat_template_kwargs, "default_chat_template_kwargs"
            )
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def size_image_cache(self, capacity_bytes: int) -> None:
        """Its default depends on the device, which is known only once the engine has loaded."""
        self._media.loader.size_cache(capacity_bytes)

    def render(self, given: PromptInput, limit: ContextLimit | None = None) -> RenderedPrompt:
        """Check the input's fields, and apply the chat template to a conversation. `limit` bounds its text."""
        return self._render_chat(given, limit) if isinstance(given, ChatInput) else self._render_raw(given, limit)

    def load_images(
        self, rendered: RenderedPrompt, cancelled: threading.Event | None = None
    ) -> AbstractContextManager[RequestImages]:
        """Start to fetch the prompt's URLs. Call `tokenize` inside the block; see `ImageLoader.load`."""
        return self._media.loader.load(rendered.images, cancelled)

    def tokenize(
        self, rendered: RenderedPrompt, limit: ContextLimit, images: RequestImages | None = None
    ) -> TokenizedPrompt:
        """Encode the text, and decode the images. No pixel is decoded until the prompt is known to fit."""
        return run_steps(self.tokenize_in_steps(rendered, limit, images))

    def tokenize_in_steps(
        self, rendered: RenderedPrompt, limit: ContextLimit, images: RequestImages | None = None
    ) -> Steps[TokenizedPrompt]:
        if not rendered.is_long:
            return (yield from self._tokenize(rendered, limit, images))
        yield Work.HEAVY
        try:
            return (yield from self._tokenize(rendered, limit, images))
        finally:
            return_freed_memory()

    def build(self, rendered: RenderedPrompt, limit: ContextLimit) -> Prompt:
        """Load the images and tokenize, all on the calling thread."""
        with self.load_images(rendered) as images:
            return self.tokenize(rendered, limit, images).prompt

    def text_of(self, rendered: RenderedPrompt) -> str | None:
        return self.tokenizer.unescape(rendered.content) if isinstance(rendered.content, str) else None

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self._vocab_size:
                raise RequestError(f"token id {token_id} is outside 0 to {self._vocab_size - 1}").for_field(param)

    def _tokenize(
        self, rendered: RenderedPrompt, limit: ContextLimit, images: RequestImages | None
    ) -> Steps[TokenizedPrompt]:
        if text := self.text_of(rendered):
            self._refuse_huge_text(rendered, len(text), limit)
        if rendered.images:
            assert images
            return (yield from self._tokenize_with_images(rendered, limit, images))
        token_ids = rendered.content
        if isinstance(token_ids, str):
            token_ids = self.tokenizer.encode(token_ids, rendered.add_special_tokens)
        if not token_ids or (text == "" and rendered.param == "prompt"):
            raise RequestError("the prompt is empty", rendered.param)
        self.check_token_ids(token_ids, rendered.param)
        limit.check(len(token_ids), rendered.param)
        return TokenizedPrompt(Prompt(token_ids), text)

    def _refuse_huge_text(self, rendered: RenderedPrompt, length: int, limit: ContextLimit) -> None:
        """Refuse a text that is sure not to fit, without the time and memory that encoding it whole would take."""
        longest_token, content = self.tokenizer.longest_token, rendered.content
        if length // longest_token > limit.max_model_len:
            limit.check(length // longest_token, rendered.param, at_least=True)
        if isinstance(content, str) and rendered.is_long:
            fewest = 0
            for start in range(0, len(content), _COUNTED_PIECE):
                count = len(self.tokenizer.encode(content[start : start + _COUNTED_PIECE]))
                if (fewest := fewest + count - _TOKENS_PER_CUT - longest_token) > limit.max_model_len:
                    limit.check(fewest, rendered.param, at_least=True)

    def _render_chat(self, chat: ChatInput, limit: ContextLimit | None) -> RenderedPrompt:
        messages = parse_messages(chat.messages)
        own_variables = _template_variables(chat.chat_template_kwargs, "chat_template_kwargs")
        variables = self._default_variables | own_variables
        if limit:
            size = utf8_size(json.dumps(variables, ensure_ascii=False)) if variables else 0
            limit.check_text(size, "chat_template_kwargs")
            for message in messages:
                limit.check_text(size := size + message.text_bytes, "messages")
        if self._config.keep_newest_images is not None:
            messages = with_newest_images(messages, self._config.keep_newest_images)
        self._media.check_counts([part for message in messages for part in message.images], "messages")
        offer = parse_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)

        renderer = self._renderer
        if chat.chat_template is not None:
            source = as_text(chat.chat_template, "chat_template")
            renderer = TemplateRenderer(
                source, self.tokenizer, self._config.tool_call_parser, self._config.reasoning_parser
            )
        if renderer is None:
            raise RequestError("this model has no chat template; give one with the chat_template option", "messages")
        content_format = self._config.chat_template_content_format
        thinking = thinking_options(chat, own_variables, self._default_variables)
        splits = self._config.reasoning_parser != OFF
        checked = Chat(messages, offer, variables, *_ending_flags(chat), content_format, thinking, splits)
        text, parts, dialect, plan = renderer.render(checked)

        def paged(counts: Mapping[str, int]) -> str:
            return renderer.render(replace(checked, messages=with_pages(messages, counts))).text

        # transformers' processors, unlike its tokenizers, add a BOS token that the template left out.
        bos = self.tokenizer.named_tokens.get("bos_token", "")
        add_bos = self._placeholder is not None and not text.startswith(bos)
        calls = None if offer.choice == "none" else cache(partial(tool_grammar, offer, dialect, opened=not plan))
        images = self._media.of(parts, chat.mm_processor_kwargs, chat.media_io_kwargs)
        return RenderedPrompt(text, "messages", images, add_bos, calls, paged, plan)

    def _render_raw(self, raw: RawInput, limit: ContextLimit | None) -> RenderedPrompt:
        fields = {"prompt": raw.prompt} if isinstance(raw.prompt, str) else raw.prompt
        if not isinstance(fields, Mapping) or ("prompt" in fields) == ("prompt_token_ids" in fields):
            raise RequestError("a prompt is a string, or an object with either prompt or prompt_token_ids", "prompt")
        _refuse_other_keys(fields, *TextPrompt.__annotations__, *TokensPrompt.__annotations__)
        media = as_object(fields.get("multi_modal_data") or {}, "multi_modal_data")
        _refuse_other_keys(media, "image", "video")
        sources = media.get("image", [])
        sources = sources if isinstance(sources, list | tuple) else [sources]
        parts = [ImagePart(source, f"multi_modal_data.image[{index}]") for index, source in enumerate(sources)]
        videos = [media["video"]] if is_one_video(media.get("video", [])) else media.get("video", [])
        parts += [VideoPart(source, f"multi_modal_data.video[{index}]") for index, source in enumerate(videos)]
        self._media.check_counts(parts, "multi_modal_data")

        param = "prompt" if "prompt" in fields else "prompt_token_ids"
        content = as_text(fields[param], param) if param == "prompt" else _as_token_ids(fields[param], param)
        if limit and isinstance(content, str):
            limit.check_text(utf8_size(content), param)
        images = self._media.of(parts, fields.get("mm_processor_kwargs"), fields.get("media_io_kwargs"))
        return RenderedPrompt(content, param, images, raw.add_special_tokens)

    def _tokenize_with_images(
        self, rendered: RenderedPrompt, limit: ContextLimit, images: RequestImages
    ) -> Steps[TokenizedPrompt]:
        layouts = yield from images.read_layouts(self._config.max_images)
        if rendered.is_long:
            yield Work.HEAVY
        if rendered.with_pages and len(layouts) > len(rendered.images):
            rendered = replace(rendered, content=rendered.with_pages(images.page_counts))
        try:
            laid_out = lay_out(self.tokenizer, rendered.content, rendered.add_special_tokens, layouts, images.videos)
        except RequestError as error:
            raise RequestError(str(error), rendered.param) from None
        self.check_token_ids(laid_out.short_ids, rendered.param)
        pages, frames = sum(images.page_counts.values()), images.frame_count
        counts = [counted(pages, "page")] * bool(pages) + [counted(frames, "video frame")] * bool(frames)
        advice = f"; {FEWER_FRAMES}, or max_image_edge" * bool(frames)
        limit.check(len(laid_out), rendered.param, included=" and ".join(counts) or "images", advice=advice)

        token_ids, slots = laid_out.expanded()
        tiles = yield from images.decode()
        spans = [ImageSpan(tiles[image][tile], positions) for (image, tile), positions in slots.items()]
        image_tokens = [sum(run.count for run in layout if isinstance(run, Slots)) for layout in layouts]
        prompt, text = Prompt(token_ids, spans), self.text_of(rendered)
        return TokenizedPrompt(prompt, text, image_tokens, images.fetch_seconds, images.decode_seconds)


def _template_variables(given: object, param: str) -> dict[str, Any]:
    variables = as_json(dict(as_object({} if given is None else given, param)), param)
    if reserved := RESERVED_VARIABLES & variables.keys():
        raise RequestError.about(param, f"may not set {min(reserved)}")
    return variables


def _ending_flags(chat: ChatInput) -> tuple[bool, bool]:
    """`add_generation_prompt` and `continue_final_message`. The first defaults to the opposite of the second."""
    continues = as_flag(chat.continue_final_message, "continue_final_message")
    if chat.add_generation_prompt is None:
        return not continues, continues
    opens_turn = as_flag(chat.add_generation_prompt, "add_generation_prompt")
    if opens_turn and continues:
        raise RequestError(
            "add_generation_prompt and continue_final_message cannot both be true", "continue_final_message"
        )
    return opens_turn, continues


def _as_token_ids(given: Any, param: str) -> list[int]:
    try:
        return list(map(operator.index, given))
    except TypeError:
        raise RequestError.about(param, "must be a list of integers") from None


def _refuse_other_keys(fields: Mapping[str, Any], *known: str) -> None:
    for key in fields.keys() - set(known):
        raise RequestError(f"{excerpt(key)} is not supported in a prompt", str(key))
