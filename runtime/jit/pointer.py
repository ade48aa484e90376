"""Flat arrays as raw pointers, which carry their bounds in debug mode.

A pointer has no length, slices or negative indices. It compiles faster than a Numba array, and a
kernel can rebind a struct's pointer field to part of a larger buffer.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import types

from .compiler import DEBUG, intrinsic

_numba: Any = extending
_WORD = ir.IntType(64)


class _CheckedPointer(types.Type):
    """An address, followed by the start and end addresses of the array that it may access."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"checked_{dtype}*")


@_numba.register_model(_CheckedPointer)
class _CheckedPointerModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer_type: Any) -> None:
        address = manager.lookup(pointer_type.dtype).get_data_type().as_pointer()
        super().__init__(manager, pointer_type, ir.LiteralStructType([address, _WORD, _WORD]))


PointerType: Any = _CheckedPointer if DEBUG else types.CPointer


def _emit_checked_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    base, start, end = (builder.extract_value(values[0], member) for member in range(3))
    address = builder.gep(base, [values[1]])
    first_byte = builder.ptrtoint(address, _WORD)
    end_byte = builder.ptrtoint(builder.gep(address, [_WORD(1)]), _WORD)
    is_before = builder.icmp_signed("<", first_byte, start)
    with builder.if_then(builder.or_(is_before, builder.icmp_signed(">", end_byte, end))):
        message = f"index out of bounds in {context.fndesc.qualname}"
        context.call_conv.return_user_exc(builder, IndexError, (message,))
    return address


def _emit_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_emit_checked_address(context, builder, signature, values))


def _emit_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[2], _emit_checked_address(context, builder, signature, values))
    return context.get_dummy_value()


def _type_getitem(pointer: Any, index: Any) -> Any:
    return pointer.dtype(pointer, types.int64) if isinstance(pointer, _CheckedPointer) else None


def _type_setitem(pointer: Any, index: Any, value: Any) -> Any:
    is_checked = isinstance(pointer, _CheckedPointer)
    return types.none(pointer, types.int64, pointer.dtype) if is_checked else None


if DEBUG:
    _numba.type_callable(operator.getitem)(lambda _: _type_getitem)
    _numba.type_callable(operator.setitem)(lambda _: _type_setitem)
    _numba.lower_builtin(operator.getitem, _CheckedPointer, types.Integer)(_emit_getitem)
    _numba.lower_builtin(operator.setitem, _CheckedPointer, types.Integer, types.Any)(_emit_setitem)


def _emit_derived_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Offset `values[0]` by `values[1:]` elements, and cast it to the signature's return type."""
    pointer, result_type = values[0], context.get_value_type(signature.return_type)
    address = builder.extract_value(pointer, 0) if DEBUG else pointer
    address = builder.gep(address, values[1:]) if values[1:] else address
    if not DEBUG:
        return builder.bitcast(address, result_type)
    result = builder.insert_value(
        result_type(None), builder.bitcast(address, result_type.elements[0]), 0
    )
    for member in (1, 2):
        result = builder.insert_value(result, builder.extract_value(pointer, member), member)
    return result


def define_pointer_cast(element_type: Any) -> Any:
    """Return an intrinsic that reinterprets a pointer as one to `element_type`."""

    def cast_pointer(_: Any, pointer: Any) -> Any:
        return PointerType(element_type)(pointer), _emit_derived_pointer

    return intrinsic(cast_pointer)


as_floats = define_pointer_cast(types.float64)
as_ints = define_pointer_cast(types.int64)


@intrinsic
def offset_pointer(_: Any, pointer: Any, offset: Any) -> Any:
    """Return `pointer` advanced by `offset` elements."""
    return pointer(pointer, types.int64), _emit_derived_pointer
