import functools
import json
import shutil

import pytest

from czsl_cli import demo
from czsl_core.data.synthetic import draw_dataset
from czsl_train.run import Run
from tests.support.files import rewrite, run_without

TRAINING_LIBRARIES = [
    "torch",
    "torchvision",
    "open_clip",
    "timm",
    "transformers",
    "gensim",
    "onnx",
    "onnx_ir",
    "onnxscript",
]


def test_train_export_verify_predict_and_bench(cli, shapes, config, tmp_path):
    run = tmp_path / "run"
    bundle = tmp_path / "bundle"
    settings = tmp_path / "settings.toml"
    settings.write_text(f"text_tower = '{config.text_tower}'\nepochs = 9\nimage_size = 32\nseed = 4\ndropout = 0.5")
    flags = ["--backbone", config.backbone, "--word-vectors", "text-tower", "--epochs", 2, "--set", "dropout=0"]
    trained = cli("train", shapes, "--out", run, "--config", settings, *flags, "--json")
    assert trained.json["best"]["epoch"] in (1, 2)
    assert "Epoch 2/2" in trained.err
    stored = Run.open(run).record.config
    assert (stored.epochs, stored.seed, stored.dropout) == (2, 4, 0)
    assert "already finished" in cli("train", shapes, "--out", run, "--resume").err
    assert "Give them to export" in cli("train", shapes, "--out", run, "--resume", "--background", tmp_path).err
    assert "--force" in cli("train", shapes, "--out", run, *flags).err

    assert cli("export", run, "--out", bundle, "--data", shapes, "--json").json["parity"]["photos"] == 36
    assert "passed" in cli("verify", bundle, "--run", run, "--data", shapes).out
    assert cli("build", bundle, "--backend", "tensorrt-rtx", "--out", tmp_path / "engine", "--json").status == 0
    assert (tmp_path / "engine").stat().st_size > 10_000
    picture = next((shapes.parent / "pictures").iterdir())
    for model, kind in ((run, "run"), (bundle, "bundle")):
        assert cli("inspect", model, "--json").json["kind"] == kind
        assert "36, of which 24" in cli("inspect", model).out
        assert "closed world of 30 pairs" in cli("evaluate", model, shapes).out
        assert len(cli("predict", model, picture, "--top-k", 2).out.splitlines()) == 3
    timed = cli("bench", bundle, "--seconds", 0.01, "--backend", "onnx-cpu")
    assert (timed.status, "onnx-cpu" in timed.out) == (0, True)


def test_evaluate_prints_the_fixed_keys_as_fractions(cli, stored_bundle, shapes):
    result = cli("evaluate", stored_bundle, shapes, "--json").json
    for key in ("auc", "best_hm", "best_seen", "best_unseen", "state_accuracy", "object_accuracy"):
        assert 0 < result[key] <= 1


def test_predict_prints_a_line_for_each_image(cli, stored_bundle, pictures):
    result = cli("predict", stored_bundle, pictures[0], "missing.jpg", pictures[1], "--json")
    first, second, third = map(json.loads, result.out.splitlines())
    assert result.status == 1
    assert first["image"] == str(pictures[0])
    assert third["image"] == str(pictures[1])
    assert [list(pair) for pair in first["predictions"]] == [["state", "object", "score", "seen", "confidence"]] * 5
    assert list(second) == ["image", "error"]


