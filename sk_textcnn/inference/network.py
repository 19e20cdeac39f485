"""The network of Kim (2014), "Convolutional Neural Networks for Sentence Classification"."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sk_textcnn.kernels.embedding_bag import (
    fill_pretrained_vectors,
    gather_bags,
    scatter_bag_gradients,
    sum_bags,
)
from sk_textcnn.kernels.hash_table import build_hash_table, factorize
from sk_textcnn.kernels.simd import allocate_aligned, copy_aligned
from sk_textcnn.text.vocabulary import PretrainedVectors, SubwordEncoder, WordBatch
from sk_textcnn.utils import get_field_values
from sk_textcnn.utils import param_validation as constraints
from sk_textcnn.utils.parallel import SERIAL_POOL, ThreadPool
from sk_textcnn.utils.ragged import Ragged

VARIANTS = ("rand", "static", "non-static", "multichannel")


class Activation(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray], np.ndarray]


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


# All are non-decreasing, so they commute with max-pooling and can be applied after it.
ACTIVATIONS = {
    "relu": Activation(lambda x: np.maximum(x, np.float32(0)), lambda x: x > 0),
    "tanh": Activation(np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "sigmoid": Activation(_compute_sigmoid, lambda x: _compute_sigmoid(x) * _compute_sigmoid(-x)),
    "softplus": Activation(lambda x: np.logaddexp(x, np.float32(0)), _compute_sigmoid),
    "identity": Activation(np.copy, np.ones_like),
    "cube": Activation(lambda x: x * x * x, lambda x: 3 * x * x),
}
# Whether each keeps ``pool_size`` values per filter, or one. ``torch_backend`` implements them.
POOLINGS = {"max": False, "k-max": True, "local-max": True, "average": False}

ARCHITECTURE_CONSTRAINTS = {
    "filter_sizes": constraints.collection_of(
        "a tuple of integers of at least 1", constraints.POSITIVE_INT, 1
    ),
    "n_filters": constraints.POSITIVE_INT,
    "activation": constraints.one_of(*ACTIVATIONS),
    "pooling": constraints.one_of(*POOLINGS),
    "pool_size": constraints.POSITIVE_INT,
}


@dataclass(frozen=True)
class Architecture:
    filter_sizes: tuple[int, ...]  # Widest first, as the kernels require.
    n_filters: int  # For each entry of filter_sizes.
    n_outputs: int
    activation: str = "relu"
    pooling: str = "max"
    pool_size: int = 1

    @property
    def total_filters(self) -> int:
        return len(self.filter_sizes) * self.n_filters

    @property
    def n_features(self) -> int:
        return self.total_filters * (self.pool_size if POOLINGS[self.pooling] else 1)

    @cached_property
    def has_kernel(self) -> bool:
        return self.pooling == "max"  # The numba kernels implement no other pooling.

    @cached_property
    def lag_starts(self) -> np.ndarray:
        """The first filter matrix row for each lag (distance from the end of the window)."""
        blocks = list(map(self._get_first_block, range(self.filter_sizes[0] + 1)))
        return np.array(blocks, np.int64) * self.n_filters

    def get_filter_blocks(self, size_index: int) -> list[int]:
        """Return the index of the block of ``n_filters`` rows for each position in the window."""
        lags = reversed(range(self.filter_sizes[size_index]))
        return [self._get_first_block(lag) + size_index for lag in lags]

    def get_filter_rows(self, size_index: int) -> np.ndarray:
        """Return the (n_filters, width) filter matrix rows for ``filter_sizes[size_index]``."""
        starts = np.array(self.get_filter_blocks(size_index)) * self.n_filters
        return starts + np.arange(self.n_filters)[:, None]

    def _get_first_block(self, lag: int) -> int:
        return sum(min(width, lag) for width in self.filter_sizes)


@dataclass(frozen=True, eq=False)
class Embedding:
    """The non-trainable part of the embedding layer, for all four of Kim's variants.

    A word's vector is its frozen pretrained vector, if any, plus the sum of its embedding bag.
    Fine-tuning trains a row that starts at zero, and a second channel doubles the frozen vector.
    A character n-gram is a row that several bags share, and OOV tokens have only such rows.
    """

    bags: Ragged  # The embedding matrix rows of each id.
    trainable: bool
    pretrained: PretrainedVectors | None
    center: np.ndarray  # (dim,): subtracted from each pretrained vector before scaling.
    scale: float
    subword_encoder: SubwordEncoder = field(default_factory=SubwordEncoder)  # For OOV tokens.
    ngrams: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    ngram_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    __getstate__ = get_field_values

    def add_ngrams(self, ngrams: np.ndarray, first_row: int) -> "Embedding":
        if not len(ngrams):
            return self
        rows = np.r_[self.ngram_rows, first_row + np.arange(len(ngrams))]
        return replace(self, ngrams=np.r_[self.ngrams, ngrams], ngram_rows=rows)

    def get_bags(self, words: WordBatch) -> Ragged:
        ngrams = words.ngrams
        rows = np.empty(len(words.ids) * self.max_bag_size + len(ngrams.values), np.int32)
        offsets = np.empty_like(ngrams.offsets)
        gather_bags(*self.bag_arrays, words.ids, ngrams.values, ngrams.offsets, rows, offsets)
        return Ragged(rows[: offsets[-1]], offsets)

    def compute_vectors(
        self, ids: np.ndarray, bags: Ragged, table: np.ndarray, pool: ThreadPool = SERIAL_POOL
    ) -> np.ndarray:
        vectors = self.get_pretrained_vectors(ids)
        pool.parallel_for(vectors.size, sum_bags, (bags.values, bags.offsets), table, vectors)
        return vectors

    def get_pretrained_vectors(self, ids: np.ndarray) -> np.ndarray:
        """Return the centered and scaled vectors, of shape (n_words, dim)."""
        vectors = allocate_aligned(len(ids), len(self.center))
        fill_pretrained_vectors(*self.pretrained_arrays, ids.astype(np.int32, copy=False), vectors)
        return vectors

    @cached_property
    def pretrained_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.float32]:
        """The first arguments of ``fill_pretrained_vectors``."""
        empty = PretrainedVectors(np.zeros((0, 0), np.float32), np.zeros(0, bool))
        pretrained = self.pretrained or empty
        return pretrained.matrix, pretrained.has_vector, self.center, np.float32(self.scale)

    @cached_property
    def bag_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first arguments of ``gather_bags``."""
        ngram_table = build_hash_table(self.ngrams, self.ngram_rows + 1)
        return self.bags.values, self.bags.offsets, ngram_table

    @cached_property
    def max_bag_size(self) -> int:
        return self.bags.max_row_length


