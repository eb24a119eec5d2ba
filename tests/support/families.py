"""The families that tests/models/test_matrix.py and the equal-bits test run, each as a function that saves one."""

import pytest

from tests.support import gemma, qwen, qwen3_5
from vlm.config import EngineConfig
from vlm.models.discovery import resolve_settings
from vlm.models.registry import image_geometry, video_geometry

# A window and an image should each be under about 40 tokens, and the context at least 1,024.
FAMILIES = {
    "gemma3": gemma.save_gemma3,
    "gemma3_text": gemma.save_gemma3_text,
    "gemma4_moe": gemma.save_gemma4_moe,
    "gemma4_small": gemma.save_gemma4_small,
    "gemma4_text": gemma.save_gemma4_text,
    "gemma4_unified": gemma.save_gemma4_unified,
    "gemma4_unified_text": gemma.save_gemma4_unified_text,
    "lighton_ocr": qwen.save_lighton_ocr,
    "qwen2": qwen.save_qwen2,
    "qwen2_vl": qwen.save_qwen2_vl,
    "qwen2_5_vl": qwen.save_qwen2_5_vl,
    "qwen3": qwen.save_qwen3,
    "qwen3_5": qwen3_5.save_qwen3_5,
    "qwen3_5_moe": qwen3_5.save_qwen3_5_moe,
    "qwen3_5_text": qwen3_5.save_qwen3_5_text,
    "qwen3_5_moe_text": qwen3_5.save_qwen3_5_moe_text,
    "qwen3_moe": qwen.save_qwen3_moe,
    "qwen3_vl": qwen.save_qwen3_vl,
    "qwen3_vl_moe": qwen.save_qwen3_vl_moe,
}
# The scheduler sees nothing in these that it does not in another, so `make test` does not run them under pressure.
PLAIN = {"lighton_ocr", "qwen2_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"}
PLAIN |= {"qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"}
PLAIN |= {"gemma3_text", "gemma4_moe", "gemma4_text", "gemma4_unified", "gemma4_unified_text"}


def full_only(*values, **options):
    """A case that only `make test-families` runs."""
    return pytest.param(*values, marks=pytest.mark.families, **options)


def takes_images(folder):
    return image_geometry(resolve_settings(EngineConfig(model=folder)), None) is not None


def takes_video(folder):
    return video_geometry(resolve_settings(EngineConfig(model=folder)), None) is not None
