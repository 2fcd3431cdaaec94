"""Buffers, capture and clean-up, on the mocks. The `gpu` fixture fails any test that leaks."""

import gc
import itertools
from collections import Counter

import numpy as np
import pytest

from czsl_core import CheckFailed, CzslError
from czsl_runtime import Predictor, build
from czsl_runtime.backends.trt.cuda_graph import Chain
from czsl_runtime.bundle import Bundle
from tests.support.fake_cuda import Misuse, cudaError_t


def nth(name, number):
    """True for one call of `name`."""
    counter = itertools.count()
    return lambda called: called == name and next(counter) == number


def test_a_warm_call_is_one_launch_with_pixels_up_and_the_top_k_down(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "tensorrt") as predictor:
        constants = sorted(copy.size for copy in gpu.cuda.copies if not copy.pinned)
        resize_check = [640 * 360 * 3, 64]
        inputs = Bundle.open(stored_bundle).scorer.graph_inputs()
        assert constants == sorted([*resize_check, *(array.nbytes for array in inputs.values())])
        gpu.cuda.calls.clear()
        gpu.cuda.copies.clear()
        enqueues = gpu.trt.enqueues
        predictor.predict(pictures[:3])
        assert gpu.trt.enqueues == enqueues
        assert Counter(gpu.cuda.calls) == {
            "cudaGetDevice": 4,
            "cudaMemcpyAsync": 4,
            "cudaEventRecord": 2,
            "cudaStreamWaitEvent": 1,
            "cudaGraphLaunch": 1,
            "cudaEventSynchronize": 1,
        }
    pixels = 3 * 64 * 64 * 3
    top_k = 3 * 16 * 4
    assert [(copy.kind[len("cudaMemcpy") :], copy.size, copy.pinned) for copy in gpu.cuda.copies] == [
        ("HostToDevice", pixels, True),
        ("DeviceToDevice", pixels, True),
        ("DeviceToHost", top_k, True),
        ("DeviceToHost", top_k, True),
    ]


def test_buffers_are_allocated_once_whatever_the_batches(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "tensorrt") as predictor:
        gpu.cuda.calls.clear()
        for batch_size in range(1, 12):
            predictor.predict(pictures[:batch_size], batch_size=batch_size)
        calls = Counter(gpu.cuda.calls)
    assert calls["cudaMalloc"] == calls["cudaHostAlloc"] == calls["cudaGraphInstantiate"] == 0


def test_the_next_upload_is_queued_on_its_own_stream_before_this_batch_is_awaited(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "tensorrt") as predictor:
        gpu.cuda.calls.clear()
        gpu.cuda.copies.clear()
        predictor.predict(pictures[:12], batch_size=4)
        order = [name for name in gpu.cuda.calls if name in ("cudaGraphLaunch", "cudaEventSynchronize")]
    launch = "cudaGraphLaunch"
    wait = "cudaEventSynchronize"
    assert order == [launch, launch, wait, launch, wait, wait]
    uploads = {copy.stream for copy in gpu.cuda.copies if "HostTo" in copy.kind}
    others = {copy.stream for copy in gpu.cuda.copies if "HostTo" not in copy.kind}
    assert len(uploads) == len(others) == 1
    assert uploads != others


def test_an_unclosed_predictor_frees_everything(gpu, stored_bundle):
    predictor = Predictor(stored_bundle, "tensorrt")
    assert gpu.cuda.leaks()
    del predictor
    gc.collect()
    assert gpu.cuda.leaks() == []


@pytest.mark.parametrize("name", ["cudaMalloc", "cudaHostAlloc", "cudaEventCreateWithFlags", "cudaGraphInstantiate"])
def test_running_out_of_memory_at_any_point_leaks_nothing(gpu, stored_bundle, name):
    Predictor(stored_bundle, "tensorrt").close()
    for number in range(gpu.cuda.calls.count(name)):
        is_due = nth(name, number)
        gpu.cuda.fail = lambda called, is_due=is_due: cudaError_t.cudaErrorMemoryAllocation if is_due(called) else None
        with pytest.raises(CzslError, match="out of memory"):
            Predictor(stored_bundle, "tensorrt")
        assert gpu.cuda.leaks() == []


@pytest.mark.parametrize(
    ("method", "number", "message"),
    [
        ("build_serialized_network", 1, "could not build .*: no tactic fits"),
        ("deserialize_cuda_engine", 1, "could not load the engine: the plan is stale"),
        ("create_execution_context", 1, "could not create an execution context"),
        ("set_input_shape", 0, "could not prepare for batches of 1"),
        ("execute_async_v3", 1, "could not run"),
        ("execute_async_v3", 3, "could not run"),  # during capture
    ],
)
def test_a_false_or_none_from_tensorrt_is_an_error(gpu, stored_bundle, method, number, message):
    gpu.trt.fail = nth(method, number)
    with pytest.raises(CzslError, match=message):
        Predictor(stored_bundle, "tensorrt")
    gc.collect()


@pytest.mark.parametrize(
    ("tensor", "fault", "detail"),
    [
        ("queries", lambda x: x * np.nan, "encoder: the result is not finite"),
        ("queries", lambda x: x[:, ::-1], "encoder: error"),
        ("columns", lambda x: x[:, ::-1], "scorer: error"),
    ],
)
def test_a_wrong_engine_is_refused_with_advice(gpu, stored_bundle, tmp_path, cli, tensor, fault, detail):
    gpu.trt.corrupt = lambda name, array: fault(array) if name == tensor else array
    with pytest.raises(CheckFailed, match=f"{detail}.*build --force"):
        Predictor(stored_bundle, "auto")
    with pytest.raises(CheckFailed):
        build(stored_bundle, out=tmp_path / "engine")
    assert not (tmp_path / "engine").exists()
    result = cli("verify", stored_bundle, "--backend", "tensorrt", "--json")
    assert result.status == 1
    assert result.json["passed"] is False


def test_scores_that_turn_non_finite_later_are_refused(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "tensorrt") as predictor:
        gpu.trt.corrupt = lambda name, array: array * np.nan if name == "queries" else array
        with pytest.raises(CzslError, match="not finite"):
            predictor.predict(pictures)


def test_rtx_keeps_its_compiled_kernels(gpu, stored_bundle):
    for _ in range(2):
        Predictor(stored_bundle, "tensorrt-rtx").close()
    assert gpu.rtx.kernels_loaded == 2
    assert {flag.name for flag in gpu.rtx.builds[0].flags} == {"REQUIRE_USER_ALLOCATION"}


def test_the_mock_notices_a_missing_wait(gpu, stored_bundle, monkeypatch):
    monkeypatch.setattr(gpu.cuda, "cudaStreamWaitEvent", lambda *_: (cudaError_t.cudaSuccess,))
    with pytest.raises(CheckFailed):
        Predictor(stored_bundle, "tensorrt")


def test_the_mock_notices_a_cold_capture(gpu, stored_bundle, monkeypatch):
    enqueue = Chain._enqueue
    calls = itertools.count()

    def skip_the_warm_up(*arguments):
        if next(calls) > 0:
            enqueue(*arguments)

    monkeypatch.setattr(Chain, "_enqueue", skip_the_warm_up)
    with pytest.raises(Misuse, match="before a first enqueue"):
        Predictor(stored_bundle, "tensorrt")
    gpu.cuda.misuses.clear()
    gc.collect()
