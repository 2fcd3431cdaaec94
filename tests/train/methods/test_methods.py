"""HPL and the baselines against plain versions of them."""

import dataclasses
import math

import numpy as np
import open_clip
import pytest
import torch

from czsl_core import CzslError
from czsl_core.vocabulary import Vocabulary
from czsl_train import TrainConfig, train
from czsl_train.methods import Features, Labels
from czsl_train.presets import PRESETS, preset_settings
from czsl_train.run import Run
from tests.support.models import untrained_model

VOCABULARY = Vocabulary(("dry", "very old"), ("cat", "hat", "lawnmower"))
SEEN, BATCH = [(0, 0), (0, 1), (1, 1), (1, 2)], [0, 3, 1, 2, 3]
LABELS = Labels(*torch.tensor([[*SEEN[c], c] for c in BATCH]).T)


def make(config, disturb=True, **settings):
    method = untrained_model(config.updated({"dropout": 0, "temperature": 0.2, **settings}), VOCABULARY, SEEN).method
    with torch.no_grad():
        for parameter in method.parameters() if disturb else ():
            parameter += 0.2 * torch.randn(parameter.shape)
    return method, Features(torch.randn(5, method.setup.pooled_width), torch.randn(5, 4, method.setup.token_width))


def text(method, *words, context=None):
    context = method.setup.text.embed("a photo of") if context is None else context
    vector = method.setup.text.encode(torch.stack([*context, *words])[None])[0]
    return vector / vector.norm()


def hpl_eq3_and_4(method, name, s, o):
    states, objects = method.words[name]
    return text(method, states[0 if name == "object" else s], objects[0 if name == "state" else o])


def hpl_eq5(method, features):
    return [x / x.norm() for x in method.base(features.pooled)]


def cross_entropy(images, vectors):
    terms = [[math.exp((x @ t).item() / 0.2) for t in vectors] for x in images]
    return -sum(math.log(row[c] / sum(row)) for row, c in zip(terms, BATCH, strict=True)) / len(BATCH)


def test_hpl_eq_3_to_7(clip_config):
    method, features = make(clip_config, method="hpl")
    expected = {
        name: cross_entropy(hpl_eq5(method, features), [hpl_eq3_and_4(method, name, *pair) for pair in SEEN])
        for name in ("state", "object", "pair")
    }
    assert {k: v.item() for k, v in method.losses(features, LABELS).items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "weights",
    [{"state": 0.3, "object": 0.3, "pair": 0.7}, {"object": 0.3, "pair": 0.7}, {"state": 1, "object": 1}, {"pair": 1}],
)
def test_hpl_eq_8_with_each_prompt_removed(clip_config, weights):
    method, features = make(clip_config, method="hpl", alpha=0.3, prompts=list(weights))
    pairs = VOCABULARY.all_pairs().tolist()
    expected = [
        [sum(w * (x @ hpl_eq3_and_4(method, name, *pair)).item() for name, w in weights.items()) for pair in pairs]
        for x in hpl_eq5(method, features)
    ]
    scores = 0.2 * method.queries(features)[:, 0] @ method.pair_vectors(torch.tensor(pairs)).T
    assert np.allclose(scores.detach(), expected, atol=1e-5)


@pytest.mark.parametrize(("the", "thing"), [("the", "thing"), ("a", "stuff")])
def test_hpls_prompts_start_as_written(clip_config, the, thing):
    method, _ = make(clip_config, disturb=False, method="hpl", the_word=the, thing_word=thing)
    for name, words in {"state": f"dry {thing}", "object": f"{the} hat", "pair": "dry hat"}.items():
        torch.testing.assert_close(hpl_eq3_and_4(method, name, 0, 1), text(method, *method.setup.text.embed(words)))


def test_hpl_tunes_alpha_unless_it_is_given(clip_config):
    for given, expected in ((None, 0.7), (0.2, 0.2)):
        method, _ = make(clip_config, method="hpl", alpha=given)
        method.tune(lambda method=method: -abs(float(method.alpha) - 0.68))
        assert float(method.alpha) == pytest.approx(expected)


def test_hpls_alpha_is_the_best_on_validation(shapes, config, tmp_path):
    """Alpha does not enter the losses, so these runs differ in nothing else."""
    config = config.updated({"method": "hpl", "epochs": 1})
    fixed = [train(shapes, tmp_path / str(a), config.updated({"alpha": a})).exact_auc for a in (0.0, 0.5, 1.0)]
    tuned = train(shapes, tmp_path / "tuned", config).exact_auc
    alpha = float(Run.open(tmp_path / "tuned").weights()["method.alpha"])
    assert tuned >= max(fixed) > min(fixed)
    assert tuned == train(shapes, tmp_path / "again", config.updated({"alpha": alpha})).exact_auc


