import json
import shutil
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from czsl import compare, evaluate, pick, verify
from czsl_benchmarks.speed.baselines import Whole
from czsl_core import CzslError
from czsl_export import optimize, relabel
from czsl_export.search.space import EncoderShape, EncoderSpec, explore, explore_self, explore_student
from czsl_runtime import build
from czsl_runtime.bundle import Bundle
from czsl_train import distill
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training import distillation


def explored(shape, passes):
    tried = []

    def try_variant(variant):
        tried.append(variant.name)
        return passes(variant)

    explore(EncoderSpec("backbone", 224), shape, try_variant)
    return tried


def test_a_vit_shrinks_and_then_drops_blocks_until_each_fails():
    tried = explored(EncoderShape(12, 14), lambda v: v.image_size >= 98 and (v.blocks or 12) >= 9)
    assert tried == ["98 px", "84 px", "98 px, depth 9", "98 px, depth 8"]


STEPS = ["160 px", "128 px", "112 px, 75% MLP", "96 px, 50% MLP", "80 px, 40% MLP", "64 px, 30% MLP"]


@pytest.mark.parametrize(
    ("points", "verdicts", "steps", "followers"),
    [
        (0, [True] * 6, STEPS, [5, 4, 3, 2, 1, 0]),
        (1, [True, False], STEPS[1:3], [5, 3]),
        (4, [True, None], STEPS[3:5], [5, 1]),
        (2, [False, True], [STEPS[2], "128 px"], [5, 1]),
        (2, [False] * 3, [STEPS[2], "128 px", "160 px"], [5, 1, 0]),
        (2, [None], [STEPS[2]], [5]),
    ],
)
def test_self_distillation_starts_at_the_size_that_the_budget_suggests(points, verdicts, steps, followers):
    tried = []

    def try_variant(variant, count):
        tried.append((variant.name, count))
        return verdicts[len(tried) - 1]

    shape = EncoderShape(12, 16, is_prunable=True)
    explore_self(EncoderSpec("a", 224), shape, try_variant, points)
    assert tried == list(zip(steps, followers, strict=True))


def test_a_size_that_fails_is_followed_by_larger_ones():
    tried = explored(EncoderShape(5, None), lambda v: v.image_size >= 160 and not v.blocks)
    assert tried == ["96 px", "128 px", "160 px", "160 px, depth 4"]


@pytest.mark.parametrize(
    ("passing", "more"),
    [
        ([], []),
        (["128 px"], ["112 px"]),
        (["128 px, depth 4", "112 px, depth 4"], ["112 px, depth 4", "96 px, depth 4"]),
    ],
)
def test_a_student_is_tried_whole_and_without_its_last_stage_and_then_smaller(passing, more):
    tried = []

    def try_variant(variant):
        tried.append(variant.name)
        return variant.name in passing

    explore_student("small", 224, lambda: EncoderShape(5, None), try_variant)
    assert tried == ["128 px", "128 px, depth 4", *more]


def test_milder_means_no_less_of_any_work():
    small = EncoderSpec("a", 98)
    shallow = EncoderSpec("a", 112, blocks=9)
    assert not small.is_milder_than(shallow)
    assert not shallow.is_milder_than(small)
    assert shallow.is_milder_than(EncoderSpec("a", 98, 9, (3,)))
    assert small.is_milder_than(EncoderSpec("a", 98, skip_blocks=(3,), mlp_share=0.5))
    assert not EncoderSpec("a", 224, mlp_share=0.5).is_milder_than(small)
    assert not EncoderSpec("a", 224, skip_blocks=(3,)).is_milder_than(small)
    assert not EncoderSpec("b", 224).is_milder_than(small)


@pytest.fixture(scope="module")
def searched(runs, shapes, tmp_path_factory):
    """One refit that shrinks the image, drops a block and merges tokens, with no bound on the loss."""
    folder = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        backbone = Run.open(runs("clip")).record.config.backbone
        only = EncoderSpec(backbone, image_size=24, blocks=1, merge_before=(0,))
        patch.setattr("czsl_export.search.generate.explore_self", lambda _, __, try_variant, *___: try_variant(only))
        return optimize(
            runs("clip"),
            shapes,
            folder / "b",
            max_auc_drop=100,
            candidates=folder / "all",
            seconds=0.05,
            frame_size=(160, 120),
        )


