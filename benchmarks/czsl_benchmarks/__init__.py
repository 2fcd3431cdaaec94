"""Measures runs and bundles. It imports torch only when it is given a run."""

from czsl_benchmarks.comparison import compare
from czsl_benchmarks.description import describe
from czsl_benchmarks.diagnosis import doctor
from czsl_benchmarks.evaluation import evaluate
from czsl_benchmarks.inventory import check, split
from czsl_benchmarks.latency import bench
from czsl_benchmarks.models import open_predictor
from czsl_benchmarks.picking import pick
from czsl_benchmarks.reporting import report
from czsl_benchmarks.reproduction import reproduce
from czsl_benchmarks.verification import verify

__all__ = [
    "bench",
    "check",
    "compare",
    "describe",
    "doctor",
    "evaluate",
    "open_predictor",
    "pick",
    "report",
    "reproduce",
    "split",
    "verify",
]
