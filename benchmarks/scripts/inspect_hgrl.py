"""Measures whether each part of a trained HGRL run does anything, on validation.

Usage: python -m benchmarks.scripts.inspect_hgrl RUN DATA
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from czsl_core.data import load_dataset
from czsl_core.data.dataset import Split
from czsl_core.io.schema import to_json
from czsl_core.vocabulary import union
from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.hgrl import HGRL
from czsl_train.methods.hgrl.branch import Branch
from czsl_train.model import Model
from czsl_train.run import Run
from czsl_train.training.examples import Examples
from czsl_train.training.features import FeatureSource
from czsl_train.training.losses import Objective


@torch.no_grad()
def routing(branch: Branch, text: Tensor, batches: Sequence[Features]) -> dict[str, object]:
    """Measure how a branch spreads photos over its experts, and how alike a word's groups `text` [N, G, D] are."""
    confidence = torch.cat([branch(batch)[1].exp() for batch in batches])  # [photos, G]
    first_choices = torch.bincount(confidence.argmax(dim=1), minlength=branch.groups)
    rows, columns = torch.triu_indices(text.shape[1], text.shape[1], offset=1)
    cosines = (text @ text.transpose(1, 2))[:, rows, columns]
    return {
        "share_of_photos_by_first_expert": (first_choices / len(confidence)).tolist(),
        "mean_probability_of_first_expert": float(confidence.amax(dim=1).mean()),
        "mean_cosine_of_a_words_groups": float(cosines.mean()) if cosines.numel() else None,
        "share_of_word_pairs_linked": branch.linked_share,
    }


def branch_aucs(model: Model, run: Run, val: Split) -> dict[str, float | None]:
    """Score validation's closed world with each branch alone, and with all of them under both fusions."""
    scorer = model.build_scorer(union(model.task.seen_pairs, val.pairs))
    queries = run.validation().queries
    pair_queries = scorer.fusion.pair_queries
    parts = {
        "all, as probabilities": (Fusion("probability", pair_queries, primitives=True), queries),
        "all, in log space": (Fusion("log", pair_queries, primitives=True), queries),
        "state and object": (Fusion("log", 0, primitives=True), queries[:, -2:]),
    }
    for index, name in enumerate(("base", "pair") if pair_queries == 2 else ("base and pair",)):
        parts[name] = (Fusion("log", 1, primitives=False), queries[:, index : index + 1])
    return {
        name: replace(scorer, fusion=fusion).sweep(part, val.labels).metrics().exact_auc
        for name, (fusion, part) in parts.items()
    }


def gradient_norms(model: Model, source: FeatureSource, train: Split) -> dict[str, dict[str, float]]:
    """Take one training batch's losses, and the norm of their gradient in each part of the heads."""
    rows = np.random.default_rng(0).permutation(len(train.paths))[: model.method.setup.config.batch_size].tolist()
    photos = [train.paths[row] for row in rows]
    source.prepare((), photos)
    with torch.no_grad():
        batch = Features(*(torch.cat(part) for part in zip(*source.for_evaluation(photos), strict=True)))
    torch.manual_seed(0)
    losses = Objective(model.train(), Examples(train)).losses(model.standardise(batch), rows)
    torch.stack(list(losses.values())).sum().backward()

    norms = {}
    for name, module in model.method.named_modules():
        if name == "pair" or name.endswith((".attention", ".router", ".experts")):
            gradients = [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]
            norms[name] = float(torch.cat(gradients).norm()) if gradients else 0.0
    return {"losses": {name: loss.item() for name, loss in losses.items()}, "gradient_norms": norms}


def main() -> None:
    """Print the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    arguments = parser.parse_args()

    run = Run.open(arguments.run)
    model = Model.load(run)
    method = model.method
    if not isinstance(method, HGRL):
        parser.error(f"{arguments.run} was trained with {run.record.config.method}, and not with hgrl.")
    dataset = load_dataset(arguments.data)
    val = dataset.split("val")
    source = FeatureSource(model, run.record.config)
    source.prepare((), val.paths)
    with torch.no_grad():
        batches = [model.standardise(batch) for batch in source.for_evaluation(val.paths)]
        states, objects = method.primitive_vectors()
    result = {
        "state": routing(method.state, states, batches),
        "object": routing(method.object, objects, batches),
        "validation_auc": branch_aucs(model, run, val),
        **gradient_norms(model, source, dataset.split("train")),
    }
    print(to_json(result, indent=1))


if __name__ == "__main__":
    main()
