"""Builds a model without training it or reading a data set."""

import numpy as np
import torch

from czsl_train.backbones import load_backbone
from czsl_train.model import Model
from czsl_train.run import RunRecord, Task


def untrained_model(config, vocabulary, seen, similarities=None):
    backbone, config = load_backbone(config)
    if similarities is None:
        state_similarity = np.eye(len(vocabulary.states), dtype=np.float32)
        object_similarity = np.eye(len(vocabulary.objects), dtype=np.float32)
    else:
        state_similarity, object_similarity = similarities
    task = Task(np.array(seen), np.array(seen), state_similarity, object_similarity)
    torch.manual_seed(0)
    record = RunRecord(config, vocabulary, backbone.preprocessing, backbone.sources, None, "", ())
    return Model(backbone, record, task)
