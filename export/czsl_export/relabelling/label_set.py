"""Reads and checks the label set that a bundle is to get."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from czsl_core.data.csv_reader import read_pairs
from czsl_core.errors import CzslError
from czsl_core.types import Array, NamedPair, StrPath
from czsl_core.vocabulary import Descriptions, Vocabulary, checked_pair, union
from czsl_runtime.manifest import Manifest
from czsl_train.label_text import check_descriptions, descriptions_in, phrases_of, with_descriptions
from czsl_train.run import Run


class LabelSet(NamedTuple):
    """The labels of a relabelled bundle.

    Attributes:
        vocabulary: The words of the pairs, and the run's other words too. Their share of each softmax is what marks
            a photo of one of them.
        pairs: The pairs to score [C, 2].
        descriptions: The descriptions of words, from the run, the old bundle and the file of pairs.
    """

    vocabulary: Vocabulary
    pairs: Array
    descriptions: Descriptions


def read_label_set(named_pairs: StrPath | Iterable[NamedPair], run: Run, old: Manifest) -> LabelSet:
    """Read the new pairs from a list or a CSV of `state,object`, for the bundle whose manifest is `old`."""
    if isinstance(named_pairs, (str, os.PathLike)):
        listing = read_pairs(Path(named_pairs))
        listed = listing.listed["test"]
        given = listing.descriptions
    else:
        listed = [checked_pair(pair) for pair in named_pairs]
        given = Descriptions()
    if not listed:
        raise CzslError("A bundle needs at least one pair.")
    run_pairs = [run.record.vocabulary.name(pair) for pair in run.task().known_pairs.tolist()]
    vocabulary = Vocabulary.of([*listed, *run_pairs])
    check_descriptions(vocabulary, given)
    return LabelSet(vocabulary, union(vocabulary.index(listed)), _merge_descriptions(given, run, old))


def _merge_descriptions(given: Descriptions, run: Run, old: Manifest) -> Descriptions:
    """Add `given` to the run's and the bundle's. They may not change the text of a word that the bundle has."""
    in_bundle = old.added_words.descriptions if old.added_words else Descriptions()
    config_before = with_descriptions(run.record.config, in_bundle)
    config_after = with_descriptions(config_before, given)
    names = _words(old.vocabulary)
    phrases_before = _words(phrases_of(old.vocabulary, config_before))
    phrases_after = _words(phrases_of(old.vocabulary, config_after))
    for name, before, after in zip(names, phrases_before, phrases_after, strict=True):
        if before != after:
            raise CzslError(
                f"The bundle already reads {name!r} as {before!r}, and only new words can be described. "
                "Remove its description, or train again with it."
            )
    return descriptions_in(config_after)


def _words(vocabulary: Vocabulary) -> tuple[str, ...]:
    return vocabulary.states + vocabulary.objects
