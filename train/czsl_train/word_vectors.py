"""Computes the cosine similarity between labels, from word vectors or from the text encoder."""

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
_WORD = re.compile(r"[^\W_]+")
_GENSIM_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)+")
# The number of words and of dimensions. GloVe's files have no such line.
_WORD2VEC_HEADER = re.compile(rb"\d+\s+\d+")


def word_similarities(source: str, phrases: Vocabulary, embeddings: TextEmbeddings) -> tuple[Array, Array]:
    """Compute the cosines between states [S, S], and between objects [O, O].

    `source` is "text-tower" to use `embeddings`, a GloVe or word2vec file, or the name of a gensim download. With word
    vectors, a name of several words is their mean, and a name with no known word is similar only to itself.
    """
    if source == "text-tower":
        states = embeddings(phrases.states).cpu().numpy()
        objects = embeddings(phrases.objects).cpu().numpy()
    else:
        vectors = _load_vectors(source)
        states = _name_vectors(phrases.states, vectors)
        objects = _name_vectors(phrases.objects, vectors)
    return _cosines(states), _cosines(objects)


def _name_vectors(names: Sequence[str], vectors: Any) -> Array:
    """Average the vectors of each name's words. A name with no known word gets zeros."""
    rows = np.zeros((len(names), vectors.vector_size), dtype=np.float32)
    for row, name in zip(rows, names, strict=True):
        known = []
        for word in _WORD.findall(name):
            if word.lower() in vectors:
                known.append(vectors[word.lower()])
            elif word in vectors:
                known.append(vectors[word])
        if known:
            row[:] = np.mean(known, axis=0)

    unknown = [name for name, row in zip(names, rows, strict=True) if not row.any()]
    if unknown:
        log.warning("No word vector for %s. Each is similar only to itself.", ", ".join(unknown))
    return rows


def _cosines(vectors: Array) -> Array:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    unit = vectors / np.maximum(norms, 1e-12)
    cosines = (unit @ unit.T).astype(np.float32)
    np.fill_diagonal(cosines, 1)
    return cosines


def _load_vectors(source: str) -> Any:
    """Load gensim's KeyedVectors from a file, or else by a download name."""
    path = Path(source)
    if path.is_file():
        return _read_vectors(path, binary=".bin" in path.suffixes)
    if not _GENSIM_NAME.fullmatch(source):
        raise CzslError(f"The word vectors {source} do not exist. {_ALTERNATIVES}")
    from gensim import downloader

    try:
        with contextlib.redirect_stdout(sys.stderr):  # gensim prints its progress
            download = downloader.load(source, return_path=True)  # or it would import a module that it downloads
    except Exception as error:  # gensim raises a bare Exception for a bad download
        raise CzslError(f"gensim could not load {source}: {first_line(error)}. {_ALTERNATIVES}") from error
    return _read_vectors(Path(download), binary=source.startswith("word2vec-"))  # its other vectors are text


def _read_vectors(path: Path, binary: bool) -> Any:
    from gensim import utils
    from gensim.models import KeyedVectors

    try:
        with utils.open(str(path), "rb") as file:
            head = file.readline().strip()
            has_header = _WORD2VEC_HEADER.fullmatch(head) is not None
            word_count = None
            if not has_header:  # gensim would take blank lines at the end for words
                word_count = 1 + sum(1 for line in file if line.strip())
        if not head:
            raise ValueError("its first line is empty")
        vectors = KeyedVectors.load_word2vec_format(
            str(path), binary=binary, no_header=not has_header, encoding="utf-8-sig", limit=word_count
        )
        if not vectors.vector_size or not np.isfinite(vectors.vectors).all():
            raise ValueError("each line must be a word and then finite numbers, separated by spaces")
    except (ValueError, EOFError, TypeError, OSError) as error:
        raise CzslError(f"{path} is not in GloVe's or word2vec's format: {first_line(error)}.") from error
    return vectors
