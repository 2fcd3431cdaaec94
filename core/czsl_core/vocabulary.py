"""The names of states and objects, and pairs of their indices."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from czsl_core.errors import CzslError
from czsl_core.limits import MAX_NAME_LENGTH, MAX_NAMES, MAX_PAIRS
from czsl_core.types import Array, Kind, NamedPair


def label_key(name: str) -> str:
    """Labels that differ only in case or spacing are one label."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def checked_pair(pair: object) -> NamedPair:
    """One from a caller's list."""
    match pair:
        case [str(state), str(obj)] if state.strip() and obj.strip():
            return state, obj
    raise CzslError(f"Give pairs as a list of (state, object), which {pair!r} is not.")


def pair_key(pair: NamedPair) -> NamedPair:
    return label_key(pair[0]), label_key(pair[1])


@dataclass(frozen=True)
class Vocabulary:
    states: tuple[str, ...]
    objects: tuple[str, ...]

    @classmethod
    def of(cls, pairs: Iterable[NamedPair]) -> "Vocabulary":
        """Sorted names, each in the first spelling met."""
        states: dict[str, str] = {}
        objects: dict[str, str] = {}
        for pair in pairs:
            for names, name in zip((states, objects), pair, strict=True):
                names.setdefault(label_key(name), " ".join(name.split()))
        _check_limits(list(states.values()), list(objects.values()))
        return cls(tuple(states[k] for k in sorted(states)), tuple(objects[k] for k in sorted(objects)))

    def index(self, pairs: Iterable[NamedPair]) -> Array:
        """Named pairs as int32 indices [N, 2]."""
        rows = [(self.find("state", state), self.find("object", obj)) for state, obj in pairs]
        return np.array(rows, dtype=np.int32).reshape(-1, 2)

    def find(self, kind: Kind, name: str) -> int:
        position = self._positions[kind].get(label_key(name))
        if position is None:
            raise CzslError(f"The model knows no {kind} '{name}'. Correct the label, or train on data that has it.")
        return position

    def translated(self, pairs: Array, source: "Vocabulary") -> Array:
        """`source`'s pairs [N, 2] in these indices, with -1 for a name that is not here."""
        kinds = zip(self._positions.values(), (source.states, source.objects), pairs.T, strict=True)
        return np.column_stack(
            [np.array([own.get(label_key(name), -1) for name in names], np.int32)[rows] for own, names, rows in kinds]
        )

    def beyond(self, other: "Vocabulary") -> "Vocabulary":
        """The names that `other` lacks."""
        kinds = zip((self.states, self.objects), other._positions.values(), strict=True)
        return Vocabulary(*(tuple(name for name in names if label_key(name) not in known) for names, known in kinds))

    def not_in(self, other: "Vocabulary") -> tuple[Array, Array]:
        """For each state [S] and each object [O], whether `other` lacks it."""
        new = self.beyond(other)
        return np.isin(self.states, new.states), np.isin(self.objects, new.objects)

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        """These names in their places, and then those that only `other` has."""
        new = other.beyond(self)
        return Vocabulary(self.states + new.states, self.objects + new.objects)

    def name(self, pair: Iterable[int]) -> NamedPair:
        state, obj = pair
        return self.states[state], self.objects[obj]

    def all_pairs(self) -> Array:
        """The open world [S * O, 2]."""
        return np.indices((len(self.states), len(self.objects)), dtype=np.int32).reshape(2, -1).T.copy()

    def locate(self, pairs: Array, among: Array) -> Array:
        """The row of each of `pairs` [N, 2] in `among` [C, 2], or -1."""
        # The last row and column are for the -1 of a name that could not be translated.
        table = np.full((len(self.states) + 1, len(self.objects) + 1), -1, dtype=np.int64)
        table[among[:, 0], among[:, 1]] = np.arange(len(among))
        return table[pairs[:, 0], pairs[:, 1]]

    @cached_property
    def _positions(self) -> dict[str, dict[str, int]]:
        kinds = {"state": self.states, "object": self.objects}
        return {kind: {label_key(name): i for i, name in enumerate(names)} for kind, names in kinds.items()}


@dataclass(frozen=True)
class Descriptions:
    """What a text tower is to read in place of some names."""

    states: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)


def _check_limits(states: list[str], objects: list[str]) -> None:
    if max(len(states), len(objects)) > MAX_NAMES or len(states) * len(objects) > MAX_PAIRS:
        raise CzslError(
            f"There are {len(states):,} states and {len(objects):,} objects. The limits are {MAX_NAMES:,} of each, and "
            f"{MAX_PAIRS:,} combinations. Check that the labels are not a column of file names or numbers."
        )
    if len(longest := max(states + objects, key=len, default="")) > MAX_NAME_LENGTH:
        raise CzslError(f"The label '{longest[:40]}...' is over {MAX_NAME_LENGTH} characters long. Shorten it.")


def union(*pairs: Array) -> Array:
    """The distinct pairs of several [N, 2] arrays, sorted by state and then object."""
    return np.unique(np.concatenate(pairs), axis=0)


def check_world(world: str, feasible: bool) -> None:
    if feasible and world == "closed":
        raise CzslError("--feasible filters the open world. Add --world open.")
    if world not in ("closed", "open"):
        raise CzslError(f"The world must be closed or open, not '{world}'.")