@pytest.mark.parametrize(("name", "learns"), [("csp", ["states", "objects"]), ("coop", ["context"])])
def test_csp_learns_the_words_and_coop_the_context(clip_config, name, learns):
    method, features = make(clip_config, method=name)
    assert [name for name, _ in method.named_parameters()] == learns
    context = getattr(method, "context", None)
    vectors = [text(method, method.states[s], method.objects[o], context=context) for s, o in SEEN]
    expected = cross_entropy(hpl_eq5(method, features), vectors)
    assert method.losses(features, LABELS)["pair"].item() == pytest.approx(expected, rel=1e-4)


def test_zero_shot_is_open_clips_own_classifier(clip_config):
    method, _ = make(clip_config, method="zero-shot")
    pairs = VOCABULARY.all_pairs()
    tokens = open_clip.tokenize([f"a photo of {' '.join(VOCABULARY.name(pair))}" for pair in pairs])
    expected = open_clip.create_model(f"local-dir:{clip_config.backbone}").encode_text(tokens, normalize=True)
    torch.testing.assert_close(method.pair_vectors(torch.tensor(pairs)), expected, rtol=1e-4, atol=1e-5)


def test_zero_shot_refuses_towers_that_were_not_trained_together(config):
    with pytest.raises(CzslError, match="trained together"):
        make(config, method="zero-shot")


def test_the_probe_scores_log_p_state_plus_log_p_object(config):
    model = untrained_model(config.updated({"method": "probe"}), VOCABULARY, SEEN).eval().requires_grad_(False)
    probe, pooled = model.method, torch.randn(5, model.example.pooled.shape[1])
    states, objects = (
        (pooled @ w.normal_()[:, :-1].T + w[:, -1]).log_softmax(1) for w in (probe.states, probe.objects)
    )
    scores = model.build_scorer(VOCABULARY.all_pairs()).scores(probe.queries(Features(pooled, None)).numpy())
    assert np.allclose(scores, (states[:, :, None] + objects[:, None]).flatten(1), atol=1e-4)


@pytest.mark.parametrize(
    ("switch", "gone", "losses"),
    [
        ("gavr", ("router", "experts", "beta"), 4),
        ("dgp", ("group_tokens",), 4),
        ("gape", ("pair.",), 3),
        ("word_graph", (), 4),
    ],
)
def test_each_hgrl_switch_removes_its_part(config, switch, gone, losses):
    full, _ = make(config)
    method, features = make(config, **{switch: False})
    names = [name for name, _ in method.named_parameters()]
    assert names == [name for name, _ in full.named_parameters() if not any(part in name for part in gone)]
    assert len(method.losses(features, LABELS)) == losses
    assert method.queries(features).shape[1] == method.fusion.queries


def test_only_a_share_of_the_images_is_mixed(config):
    features, same = Features(torch.randn(400, 48), torch.randn(400, 4, 48)), torch.zeros(400, dtype=torch.long)
    for settings, share in (({"mix_share": 0.25}, 0.25), ({"mix_share": 1.0, "word_graph": False}, 0)):
        branch = make(config, **settings, enhance_share=0.75)[0].state
        own, groups = branch(features)
        assert (branch(features, (same, same))[0] != own).any(1).float().mean() == pytest.approx(share, abs=0.08)
        assert (branch.enhance(own, groups, same) != own).any(1).float().mean() == pytest.approx(0.75, abs=0.08)


def test_checkpointed_chunks_give_the_same_gradients_and_keep_less(clip_config):
    gradients, kept = [], []
    for chunk in (1000, 2):
        method, features = make(clip_config, text_chunk=chunk)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=sizes: s.append(t.numel()) or t, lambda t: t):
            loss = sum(method.losses(features, LABELS).values())
        gradients.append(torch.autograd.grad(loss, list(method.parameters())))
        kept.append(sum(sizes))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert kept[1] < kept[0] / 4


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("method", ["hgrl", "hpl"])
def test_a_preset_pins_every_setting_that_is_learned(preset, method):
    free = {field.name for field in dataclasses.fields(TrainConfig)} - preset_settings(preset, method).keys()
    assert free == {"method", "seed", "device", "cache_gb", "keep_photos", "state_descriptions", "object_descriptions"}
    config = TrainConfig.from_preset(preset, method).updated({})
    assert (config.mixing, config.fusion, config.zeta, config.layers) == ("printed", "probability", 0.5, (-1,))
    assert config.batch_size == (128 if method == "hpl" else 180 if preset == "ut-zappos" else 32)
