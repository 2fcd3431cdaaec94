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

    settings = ("--backbone", config.backbone, "--set", f"text_tower={config.text_tower}", "--image-size", 32)
    call(program, "train", shapes, "--out", "run", *settings, "--word-vectors", "text-tower", "--epochs", 1, cwd=home)
    call(program, "export", "run", "--out", "bundle", cwd=home)
    call(program, "report", "bundle", shapes, "--seconds", 0.01, cwd=home)
    answer = json.loads(call(program, "predict", "bundle", pictures[0], "--json", cwd=home))
    assert 0 < answer["predictions"][0]["confidence"] < 1
    assert "font:" in (home / "report.html").read_text()
