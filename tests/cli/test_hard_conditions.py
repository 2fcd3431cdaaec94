"""Commands that meet a rival, a full disk, a limit or an odd name."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from czsl_core import ImageError
from czsl_core.io.locking import exclusive
from czsl_export import export, export_standalone, optimize
from czsl_export.search import generate
from czsl_runtime import Predictor
from czsl_runtime.bundle import Bundle
from czsl_runtime.session import Session
from czsl_train import train
from czsl_train.run import Run
from tests.support.files import ROOT, contents
from tests.support.images import display_p3_png

HUGE = 10**22


@pytest.mark.parametrize(
    "command",
    [
        "train {data}",
        "distill {run} {data}",
        "export {run}",
        "export {bundle} --deepstream",
        "optimize {run} {data}",
        "pick {run} {data}",
        "relabel {bundle} --run {run} --pairs {data}",
        "report {bundle} {data}",
    ],
)
def test_the_second_command_with_one_out_is_refused(cli, runs, stored_bundle, shapes, tmp_path, command):
    arguments = command.format(data=shapes, run=runs("resnet"), bundle=stored_bundle).split()
    with exclusive(tmp_path / "out"):
        result = cli(*arguments, "--out", tmp_path / "out")
    assert result.status == 2
    assert "Another command is writing" in result.err


def test_a_mount_point_is_refused_before_any_work(cli, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    result = cli("train", shapes, "--out", tmp_path)
    assert result.status == 2
    assert f"cannot be a mount point. Choose a folder inside it, such as {tmp_path / 'run'}" in result.err


@pytest.mark.parametrize("target", ["triton", "deepstream"])
def test_serving_files_are_replaced_whole(confident_bundle, tmp_path, target):
    paths = export_standalone(confident_bundle, tmp_path / "out", target)
    for path in paths:
        path.write_text("old")
    mine = paths[0].with_name("model.plan")
    mine.write_text("mine")
    before = contents(tmp_path)

    with mock.patch("os.fsync", side_effect=[None, KeyboardInterrupt]), pytest.raises(KeyboardInterrupt):
        export_standalone(confident_bundle, tmp_path / "out", target, force=True)
    assert contents(tmp_path) == before

    export_standalone(confident_bundle, tmp_path / "out", target, force=True)
    assert contents(tmp_path).keys() == before.keys()
    assert [path for path in [*paths, mine] if path.read_bytes() in (b"old", b"mine")] == [mine]


def test_deepstream_files_may_go_to_the_current_folder(confident_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_standalone(confident_bundle, ".", "deepstream")
    assert sorted(path.name for path in Path().iterdir()) == ["labels.txt", "model.onnx", "nvinfer.txt"]


def test_optimize_clears_a_killed_search_and_scores_the_graph_that_it_ships(runs, shapes, tmp_path, monkeypatch):
    (tmp_path / ".b.scratch/bundles/01").mkdir(parents=True)
    monkeypatch.setitem(generate._FAST_PRECISIONS, "cpu", ("fp32",))
    with mock.patch.object(Session, "infer_all", autospec=True, side_effect=Session.infer_all) as infer_all:
        optimize(runs("resnet"), shapes, tmp_path / "b", backend="onnx-cpu", minutes=0, seconds=0.01)
    assert [call.args[0].backend.name for call in infer_all.call_args_list] == ["onnx-cpu"]
    assert 0 < Bundle.open(tmp_path / "b").manifest.parity.median_query_error < 0.01
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_a_full_disk_leaves_no_partial_picture(cli, stored_bundle, pictures, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        result = cli("predict", stored_bundle, pictures[0], "--backend", "onnx-cpu", "--save", tmp_path / "saved")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 2
    assert os.strerror(errno.EFBIG) in result.err
    assert list((tmp_path / "saved").glob("*.*[gl]")) == []


def test_saving_one_name_many_times_is_linear(cli, stored_bundle, pictures, tmp_path):
    with mock.patch.object(Path, "touch", autospec=True, side_effect=Path.touch) as touch:
        cli("predict", stored_bundle, *[pictures[0]] * 30, "--save", tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("*.jpg"))) == 30
    assert 30 <= touch.call_count <= 32


@pytest.mark.parametrize(
    "command",
    [
        f"predict {{bundle}} {{photo}} --limit {HUGE}",
        f"predict {{bundle}} {{photo}} --batch-size {HUGE}",
        f"bench {{bundle}} --batch-size {HUGE}",
        f"train {{data}} --out {{out}} --seed {HUGE}",
        f"train {{data}} --out {{out}} --set batch_size={HUGE}",
        "train {data} --out {loop}",
        "export {bundle} --out {loop}/model.onnx --single-file",
        "inspect {loop}",
    ],
)
def test_huge_numbers_and_loops_of_links_get_a_message(cli, stored_bundle, pictures, shapes, tmp_path, command):
    (tmp_path / "loop").symlink_to("loop")
    paths = {"bundle": stored_bundle, "photo": pictures[0], "data": shapes, "loop": tmp_path / "loop"}
    assert cli(*command.format(out=tmp_path / "out", **paths).split()).status == 2


def test_running_out_of_memory_gets_a_message(cli, runs, pictures, monkeypatch):
    import torch

    monkeypatch.setattr("czsl_train.model.Model.load", lambda run: torch.empty(2**60, dtype=torch.uint8))
    result = cli("predict", runs("resnet"), pictures[0])
    assert (result.status, result.err) == (2, "Error: Memory ran out. Lower the batch size or the image size.\n")


def test_control_characters_in_paths_are_escaped(cli, stored_bundle, pictures, tmp_path):
    photo = shutil.copy(pictures[0], tmp_path / "a\x1b[2J\n.jpg")
    result = cli("predict", stored_bundle, photo, tmp_path / "b\x1b[2J.jpg")
    assert r"a\x1b[2J\n.jpg" in result.out
    assert r"b\x1b[2J.jpg" in result.err
    assert "\x1b" not in result.out + result.err


def test_threads_reach_the_libraries(cli, stored_bundle, pictures, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that it is restored
    assert cli("predict", stored_bundle, pictures[0], "--threads", 3).status == 0
    assert os.environ["OMP_NUM_THREADS"] == "3"


def test_one_unreadable_photo_can_be_skipped(shapes, config, tmp_path, caplog):
    data = shutil.copytree(shapes.parent, tmp_path / "data") / shapes.name
    min((data.parent / "pictures").glob("*_train_*")).write_bytes(b"junk")
    quick = config.updated({"epochs": 1})
    with pytest.raises(ImageError, match="add --skip-unreadable"):
        train(data, tmp_path / "run", quick)
    with caplog.at_level("INFO", "czsl"):
        train(data, tmp_path / "run", quick, skip_unreadable=True)
    assert "Leaving out 1 photos" in caplog.text
    assert "71 photos of 24 pairs" in caplog.text
    assert "The states are blue, " in caplog.text


def test_the_bit_depth_and_the_colour_handling_stay_with_the_model(cli, shapes, config, pictures, tmp_path):
    train(shapes, tmp_path / "run", config.updated({"epochs": 1, "bit_depth": 12}))
    export(tmp_path / "run", tmp_path / "bundle")
    grey = np.asarray(Image.open(pictures[0]).convert("L"))
    Image.fromarray(grey.astype(np.uint16) << 4).save(tmp_path / "deep.png")
    with Predictor(tmp_path / "bundle", "onnx-cpu") as predictor:
        assert predictor.predict([tmp_path / "deep.png"]) == predictor.predict([grey])
    wide = display_p3_png((193, 59, 51))
    assert Bundle.open(tmp_path / "bundle").manifest.framing.load(wide)[0, 0, 0] > 205

    old_bundle = ROOT / "tests/fixtures/bundle-format-1"
    assert Bundle.open(old_bundle).manifest.framing.load(wide)[0, 0, 0] == 193
    assert Run.open(ROOT / "tests/fixtures/run-format-1").record.config.to_srgb is False
    assert cli("predict", old_bundle, tmp_path / "deep.png", "--bit-depth", 12).status == 0
    refused = cli("predict", old_bundle, tmp_path / "deep.png", "--json")
    assert refused.status == 1
    assert "--bit-depth" in refused.json["error"]
