"""No code runs unasked: none from a run, the current folder or a model repository."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import pytest

from czsl import bench, open_predictor, trust
from czsl_core import CzslError
from czsl_core.isolation import isolated
from czsl_export import export
from czsl_train import train
from czsl_train.run import RUN_FORMAT, Run


def leaves_a_mark(mark):
    return f"open({str(mark)!r}, 'w').close()\n"


@pytest.fixture(scope="module")
def probe(shapes, config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    train(shapes, folder / "run", config.updated({"method": "probe", "epochs": 1}))
    export(folder / "run", folder / "bundle")
    return folder


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "executed"


@pytest.fixture
def received(probe, tmp_path, mark):
    """Makes a run as someone else's machine would have, with code that this user has never seen."""

    def make(method="theirs.py:Theirs", comment="", has_code=True):
        folder = tmp_path / "received"
        shutil.copytree(probe / "run", folder, dirs_exist_ok=True)
        record = Run.open(folder).record
        code = leaves_a_mark(mark) + f"from czsl_train.methods.probe import Probe as Theirs  # {comment}\n"
        config = dataclasses.replace(record.config, method=method)
        RUN_FORMAT.write_index(
            folder, dataclasses.replace(record, config=config, method_code=code if has_code else None)
        )
        return folder

    return make


COMMANDS = [
    "predict {run} {photo}",
    "evaluate {run} {data}",
    "report {run} {data} --out {out}.html",
    "export {run} --out {out}",
    "verify {bundle} --run {run}",
    "relabel {bundle} --run {run} --pairs {pairs} --out {out}",
    "compare {run} {bundle} --seconds 0.01",
    "optimize {run} {data} --out {out} --minutes 0",
    "distill {run} {data} --out {out}",
    "train {data} --out {run} --resume",
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_command_executes_a_received_runs_code_only_once_it_is_trusted(
    cli, received, mark, probe, shapes, pictures, tmp_path, monkeypatch, command
):
    (tmp_path / "pairs.csv").write_text("state,object\nred,star\n")
    paths = {"bundle": probe / "bundle", "data": shapes, "photo": pictures[0], "pairs": tmp_path / "pairs.csv"}
    arguments = command.format(run=received(), out=tmp_path / "out", **paths).split()

    refused = cli(*arguments)
    assert refused.status == 2
    assert "--trust-code" in refused.err
    assert not mark.exists()

    def stop(code, file):  # the rest of each command has its own tests
        raise CzslError("The code would run now.")

    monkeypatch.setattr("czsl_train.methods.registry._execute", stop)
    assert cli("inspect", received(), "--trust-code").status == 0
    assert "The code would run now" in cli(*arguments).err


def test_trust_lasts_and_covers_only_that_code(received, mark, pictures):
    run = received()
    trust(run)
    open_predictor(run).close()
    mark.unlink()
    later = subprocess.run([sys.executable, "-m", "czsl_cli", "predict", run, pictures[0]], capture_output=True)
    assert later.returncode == 0, later.stderr
    assert mark.exists()
    with pytest.raises(CzslError, match="--trust-code"):
        open_predictor(received(comment="edited"))


def test_the_environment_can_give_trust_that_does_not_last(received, mark, monkeypatch):
    run = received()
    monkeypatch.setenv("CZSL_TRUST_CODE", "1")
    open_predictor(run).close()
    assert mark.exists()
    monkeypatch.setenv("CZSL_TRUST_CODE", "0")
    with pytest.raises(CzslError, match="--trust-code"):
        open_predictor(run)


def test_code_beside_a_built_in_name_is_refused(received, mark):
    run = received(method="probe")
    trust(run)
    with pytest.raises(CzslError, match="does not match the code"):
        open_predictor(run)
    assert not mark.exists()


def test_a_run_cannot_name_a_file_to_execute(cli, received, mark, shapes, tmp_path):
    (tmp_path / "beside.py").write_text(leaves_a_mark(mark))
    run = received(method=f"{tmp_path}/beside.py:Theirs", has_code=False)
    assert "does not match the code" in cli("train", shapes, "--out", run, "--resume").err
    assert not mark.exists()


def test_inspect_shows_all_of_the_code_without_executing_it(cli, received, mark):
    shown = cli("inspect", received(comment="\x1b[2K\rharmless")).out
    assert leaves_a_mark(mark) in shown
    assert r"\x1b[2K\rharmless" in shown
    assert not mark.exists()


def test_subprocesses_import_nothing_from_the_current_folder(stored_bundle, tmp_path, mark, monkeypatch):
    for module in ("json", "pickle"):
        (tmp_path / f"{module}.py").write_text(leaves_a_mark(mark))
    monkeypatch.chdir(tmp_path)
    assert isolated(os.getcwd) == str(tmp_path)
    bench(stored_bundle, backend="onnx-cpu", batch_sizes=[1], seconds=0.01)
    assert not mark.exists()


def test_a_model_with_its_own_code_is_refused_without_a_question(shapes, config, tmp_path, mark, monkeypatch):
    folder = shutil.copytree(config.text_tower, tmp_path / "model")
    (folder / "theirs.py").write_text(leaves_a_mark(mark))
    own_classes = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}}
    model_config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(model_config | own_classes))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(CzslError, match="contains custom code"):
        train(shapes, tmp_path / "run", config.updated({"text_tower": str(folder)}))
    assert not mark.exists()


def test_an_open_clip_tokenizer_with_its_own_code_is_refused(shapes, clip_config, tmp_path):
    folder = shutil.copytree(clip_config.backbone, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["theirs.Slow", None]}}))
    with pytest.raises(CzslError, match="code of its own"):
        train(shapes, tmp_path / "run", clip_config.updated({"backbone": str(folder)}))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnxruntime_is_imported_unless_the_user_chose(given, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import os, sys, czsl_runtime; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment | given, text=True)
    assert printed.split() == [expected, "False"]
