"""Optimizer updates and dropout masks.

Each step function takes a gradient and two moving averages, as scalars in a kernel or as tensors
on a GPU, and returns the step and the new averages.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from sk_textcnn.kernels.jit import kernel
from sk_textcnn.kernels.simd import prefetch_row

BETA1, BETA2, RHO = np.array([0.9, 0.999, 0.95], np.float32)
# Adam's default 1e-8 gives a word that occurs once a full step, however small its gradient.
_ADAM_EPS, _ADADELTA_EPS = np.array([1e-5, 1e-6], np.float32)
_HALF, _ONE = np.array([0.5, 1], np.float32)
# Keeps a decaying average out of the subnormal range, where some processors are slow.
_TINY = np.float32(1e-30)


@register_jitable
def compute_adam_step(gradient: Any, mean: Any, square: Any, momentum: Any) -> Any:
    mean = mean * momentum + gradient * (_ONE - momentum) + _TINY
    square = square * BETA2 + gradient * gradient * (_ONE - BETA2) + _TINY
    return mean / (square**_HALF + _ADAM_EPS), mean, square


@register_jitable
def compute_adadelta_step(gradient: Any, steps: Any, square: Any, decay: Any) -> Any:
    """``decay`` is the total decay of the steps in which the row had no gradient."""
    steps = steps * decay
    square = square * decay * RHO + gradient * gradient * (_ONE - RHO) + _TINY
    step = gradient * ((steps + _ADADELTA_EPS) / (square + _ADADELTA_EPS)) ** _HALF
    return step, steps * RHO + step * step * (_ONE - RHO) + _TINY, square


@kernel
def update_rows(
    use_adam: bool,
    weights: np.ndarray,  # (n_rows, width) float32
    averages: np.ndarray,  # (n_rows, 2 * width) float32: both moving averages.
    last_steps: np.ndarray,  # (n_rows,): the step of each row's last update, for Adadelta.
    rate_scales: np.ndarray,  # (n_rows,) float32: each row's learning-rate scale.
    rows: np.ndarray,  # (n_updated,), unique.
    gradient: np.ndarray,  # (n_updated, width) float32
    n_steps: int,
    rate: np.float32,
    momentum: np.float32,
    part: int,
    n_parts: int,
) -> None:
    """Apply Adam or Adadelta to ``weights[rows]``, in one pass over memory."""
    width = weights.shape[1]
    for index in range(len(rows) * part // n_parts, len(rows) * (part + 1) // n_parts):
        row, prefetched = rows[index], rows[min(index + 4, len(rows) - 1)]
        prefetch_row(weights, prefetched)
        prefetch_row(averages, prefetched)
        row_rate, values = rate * rate_scales[row], gradient[index]
        m, v = averages[row, :width], averages[row, width:]  # In Adam's notation.
        if use_adam:
            for i in range(weights.shape[1]):
                step, m[i], v[i] = compute_adam_step(values[i], m[i], v[i], momentum)
                weights[row, i] -= row_rate * step
        else:
            decay = np.float32(RHO ** min(n_steps - 1 - last_steps[row], 500))  # No underflow.
            last_steps[row] = n_steps
            for i in range(weights.shape[1]):
                step, m[i], v[i] = compute_adadelta_step(values[i], m[i], v[i], decay)
                weights[row, i] -= row_rate * step


@kernel
def fill_dropout_mask(mask: np.ndarray, bits: np.ndarray, rate: float) -> None:
    """Take four draws from each uint64 of ``bits``: several times faster than drawing floats."""
    draws, values = bits.view(np.uint16), mask.reshape(-1)
    threshold, factor = np.uint16(rate * 2**16), np.float32(1 / (1 - rate))
    for i in range(len(values)):
        values[i] = factor * np.float32(draws[i] >= threshold)
