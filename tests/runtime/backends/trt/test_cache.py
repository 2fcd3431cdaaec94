import errno
import multiprocessing
import sys
from pathlib import Path

import pytest

from czsl_core import CzslError
from czsl_runtime import EngineOptions, Predictor, build
from czsl_runtime.backends.trt import builder
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from tests.support.files import contents


def built(state):
    """The graphs built since the last call."""
    names = [Path(entry.path).stem for entry in state.builds]
    state.builds.clear()
    return names


def start(bundle, backend="tensorrt", **options):
    Predictor(bundle, backend, engine=EngineOptions(**options)).close()


def test_engines_are_built_once_with_progress_and_a_timing_cache(gpu, stored_bundle, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr(builder, "_PROGRESS_SECONDS", 0)
    start(stored_bundle)
    assert [entry.timings for entry in gpu.trt.builds] == [b"", b"timing;"]
    assert "Timing tactics, 1 of 2" in caplog.text
    assert built(gpu.trt) == ["encoder", "scorer"]
    assert build(stored_bundle).cached
    assert not build(stored_bundle, force=True).cached
    assert built(gpu.trt) == ["encoder", "scorer"]


def test_another_version_gpu_or_profile_rebuilds(gpu, stored_bundle):
    start(stored_bundle)
    newer = gpu.install("tensorrt", "11.0.0")
    start(stored_bundle)
    gpu.cuda.name = b"Another GPU"
    start(stored_bundle)
    start(stored_bundle, max_batch=2)
    assert built(newer) == ["encoder", "scorer"] * 3


def test_a_changed_graph_rebuilds_only_its_own_engine(gpu, bundle_copy):
    start(bundle_copy)
    built(gpu.trt)
    manifest = Bundle.open(bundle_copy).manifest
    with (bundle_copy / "scorer.onnx").open("ab") as file:
        file.write(b"\x32\x01x")  # a doc_string field
    BUNDLE_FORMAT.write_index(bundle_copy, manifest)
    start(bundle_copy)
    assert built(gpu.trt) == ["scorer"]


def test_damaged_files_are_replaced(gpu, stored_bundle):
    start(stored_bundle)
    built(gpu.trt)
    for path in [*gpu.engines.glob("encoder-*.engine"), *gpu.engines.glob("timings-*")]:
        path.write_bytes(path.read_bytes()[:-3])
    start(stored_bundle)
    assert gpu.trt.builds[0].timings == b""
    assert built(gpu.trt) == ["encoder"]
    assert len(list(gpu.engines.glob("encoder-*.engine"))) == 1


def test_a_cached_engine_that_does_not_load_is_rebuilt(gpu, stored_bundle):
    start(stored_bundle)
    built(gpu.trt)
    gpu.trt.fail = lambda method: method == "deserialize_cuda_engine" and not gpu.trt.builds
    start(stored_bundle)
    assert built(gpu.trt) == ["encoder"]


def test_the_folder_is_configurable(gpu, stored_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("CZSL_ENGINE_CACHE", str(tmp_path / "variable"))
    start(stored_bundle)
    start(stored_bundle, cache=tmp_path / "option")
    assert [len(list(tmp_path.glob(f"{name}/*.engine"))) for name in ("variable", "option", "cache/*")] == [2, 2, 0]


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_a_prebuilt_engine_loads_from_a_read_only_disk(gpu, stored_bundle, monkeypatch, backend):
    build(stored_bundle, backend)
    for path in gpu.engines.glob("*.kernels"):
        path.unlink()
    before = contents(gpu.engines)
    real_open = Path.open

    def read_only(path, mode="r", *arguments, **options):  # permissions would not stop root
        if set(mode) & set("wax+"):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    start(stored_bundle, backend)
    assert contents(gpu.engines) == before
    with pytest.raises(CzslError, match=r"Read-only file system.*Run build"):
        start(stored_bundle, backend, max_batch=2)


@pytest.mark.skipif(sys.platform != "linux", reason="the mocks reach the children by fork")
def test_two_processes_that_start_together_build_once(gpu, stored_bundle):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    results = context.SimpleQueue()
    gpu.trt.build_seconds = 0.5

    def work():
        barrier.wait()
        start(stored_bundle)
        results.put(built(gpu.trt))

    processes = [context.Process(target=work) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert sorted(results.get() + results.get()) == ["encoder", "scorer"]
