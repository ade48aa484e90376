"""A `FeasibleSet`, packed for the kernels.

Each constraint is a tape of operations in post-order. A constraint that the kernels cannot
evaluate exactly is omitted, which relaxes the set: the caller checks each solution.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from ....models.constraints.expressions import BinaryOperation, Constant, Variable
from ....models.constraints.feasible_set import DerivedColumn, FeasibleSet
from ....models.constraints.formulas import Comparison, Conjunction
from ....runtime.arrays import Bools
from ....runtime.jit.struct import (
    FloatVector,
    IntMatrix,
    IntVector,
    Record,
    RecordMatrix,
    RecordVector,
    Struct,
)

MAX_BOXES = 256


class Opcode(IntEnum):
    CONSTANT = 0
    VARIABLE = 1
    TABLE = 2
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    AT_LEAST = 7
    GREATER = 8
    AND = 9
    OR = 10
    DEFINE = 11
    """The variable `right` equals the expression `left`."""


_ARITHMETIC = {"+": Opcode.ADD, "-": Opcode.SUBTRACT, "*": Opcode.MULTIPLY, "/": Opcode.DIVIDE}


class Interval(Record):
    """The values `low <= value <= high`, and the missing value if `missing`."""

    low: float
    high: float
    missing: int


class Operation(Record):
    opcode: int
    left: int
    right: int
    """The operands' indices. A leaf has its variable in `left` and its table's start in `right`."""
    is_float32: int
    low: float
    high: float
    missing: int
    """The range of the result. A formula's range is within [0, 1]."""
    is_required: int
    """Whether the range was narrowed to what a feasible point requires."""


class PackedConstraints(Struct):
    """A variable is a feature that occurs in a constraint. A box has an `Interval` for each."""

    operations: RecordVector[Operation]
    start: IntVector
    """Constraint `c` has the operations `start[c]:start[c + 1]`."""
    tables: FloatVector
    features: IntVector
    definition: IntVector
    """Per variable, the constraint that derives it, or -1."""
    involves: IntMatrix
    """Per constraint and variable, whether it occurs there or is a source of one that does."""
    variable_index: IntVector
    """Per feature, or -1. The vectors below are per feature too."""
    integral: IntVector
    step_numerators: FloatVector
    step_denominators: FloatVector
    step_widths: IntVector
    step_reference: FloatVector
    anchor: FloatVector
    boxes: RecordMatrix[Interval]
    bounds: FloatVector
    """A stack of boxes, and a lower bound on the distance in each."""
    corner: RecordVector[Interval]
    values: FloatVector
    """Per variable, its value in the latest solution."""
    violated: int
    """The constraint that failed last."""
    work: int

    def __init__(self, feasible_set: FeasibleSet, integral: Bools) -> None:
        super().__init__()
        n, steps = len(integral), feasible_set.steps
        parts: list[Any] = [*feasible_set.derived, *feasible_set.formulas]
        parts = [part for part in parts if _is_supported(part)]
        features = [feasible_set.list_sources(_list_features(part)) for part in parts]
        self.features = np.array(sorted(set().union(*features)), np.int64)
        count = len(self.features)
        self.variable_index, self.definition = np.full(n, -1), np.full(count, -1)
        self.variable_index[self.features] = np.arange(count)
        self.involves = np.zeros((len(parts), count), np.int64)
        self._rows: list[tuple[Any, ...]] = []
        self._entries: list[float] = []
        start = [0]
        for index, part in enumerate(parts):
            start.append(self._append_operations(part) + 1)
            self.involves[index, self.variable_index[features[index]]] = 1
            if isinstance(part, DerivedColumn):
                self.definition[self.variable_index[part.feature]] = index
        self.operations, self.start = np.array(self._rows, Operation.dtype), np.array(start)
        self.tables, self.integral = np.array(self._entries, float), integral.astype(np.int64)
        self.step_numerators, self.anchor = np.zeros((2, n))
        if steps is not None:
            self.step_numerators = np.where(steps.widths == 2, 0.0, steps.numerators)
            self.step_denominators = np.array(steps.denominators, float)
            self.step_widths = np.array(steps.widths, np.int64)
            self.step_reference = np.array(steps.reference, float)
        self.boxes, self.bounds = np.empty((MAX_BOXES, count), Interval.dtype), np.empty(MAX_BOXES)
        self.corner, self.values = np.empty(count, Interval.dtype), np.empty(count)

    def _append_operations(self, part: Any) -> int:
        """Append the operations of an expression, formula or derived column; return the last."""
        append = self._append_operations
        match part:
            case Constant():
                return self._append_operation(Opcode.CONSTANT, 0, 0, value=part.value)
            case Variable(table=None):
                variable = self.variable_index[part.feature]
                return self._append_operation(Opcode.VARIABLE, variable, 0, part.width)
            case Variable():
                variable, offset = self.variable_index[part.feature], len(self._entries)
                self._entries.extend(np.ravel(part.table))  # type: ignore[arg-type]
                return self._append_operation(Opcode.TABLE, variable, offset)
            case BinaryOperation():
                opcode = _ARITHMETIC[part.symbol]
                return self._append_operation(
                    opcode, append(part.left), append(part.right), part.width
                )
            case Comparison():
                opcode = Opcode.GREATER if part.strict else Opcode.AT_LEAST
                return self._append_operation(opcode, append(part.left), append(part.right))
            case DerivedColumn():
                variable = self.variable_index[part.feature]
                return self._append_operation(Opcode.DEFINE, append(part.expression), variable)
        is_conjunction = isinstance(part, Conjunction)
        opcode = Opcode.AND if is_conjunction else Opcode.OR
        last = self._append_operation(Opcode.CONSTANT, 0, 0, value=is_conjunction)
        for operand in part.parts:
            last = self._append_operation(opcode, last, append(operand))
        return last

    def _append_operation(
        self, opcode: Opcode, left: int, right: int, width: int = 8, value: float = 0.0
    ) -> int:
        if opcode is Opcode.CONSTANT:  # narrowing overwrites the range, so it is reloaded
            right = len(self._entries)
            self._entries.append(value)
        self._rows.append((opcode, left, right, width == 4, 0, 0, 0, 0))
        return len(self._rows) - 1


def _list_variables(part: Any) -> tuple[Variable, ...]:
    variables: tuple[Variable, ...] = getattr(part, "expression", part).variables
    return variables


def _list_features(part: Any) -> list[int]:
    defined = [part.feature] if isinstance(part, DerivedColumn) else []
    return defined + [variable.feature for variable in _list_variables(part)]


def _is_supported(part: Any) -> bool:
    """Kernels have no float16, and no missing value among a feature's labels."""
    return not any(
        variable.width == 2 or (variable.table is not None and np.isnan(variable.table).any())
        for variable in _list_variables(part)
    )


def pack_constraints(feasible_set: FeasibleSet | None, integral: Bools) -> PackedConstraints | None:
    return None if feasible_set is None else PackedConstraints(feasible_set, integral)
