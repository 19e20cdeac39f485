"""SIMD vectors of float32 as numba intrinsics, in portable LLVM IR.

They stay in registers, whereas numba writes an array to memory after every operation.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from sk_textcnn.kernels.jit import inline_kernel

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

LINE_SIZE = 16  # The number of floats in a cache line.
MAX_VECTOR_SIZE = 4 * LINE_SIZE
VECTOR_SIZE = MAX_VECTOR_SIZE if "+avx512f" in _FEATURES else LINE_SIZE  # Seven fit in registers.

_INT = ir.IntType(32)


def allocate_aligned(n_rows: int, width: int, dtype: type = np.float32) -> np.ndarray:
    """Allocate a 32-bit matrix at a cache line boundary, padded for vector loads past its end."""
    buffer: np.ndarray = np.empty(n_rows * width + LINE_SIZE + MAX_VECTOR_SIZE, dtype)
    start = -buffer.__array_interface__["data"][0] // buffer.itemsize % LINE_SIZE
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


def copy_aligned(matrix: np.ndarray) -> np.ndarray:
    copy = allocate_aligned(*np.atleast_2d(matrix).shape)
    copy[:] = matrix
    return copy.reshape(matrix.shape)


class _Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"vector({width})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: _Vector) -> None:
        super().__init__(manager, type_, ir.VectorType(ir.FloatType(), type_.width))


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Return a pointer to ``matrix[row, column]``, from the first three ``arguments``."""
    type_ = signature.args[0]
    matrix = context.make_array(type_)(context, builder, arguments[0])
    first = cgutils.get_item_pointer(context, builder, type_, matrix, arguments[1 : 1 + type_.ndim])
    return builder.bitcast(first, pointee.as_pointer())


def emit_broadcast(builder: Any, value: Any, width: int) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT, width)(None))


@intrinsic(prefer_literal=True)
def broadcast(typing_context: Any, value: Any, width: Any) -> Any:
    """Copy the 32 bits of ``value``, a float or an integer, to ``width`` lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.FloatType())
        return emit_broadcast(builder, bits, width.literal_value)

    type_ = types.int32 if isinstance(value, types.Integer) else types.float32
    return _Vector(width.literal_value)(type_, width), generate


@intrinsic(prefer_literal=True)
def load(typing_context: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    """Load ``matrix[row, column : column + width]`` from a C-contiguous matrix."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_emit_pointer(context, builder, signature, arguments, vector), align=4)

    return _Vector(width.literal_value)(matrix, types.intp, types.intp, width), generate


@intrinsic(prefer_literal=True)
def load_address(typing_context: Any, address: Any, width: Any) -> Any:
    """Load from a raw address, so that one loop can read several matrices."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=4)

    return _Vector(width.literal_value)(types.intp, width), generate


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, column: Any, lanes: Any, limit: Any) -> Any:
    """Store at most ``limit`` lanes, starting at ``matrix[row, column]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *_, values, n_stored = arguments
        pointer = _emit_pointer(context, builder, signature, arguments, values.type)
        fits = builder.icmp_signed(">=", n_stored, n_stored.type(lanes.width))
        with builder.if_else(fits, likely=True) as (full_store, partial_store):
            with full_store:
                builder.store(values, pointer, align=4)
            with partial_store:
                buffer = cgutils.alloca_once(builder, values.type)
                builder.store(values, buffer)
                cgutils.raw_memcpy(builder, pointer, buffer, n_stored, 4)

    return types.void(matrix, types.intp, types.intp, lanes, types.intp), generate


@intrinsic
def get_lane(typing_context: Any, lanes: Any, index: Any) -> Any:
    signature = types.float32(lanes, types.intp)
    return signature, lambda _, builder, __, arguments: builder.extract_element(*arguments)


@intrinsic
def add(typing_context: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, arguments: builder.fadd(*arguments)


@intrinsic
def add_scaled(typing_context: Any, total: Any, factor: Any, lanes: Any) -> Any:
    """``total + factor * lanes``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = emit_broadcast(builder, arguments[1], lanes.width)
        product = builder.fmul(factors, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return lanes(lanes, types.float32, lanes), generate


@intrinsic
def select_greater(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``np.where(left > right, then, otherwise)``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return then(left, right, then, otherwise), generate


def _emit_prefetch(builder: Any, address: Any) -> None:
    type_ = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], type_)
    read_access, locality, data_cache = _INT(0), _INT(2), _INT(1)
    builder.call(function, [address, read_access, locality, data_cache])


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
    """Prefetch the cache line of ``array[row, column]``, or of ``array[row]`` if it is 1-D."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_prefetch(
            builder, _emit_pointer(context, builder, signature, arguments, ir.IntType(8))
        )

    return types.void(array, types.intp, types.intp), generate


@intrinsic
def prefetch_address(typing_context: Any, address: Any) -> Any:
    """Prefetch a raw address, which may be invalid."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()))

    return types.void(types.intp), generate


@inline_kernel
def prefetch_row(matrix: np.ndarray, row: int) -> None:
    for column in range(0, matrix.shape[1], LINE_SIZE):
        prefetch(matrix, row, column)


@inline_kernel
def add_row(target: np.ndarray, target_row: int, source: np.ndarray, source_row: int) -> None:
    n_vectorized = target.shape[1] // LINE_SIZE * LINE_SIZE
    for column in range(0, n_vectorized, LINE_SIZE):
        total = load(target, target_row, column, LINE_SIZE)
        total = add(total, load(source, source_row, column, LINE_SIZE))
        store(target, target_row, column, total, LINE_SIZE)
    for column in range(n_vectorized, target.shape[1]):
        target[target_row, column] += source[source_row, column]


@intrinsic
def _count_in_line(typing_context: Any, codes: Any, start: Any, flag: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(_INT, LINE_SIZE)
        values = builder.load(_emit_pointer(context, builder, signature, arguments, line), align=4)
        flags = builder.and_(values, emit_broadcast(builder, arguments[2], LINE_SIZE))
        is_unflagged = builder.icmp_signed("==", flags, line(None))
        bits = builder.bitcast(is_unflagged, ir.IntType(LINE_SIZE))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return types.uint64(codes, types.intp, types.int32), generate


@inline_kernel
def count_flagged(codes: np.ndarray, start: np.uint64, flag: int) -> np.uint64:
    """Count consecutive codes with ``flag`` from ``start``. ``codes`` needs a line of padding."""
    total = count = _count_in_line(codes, start, flag)
    while count == LINE_SIZE:
        count = _count_in_line(codes, start + total, flag)
        total += count
    return total
