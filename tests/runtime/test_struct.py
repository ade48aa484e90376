import numpy as np
import pytest

from sufficit.runtime.arrays import Ints
from sufficit.runtime.jit.cache import kernel
from sufficit.runtime.jit.status import KernelStatus
from sufficit.runtime.jit.struct import FloatMatrix, Record, RecordVector, Struct, UInt8


class Entry(Record):
    flag: UInt8
    weight: float


class Child(Struct):
    indices: Ints


class Parent(Struct):
    total: float
    status: KernelStatus
    matrix: FloatMatrix
    entries: RecordVector[Entry]
    children: list[Child]


@kernel(_nrt=False)
def sum_entries(parent):
    for row in range(len(parent.matrix)):
        entry = parent.entries[row]
        parent.total += parent.matrix[row, parent.children[row].indices[0]] * entry.weight
        entry.flag = 1
    parent.status = KernelStatus.FOUND


def test_python_and_kernels_share_every_field_type():
    parent = Parent(total=0.5, matrix=np.arange(6.0).reshape(2, 3))
    parent.entries = np.array([(0, 10.0), (0, 100.0)], Entry.dtype)
    parent.children = [Child(indices=np.array([index])) for index in (2, 1)]
    sum_entries(parent)
    assert (parent.total, parent.status) == (420.5, KernelStatus.FOUND)
    assert parent.entries["flag"].all()


@pytest.mark.parametrize("value", [np.zeros(3), np.zeros((2, 3), int), np.zeros((2, 3)).T])
def test_array_with_wrong_layout_is_rejected(value):
    with pytest.raises(TypeError, match="matrix must be a C-contiguous array"):
        Parent(matrix=value)


def test_unknown_field_is_rejected():
    with pytest.raises(TypeError, match="no field 'totl'"):
        Parent(totl=1.0)
