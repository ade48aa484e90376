"""Kernel state: classes with annotated fields that Python and kernels share."""

import hashlib
from annotationlib import get_annotations
from enum import IntEnum
from typing import Any, ClassVar, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import types
from numba.core.typing import templates
from numba.np import numpy_support
from numpy.typing import NDArray

from ..arrays import Bools, Floats, Ints
from .compiler import DEBUG
from .pointer import PointerType
from .simd import SimdArray, simd_type

type BoolVector = Bools
type IntVector = Ints
type IntMatrix = Ints
type FloatVector = Floats
type FloatMatrix = Floats
type FloatTensor = Floats
type WordVector = NDArray[np.uint64]
type WordMatrix = NDArray[np.uint64]
type RecordVector[R: Record] = Any
type RecordMatrix[R: Record] = Any
type Int32 = int
type UInt8 = int
type UInt32 = int
type UInt64 = int

_numba: Any = extending
_types: Any = types
_WORD = ir.IntType(64)
_FIELD_TYPES = {
    int: types.int64,
    float: types.float64,
    Ints: PointerType(types.int64),
    Floats: PointerType(types.float64),
    SimdArray: PointerType(simd_type),
    BoolVector: _types.boolean[::1],
    IntVector: _types.int64[::1],
    IntMatrix: _types.int64[:, ::1],
    FloatVector: _types.float64[::1],
    FloatMatrix: _types.float64[:, ::1],
    FloatTensor: _types.float64[:, :, ::1],
    WordVector: _types.uint64[::1],
    WordMatrix: _types.uint64[:, ::1],
}
_RECORD_DTYPES = {int: "i8", float: "f8", Int32: "i4", UInt8: "u1", UInt32: "u4", UInt64: "u8"}


class Record:
    """The element type of a `RecordVector` or `RecordMatrix`: scalar fields, as a NumPy dtype."""

    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        fields = [(name, _RECORD_DTYPES[kind]) for name, kind in get_annotations(cls).items()]
        cls.dtype = np.dtype(fields, align=True)


class Struct:
    """State that a kernel receives as one pointer. The annotation of a field gives its type:

    - `int`, `float` or an `IntEnum`: a scalar that both sides may write.
    - `Ints`, `Floats` or `SimdArray`: a flat pointer. Python does not see a kernel rebind it.
    - A vector, matrix or tensor type of this module: a Numba array, with shape and slices.
    - Another struct, or a `list` of them. Assign the list again after changing it.

    Arrays must be C-contiguous. Scalars start at 0.
    """

    _numba_type_: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        annotations = get_annotations(cls)
        fields = {name: _get_field_type(annotation) for name, annotation in annotations.items()}
        cls._numba_type_ = _StructType(cls.__name__, fields)
        for name, offset in cls._numba_type_.offsets.items():
            setattr(cls, name, _make_descriptor(name, offset, fields[name]))

    def __init__(self, **fields: Any) -> None:
        self._table = np.zeros(self._numba_type_.word_count, np.int64)
        self._ints, self._floats = self._table.data, self._table.view(np.float64).data
        self._address = self._table.ctypes.data
        for name, value in fields.items():
            if name not in self._numba_type_.fields:
                raise TypeError(f"{type(self).__name__} has no field {name!r}")
            setattr(self, name, value)


def _get_field_type(annotation: Any) -> Any:
    if origin := get_origin(annotation):
        [element] = get_args(annotation)
        if origin is list:
            return PointerType(element._numba_type_)
        dimensions = {RecordVector: 1, RecordMatrix: 2}[origin]
        return _types.Array(numba.from_dtype(element.dtype), dimensions, "C")
    if annotation in _FIELD_TYPES:
        return _FIELD_TYPES[annotation]
    if issubclass(annotation, IntEnum):
        return _types.IntEnumMember(annotation, types.int64)
    return annotation._numba_type_


