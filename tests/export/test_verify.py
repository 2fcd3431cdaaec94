import dataclasses

import pytest

from czsl import export, verify
from czsl_export.parity import check_parity
from czsl_runtime.bundle import Bundle
from czsl_runtime.manifest import Parity
from tests.support.files import rewrite


def failed(checks):
    return [check.name for check in checks if not check.passed]


@pytest.mark.parametrize("matrix", ["pairs", "states", "objects"])
@pytest.mark.parametrize(("reseal", "check"), [(False, "files"), (True, "matrices")])
def test_an_altered_matrix_fails(bundle_copy, matrix, reseal, check):
    def swap_two_rows(arrays):
        arrays[matrix][[0, 1]] = arrays[matrix][[1, 0]]

    assert verify(bundle_copy).passed
    rewrite(bundle_copy, "matrices.safetensors", swap_two_rows, reseal)
    result = verify(bundle_copy)
    assert not result.passed
    assert failed(result.checks) == [check]


def test_another_runs_bundle_fails(stored_bundle, runs):
    assert failed(verify(stored_bundle, run=runs("resnet")).checks) == ["run's text"]


@pytest.mark.parametrize(
    ("precision", "differing", "auc", "expected"),
    [
        ("fp32", 2, 0.4004, []),
        ("fp32", 3, 0.4006, ["top-1", "AUC"]),
        ("fp16", 20, 0.3971, []),
        ("int8", 400, 0.381, []),
        ("int8", 401, 0.379, ["top-1", "AUC"]),
        ("fp16", 21, 0.3969, ["top-1", "AUC"]),
    ],
)
def test_the_limits_of_parity(precision, differing, auc, expected, stored_bundle):
    manifest = dataclasses.replace(Bundle.open(stored_bundle).manifest, precision=precision)
    parity = Parity("onnx-cpu", 2000, "test photos", 1 - differing / 2000, 0.0, 0.4, auc, abs(auc - 0.4))
    assert failed(check_parity(parity, manifest)) == expected


def test_a_required_recall_is_checked_on_the_given_photos(runs, shapes, tmp_path):
    export(runs("resnet"), tmp_path / "bundle", recall={"red": 0.5})
    assert not failed(verify(tmp_path / "bundle", run=runs("resnet"), data=shapes, split="val").checks)

    header, *rows = shapes.read_text().splitlines()
    swapped = [f"{shapes.parent}/{row}".replace(",red,", ",x,").replace(",blue,", ",red,") for row in rows]
    (tmp_path / "other.csv").write_text("\n".join([header, *swapped]).replace(",x,", ",blue,"))
    result = verify(tmp_path / "bundle", run=runs("resnet"), data=tmp_path / "other.csv", split="val")
    assert failed(result.checks) == ["recall of red"]
