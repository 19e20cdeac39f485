"""Matrix multiplication of float32 arrays.

Unlike BLAS, it needs no torch, starts no threads and has a batch-independent summation order.
A panel is a contiguous copy of ``VECTOR_SIZE`` columns of the right operand.
"""

import numpy as np

from sk_textcnn.kernels import simd
from sk_textcnn.kernels.jit import kernel
from sk_textcnn.kernels.simd import VECTOR_SIZE, add_scaled, broadcast, load, store
from sk_textcnn.utils.parallel import SERIAL_POOL, ThreadPool

MULTIPLY_ADDS_PER_COST = 24  # Converts multiply-adds to the ``cost`` argument of ``parallel_for``.
_BLOCK_ROWS = 6

Array = np.ndarray


def multiply_transposed(
    left: np.ndarray, right: np.ndarray, pool: ThreadPool = SERIAL_POOL
) -> np.ndarray:
    """Return ``left @ right.T``. ``right`` may be in C or Fortran order, and is not copied."""
    left, product = np.ascontiguousarray(left), simd.allocate_aligned(len(left), len(right))

    def run_part(part: int, n_parts: int) -> None:
        panel = simd.allocate_aligned(right.shape[1], VECTOR_SIZE)
        _pack_and_multiply(left, right, panel, product, part, n_parts)

    pool.parallel_for(product.size * left.shape[1] / MULTIPLY_ADDS_PER_COST, run_part)
    return product


@kernel
def _pack_and_multiply(
    left: Array, right: Array, panel: Array, product: Array, part: int, n_parts: int
) -> None:
    """Pack one panel at a time, so that it is still in the cache when it is multiplied."""
    for column in range(0, len(right), VECTOR_SIZE):
        if column * n_parts // len(right) != part:
            continue
        for k in range(len(panel)):
            store(panel, k, 0, broadcast(0.0, VECTOR_SIZE), VECTOR_SIZE)
            for lane in range(min(VECTOR_SIZE, len(right) - column)):
                panel[k, lane] = right[np.uint64(column + lane), k]
        _multiply_panel(left, panel, product, column)


def pack_panels(right: np.ndarray) -> np.ndarray:
    """Return ``right.T``, zero-padded and split by columns: (n_panels, depth, VECTOR_SIZE)."""
    padded = np.pad(right, ((0, -len(right) % VECTOR_SIZE), (0, 0)))
    panels = padded.reshape(-1, VECTOR_SIZE, right.shape[1]).mT
    return simd.copy_aligned(panels.reshape(-1, VECTOR_SIZE)).reshape(panels.shape)


@kernel
def multiply_panels(left: Array, panels: Array, product: Array) -> None:
    """Compute ``left @ right.T``, where ``panels`` is ``pack_panels(right)``."""
    for index in range(len(panels)):
        _multiply_panel(left, panels[index], product, index * VECTOR_SIZE)


@kernel
def _multiply_panel(left: Array, panel: Array, product: Array, column: int) -> None:
    """Write ``left @ panel`` from ``column`` on, in blocks of rows whose sums stay in registers."""
    n_blocked, limit = len(left) - len(left) % _BLOCK_ROWS, product.shape[1] - column
    for first in range(0, n_blocked, _BLOCK_ROWS):
        row = np.uint64(first)
        a = b = c = d = e = f = broadcast(0.0, VECTOR_SIZE)
        for k in range(len(panel)):
            weights = load(panel, k, 0, VECTOR_SIZE)
            a = add_scaled(a, left[row, k], weights)
            b = add_scaled(b, left[row + np.uint64(1), k], weights)
            c = add_scaled(c, left[row + np.uint64(2), k], weights)
            d = add_scaled(d, left[row + np.uint64(3), k], weights)
            e = add_scaled(e, left[row + np.uint64(4), k], weights)
            f = add_scaled(f, left[row + np.uint64(5), k], weights)
        store(product, first, column, a, limit)
        store(product, first + 1, column, b, limit)
        store(product, first + 2, column, c, limit)
        store(product, first + 3, column, d, limit)
        store(product, first + 4, column, e, limit)
        store(product, first + 5, column, f, limit)
    for index in range(n_blocked, len(left)):
        a = broadcast(0.0, VECTOR_SIZE)
        for k in range(len(panel)):
            a = add_scaled(a, left[index, k], load(panel, k, 0, VECTOR_SIZE))
        store(product, index, column, a, limit)
