"""What happens to a bundle and a `Predictor` on a real server: forks, updates, links and limits."""

import os
import pickle
import shutil
import subprocess
import sys

import onnxruntime
import pytest

from czsl_core import CzslError
from czsl_runtime import EngineOptions, Predictor, build
from czsl_runtime.backends import onnx_cpu
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from tests.support.files import ROOT

FORKING_SERVER = """
import os, signal, sys
from czsl_runtime import Predictor
predictor = Predictor(sys.argv[1], "onnx-cpu", threads=2)
expected = predictor.predict([sys.argv[2]])
for closes in (True, False):
    if not os.fork():
        signal.alarm(20)
        assert predictor.predict([sys.argv[2]]) == expected
        if closes:
            predictor.close()
        sys.exit()
    assert os.wait()[1] == 0
"""


def test_a_forked_child_predicts_and_ends(stored_bundle, pictures):
    done = subprocess.run([sys.executable, "-c", FORKING_SERVER, stored_bundle, pictures[0]], capture_output=True)
    assert done.returncode == 0, done.stderr


def test_pickling_says_what_to_send_instead(stored_bundle):
    with Predictor(stored_bundle, "onnx-cpu") as predictor, pytest.raises(CzslError, match="bundle's path"):
        pickle.dumps(predictor)


def test_a_forked_child_is_told_to_open_its_own_gpu_backend(gpu, stored_bundle, pictures):
    with Predictor(stored_bundle, "onnx-cuda") as predictor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(CzslError, match="Open the Predictor after forking"):
                predictor.predict(pictures[:1])
            predictor.close()
        assert predictor.predict(pictures[:1])


@pytest.mark.parametrize("other", ["bundle-format-1", "bundle-format-1-int8"])
def test_a_bundle_that_is_replaced_while_it_opens_is_not_mixed(bundle_copy, tmp_path, monkeypatch, other):
    load_graph = onnx_cpu.cpu_session

    def replace_and_load(*args, **kwargs):
        if not (tmp_path / "old").exists():
            bundle_copy.rename(tmp_path / "old")
            shutil.copytree(ROOT / "tests/fixtures" / other, bundle_copy)
        return load_graph(*args, **kwargs)

    monkeypatch.setattr(onnx_cpu, "cpu_session", replace_and_load)
    with pytest.raises(CzslError, match="replaced while it was being opened"):
        Predictor(bundle_copy, "onnx-cpu")


def test_a_bundle_of_links_as_in_the_hugging_face_cache_opens(stored_bundle, pictures, tmp_path):
    for file in stored_bundle.iterdir():
        (tmp_path / file.name).symlink_to(file)
    with Predictor(tmp_path, "onnx-cpu") as linked, Predictor(stored_bundle, "onnx-cpu") as plain:
        assert linked.predict(pictures[:2]) == plain.predict(pictures[:2])


def test_a_bundle_that_is_copied_over_keeps_answering(stored_bundle, pictures, tmp_path):
    bundle = shutil.copytree(stored_bundle.with_name("bundle-format-1-int8"), tmp_path / "bundle")
    assert Bundle.open(bundle).manifest.compression  # whose matrices are memory-mapped
    with Predictor(bundle, "onnx-cpu") as predictor:
        before = predictor.predict(pictures[:2], top_k=30)
        for file in bundle.iterdir():
            with file.open("r+b") as opened:  # zeros, as cutting it short would crash the tests if this failed
                opened.write(bytes(file.stat().st_size))
        assert predictor.predict(pictures[:2], top_k=30) == before


def test_a_batch_that_could_fill_the_memory_is_refused(stored_bundle, pictures, cli):
    assert "at most 1024" in cli("predict", stored_bundle, pictures[0], "--batch-size", 5000).err


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ("framing.size", 0, "image size must be from 1"),
        ("vocabulary.states", (), "lacks some of the states"),
        ("top_k", 0, "top_k of 0"),
        ("calibration.confidence.scale", 1e308, "scale of 1e"),
    ],
)
def test_impossible_values_are_refused_whatever_the_checksums(confident_bundle, tmp_path, keys, value, message):
    folder = shutil.copytree(confident_bundle, tmp_path / "bundle")
    manifest = Bundle.open(folder).manifest
    *parents, key = keys.split(".")
    record = manifest
    for parent in parents:
        record = getattr(record, parent)
    object.__setattr__(record, key, value)
    BUNDLE_FORMAT.write_index(folder, manifest)
    with pytest.raises(CzslError, match=message):
        Bundle.open(folder)


@pytest.mark.parametrize("name", ["bundle-format-1", "bundle-format-1-int8", "bundle-format-2", "bundle-format-3"])
def test_an_earlier_bundle_is_written_again_whole_and_in_the_newest_format(stored_bundle, name, tmp_path):
    bundle = Bundle.open(stored_bundle.with_name(name))
    assert bundle.copy_with_manifest(tmp_path, bundle.manifest).manifest == bundle.manifest
    assert f'"format_version": {BUNDLE_FORMAT.version}' in (tmp_path / "manifest.json").read_text()


def test_threads_can_be_set(stored_bundle, monkeypatch):
    counts = []
    open_session = onnxruntime.InferenceSession

    def record(source, options, **more):
        counts.append(options.intra_op_num_threads)
        return open_session(source, options, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    Predictor(stored_bundle, "onnx-cpu").close()
    Predictor(stored_bundle, "onnx-cpu", threads=3).close()
    assert counts == [5, 1, 3, 1]  # the small scorer always has one


def test_the_engine_cache_keeps_to_its_size_and_spares_other_files(gpu, stored_bundle):
    old = build(stored_bundle, "tensorrt", engine=EngineOptions(max_batch=2))
    (gpu.engines / "mine.engine").write_bytes(b"plan")
    for path in gpu.engines.iterdir():
        os.utime(path, (0, 0))
    new = build(stored_bundle, "tensorrt", engine=EngineOptions(max_batch=4, cache_gb=0))
    assert old.encoder != new.encoder
    assert set(gpu.engines.glob("*.engine")) == {new.encoder, new.scorer, gpu.engines / "mine.engine"}
