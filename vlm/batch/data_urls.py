"""Puts the images that a row holds as files or bytes into its request, for a server that cannot read them."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image

from vlm.batch.rows import Body
from vlm.errors import RequestError
from vlm.media.images import LazyImage
from vlm.media.sources import read_path


def with_data_urls(body: Body) -> Body:
    """What is no image is never sent, and is refused in the words of a local engine."""
    if not isinstance(messages := body.get("messages"), list):
        return body
    return body | {"messages": [_message(message, f"messages[{n}]") for n, message in enumerate(messages)]}


def _message(message: Any, field: str) -> Any:
    match message:
        case {"content": list(parts)}:
            return {**message, "content": [_part(part, f"{field}.content[{n}]") for n, part in enumerate(parts)]}
    return message


def _part(part: Any, field: str) -> Any:
    match part:
        case {"image_url": {"url": bytes() | Path() as source} as image}:
            return {**part, "image_url": {**image, "url": _data_url(source, f"{field}.image_url")}}
    return part


def _data_url(source: bytes | Path, field: str) -> str:
    """Typed by its content. Another server may know formats that this engine does not, so any of Pillow's will do."""
    try:
        data = read_path(source) if isinstance(source, Path) else source
    except RequestError as error:
        raise error.for_field(field) from None
    try:
        kind = (Image.open(io.BytesIO(data)).format or "").lower()
    except Exception:  # Pillow's readers raise many kinds
        LazyImage(data, field).decode()  # raises, with the cause
        raise RequestError("the image cannot be read").for_field(field) from None
    return f"data:image/{'jpeg' if kind == 'mpo' else kind};base64,{base64.b64encode(data).decode()}"
