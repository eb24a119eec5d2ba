"""Runs the two sides in turn. Ids and pixels need no weights, so a difference there is found in seconds."""

import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from vlm.chat.builder import PromptBuilder
from vlm.chat.templates.jinja import given_template
from vlm.config import EngineConfig
from vlm.errors import ConfigError, VLMError
from vlm.media.memory import return_freed_memory
from vlm.models import family_of, image_geometry, resolve_model
from vlm.models.discovery import resolve_settings
from vlm.models.family import VisionFamily
from vlm.models.registry import video_geometry
from vlm.prompt import ChatInput, ContextLimit, Prompt
from vlm.verify import measures
from vlm.verify.cases import Case, engine_answers, make_cases, save_generated_video
from vlm.verify.reference_adapter import apply_adapter, link_files, require_peft
from vlm.verify.reference_model import ReferenceModel, pin_longrope, reference_dtype, reference_settings
from vlm.verify.reference_prompts import Inputs, ReferencePrompts, mistral_inputs, tower_arguments
from vlm.verify.reference_rounding import round_weights
from vlm.verify.report import Report
from vlm.verify.tower import engine_embeddings

logger = logging.getLogger("vlm")

_NOT_GIVEN_TO_THE_REFERENCE = (
    *("tokenizer", "hf_overrides", "rope_scaling", "default_chat_template_kwargs"),
    *("mm_processor_kwargs", "keep_newest_images"),
)


def verify(
    config: EngineConfig, picture: Image.Image | None = None, reference: str | None = None, video: Path | None = None
) -> Report:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _unrounded_inputs(), tempfile.TemporaryDirectory(prefix="vlm-") as folder:
        verification = _Verification(config, reference, Path(folder))
        verification.run(picture, verification.choose_video(video, Path(folder)))
    return verification.report


