"""Inference on exported bundles, with ONNX Runtime or TensorRT and without torch.

Start at `predictor.py`. A `Predictor` preprocesses images, runs them on a backend (`backends/`), and turns the
best scores into named pairs (`results.py`). `bundle.py` reads the exported files, `scoring/` is the numpy
reference for the scorer graph, and `media/` reads folders, videos and cameras.
"""

from czsl_core.options import EngineOptions
from czsl_runtime.backends.trt.prebuild import build
from czsl_runtime.media.video import Frame
from czsl_runtime.predictor import Predictor
from czsl_runtime.results import Answer, Prediction

__all__ = ["Answer", "EngineOptions", "Frame", "Prediction", "Predictor", "build"]
