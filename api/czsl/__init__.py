"""Trains models that recognise a state and an object, exports them, and predicts. Every public name is here.

Importing this needs no torch. The functions that train or load a run import it when they are called.
"""

from typing import TYPE_CHECKING, Any

from czsl_benchmarks import bench, compare, describe, doctor, evaluate, report, reproduce
from czsl_core import CheckFailed, CzslError, ImageError
from czsl_core.data.checks import check, split
from czsl_core.errors import require_training
from czsl_core.metrics import Metrics, evaluate_scores
from czsl_core.options import Budget, Deployment, ReadOptions
from czsl_export import export, export_standalone, optimize, relabel
from czsl_export.inference.load_model import open_predictor
from czsl_export.search.select import pick
from czsl_export.verify import verify
from czsl_runtime import Answer, EngineOptions, Frame, Prediction, Predictor, build
from czsl_runtime.server import serve
from czsl_train import Epoch, TrainConfig, distill, train
from czsl_train.trust import trust

if TYPE_CHECKING:
    from czsl_train.methods import *  # noqa: F403

__all__ = [
    "Answer",
    "Budget",
    "CheckFailed",
    "CzslError",
    "Deployment",
    "EngineOptions",
    "Epoch",
    "Frame",
    "ImageError",
    "Metrics",
    "Prediction",
    "Predictor",
    "ReadOptions",
    "TrainConfig",
    "bench",
    "build",
    "check",
    "compare",
    "describe",
    "distill",
    "doctor",
    "evaluate",
    "evaluate_scores",
    "export",
    "export_standalone",
    "open_predictor",
    "optimize",
    "pick",
    "relabel",
    "report",
    "reproduce",
    "serve",
    "split",
    "train",
    "trust",
    "verify",
]
# What a custom method builds on. These need torch, so they are imported when they are first used.
_METHOD_NAMES = ("Features", "Fusion", "Labels", "Method", "PromptedMethod", "Setup", "learned", "lookup", "unit")


def __getattr__(name: str) -> Any:
    if name not in _METHOD_NAMES:
        raise AttributeError(f"module 'czsl' has no attribute '{name}'")
    require_training()
    from czsl_train import methods

    return getattr(methods, name)
