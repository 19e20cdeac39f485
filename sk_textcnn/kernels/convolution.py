"""Convolution and max-pooling over projected words (word vectors times filters), with gradients.

Filters are stored by lag: the window that ends at position ``t`` multiplies the word at ``t - lag``
by the filter's slice for that lag. Columns ``lag_starts[lag]:lag_starts[lag + 1]`` of a projected
word belong to the filters that are wider than ``lag``, sorted from widest to narrowest.
"""

from collections.abc import Sequence

import numpy as np
from numba import uint64

from sk_textcnn.kernels import simd
from sk_textcnn.kernels.jit import inline_kernel, kernel
from sk_textcnn.kernels.simd import LINE_SIZE, add_scaled, allocate_aligned, broadcast, load, store
from sk_textcnn.utils.parallel import ThreadPool

# A tile is a group of filters whose maxima stay in registers. The last few use a narrow tile.
_NARROW_TILE = 2 * LINE_SIZE
_TILE = max(simd.VECTOR_SIZE, _NARROW_TILE)
_BLOCK_SIZE = 32  # The number of tokens whose rows stay in the cache while all tiles read them.
_TOKENS_AHEAD, _ROWS_AHEAD = 24, 6  # Prefetch distances.
_FLOAT_BYTES = 4


@kernel
def max_pool(
    projected: np.ndarray,  # (n_projected, n_filter_slices): the rows of the first tokens.
    overflow: np.ndarray,  # (n_words, n_filter_slices): those of the tokens from n_projected on.
    tokens: np.ndarray,  # (n_tokens,) int32
    offsets: np.ndarray,  # (n_texts + 1,) int64
    lag_starts: np.ndarray,  # (max_width + 1,) int64
    bias: np.ndarray,  # (n_filters,)
    addresses: np.ndarray,  # (n_tokens + 1,) int64 scratch: the address of each token's row.
    pooled: np.ndarray,  # (n_texts, n_filters): the output.
    window_ends: np.ndarray | None,  # (n_texts, n_filters) int32: the position of each maximum.
    part: int,
    n_parts: int,
) -> None:
    """Apply a wide convolution and 1-max pooling.

    ``window_ends`` and the float32 arrays must be aligned, since a tile may pass the last filter.
    """
    row_bytes, n_projected = _FLOAT_BYTES * lag_starts[-1], len(projected)
    first_row = np.intp(projected.ctypes.data)
    to_overflow = np.intp(overflow.ctypes.data) - first_row - n_projected * row_bytes
    for index, token in enumerate(tokens):
        addresses[index] = first_row + token * row_bytes + (token >= n_projected) * to_overflow
    for text in range(len(pooled)):
        start, length = offsets[text], offsets[text + 1] - offsets[text]
        if n_parts > 1 and start * n_parts // (offsets[-1] + 1) != part:
            continue
        for block in range(0, max(length + len(lag_starts) - 2, 1), _BLOCK_SIZE):
            first, width = np.int64(0), len(lag_starts) - 1
            while first < lag_starts[1]:
                n_remaining = lag_starts[width] - lag_starts[width - 1] - first  # Of this width.
                arrays = addresses, lag_starts, bias, pooled
                text_span = text, start, length, len(tokens), block
                tile = first, width, n_remaining
                if n_remaining > _NARROW_TILE:
                    _pool_tile(arrays, window_ends, text_span, tile, _TILE)
                elif n_remaining:
                    _pool_tile(arrays, window_ends, text_span, tile, _NARROW_TILE)
                first += min(n_remaining, _TILE)
                width -= n_remaining <= _TILE


@inline_kernel
def _pool_tile(
    arrays: tuple, window_ends: np.ndarray | None, text_span: tuple, tile: tuple, n_lanes: int
) -> None:
    """Update the maxima of one tile of filters over one block of a text's windows."""
    addresses, lag_starts, bias, pooled = arrays
    text, start, length, n_tokens, block = text_span
    first, width, n_remaining = tile
    maxima, ends = broadcast(-np.inf, n_lanes), broadcast(0, n_lanes)
    if block:
        maxima = load(pooled, text, first, n_lanes)
        if window_ends is not None:
            ends = load(window_ends, text, first, n_lanes)
    biases = load(bias, first, 0, n_lanes)
    n_windows = max(length + width - 1, 1)  # An empty text is one blank window.
    for end in range(block, min(block + _BLOCK_SIZE, n_windows)):
        prefetched, score = addresses[uint64(min(start + end + _TOKENS_AHEAD, n_tokens))], biases
        for lag in range(min(width - 1, end), max(end - length, -1), -1):
            column = _FLOAT_BYTES * (lag_starts[uint64(lag)] + first)
            address = addresses[uint64(start + end - lag)] + column
            score = simd.add(score, simd.load_address(address, n_lanes))
            for line in range(0, n_lanes, LINE_SIZE):
                simd.prefetch_address(prefetched + column + _FLOAT_BYTES * line)
        if window_ends is not None:
            ends = simd.select_greater(score, maxima, broadcast(end, n_lanes), ends)
        maxima = simd.select_greater(score, maxima, score, maxima)
    store(pooled, text, first, maxima, n_remaining)
    if window_ends is not None:
        store(window_ends, text, first, ends, n_remaining)


