"""Exact rational arithmetic on arrays, and the constants of rounding error analysis."""

import math
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any

import numpy as np

from ..errors import InputError
from ..runtime.arrays import Exact, Floats

ROUNDOFF = 2.0**-52
"""Twice the largest relative error of one float64 operation, so first-order bounds are safe."""
UNDERFLOW = 1e-300
"""More than the absolute error that underflow can add to a sum of products."""


def to_exact_number(value: Any, description: str) -> int | Fraction:
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, Rational):
        return Fraction(value)
    if not isinstance(value, float | np.floating | Decimal):
        raise InputError(f"{description} must be numbers, but one is {value!r}")
    if not math.isfinite(value):
        raise InputError(
            f"{description} must be finite, but one is {'NaN' if value != value else value}"
        )
    return Fraction(*value.as_integer_ratio())


def to_exact_array(values: Any, description: str) -> Floats | Exact:
    """Return float64 numbers where that loses nothing, and integers and Fractions otherwise."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(
            f"{description} have the wrong shape: their rows differ in length"
        ) from None
    # NumPy rounds a large integer that shares a list with a float, so size decides, not dtype.
    if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        floats = array.astype(np.float64)
        if np.abs(floats).max(initial=0) < 2**53:
            return floats
    source = np.asarray(values, dtype=object)
    numbers: list[Any] = [to_exact_number(value, description) for value in source.flat]
    exact = np.array(numbers, dtype=object).reshape(source.shape)
    lossless = all(abs(number) < 1e300 and float(number) == number for number in numbers)
    return exact.astype(np.float64) if lossless else exact


def to_fractions(array: Floats | Exact) -> Exact:
    fractions = [Fraction(number) for number in array.ravel().tolist()]
    return np.array(fractions, dtype=object).reshape(array.shape)


def find_common_denominator(array: Floats | Exact) -> int:
    """Return the least positive integer whose product with every number is an integer."""
    if array.dtype == object:
        return math.lcm(*{number.as_integer_ratio()[1] for number in array.ravel().tolist()})
    mantissa, exponent = np.frexp(np.asarray(array[array != 0], np.float64))
    digits = np.ldexp(mantissa, 53).astype(np.int64)
    lowest_bit = exponent - 54 + np.frexp(digits & -digits)[1]
    return 1 << -int(lowest_bit.min(initial=0))


def scale_to_integers(array: Floats | Exact, scale: int) -> Exact:
    """Return `array * scale` as Python integers. `scale` must clear every denominator."""
    ratios = (number.as_integer_ratio() for number in array.ravel().tolist())
    integers = [numerator * (scale // denominator) for numerator, denominator in ratios]
    return np.array(integers, dtype=object).reshape(array.shape)
