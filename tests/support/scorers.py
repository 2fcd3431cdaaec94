import numpy as np

from czsl_core.vocabulary import Vocabulary
from czsl_runtime.scoring.scorer import Fusion, Scorer

FUSIONS = {
    "probability": Fusion("probability", 2, primitives=True),
    "log": Fusion("log", 1, primitives=True),
    "pairs": Fusion("log", 1, primitives=False),
    "primitives": Fusion("log", 0, primitives=True),
    "two softmaxes": Fusion("probability", 2, primitives=False),
}


def random_scorer(fusion, bias=0.25, states=4, objects=5, groups=3, width=8):
    random = np.random.default_rng(0)
    state_names = tuple(f"s{i}" for i in range(states))
    object_names = tuple(f"o{i}" for i in range(objects))
    vocabulary = Vocabulary(state_names, object_names)
    pairs = vocabulary.all_pairs()
    shapes = {"pairs": (len(pairs), width)} if fusion.pair_queries else {}
    if fusion.primitives:
        shapes |= {"states": (states, groups, width), "objects": (objects, 1, width)}
    matrices = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    seen = np.arange(len(pairs)) % 2 == 0
    return Scorer(fusion, vocabulary, pairs, seen, matrices, bias)


def random_queries(scorer, batch=5):
    shape = (batch, scorer.fusion.queries, scorer.width)
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def run_scorer_graph(session, scorer, queries):
    arrays = {"queries": queries, **scorer.graph_inputs()}
    return session.run(None, {value.name: arrays[value.name] for value in session.get_inputs()})
