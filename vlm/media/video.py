"""Videos as users bring them: a file, which only a parser's process reads, or frames that are already decoded."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
from PIL import Image

from vlm.errors import RequestError
from vlm.media.content import Content, as_content, format_of, head_of, key_of, unpacked
from vlm.media.geometry import TokenLayout
from vlm.media.images import LazyImage
from vlm.media.parsers.process import MediaFile, run_parser
from vlm.media.video_geometry import Size, VideoGeometry, VideoInfo
from vlm.prompt import Tile

MAX_FRAMES = 2**19  # in a file: over four hours at 30 a second
MAX_FRAME_PIXELS = 8192 * 4352
MAX_SAMPLED_FRAMES = 4096  # in a request
MAX_SAMPLED_PIXELS = 2**28  # in a video, once resized
MAX_DECODE_SECONDS = 180.0
FEWER_FRAMES = "lower video.num_frames in media_io_kwargs"

# By FFmpeg's name for its demuxer. No other is used, so a playlist is never opened.
CONTAINERS = {"mov": "MP4 or MOV", "matroska": "WebM or MKV", "avi": "AVI"}
_SIGNATURES = {"mov": rb"....(?:ftyp|moov|mdat|wide|free|skip)", "matroska": rb"\x1aE\xdf\xa3", "avi": rb"RIFF....AVI "}
_ASSUMED_FPS = 24.0  # for frames with no metadata, as in transformers


def is_video(head: bytes) -> bool:
    """By a file's first bytes. HEIC and AVIF photos begin as an MP4 does."""
    return _demuxer(head) is not None and format_of(head) in (None, "PDF")


def container_of(head: bytes) -> str:
    """The demuxer for a file that begins so."""
    if not head:
        raise RequestError("the video is empty")
    if is_video(head):
        return str(_demuxer(head))
    if name := format_of(head):
        raise RequestError(f"the file is not a video but {name}; send it as an image")
    raise RequestError("the file is not an MP4, MOV, WebM, MKV or AVI video; playlists and streams are not followed")


