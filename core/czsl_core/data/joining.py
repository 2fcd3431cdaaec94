"""Joins several datasets into one, such as the first photos and each week's corrections."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from czsl_core.data.dataset import SPLITS, Listing, Photo
from czsl_core.data.splitting import cluster_photos
from czsl_core.errors import CzslError
from czsl_core.log import log
from czsl_core.vocabulary import pair_key

_HELD_OUT = ("val", "test")


def join_listings(listings: Sequence[Listing]) -> Listing:
    """Join listings under the first one's source, beside which any split is saved.

    If some name their validation or test photos, those stay held out, and the sets with no splits only train.
    """
    if len(listings) == 1:
        return listings[0]
    photos = _without_repeats(listings)
    listed = {name: [pair for each in listings for pair in each.listed.get(name, ())] for name in SPLITS}
    listed = {name: pairs for name, pairs in listed.items() if pairs}
    if any(photo.split in _HELD_OUT for photo in photos):
        photos = _without_leaks(photos)
    if any(photo.split for photo in photos):
        photos = [replace(photo, split=photo.split or "train") for photo in photos]
    return Listing(listings[0].source, tuple(photos), listed)


def _without_repeats(listings: Sequence[Listing]) -> list[Photo]:
    """Take a file that is in several sets once, with any split that it has."""
    photos: dict[Path, Photo] = {}
    for photo in (photo for listing in listings for photo in listing.photos):
        path = photo.path.resolve()
        first = photos.setdefault(path, photo)
        if pair_key(first.pair) != pair_key(photo.pair) or len({first.split, photo.split} - {None}) > 1:
            raise CzslError(f"{photo.path} is listed again with another label or split. Keep one of them.")
        photos[path] = replace(first, split=first.split or photo.split, group=first.group or photo.group)
    return list(photos.values())


def _without_leaks(photos: Sequence[Photo]) -> list[Photo]:
    """Leave out the photos with no split that are copies of held-out ones, or in their groups."""
    if all(photo.split for photo in photos):
        return list(photos)
    leaks = set()
    for cluster in cluster_photos([photo for photo in photos if photo.split != "train"]):
        if any(photo.split for photo in cluster):
            leaks |= {photo.path for photo in cluster if photo.split is None}
    if leaks:
        message = "Leaving out %d photos that are copies of held-out ones or in their groups, such as %s."
        log.warning(message, len(leaks), min(leaks))
    return [photo for photo in photos if photo.path not in leaks]
