"""What every other package builds on: vocabulary, datasets, image preprocessing, metrics and file formats.

It needs no torch, so that it runs on the deployment device.
"""

from czsl_core.errors import CheckFailed, CzslError, ImageError

__all__ = ["CheckFailed", "CzslError", "ImageError"]
