"""SmolVLM2: Idefics3 under another name, trained also on videos, which it sees as frames with their times as text."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from PIL import Image

from vlm.config import Positive, VideoSampling
from vlm.media.video_geometry import CaptionedFrames, VideoGeometry
from vlm.models.family import ReferenceImages, VideoConfig
from vlm.models.idefics3 import Idefics3, Idefics3Config
from vlm.tokenizer.base import TokenizerClass


class SmolVLMConfig(Idefics3Config, kw_only=True):
    tower_type = "smolvlm_vision"


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Positive


class _Sampling(msgspec.Struct, frozen=True):
    max_frames: Positive
    fps: Annotated[float, msgspec.Meta(gt=0)]
    video_size: _Edge | None = None


class SmolVLMVideoConfig(VideoConfig, kw_only=True):
    default_resample = Image.Resampling.LANCZOS

    size: _Edge | None = None
    video_sampling: _Sampling | None = None  # wins over the next two
    num_frames: Positive | None = None
    fps: Annotated[float, msgspec.Meta(gt=0)] | None = None


class SmolVLM(Idefics3):
    config_class = SmolVLMConfig
    tokenizer_class = TokenizerClass(forced=True)
    takes_video = True

    def video_geometry(self, max_edge: int | None) -> VideoGeometry:
        video = self.read_video_config(SmolVLMVideoConfig)
        # Where a checkpoint names no sampling, that of the published ones.
        sampling = video.video_sampling or _Sampling(video.num_frames or 64, video.fps or 1)
        return CaptionedFrames(
            image=self.geometry(max_edge),
            resample=video.filter,
            fps=sampling.fps,
            max_frames=sampling.max_frames,
            longest_edge=(video.size or sampling.video_size or _Edge(1456)).longest_edge,
        )

    @staticmethod
    def reference_video_template() -> str | None:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return DEFAULT_CHAT_TEMPLATE

    @staticmethod
    def reference_processor(folder: str) -> Any:
        import transformers
        from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor

        from vlm.models.reference_video import joined_processor, load_video_processor

        return joined_processor(
            transformers.SmolVLMProcessor,
            folder,
            transformers.SmolVLMImageProcessorPil.from_pretrained(folder),
            load_video_processor(SmolVLMVideoProcessor, folder),
            image_seq_len=transformers.SmolVLMProcessor.get_processor_dict(folder)[0].get("image_seq_len", 169),
        )

    @classmethod
    def reference_videos(
        cls, folder: str, text: str, paths: list[str], max_edge: int | None, sampling: VideoSampling
    ) -> ReferenceImages:
        processor = cls.reference_processor(folder)
        videos = processor.video_processor
        edge = videos.size["longest_edge"]
        batch = processor(
            text=text,
            videos=paths,
            size={"longest_edge": min(edge, max_edge or edge)},
            do_sample_frames=True,
            num_frames=sampling.num_frames or videos.num_frames,
            fps=sampling.fps or videos.fps,
            add_special_tokens=False,
            return_tensors="pt",
        )
        text = processor.tokenizer.decode(batch["input_ids"][0], clean_up_tokenization_spaces=False)
        # The shorter videos are padded with frames of zeros, which the model leaves out.
        frames = batch["pixel_values"].flatten(0, 1)
        return ReferenceImages(text, [frame for frame in frames if frame.any()], {"pixel_values": frames[None]})
