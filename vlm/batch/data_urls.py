"""Puts the files that a row holds as paths or bytes into its request, for a server that cannot read them."""

import base64
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from vlm.batch.rows import Body
from vlm.errors import RequestError
from vlm.media.content import format_of, head_of
from vlm.media.documents import is_document, page_as_png, page_count
from vlm.media.images import LazyImage
from vlm.media.pages import selected
from vlm.media.sources import read_path
from vlm.media.video import check_video, container_of
from vlm.sampling_params import MAX_PREDICTION

MAX_PAGES = 100  # of one file in one request, since all their PNGs are in memory at once
_VIDEO_TYPES = {"mov": "video/mp4", "matroska": "video/webm", "avi": "video/x-msvideo"}


class InlinedRequest:
    """What is no image is never sent, and is refused in the words of a local engine.

    A page goes as a PNG, which any server reads. `server_is_vlm` is asked only where that changes what is sent.
    """

    def __init__(self, body: Body, server_is_vlm: Callable[[], bool]) -> None:
        self._server_is_vlm = server_is_vlm
        self._texts: list[str] = []
        self.own_fields: dict[str, str] = {}
        """For each part that is sent, the row's part that it came from."""
        if isinstance(messages := body.get("messages"), list):
            body = body | {"messages": [self._message(each, f"messages[{n}]") for n, each in enumerate(messages)]}
        self.body = body

    def draft(self) -> str:
        """The pages' text layers. Other servers may refuse a prediction, or charge for it."""
        text = " ".join(self._texts).strip().encode(errors="ignore")[:MAX_PREDICTION].decode(errors="ignore")
        return text if text and "prediction" not in self.body and self._server_is_vlm() else ""

    def _message(self, message: Any, field: str) -> Any:
        match message:
            case {"content": list(parts)}:
                content: list[Any] = []
                for number, part in enumerate(parts):
                    for sent in self._parts(part, own := f"{field}.content[{number}]"):
                        self.own_fields[f"{field}.content[{len(content)}]"] = own
                        content.append(sent)
                return {**message, "content": content}
        return message

    def _parts(self, part: Any, field: str) -> Iterator[Any]:
        kind = "video_url" if isinstance(part, dict) and "video_url" in part else "image_url"
        try:
            match part:
                case {"video_url": {"url": bytes() | Path() as source} as video}:
                    yield {**part, kind: {**video, "url": _video_url(source)}}
                case {"image_url": {"url": bytes() | Path() as source} as image}:
                    others = {name: value for name, value in image.items() if name != "pages"}
                    for url in self._image_urls(source, image.get("pages")):
                        yield {**part, kind: {**others, "url": url}}
                case {"image_url": {"pages": int() | str()}} if not self._server_is_vlm():
                    raise RequestError("the server cannot select the pages of a URL; name the file by its path")
                case _:
                    yield part
        except RequestError as error:
            raise error.for_field(f"{field}.{kind}") from None

    def _image_urls(self, source: bytes | Path, pages: int | str | None) -> Iterator[str]:
        if not is_document(source):
            yield _image_url(_read(source))
        elif pages is None and page_count(source) is None and self._server_is_vlm():
            yield _data_url(f"image/{str(format_of(source)).lower()}", _read(source))  # far smaller than its PNG
        else:
            numbers = [pages] if isinstance(pages, int) else selected(pages, page_count(source) or 1)
            if len(numbers) > MAX_PAGES:
                raise RequestError(f"too many images: {len(numbers)} pages, and a job sends {MAX_PAGES} in one request")
            for number in numbers:
                png, text = page_as_png(source, number)
                self._texts.append(text)
                yield _data_url("image/png", png)


def _read(source: bytes | Path) -> bytes:
    return read_path(source) if isinstance(source, Path) else source


def _image_url(data: bytes) -> str:
    """Typed by its content. Another server may know formats that this engine does not, so any of Pillow's will do."""
    try:
        kind = (Image.open(io.BytesIO(data)).format or "").lower()
    except Exception:  # Pillow's readers raise many kinds
        LazyImage(data, "image").decode()  # raises, with the cause
        raise RequestError("the image cannot be read") from None
    return _data_url(f"image/{'jpeg' if kind == 'mpo' else kind}", data)


def _video_url(source: bytes | Path) -> str:
    check_video(source)
    return _data_url(_VIDEO_TYPES[container_of(head_of(source))], _read(source))


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
