"""Runs bundles, with no torch."""

from czsl_runtime.answers import Answer, Prediction
from czsl_runtime.building import build
from czsl_runtime.engines.cache import EngineOptions
from czsl_runtime.predictor import Predictor
from czsl_runtime.video import Frame

__all__ = ["Answer", "EngineOptions", "Frame", "Prediction", "Predictor", "build"]
