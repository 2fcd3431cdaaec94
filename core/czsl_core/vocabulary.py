"""Maps the names of states and objects to indices and back.

In an array, a pair is a row of (state index, object index). In shapes, S is the number of states and O of objects.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.formatting import printable
from czsl_core.limits import MAX_NAME_LENGTH, MAX_NAMES, MAX_PAIRS
from czsl_core.types import Array, Kind, NamedPair


def label_key(name: str) -> str:
    """Normalize a label for comparison: in Unicode NFC form, case-folded, and with single spaces between words."""
    words = unicodedata.normalize("NFC", name).casefold().split()
    return " ".join(words)


def pair_key(pair: NamedPair) -> NamedPair:
    """Normalize a pair for comparison, as the `label_key` of each name."""
    state, obj = pair
    return label_key(state), label_key(obj)


def checked_pair(pair: object) -> NamedPair:
    """Validate one item of a caller's list of pairs, and return it as a tuple."""
    match pair:
        case [str(state), str(obj)] if state.strip() and obj.strip():
            return state, obj
    raise CzslError(f"Give pairs as a list of (state, object), which {pair!r} is not.")


@dataclass(frozen=True)
class Vocabulary:
    """The states and objects of a dataset or a model, in index order. Names are looked up by their `label_key`."""

    states: tuple[str, ...]
    objects: tuple[str, ...]

    @classmethod
    def of(cls, pairs: Iterable[NamedPair]) -> "Vocabulary":
        """Collect and sort the states and objects of some pairs, each in the spelling that came first."""
        states: dict[str, str] = {}
        objects: dict[str, str] = {}
        for state, obj in pairs:
            states.setdefault(label_key(state), " ".join(state.split()))
            objects.setdefault(label_key(obj), " ".join(obj.split()))
        _check_limits(list(states.values()), list(objects.values()))
        return cls(
            states=tuple(states[key] for key in sorted(states)),
            objects=tuple(objects[key] for key in sorted(objects)),
        )

    def index(self, pairs: Iterable[NamedPair]) -> Array:
        """Convert N named pairs to int32 indices [N, 2]. An unknown name is an error."""
        rows = [(self.find("state", state), self.find("object", obj)) for state, obj in pairs]
        return np.array(rows, dtype=np.int32).reshape(-1, 2)

    def find(self, kind: Kind, name: str) -> int:
        """Look up the index of one state or object, in any case and spacing."""
        index = self._indices[kind].get(label_key(name))
        if index is None:
            raise CzslError(f"The model knows no {kind} '{name}'. Correct the label, or train on data that has it.")
        return index

    def name(self, pair: Iterable[int]) -> NamedPair:
        """Convert one pair of indices to names."""
        state, obj = pair
        return self.states[state], self.objects[obj]

    def translated(self, pairs: Array, source: "Vocabulary") -> Array:
        """Convert `pairs` [N, 2] from indices into `source` to int32 indices here, with -1 for an unknown name."""
        states = self._find_all("state", source.states)
        objects = self._find_all("object", source.objects)
        return np.column_stack([states[pairs[:, 0]], objects[pairs[:, 1]]])

    def beyond(self, other: "Vocabulary") -> "Vocabulary":
        """Find the names that another vocabulary lacks, in their order here."""
        return Vocabulary(
            states=tuple(name for name in self.states if label_key(name) not in other._indices["state"]),
            objects=tuple(name for name in self.objects if label_key(name) not in other._indices["object"]),
        )

    def not_in(self, other: "Vocabulary") -> tuple[Array, Array]:
        """Mark the names that another vocabulary lacks, as boolean masks over the states [S] and the objects [O]."""
        missing = self.beyond(other)
        return np.isin(self.states, missing.states), np.isin(self.objects, missing.objects)

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        """Append the names that only `other` has, so that no index changes."""
        new = other.beyond(self)
        return Vocabulary(self.states + new.states, self.objects + new.objects)

    def all_pairs(self) -> Array:
        """List every state with every object, as int32 [S * O, 2] sorted by state and then by object."""
        grid = np.indices((len(self.states), len(self.objects)), dtype=np.int32)
        return grid.reshape(2, -1).T.copy()

    def locate(self, pairs: Array, among: Array) -> Array:
        """Find the row in `among` [C, 2] of each of `pairs` [N, 2], as int64 [N] with -1 for one that is absent.

        An index in `pairs` may be -1, for an unknown name.
        """
        # An index of -1 lands in the extra last row or column, which is never filled.
        table = np.full((len(self.states) + 1, len(self.objects) + 1), -1, dtype=np.int64)
        table[among[:, 0], among[:, 1]] = np.arange(len(among))
        return table[pairs[:, 0], pairs[:, 1]]

    def _find_all(self, kind: Kind, names: Sequence[str]) -> Array:
        """Return each name's index, or -1 if it is unknown."""
        indices = self._indices[kind]
        return np.array([indices.get(label_key(name), -1) for name in names], dtype=np.int32)

    @cached_property
    def _indices(self) -> dict[Kind, dict[str, int]]:
        """For each kind, the index of each `label_key`."""
        return {
            "state": {label_key(name): index for index, name in enumerate(self.states)},
            "object": {label_key(name): index for index, name in enumerate(self.objects)},
        }


@dataclass(frozen=True)
class Descriptions:
    """Phrases that the text encoder reads in place of some names, such as "healthy green" for "ok"."""

    states: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)


def union(*pairs: Array) -> Array:
    """Merge lists of pairs [N, 2] of one vocabulary into distinct pairs [C, 2], sorted by state and then object."""
    return np.unique(np.concatenate(pairs), axis=0)


def _check_limits(states: list[str], objects: list[str]) -> None:
    if max(len(states), len(objects)) > MAX_NAMES or len(states) * len(objects) > MAX_PAIRS:
        raise CzslError(
            f"There are {len(states):,} states and {len(objects):,} objects. The limits are {MAX_NAMES:,} of each, and "
            f"{MAX_PAIRS:,} combinations. Check that the labels are not a column of file names or numbers."
        )
    for name in states + objects:
        if printable(name) != name:
            raise CzslError(f"The label '{printable(name)}' has a control character, or is not UTF-8. Rename it.")
    longest = max(states + objects, key=len, default="")
    if len(longest) > MAX_NAME_LENGTH:
        raise CzslError(f"The label '{longest[:40]}...' is over {MAX_NAME_LENGTH} characters long. Shorten it.")
