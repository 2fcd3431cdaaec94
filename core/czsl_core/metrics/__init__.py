"""Accuracy metrics for compositional zero-shot learning.

`protocol` computes the standard metrics from scores, and `curve` the trade-off between seen and unseen accuracy
that they rest on. `intervals` says how far they would move on other photos and pairs, `bootstrap` compares two
models, and `reliability` measures the calibration of confidences.
"""

from czsl_core.metrics.curve import Curve, OperatingPoint
from czsl_core.metrics.protocol import BiasSweep, Metrics, evaluate_scores

__all__ = ["BiasSweep", "Curve", "Metrics", "OperatingPoint", "evaluate_scores"]