def _make_descriptor(name: str, offset: int, field_type: Any) -> Any:
    if isinstance(field_type, types.Number | types.IntEnumMember):
        table = "_floats" if field_type == types.float64 else "_ints"
        return property(
            lambda struct: struct.__dict__[table][offset],
            lambda struct, value: struct.__dict__[table].__setitem__(offset, value),
        )
    return _Reference(name, offset, field_type)


class _Reference:
    """A field that stores an address. Without `__get__`, reads go to the instance dictionary."""

    def __init__(self, name: str, offset: int, field_type: Any) -> None:
        self._name, self._offset, self._type = name, offset, field_type
        element = getattr(field_type, "dtype", field_type)
        element = {simd_type: types.float64}.get(element, element)
        is_struct = isinstance(element, _StructType)
        self._dtype = np.dtype(np.int64) if is_struct else numpy_support.as_dtype(element)

    def __set__(self, struct: Struct, value: Any) -> None:
        struct.__dict__[self._name] = array = value
        if isinstance(value, Struct):
            struct._ints[self._offset] = value._address
            return
        if isinstance(value, list):
            array = np.array([element._address for element in value], np.int64)
            struct.__dict__[f"_{self._name}_addresses"] = array, tuple(value)
        is_shaped = isinstance(self._type, types.Array)
        has_layout = array.flags.c_contiguous and (not is_shaped or array.ndim == self._type.ndim)
        if array.dtype != self._dtype or not has_layout:
            raise TypeError(f"{self._name} must be a C-contiguous array of type {self._type}")
        address = array.ctypes.data
        if is_shaped:  # Numba's array layout, with no owner
            words = [0, 0, array.size, array.itemsize, address, *array.shape, *array.strides]
        else:
            words = [address, address, address + array.nbytes] if DEBUG else [address]
        struct._table[self._offset : self._offset + len(words)] = words


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields, self.offsets, self.word_count = fields, {}, 0
        for field, field_type in fields.items():
            self.offsets[field] = self.word_count
            if isinstance(field_type, types.Array):
                self.word_count += 5 + 2 * field_type.ndim
            else:
                self.word_count += 3 if DEBUG and isinstance(field_type, PointerType) else 1
        # The layout is in the name, so that code cached for another layout is never loaded.
        layout = hashlib.sha256(str(fields).encode()).hexdigest()[:12]
        super().__init__(f"{name}_{layout}")


@_numba.register_model(_StructType)
class _StructModel(_numba.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, struct_type: Any) -> None:
        super().__init__(manager, struct_type, _WORD.as_pointer())


@_numba.infer_getattr
class _FieldTemplate(templates.AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct_type: _StructType, name: str) -> Any:  # type: ignore[override]
        return struct_type.fields.get(name)


def _emit_address(context: Any, builder: Any, struct_type: Any, struct: Any, name: str) -> Any:
    word = builder.gep(struct, [_WORD(struct_type.offsets[name])])
    return builder.bitcast(word, context.get_value_type(struct_type.fields[name]).as_pointer())


def _emit_getattr(context: Any, builder: Any, struct_type: Any, struct: Any, name: str) -> Any:
    value = builder.load(_emit_address(context, builder, struct_type, struct, name))
    if isinstance(struct_type.fields[name], types.Array | _StructType):
        # Only Python assigns these fields, so LLVM may hoist the load out of loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _emit_setattr(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    struct_type, value_type = signature.args
    field_type = struct_type.fields[name]
    if isinstance(field_type, types.Array | _StructType):
        raise TypeError(f"a kernel cannot assign the array or struct field {name!r}")
    value = context.cast(builder, values[1], value_type, field_type)
    builder.store(value, _emit_address(context, builder, struct_type, values[0], name))


def _unbox_struct(struct_type: _StructType, struct: Any, call: Any) -> Any:
    address = call.pyapi.object_getattr_string(struct, "_address")
    pointer = call.builder.bitcast(call.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    call.pyapi.decref(address)
    return _numba.NativeValue(pointer)


_numba.lower_getattr_generic(_StructType)(_emit_getattr)
_numba.lower_setattr_generic(_StructType)(_emit_setattr)
_numba.unbox(_StructType)(_unbox_struct)
