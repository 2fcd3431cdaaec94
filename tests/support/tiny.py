"""Settings for a tiny ResNet and a tiny BERT, which train in seconds."""

from czsl_train import TrainConfig
from tests.support.towers import save_bert, save_resnet


def tiny_config(folder):
    return TrainConfig(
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
