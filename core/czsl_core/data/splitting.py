"""Divides photos among train, val and test. A group, or a photo and its copies, always stays together."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, TypeVar, get_args

from czsl_core.data.dataset import Photo
from czsl_core.errors import CzslError
from czsl_core.images.discovery import originals
from czsl_core.log import log
from czsl_core.types import NamedPair
from czsl_core.vocabulary import label_key, pair_key

Holdout = Literal["pairs", "photos"]
T = TypeVar("T")
# Of the pairs, and of each other pair's photos, for val and for test each.
_SHARE = 0.15
_LEAST_TRAINING_SHARE, _ATTEMPTS = 0.3, 20


def make_split(photos: Sequence[Photo], holdout: Holdout, seed: int) -> tuple[Photo, ...]:
    """Every state and object stays in training. Photos that are already in test stay there, and then none join them."""
    if holdout not in get_args(Holdout):
        raise CzslError(f"The holdout must be pairs or photos, not '{holdout}'.")
    given = [photo for photo in photos if photo.split == "test"]
    sides = ("val",) if given else ("val", "test")
    units = _units([photo for photo in photos if photo.split != "test"])
    for attempt in range(_ATTEMPTS):  # an early choice of pair can rule out all others
        division = _Division(units, f"{seed} {attempt}")
        if holdout == "photos" or division.hold_out_pairs(sides):
            break
    else:
        grouped = ", with its groups whole" if any(photo.group for photo in photos) else ""
        raise CzslError(
            f"Of this set's {len(division.training)} pairs, none can be held out for {' and for '.join(sides)} while "
            f"every state and object stays in training{grouped}. Add --holdout photos, which trains on every pair."
        )
    division.hold_out_photos(sides)
    if "val" not in division.places:
        raise CzslError(
            "No photo can be spared for validation. Some pair needs at least two different photos, in different groups."
        )
    if sides[-1] not in division.places:
        log.warning("There are too few photos to keep any for the test split.")
    places = zip(units, division.places, strict=True)
    return (*given, *(dataclasses.replace(photo, split=place) for unit, place in places for photo in unit))


def extend_split(photos: Sequence[Photo]) -> tuple[Photo, ...]:
    """A new photo follows its group or its copy, else its pair if that is held out, and else it trains."""
    unseen = {pair: side for side in ("test", "val") for pair in held_out_pairs(photos, side)}
    placed = []
    for unit in _units(photos):
        followed = [photo.split for photo in unit] + [unseen.get(_key(photo)) for photo in unit]
        place = next(filter(None, followed), "train")
        placed += [dataclasses.replace(photo, split=photo.split or place) for photo in unit]
    return tuple(placed)


def held_out_pairs(photos: Sequence[Photo], side: str) -> set[NamedPair]:
    trained = {_key(photo) for photo in photos if photo.split == "train"}
    return {_key(photo) for photo in photos if photo.split == side} - trained


class _Division:
    """Every unit starts in training, and is moved out at most once."""

    def __init__(self, units: list[list[Photo]], salt: str) -> None:
        self._salt, self._pairs = salt, [Counter(map(_key, unit)) for unit in units]
        self.places = ["train"] * len(units)
        self.training = Counter(_key(photo) for unit in units for photo in unit)
        self._total = self._left = self.training.total()
        self._words = _words(self.training)

    def hold_out_pairs(self, sides: Sequence[str]) -> bool:
        """Whether each side got one."""
        holders = defaultdict[NamedPair, list[int]](list)
        for index, pairs in enumerate(self._pairs):
            for pair in pairs:
                holders[pair].append(index)
        wanted, held = max(round(_SHARE * len(holders)), 1), dict.fromkeys(sides, 0)
        for pair in self._shuffled(holders, "\n".join):
            side = min(held, key=held.__getitem__)
            if held[side] >= wanted:
                break
            leaving = [index for index in holders[pair] if self.places[index] == "train"]
            lost = Counter[NamedPair]()
            for index in leaving:
                lost.update(self._pairs[index])
            keeps_words = all(self._words[word] > count for word, count in _words(lost).items())
            if leaving and keeps_words and self._left - lost.total() >= _LEAST_TRAINING_SHARE * self._total:
                held[side] += sum(self.training[other] == count for other, count in lost.items())
                for index in leaving:
                    self._move(index, side)
        return all(held.values())

    def hold_out_photos(self, sides: Sequence[str]) -> None:
        """Each pair that trains gives photos to each side, and keeps at least one."""
        owed = {side: {pair: max(_SHARE * n, 1) for pair, n in self.training.items()} for side in sides}
        given = dict.fromkeys(sides, 0)
        for index in self._shuffled(range(len(self._pairs)), str):
            pairs = self._pairs[index]
            if self.places[index] != "train" or any(self.training[pair] <= n for pair, n in pairs.items()):
                continue
            for side in sorted(given, key=given.__getitem__):
                if not given[side] or sum(min(max(owed[side][p], 0), n) for p, n in pairs.items()) > pairs.total() / 2:
                    self._move(index, side)
                    given[side] += pairs.total()
                    for pair, count in pairs.items():
                        owed[side][pair] -= count
                    break

    def _move(self, index: int, side: str) -> None:
        self.places[index], pairs = side, self._pairs[index]
        self.training.subtract(pairs)
        self._words.subtract(_words(pairs))
        self._left -= pairs.total()

    def _shuffled(self, items: Iterable[T], name: Callable[[T], str]) -> list[T]:
        """By a hash, so that a seed means the same in every release of Python and numpy."""
        return sorted(items, key=lambda item: hashlib.sha256(ascii((self._salt, name(item))).encode()).digest())


def _units(photos: Sequence[Photo]) -> list[list[Photo]]:
    """Photos joined by a group or by their bytes, in an order that the rows' order does not change."""
    first, parents = originals(photo.path for photo in photos), dict[Hashable, Hashable]()

    def root(item: Hashable) -> Hashable:
        while parents.setdefault(item, item) != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for photo in photos:
        if photo.group:
            parents[root(first[photo.path])] = root(label_key(photo.group))
    units = defaultdict[Hashable, list[Photo]](list)
    for photo in sorted(photos, key=lambda photo: (photo.path, photo.pair)):
        units[root(first[photo.path])].append(photo)
    return list(units.values())


def _key(photo: Photo) -> NamedPair:
    return pair_key(photo.pair)


def _words(pairs: Counter[NamedPair]) -> Counter[tuple[int, str]]:
    """How many photos each state (0) and each object (1) has."""
    words = Counter[tuple[int, str]]()
    for pair, count in pairs.items():
        words.update(dict.fromkeys(enumerate(pair), count))
    return words
