"""The interface of a source of word vectors, and its alignment with a vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sk_textcnn.text.normalization import normalize
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.text.vocabulary import BYTE_TOKENS, SPECIAL_TOKENS, PretrainedVectors


class VectorSource(ABC):
    """Lists its words, most frequent first, and loads their vectors on demand."""

    def __init__(self, words: Sequence[str], dim: int) -> None:
        self.words = words
        self.dim = dim
        self._key_indexes: dict[tuple, dict[str, str]] = {}  # By the options of normalize.

    @abstractmethod
    def get_vectors(self, keys: Sequence[str]) -> np.ndarray:
        """Return a finite (len(keys), dim) float32 matrix for keys from ``find_key``."""

    def find_key(self, word: str, options: tuple) -> str | None:
        """Return the source's key for a normalized word, if any: "paris" matches "Paris"."""
        if options not in self._key_indexes:
            self._key_indexes[options] = self._build_key_index(options)
        key_index = self._key_indexes[options]
        return key_index.get(word) or key_index.get(word.lower())

    def _build_key_index(self, options: tuple) -> dict[str, str]:
        """Map normalized words to keys. An exact match takes precedence, then the first key."""
        key_index: dict[str, str] = {}
        for key in self.words:
            normalized = normalize(key, *options)
            if normalized == key or normalized not in key_index:
                key_index[normalized] = key
        return key_index


class InMemorySource(VectorSource):
    """A mapping from words to vectors, or gensim's ``KeyedVectors``."""

    def __init__(self, vectors: Any) -> None:
        keys = vectors if isinstance(vectors, Mapping) else vectors.index_to_key
        words = [key for key in keys if isinstance(key, str)]
        if not words:
            raise ValueError("vectors has no string keys. Pass a mapping from words to vectors.")
        super().__init__(words, np.asarray(vectors[words[0]]).size)
        self._vectors = vectors

    def get_vectors(self, keys: Sequence[str]) -> np.ndarray:
        matrix = np.empty((len(keys), self.dim), np.float32)
        for row_index, key in enumerate(keys):
            vector = np.asarray(self._vectors[key])
            if vector.shape != (self.dim,) or vector.dtype.kind not in "iuf":
                raise ValueError(
                    f"vectors[{key!r}] must be numeric with shape ({self.dim},), the size of the "
                    f"first vector; got dtype {vector.dtype} and shape {vector.shape}."
                )
            matrix[row_index] = vector
        is_finite = np.isfinite(matrix).all(axis=1)
        if not is_finite.all():
            key = keys[int(is_finite.argmin())]
            raise ValueError(f"vectors[{key!r}] contains NaN or infinity. Fix or remove it.")
        return matrix


def match_vectors(
    sources: list[VectorSource], words: list[str], pre_tokenizer: PreTokenizer, limit: int | None
) -> tuple[list[str], PretrainedVectors]:
    """Append each source's first ``limit`` words to ``words``, and concatenate their vectors."""
    source_words = dict.fromkeys(word for source in sources for word in source.words[:limit])
    normalized = map(pre_tokenizer.normalize, source_words)
    excluded = {"", *BYTE_TOKENS, *pre_tokenizer.stop_words}
    words = list(dict.fromkeys(words + [word for word in normalized if word not in excluded]))

    column_ends = np.cumsum([source.dim for source in sources])
    matrix = np.zeros((len(words) + len(BYTE_TOKENS), column_ends[-1]), np.float32)
    target_rms, options = 0.0, (pre_tokenizer.lowercase, pre_tokenizer.strip_accents)
    for source, block in zip(sources, np.hsplit(matrix, column_ends[:-1]), strict=True):
        matches = (source.find_key(word, options) for word in words)
        keys = {i: key for i, key in enumerate(matches) if key and i >= len(SPECIAL_TOKENS)}
        vectors = source.get_vectors(list(keys.values()))
        # Every source is scaled to the first one's root mean square, so that none dominates.
        if value_count := np.count_nonzero(vectors.any(axis=1)) * source.dim:
            rms = np.sqrt(np.einsum("ij,ij", vectors, vectors, dtype=np.float64) / value_count)
            target_rms = target_rms or rms
            block[list(keys)] = vectors * np.float32(target_rms / rms)
    return words, PretrainedVectors.from_matrix(matrix)
