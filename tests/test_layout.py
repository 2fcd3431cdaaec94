import ast

import pytest

from tests.support.files import ROOT

ORDER = ["core", "runtime", "train", "export", "benchmarks", "api", "cli"]
PACKAGES = {folder: "czsl" if folder == "api" else f"czsl_{folder}" for folder in ORDER}


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_from_those_before_it(package):
    imported = set()
    for path in (ROOT / package / PACKAGES[package]).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    assert "czsl_core" in imported
    assert not imported & {PACKAGES[later] for later in ORDER[ORDER.index(package) + 1 :]}
    if package in ("core", "runtime"):
        assert not imported & {"torch", "onnx"}
