import re

from benchmarks.scripts.floors import floors
from tests.support.files import ROOT


def test_make_test_oldest_pins_every_floor():
    pinned_extras = " ".join(re.findall(r"floors\.py (.*) >", (ROOT / "Makefile").read_text())).split()
    pins = floors(pinned_extras)
    for name, version in re.findall(r'"([\w.-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()):
        is_cuda_13 = (name, version) == ("cuda-bindings", "13")  # only beside a library for CUDA 13
        assert name == "hatchling" or is_cuda_13 or any(pin.startswith(f"{name}=={version}.") for pin in pins), name
