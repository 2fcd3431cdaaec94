import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from czsl_core import CzslError
from czsl_core.data import load_dataset
from czsl_export import export
from czsl_train import train
from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training.augmentation import random_view
from tests.support.towers import save_hugging_face_vit, save_timm

ADAPT = {"adapt_layers": 1, "adapt_learning_rate": 1e-2, "augment": True, "epochs": 2}


@pytest.mark.parametrize(
    ("family", "adapt", "block"),
    [
        ("resnet", "unfreeze", "layer4."),
        ("clip", "lora", "transformer.resblocks.1."),
        ("timm", "lora", "blocks.1."),
        ("transformers", "lora", "layers.3."),
    ],
)
def test_only_the_last_block_changes_and_merging_keeps_it(shapes, config, clip_config, tmp_path, family, adapt, block):
    if family == "clip":
        config = clip_config
    elif family == "timm":
        folder = save_timm(tmp_path / family, "vit_tiny_patch16_224", embed_dim=32, depth=2, num_heads=2)
        config = config.updated({"backbone": str(folder)})
    elif family == "transformers":
        folder = save_hugging_face_vit(tmp_path / family)
        config = config.updated({"backbone": str(folder)})
    train(shapes, tmp_path / "run", config.updated({"adapt": adapt, **ADAPT}))
    run = Run.open(tmp_path / "run")
    model = Model.load(run)

    pretrained, _ = load_backbone(config)
    before = pretrained.vision.network.state_dict()
    after = model.tower.network.state_dict()
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) >= 4
    assert all(name.startswith(block) and "running" not in name for name in changed)

    val = load_dataset(shapes).split("val")
    pixels = np.stack([run.record.framing.load(path) for path in val.paths])
    assert np.median(np.abs(model.encode(pixels) - run.validation().queries)) < 1e-4


def test_lora_costs_nothing_in_the_bundle(shapes, clip_config, bundles, tmp_path):
    train(shapes, tmp_path / "run", clip_config.updated({"adapt": "lora", **ADAPT}))
    export(tmp_path / "run", tmp_path / "bundle")

    def products(bundle):
        graph = onnx.load(bundle / "encoder.onnx").graph
        matrix_shapes = sorted(tuple(tensor.dims) for tensor in graph.initializer if len(tensor.dims) > 1)
        product_count = sum(node.op_type in ("MatMul", "Gemm") for node in graph.node)
        return matrix_shapes, product_count

    assert products(tmp_path / "bundle") == products(bundles("clip"))


def test_impossible_adaptations_are_explained(shapes, config, tmp_path):
    with pytest.raises(CzslError, match="LoRA needs linear layers"):
        train(shapes, tmp_path / "run", config.updated({"adapt": "lora"}))
    with pytest.raises(CzslError, match="has only 5"):
        train(shapes, tmp_path / "run", config.updated({"adapt": "unfreeze", "adapt_layers": 6}))


def test_views_vary_and_keep_their_colours():
    image = Image.new("RGB", (60, 40), (200, 10, 30))
    views = [random_view(image, np.random.default_rng(seed)) for seed in range(20)]
    assert len({view.size for view in views}) > 10
    assert {view.getcolors()[0][1] for view in views} == {(200, 10, 30)}
    assert random_view(Image.new("RGB", (1, 1)), np.random.default_rng(0)).size == (1, 1)
