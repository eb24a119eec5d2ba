"""The prompts that both sides answer, and this engine's answers, through the SDK and with the user's layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from PIL import Image

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.prompt import Prompt
from vlm.sampling_params import SamplingParams
from vlm.sdk import LLM

_TEXT = (
    "A ferry leaves the harbour at 9:40 and takes 85 minutes to reach the island, where it waits for a quarter of "
    "an hour before it sails back. When does it return? Explain each step, then say what could delay it."
)


_REPLY_TOKENS = 16
_TOP = 10


@dataclass(frozen=True)
class Case:
    name: str
    parts: tuple[str | Image.Image | Path, ...]  # of one user's turn; a path is a video

    @property
    def has_pixels(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.as_parts if self.has_pixels else [{"role": "user", "content": self.parts[0]}]

    @property
    def as_parts(self) -> list[dict[str, Any]]:
        """The messages with a list for content, which is all that some vision models' templates read."""
        kinds = ["text" if isinstance(p, str) else "video" if isinstance(p, Path) else "image_pil" for p in self.parts]
        content = [{"type": kind, kind: part} for kind, part in zip(kinds, self.parts, strict=True)]
        return [{"role": "user", "content": content}]


def make_cases(picture: Image.Image | None, max_images: int, video: Path | None = None) -> list[Case]:
    """Text, one image, and two of different shapes, as far as `max_images` allows; then the video."""
    first = picture or _generated(601, 410)
    second = _generated(150, 333) if first.width >= first.height else _generated(333, 150)
    cases = [
        Case("text", (_TEXT,)),
        Case("one image", (first, "Describe this image in detail.")),
        Case("two images", (second, "Here is another.", first, "How do the two images differ?")),
    ]
    return cases[: max_images + 1] + ([Case("video", (video, "Describe this video in detail."))] if video else [])


def save_generated_video(path: Path) -> Path:
    """A pan of 2.6 seconds, so that Qwen's last tile has one frame, and no two frames are alike."""
    import av

    scene = _generated(480, 360)
    with av.open(str(path), "w", format="mp4") as file:
        stream = file.add_stream("mpeg4", rate=10, width=320, height=240, options={"bf": "2", "g": "8"})
        for step in range(26):
            frame = av.VideoFrame.from_image(scene.crop((6 * step, 4 * step, 6 * step + 320, 4 * step + 240)))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def _generated(width: int, height: int) -> Image.Image:
    """Detail at every scale and no symmetry, so that a misplaced patch or channel shows."""
    random, pixels = np.random.default_rng(width), np.zeros((height, width, 3))
    for cell, share in ((128, 0.6), (24, 0.3), (3, 0.1)):
        cells = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        pixels += share * np.asarray(Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]  # the prompt, and the reply without its last token
    logprobs: dict[int, dict[int, float]]  # by position: the likeliest tokens to follow it
    reply_length: int


def engine_answers(config: EngineConfig, cases: list[Case], prompts: list[Prompt]) -> list[Answer]:
    """The prompts run as one batch. Their logprobs cover prefill, and the replies' cover decoding."""
    params = SamplingParams(
        temperature=0, max_tokens=_REPLY_TOKENS, ignore_eos=True, logprobs=_TOP, prompt_logprobs=_TOP
    )
    with LLM(**asdict(replace(config, max_logprobs=_TOP))) as llm:
        try:
            outputs = llm.chat([case.messages for case in cases], params, use_tqdm=False)
        except RequestError as error:
            raise ConfigError(f"{error}; raise --max-model-len, or lower --max-image-edge") from None
    answers = []
    for prompt, output in zip(prompts, outputs, strict=True):
        choice, slots = output.outputs[0], {slot for span in prompt.spans for slot in span.slots}
        assert output.prompt_logprobs and choice.logprobs
        # transformers would take a sampled image token for a slot, so the reply ends at one.
        ends = {prompt.token_ids[slot] for slot in slots}
        length = next((at + 1 for at, token in enumerate(choice.token_ids) if token in ends), len(choice.token_ids))
        rows = [*output.prompt_logprobs[1:], *choice.logprobs[:length]]
        # No model is trained to predict from inside an image, and its guesses there are mostly rounding noise.
        logprobs = {
            at: {token: entry.logprob for token, entry in row.items()}
            for at, row in enumerate(rows)
            if row and (at not in slots or at == len(prompt.token_ids) - 1)
        }
        answers.append(Answer([*output.prompt_token_ids, *choice.token_ids[: length - 1]], logprobs, length))
    return answers
