"""Fixtures import torch only when used, so that the core and runtime tests run without it."""

import dataclasses
import json
import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from czsl_core.data import load_dataset
from czsl_core.data.synthetic import draw_dataset
from czsl_core.images.decoding import decode
from czsl_runtime.bundle import Bundle
from czsl_runtime.calibration import HeldOut, calibrate
from czsl_runtime.session import Session
from tests.support.files import ROOT


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CZSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("CZSL_ENGINE_CACHE", raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CZSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("CZSL_TEST_DATA"):
        pytest.skip("CZSL_TEST_DATA does not name the folder of real photos and reference metrics")
    return Path(os.environ["CZSL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The CSV of 144 drawn pictures: 6 states, 6 objects, 24 seen pairs."""
    return draw_dataset(tmp_path_factory.mktemp("shapes"), train=3, held_out=1)


@pytest.fixture(scope="session")
def pictures(shapes):
    return sorted((shapes.parent / "pictures").glob("*_test_*"))


@pytest.fixture(scope="session")
def stored_bundle():
    """A tiny ResNet bundle of format 1, trained on the shapes."""
    return ROOT / "tests" / "fixtures" / "bundle-format-1"


@pytest.fixture(scope="session")
def confident_bundle(stored_bundle, shapes, tmp_path_factory):
    """The stored bundle with a calibrated confidence, made with no torch."""
    bundle = Bundle.open(stored_bundle)
    val = load_dataset(shapes).split("val", bundle.scorer.vocabulary)
    queries = Session.of(bundle, "onnx-cpu").infer_all(val.paths).queries
    _, calibration = calibrate(bundle.scorer, HeldOut.of(queries, val.labels))
    manifest = dataclasses.replace(bundle.manifest, calibration=calibration)
    return bundle.copy_with_manifest(tmp_path_factory.mktemp("confident"), manifest).folder


@pytest.fixture(scope="session")
def frames(pictures):
    """Arrays, as a small camera's."""
    return [np.asarray(decode(path).resize((160, 120))) for path in pictures[:11]]


@pytest.fixture
def bundle_copy(stored_bundle, tmp_path):
    return Path(shutil.copytree(stored_bundle, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    from benchmarks.scripts.random_clip import save_untrained_clip
    from tests.support.towers import TINY_CLIP

    return save_untrained_clip(tmp_path_factory.mktemp("clip"), TINY_CLIP)


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    """A tiny ResNet joined to a tiny BERT."""
    from tests.support.tiny import tiny_config

    return tiny_config(tmp_path_factory.mktemp("towers"))


@pytest.fixture(scope="session")
def clip_config(config, clip_folder):
    changes = {"text_tower": None, "image_size": None, "fusion": "log", "min_epoch_steps": 0}
    return dataclasses.replace(config, backbone=str(clip_folder), **changes)


@pytest.fixture(scope="session")
def runs(shapes, config, clip_config, tmp_path_factory):
    """`runs("resnet")` and `runs("clip")`, each trained once."""
    from czsl_train import train

    root = tmp_path_factory.mktemp("runs")

    def get(tower):
        if not (root / tower).exists():
            train(shapes, root / tower, {"resnet": config, "clip": clip_config}[tower])
        return root / tower

    return get


@pytest.fixture(scope="session")
def bundles(runs, shapes, tmp_path_factory):
    """`bundles(tower, precision, world, backend)`, each exported once."""
    from czsl_export import export

    root = tmp_path_factory.mktemp("bundles")

    def get(tower="resnet", precision="fp32", world="open", backend="onnx-cpu"):
        folder = root / f"{tower}-{precision}-{world}-{backend}"
        if not folder.exists():
            data = shapes if precision == "int8" else None
            export(runs(tower), folder, precision=precision, world=world, backend=backend, data=data)
        return folder

    return get


@dataclasses.dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    from czsl_cli.main import main

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Finished(stopped.value.code, *capsys.readouterr())

    yield call
    log = logging.getLogger("czsl")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def gpu(monkeypatch, empty_cache):
    """Stand-ins for the driver and all three GPU libraries. Any misuse or leak fails the test."""
    from czsl_core import isolation
    from tests.support import fake_onnxruntime_gpu
    from tests.support.fake_cuda import FakeCuda
    from tests.support.fake_driver import FakeDriver
    from tests.support.fake_tensorrt import fake_tensorrt

    cuda, states = FakeCuda(), []

    def install(module, version):
        monkeypatch.setitem(sys.modules, module, fake_tensorrt(cuda, module, version))
        states.append(sys.modules[module].state)
        return states[-1]

    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", cuda)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", FakeDriver(cuda))
    monkeypatch.setattr(isolation, "isolated", lambda function, *args, **kwargs: function(*args, **kwargs))
    yield SimpleNamespace(
        cuda=cuda,
        trt=install("tensorrt", "10.3.0"),
        rtx=install("tensorrt_rtx", "1.7.1"),
        ort=fake_onnxruntime_gpu.install(monkeypatch, cuda),
        install=install,
        engines=empty_cache / "engines",
    )
    assert cuda.misuses == []
    assert cuda.leaks() == []
    assert [type(thing).__name__ for state in states for thing in state.alive] == []


@pytest.fixture
def no_gpu():
    from czsl_benchmarks.system.machine import Machine

    if Machine.here().gpu:
        pytest.skip("this is about machines without a GPU")
