"""HGRL against the paper's equations, written out one image at a time. Eq. 20 to 22 are in test_scoring."""

import math

import numpy as np
import pytest
import torch

from czsl_core.vocabulary import Vocabulary
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels
from czsl_train.methods.hgrl.mixing import choose_zeta
from tests.support.models import untrained_model

SEEN = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 2)]
BATCH = [0, 1, 2, 1, 3, 4, 5, 0]
STATES = [SEEN[pair][0] for pair in BATCH]
OBJECTS = [SEEN[pair][1] for pair in BATCH]
LABELS = Labels(torch.tensor(STATES), torch.tensor(OBJECTS), torch.tensor(BATCH))
STATE_SIMILARITY = np.array([[1, 0.7, 0.2], [0.7, 1, 0.4], [0.2, 0.4, 1]], dtype=np.float32)
OBJECT_SIMILARITY = np.array([[1, 0.3, 0.9], [0.3, 1, 0.6], [0.9, 0.6, 1]], dtype=np.float32)
ZETA = 0.5
PAIR_ZETA = 0.8
TAU = 0.2
LAMBDA = 0.3
K = 2


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def make(config, **settings):
    fixed = {"zeta": ZETA, "pair_zeta": PAIR_ZETA, "temperature": TAU, "loss_weight": LAMBDA, "dropout": 0.0}
    fixed |= {"experts_per_image": K, "state_groups": 3, "object_groups": 4, "mix_share": 1.0, "enhance_share": 1.0}
    vocabulary = Vocabulary(("dry", "old", "wet"), ("cat", "dog", "hat"))
    similarities = (STATE_SIMILARITY, OBJECT_SIMILARITY)
    method = untrained_model(config.updated(fixed | settings), vocabulary, SEEN, similarities).method
    for parameter in method.parameters():  # so that no term is hidden by starting at 0 or 1
        parameter += 0.2 * torch.randn(parameter.shape)
    setup = method.setup
    features = Features(torch.randn(8, setup.pooled_width), torch.randn(8, 5, setup.token_width))
    return method, features


def cosine(a, b):
    return float(a @ b / a.norm() / b.norm())


def attend(layer, pooled, tokens):
    """Textbook attention, which projects every token."""
    heads = []
    for h, query in enumerate(layer.query(pooled).chunk(layer.heads)):
        keys = tokens @ layer.key[h].T + 0.7  # any key bias
        values = tokens @ layer.value[h] + layer.value_bias.chunk(layer.heads)[h]
        weights = (keys @ query / math.sqrt(len(query))).softmax(0)
        heads.append(weights @ values)
    return layer.out(torch.cat(heads))


def eq1(branch, feature):
    scores = branch.router(feature).exp()
    return scores / scores.sum()


def eq2(branch, feature):
    experts = branch.experts
    confidence = eq1(branch, feature)
    likeliest_first = sorted(range(len(confidence)), key=lambda i: -confidence[i])
    total = 0
    for i in likeliest_first[:K]:
        hidden = (feature @ experts.first[i] + experts.first_bias[i, 0]).clamp(min=0)
        total = total + confidence[i] * (hidden @ experts.second[i] + experts.second_bias[i, 0])
    return total


def eq3(branch, own, routed):
    return own + branch.beta * eq2(branch, routed)


def eq4_and_14(similarity, labels, zeta):
    def relation(i, j):
        is_compatible = similarity(i, j) >= zeta and labels[i] == labels[j]
        return similarity(i, j) if is_compatible else 0

    indices = range(len(labels))
    return [[relation(i, j) for j in indices] for i in indices]


def eq5_and_15(relations, features, mixing):
    mixed = []
    for i, row in enumerate(relations):
        weights = []
        for j, relation in enumerate(row):
            if i == j:
                weights.append(math.exp(relation + 1))
            elif relation or mixing == "printed":
                weights.append(math.exp(relation))
            else:
                weights.append(0)
        weighted_sum = sum(weight * feature for weight, feature in zip(weights, features, strict=True))
        mixed.append(weighted_sum / sum(weights))
    return mixed


def training_branch(branch, features, same, other, similarity, mixing):
    own = [attend(branch.attention, *image) for image in zip(*features, strict=True)]
    relations = eq4_and_14(lambda i, j: float(similarity[other[i], other[j]]), same, ZETA)
    routed = eq5_and_15(relations, own, mixing)
    outputs = [eq3(branch, x, mixed) for x, mixed in zip(own, routed, strict=True)]
    confidences = [eq1(branch, mixed) for mixed in routed]
    return outputs, confidences


def enhanced(features, confidences, labels, mixing):
    relations = eq4_and_14(lambda i, j: cosine(confidences[i], confidences[j]), labels, PAIR_ZETA)
    return eq5_and_15(relations, features, mixing)


def text(method, *tokens):
    vector = method.setup.text.encode(torch.stack(tokens)[None])[0]
    return vector / vector.norm()


def eq9_to_11(method, branch):
    return [[text(method, *branch.context, group, word) for group in branch.group_tokens] for word in branch.words]


def eq8(method):
    return [text(method, *method.pair_context, method.state.words[s], method.object.words[o]) for s, o in SEEN]


