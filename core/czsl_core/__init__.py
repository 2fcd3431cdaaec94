"""What every other package builds on: vocabulary, datasets, image preprocessing, metrics and file formats.

It needs no torch, so that it runs on the deployment device.
"""

import os

from czsl_core.errors import CheckFailed, CzslError, ImageError

__all__ = ["CheckFailed", "CzslError", "ImageError"]

# These libraries read their variable when they are imported, and every package here imports this one before them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
