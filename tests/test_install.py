"""Installs the project outside the checkout, and runs the main job there. Only its dependencies are borrowed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.files import ROOT

SOURCES = ["api", "core", "runtime", "train", "benchmarks", "export", "cli", "pyproject.toml", "README.md", "LICENSE"]
MAIN_JOB = """
import sys
import czsl

assert "torch" not in sys.modules
data, photo, backbone, text_tower = sys.argv[1:]
czsl.train(data, "run", czsl.TrainConfig(backbone=backbone, text_tower=text_tower, image_size=32, epochs=1))
czsl.export("run", "bundle")
with czsl.Predictor("bundle") as predictor:
    print(predictor.predict([photo])[0][0].confidence)
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def requirement(form, folder):
    if form == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
        return next(folder.glob("*.whl"))
    (repository := folder / "repository").mkdir()
    for name in [*SOURCES, ".gitignore"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repository / name)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        call("git", *step, cwd=repository)
    return f"czsl-export @ git+file://localhost{repository}"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(form, shapes, pictures, config, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, program = home / "bin" / "python", home / "bin" / "czsl-export"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement(form, tmp_path), cwd=home)
    # A folder added like this has its own .pth files ignored, so the editable install stays out of sight.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import czsl_cli; print(czsl_cli.__file__)", cwd=home).startswith(str(home))

    confidence = call(python, "-c", MAIN_JOB, shapes, pictures[0], config.backbone, config.text_tower, cwd=home)
    call(program, "report", "bundle", shapes, "--seconds", 0.01, cwd=home)
    answer = json.loads(call(program, "predict", "bundle", pictures[0], "--json", cwd=home))
    assert 0 < answer["predictions"][0]["confidence"] == pytest.approx(float(confidence), abs=1e-3)
    assert float(confidence) < 1
    assert "font:" in (home / "report.html").read_text()
