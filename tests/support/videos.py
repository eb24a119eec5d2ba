"""Clips encoded from a real photo, and a random-weight SmolVLM2."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tests.support.checkpoints import save_idefics3
from tests.support.photos import photo

# What makes each encoder quick, and gives its clips B-frames and several keyframes.
_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "keyint=12:scenecut=0:log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "g": "12"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "g": "12"},
    "mpeg4": {"bf": "2", "g": "12"},
}


def pan(count, size=(96, 64), name="astronaut"):
    """Frames of which no two are alike, as [count, height, width, RGB]."""
    scene, (width, height) = np.asarray(photo(name).resize((size[0] + 200, size[1] + 200))), size
    corners = [(step * 7 % 199, step * 3 % 193) for step in range(count)]
    return np.stack([scene[y : y + height, x : x + width] for x, y in corners])


def save_video(path, frames=40, codec="libx264", rate=10, times=None, options=None, muxer=None, prepare=None):
    """`frames` is an array or a count. `times` are in milliseconds. `prepare` is given the stream."""
    frames = pan(frames) if isinstance(frames, int) else frames
    tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
    with av.open(str(path), "w", options=muxer or {}) as file:
        stream = file.add_stream(codec, rate, _ENCODER_OPTIONS.get(codec, {}) | (options or {}), time_base=tick)
        stream.height, stream.width = frames.shape[1:3]
        stream.codec_context.time_base = tick
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = times[index] if times else index, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return Path(path)


def watching(*parts):
    """A user's turn from strings, images, and videos given as paths, bytes or arrays."""
    kinds = ["text" if isinstance(p, str) else "image_pil" if hasattr(p, "getpixel") else "video" for p in parts]
    return [{"role": "user", "content": [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]}]


def save_smolvlm2(folder):
    """As in the published ones, the template has no videos. A frame is 4 tokens, and at most 12 are taken."""
    save_idefics3(folder)

    def edit(name, change):
        (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))

    def renamed(config):
        config["vision_config"]["model_type"] = "smolvlm_vision"
        return config | {"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"]}

    sampling = {"fps": 1, "max_frames": 12, "video_size": {"longest_edge": 64}}
    edit("config.json", renamed)
    edit("preprocessor_config.json", lambda old: old | {"video_sampling": sampling})
    edit("processor_config.json", lambda old: old | {"processor_class": "SmolVLMProcessor"})
    return str(folder)