def test_the_fastest_candidate_is_written_with_its_measured_loss(searched, runs, shapes):
    cheap = "24 px, depth 1, merged tokens"
    assert [t.name for t in searched.trials] == [
        "as trained, fp32",
        "as trained, int8",
        f"{cheap}, fp32",
        f"{cheap}, int8",
    ]
    fastest = max(searched.trials, key=lambda trial: trial.speed_up)
    manifest = Bundle.open(searched.bundle).manifest
    assert searched.chosen == fastest.name == manifest.optimized.candidate
    assert manifest.frame_size.shape == (120, 160, 3)
    optimized = evaluate(searched.bundle, shapes, split="val", world="open")
    original = evaluate(runs("clip"), shapes, split="val", world="open")
    auc_drop = original.metrics.exact_auc - optimized.metrics.exact_auc
    assert auc_drop == pytest.approx(manifest.optimized.auc_drop, abs=0.02)
    assert optimized.deployed.hm == pytest.approx(manifest.calibration.validation.hm, abs=0.03)
    verification = verify(searched.bundle, run=runs("clip"), data=shapes)
    assert verification.passed
    assert verification.parity.auc_drop.low <= verification.parity.auc_drop.value <= verification.parity.auc_drop.high
    pairs = [manifest.vocabulary.name(pair) for pair in manifest.vocabulary.all_pairs()]
    again = relabel(searched.bundle, runs("clip"), pairs, searched.bundle.with_name("again")).calibration
    assert again.validation.bias == pytest.approx(manifest.calibration.validation.bias, abs=0.02)
    plot = ElementTree.parse(searched.bundle / "front.svg")
    assert len(plot.findall(".//{*}circle")) == 4


def test_merged_tokens_build_for_tensorrt(searched):
    assert build(searched.candidates / "bundles" / "03", "tensorrt-rtx").encoder.stat().st_size


