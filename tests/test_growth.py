import shutil
import time
import tracemalloc

from czsl import check, evaluate
from czsl_train import train


def copies(pictures, root, times):
    """Folders of pairs with `times` photos for each picture. Bytes after a JPEG's end make each a new file."""
    for picture in pictures[0].parent.iterdir():
        folder = root / "_".join(picture.name.split("_")[:2])
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(times):
            (folder / f"{number}-{picture.name}").write_bytes(picture.read_bytes() + bytes([number]))
    return root


def cost(data, config, run, cache):
    """Processor time, and the peak of what Python and numpy allocate."""
    shutil.rmtree(cache, ignore_errors=True)
    tracemalloc.start()
    start = time.process_time()
    try:
        assert not check(data).faults
        train(data, run, config)
        assert evaluate(run, data, split="train").photos
        return time.process_time() - start, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ten_times_the_photos_cost_at_most_ten_times_as_much(pictures, config, runs, tmp_path, empty_cache):
    runs("resnet")  # so that neither size pays for imports
    config = config.updated({"epochs": 1})
    few, many = (
        cost(copies(pictures, tmp_path / f"{n}", n), config, tmp_path / f"run{n}", empty_cache) for n in (1, 10)
    )
    print(f"time {many[0] / few[0]:.1f} times, memory {many[1] / few[1]:.1f} times")
    assert many[0] < 10 * few[0]
    assert many[1] < 10 * few[1]
