"""The papers' architectures at full size, with random weights. Run with `pytest -m full_size`."""

import pytest

from czsl import verify
from czsl_export import export
from czsl_runtime import EngineOptions, build
from czsl_train import TrainConfig, train


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["ViT-B-16-quickgelu", "ViT-L-14-quickgelu"])
def test_train_export_verify_and_build(shared_data, tmp_path, name):
    import open_clip

    from benchmarks.scripts.random_clip import save_untrained_clip

    header, *rows = (shared_data / "fashion" / "labels.csv").read_text().splitlines()
    counts = {"train": 20, "val": 6, "test": 6}
    rows = [row for split, count in counts.items() for row in [r for r in rows if r.endswith(split)][:count]]
    data, run = tmp_path / "labels.csv", tmp_path / "run"
    data.write_text("\n".join([header, *(f"{shared_data}/fashion/{row}" for row in rows)]))
    backbone = save_untrained_clip(tmp_path / "clip", open_clip.get_model_config(name))
    train(data, run, TrainConfig(backbone=str(backbone), word_vectors="text-tower", epochs=1, batch_size=10))
    for precision in ("fp32", "fp16"):
        bundle = tmp_path / precision
        export(run, bundle, world="closed", precision=precision)
        result = verify(bundle, run=run, data=data, backend="onnx-cpu")
        engine = build(bundle, "tensorrt-rtx", engine=EngineOptions(cache=tmp_path / "engines")).encoder
        print(name, precision, result.parity, f"engine: {engine.stat().st_size / 1e6:.0f} MB")
        assert result.passed
        assert engine.stat().st_size > 0.45 * (bundle / "encoder.onnx").stat().st_size
