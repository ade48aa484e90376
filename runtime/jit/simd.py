"""A SIMD vector of eight floats for kernels, independent of the processor's vector width.

Numba vectorises only long, simple loops, and a network's layers are short. Vectors support `+ -
* /`, negation and `abs`, and scalar operands are broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

from ..arrays import Floats
from .compiler import DEBUG, intrinsic
from .pointer import define_pointer_cast

LANES = 8
type SimdVector = Any
type SimdArray = Any
"""A pointer to SIMD vectors, whose memory comes from `allocate_aligned`."""

_numba: Any = extending
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)
_OFFSETS = ir.VectorType(ir.IntType(64), LANES)
_ALIGNMENT = ir.IntType(32)(8)
_cgutils: Any = cgutils


class _SimdType(types.Type):
    pass


simd_type: Any = _SimdType("lanes")


@_numba.register_model(_SimdType)
class _SimdModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def allocate_aligned(count: int) -> Floats:
    """Return at least `count` zeros, aligned and padded for SIMD access."""
    raw = np.zeros(pad_to_lanes(count) + LANES)
    offset = -raw.ctypes.data // raw.itemsize % LANES
    return raw[offset : offset + pad_to_lanes(count)]


def allocate_rows(row_count: int, length: int) -> Floats:
    """Return `row_count` aligned rows of zeros, each with at least `length` elements."""
    length = pad_to_lanes(length)
    return allocate_aligned(row_count * length).reshape(row_count, length)


def _broadcast_arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    vectors = []
    for numba_type, value in zip(signature.args, values, strict=True):
        if numba_type != simd_type:
            number = context.cast(builder, value, numba_type, types.float64)
            first_lane = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
            value = builder.shuffle_vector(first_lane, first_lane, _INDICES(None))
        vectors.append(value)
    return vectors


def _make_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_broadcast_arguments(context, builder, signature, values))

    return lower


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _make_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, a: Any) -> Any:
        for distance in (4, 2, 1):
            partners = _INDICES([lane ^ distance for lane in range(LANES)])
            a = combine(builder, a, builder.shuffle_vector(a, a, partners))
        return builder.extract_element(a, ir.IntType(32)(0))

    return _make_lowering(emit)


def _emit_abs(builder: Any, a: Any) -> Any:
    numba_type = ir.FunctionType(_VECTOR, [_VECTOR])
    fabs = _cgutils.get_or_insert_function(builder.module, numba_type, f"llvm.fabs.v{LANES}f64")
    return builder.call(fabs, [a])


def _define_unary(symbol: Any, emit: Callable[..., Any]) -> None:
    _numba.type_callable(symbol)(lambda _: lambda a: simd_type if a == simd_type else None)
    _numba.lower_builtin(symbol, _SimdType)(_make_lowering(emit))


def _define_binary(symbol: Any, instruction: str) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=("contract",))

    _numba.type_callable(symbol)(lambda _: lambda a, b: simd_type if simd_type in (a, b) else None)
    for argument_types in (
        (_SimdType, _SimdType),
        (_SimdType, types.Number),
        (types.Number, _SimdType),
    ):
        _numba.lower_builtin(symbol, *argument_types)(_make_lowering(emit))


_define_unary(operator.neg, lambda builder, a: builder.fneg(a))
_define_unary(abs, _emit_abs)
for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_binary(getattr(operator, _name), _instruction)
    _define_binary(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return simd_type(number), _make_lowering(lambda _, a: a)


@intrinsic
def simd_max(_: Any, a: Any, b: Any) -> Any:
    """Return the element-wise maximum, or `b` where either is NaN."""
    return simd_type(a, b), _make_lowering(_emit_max)


@intrinsic
def simd_min(_: Any, a: Any, b: Any) -> Any:
    """Return the element-wise minimum, or `b` where either is NaN."""
    return simd_type(a, b), _make_lowering(_emit_min)


@intrinsic
def select_positive(_: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", test, _VECTOR(None)), then, otherwise)

    return simd_type(test, then, otherwise), _make_lowering(emit)


@intrinsic
def any_positive(_: Any, a: Any) -> Any:
    def emit(builder: Any, a: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(">", a, _VECTOR(None)), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(a), _make_lowering(emit)


@intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    return types.float64(a), _make_reduction(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def reduce_max(_: Any, a: Any) -> Any:
    return types.float64(a), _make_reduction(_emit_max)


@intrinsic
def reduce_min(_: Any, a: Any) -> Any:
    return types.float64(a), _make_reduction(_emit_min)


as_simd = define_pointer_cast(simd_type)


def _emit_window(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """Return the address of `array[index]`, whether all lanes precede `end`, and their mask."""
    array, index, end = values[:3]
    array = context.make_array(signature.args[0])(context, builder, array)
    if DEBUG:
        is_negative = builder.icmp_signed("<", index, index.type(0))
        with builder.if_then(builder.or_(is_negative, builder.icmp_signed(">", end, array.nitems))):
            context.call_conv.return_user_exc(builder, IndexError, ("SIMD access out of bounds",))
    remaining = builder.sub(end, index)
    first_lane = builder.insert_element(_OFFSETS(None), remaining, ir.IntType(32)(0))
    all_lanes = builder.shuffle_vector(first_lane, first_lane, _INDICES(None))
    return (
        builder.bitcast(builder.gep(array.data, [index]), _VECTOR.as_pointer()),
        builder.icmp_signed(">=", remaining, remaining.type(LANES)),
        builder.icmp_signed("<", _OFFSETS(list(range(LANES))), all_lanes),
    )


def _emit_masked(builder: Any, action: str, result: Any, arguments: list[Any]) -> Any:
    numba_type = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{action}.v{LANES}f64.p0"
    return builder.call(
        _cgutils.get_or_insert_function(builder.module, numba_type, name), arguments
    )


@intrinsic
def load_masked(_: Any, array: Any, index: Any, end: Any) -> Any:
    """Return the vector at `array[index]`, with 0 for the elements from `end` on."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, is_full, mask = _emit_window(context, builder, signature, values)
        result = _cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(is_full, likely=True) as (full_block, partial_block):
            with full_block:
                builder.store(builder.load(address, align=8), result)
            with partial_block:
                arguments = [address, _ALIGNMENT, mask, _VECTOR(None)]
                builder.store(_emit_masked(builder, "load", _VECTOR, arguments), result)
        return builder.load(result)

    return simd_type(array, types.int64, types.int64), lower


@intrinsic
def store_masked(_: Any, array: Any, index: Any, end: Any, lanes: Any) -> Any:
    """Store `lanes` at `array[index]`, except for the elements from `end` on."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, is_full, mask = _emit_window(context, builder, signature, values)
        with builder.if_else(is_full, likely=True) as (full_block, partial_block):
            with full_block:
                builder.store(values[3], address, align=8)
            with partial_block:
                _emit_masked(
                    builder, "store", ir.VoidType(), [values[3], address, _ALIGNMENT, mask]
                )
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, lanes), lower


@intrinsic
def count_set_bits(_: Any, word: Any) -> Any:
    """Return the population count of a 64-bit word."""
    return types.int64(types.uint64), lambda _, builder, __, values: builder.ctpop(values[0])