def eq12_and_13(features, confidences, vectors, labels):
    total = 0
    for x, p, label in zip(features, confidences, labels, strict=True):
        numerator = sum(float(p[j]) * math.exp(cosine(x, t) / TAU) for j, t in enumerate(vectors[label]))
        denominator = sum(math.exp(cosine(x, t) / TAU) for groups in vectors for t in groups)
        total -= math.log(numerator / denominator)
    return total / len(labels)


def eq17_and_18(features, vectors):
    total = 0
    for x, label in zip(features, BATCH, strict=True):
        terms = [math.exp(cosine(x, t) / TAU) for t in vectors]
        total -= math.log(terms[label] / sum(terms))
    return total / len(BATCH)


def close(actual, expected):
    torch.testing.assert_close(actual, torch.stack(list(expected)), rtol=1e-4, atol=1e-4)


def test_reordered_attention_is_ordinary_attention(config):
    method, features = make(config)
    layer = method.state.attention
    close(layer(*features), (attend(layer, *image) for image in zip(*features, strict=True)))


def test_eq_1_to_3_router_top_k_experts_and_residual(config):
    method, features = make(config)
    own = method.object.attention(*features)
    output, log_confidence = method.object(features)
    close(log_confidence.exp(), (eq1(method.object, x) for x in own))
    close(output, (eq3(method.object, x, x) for x in own))


@pytest.mark.parametrize("mixing", ["compatible", "printed"])
def test_eq_4_and_5_word_graph_mixing(config, mixing):
    method, features = make(config, mixing=mixing)
    output, log_confidence = method.state(features, (torch.tensor(STATES), torch.tensor(OBJECTS)))
    expected, confidences = training_branch(method.state, features, STATES, OBJECTS, OBJECT_SIMILARITY, mixing)
    close(output, expected)
    close(log_confidence.exp(), confidences)
    assert not torch.allclose(output, method.state(features)[0], atol=1e-2)


def test_eq_6_to_11_prompts(config):
    method, _ = make(config)
    close(method.pair_vectors(torch.tensor(SEEN)), eq8(method))
    for branch, vectors in zip((method.state, method.object), method.primitive_vectors(), strict=True):
        close(vectors, (torch.stack(groups) for groups in eq9_to_11(method, branch)))


@pytest.mark.parametrize("mixing", ["compatible", "printed"])
def test_eq_14_and_15_pair_enhancement(config, mixing):
    method, _ = make(config, mixing=mixing)
    features = torch.randn(8, 6)
    confidences = (2 * torch.randn(8, 3)).softmax(1)
    actual = method.state.enhance(features, confidences.log(), torch.tensor(STATES))
    close(actual, enhanced(features, confidences, STATES, mixing))


@pytest.mark.parametrize("mixing", ["compatible", "printed"])
def test_eq_12_13_and_16_to_19_losses(config, mixing):
    method, features = make(config, mixing=mixing)
    state = training_branch(method.state, features, STATES, OBJECTS, OBJECT_SIMILARITY, mixing)
    obj = training_branch(method.object, features, OBJECTS, STATES, STATE_SIMILARITY, mixing)
    halves = zip(enhanced(*state, STATES, mixing), enhanced(*obj, OBJECTS, mixing), strict=True)
    expected = {
        "base": eq17_and_18(method.base(features.pooled), eq8(method)),
        "state": LAMBDA * eq12_and_13(*state, eq9_to_11(method, method.state), STATES),
        "object": LAMBDA * eq12_and_13(*obj, eq9_to_11(method, method.object), OBJECTS),
        "pair": LAMBDA * eq17_and_18([method.pair(torch.cat(both)) for both in halves], eq8(method)),
    }
    losses = method.losses(features, LABELS)
    assert {name: float(value) for name, value in losses.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fusion", ["probability", "log"])
def test_queries_are_unmixed_unit_vectors_over_the_temperature(config, fusion):
    method, features = make(config, fusion=fusion)
    for pooled, tokens, queries in zip(*features, method.queries(features), strict=True):
        own_state = attend(method.state.attention, pooled, tokens)
        own_object = attend(method.object.attention, pooled, tokens)
        state = eq3(method.state, own_state, routed=own_state)
        obj = eq3(method.object, own_object, routed=own_object)
        vectors = (method.base(pooled), method.pair(torch.cat([state, obj])), state, obj)
        base, pair, state, obj = (vector / vector.norm() / TAU for vector in vectors)
        close(queries, [base, pair, state, obj] if fusion == "probability" else [base + pair, state, obj])


def test_with_clip_the_base_query_is_clips_own_embedding(clip_config):
    method, features = make(clip_config, fusion="probability")
    close(method.queries(features)[:, 0], (x / x.norm() / TAU for x in features.pooled))


def test_every_parameter_learns(config):
    method, features = make(config)
    with torch.enable_grad():
        losses = method.losses(features, LABELS)
        sum(losses.values()).backward()
    without_gradient = [name for name, p in method.named_parameters() if p.grad is None or not p.grad.any()]
    assert without_gradient == []


def test_zeta_is_chosen_for_a_sparse_graph():
    vectors = np.random.default_rng(0).uniform(size=(40, 5))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    _, linked_share = choose_zeta(vectors @ vectors.T, None, 0.05)
    assert linked_share == pytest.approx(0.05, abs=0.005)
    assert choose_zeta(OBJECT_SIMILARITY, 0.5, 0.05) == (0.5, pytest.approx(2 / 3))
