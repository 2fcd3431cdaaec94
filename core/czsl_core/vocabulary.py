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
    """Normalize a label for comparison, so that labels that differ only in case or spacing are equal.

    Args:
        name: A state or an object, as the user spelled it.

    Returns:
        The name in Unicode NFC form, case-folded, with single spaces between words.
    """
    words = unicodedata.normalize("NFC", name).casefold().split()
    return " ".join(words)


def pair_key(pair: NamedPair) -> NamedPair:
    """Normalize a pair for comparison.

    Args:
        pair: A state and an object, as the user spelled them.

    Returns:
        The `label_key` of each.
    """
    state, obj = pair
    return label_key(state), label_key(obj)


def checked_pair(pair: object) -> NamedPair:
    """Validate one item of a caller's list of pairs.

    Args:
        pair: What should be a (state, object) sequence.

    Returns:
        The same two names, as a tuple.

    Raises:
        CzslError: It is not two strings, or one of them is blank.
    """
    match pair:
        case [str(state), str(obj)] if state.strip() and obj.strip():
            return state, obj
    raise CzslError(f"Give pairs as a list of (state, object), which {pair!r} is not.")


@dataclass(frozen=True)
class Vocabulary:
    """The states and objects of a dataset or a model. Names are looked up by their `label_key`.

    Attributes:
        states: The states' names, in the order of their indices.
        objects: The objects' names, in the order of their indices.
    """

    states: tuple[str, ...]
    objects: tuple[str, ...]

    @classmethod
    def of(cls, pairs: Iterable[NamedPair]) -> "Vocabulary":
        """Collect the states and objects of some pairs.

        Args:
            pairs: Named pairs, which may repeat.

        Returns:
            A vocabulary with its names sorted, each in the spelling that came first.

        Raises:
            CzslError: There are too many names, or one is too long or cannot be printed.
        """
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
        """Convert named pairs to indices.

        Args:
            pairs: N named pairs.

        Returns:
            int32 [N, 2].

        Raises:
            CzslError: A name is not in the vocabulary.
        """
        rows = [(self.find("state", state), self.find("object", obj)) for state, obj in pairs]
        return np.array(rows, dtype=np.int32).reshape(-1, 2)

    def find(self, kind: Kind, name: str) -> int:
        """Look up one state or object.

        Args:
            kind: Which of the two it is.
            name: Its name, in any case and spacing.

        Returns:
            Its index.

        Raises:
            CzslError: The name is not in the vocabulary.
        """
        index = self._indices[kind].get(label_key(name))
        if index is None:
            raise CzslError(f"The model knows no {kind} '{name}'. Correct the label, or train on data that has it.")
        return index

    def name(self, pair: Iterable[int]) -> NamedPair:
        """Convert one pair of indices to names.

        Args:
            pair: A state's index and an object's index.

        Returns:
            The state's name and the object's name.
        """
        state, obj = pair
        return self.states[state], self.objects[obj]

    def translated(self, pairs: Array, source: "Vocabulary") -> Array:
        """Convert pairs from another vocabulary's indices to this one's.

        Args:
            pairs: [N, 2], as indices into `source`.
            source: The vocabulary that they come from.

        Returns:
            int32 [N, 2], with -1 for a name that this vocabulary lacks.
        """
        states = self._find_all("state", source.states)
        objects = self._find_all("object", source.objects)
        return np.column_stack([states[pairs[:, 0]], objects[pairs[:, 1]]])

    def beyond(self, other: "Vocabulary") -> "Vocabulary":
        """Find the names that another vocabulary lacks.

        Args:
            other: The vocabulary to subtract.

        Returns:
            Those names, in their order here.
        """
        return Vocabulary(
            states=tuple(name for name in self.states if label_key(name) not in other._indices["state"]),
            objects=tuple(name for name in self.objects if label_key(name) not in other._indices["object"]),
        )

    def not_in(self, other: "Vocabulary") -> tuple[Array, Array]:
        """Mark the names that another vocabulary lacks.

        Args:
            other: The vocabulary to compare with.

        Returns:
            Boolean masks over the states [S] and the objects [O].
        """
        missing = self.beyond(other)
        return np.isin(self.states, missing.states), np.isin(self.objects, missing.objects)

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        """Extend the vocabulary without changing any index.

        Args:
            other: The vocabulary whose names to add.

        Returns:
            These names, followed by those that only `other` has.
        """
        new = other.beyond(self)
        return Vocabulary(self.states + new.states, self.objects + new.objects)

    def all_pairs(self) -> Array:
        """List the open world: every state with every object.

        Returns:
            int32 [S * O, 2], sorted by state and then by object.
        """
        grid = np.indices((len(self.states), len(self.objects)), dtype=np.int32)
        return grid.reshape(2, -1).T.copy()

    def locate(self, pairs: Array, among: Array) -> Array:
        """Find pairs in a list of pairs.

        Args:
            pairs: [N, 2], the pairs to look for. An index may be -1, for an unknown name.
            among: [C, 2], the list to search.

        Returns:
            int64 [N], each pair's row in `among`, or -1 if it is not there.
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
    """Phrases that the text encoder reads in place of some names.

    Attributes:
        states: A phrase for each state that has one, such as "healthy green" for "ok".
        objects: A phrase for each object that has one.
    """

    states: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)


def union(*pairs: Array) -> Array:
    """Merge lists of pairs.

    Args:
        *pairs: Arrays of shape [N, 2], all in the same vocabulary.

    Returns:
        [C, 2], the distinct pairs, sorted by state and then by object.
    """
    return np.unique(np.concatenate(pairs), axis=0)


def check_world(world: str, feasible: bool) -> None:
    """Validate the `--world` and `--feasible` options.

    Args:
        world: What should be `closed` or `open`.
        feasible: Whether infeasible pairs are to be filtered out.

    Raises:
        CzslError: The world is unknown, or the filter is asked for in the closed world.
    """
    if feasible and world == "closed":
        raise CzslError("--feasible filters the open world. Add --world open.")
    if world not in ("closed", "open"):
        raise CzslError(f"The world must be closed or open, not '{world}'.")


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


def describe_similar_labels(vocabulary: Vocabulary) -> list[str]:
    """Find labels that differ only in underscores, outer punctuation or Unicode variants, and so are probably one.

    Args:
        vocabulary: The states and the objects.

    Returns:
        A sentence for each set of such labels.
    """
    sentences = []
    for names in (vocabulary.states, vocabulary.objects):
        spellings: dict[str, list[str]] = {}
        for name in names:
            key = label_key(unicodedata.normalize("NFKC", name).replace("_", " ").strip(".,;"))
            spellings.setdefault(key, []).append(repr(name))
        sentences += [f"{' and '.join(alike)} count as different labels." for alike in spellings.values() if alike[1:]]
    return sentences
