"""A hash table of strings of code points, hashed and compared with SIMD instructions.

A table is ``(slots, pool, offsets)``: string ``i`` is the int32 ``pool[offsets[i]:offsets[i+1]]``.
An int64 slot holds an id above a 32-bit tag: the key's length and part of its hash. The key is that
id's string or a prefix of it. Vector loads read up to ``CODE_PADDING`` elements past a string.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from sk_textcnn.kernels.jit import inline_kernel, kernel
from sk_textcnn.kernels.simd import LINE_SIZE, emit_broadcast
from sk_textcnn.kernels.subwords import CODE_POINT_MASK

type StringTable = tuple[np.ndarray, np.ndarray, np.ndarray]

CODE_PADDING = LANES = LINE_SIZE
MAX_PREFIX_LENGTH = 32
_MAX_TAG_LENGTH = 255
_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_INT, LANES)
_FACTORS = [pow(0x9E3779B1, 2**lane + lane, 2**31) for lane in range(LANES)]


def _load_string(context: Any, builder: Any, array_type: Any, array: Any, *span: Any) -> Any:
    """Load each code point of ``span = (start, length)`` plus one, and zeros after its end."""
    pointer = builder.gep(context.make_array(array_type)(context, builder, array).data, [span[0]])
    codes = builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)
    code_points = builder.and_(codes, _VECTOR([CODE_POINT_MASK] * LANES))
    lengths = emit_broadcast(builder, builder.trunc(span[1], _INT), LANES)
    mask = builder.icmp_signed("<", _VECTOR(list(range(LANES))), lengths)
    return builder.select(mask, builder.add(code_points, _VECTOR([1] * LANES)), _VECTOR(None))


def _reduce_vector(builder: Any, operation: str, vector: Any) -> Any:
    name = f"llvm.vector.reduce.{operation}.v{LANES}i32"
    function = builder.module.declare_intrinsic(name, (), ir.FunctionType(_INT, [_VECTOR]))
    return builder.call(function, [vector])


@intrinsic
def _hash_vector(typing_context: Any, codes: Any, start: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _load_string(context, builder, codes, *arguments)
        return _reduce_vector(builder, "add", builder.mul(vector, _VECTOR(_FACTORS)))

    return types.uint32(codes, types.intp, types.intp), generate


@intrinsic
def _xor_vectors(typing_context: Any, left: Any, i: Any, right: Any, j: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _load_string(context, builder, left, arguments[0], arguments[1], arguments[4])
        second = _load_string(context, builder, right, *arguments[2:])
        return _reduce_vector(builder, "or", builder.xor(first, second))

    return types.uint32(left, types.intp, right, types.intp, types.intp), generate


@inline_kernel
def hash_string(codes: np.ndarray, start: int, length: int) -> np.uint64:
    digest = uint64(0)
    while True:
        digest = (digest + uint64(_hash_vector(codes, start, length))) * uint64(0x9E3779B97F4A7C15)
        if length <= LANES:
            return digest
        start, length = start + LANES, length - LANES


@inline_kernel
def _is_equal(left: np.ndarray, i: int, right: np.ndarray, j: int, length: int) -> bool:
    """Compare ``length`` code points from ``left[i]`` and ``right[j]``, ignoring flags."""
    while not _xor_vectors(left, i, right, j, length):
        if length <= LANES:
            return True
        i, j, length = i + LANES, j + LANES, length - LANES
    return False


@inline_kernel
def get_home_slot(slots: np.ndarray, digest: np.uint64) -> np.uint64:
    return (digest >> uint64(36)) & uint64(len(slots) - 1)


@inline_kernel
def get_length(table: StringTable, string_id: int) -> int:
    return table[2][uint64(string_id + 1)] - table[2][uint64(string_id)]


@inline_kernel
def probe_table(
    table: StringTable, codes: np.ndarray, start: int, length: int, digest: np.uint64
) -> tuple[int, np.uint64, np.int64]:
    """Return the id (0 if absent), slot and tag of the key ``codes[start : start + length]``."""
    slots, pool, offsets = table
    tag = np.int64(digest >> uint64(8)) & 0xFFFFFF00 | min(length, _MAX_TAG_LENGTH)
    slot = get_home_slot(slots, digest)
    entry = slots[slot]  # Read once, since another thread may fill an empty slot.
    while entry:
        if entry & 0xFFFFFFFF == tag:
            has_length = length < _MAX_TAG_LENGTH or get_length(table, entry >> 32) == length
            if has_length and _is_equal(pool, offsets[uint64(entry >> 32)], codes, start, length):
                break
        slot = (slot + uint64(1)) & uint64(len(slots) - 1)
        entry = slots[slot]
    return entry >> 32, slot, tag


@inline_kernel
def find_string(table: StringTable, codes: np.ndarray, start: int, length: int) -> int:
    return probe_table(table, codes, start, length, hash_string(codes, start, length))[0]


@kernel
def add_strings(table: StringTable, ids: np.ndarray, as_prefixes: bool) -> None:
    """Insert the strings with these int64 ``ids``, or their prefixes. Existing keys are kept."""
    slots, pool, offsets = table
    for string_id in ids:
        start, length = offsets[string_id], get_length(table, string_id)
        shortest, longest = (1, min(length, MAX_PREFIX_LENGTH)) if as_prefixes else (length, length)
        for size in range(shortest, longest + 1):
            _, slot, tag = probe_table(table, pool, start, size, hash_string(pool, start, size))
            slots[slot] = slots[slot] or string_id << 32 | tag


@kernel
def match_longest(
    table: StringTable, codes: np.ndarray, start: int, stop: int, flag: int
) -> tuple[int, int]:
    """Return the id and length of the longest string at ``start`` with ``flag``, or ``(0, 1)``."""
    match = 0, 1
    for length in range(1, min(stop - start, MAX_PREFIX_LENGTH) + 1):
        string_id = find_string(table, codes, start, length)
        if not string_id:
            break
        has_flag = not flag or table[1][table[2][string_id]] & flag
        if has_flag and get_length(table, string_id) == length:
            match = string_id, length
    return match


@kernel
def factorize_spans(
    codes: np.ndarray,  # (n_codes,) int32
    spans: np.ndarray,  # (n_spans, 2) int32
    flag: int,  # Strings whose first codes differ in this flag are not equal.
    slots: np.ndarray,  # (a power of two,) int32 zeros: a hash table of 1-based rows of unique
    unique: np.ndarray,  # Output (n_unique, 2) int32: the first span of each unique string
    inverse: np.ndarray,  # Output (n_spans,) int32: each span's row of unique
) -> int:
    n_unique = 0
    for span in range(len(spans)):
        start, length = spans[span, 0], spans[span, 1] - spans[span, 0]
        slot = get_home_slot(slots, hash_string(codes, start, length))
        while slots[slot]:
            row = uint64(slots[slot] - 1)
            other, other_stop = unique[row, 0], unique[row, 1]
            is_similar = other_stop - other == length and not (codes[other] ^ codes[start]) & flag
            if is_similar and _is_equal(codes, other, codes, start, length):
                break
            slot = (slot + uint64(1)) & uint64(len(slots) - 1)
        if not slots[slot]:
            unique[n_unique, 0], unique[n_unique, 1] = start, start + length
            n_unique += 1
            slots[slot] = n_unique
        inverse[span] = slots[slot] - 1
    return n_unique
