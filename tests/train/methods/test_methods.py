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
from czsl_train.config import unset_settings
from czsl_train.methods import Features, Labels
from czsl_train.methods.registry import find_method
from czsl_train.presets import PRESETS, preset_settings
from czsl_train.run import Run
from tests.support.models import untrained_model

VOCABULARY = Vocabulary(("dry", "very old"), ("cat", "hat", "lawnmower"))
SEEN = [(0, 0), (0, 1), (1, 1), (1, 2)]
BATCH = [0, 3, 1, 2, 3]
LABELS = Labels(
    state=torch.tensor([SEEN[pair][0] for pair in BATCH]),
    object=torch.tensor([SEEN[pair][1] for pair in BATCH]),
    pair=torch.tensor(BATCH),
)


def make(config, add_noise=True, **settings):
    config = config.updated({"dropout": 0, "temperature": 0.2, **settings})
    method = untrained_model(config, VOCABULARY, SEEN).method
    if add_noise:
        with torch.no_grad():
            for parameter in method.parameters():
                parameter += 0.2 * torch.randn(parameter.shape)
    features = Features(torch.randn(5, method.setup.pooled_width), torch.randn(5, 4, method.setup.token_width))
    return method, features


def text(method, *words, context=None):
    context = method.setup.text.embed("a photo of") if context is None else context
    vector = method.setup.text.encode(torch.stack([*context, *words])[None])[0]
    return vector / vector.norm()


def hpl_eq3_and_4(method, name, s, o):
    states, objects = method.words[name]
    state = states[0] if name == "object" else states[s]
    obj = objects[0] if name == "state" else objects[o]
    return text(method, state, obj)


def hpl_eq5(method, features):
    return [x / x.norm() for x in method.base(features.pooled)]


def cross_entropy(images, vectors):
    total = 0
    for x, label in zip(images, BATCH, strict=True):
        terms = [math.exp((x @ t).item() / 0.2) for t in vectors]
        total -= math.log(terms[label] / sum(terms))
    return total / len(BATCH)


def test_hpl_eq_3_to_7(clip_config):
    method, features = make(clip_config, method="hpl")
    expected = {}
    for name in ("state", "object", "pair"):
        vectors = [hpl_eq3_and_4(method, name, *pair) for pair in SEEN]
        expected[name] = cross_entropy(hpl_eq5(method, features), vectors)
    losses = {name: loss.item() for name, loss in method.losses(features, LABELS).items()}
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "weights",
    [{"state": 0.3, "object": 0.3, "pair": 0.7}, {"object": 0.3, "pair": 0.7}, {"state": 1, "object": 1}, {"pair": 1}],
)
def test_hpl_eq_8_with_each_prompt_removed(clip_config, weights):
    method, features = make(clip_config, method="hpl", alpha=0.3, prompts=list(weights))
    pairs = VOCABULARY.all_pairs().tolist()

    def eq8(x, pair):
        return sum(weight * (x @ hpl_eq3_and_4(method, name, *pair)).item() for name, weight in weights.items())

    expected = [[eq8(x, pair) for pair in pairs] for x in hpl_eq5(method, features)]
    scores = 0.2 * method.queries(features)[:, 0] @ method.pair_vectors(torch.tensor(pairs)).T
    assert np.allclose(scores.detach(), expected, atol=1e-5)


@pytest.mark.parametrize(("the", "thing"), [("the", "thing"), ("a", "stuff")])
def test_hpls_prompts_start_as_written(clip_config, the, thing):
    method, _ = make(clip_config, add_noise=False, method="hpl", the_word=the, thing_word=thing)
    for name, words in {"state": f"dry {thing}", "object": f"{the} hat", "pair": "dry hat"}.items():
        torch.testing.assert_close(hpl_eq3_and_4(method, name, 0, 1), text(method, *method.setup.text.embed(words)))


def test_hpl_tunes_alpha_unless_it_is_given(clip_config):
    for given, expected in ((None, 0.7), (0.2, 0.2)):
        method, _ = make(clip_config, method="hpl", alpha=given)
        method.tune(lambda method=method: -abs(float(method.alpha) - 0.68))
        assert float(method.alpha) == pytest.approx(expected)


