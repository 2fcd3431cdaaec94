"""What every GPU backend must do: on the mocks always, and on a real GPU under `make gpu-check`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from czsl_core import CzslError
from czsl_runtime import EngineOptions, Predictor
from czsl_runtime.backends.cuda import Cuda
from czsl_runtime.backends.registry import GPU_BACKENDS, probe

# One pytest process may load only one real TensorRT, so `make gpu-check` picks each by its id.
REAL = {"real_standard": "tensorrt", "real_rtx": "tensorrt-rtx", "real_ort": "onnx-cuda"}


@pytest.fixture(params=[*GPU_BACKENDS, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)])
def backend(request):
    if request.param not in REAL:
        request.getfixturevalue("gpu")
        return request.param
    try:
        probe(REAL[request.param])
    except CzslError as error:
        pytest.skip(str(error))
    return REAL[request.param]


@pytest.fixture(scope="module")
def expected(stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        return scores(predictor.predict(pictures, top_k=36))


def scores(results):
    return [{(pair.state, pair.object): pair.score for pair in predictions} for predictions in results]


def assert_agree(results, expected, tolerance=2e-3):
    for found, all_scores in zip(scores(results), expected, strict=True):
        assert found == pytest.approx({pair: all_scores[pair] for pair in found}, abs=tolerance)
        assert list(found.values()) == pytest.approx(list(all_scores.values())[: len(found)], abs=tolerance)


@pytest.mark.parametrize(("batch_size", "max_batch"), [(1, 8), (3, 8), (17, 8), (17, 6), (5, 1)])
def test_any_batch_gives_the_cpus_answers(backend, stored_bundle, pictures, expected, batch_size, max_batch):
    with Predictor(stored_bundle, backend, engine=EngineOptions(max_batch=max_batch)) as predictor:
        assert predictor.backend == backend
        assert_agree(predictor.predict(pictures, batch_size=batch_size), expected)


def test_a_top_k_above_the_graphs_k(backend, stored_bundle, pictures, expected):
    with Predictor(stored_bundle, backend) as predictor:
        results = predictor.predict(pictures, top_k=30)
    assert len(results[0]) == 30
    assert_agree(results, expected)


def test_a_frame_gives_the_cpus_answers_from_the_host_and_from_the_gpu(backend, stored_bundle, frames):
    frame = frames[0]
    boxes = [(0, 0, 160, 120), (10, 20, 150, 61)]
    with Predictor(stored_bundle, "onnx-cpu") as predictor:
        expected = scores(predictor.predict_boxes(frame, boxes, top_k=36))

    with closing(Cuda("gpu")) as cuda, Predictor(stored_bundle, backend) as predictor:
        stream = cuda.stream()
        address = cuda.device_memory(frame.nbytes)
        cuda.upload(address, frame, stream)
        interface = {"shape": frame.shape, "typestr": "|u1", "data": (address, False), "stream": int(stream)}
        on_gpu = SimpleNamespace(__cuda_array_interface__={**interface, "version": 3})
        from_host = predictor.predict_boxes(frame, boxes, top_k=36)
        assert_agree(predictor.predict_boxes(on_gpu, boxes), scores(from_host))
        assert_agree(from_host, expected, tolerance=0.1)  # the kernel rounds elsewhere, which moves this tiny model


@pytest.mark.gpu
@pytest.mark.parametrize("backend", REAL, indirect=True)
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_frame_is_read_only_once_its_busy_stream_has_written_it(backend, stored_bundle, frames, library):
    torch, xp = pytest.importorskip("torch"), pytest.importorskip(library)
    with Predictor(stored_bundle, backend) as predictor:
        expected = scores(predictor.predict(frames, top_k=36))
    sources = torch.from_numpy(np.stack(frames)).cuda()
    surface = torch.zeros(120, 192, 3, dtype=torch.uint8, device="cuda")[:, :160]
    view = xp.from_dlpack(surface)
    stream = torch.cuda.Stream()
    same_stream = torch.cuda.stream(stream) if xp is torch else xp.cuda.Stream.from_external(stream)

    with Predictor(stored_bundle, backend) as predictor, torch.cuda.stream(stream), same_stream:
        for source, all_scores in zip(sources, expected, strict=True):
            torch.cuda._sleep(50_000_000)
            surface.copy_(source)
            assert_agree(predictor.predict([view]), [all_scores])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", REAL, indirect=True)
def test_a_detector_may_synchronize_the_gpu_meanwhile(backend, stored_bundle, pictures, expected):
    torch = pytest.importorskip("torch")
    with Predictor(stored_bundle, backend) as predictor, ThreadPoolExecutor(1) as pool:
        work = pool.submit(lambda: [predictor.predict(pictures[:size]) for size in range(1, 9)])
        while not work.done():
            torch.cuda.synchronize()
        for results in work.result():
            assert_agree(results, expected[: len(results)])


def test_threads_share_one_predictor(backend, stored_bundle, pictures, expected):
    def work(seed):
        order = np.random.default_rng(seed).permutation(len(pictures))
        results = predictor.predict([pictures[i] for i in order], batch_size=1 + seed)
        assert_agree(results, [expected[i] for i in order])
        return seed

    with Predictor(stored_bundle, backend) as predictor, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_paused_streams_block_nobody_and_lose_nothing(backend, stored_bundle, pictures, expected):
    with Predictor(stored_bundle, backend) as predictor:
        streams = [predictor.stream(pictures[start:], batch_size=2) for start in range(4)]
        firsts = [next(stream) for stream in streams]
        assert_agree(predictor.predict(pictures), expected)
        for start, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
            assert_agree([first, *stream], expected[start:])


def test_closing_ends_a_stream_with_a_clear_error(backend, stored_bundle, pictures):
    predictor = Predictor(stored_bundle, backend)
    stream = predictor.stream(pictures, batch_size=2)
    next(stream)
    predictor.close()
    predictor.close()
    with pytest.raises(CzslError, match="closed"):
        list(stream)


def test_a_restriction_switches_within_a_running_stream(backend, stored_bundle, pictures, expected):
    with Predictor(stored_bundle, backend) as predictor:
        stream = predictor.stream(pictures, batch_size=4)
        for number, all_scores in enumerate(expected):
            shape = (None, "star", "ring")[number // 5 % 3]
            if number % 5 == 0:
                predictor.restrict(objects=shape)
            allowed = {pair: score for pair, score in all_scores.items() if shape in (None, pair[1])}
            assert_agree([next(stream)], [allowed])
    with pytest.raises(CzslError, match="closed"):
        predictor.restrict()
