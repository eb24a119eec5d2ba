"""Model families, one file each, and the finding of a checkpoint's family."""

from vlm.models.discovery import describe
from vlm.models.registry import family_of, image_geometry

__all__ = ["describe", "family_of", "image_geometry"]
