"""Cosine similarity between names, from word vectors or from the text tower."""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from czsl_core.errors import CzslError, first_line
from czsl_core.log import log
from czsl_core.types import Array
from czsl_core.vocabulary import Vocabulary
from czsl_train.backbones.text_cache import TextEmbeddings

_ALTERNATIVES = "Give --word-vectors a GloVe or word2vec file, or text-tower, which needs no download."


def word_similarities(source: str, phrases: Vocabulary, embeddings: TextEmbeddings) -> tuple[Array, Array]:
    """Between states [S, S], and between objects [O, O]."""
    groups = (phrases.states, phrases.objects)
    if source == "text-tower":
        states, objects = (embeddings(names).cpu().numpy() for names in groups)
    else:
        vectors = _load_vectors(source)
        states, objects = (_name_vectors(names, vectors) for names in groups)
    return _cosines(states), _cosines(objects)


def _name_vectors(names: Sequence[str], vectors: Any) -> Array:
    rows = np.zeros((len(names), vectors.vector_size), dtype=np.float32)
    for row, name in zip(rows, names, strict=True):
        spellings = ([w for w in (word.lower(), word) if w in vectors] for word in re.findall(r"[^\W_]+", name))
        if known := [vectors[found[0]] for found in spellings if found]:
            row[:] = np.mean(known, axis=0)
    if unknown := [name for name, row in zip(names, rows, strict=True) if not row.any()]:
        log.warning("No word vector for %s. Each is similar only to itself.", ", ".join(unknown))
    return rows


def _cosines(vectors: Array) -> Array:
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    cosines = (unit @ unit.T).astype(np.float32)
    np.fill_diagonal(cosines, 1)
    return cosines


def _load_vectors(source: str) -> Any:
    path = Path(source)
    if path.is_file():
        return _read_vectors(path)
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", source):
        raise CzslError(f"The word vectors {source} do not exist. {_ALTERNATIVES}")
    from gensim import downloader

    try:
        with contextlib.redirect_stdout(sys.stderr):  # gensim prints its progress
            return downloader.load(source)
    except Exception as error:  # gensim raises a bare Exception for a bad download
        raise CzslError(f"gensim could not load {source}: {first_line(error)}. {_ALTERNATIVES}") from error


def _read_vectors(path: Path) -> Any:
    from gensim import utils
    from gensim.models import KeyedVectors

    try:
        with utils.open(str(path), "rb") as file:
            first = file.readline().strip()
            has_header = re.fullmatch(rb"\d+\s+\d+", first) is not None
            # gensim would take blank lines at the end for words.
            words = None if has_header else 1 + sum(1 for line in file if line.strip())
        if not first:
            raise ValueError("its first line is empty")
        vectors = KeyedVectors.load_word2vec_format(
            str(path), binary=".bin" in path.suffixes, no_header=not has_header, encoding="utf-8-sig", limit=words
        )
        if not vectors.vector_size or not np.isfinite(vectors.vectors).all():
            raise ValueError("each line must be a word and then finite numbers, parted by spaces")
    except (ValueError, EOFError, TypeError, OSError) as error:
        raise CzslError(f"{path} is not in GloVe's or word2vec's format: {first_line(error)}.") from error
    return vectors
