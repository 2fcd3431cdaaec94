"""Splits photos into train, val and test.

To prevent leakage, photos are assigned in clusters: those that share a group, or are copies, stay together.
"""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from czsl_core.data.dataset import Photo
from czsl_core.errors import CzslError
from czsl_core.images.discovery import find_originals
from czsl_core.images.near_copies import find_near_copies
from czsl_core.log import log, track
from czsl_core.types import Kind, NamedPair
from czsl_core.vocabulary import label_key, pair_key

Holdout = Literal["pairs", "photos"]

# Val and test each get this fraction of the pairs, and of each remaining pair's photos.
_HELD_OUT_FRACTION = 0.15
# Holding out pairs must leave at least this fraction of the photos in training.
_MIN_TRAIN_FRACTION = 0.3
_ATTEMPTS = 20


def make_split(photos: Sequence[Photo], holdout: Holdout, seed: int) -> tuple[Photo, ...]:
    """Assign photos to splits, so that every state and every object stays in training.

    The holdout `photos` holds out some photos of each pair, and `pairs` also holds out whole pairs, as unseen ones. If
    some photos are already in test, they stay there and no others are added.
    """
    if holdout not in get_args(Holdout):
        raise CzslError(f"The holdout must be pairs or photos, not '{holdout}'.")
    given_test = [photo for photo in photos if photo.split == "test"]
    targets = ("val",) if given_test else ("val", "test")
    clusters = cluster_photos([photo for photo in photos if photo.split != "test"])

    for attempt in range(_ATTEMPTS):  # an early choice of pair can rule out all others
        splitter = _Splitter(clusters, salt=f"{seed} {attempt}")
        if holdout == "photos" or splitter.hold_out_pairs(targets):
            break
    else:
        pair_count = len(splitter.train_pair_counts)
        about_groups = ", with its groups kept together" if any(photo.group for photo in photos) else ""
        raise CzslError(
            f"Of this dataset's {pair_count} pairs, none can be held out for {' and for '.join(targets)} while every "
            f"state and object stays in training{about_groups}. "
            "Give --holdout photos, or train without --holdout. Both train on every pair."
        )
    splitter.hold_out_photos(targets)
    if "val" not in splitter.splits:
        raise CzslError(
            "No photo can be spared for validation. Some pair needs at least two different photos, in different groups."
        )
    if "test" in targets and "test" not in splitter.splits:
        log.warning("There are too few photos to keep any for the test split.")

    assigned = list(given_test)
    for cluster, split in zip(clusters, splitter.splits, strict=True):
        assigned.extend(dataclasses.replace(photo, split=split) for photo in cluster)
    return tuple(assigned)


def extend_split(photos: Sequence[Photo], targets: Sequence[str] = ("val", "test")) -> tuple[Photo, ...]:
    """Assign the photos that have no split to training or to one of `targets`, without moving any other.

    A new photo follows its group or its duplicate. Failing that, it follows its pair if that is held out. The others
    keep each pair's share of validation and test filled, so a new pair or word gets its share too.
    """
    split_of_unseen_pair = {}
    for split in ("test", "val"):
        for pair in held_out_pairs(photos, split):
            split_of_unseen_pair[pair] = split

    assigned: list[Photo] = []
    free_clusters = []
    for cluster in cluster_photos(photos):
        by_cluster = [photo.split for photo in cluster]
        by_pair = [split_of_unseen_pair.get(pair_key(photo.pair)) for photo in cluster]
        chosen = next((split for split in by_cluster + by_pair if split), None)
        if chosen is None:
            free_clusters.append(cluster)
        else:
            assigned.extend(dataclasses.replace(photo, split=photo.split or chosen) for photo in cluster)

    splitter = _Splitter(free_clusters, salt="new photos")
    splitter.top_up(targets, assigned)
    for cluster, split in zip(free_clusters, splitter.splits, strict=True):
        assigned.extend(dataclasses.replace(photo, split=split) for photo in cluster)
    return tuple(assigned)


