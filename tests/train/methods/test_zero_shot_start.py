"""Training on an aligned backbone: offsets on text that is encoded once, and heads that start at zero."""

import numpy as np
import pytest
import torch

from czsl_core import CzslError
from czsl_core.vocabulary import Vocabulary
from czsl_train import train
from czsl_train.backbones.image_text import AlignedTextEncoder
from czsl_train.methods import Features, Labels, unit
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training.trainer import Trainer
from tests.support.image_text import save_transformers
from tests.support.models import untrained_model

VOCABULARY = Vocabulary(("dry", "very old"), ("cat", "hat", "lawnmower"))
SEEN = [(0, 0), (0, 1), (1, 1), (1, 2)]
BATCH = [0, 3, 1, 2, 3]
LABELS = Labels(
    state=torch.tensor([SEEN[pair][0] for pair in BATCH]),
    object=torch.tensor([SEEN[pair][1] for pair in BATCH]),
    pair=torch.tensor(BATCH),
)
PAIRS = torch.tensor(VOCABULARY.all_pairs()).long()


def make(config, **settings):
    start = {"text_tuning": "residual", "zero_shot_start": True, "temperature": 0.5}
    method = untrained_model(config.updated(start | settings), VOCABULARY, SEEN).method.eval()
    features = Features(torch.randn(5, 32), torch.randn(5, 4, method.setup.token_width))
    return method, features


def written(method, words):
    text = method.setup.text
    tokens = text.embed(f"a photo of {words}")
    return unit(text.encode(tokens[None]))[0]


@torch.no_grad()
def add_noise(method):
    for parameter in method.parameters():
        parameter += torch.randn(parameter.shape)


@pytest.mark.parametrize("name", ["hgrl", "csp", "coop", "hpl"])
def test_the_untrained_model_is_the_zero_shot_model(clip_config, name):
    method, features = make(clip_config, method=name, alpha=0.0)
    zero_shot, _ = make(clip_config, method="zero-shot")
    torch.testing.assert_close(method.pair_vectors(PAIRS), zero_shot.pair_vectors(PAIRS))
    for query in method.queries(features).unbind(dim=1):
        torch.testing.assert_close(query, zero_shot.queries(features)[:, 0])


def test_offsets_are_added_to_the_written_prompts(clip_config):
    method, _ = make(clip_config)
    add_noise(method)
    offsets = method.pair_offsets
    state = method.state.offsets
    pair = written(method, "very old hat") + offsets.states.weight[1] + offsets.objects.weight[1]
    torch.testing.assert_close(method.pair_vectors(torch.tensor([[1, 1]]))[0], unit(pair))
    group = written(method, "dry thing") + state.words.weight[0, 0] + state.groups.weight[0, 2]
    torch.testing.assert_close(method.primitive_vectors()[0][0, 2], unit(group))


def test_the_text_learns_the_same_whatever_the_heads_do(clip_config):
    method, features = make(clip_config)
    add_noise(method)
    text = [parameter for name, parameter in method.named_parameters() if "offsets" in name]

    def text_gradients():
        torch.manual_seed(0)  # the losses swap words at random
        loss = sum(method.losses(features, LABELS).values())
        return torch.autograd.grad(loss, text)

    before = text_gradients()
    queries = method.queries(features)
    add_noise(method.corrections)
    torch.testing.assert_close(text_gradients(), before)
    assert not torch.allclose(method.queries(features), queries)


def test_a_swap_moves_an_embedding_to_another_object_and_keeps_its_state(clip_config):
    method, _ = make(clip_config)
    swap = method.swap
    parts = torch.randn(5, 32)
    states, objects = PAIRS.T
    embeddings = 1 + parts[states] + parts[2 + objects]
    labels = Labels(states, objects, None)
    optimiser = torch.optim.SGD(swap.parameters(), lr=0.5)
    for _ in range(100):
        optimiser.zero_grad()
        swap.loss(embeddings, labels).backward()
        optimiser.step()
    torch.manual_seed(0)
    swapped = swap.with_other_objects(embeddings, labels)
    distances, nearest = (swapped[:, None] - embeddings).norm(dim=2).min(dim=1)
    assert distances.max() < 1e-3
    assert torch.equal(states[nearest], states)
    assert not torch.equal(objects[nearest], objects)


def test_the_text_side_can_have_a_learning_rate_of_its_own(shapes, clip_config, tmp_path):
    train(shapes, tmp_path / "run", clip_config.updated({"text_learning_rate": 1e-9, "zero_shot_start": False}))
    weights = Run.open(tmp_path / "run").weights()
    assert 0 < np.abs(weights["method.pair_offsets.states.weight"]).max() < 1e-7
    assert abs(weights["method.state.beta"] - 1) > 1e-3


