"""The heads that are exported give the queries of the heads that were trained."""

import pytest
import torch

from czsl_core.vocabulary import Vocabulary
from czsl_train.methods import Features
from czsl_train.methods.hgrl import HGRL
from czsl_train.methods.hgrl.fused import FusedHeads
from tests.support.models import untrained_model

VOCABULARY = Vocabulary(("dry", "old"), ("cat", "dog", "hat"))
SEEN = [(0, 0), (0, 1), (1, 1), (1, 2)]


@torch.no_grad()
def noisy_model(config):
    model = untrained_model(config, VOCABULARY, SEEN).eval()
    for parameter in model.method.parameters():  # so that no term is hidden by starting at 0 or 1
        parameter += 0.2 * torch.randn(parameter.shape)
    for layer in getattr(model.method, "corrections", {}).values():
        layer.weight *= 1000
    model.fit_standardisers([random_features(model)])
    return model


def random_features(model):
    return Features(*(2 + 3 * torch.randn(16, *example.shape[1:]) for example in model.example))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gavr": False},
        {"gape": False},
        {"fusion": "log"},
        {"fusion": "probability"},
        {"state_groups": 1, "object_groups": 4},
        {"state_groups": 5, "object_groups": 2, "experts_per_image": 3},
        {"zero_shot_start": False, "text_tuning": "soft"},
        {"head_weight": 0.25},
        {"residual_attention": True},
        {"residual_attention": True, "zero_shot_start": False, "gavr": False},
    ],
    ids=str,
)
def test_fused_heads_equal_the_plain_ones(config, clip_config, aligned, settings):
    model = noisy_model((clip_config if aligned else config).updated(settings))
    fused = model.heads_for_export()
    features = random_features(model)
    assert isinstance(fused, FusedHeads)
    torch.testing.assert_close(fused(features), model.heads(features), atol=2e-3, rtol=1e-3)


def test_residual_attention_starts_as_the_embedding(clip_config):
    config = clip_config.updated({"zero_shot_start": False, "residual_attention": True, "gavr": False})
    model = untrained_model(config, VOCABULARY, SEEN).eval()
    features = random_features(model)
    assert torch.equal(model.method.state(features)[0], features.pooled)


@torch.no_grad()
def test_a_tie_between_experts_still_chooses_only_k_of_them(config):
    model = noisy_model(config.updated({"state_groups": 4, "object_groups": 4, "experts_per_image": 2}))
    gates = model.heads_for_export().branches._gates(torch.zeros(2, 1, 4))
    assert gates.tolist() == [[[0.25, 0.25, 0, 0]]] * 2


def test_a_subclass_is_exported_as_it_is_written(config):
    model = noisy_model(config)
    model.method.__class__ = type("Mine", (HGRL,), {})
    assert model.heads_for_export() == model.heads