def backpropagate_max_pool(
    gradient: np.ndarray,
    window_ends: np.ndarray,
    tokens: np.ndarray,
    offsets: np.ndarray,
    lag_starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradient of ``projected.T`` in CSR form: words, row offsets and values.

    ``gradient`` is that of ``pooled``, and the other arguments are those of ``max_pool``.
    """
    max_entries = len(gradient) * lag_starts[-1] + 1
    words, values = np.empty(max_entries, np.int32), np.empty(max_entries, np.float32)
    row_offsets = np.zeros(lag_starts[-1] + 1, np.int64)
    size, filter_offsets = gradient.size + 1, np.zeros(lag_starts[1] + 1, np.uint64)
    scratch = np.empty(size, np.float32), np.empty((3, size), np.int64), filter_offsets
    inputs = gradient, window_ends, tokens, offsets, lag_starts
    _gather_window_gradients(inputs, scratch, (words, row_offsets, values))
    return words[: row_offsets[-1]], row_offsets, values[: row_offsets[-1]]


@kernel
def _gather_window_gradients(inputs: tuple, scratch: tuple, outputs: tuple) -> None:
    """Both loops always write and conditionally advance, to avoid unpredictable branches."""
    gradient, window_ends, tokens, offsets, lag_starts = inputs
    max_gradients, windows, filter_offsets = scratch
    words, row_offsets, values = outputs
    n_texts, n_filters = gradient.shape
    # First list the maxima that have a nonzero gradient, grouped by filter.
    text_offsets, lengths, ends, count = windows[0], windows[1], windows[2], uint64(0)
    for i in range(n_filters if len(tokens) else 0):  # Or tokens[0] would be read below.
        for text in range(n_texts):
            max_gradients[count], ends[count] = gradient[text, i], window_ends[text, i]
            text_offsets[count], lengths[count] = offsets[text], offsets[text + 1] - offsets[text]
            count += uint64(gradient[text, i] != 0)
        filter_offsets[i + 1] = count

    n_entries = uint64(0)
    for lag in range(len(lag_starts) - 1):
        for i in range(lag_starts[lag + 1] - lag_starts[lag]):
            for index in range(filter_offsets[i], filter_offsets[i + 1]):
                position = ends[index] - lag
                is_inside = uint64(position) < uint64(lengths[index])  # Negatives wrap.
                words[n_entries] = tokens[uint64((text_offsets[index] + position) * is_inside)]
                values[n_entries] = max_gradients[index]
                n_entries += uint64(is_inside)
            row_offsets[lag_starts[lag] + i + 1] = n_entries


def backpropagate_projection(
    grad_projected: tuple[np.ndarray, ...],
    vectors: np.ndarray,
    filters: np.ndarray,
    is_trainable: bool,
    pool: ThreadPool,
) -> Sequence[np.ndarray]:
    """Return the gradients of ``vectors`` (no rows unless ``is_trainable``) and ``filters``."""
    dim = filters.shape[1]
    if dim < LINE_SIZE:  # The kernel needs one full cache line.
        padded = [np.pad(factor, ((0, 0), (0, LINE_SIZE - dim))) for factor in (vectors, filters)]
        results = backpropagate_projection(grad_projected, padded[0], padded[1], is_trainable, pool)
        return [result[:, :dim].copy() for result in results]
    grad_vectors = allocate_aligned(len(vectors) if is_trainable else 0, dim)
    results = grad_vectors, allocate_aligned(len(filters), dim)

    def run_part(part: int, n_parts: int) -> None:
        buffer = allocate_aligned(len(vectors), 2 * LINE_SIZE)  # A vector, then its gradient.
        _compute_gradients(grad_projected, (vectors, filters), buffer, results, part, n_parts)

    pool.parallel_for(len(grad_projected[0]) * dim / 2, run_part)
    return results


@kernel
def _compute_gradients(
    gradient: tuple, factors: tuple, buffer: np.ndarray, results: tuple, part: int, n_parts: int
) -> None:
    """Words are accessed randomly, so copy one cache line of columns at a time to ``buffer``."""
    words, row_offsets, values = gradient
    (vectors, filters), (grad_vectors, grad_filters) = factors, results
    dim, n_words = filters.shape[1], len(vectors)
    for start in range(0, dim, LINE_SIZE):
        if start * n_parts // dim != part:
            continue
        # The last columns may overlap another thread's. Both store the same values.
        column = min(start, dim - LINE_SIZE)
        for word in range(n_words):
            store(buffer, word, 0, load(vectors, word, column, LINE_SIZE), LINE_SIZE)
            store(buffer, word, LINE_SIZE, broadcast(0.0, LINE_SIZE), LINE_SIZE)
        for row in range(len(filters)):
            prefetched = min(row + _ROWS_AHEAD, len(filters) - 1)
            simd.prefetch(filters, prefetched, column + LINE_SIZE - 1)
            simd.prefetch(grad_filters, prefetched, column + LINE_SIZE - 1)
            weights, total = load(filters, row, column, LINE_SIZE), broadcast(0.0, LINE_SIZE)
            for entry in range(uint64(row_offsets[row]), uint64(row_offsets[row + 1])):
                word, value = words[entry], values[entry]
                total = add_scaled(total, value, load(buffer, word, 0, LINE_SIZE))
                if len(grad_vectors):
                    partial = load(buffer, word, LINE_SIZE, LINE_SIZE)
                    store(buffer, word, LINE_SIZE, add_scaled(partial, value, weights), LINE_SIZE)
            store(grad_filters, row, column, total, LINE_SIZE)
        for word in range(len(grad_vectors)):
            store(grad_vectors, word, column, load(buffer, word, LINE_SIZE, LINE_SIZE), LINE_SIZE)
