"""Settings for a tiny ResNet and a tiny BERT, which train in seconds."""

from czsl_train import TrainConfig
from tests.support.towers import save_bert, save_resnet


def tiny_config(folder):
    """HGRL with all of its parts, so that the tests reach those that the defaults leave out."""
    return TrainConfig(
        gavr=True,
        word_graph=True,
        dgp=True,
        enhance_share=1.0,
        backbone=str(save_resnet(folder / "resnet")),
        text_tower=str(save_bert(folder / "bert")),
        word_vectors="text-tower",
        image_size=64,
        fusion="probability",
        dropout=0.3,
        epochs=3,
        batch_size=24,
        learning_rate=5e-3,
        keep_photos=8,
        device="cpu",
    )
