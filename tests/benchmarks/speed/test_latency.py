from czsl import bench
from czsl_runtime.timing import Latency, measure_interleaved


def test_statistics():
    assert Latency.of(range(101)) == Latency(0, 50, 50, 90, 95, 99, 100, 101)


def test_interleaved_functions_take_turns():
    calls = []
    functions = {"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}
    measure_interleaved(functions, seconds=1e-9)
    assert "".join(calls) == "aabb" * 10


def test_it_times_the_given_photo_and_batch_size(stored_bundle, pictures):
    result = bench(stored_bundle, backend="onnx-cpu", batch_sizes=[3], seconds=0.01, image=pictures[0])
    assert result.image_size == (128, 128)
    assert [batch.batch_size for batch in result.batches] == [3]
