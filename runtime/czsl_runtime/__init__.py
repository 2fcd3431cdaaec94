"""Runs bundles, with no torch."""

from czsl_runtime.building import build
from czsl_runtime.engines.cache import EngineOptions
from czsl_runtime.predictor import Prediction, Predictor

__all__ = ["EngineOptions", "Prediction", "Predictor", "build"]
