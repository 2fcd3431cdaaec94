"""Measures the accuracy and speed of runs and bundles. Torch is imported only when a run is given."""

from czsl_benchmarks.accuracy.evaluate import evaluate
from czsl_benchmarks.accuracy.reproduce import reproduce
from czsl_benchmarks.html_report import report
from czsl_benchmarks.model_info import describe
from czsl_benchmarks.speed.compare import compare
from czsl_benchmarks.speed.latency import bench
from czsl_benchmarks.system.doctor import doctor

__all__ = ["bench", "compare", "describe", "doctor", "evaluate", "report", "reproduce"]