def test_verify_exits_with_1_on_an_altered_matrix(cli, bundle_copy):
    rewrite(bundle_copy, "matrices.safetensors", lambda arrays: arrays["pairs"].fill(0), reseal=False)
    result = cli("verify", bundle_copy)
    assert result.status == 1
    assert "matrices.safetensors" in result.out
    assert cli("predict", bundle_copy, "a.jpg").status == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.csv --out out", "missing.csv does not exist"),
        ("train {data} --out out --backbone ./missing", "no model at './missing'"),
        ("train {data} --out out --method other", "no method 'other'"),
        ("train {data} --out out --config missing.toml", "missing.toml cannot be read"),
        ("train {data} --out out --backbone {clip} --word-vectors missing.txt", "missing.txt do not exist"),
        ("train {data} --out out --backbone {clip} --set device=cuda:99", "'cuda:99' cannot be used"),
        ("train {data} --out {data}", "never replaced"),
        ("export missing --out out", "missing does not exist"),
        ("export {bundle} --out out", "is not a run"),
        ("evaluate {bundle} {data} --split dev", "no split 'dev'"),
        ("evaluate {bundle} .", "holds no photos"),
        ("predict . a.jpg", "has no run.json or manifest.json"),
        ("verify missing", "missing does not exist"),
        ("verify {bundle} --data {data}", "Add --run"),
        ("bench {bundle} --image missing.jpg", "missing.jpg cannot be read"),
        ("build {bundle} --backend onnx-cpu", "not 'onnx-cpu'"),
        ("demo --out {bundle}", "holds other files"),
    ],
)
def test_a_mistake_gets_one_message(cli, shapes, stored_bundle, clip_folder, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    arguments = [word.format(data=shapes, bundle=stored_bundle, clip=clip_folder) for word in command.split()]
    result = cli(*arguments)
    assert result.status == 2
    assert result.out == ""
    assert result.err.count("Error") == 1
    assert message in result.err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


def test_a_runs_missing_backbone_is_named(cli, shapes, clip_folder, tmp_path):
    shutil.copytree(clip_folder, tmp_path / "clip")
    flags = ["--backbone", tmp_path / "clip", "--word-vectors", "text-tower", "--epochs", 1]
    cli("train", shapes, "--out", tmp_path / "run", *flags)
    shutil.rmtree(tmp_path / "clip")
    result = cli("export", tmp_path / "run", "--out", tmp_path / "bundle")
    assert result.status == 2
    assert str(tmp_path / "clip") in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_devices_commands_need_no_training_library(stored_bundle, shapes, pictures):
    commands = {"predict": [pictures[0]], "evaluate": [shapes], "verify": [], "bench": ["--seconds", 0.01]}
    for command, rest in commands.items():
        result = run_without(TRAINING_LIBRARIES, command, stored_bundle, *rest, "--json")
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)


@pytest.mark.parametrize(
    ("missing", "command", "extra"),
    [
        (TRAINING_LIBRARIES, "train data.csv --out run", "train,cpu"),
        (TRAINING_LIBRARIES, "export run --out bundle", "train,cpu"),
        (TRAINING_LIBRARIES, "demo", "train,cpu"),
        (["onnxruntime"], "predict {bundle} a.jpg --backend onnx-cpu", "cpu"),
        (["tensorrt_rtx"], "build {bundle} --backend tensorrt-rtx", "tensorrt-rtx"),
    ],
)
def test_a_missing_extra_gets_its_install_command(stored_bundle, missing, command, extra):
    arguments = [word.format(bundle=stored_bundle) for word in command.split()]
    result = run_without(missing, *arguments)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert f"pip install 'czsl-export[{extra}]'" in result.stderr


def test_a_pipeline_without_opencv_gets_advice_that_is_safe_on_a_jetson(stored_bundle):
    result = run_without(["cv2"], "predict", stored_bundle, "gst:a ! b", "--backend", "onnx-cpu")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "JetPack's" in result.stderr


def test_help_imports_nothing_heavy():
    result = run_without([*TRAINING_LIBRARIES, "numpy", "PIL", "onnxruntime"], "--help")
    assert result.returncode == 0, result.stderr
    assert "predict" in result.stdout


def test_the_demo_predicts_unseen_pairs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "draw_dataset", functools.partial(draw_dataset, train=5, held_out=1))
    result = demo.run_demo(tmp_path / "demo", force=False)
    assert result.unseen_accuracy > 8 * result.chance
    assert len(result.examples) == 6
    monkeypatch.setattr(demo, "run_demo", lambda *_: result)
    assert "red star" in cli("demo").out
    assert [variant["precision"] for variant in cli("demo", "--json").json["variants"]] == ["fp32", "fp16"]