def _demuxer(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def check_frame_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_FRAME_PIXELS:
        size = f"{width}x{height}" if width * height else "too large or corrupt"
        raise RequestError(f"the video's frames are {size}; they may have up to {MAX_FRAME_PIXELS} pixels")


class Sample(NamedTuple):
    """The frames that a prompt takes from a video."""

    indices: list[int]
    sizes: list[Size]
    layout: TokenLayout
    duration: float


class LazyVideo:
    """`sample` decodes no frame, so that a prompt can be refused before `tiles` does."""

    def __init__(
        self, source: object, param: str, geometry: VideoGeometry, stopped: Callable[[], bool] = lambda: False
    ) -> None:
        self.geometry, self._param = geometry, param
        with self._locating_errors():
            content = as_content(source)
            self._source = _Frames(source, param, stopped) if content is None else _File(content, stopped)

    @cached_property
    def key(self) -> bytes:
        with self._locating_errors():
            return self._source.key()

    def sample(self) -> Sample:
        geometry = self.geometry
        with self._locating_errors():
            info, indices = self._source.choose(geometry)
            if (count := len(indices)) > MAX_SAMPLED_FRAMES:
                raise too_many_frames(count)
            sizes = geometry.sizes(info.size, count)
            if count * math.prod(sizes[-1]) > MAX_SAMPLED_PIXELS:
                width, height = sizes[-1]
                raise RequestError(
                    f"{count} frames of {width}x{height} are more than {MAX_SAMPLED_PIXELS} pixels; {FEWER_FRAMES}"
                )
        layout = geometry.layout(sizes[-1], list(map(info.time_of, indices)), info.duration)
        return Sample(indices, sizes, layout, info.duration)

    def tiles(self, sample: Sample) -> list[Tile]:
        with self._locating_errors():
            (width, height), frames = self._source.resized(sample, self.geometry.resample)
        step = self.geometry.frames_per_tile
        frames += frames[-1:] * (-len(frames) % step)
        time = partial(self.geometry.tile_time, frames=len(sample.indices), duration=sample.duration)
        starts = range(0, len(frames), step)
        return [Tile.of(width, height, b"".join(frames[at : at + step]), time(at // step)) for at in starts]

    @contextmanager
    def _locating_errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise (error if error.param else error.for_field(self._param)) from None


def check_video(content: Content) -> None:
    """Refuse a file that no model could take. It decodes no frame."""
    _File(content, lambda: False).probe()


def too_many_frames(count: int) -> RequestError:
    return RequestError(f"{count} frames are sampled, and a request may have {MAX_SAMPLED_FRAMES}; {FEWER_FRAMES}")


class _File:
    def __init__(self, content: Content, stopped: Callable[[], bool]) -> None:
        if isinstance(content, str) and re.match(r"\s*+data:video/jpeg\b", content, re.IGNORECASE):
            raise RequestError("video/jpeg, a list of frames, is not supported; send a video file, or images")
        container_of(head_of(content))
        self._content, self._stopped = content, stopped

    @cached_property
    def _file(self) -> MediaFile:
        return MediaFile(unpacked(self._content), "video", self._stopped)

    def key(self) -> bytes:
        return key_of(self._content)

    def probe(self) -> VideoInfo:
        return msgspec.convert(run_parser("video.probe", self._file), VideoInfo)

    def choose(self, geometry: VideoGeometry) -> tuple[VideoInfo, list[int]]:
        return (info := self.probe()), geometry.sample(info)

    def resized(self, sample: Sample, resample: int) -> tuple[Size, list[bytes]]:
        arguments = sample.indices, sample.sizes, int(resample)
        return run_parser("video.frames", self._file, *arguments, seconds=MAX_DECODE_SECONDS)


class _Metadata(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What vLLM takes beside an array of frames."""

    fps: Annotated[float, msgspec.Meta(ge=1e-3, le=1e6)] | None = None  # of the video that the frames come from
    frames_indices: list[Annotated[int, msgspec.Meta(ge=0, le=2**31)]] | None = None  # their places in it
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    total_num_frames: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    do_sample_frames: bool = False  # whether they are the whole video, of which the model takes some
    # These change no answer.
    width: Any = None
    height: Any = None
    video_backend: Any = None


def is_one_video(given: object) -> bool:
    """Whether a value of `multi_modal_data` is one video, as a list of frames is, or else a list of videos."""
    if not isinstance(given, list | tuple):
        return True
    return _has_metadata(given) or (len(given) > 0 and _is_frame(given[0]))


def _has_metadata(given: object) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)


def _is_frame(given: object) -> bool:
    return isinstance(given, Image.Image) or (hasattr(given, "__array_interface__") and getattr(given, "ndim", 0) == 3)


class _Frames:
    def __init__(self, source: Any, param: str, stopped: Callable[[], bool]) -> None:
        frames, metadata = source if _has_metadata(source) else (source, {})
        is_array = hasattr(frames, "__array_interface__") and frames.ndim == 4
        if not (is_array or isinstance(frames, list | tuple)) or not all(map(_is_frame, frames)):
            raise RequestError(
                "a video is a URL, bytes, a Path, a NumPy array of [frames, height, width, RGB], "
                "or a list of PIL images or arrays"
            )
        if not 0 < len(frames) <= MAX_FRAMES:
            raise RequestError(f"the video has {len(frames)} frames; it must have 1 to {MAX_FRAMES}")
        try:
            plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metadata.items()}
            self._metadata = msgspec.convert(plain, _Metadata)
        except msgspec.ValidationError as error:
            raise RequestError(f"the video's metadata is not valid: {error}") from None
        self._frames: Sequence[object] = frames
        self._param, self._stopped = param, stopped

    def key(self) -> bytes:
        digest = hashlib.sha256(repr(self._metadata).encode())
        for index in range(len(self._frames)):
            digest.update(self._frame(index).key)
        return b"frames" + digest.digest()

    def choose(self, geometry: VideoGeometry) -> tuple[VideoInfo, list[int]]:
        metadata, count = self._metadata, len(self._frames)
        fps, places = metadata.fps or _ASSUMED_FPS, metadata.frames_indices or range(count)
        if len(places) != count or any(later < earlier for earlier, later in pairwise(places)):
            raise RequestError(f"frames_indices in the video's metadata must be {count} ascending numbers")
        duration = metadata.duration or (metadata.total_num_frames or places[-1] + 1) / fps
        check_frame_size(*(size := self._frame(0).size))
        info = VideoInfo(size, count, fps * (count / (places[-1] + 1)), duration, [at / fps for at in places])
        return info, geometry.sample(info) if metadata.do_sample_frames else list(range(count))

    def resized(self, sample: Sample, resample: int) -> tuple[Size, list[bytes]]:
        import numpy as np  # which only the SDK's callers get as far as needing

        from vlm.media.video_resize import resize_frame

        frames = []
        for index in sample.indices:
            if self._stopped():
                raise CancelledError
            frames.append(self._frame(index).process(lambda it: resize_frame(np.asarray(it), sample.sizes, resample)))
        return sample.sizes[-1], frames

    def _frame(self, index: int) -> LazyImage:
        return LazyImage(self._frames[index], self._param)