def test_ctrl_c_ends_the_search_and_keeps_what_it_found(runs, shapes, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("czsl_train.training.distillation.Teacher.teach", interrupted)
    result = optimize(runs("resnet"), shapes, tmp_path / "b", seconds=0.02)
    assert len(result.trials) == 2
    assert result.untried["32 px"] == "The search was stopped."
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_a_stopped_search_goes_on_where_it_was(runs, shapes, tmp_path, monkeypatch):
    run = runs("clip")
    monkeypatch.setattr("czsl_export.search.space._SELF_STEPS", ((0, 0.72, 1), (200, 0.5, 1)))
    monkeypatch.setitem(distillation._VALIDATED_SELF_DEFAULTS, "epochs", 2)
    monkeypatch.setitem(distillation._VALIDATED_SELF_DEFAULTS, "min_epoch_steps", 0)
    monkeypatch.setattr("czsl_export.search.generate._FAST_PRECISIONS", {"cpu": ("fp32",)})
    trained = []

    def stop_once(epoch, record):
        trained.append((record.config.image_size, epoch.epoch))
        if len(trained) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("czsl_train.training.fit._log_epoch", stop_once)
    options = {"backend": "onnx-cpu", "max_auc_drop": 100, "seconds": 0.02, "force": True}
    assert optimize(run, shapes, tmp_path / "b", **options).untried == {"16 px": "The search was stopped."}
    assert len(optimize(run, shapes, tmp_path / "b", **options).trials) == 3
    assert trained == [(24, 1), (24, 2), (16, 1), (16, 2)]
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_each_candidate_and_the_selected_bundle_are_opened_once(runs, shapes, tmp_path):
    run = runs("resnet")
    with mock.patch.object(Bundle, "open", wraps=Bundle.open) as open_bundle:
        result = optimize(run, shapes, tmp_path / "b", backend="onnx-cpu", minutes=0, seconds=0.02)
    assert open_bundle.call_count == len(result.trials) + 1


def test_pick_needs_no_torch_and_keeps_to_a_tighter_budget(searched, shapes, tmp_path):
    moved = shutil.copytree(searched.candidates, tmp_path / "moved")
    script = "import sys; sys.modules['torch'] = sys.modules['onnx'] = None; from czsl_cli.main import main; main()"
    flags = ["--max-auc-drop", "0", "--max-recall-drop", "RED=0", "--seconds", "0.05", "--json"]
    command = [sys.executable, "-c", script, "pick", moved, shapes, "--out", tmp_path / "b", *flags]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for trial in result["trials"]:
        assert (trial["refused"] is None) == (max(trial["guarded_drop"], trial["recall_drop"]["RED"]) <= 1e-9)
    assert Bundle.open(tmp_path / "b").manifest.optimized.auc_drop <= 1e-9


def test_a_target_that_cannot_run_here_gets_candidates_to_pick_from(runs, shapes, tmp_path, cli, no_gpu, request):
    distill(runs("resnet"), shapes, tmp_path / "tiny", {"image_size": 32, "epochs": 1})
    flags = ["--backend", "tensorrt", "--minutes", 0, "--student", tmp_path / "tiny", "--max-auc-drop", 100]
    done = cli("optimize", runs("resnet"), shapes, "--out", tmp_path / "b", *flags)
    assert done.status == 0
    assert not (tmp_path / "b").exists()
    assert "czsl-export pick" in done.out
    assert "32 px. The time limit was reached." in done.out

    request.getfixturevalue("gpu")
    done = cli("pick", tmp_path / "b-candidates", shapes, "--out", tmp_path / "b", "--seconds", 0.02)
    for name in (
        "as trained, fp32",
        "as trained, fp16",
        "as trained, int8",
        "student tiny, fp16",
        "student tiny, int8",
    ):
        assert f"\n{name} " in done.out
    assert Bundle.open(tmp_path / "b").manifest.optimized.backend == "tensorrt"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-recall-drop", "rotten=1"], "no state 'rotten'"),
        (["--max-recall-drop", "red"], "STATE=POINTS"),
        (["--max-auc-drop", "-1"], "0 points or more"),
        (["--confidence", "90"], "from 0.5 to 0.99"),
        (["--min-agreement", "95"], "a share above 0"),
        (["--backend", "auto"], "no backend 'auto'"),
        (["--frame-size", "1080p"], "such as 1920x1080"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(runs, shapes, tmp_path, cli, flags, message):
    done = cli("optimize", runs("resnet"), shapes, "--out", tmp_path / "b", *flags)
    assert done.status == 2
    assert list(tmp_path.iterdir()) == []
    assert message in done.err


def test_another_runs_student_is_refused(runs, shapes, tmp_path):
    with pytest.raises(CzslError, match="was not distilled from"):
        optimize(runs("resnet"), shapes, tmp_path / "b", students=[str(runs("clip"))])
    assert list(tmp_path.iterdir()) == []


def test_every_baseline_computes_the_runs_queries(runs, bundles):
    result = compare(runs("clip"), [bundles("clip"), bundles("clip", "int8")], skip=["compiled"], seconds=0.02)
    assert result.unavailable == {}
    assert [row.name for row in result.rows][:5] == ["eager-text", "eager", "onnx", "onnx-dynamic-int8", "openvino"]
    for row in result.rows:
        if "int8" in row.name:
            assert 1e-4 < row.error < 0.3
        else:
            assert row.error < 1e-4
    assert result.rows[2].speed_up == 1


@pytest.mark.parametrize("tower", ["resnet", "clip"])
def test_the_baselines_rank_as_the_bundle_does(runs, bundles, tower):
    run = Run.open(runs(tower))
    scorer = Bundle.open(bundles(tower)).scorer
    with torch.no_grad():
        queries, scores, _ = Whole(Model.load(run), scorer)(torch.from_numpy(run.validation().pixels))
    assert np.allclose(scores, scorer.rank(queries.numpy(), 16)[0], atol=1e-4)


def test_candidates_of_format_1_are_judged_as_they_were(stored_bundle, shapes, tmp_path):
    candidates = shutil.copytree(stored_bundle.with_name("candidates-format-1"), tmp_path / "candidates")
    for name in ("01", "02"):
        shutil.copytree(stored_bundle, candidates / "bundles" / name)
    result = pick(candidates, shapes, tmp_path / "b", seconds=0.02)
    closed_auc = evaluate(stored_bundle, shapes, split="val").metrics.exact_auc
    assert [(trial.auc, trial.expected_drop) for trial in result.trials] == [(pytest.approx(closed_auc), None)] * 2
    assert list(result.untried) == ["32 px"]


def test_candidates_of_format_2_are_judged_as_they_were(stored_bundle, shapes, tmp_path):
    result = pick(stored_bundle.with_name("candidates-format-2"), shapes, tmp_path / "b", seconds=0.02)
    assert (result.budget.max_auc_drop, result.budget.max_recall_drop, result.budget.world) == (5, {"red": 20}, "open")
    reference, int8 = result.trials
    assert reference.auc == pytest.approx(0.12191, abs=0.005)  # what the code that wrote them measured
    assert int8.expected_drop is not None
    calibration = Bundle.open(tmp_path / "b").manifest.calibration
    assert (calibration.goal.recall, calibration.out_of_fold) == ({"red": 0.9}, True)
    assert calibration.rejection.background.photos == 4
