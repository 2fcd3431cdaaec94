"""Recognizes the photos that a model learned from, even after their files were edited, resized or saved again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_core.images.checksum import short_checksums
from czsl_core.images.near_copies import MAX_RMS_DIFFERENCE, SIGNATURE_LENGTH, signatures_of
from czsl_core.types import Array

# A fixed camera's photos are all alike, so a copy must also be this many times closer than a rival photo.
_MIN_RATIO = 4
# The rival is the nearest beyond a tenth of the photos, or beyond this many, which may be a burst of one item.
_MAX_BURST = 30
# Signatures of the same pixels differ by their rounding.
_SAME_PIXELS = 2e-3
_CHUNK = 256


@dataclass(frozen=True, eq=False)
class KnownPhotos:
    """What is kept of N photos, from which none can be restored.

    Attributes:
        checksums: [N], their files' short checksums.
        signatures: [N, L], as `signatures_of` gives them.
    """

    checksums: Array
    signatures: Array

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "KnownPhotos":
        """Read some photos."""
        return cls(short_checksums(paths), signatures_of(paths))

    @classmethod
    def of_checksums(cls, checksums: Array) -> "KnownPhotos":
        """Know photos only by their files, as models up to format 3 do."""
        return cls(checksums, np.full((len(checksums), SIGNATURE_LENGTH), np.nan, np.float16))

    def joined(self, paths: Sequence[Path]) -> "KnownPhotos":
        """Add those of some photos that are not among these."""
        is_new = ~np.isin(short_checksums(paths), self.checksums)
        more = KnownPhotos.of([path for path, new in zip(paths, is_new, strict=True) if new])
        return KnownPhotos(np.append(self.checksums, more.checksums), np.vstack([self.signatures, more.signatures]))

    def identify(self, paths: Sequence[Path]) -> Array:
        """Give each photo's short checksum [n], or that of the known photo of which it is a copy."""
        checksums = short_checksums(paths)
        has_signature = np.isfinite(self.signatures).all(axis=1)
        if not has_signature.any():
            return checksums
        known = self.signatures[has_signature].astype(np.float64)
        unknown_rows = np.flatnonzero(~np.isin(checksums, self.checksums))
        for start in range(0, len(unknown_rows), _CHUNK):
            rows = unknown_rows[start : start + _CHUNK]
            nearest, is_copy = _match(signatures_of([paths[row] for row in rows]).astype(np.float64), known)
            checksums[rows[is_copy]] = self.checksums[has_signature][nearest[is_copy]]
        return checksums


def _match(signatures: Array, known: Array) -> tuple[Array, Array]:
    """Find the nearest of `known` [N, L] to each of `signatures` [n, L], and whether it is a copy of that."""
    squares = np.square(signatures).sum(axis=1)[:, None] + np.square(known).sum(axis=1) - 2 * signatures @ known.T
    rival_rank = min(math.ceil(len(known) / 10), _MAX_BURST, len(known) - 1)
    ranked = np.sqrt(np.partition(squares, [0, rival_rank], axis=1)[:, [0, rival_rank]].clip(0))
    distance, rival = ranked.T
    is_copy = distance <= np.clip(rival / _MIN_RATIO, _SAME_PIXELS, MAX_RMS_DIFFERENCE)
    return squares.argmin(axis=1), is_copy
