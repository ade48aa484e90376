"""One inequality of a VNN-LIB file, as a bound on an input or as a linear constraint."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.specification import FloatArithmetic, OutputConstraint
from ...runtime.clock import Deadline
from .declarations import SymbolTable
from .expressions import Expression, format_expression

MAX_NUMBER = 1e150
_MAX_DENOMINATOR_BITS = 4000
_NUMBER = re.compile(r"(?a)[-+]?(?:\d{1,400}(?:\.\d{0,800})?|\.\d{1,800})(?:[eE][-+]?0*\d{1,3})?")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ONE, _MINUS_ONE = Fraction(1), Fraction(-1)


class InputBound(NamedTuple):
    """`x >= value` or `-x >= value`, so that the greater of two bounds in a slot is tighter."""

    value: Decimal | Fraction
    strict: bool
    slot: int
    """Twice the index of the input, plus 1 for an upper bound."""
    negated_value: Decimal | Fraction
    outer: float
    """`value` rounded down."""
    inner: float
    """The least value for a witness."""


type Clause = tuple[InputBound | OutputConstraint, ...]
type _LinearForm = dict[int | None, Fraction]
"""Coefficients by variable, and the constant under `None`."""


def parse_inequality(
    greater: Expression, lesser: Expression, strict: bool, symbols: SymbolTable, deadline: Deadline
) -> list[Clause]:
    """Return `greater >= lesser`, or `>` if `strict`, in disjunctive normal form."""
    if isinstance(greater, str) and isinstance(lesser, str):
        # Nearly all comparisons have this form, and Decimal is much faster than Fraction.
        for name, number, is_upper in (greater, lesser, False), (lesser, greater, True):
            if (variable := symbols.find_variable(name)) and _NUMBER.fullmatch(number):
                index, limit = variable[0], _parse_number(number, variable[1])
                limit = limit.copy_negate() if is_upper else limit
                if index < 0:
                    return [(_make_bound(~index, is_upper, limit, strict, variable[1]),)]
                bound_terms = ((index, _MINUS_ONE if is_upper else _ONE),)
                return [(OutputConstraint(bound_terms, _check_number(-Fraction(limit)), strict),)]
    difference = "-", greater, lesser
    leaves = list(_iterate_leaves(difference))
    dtypes = {variable[1] for variable in map(symbols.find_variable, leaves) if variable}
    if len(dtypes) > 1:
        raise InputError(f"{format_expression(difference[1:])} mixes element types")
    dtype = next(iter(dtypes), None)
    linearizer = _Linearizer(symbols, dtype, deadline)
    form = linearizer.linearize_term(difference)
    constant = form.pop(None, Fraction())
    terms = tuple(sorted((index, factor) for index, factor in form.items() if index is not None))
    arithmetic = None
    if dtype is not None and len(leaves) > 2:
        arithmetic = linearizer.analyze_rounding(greater, lesser, strict, len(leaves))
    elif not terms:
        return [()] if constant > 0 or (constant == 0 and not strict) else []
    constraint = OutputConstraint(terms, constant, strict, arithmetic)
    if len(terms) != 1 or terms[0][0] >= 0:
        return [(constraint,)]
    index, factor = terms[0]
    value = _check_number(-constant / abs(factor))
    if arithmetic is None:
        return [(_make_bound(~index, factor < 0, value, strict, dtype),)]
    # The bound is relaxed by the rounding error, and the constraint decides within that.
    (error_index, error_factor), *other_terms = arithmetic.error_terms
    if other_terms or error_index != index or 2 * error_factor > abs(factor):
        return [(constraint,)]
    error = 2 * Fraction(error_factor * abs(value) + arithmetic.error_constant) / abs(factor)
    return [(_make_bound(~index, factor < 0, value - error, False, None), constraint)]


class _Linearizer(NamedTuple):
    symbols: SymbolTable
    dtype: np.dtype[Any] | None
    deadline: Deadline

    def linearize_term(
        self, term: Expression, sign: Callable[[Fraction], Any] = Fraction
    ) -> _LinearForm:
        """With `sign=abs`, return a bound on the magnitude of `term`, in which nothing cancels."""
        self.deadline.raise_if_expired()
        match term:
            case str() if variable := self.symbols.find_variable(term):
                return {variable[0]: _ONE}
            case str() if _NUMBER.fullmatch(term):
                return _add_forms([{None: sign(Fraction(_parse_number(term, self.dtype)))}])
            case str():
                raise InputError(
                    f"{format_expression(term)} is neither a declared variable nor a number"
                )
            case ["+", *operands] if operands:
                return _add_forms([self.linearize_term(operand, sign) for operand in operands])
            case ["-", operand]:
                return _scale_form(self.linearize_term(operand, sign), sign(_MINUS_ONE))
            case ["-", minuend, *subtrahends]:
                return self.linearize_term(("+", minuend, ("-", ("+", *subtrahends))), sign)
            case ["*", first_operand, *operands] if operands:
                product = self.linearize_term(first_operand, sign)
                for operand in operands:
                    forms = product, self.linearize_term(operand, sign)
                    product, factor = forms[::-1] if product.keys() <= {None} else forms
                    product = _scale_form(product, _get_constant(factor, term))
                return product
            case ["/", dividend, *divisors] if divisors:
                quotient = self.linearize_term(dividend, sign)
                for divisor in divisors:
                    if self.dtype is not None and not isinstance(divisor, str):
                        raise UnsupportedError(f"a {self.dtype} divisor must be a single number")
                    if not (value := _get_constant(self.linearize_term(divisor, sign), term)):
                        raise InputError(f"{format_expression(term)} divides by 0")
                    quotient = _scale_form(quotient, 1 / value)
                return quotient
        raise InputError(f"{format_expression(term)} is not a linear term")

    def analyze_rounding(
        self, greater: Expression, lesser: Expression, strict: bool, operation_count: int
    ) -> FloatArithmetic:
        if self.dtype is None or self.dtype.kind != "f":
            raise UnsupportedError(
                f"arithmetic in {self.dtype} can overflow; declare the variables as real"
            )
        precision = np.finfo(self.dtype)
        unit = math.expm1(operation_count * float(precision.eps))
        magnitudes = self.linearize_term(("+", greater, lesser), abs)
        underflow = operation_count * float(precision.tiny) * max([_ONE, *magnitudes.values()])
        return FloatArithmetic(
            partial(self._evaluate_comparison, greater, lesser, strict),
            tuple((i, unit * float(factor)) for i, factor in magnitudes.items() if i is not None),
            unit * float(magnitudes.get(None, 0)) + float(underflow),
        )

    def _evaluate_comparison(
        self, greater: Expression, lesser: Expression, strict: bool, lookup: Callable[[int], float]
    ) -> bool:
        def evaluate(term: Expression) -> Any:
            if isinstance(term, str):
                variable = self.symbols.find_variable(term)
                value = lookup(variable[0]) if variable else _parse_number(term, self.dtype)
                return np.asarray(float(value), self.dtype)
            operands = list(map(evaluate, term[1:]))
            if term[0] != "-":
                return reduce(_OPERATIONS[str(term[0])], operands)
            return operands[0] - reduce(operator.add, operands[1:]) if term[2:] else -operands[0]

        with np.errstate(all="ignore"):
            return bool((operator.gt if strict else operator.ge)(*map(evaluate, (greater, lesser))))


def _parse_number(text: str, dtype: np.dtype[Any] | None) -> Decimal:
    """Return the decimal itself or, for a floating-point `dtype`, the nearest value of that."""
    value = Decimal(text)
    if dtype is None or dtype.kind != "f":
        return value
    nearest = float(value)
    if abs(nearest) > float(np.finfo(dtype).max):
        raise InputError(f"{format_expression(text)} is outside the range of {dtype}")
    # Rounding to odd in float64 prevents double rounding.
    if dtype.itemsize < 8 and nearest != value and not nearest / math.ulp(nearest) % 2:
        nearest = math.nextafter(nearest, math.inf if nearest < value else -math.inf)
    return Decimal(float(dtype.type(nearest)))


def _make_bound(
    index: int, is_upper: bool, value: Decimal | Fraction, strict: bool, dtype: np.dtype[Any] | None
) -> InputBound:
    nearest = float(value)
    if strict and dtype is not None and dtype.kind == "f":
        nearest = float(np.nextafter(dtype.type(nearest), dtype.type(np.inf)))
        value, strict = Decimal(nearest), False
    outer = math.nextafter(nearest, -math.inf) if Decimal(nearest) > value else nearest
    inner = math.nextafter(nearest, math.inf) if strict else nearest
    negated_value = value.copy_negate() if isinstance(value, Decimal) else -value
    return InputBound(value, strict, 2 * index + is_upper, negated_value, outer, inner)


def _iterate_leaves(term: Expression) -> Iterator[str]:
    if isinstance(term, str):
        yield term
    else:
        for operand in term[1:]:
            yield from _iterate_leaves(operand)


def _get_constant(form: _LinearForm, term: Expression) -> Fraction:
    if not form.keys() <= {None}:
        raise UnsupportedError(f"{format_expression(term)} is not linear")
    return form.get(None, Fraction())


def _add_forms(forms: list[_LinearForm]) -> _LinearForm:
    total: _LinearForm = {}
    for index, factor in chain.from_iterable(form.items() for form in forms):
        total[index] = _check_number(total[index] + factor if index in total else factor)
    return {index: factor for index, factor in total.items() if factor}


def _scale_form(form: _LinearForm, scale: Fraction) -> _LinearForm:
    return {index: _check_number(factor * scale) for index, factor in form.items() if scale}


def _check_number(number: Fraction) -> Fraction:
    numerator, denominator = number.as_integer_ratio()
    if (
        denominator.bit_length() > _MAX_DENOMINATOR_BITS
        or abs(numerator) // denominator > MAX_NUMBER
    ):
        raise UnsupportedError(f"a number is too long, or larger than the limit of {MAX_NUMBER:g}")
    return number
