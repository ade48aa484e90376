"""HC4 propagation on a box: forward interval evaluation, then backward projection.

The forward pass rounds as the constraint's own evaluation does, so it is exact on a single point.
The backward pass rounds outward.
"""

from typing import Any

import numpy as np

from ....runtime.jit.inline import subroutine
from .packing import Opcode, PackedConstraints

type Box = Any
type IntervalRecord = Any

_MAX_ROUNDS = 4
_FLOAT32_EPSILON, _FLOAT64_EPSILON = 2.0**-23, 2.0**-52
_FLOAT32_TINY = 2.0**-149


@subroutine
def _round_to_width(value: float, is_float32: int) -> float:
    return float(np.float64(np.float32(value))) if is_float32 else value


@subroutine
def round_to_grid(constraints: PackedConstraints, feature: int, value: float, sign: float) -> float:
    """Return the first allowed value of `feature` at or beyond `value`, in the direction `sign`."""
    if constraints.integral[feature]:
        value = sign * np.ceil(sign * value) + 0.0
    numerator = constraints.step_numerators[feature]
    if numerator == 0:
        return value
    denominator = constraints.step_denominators[feature]
    is_float32 = int(constraints.step_widths[feature] == 4)
    count = np.rint(value * denominator / numerator)
    multiple = _round_to_width(count * numerator / denominator + 0.0, is_float32)
    if not sign * (multiple - value) >= 0:
        multiple = _round_to_width((count + sign) * numerator / denominator + 0.0, is_float32)
    if not sign * (multiple - value) >= 0:  # the floats are sparser than the multiples
        return value
    reference = constraints.step_reference[feature]
    return float(reference) if sign * value <= sign * reference < sign * multiple else multiple


@subroutine
def _narrow_variable(
    constraints: PackedConstraints, box: Box, variable: int, low: float, high: float
) -> bool:
    """Intersect a variable's numeric values with [low, high]. Return whether any were removed."""
    interval, feature = box[variable], constraints.features[variable]
    has_changed = (low > interval.low) | (high < interval.high)
    if low > interval.low:
        interval.low = round_to_grid(constraints, feature, low, 1.0)
    if high < interval.high:
        interval.high = round_to_grid(constraints, feature, high, -1.0)
    return bool(has_changed)


@subroutine
def _combine_intervals(
    opcode: int, a_low: float, a_high: float, b_low: float, b_high: float
) -> tuple[float, float]:
    """Bound the result of an arithmetic operation. A divisor is never 0."""
    if opcode == Opcode.ADD:
        p = q = a_low + b_low
        r = s = a_high + b_high
    elif opcode == Opcode.SUBTRACT:
        p = q = a_low - b_high
        r = s = a_high - b_low
    elif opcode == Opcode.MULTIPLY:
        p, q, r, s = a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high
    elif (b_low == 0) & (b_high == 0):
        return np.inf, -np.inf
    elif b_low < 0 < b_high:
        return -np.inf, np.inf
    else:
        b_low, b_high = b_low if b_low else 5e-324, b_high if b_high else -5e-324
        p, q, r, s = a_low / b_low, a_low / b_high, a_high / b_low, a_high / b_high
    if (p != p) | (q != q) | (r != r) | (s != s):
        return -np.inf, np.inf
    return min(min(p, q), min(r, s)), max(max(p, q), max(r, s))


@subroutine
def _widen_interval(low: float, high: float, is_float32: int) -> tuple[float, float]:
    """Widen a non-empty interval by one rounding error."""
    epsilon = _FLOAT32_EPSILON if is_float32 else _FLOAT64_EPSILON
    tiny = _FLOAT32_TINY if is_float32 else 1e-300
    return low - min(abs(low), 1e308) * epsilon - tiny, high + min(
        abs(high), 1e308
    ) * epsilon + tiny


@subroutine
def _evaluate_operation(constraints: PackedConstraints, box: Box, index: int) -> None:
    operation = constraints.operations[index]
    opcode, missing = operation.opcode, 0
    if opcode == Opcode.CONSTANT:
        low = high = constraints.tables[operation.right]
    elif opcode == Opcode.VARIABLE:
        interval = box[operation.left]
        low, high, missing = interval.low, interval.high, interval.missing
    elif opcode == Opcode.TABLE:
        low, high, interval = np.inf, -np.inf, box[operation.left]
        for code in range(np.int64(interval.low), np.int64(interval.high) + 1):
            entry = constraints.tables[operation.right + code]
            low, high = min(low, entry), max(high, entry)
    else:
        a, b = constraints.operations[operation.left], constraints.operations[operation.right]
        missing, is_empty = a.missing | b.missing, (a.low > a.high) | (b.low > b.high)
        if opcode == Opcode.AND:
            low, high = min(a.low, b.low), min(a.high, b.high)
        elif opcode == Opcode.OR:
            low, high = max(a.low, b.low), max(a.high, b.high)
        elif (opcode == Opcode.AT_LEAST) | (opcode == Opcode.GREATER):
            is_strict = opcode == Opcode.GREATER
            is_certain = a.low > b.high if is_strict else a.low >= b.high
            is_possible = a.high > b.low if is_strict else a.high >= b.low
            low, high = 1.0 * (is_certain | is_empty), 1.0 * (is_possible | (missing != 0))
        elif is_empty:
            low, high = np.inf, -np.inf
        else:
            low, high = _combine_intervals(opcode, a.low, a.high, b.low, b.high)
    operation.low = _round_to_width(low, operation.is_float32)
    operation.high = _round_to_width(high, operation.is_float32)
    operation.missing, operation.is_required = missing, 0


