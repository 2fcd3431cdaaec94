"""Training on a real GPU, under `make gpu-check`. Each run is then exported and checked on the CPU."""

import numpy as np
import pytest
import torch

import czsl
from czsl_runtime.selfcheck import query_errors
from czsl_train import devices
from czsl_train.run import Run
from czsl_train.training import trainer
from czsl_train.training.trained_model import TrainedModel
from tests.support.image_text import save_transformers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")]

CHEAP = {"adapt": "lora-all", "image_size": 24, "adapt_learning_rate": 2e-3}
CASES = {
    **{method: ("clip", {"method": method}) for method in ("hgrl", "hpl", "csp", "coop", "probe")},
    "soft prompts": ("clip", {"text_tuning": "soft"}),
    "two encoders": ("resnet", {}),
    "augmentation": ("resnet", {"augment": True}),
    "unfreezing": ("resnet", {"adapt": "unfreeze"}),
    "lora": ("siglip", {"adapt": "lora"}),
    "folds": ("siglip", {"folds": 2}),
    "pruning": ("siglip", {**CHEAP, "mlp_share": 0.5, "losses": {"labels": 1, "embedding": 1}}),
    "token merging": ("siglip", {"adapt": "lora-all", "merge_before": [2]}),
}


@pytest.fixture(scope="module")
def configs(config, clip_config, tmp_path_factory):
    siglip = clip_config.updated({"backbone": str(save_transformers(tmp_path_factory.mktemp("siglip"), "siglip"))})
    return {
        name: each.updated({"device": "cuda"})
        for name, each in {"resnet": config, "clip": clip_config, "siglip": siglip}.items()
    }


def assert_learns_and_exports(folder, shapes):
    run = Run.open(folder)
    first, *_, last = (sum(epoch.losses.values()) for epoch in run.record.history)
    assert last < first
    assert czsl.export(folder, folder.with_name("bundle"), data=shapes).parity.top1_agreement > 0.95


@pytest.mark.parametrize("case", CASES)
def test_it_learns_and_the_cpu_agrees(configs, shapes, tmp_path, case):
    backbone, settings = CASES[case]
    czsl.train(shapes, tmp_path / "run", configs[backbone].updated(settings))
    assert_learns_and_exports(tmp_path / "run", shapes)


def test_a_gpu_without_bf16_learns_with_loss_scaling(configs, shapes, tmp_path, monkeypatch):
    for module in (devices, trainer):
        monkeypatch.setattr(module, "autocast_dtype", lambda _: torch.float16)
    czsl.train(shapes, tmp_path / "run", configs["siglip"].updated({"adapt": "lora"}))
    assert_learns_and_exports(tmp_path / "run", shapes)


def test_the_embeddings_that_calibrate_a_run_are_the_cpus(configs, shapes, tmp_path):
    czsl.train(shapes, tmp_path / "run", configs["resnet"])
    run = Run.open(tmp_path / "run")
    paths = run.split(run.load_data(shapes), "val").paths
    model = TrainedModel(run).model.cpu()
    on_cpu = model.encode(np.stack([run.record.framing.load(path) for path in paths]))
    assert np.median(query_errors(run.validation().queries, on_cpu)) < 0.005


def test_a_run_resumes(configs, shapes, tmp_path, monkeypatch):
    train_epoch = trainer.Trainer.train_epoch

    def dying(self, number, stop):
        if number == 2:
            raise MemoryError
        return train_epoch(self, number, stop)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(trainer.Trainer, "train_epoch", dying)
        czsl.train(shapes, tmp_path / "run", configs["clip"])
    czsl.train(shapes, tmp_path / "run", resume=True)
    assert_learns_and_exports(tmp_path / "run", shapes)


def test_distill_evaluate_and_optimize(configs, shapes, tmp_path):
    czsl.train(shapes, tmp_path / "run", configs["siglip"])
    czsl.distill(tmp_path / "run", shapes, tmp_path / "student", {**CHEAP, "epochs": 3, "min_epoch_steps": 0})
    assert_learns_and_exports(tmp_path / "student", shapes)
    on_gpu, on_cpu = (czsl.evaluate(tmp_path / name, shapes) for name in ("student", "bundle"))
    assert on_gpu.metrics.auc == pytest.approx(on_cpu.metrics.auc, abs=0.02)
    czsl.optimize(tmp_path / "run", shapes, tmp_path / "fast", minutes=0.3, seconds=0.02)
    assert czsl.verify(tmp_path / "fast", backend="onnx-cpu").passed