def held_out_pairs(photos: Sequence[Photo], split: str) -> set[NamedPair]:
    """Find the `pair_key` of each pair that has photos in `split` and none in training."""
    in_training = {pair_key(photo.pair) for photo in photos if photo.split == "train"}
    in_split = {pair_key(photo.pair) for photo in photos if photo.split == split}
    return in_split - in_training


def near_copies(photos: Sequence[Photo]) -> Iterator[tuple[Photo, Photo]]:
    """Decode every photo, and yield the near-copies within each pair, two at a time.

    Photos of different pairs are not compared, since they may rightly differ only by a small defect.
    """
    by_pair: defaultdict[NamedPair, dict[Path, Photo]] = defaultdict(dict)
    for photo in photos:
        by_pair[pair_key(photo.pair)][photo.path] = photo
    for by_path in track(by_pair.values(), "Looking for near-copies", len(by_pair)):
        for first, second in find_near_copies(list(by_path)):
            yield by_path[first], by_path[second]


class _Splitter:
    """One attempt at a split. Every cluster starts in training, and is moved out at most once.

    Attributes:
        splits: Each cluster's current split.
        train_pair_counts: How many training photos each pair currently has.
    """

    def __init__(self, clusters: list[list[Photo]], salt: str) -> None:
        self._salt = salt
        self._cluster_counts = [Counter(pair_key(photo.pair) for photo in cluster) for cluster in clusters]
        self.splits = ["train"] * len(clusters)
        self.train_pair_counts = Counter(pair_key(photo.pair) for cluster in clusters for photo in cluster)
        self._train_word_counts = _word_counts(self.train_pair_counts)
        self._total_photos = self.train_pair_counts.total()
        self._train_photos = self._total_photos

    def hold_out_pairs(self, targets: Sequence[str]) -> bool:
        """Move whole pairs out of training, and return whether each of the target splits got at least one."""
        clusters_of_pair: defaultdict[NamedPair, list[int]] = defaultdict(list)
        for cluster, counts in enumerate(self._cluster_counts):
            for pair in counts:
                clusters_of_pair[pair].append(cluster)
        wanted = max(round(_HELD_OUT_FRACTION * len(clusters_of_pair)), 1)
        pairs_given = dict.fromkeys(targets, 0)

        for pair in sorted(clusters_of_pair, key=lambda pair: self._shuffle_key("\n".join(pair))):
            target = min(targets, key=lambda split: pairs_given[split])
            if pairs_given[target] >= wanted:
                break
            leaving = [cluster for cluster in clusters_of_pair[pair] if self.splits[cluster] == "train"]
            lost: Counter[NamedPair] = Counter()
            for cluster in leaving:
                lost.update(self._cluster_counts[cluster])
            if not leaving or not self._training_can_spare(lost):
                continue
            # A cluster may also take the last training photos of other pairs.
            newly_unseen = [other for other, count in lost.items() if count == self.train_pair_counts[other]]
            pairs_given[target] += len(newly_unseen)
            for cluster in leaving:
                self._move(cluster, target)
        return all(pairs_given.values())

    def hold_out_photos(self, targets: Sequence[str]) -> None:
        """Move some photos of each training pair to each target split, leaving every such pair at least one."""
        quota = {pair: max(_HELD_OUT_FRACTION * count, 1) for pair, count in self.train_pair_counts.items()}
        self._fill({target: dict(quota) for target in targets}, photos_given=dict.fromkeys(targets, 0))

    def top_up(self, targets: Sequence[str], earlier: Sequence[Photo]) -> None:
        """Move out of training what each target split lacks of its share, counting the photos that have a split."""
        totals = self.train_pair_counts + Counter(pair_key(photo.pair) for photo in earlier)
        wanted = {}
        for target in targets:
            present = Counter(pair_key(photo.pair) for photo in earlier if photo.split == target)
            wanted[target] = {
                pair: max(_HELD_OUT_FRACTION * total, 1) - present[pair] for pair, total in totals.items()
            }
        self.train_pair_counts.update(pair_key(photo.pair) for photo in earlier if photo.split == "train")
        self._fill(wanted, photos_given=Counter(str(photo.split) for photo in earlier))

    def _fill(self, wanted: dict[str, dict[NamedPair, float]], photos_given: dict[str, int]) -> None:
        """Move clusters to the splits that want photos of their pairs. A split that has no photo takes any."""
        for cluster in sorted(range(len(self.splits)), key=lambda cluster: self._shuffle_key(str(cluster))):
            counts = self._cluster_counts[cluster]
            takes_last_photos = any(count >= self.train_pair_counts[pair] for pair, count in counts.items())
            if self.splits[cluster] != "train" or takes_last_photos:
                continue
            for target in sorted(wanted, key=lambda split: photos_given[split]):
                if photos_given[target] == 0 or _is_mostly_wanted(counts, wanted[target]):
                    self._move(cluster, target)
                    photos_given[target] += counts.total()
                    for pair, count in counts.items():
                        wanted[target][pair] -= count
                    break

    def _training_can_spare(self, lost: Counter[NamedPair]) -> bool:
        """Tell whether training would still have every state, every object and enough photos without these."""
        keeps_every_word = all(self._train_word_counts[word] > count for word, count in _word_counts(lost).items())
        keeps_enough_photos = self._train_photos - lost.total() >= _MIN_TRAIN_FRACTION * self._total_photos
        return keeps_every_word and keeps_enough_photos

    def _move(self, cluster: int, target: str) -> None:
        counts = self._cluster_counts[cluster]
        self.splits[cluster] = target
        self.train_pair_counts.subtract(counts)
        self._train_word_counts.subtract(_word_counts(counts))
        self._train_photos -= counts.total()

    def _shuffle_key(self, name: str) -> bytes:
        return shuffle_key(self._salt, name)


