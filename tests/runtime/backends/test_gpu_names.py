"""The mocks offer nothing that the real modules lack, and the source names nothing that they lack."""

import enum
import inspect
import re

import pytest

from tests.support.fake_cuda import FakeCuda
from tests.support.fake_driver import FakeDriver
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.files import ROOT

SOURCE = "\n".join(path.read_text() for folder in ("runtime", "benchmarks") for path in (ROOT / folder).rglob("*.py"))


def public(thing):
    if issubclass(thing, enum.Enum):
        return list(thing.__members__)
    return [name for name in vars(thing) if not name.startswith("_")]


def documented_parameters(function):
    """The parameters of each overload, from the signatures that Cython and pybind11 put in docstrings."""
    signatures = re.findall(rf"^(?:\d\. )?{function.__name__}\((.*)\)(?: ->.*)?$", function.__doc__, re.MULTILINE)
    overloads = []
    for signature in signatures:
        without_brackets = re.sub(r"\[.*?\]|<.*?>", "", signature)
        declarations = [re.split("[:=]", part)[0] for part in without_brackets.split(",") if part]
        overloads.append([declaration.split()[-1].lstrip("*") for declaration in declarations])
    return overloads


def test_cuda_names_values_and_signatures():
    real = pytest.importorskip("cuda.bindings.runtime")
    scopes = (real, real.cudaError_t, real.cudaMemcpyKind, real.cudaMemoryType, real.cudaStreamCaptureMode)
    for name in re.findall(r"\bcuda[A-Z]\w+", SOURCE):
        assert any(hasattr(scope, name) for scope in scopes), name
    for name in (name for name in public(FakeCuda) if name.startswith("cuda")):
        ours = getattr(FakeCuda, name)
        theirs = getattr(real, name)
        if isinstance(ours, type):
            for member in ours:
                assert int(getattr(theirs, member.name)) == member.value, member.name
        elif callable(ours):
            assert list(inspect.signature(ours).parameters)[1:] in documented_parameters(theirs), name
        else:
            assert ours == theirs, name
    for field in vars(FakeCuda().cudaGetDeviceProperties(0)[1]):
        assert hasattr(real.cudaDeviceProp(), field)


def test_the_drivers_names_and_signatures():
    real = pytest.importorskip("cuda.bindings.driver")
    names = set(re.findall(r"\bcu[A-Z][a-z]\w+", SOURCE))
    assert names - {"cuInit"} == {name for name in public(FakeDriver) if name.startswith("cu")}
    for name in names - {"cuInit"}:  # which is called through ctypes
        parameters = list(inspect.signature(getattr(FakeDriver, name)).parameters)[1:]
        assert parameters in documented_parameters(getattr(real, name)), name


def test_tensorrt_names_and_signatures():
    real = pytest.importorskip("tensorrt_rtx")
    mock = fake_tensorrt(FakeCuda(), "tensorrt_rtx", "1")
    classes = [value for value in vars(mock).values() if isinstance(value, type)]
    assert len(classes) > 15
    for ours in classes:
        for name in public(ours):
            theirs = getattr(getattr(real, ours.__name__), name)
            if inspect.isfunction(vars(ours).get(name)):
                assert list(inspect.signature(vars(ours)[name]).parameters) in documented_parameters(theirs), name
    for chain in re.findall(r"\bapi\.([A-Z][\w.]*\w)", SOURCE):
        thing = real
        for name in chain.split("."):
            thing = getattr(thing, name)