def test_hpls_alpha_is_the_best_on_validation(shapes, config, tmp_path):
    """Alpha does not enter the losses, so these runs differ in nothing else."""
    config = config.updated({"method": "hpl", "epochs": 1, "fast_resize": False})

    def auc_at(alpha, name):
        return train(shapes, tmp_path / name, config.updated({"alpha": alpha})).exact_auc

    fixed = [auc_at(alpha, str(alpha)) for alpha in (0.0, 0.5, 1.0)]
    tuned = train(shapes, tmp_path / "tuned", config).exact_auc
    alpha = float(Run.open(tmp_path / "tuned").weights()["method.alpha"])
    assert tuned >= max(fixed) > min(fixed)
    assert tuned == auc_at(alpha, "again")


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


def test_zero_shot_refuses_encoders_that_were_not_trained_together(config):
    with pytest.raises(CzslError, match="trained together"):
        make(config, method="zero-shot")


def test_the_probe_scores_log_p_state_plus_log_p_object(config):
    model = untrained_model(config.updated({"method": "probe"}), VOCABULARY, SEEN).eval().requires_grad_(False)
    probe = model.method
    pooled = torch.randn(5, model.example.pooled.shape[1])
    probe.states.normal_()
    probe.objects.normal_()

    def log_probabilities(classifier):
        weight = classifier[:, :-1]
        bias = classifier[:, -1]
        return (pooled @ weight.T + bias).log_softmax(1)

    states = log_probabilities(probe.states)
    objects = log_probabilities(probe.objects)
    queries = probe.queries(Features(pooled, None)).numpy()
    scores = model.build_scorer(VOCABULARY.all_pairs()).scores(queries)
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
    def changed_share(after, before):
        return (after != before).any(1).float().mean()

    features = Features(torch.randn(400, 48), torch.randn(400, 4, 48))
    same = torch.zeros(400, dtype=torch.long)
    for settings, share in (({"mix_share": 0.25}, 0.25), ({"mix_share": 1.0, "word_graph": False}, 0)):
        method, _ = make(config, **settings, enhance_share=0.75)
        own, groups = method.state(features)
        mixed, _ = method.state(features, (same, same))
        enhanced = method.state.enhance(own, groups, same)
        assert changed_share(mixed, own) == pytest.approx(share, abs=0.08)
        assert changed_share(enhanced, own) == pytest.approx(0.75, abs=0.08)


def test_checkpointed_chunks_give_the_same_gradients_and_keep_less(clip_config):
    def gradients_and_saved_size(chunk):
        method, features = make(clip_config, text_chunk=chunk)
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            method.pair_vectors(method.seen_pairs)
            method.primitive_vectors()
        loss = sum(method.losses(features, LABELS).values())
        gradients = torch.autograd.grad(loss, list(method.parameters()))
        return gradients, sum(sizes)

    whole_gradients, whole_size = gradients_and_saved_size(chunk=1000)
    chunked_gradients, chunked_size = gradients_and_saved_size(chunk=2)
    torch.testing.assert_close(whole_gradients, chunked_gradients, rtol=1e-3, atol=1e-4)
    assert chunked_size < whole_size / 4


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("method", ["hgrl", "hpl"])
def test_a_preset_pins_every_setting_that_is_learned(preset, method):
    all_settings = {field.name for field in dataclasses.fields(TrainConfig)}
    free = all_settings - preset_settings(preset, method).keys()
    assert free == {"method", "seed", "device", "cache_gb", "keep_photos", "state_descriptions", "object_descriptions"}
    config = TrainConfig.from_preset(preset, method).updated({})
    assert not unset_settings(config, find_method(method, None).defaults(aligned=True))
    assert config.temperature == (0.01 if method == "hpl" else 0.02)
    assert config.zeta == 0.5
    assert config.layers == (-1,)
    hgrl_batch_size = 180 if preset == "ut-zappos" else 32
    assert config.batch_size == (128 if method == "hpl" else hgrl_batch_size)
