import numpy as np
import torch

from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import RunRecord, Task


def untrained_model(config, vocabulary, seen, similarities=None):
    backbone, config = load_backbone(config)
    similarities = similarities or [
        np.eye(len(names), dtype=np.float32) for names in (vocabulary.states, vocabulary.objects)
    ]
    torch.manual_seed(0)
    record = RunRecord(config, vocabulary, backbone.preprocessing, backbone.sources, None, "", ())
    return Model(backbone, record, Task(np.array(seen), np.array(seen), *similarities))
