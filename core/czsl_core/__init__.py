"""Vocabulary, data sets, images and metrics. Needs only numpy and Pillow."""

from czsl_core.errors import CheckFailed, CzslError, ImageError

__all__ = ["CheckFailed", "CzslError", "ImageError"]
