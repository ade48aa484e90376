"""The CNF encoding of constraints, derived columns and step sizes.

A comparison of integers becomes a pseudo-Boolean comparison. Any other condition is tabulated over
the values of its source features, if they are integers with few combinations. What remains is
approximated, and recorded in `approximated`.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ...models.constraints.feasible_set import DerivedColumn, FeasibleSet
from ...models.constraints.formulas import Comparison, Conjunction, Formula
from ...models.constraints.steps import StepSizes
from ...models.features import Point, Region
from ...runtime.arrays import Bools, Floats
from .arithmetic import PseudoBooleanSum
from .gates import FALSE, TRUE
from .inputs import CnfInputs

_MAX_TABLE_ROWS = 20_000
_MAX_INTEGER_RANGE = 2**40


def get_value_encoded_mask(constraints: FeasibleSet, region: Region, integral: Bools) -> Bools:
    """Return the constrained features for which `ConstraintCnf` needs one code per value."""
    mask = np.zeros(len(integral), bool)
    mask[constraints.coupled_features] = True
    if constraints.steps is not None:
        mask[constraints.steps.features] = True
    return mask & integral & (region.high - region.low <= _MAX_INTEGER_RANGE)


class ConstraintCnf:
    def __init__(self, inputs: CnfInputs, value_encoded_mask: Bools, anchor: Point) -> None:
        self._inputs, self._circuit, self._anchor = inputs, inputs.circuit, anchor
        region = inputs.region
        is_contiguous = region.high - region.low + 1 + region.missing == inputs.code_counts
        self._is_exact = (value_encoded_mask & is_contiguous) | ~(region.low < region.high)
        """The features whose code determines their value."""
        self._cache: dict[tuple[object, bool], int] = {}
        self.approximated: set[int] = set()
        """The features of the conditions that could not be encoded."""
        self.has_tolerance = False
        """Whether a comparison is encoded only up to its rounding error."""

    def encode(self, constraints: FeasibleSet, underapproximate: bool = False) -> int:
        """Return a literal that feasibility implies or, if `underapproximate`, that implies it."""
        conditions: list[tuple[Callable[[Any, FeasibleSet, bool], int], object]] = [
            *((self._encode_formula, formula) for formula in constraints.formulas),
            *((self._encode_derived, column) for column in constraints.derived),
            *((self._encode_steps, steps) for steps in filter(None, [constraints.steps])),
        ]
        for encode, part in conditions:
            if (part, underapproximate) not in self._cache:
                self._cache[part, underapproximate] = encode(part, constraints, underapproximate)
        return self._circuit.make_and(self._cache[part, underapproximate] for _, part in conditions)

    def _encode_formula(
        self, formula: Formula, constraints: FeasibleSet, underapproximate: bool
    ) -> int:
        if not isinstance(formula, Comparison):
            parts = [
                self._encode_formula(part, constraints, underapproximate) for part in formula.parts
            ]
            is_and = isinstance(formula, Conjunction)
            return self._circuit.make_and(parts) if is_and else self._circuit.make_or(parts)
        features = [variable.feature for variable in formula.variables]
        error = formula.compute_rounding_error(self._inputs.region)
        is_linear = self._is_exact[features].all() and math.isfinite(error)
        if is_linear and not error:
            return self._encode_comparison(formula, 0.0, formula.strict)
        if (
            literal := self._encode_by_table(
                features, constraints, self._to_literals(formula.evaluate)
            )
        ) is not None:
            return literal
        if is_linear:
            self.has_tolerance = True
            return self._encode_comparison(
                formula, error if underapproximate else -error, underapproximate
            )
        self.approximated.update(features)
        return FALSE if underapproximate else TRUE

    def _encode_comparison(self, comparison: Comparison, threshold: float, strict: bool) -> int:
        """Encode `left - right >= threshold`, or `>` if `strict`, or a missing operand."""
        inputs, form = self._inputs, comparison.linear_form
        terms: list[tuple[int, Fraction]] = [(TRUE, Fraction(form.constant) - Fraction(threshold))]
        missing = []
        for feature, coefficient in form.coefficients.items():
            if inputs.region.missing[feature]:
                missing.append(inputs.encode_code(feature, inputs.code_counts[feature] - 1))
            terms.append(
                (TRUE, Fraction(np.nan_to_num(inputs.region.low[feature])) * Fraction(coefficient))
            )
            for index, variable in enumerate(inputs.variables[feature]):
                weight = 1 << index if inputs.is_binary_encoded[feature] else 1
                terms.append((variable, weight * Fraction(coefficient)))
        for feature, table in form.tables.items():
            for code, value in enumerate(self._list_values(feature)):
                if math.isnan(entry := table[int(value)]):
                    missing.append(inputs.encode_code(feature, code))
                elif entry:
                    terms.append((inputs.encode_code(feature, code), Fraction(entry)))
        scale, total = math.lcm(*(weight.denominator for _, weight in terms)), PseudoBooleanSum()
        for literal, fraction in terms:
            total.add_literal(literal, int(fraction * scale))
        return self._circuit.make_or([self._circuit.encode_at_least(total, int(strict)), *missing])

    def _encode_derived(
        self, column: DerivedColumn, constraints: FeasibleSet, underapproximate: bool
    ) -> int:
        inputs, feature = self._inputs, column.feature
        operands = [feature, *(variable.feature for variable in column.expression.variables)]
        if column.expression.linear_form is not None and not inputs.region.missing[operands].any():
            equality = column.get_comparisons(bool(inputs.cells.integral[feature]))
            errors = [part.compute_rounding_error(inputs.region) for part in equality]
            if self._is_exact[operands].all() and not any(errors):
                return self._circuit.make_and(
                    self._encode_comparison(c, 0, False) for c in equality
                )

        def encode_codes(points: Floats) -> list[int]:
            values, region = points[:, feature], inputs.region
            inside = (region.low[feature] <= values) & (values <= region.high[feature])
            inside |= np.isnan(values) & region.missing[feature]
            codes = inputs.get_feature_codes(feature, np.where(inside, values, region.low[feature]))
            pairs = zip(codes.tolist(), inside, strict=True)
            return [inputs.encode_code(feature, code) if valid else FALSE for code, valid in pairs]

        if (literal := self._encode_by_table([feature], constraints, encode_codes)) is not None:
            return literal
        self.approximated.update(operands)
        return FALSE if underapproximate else TRUE

    def _encode_steps(
        self, steps: StepSizes, constraints: FeasibleSet, underapproximate: bool
    ) -> int:
        literals = []
        for index, feature in enumerate(steps.features.tolist()):

            def is_allowed(points: Floats, index: int = index) -> Bools:
                return ~steps.get_violation_mask(points)[:, index]

            literal = self._encode_by_table([feature], constraints, self._to_literals(is_allowed))
            self.approximated.update([feature] * (literal is None))
            literals.append(literal or (FALSE if underapproximate else TRUE))
        return self._circuit.make_and(literals)

    def _encode_by_table(
        self,
        features: Iterable[int],
        constraints: FeasibleSet,
        evaluate: Callable[[Floats], list[int]],
    ) -> int | None:
        """Encode "each combination of source values implies its literal from `evaluate`"."""
        inputs, derived = self._inputs, set(constraints.derived_features.tolist())
        sources = [f for f in constraints.list_sources(features) if f not in derived]
        sizes = [inputs.code_counts[feature] for feature in sources]
        if not self._is_exact[sources].all() or math.prod(sizes) > _MAX_TABLE_ROWS:
            return None
        points = np.tile(self._anchor, (math.prod(sizes), 1))
        points[:, sources] = list(product(*map(self._list_values, sources)))
        literals = evaluate(constraints.recompute_derived(points))
        for feature, size in zip(sources[::-1], sizes[::-1], strict=True):
            rows = (literals[start : start + size] for start in range(0, len(literals), size))
            literals = list(map(partial(self._encode_case_split, feature), rows))
        return literals[0]

    def _encode_case_split(self, feature: int, cases: list[int]) -> int:
        """Return the literal that equals `cases[code]`."""
        if len(set(cases)) == 1:
            return cases[0]
        circuit, encode_code = self._circuit, partial(self._inputs.encode_code, feature)
        clauses = ((-encode_code(code), case) for code, case in enumerate(cases) if case != TRUE)
        return circuit.make_and(map(circuit.make_or, clauses))

    def _list_values(self, feature: int) -> list[float]:
        """Return the value of each code."""
        region, count = self._inputs.region, self._inputs.code_counts[feature]
        values: list[float] = (region.low[feature] + np.arange(count)).tolist()
        return [*values[:-1], math.nan] if region.missing[feature] else values

    @staticmethod
    def _to_literals(predicate: Callable[[Floats], Bools]) -> Callable[[Floats], list[int]]:
        return lambda points: [TRUE if holds else FALSE for holds in predicate(points)]
