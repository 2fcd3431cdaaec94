"""How an engine is built, on the mocks."""

import signal

import pytest

from czsl_core import CzslError
from czsl_runtime import EngineOptions, build
from czsl_runtime.backends import cuda


def test_ctrl_c_stops_a_build_although_tensorrt_swallows_it(gpu, stored_bundle):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    gpu.trt.while_building = lambda logger: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        build(stored_bundle, "tensorrt")
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert gpu.trt.builds == []
    assert list(gpu.engines.glob("*.engine")) == []


def test_tensorrts_warnings_are_shown(gpu, cli, stored_bundle):
    gpu.trt.while_building = lambda logger: logger.log(logger.Severity.WARNING, "a tactic was skipped")
    assert "Warning: TensorRT: a tactic was skipped" in cli("build", stored_bundle, "--backend", "tensorrt").err


def test_the_workspace_is_limited_and_other_options_get_other_engines(gpu, stored_bundle):
    for options in (EngineOptions(), EngineOptions(workspace_mb=64), EngineOptions(optimization_level=0)):
        assert not build(stored_bundle, "tensorrt", engine=options).cached
    encoders = gpu.trt.builds[::2]
    assert [(build.workspace, build.level) for build in encoders] == [(2 << 30, 3), (64 << 20, 3), (2 << 30, 0)]


@pytest.mark.parametrize("option", [{"device": -1}, {"workspace_mb": 0}, {"optimization_level": 6}])
def test_an_option_out_of_range_is_refused(option):
    with pytest.raises(CzslError, match=next(iter(option))):
        EngineOptions(**option)


def test_a_jetson_without_its_engine_is_told_of_the_power_mode(gpu, stored_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "JETSON_RELEASE_FILE", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(CzslError, match=r"cannot be written.*choose the mode with nvpmodel"):
        build(stored_bundle, "tensorrt", engine=EngineOptions(cache=tmp_path / "file" / "engines"))
