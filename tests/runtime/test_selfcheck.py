import dataclasses

import numpy as np
import pytest

from czsl_runtime.backends.onnx_cpu import OnnxCpu
from czsl_runtime.bundle import Bundle
from czsl_runtime.selfcheck import check_backend


@pytest.mark.parametrize(
    ("field", "fault", "failing"),
    [
        ("scores", lambda scores: scores, set()),
        ("scores", lambda scores: scores + 0.01, {"scorer"}),
        ("columns", lambda columns: columns[:, ::-1], {"scorer"}),
        ("columns", lambda columns: columns + 1000, {"scorer"}),
        ("queries", lambda queries: queries * 1.05, {"encoder", "scorer"}),
        ("queries", lambda queries: queries * np.nan, {"encoder", "scorer"}),
        ("queries", lambda queries: queries * (1.05 if len(queries) == 1 else 1), {"encoder", "scorer"}),
    ],
)
def test_each_fault_fails_its_check(stored_bundle, field, fault, failing):
    class Faulty(OnnxCpu):
        def infer(self, frames, with_queries=False):
            outputs = super().infer(frames, with_queries)
            return dataclasses.replace(outputs, **{field: fault(getattr(outputs, field))})

    bundle = Bundle.open(stored_bundle)
    assert {check.name for check in check_backend(bundle, Faulty(bundle)) if not check.passed} == failing
