"""Finds photos that are copies of each other after resizing, saving again, mirroring or a change of brightness.

Each photo becomes a small thumbnail. Sorting the thumbnails by several locality-sensitive hashes brings similar ones
together, so each is compared only with a few neighbours, and the time grows about linearly.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from czsl_core.errors import ImageError
from czsl_core.images.decoding import decode
from czsl_core.images.prefetch import prefetch_map
from czsl_core.types import Array

_SIDE = 24
# A JPEG that is decoded at this size or more still gives a smooth thumbnail.
_DECODED_SIDE = 4 * _SIDE
_PREFETCHED_PHOTOS = 16
# Both are in standard deviations of a thumbnail's values. The second tells apart photos that differ in one spot,
# as those from a fixed camera do.
MAX_RMS_DIFFERENCE = 0.08
_MAX_LOCAL_DIFFERENCE = 0.5
_HASHES = 8
_HASH_BITS = 32
_NEIGHBOURS = 4
_CHUNK = 1024
SIGNATURE_LENGTH = 32
# Roboflow names each augmented copy of NAME.jpg as NAME_jpg.rf.HASH.jpg.
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.\w+")


def find_near_copies(paths: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Link the photos that are near-copies, in sorted order. Of many copies, not every two need be linked directly.

    An unreadable or a blank photo is compared only by its name.
    """
    paths = sorted(set(paths))
    links = set(_links_by_name(paths))

    loaded = prefetch_map(_thumbnail, paths, _PREFETCHED_PHOTOS)
    by_path = {path: thumbnail for path, thumbnail in zip(paths, loaded, strict=True) if thumbnail is not None}
    if len(by_path) > 1:
        readable = list(by_path)
        thumbnails = np.stack([by_path.pop(path) for path in readable])
        candidates = _candidates(thumbnails)
        for chunk in _chunks(candidates):
            is_copy = _are_copies(thumbnails[chunk[:, 0]], thumbnails[chunk[:, 1]])
            links.update((readable[first], readable[second]) for first, second in chunk[is_copy])
    return sorted(links)


def signatures_of(paths: Sequence[Path]) -> Array:
    """Project photos' thumbnails to float16 [N, L], whose distances estimate their RMS differences.

    A mirror image has the same signature. That of an unreadable or a blank photo is NaN.
    """
    directions = _symmetric_directions(SIGNATURE_LENGTH)
    directions /= np.sqrt(np.square(directions).sum())
    signatures = np.full((len(paths), SIGNATURE_LENGTH), np.nan, np.float16)
    for row, thumbnail in enumerate(prefetch_map(_thumbnail, paths, _PREFETCHED_PHOTOS)):
        if thumbnail is not None:
            signatures[row] = np.tensordot(_standardized(thumbnail[None]), directions, axes=3)[0]
    return signatures


def _symmetric_directions(count: int) -> Array:
    """Draw directions [side, side, 3, count] along which a thumbnail and its mirror image are alike."""
    # RandomState gives the same numbers in every release of numpy, and so the same splits and signatures.
    directions = np.random.RandomState(0).standard_normal((_SIDE, _SIDE, 3, count)).astype(np.float32)
    return directions + directions[:, ::-1]


def _links_by_name(paths: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Link Roboflow's copies, whose rotations and crops no thumbnail would match."""
    by_original: defaultdict[str, list[Path]] = defaultdict(list)
    for path in paths:
        if match := _ROBOFLOW_COPY.fullmatch(path.name):
            by_original[match[1]].append(path)
    for first, *others in by_original.values():
        yield from ((first, other) for other in others)


def _thumbnail(path: Path) -> Array | None:
    """Make uint8 [side, side, 3], or None if the photo is unreadable or of one colour."""
    try:
        image = decode(path, _DECODED_SIDE)
    except ImageError:
        return None
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
    return pixels if (pixels != pixels[0, 0]).any() else None


def _standardized(thumbnails: Array) -> Array:
    """Remove each thumbnail's brightness and contrast."""
    values = thumbnails.astype(np.float32)
    values -= values.mean(axis=(1, 2, 3), keepdims=True)
    return values / values.std(axis=(1, 2, 3), keepdims=True)


def _candidates(thumbnails: Array) -> Array:
    """List the index pairs [M, 2] that are neighbours in the order of some hash."""
    symmetric = _symmetric_directions(_HASHES * _HASH_BITS)
    parts = [np.tensordot(_standardized(chunk), symmetric, axes=3) for chunk in _chunks(thumbnails)]
    projections = np.concatenate(parts)
    bits = projections > np.median(projections, axis=0)
    hashes = np.packbits(bits, axis=1).view(f">u{_HASH_BITS // 8}")  # [N, hashes]

    neighbours = []
    for column in hashes.T:
        order = np.argsort(column, kind="stable")
        neighbours += [np.column_stack([order[:-step], order[step:]]) for step in range(1, _NEIGHBOURS + 1)]
    return np.unique(np.sort(np.concatenate(neighbours), axis=1), axis=0)


def _are_copies(first: Array, second: Array) -> Array:
    """Compare two stacks of thumbnails row by row, as they are and mirrored."""
    first = _standardized(first)
    second = _standardized(second)
    is_copy = np.zeros(len(first), dtype=bool)
    for view in (second, second[:, :, ::-1]):
        squares = np.square(first - view).reshape(len(first), -1)
        is_close_overall = squares.mean(axis=1) <= MAX_RMS_DIFFERENCE**2
        is_close_everywhere = squares.max(axis=1) <= _MAX_LOCAL_DIFFERENCE**2
        is_copy |= is_close_overall & is_close_everywhere
    return is_copy


def _chunks(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))
