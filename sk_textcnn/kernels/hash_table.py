"""Hash tables of 64-bit keys, with linear probing."""

import numpy as np
from numba import uint64

from sk_textcnn.kernels.jit import inline_kernel, kernel


@inline_kernel
def mix_hash(key: int) -> np.uint64:
    mixed = uint64(key) * uint64(0x9E3779B97F4A7C15)
    return mixed ^ mixed >> uint64(32)


@inline_kernel
def get_first_slot(key: int, mask: np.uint64) -> np.uint64:
    """Return the start of the probe sequence in a table of ``mask + 1`` slots."""
    return (uint64(key ^ key >> 29) * uint64(0x9E3779B97F4A7C15) >> uint64(34)) & mask


def build_hash_table(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (n_slots, 2) int64 rows of key and value, for ``get_value``. Keys must be nonzero."""
    slots = np.zeros((1 << (2 * len(keys) + 1).bit_length(), 2), np.int64)
    _insert_items(slots, keys, values.astype(np.int64))
    return slots


@kernel
def _insert_items(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for index, key in enumerate(keys):
        slot = _find_slot(slots, key)
        slots[slot, 0], slots[slot, 1] = key, values[index]


@inline_kernel
def get_value(slots: np.ndarray, key: int) -> int:
    """Return 0 for a missing key."""
    return slots[_find_slot(slots, key), 1]


@inline_kernel
def _find_slot(slots: np.ndarray, key: int) -> np.uint64:
    mask = uint64(len(slots) - 1)
    slot = get_first_slot(key, mask)
    # The first probe is branchless, since that branch would often be mispredicted.
    slot = (slot + uint64((slots[slot, 0] != key) & (slots[slot, 0] != 0))) & mask
    while (slots[slot, 0] != key) & (slots[slot, 0] != 0):
        slot = (slot + uint64(1)) & mask
    return slot


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique values in order of first occurrence, and each value's index in them."""
    unique, codes = np.empty(len(values), values.dtype), np.empty(len(values), np.int32)
    slots = np.zeros(2 << len(values).bit_length(), np.int32)
    return unique[: _assign_codes(values, slots, unique, codes)], codes


@kernel
def _assign_codes(
    values: np.ndarray, slots: np.ndarray, unique: np.ndarray, codes: np.ndarray
) -> int:
    """Return the number of unique values. ``slots`` is a zeroed hash table of 1-based codes."""
    mask, n_unique = uint64(len(slots) - 1), 0
    for index, value in enumerate(values):
        slot = get_first_slot(value, mask)
        while slots[slot] and unique[uint64(slots[slot] - 1)] != value:
            slot = (slot + uint64(1)) & mask
        if not slots[slot]:
            unique[n_unique] = value
            n_unique += 1
            slots[slot] = n_unique
        codes[index] = slots[slot] - 1
    return n_unique


@kernel
def hash_rows(values: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    """Write a uint64 hash of each ragged row. Saved files store these, so they must not change."""
    for row in range(len(hashes)):
        mixed = uint64(0)
        for index in range(offsets[row], offsets[row + 1]):
            mixed = (mixed + uint64(values[index] + 1)) * uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> uint64(29)
        hashes[row] = mixed