def shuffle_key(salt: str, name: str) -> bytes:
    """Hash a name to sort by. Unlike a random generator, this is the same in every release of Python and numpy."""
    return hashlib.sha256(ascii((salt, name)).encode()).digest()


def _is_mostly_wanted(counts: Counter[NamedPair], wanted: dict[NamedPair, float]) -> bool:
    """Tell whether more than half of a cluster's photos would count towards a split's remaining quotas."""
    remaining = {pair: max(wanted[pair], 0) for pair in counts}
    useful = sum(min(remaining[pair], count) for pair, count in counts.items())
    return useful > counts.total() / 2


def cluster_photos(photos: Sequence[Photo]) -> list[list[Photo]]:
    """Cluster the photos that are linked by a group or are copies. All are decoded, and their order does not matter."""
    originals = find_originals(photo.path for photo in photos)
    parents: dict[Hashable, Hashable] = {}  # a union-find forest, whose nodes are paths and group names

    def find_root(node: Hashable) -> Hashable:
        parents.setdefault(node, node)
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for photo in photos:
        if photo.group:
            group_root = find_root(label_key(photo.group))
            photo_root = find_root(originals[photo.path])
            parents[photo_root] = group_root
    for first, second in near_copies(photos):
        first_root = find_root(originals[first.path])
        parents[find_root(originals[second.path])] = first_root

    clusters: defaultdict[Hashable, list[Photo]] = defaultdict(list)
    for photo in sorted(photos, key=lambda photo: (photo.path, photo.pair)):
        clusters[find_root(originals[photo.path])].append(photo)
    return list(clusters.values())


def _word_counts(pair_counts: Counter[NamedPair]) -> Counter[tuple[Kind, str]]:
    """Count the photos of each state and each object, given those of each pair."""
    counts: Counter[tuple[Kind, str]] = Counter()
    for (state, obj), count in pair_counts.items():
        counts["state", state] += count
        counts["object", obj] += count
    return counts
