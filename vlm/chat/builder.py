"""A draft becomes tokens and pixels."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

from vlm.chat.draft import Draft, Room
from vlm.chat.messages import Message, with_newest_images
from vlm.chat.sizes import Sizes
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.media.cache import TileCache
from vlm.media.geometry import ImageGeometry, Slots
from vlm.media.images import Picture
from vlm.media.sources import Fetched, Sources, needs_fetching
from vlm.prompt import ImageSpan, Prompt
from vlm.tokenizer.base import Vocabulary

Layout = list[str | Slots]


@dataclass(frozen=True)
class Assembled:
    prompt: Prompt
    image_tokens: Sequence[int] = ()  # the prompt positions that each image fills
    # An entry for each image that needed that work.
    fetch_seconds: Sequence[float] = ()
    decode_seconds: Sequence[float] = ()


class Assembler:
    """Safe to use from several threads."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, vocabulary: Vocabulary, geometry: ImageGeometry | None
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

    def text_of(self, draft: Draft) -> str | None:
        return self.vocabulary.unescape(draft.content) if isinstance(draft.content, str) else None

    @contextmanager
    def fetched(self, draft: Draft) -> Iterator[Draft]:
        """The draft with content in place of its URLs. Assemble it inside the block, which accounts for the memory."""
        if not (urls := self._urls(draft)):
            yield draft
            return
        with self._sources.fetching(urls) as future:
            yield _with_content(draft, future.result())

    @asynccontextmanager
    async def fetched_async(self, draft: Draft) -> AsyncIterator[Draft]:
        """As `fetched`, but the wait holds no thread, and cancelling it drops the connections."""
        if not (urls := self._urls(draft)):
            yield draft
            return
        with self._sources.fetching(urls) as future:
            yield _with_content(draft, await asyncio.wrap_future(future))

    def _urls(self, draft: Draft) -> dict[str, str]:
        """Each with the first field that holds it."""
        self._sizes.for_request(draft.image_settings)  # bad settings are refused before anything is fetched
        urls: dict[str, str] = {}
        for image in draft.images:
            if needs_fetching(image.source):
                urls.setdefault(image.source, image.param)
        return urls

    def assemble(self, draft: Draft, room: Room) -> Assembled:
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
        return Assembled(Prompt(token_ids))

    def _build_with_images(self, draft: Draft, room: Room, geometry: ImageGeometry) -> Assembled:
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
        return Assembled(prompt, image_tokens, draft.fetch_seconds, [each for each in seconds if each is not None])

    def _outline(self, draft: Draft, layouts: list[Layout], placeholder: str) -> tuple[list[int], int]:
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


def _with_content(draft: Draft, fetched: Mapping[str, Fetched]) -> Draft:
    images = [
        replace(image, source=fetched[image.source].content) if needs_fetching(image.source) else image
        for image in draft.images
    ]
    return replace(draft, images=images, fetch_seconds=[each.seconds for each in fetched.values()])
