"""Runs bundles, with no torch."""

from czsl_runtime.backends.trt.cache import EngineOptions
from czsl_runtime.backends.trt.prebuild import build
from czsl_runtime.media.video import Frame
from czsl_runtime.predictor import Predictor
from czsl_runtime.results import Answer, Prediction

__all__ = ["Answer", "EngineOptions", "Frame", "Prediction", "Predictor", "build"]