@subroutine
def _require_range(operation: IntervalRecord, low: float, high: float) -> None:
    if (low > operation.low) | (high < operation.high):
        operation.low, operation.high = max(operation.low, low), min(operation.high, high)
        operation.is_required = 1


@subroutine
def _require_result(
    operation: IntervalRecord, opcode: int, low: float, high: float, a: float, b: float
) -> None:
    """Narrow `operation` to the result of `opcode` on [low, high] and [a, b]."""
    if not ((opcode == Opcode.DIVIDE) & (low <= 0 <= high) & (a <= 0 <= b)):
        low, high = _combine_intervals(opcode, low, high, a, b)
        low, high = _widen_interval(low, high, np.int64(0))  # type: ignore[arg-type]
        _require_range(operation, low, high)


@subroutine
def _project_operation(constraints: PackedConstraints, box: Box, index: int) -> bool:
    """Narrow the operands to the required range. Return whether that changed `box`."""
    operation = constraints.operations[index]
    opcode, low, high = operation.opcode, operation.low, operation.high
    if opcode == Opcode.VARIABLE:
        if operation.is_float32:
            low, high = _widen_interval(low, high, operation.is_float32)
        return _narrow_variable(constraints, box, operation.left, low, high)
    if opcode == Opcode.TABLE:
        first, last, interval = np.inf, -np.inf, box[operation.left]
        for code in range(np.int64(interval.low), np.int64(interval.high) + 1):
            if low <= constraints.tables[operation.right + code] <= high:
                first, last = min(first, code), max(last, code)
        return _narrow_variable(constraints, box, operation.left, first, last)
    a, b = constraints.operations[operation.left], constraints.operations[operation.right]
    if (opcode == Opcode.AND) | (opcode == Opcode.OR):
        if (opcode == Opcode.AND) | (b.high == 0):
            _require_range(a, 1.0, 1.0)
        if (opcode == Opcode.AND) | (a.high == 0):
            _require_range(b, 1.0, 1.0)
    elif (opcode == Opcode.AT_LEAST) | (opcode == Opcode.GREATER):
        if not operation.missing:
            is_strict = opcode == Opcode.GREATER
            _require_range(a, np.nextafter(b.low, np.inf) if is_strict else b.low, np.inf)
            _require_range(b, -np.inf, np.nextafter(a.high, -np.inf) if is_strict else a.high)
    else:
        low, high = _widen_interval(low, high, operation.is_float32)
        a_low, a_high = a.low, a.high
        inverse = opcode + 1 if (opcode == Opcode.ADD) | (opcode == Opcode.MULTIPLY) else opcode - 1
        _require_result(a, inverse, low, high, b.low, b.high)
        if inverse > opcode:
            _require_result(b, inverse, low, high, a_low, a_high)
        else:
            _require_result(b, opcode, a_low, a_high, low, high)
    return False


@subroutine
def _revise_constraint(constraints: PackedConstraints, box: Box, constraint: int) -> int:
    """Return -1 if `box` violates `constraint` everywhere, else whether it was narrowed."""
    start, last = constraints.start[constraint], constraints.start[constraint + 1] - 1
    root, has_changed = constraints.operations[last], False
    is_definition = root.opcode == Opcode.DEFINE
    for index in range(start, last + 1 - is_definition):
        _evaluate_operation(constraints, box, index)
    if is_definition:
        derived, value = box[root.right], constraints.operations[root.left]
        derived.missing &= value.missing
        has_changed = _narrow_variable(constraints, box, root.right, value.low, value.high)
        if derived.missing:
            return int(has_changed)
        _require_range(value, derived.low, derived.high)
    else:
        _require_range(root, 1.0, 1.0)
    for index in range(last - is_definition, start - 1, -1):
        operation = constraints.operations[index]
        if is_definition & (operation.opcode == Opcode.VARIABLE):
            box[operation.left].missing = 0
        if operation.is_required | is_definition and operation.low > operation.high:
            return -1
        if operation.is_required:
            has_changed |= _project_operation(constraints, box, index)
            is_leaf = (operation.opcode == Opcode.VARIABLE) | (operation.opcode == Opcode.TABLE)
            if is_leaf and box[operation.left].low > box[operation.left].high:
                return -1
    return -1 if is_definition and box[root.right].low > box[root.right].high else int(has_changed)


@subroutine
def propagate_constraints(constraints: PackedConstraints, box: Box) -> bool:
    """Narrow `box` in place. If it has no feasible point, set `violated` and return `False`."""
    for _ in range(_MAX_ROUNDS):
        constraints.work += 4 * len(constraints.operations)
        has_changed = 0
        for constraint in range(len(constraints.involves)):
            result = _revise_constraint(constraints, box, constraint)
            if result < 0:
                constraints.violated = constraint
                return False
            has_changed |= result
        if not has_changed:
            break
    return True
