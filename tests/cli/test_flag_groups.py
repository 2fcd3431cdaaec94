import subprocess
import sys
from unittest import mock

import pytest

import czsl
from czsl_core.options import Budget, Deployment, flags_of


@pytest.mark.parametrize(("command", "group"), [("export", Deployment), ("optimize", Deployment), ("pick", Budget)])
def test_every_option_of_a_group_is_a_flag(cli, monkeypatch, command, group):
    monkeypatch.setenv("COLUMNS", "200")
    shown = cli(command, "--help").out
    assert [name for name in flags_of(group) if f"--{name.replace('_', '-')} " not in shown] == []


def test_help_puts_the_everyday_before_the_rare(cli):
    shown = cli("--help").out
    assert shown.index("From photos to predictions") < shown.index(" train ") < shown.index("Making it fast")
    shown = cli("train", "--help").out
    assert shown.index("--backbone") < shown.index("Less often needed") < shown.index("--word-vectors")


def test_the_library_refuses_an_option_that_it_does_not_know(tmp_path):
    with pytest.raises(TypeError, match=r"no option 'wrold'.*world"):
        czsl.export(tmp_path / "run", tmp_path / "bundle", wrold="closed")


def test_flags_are_read_before_numpy_chooses_its_threads():
    code = "import sys, czsl_cli.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_flags_of_several_groups_reach_the_library(cli, stored_bundle, shapes):
    flags = ["--world", "open", "--feasible", "--image-root", shapes.parent, "--max-batch", 2]
    with mock.patch("czsl.evaluate", side_effect=czsl.CzslError("Reached.")) as evaluate:
        assert "Reached." in cli("evaluate", stored_bundle, shapes, *flags).err
    given = evaluate.call_args.kwargs
    assert (given["feasible"], given["image_root"], given["engine"].max_batch) == (True, shapes.parent, 2)
