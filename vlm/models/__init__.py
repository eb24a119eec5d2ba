"""Model families, one file each, and the finding of a checkpoint's family."""

from vlm.models.discovery import resolve_model
from vlm.models.registry import family_of, image_geometry

__all__ = ["family_of", "image_geometry", "resolve_model"]