def test_heads_that_do_not_help_are_weighted_out_and_never_run(clip_config):
    method, features = make(clip_config)
    add_noise(method)
    for best in (0.5, 0.0):
        method.tune(lambda best=best: -abs(float(method.head_weight) - best))
        assert method.head_weight == best
    expected = method.queries(features)
    method.settle()
    torch.testing.assert_close(method.queries(Features(features.pooled, None)), expected)


def test_the_stored_queries_are_those_of_the_chosen_weight(shapes, clip_config, tmp_path):
    # On this random backbone, it takes many epochs for a trained model to beat the untrained one.
    config = clip_config.updated({"learning_rate": 1e-2, "epochs": 16})
    fixed = []
    for weight in (0.0, 1.0):
        best = train(shapes, tmp_path / str(weight), config.updated({"head_weight": weight}))
        fixed.append(best.exact_auc)
    tuned = train(shapes, tmp_path / "tuned", config).exact_auc
    assert tuned >= max(fixed)
    without_heads, with_heads = (Run.open(tmp_path / name).validation().queries for name in ("0.0", "1.0"))
    assert np.abs(with_heads - without_heads).max() > 0.1
    run = Run.open(tmp_path / "tuned")
    validation = run.validation()
    queries = Model.load(run).encode(validation.pixels)
    distances = np.abs(queries[:, None] - validation.queries).max(axis=(2, 3))
    assert distances.min(axis=1).max() < 0.05


def test_each_prompt_is_encoded_once_across_runs(shapes, clip_config, tmp_path, empty_cache, monkeypatch):
    counts = []
    encode = AlignedTextEncoder.encode

    def counting_encode(self, prompts):
        counts.append(len(prompts))
        return encode(self, prompts)

    monkeypatch.setattr(AlignedTextEncoder, "encode", counting_encode)
    for name, cache_gb, expected in (("first", 1, 30 + 12 + 12), ("second", 1, 0)):
        counts.clear()
        train(shapes, tmp_path / name, clip_config.updated({"cache_gb": cache_gb}))
        assert sum(counts) == expected  # the pairs of training and validation, each word's prompt, and each word


def test_the_untrained_model_wins_if_training_only_harms(cli, shapes, clip_folder, tmp_path, monkeypatch):
    def ruin(self, epoch, stop):
        with torch.no_grad():
            self._model.method.offsets.states.weight[0] = 1e6
            self._model.method.offsets.states.weight[1:] = -1e6
            self._model.method.offsets.objects.weight.fill_(1e12)  # every pair is now alike
        return {"pair": 1.0}

    monkeypatch.setattr(Trainer, "train_epoch", ruin)
    flags = ("--backbone", clip_folder, "--method", "csp", "--epochs", 2)
    result = cli("train", shapes, "--out", tmp_path / "run", *flags)
    assert "No epoch beat the untrained model" in result.out
    run = Run.open(tmp_path / "run")
    assert run.record.best.epoch == 0
    assert len(run.record.history) == 2
    assert not run.weights()["method.offsets.objects.weight"].any()


def test_a_small_set_is_repeated_until_an_epoch_has_enough_steps(shapes, clip_config, tmp_path, monkeypatch):
    batches = []
    backward = Trainer._backward

    def recording_backward(self, features, rows, *args):
        batches.append(rows)
        return backward(self, features, rows, *args)

    monkeypatch.setattr(Trainer, "_backward", recording_backward)
    train(shapes, tmp_path / "run", clip_config.updated({"epochs": 1, "batch_size": 50, "min_epoch_steps": 5}))
    assert [len(rows) for rows in batches] == [50, 22] * 3
    assert sorted(batches[2] + batches[3]) == list(range(72))
    assert batches[0] + batches[1] != list(range(72))


def test_soft_prompts_train_through_siglips_padded_text_encoder(shapes, clip_config, tmp_path):
    settings = {"backbone": str(save_transformers(tmp_path / "siglip", "siglip")), "text_tuning": "soft"}
    train(shapes, tmp_path / "run", clip_config.updated(settings))
    losses = [epoch.losses["base"] for epoch in Run.open(tmp_path / "run").record.history]
    assert losses[-1] < losses[0]


def test_csp_drops_out_its_words_in_training_only(clip_config):
    method, _ = make(clip_config, method="csp", text_tuning="soft", word_dropout=0.3)
    assert torch.equal(method.pair_vectors(PAIRS), method.pair_vectors(PAIRS))
    first, again = method.train().pair_vectors(torch.tensor([[0, 1], [0, 1]]))
    torch.testing.assert_close(first, again)
    assert not torch.allclose(first, method.eval().pair_vectors(PAIRS)[1], atol=1e-3)


def test_offsets_cannot_have_another_width_than_the_text(config):
    with pytest.raises(CzslError, match="Remove the setting width"):
        make(config, width=16)