class _Verification:
    def __init__(self, config: EngineConfig, reference: str | None, scratch: Path) -> None:
        self._config, self._spec = config, resolve_settings(config)
        if self._spec.weights_format == "mistral" and not reference:
            raise ConfigError(
                f"{config.model} is read in Mistral's own layout, which transformers cannot load; name a copy that it "
                "can with --reference, which may be the same model if that holds both layouts"
            )
        if self._spec.mistral_tokenizer and config.chat_template:
            raise ConfigError("no reference puts --chat-template on Mistral's own tokenizer; add --tokenizer-mode hf")
        for name in _NOT_GIVEN_TO_THE_REFERENCE:
            if getattr(config, name) is not None and not reference:
                raise ConfigError(f"the reference does not get {name}; name a copy with that change in --reference")
        self.report = Report(config.model, reference or config.model)
        same = self.report.reference == config.model
        self._reference = resolve_model(
            EngineConfig(
                model=self.report.reference,
                revision=config.revision if same else None,
                lora_modules=config.lora_modules if same else None,
                download_dir=config.download_dir,
                hf_token=config.hf_token,
                load_format="hf",
                config_format="hf",
            )
        )
        if self._reference.adapter:
            require_peft()
            self._reference = replace(self._reference, folder=link_files(self._reference, scratch / "reference"))
        with _in_transformers():
            self._settings: Any = reference_settings(self._reference.folder)

    def choose_video(self, given: Path | None, folder: Path) -> Path | None:
        """The user's, or one that is made in `folder`. None if the model takes none."""
        config = self._config
        try:
            takes_video = config.max_videos and video_geometry(self._spec, config.max_image_edge)
        except ConfigError as error:
            self.report.notes.append(f"No video is compared, since {error}.")
            takes_video = None
        if given and not takes_video:
            raise ConfigError(f"--video was given, but {config.model} takes no videos with these flags")
        if given:
            self.report.notes.append(
                "transformers' reader ignores rotation, edit lists, non-square pixels and variable frame rates, "
                "so a video with one of those may differ."
            )
        return given or (save_generated_video(folder / "video.mp4") if takes_video else None)

    def run(self, picture: Image.Image | None, video: Path | None) -> None:
        config, spec, report = self._config, self._spec, self.report
        geometry = image_geometry(spec, config.max_image_edge)
        max_images = config.max_images if geometry else 0
        if picture and not max_images:
            raise ConfigError(f"--image was given, but {config.model} takes no images with these flags")
        cases, builder = make_cases(picture, max_images, video), PromptBuilder(config, spec, geometry)
        unlimited = ContextLimit(sys.maxsize)
        prompts = [builder.build(builder.render(ChatInput(case.messages)), unlimited) for case in cases]
        with _in_transformers():
            if spec.mistral_tokenizer:
                report.notes.append("The reference's prompt ids and pixels are mistral-common's.")
                inputs = mistral_inputs(
                    Path(spec.tokenizer_folder, spec.mistral_tokenizer), cases, config.max_image_edge
                )
            else:
                template = given_template(config.chat_template) if config.chat_template else None
                reference = ReferencePrompts(self._reference.folder, self._settings, template)
                chats = [case.as_parts if geometry else case.messages for case in cases]
                inputs = [
                    reference.inputs(messages, config.max_image_edge, config.video_sampling) for messages in chats
                ]
        for compare in (self._compare_ids, self._compare_pixels, self._compare_models):
            if not report.first_difference:
                compare(cases, prompts, inputs)
        report.skip_the_rest()

    def _compare_ids(self, cases: list[Case], prompts: list[Prompt], inputs: list[Inputs]) -> None:
        gaps = {
            case.name: measures.ids_gap(prompt.token_ids, theirs.token_ids)
            for case, prompt, theirs in zip(cases, prompts, inputs, strict=True)
        }
        self.report.add("prompt ids", gaps, 0)

    def _compare_pixels(self, cases: list[Case], prompts: list[Prompt], inputs: list[Inputs]) -> None:
        family, gaps = family_of(self._spec), {}
        for case, prompt, theirs in zip(cases, prompts, inputs, strict=True):
            if case.has_pixels and isinstance(family, VisionFamily):
                ours = [measures.normalised(span.tile, family.tower) for span in prompt.spans]
                gaps[case.name] = measures.pixels_gap(ours, theirs.tiles)
                if self._spec.mistral_tokenizer:
                    theirs.arguments.update(tower_arguments(ours))
        tolerance = measures.MISTRAL_PIXELS if self._spec.mistral_tokenizer else measures.PIXELS
        self.report.add("pixels", gaps, tolerance)

    def _compare_models(self, cases: list[Case], prompts: list[Prompt], inputs: list[Inputs]) -> None:
        config, spec, report = self._config, self._spec, self.report
        reference_dtype(self._reference)  # so that a model too large for transformers is refused before the wait
        logger.info("Running this engine")
        answers, embeddings = engine_answers(config, cases, prompts), {}
        _free_memory()
        if any(case.has_pixels for case in cases):
            embeddings = engine_embeddings(config, spec, prompts)
            _free_memory()
            if config.distributed_executor_backend == "ray":
                report.notes.append("Image embeddings come from one local rank; the logits cover the Ray layout.")

        dtype = reference_dtype(self._reference)
        logger.info("Running transformers in %s", dtype)
        if kept := pin_longrope(self._settings, spec.max_model_len):
            report.notes.append(f"Both sides use LongRoPE's {kept} factors, which transformers would choose by length.")
        formats = measures.formats_in_play(config, spec, dtype)
        if measures.INT8_BY_ROWS in formats:
            report.notes.append(
                "Rounding inputs by row can move logits nearly as far as a fault; --kernels reference does not round."
            )
        tolerance = measures.tolerance_of(formats)
        embedding_gaps, logit_gaps = {}, {}
        with _in_transformers():
            model = self._load_reference(dtype)
            for case, prompt, theirs, answer in zip(cases, prompts, inputs, answers, strict=True):
                logprobs = model.logprobs_at(answer, theirs.arguments)
                logit_gaps[case.name] = measures.logits_gap(answer, logprobs, tolerance.excused_share)
                if case.has_pixels:
                    assert model.image_embeddings is not None
                    ours = [embeddings[span.tile.key] for span in prompt.spans]
                    embedding_gaps[case.name] = measures.embeddings_gap(ours, model.image_embeddings)

        layout = f"TP {config.tensor_parallel_size} x PP {config.pipeline_parallel_size}"
        report.notes.insert(0, f"{layout} against transformers in {dtype}. Formats in play: {', '.join(formats)}.")
        report.add("image embeddings", embedding_gaps, tolerance.embeddings)
        report.add("logits", logit_gaps, tolerance.logits)

    def _load_reference(self, dtype: str) -> ReferenceModel:
        reference, notes = ReferenceModel.widened(self._reference, self._settings, dtype)
        if self._reference.adapter:
            notes.append(apply_adapter(reference.model, self._reference, merge=bool(self._spec.rounding)))
        if note := round_weights(reference.model, self._config, self._spec):
            notes.append(note)
        self.report.notes += notes
        return reference


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()


@contextmanager
def _unrounded_inputs() -> Iterator[None]:
    """A GPU that rounded FP8 products' inputs would differ from the reference by as much as a fault does."""
    if "VLM_FP8_ACTIVATIONS" in os.environ:
        yield
        return
    os.environ["VLM_FP8_ACTIVATIONS"] = "0"
    try:
        yield
    finally:
        del os.environ["VLM_FP8_ACTIVATIONS"]


@contextmanager
def _in_transformers() -> Iterator[None]:
    """A failure of the reference says nothing about the engine, and must not read as if it did."""
    try:
        yield
    except VLMError:
        raise
    except ImportError as error:
        raise ConfigError(f"the reference needs a package that is not installed: {error}") from None
    except Exception as error:  # transformers' errors share no base class
        raise ConfigError(f"the reference failed: {type(error).__name__}: {error}") from error
