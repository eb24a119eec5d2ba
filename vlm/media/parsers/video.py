"""Videos, read by FFmpeg through PyAV. Frames are numbered from 0, in the order in which they are shown."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import av
import av.logging
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type

from vlm.errors import RequestError
from vlm.media.video import CONTAINERS, MAX_FRAME_PIXELS, MAX_FRAMES, check_frame_size, container_of
from vlm.media.video_geometry import VideoInfo
from vlm.media.video_resize import resize_frame

# FFmpeg has hundreds more, most of which have had little scrutiny.
_DECODERS = (
    *("h264", "hevc", "vp8", "vp9", "libdav1d", "prores", "mjpeg"),
    *("mpeg4", "msmpeg4v2", "msmpeg4", "h263", "mpeg1video", "mpeg2video"),
)
_MOST_THREADS = 4  # each holds frames of its own
_MOST_STRETCH = 4  # far more is a mistake in the header
_CUT_OFF = "the video is cut off: its end is missing"
_ENCRYPTED = "the video is encrypted; save a copy without its protection"
_LOGGED_FAULTS = {
    "ended prematurely": _CUT_OFF,
    "external track": "the video refers to other files, which are never opened; save a self-contained copy",
}


class _Index(NamedTuple):
    """Packets are numbered from 0, in the order in which they are stored and decoded."""

    stamps: list[int]  # each frame's time, in the stream's ticks
    packets: list[int]  # the packet that holds each frame
    keyframes: list[tuple[int, int]]  # time and packet
    end: int  # when the last frame ends


def probe(file: BinaryIO) -> VideoInfo:
    """From the packets and not from the header, whose count is absent in WebM and ignores an MP4's edit list."""
    with _open(file) as (container, stream):
        stamps, _, _, end = _index(container, stream)
        assert stream.time_base
        tick, rate, frames = stream.time_base, stream.average_rate, len(stamps)
        stretch = stream.sample_aspect_ratio or 1
        stretch = stretch if 1 / _MOST_STRETCH <= stretch <= _MOST_STRETCH else 1
        size = max(1, round(stream.width * stretch)), stream.height
    times = (np.array(stamps, np.float64) - stamps[0]) * float(tick)
    # Containers round times. A rate is constant if it puts no frame nearer to another's time than to its own.
    if rate and np.abs(times * float(rate) - np.arange(frames)).max() < 0.5:
        return VideoInfo(size, frames, float(rate), float(frames / Fraction(rate)))
    duration = float((end - stamps[0]) * tick)
    return VideoInfo(size, frames, frames / duration, duration, times.tolist())


def frames(file: BinaryIO, indices: list[int], sizes: list[list[int]], resample: int) -> tuple[list[int], list[bytes]]:
    """These frames' size and RGB pixels, upright and resized. `sizes` are for a frame as it is stored."""
    with _open(file) as (container, stream):
        index = _index(container, stream)
    found: dict[int, bytes] = {}
    turn = None
    for decode in (_from_keyframes, _from_the_start):  # what a container calls a keyframe is not always one
        with _open(file) as (container, stream), suppress(av.InvalidDataError):
            for number, frame in decode(container, stream, index, [each for each in indices if each not in found]):
                if turn is None:
                    turn = _turn_of(frame)
                    sizes = [size[::-1] for size in sizes] if turn.transposed else sizes
                found[number] = resize_frame(turn.applied(frame.to_ndarray(format="rgb24")), sizes, resample)
        if len(found) == len(indices):
            return sizes[-1], [found[number] for number in indices]
    raise RequestError("the video is corrupt: some of its frames cannot be decoded")


@contextmanager
def _open(file: BinaryIO) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """With one demuxer and no protocol, so that nothing in the file can lead to another file or to a URL."""
    file.seek(0)
    demuxer = container_of(file.read(1024))
    if _declares_more_bytes(file, demuxer):
        raise RequestError(_CUT_OFF)
    file.seek(0)
    pixels = {"max_pixels": str(MAX_FRAME_PIXELS)}
    limits = pixels | {"protocol_whitelist": "none", "codec_whitelist": ",".join(_DECODERS)}
    try:
        with _heeding_the_log():
            container = av.open(file, "r", format=demuxer, options=limits, metadata_errors="replace")
    except (av.FFmpegError, OSError):
        raise RequestError(f"the {CONTAINERS[demuxer]} file is cut off or corrupt") from None
    with container:
        stream = _video_stream(container)
        decoder = stream.codec_context
        decoder.options, decoder.thread_type = pixels, "AUTO"
        decoder.thread_count = min(_MOST_THREADS, os.cpu_count() or 1)
        yield container, stream


