"""Reads the user's list of the pairs that can exist."""

from pathlib import Path

from czsl_core.data.csv_reader import read_pairs
from czsl_core.errors import CzslError
from czsl_core.formatting import shortened_list
from czsl_core.log import log
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary, union


def read_possible_pairs(path: Path, vocabulary: Vocabulary, known_pairs: Array) -> Array:
    """Read the pairs [C, 2] that can exist from a CSV of `state,object`, which must include `known_pairs` [n, 2]."""
    listing = read_pairs(path)
    named_pairs = listing.listed["test"]
    new_words = Vocabulary.of(named_pairs).beyond(vocabulary)
    if new_words.states or new_words.objects:
        names = shortened_list([*new_words.states, *new_words.objects])
        raise CzslError(f"{path} has words that the data lacks: {names}. Correct them, or add them later with relabel.")
    if listing.descriptions.states or listing.descriptions.objects:
        log.warning("The descriptions in %s are not used. Give them with the data, or as settings.", path)

    pairs = union(vocabulary.index(named_pairs))
    missing = known_pairs[vocabulary.locate(known_pairs, pairs) < 0]
    if len(missing):
        names = shortened_list([" ".join(vocabulary.name(pair)) for pair in missing])
        raise CzslError(f"{path} lacks pairs that the data has: {names}. Add them, or drop them later with relabel.")
    return pairs