def compute_table_gradient(
    bags: Ragged, grad_vectors: np.ndarray, scratch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique rows of ``bags`` and their gradients. ``scratch`` is (n_rows,) uint32."""
    max_rows = min(len(scratch), len(bags.values))
    rows, values = np.empty(max_rows, np.int32), allocate_aligned(max_rows, grad_vectors.shape[1])
    n_rows = scatter_bag_gradients(bags.values, bags.offsets, grad_vectors, scratch, rows, values)
    return rows[:n_rows], values[:n_rows]


class EmbeddingBagIndices(NamedTuple):
    """Bags in coordinate form: ``rows[row_indices[i]]`` is in the bag of ``word_indices[i]``."""

    rows: np.ndarray  # (n_unique_rows,) int32
    row_indices: np.ndarray  # (n_entries,) int32
    word_indices: np.ndarray  # (n_entries,) int32

    @classmethod
    def from_bags(cls, bags: Ragged) -> "EmbeddingBagIndices":
        return cls(*factorize(bags.values), bags.row_indices.astype(np.int32))


@dataclass(frozen=True, eq=False)
class Network:
    """NumPy arrays only, so that it pickles compactly and is independent of the device.

    ``weights`` holds the embedding matrix ``table``, ``filters`` (a row per filter and position),
    ``filter_bias``, the (n_outputs, n_features) matrix ``output``, and ``output_bias``.
    """

    architecture: Architecture
    variant: str
    embedding: Embedding
    weights: dict[str, np.ndarray]

    @property
    def dim(self) -> int:
        return self.weights["table"].shape[1]

    @property
    def n_ids(self) -> int:
        return len(self.embedding.bags)

    def copy(self) -> "Network":
        return replace(self, weights={name: copy_aligned(w) for name, w in self.weights.items()})
