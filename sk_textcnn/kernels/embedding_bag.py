"""Embedding bags: a word's vector is a sum of rows of the embedding matrix."""

import numpy as np
from numba import uint64

from sk_textcnn.kernels.hash_table import get_value
from sk_textcnn.kernels.jit import kernel
from sk_textcnn.kernels.simd import add_row, prefetch_row
from sk_textcnn.kernels.subwords import UNKNOWN_ID

_WORDS_AHEAD, _ROWS_AHEAD = 3, 12  # Prefetch distances.


@kernel
def gather_bags(
    known_rows: np.ndarray,  # int32: the bags of all vocabulary ids.
    known_offsets: np.ndarray,  # (n_ids + 1,) int64
    ngram_rows: np.ndarray,  # A hash table from n-gram key to 1-based row.
    ids: np.ndarray,  # (n_words,) int32
    ngrams: np.ndarray,  # int64: the n-gram keys of these words.
    ngram_offsets: np.ndarray,  # (n_words + 1,) int64
    rows: np.ndarray,  # int32: the output bags.
    offsets: np.ndarray,  # (n_words + 1,) int64: their offsets.
) -> None:
    """Copy each word's bag, and for an OOV token append the rows of its n-grams."""
    n_rows = offsets[0] = 0
    for index, word in enumerate(ids):
        for entry in range(known_offsets[word], known_offsets[word + 1]):
            rows[uint64(n_rows)] = known_rows[uint64(entry)]
            n_rows += 1
        if word == UNKNOWN_ID:
            for entry in range(ngram_offsets[index], ngram_offsets[index + 1]):
                row = get_value(ngram_rows, ngrams[entry])
                rows[uint64(n_rows)] = row - 1
                n_rows += row > 0
        offsets[index + 1] = n_rows


@kernel
def fill_pretrained_vectors(
    matrix: np.ndarray,  # (n_ids, dim) float32
    has_vector: np.ndarray,  # (n_ids,) bool
    center: np.ndarray,  # (dim,) float32
    scale: np.float32,
    ids: np.ndarray,  # (n_words,) int32
    vectors: np.ndarray,  # (n_words, dim) float32: the output.
) -> None:
    """Write each word's centered and scaled pretrained vector, or zeros if it has none."""
    for row, word in enumerate(ids):
        if word < len(has_vector) and has_vector[word]:
            prefetch_row(matrix, ids[min(row + _WORDS_AHEAD, len(ids) - 1)])
            for column in range(len(center)):
                vectors[row, column] = (matrix[uint64(word), column] - center[column]) * scale
        else:
            for column in range(len(center)):
                vectors[row, column] = 0


@kernel
def sum_bags(
    bags: tuple[np.ndarray, np.ndarray], table: np.ndarray, out: np.ndarray, part: int, n_parts: int
) -> None:
    """Add to each row of ``out`` the rows of ``table`` in its bag. ``bags`` is rows and offsets."""
    rows, offsets = bags
    n_words, last = len(out), offsets[len(out)] - 1
    for word in range(n_words * part // n_parts, n_words * (part + 1) // n_parts):
        for entry in range(offsets[word], offsets[word + 1]):
            prefetch_row(table, rows[uint64(min(entry + _ROWS_AHEAD, last))])
            add_row(out, word, table, rows[uint64(entry)])


@kernel
def scatter_bag_gradients(
    rows: np.ndarray,  # int32: the bags.
    offsets: np.ndarray,  # (n_words + 1,) int64
    grad_vectors: np.ndarray,  # (n_words, dim) float32
    row_indices: np.ndarray,  # (n_rows,) uint32 scratch, valid only where unique_rows agrees.
    unique_rows: np.ndarray,  # int32: the output rows.
    grad_rows: np.ndarray,  # (len(unique_rows), dim) float32: their gradients.
) -> int:
    """Backpropagate through ``sum_bags``, and return the number of unique rows."""
    n_unique = 0
    for word in range(len(grad_vectors)):
        for entry in range(offsets[word], offsets[word + 1]):
            row = uint64(rows[uint64(entry)])
            index = int(row_indices[row])
            if index >= n_unique or uint64(unique_rows[uint64(index)]) != row:
                index = row_indices[row] = n_unique
                unique_rows[n_unique] = row
                n_unique += 1
                for column in range(grad_rows.shape[1]):
                    grad_rows[uint64(index), column] = 0
            add_row(grad_rows, index, grad_vectors, word)
    return n_unique