def _declares_more_bytes(file: BinaryIO, demuxer: str) -> bool:
    """Whether an MP4's or an AVI's outermost parts run past its end. FFmpeg would play what is there."""
    size, start = file.seek(0, os.SEEK_END), 0
    while demuxer != "matroska" and start + 16 <= size:
        file.seek(start)
        header = file.read(16)
        if demuxer == "avi":
            name, length = header[:4], 8 + int.from_bytes(header[4:8], "little")
        else:
            name, length = header[4:8], int.from_bytes(header[:4])
            length = int.from_bytes(header[8:]) if length == 1 else length
        if (start := start + length) > size:
            # Some phones append data of their own, and an AVI that was written to a pipe has no length.
            return name in (b"RIFF", b"moov", b"moof", b"mdat") and header[4:8] != b"\xff" * 4
        if length < 8:
            break
    return False


@contextmanager
def _heeding_the_log() -> Iterator[None]:
    """Raise the faults that demuxers only log. Not for decoding, whose threads can deadlock in PyAV's logger."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield
    finally:
        av.logging.set_level(None)
    for words, cause in _LOGGED_FAULTS.items():
        if any(words in message for _, _, message in log):
            raise RequestError(cause)


def _video_stream(container: InputContainer) -> av.VideoStream:
    covers = av.stream.Disposition.attached_pic
    if (stream := next((each for each in container.streams.video if not each.disposition & covers), None)) is None:
        raise RequestError("the file has no video stream")
    if "enc_key_id" in stream.metadata:
        raise RequestError(_ENCRYPTED)
    if stream.codec_context is None or stream.codec_context.name not in _DECODERS:
        name = stream.codec_context.name if stream.codec_context else "unknown or encrypted"
        raise RequestError(f"the video's codec ({name}) is not supported; use H.264, HEVC, VP9 or AV1")
    return stream


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[int, av.Packet]]:
    return enumerate(packet for packet in container.demux(stream) if packet.size)


def _has_no_stamps(container: InputContainer) -> bool:
    """AVI stores no times of showing, and those that FFmpeg makes up are out of order where there are B-frames."""
    return container.format.name == "avi"


@_heeding_the_log()
def _index(container: InputContainer, stream: av.VideoStream) -> _Index:
    shown: dict[int, int] = {}
    keyframes: list[tuple[int, int]] = []
    end, no_stamps = 0, _has_no_stamps(container)
    for number, packet in _packets(container, stream):
        if number >= MAX_FRAMES:
            raise RequestError(f"the video has more than {MAX_FRAMES} frames; cut it into parts")
        if packet.has_sidedata("encryption_info"):
            raise RequestError(_ENCRYPTED)
        if packet.is_corrupt:
            raise RequestError(_CUT_OFF)
        if (stamp := packet.dts if no_stamps else packet.pts) is None:
            continue
        if packet.is_keyframe:
            keyframes.append((stamp, number))
        # An edit list hides frames, and those before the first keyframe cannot be decoded.
        if keyframes and stamp >= keyframes[0][0] and not packet.is_discard:
            shown[stamp] = number
            end = max(end, stamp + max(1, packet.duration or 0))
    if not shown:
        raise RequestError("the video is empty: it has no frames")
    check_frame_size(stream.width, stream.height)
    stamps = sorted(shown)
    return _Index(stamps, [shown[stamp] for stamp in stamps], sorted(keyframes), end)


def _from_keyframes(
    container: InputContainer, stream: av.VideoStream, index: _Index, wanted: list[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Decode only from each frame's keyframe up to it. Packets are passed over, since not every file has an index."""
    if _has_no_stamps(container):
        return
    needed: set[int] = set()
    for number in wanted:
        _, start = index.keyframes[bisect_right(index.keyframes, (index.stamps[number], MAX_FRAMES)) - 1]
        needed.update(range(start, index.packets[number] + 1))
    numbers, decoder = {index.stamps[number]: number for number in wanted}, stream.codec_context
    for position, packet in _packets(container, stream):
        if position not in needed:
            continue
        needed.remove(position)
        decoded = decoder.decode(packet)
        if position + 1 not in needed:
            decoded += decoder.decode(None)
            decoder.flush_buffers()
        for frame in decoded:
            if frame.pts in numbers and not frame.is_corrupt:
                yield numbers.pop(frame.pts), frame
        if not needed:
            return


def _from_the_start(
    container: InputContainer, stream: av.VideoStream, index: _Index, wanted: list[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Decode every frame. Where a packet gives no picture, take the one that a player would still be showing."""
    left, showing = wanted[::-1], None
    for ordinal, frame in enumerate(container.decode(stream)):
        number = ordinal if _has_no_stamps(container) else bisect_right(index.stamps, frame.pts or 0) - 1
        while left and left[-1] <= number:
            taken = left.pop()
            yield taken, frame if taken == number else showing or frame
        if not left:
            return
        showing = frame
    if showing and left == [len(index.stamps) - 1]:
        yield left[0], showing


class _Turn(NamedTuple):
    transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    def applied(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.row_step, :: self.column_step]


def _turn_of(frame: av.VideoFrame) -> _Turn:
    """The display matrix, to the nearest quarter turn. It shows the pixel at (x, y) at (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return _Turn()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    down, across = (b, c) if (transposed := abs(b) > abs(a)) else (d, a)
    return _Turn(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)
