"""Binds an Explainer's `constraints` and `derived` arguments to a feature space and a row."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from ..errors import InputError, RowError
from ..models.constraints.feasible_set import DerivedColumn, FeasibleSet
from ..models.constraints.formulas import Formula, list_conjuncts
from ..models.features import FULL_PRECISION, FeatureSpace, Point, Region
from .expression_parser import ExpressionParser

_DERIVED_RELATIVE_TOLERANCE = 1e-5
"""A stored column may have been written with six significant digits."""


class ConstraintCompiler:
    def __init__(self, space: FeatureSpace, constraints: Any, derived: Any) -> None:
        """Parse both arguments, and widen `self.space` to the values of the derived columns."""
        constraints = [constraints] if isinstance(constraints, str) else constraints
        if not isinstance(constraints, Iterable | None) or isinstance(constraints, Mapping):
            raise InputError(f"constraints must be a list of strings, not {constraints!r}")
        if not isinstance(derived, Mapping | None):
            raise InputError(f"derived must map column names to expressions, not {derived!r}")
        self.constraints = () if constraints is None else tuple(constraints)
        self.derived = dict(derived or {})
        self.space = space
        self.feasible_set: FeasibleSet | None = None
        self._row_formulas: list[tuple[str, Formula]] = []
        self._delta_constraints: list[str] = []
        if self.constraints or self.derived:
            self._compile_constraints()

    def for_space(self, space: FeatureSpace) -> ConstraintCompiler:
        if space is self.space:
            return self
        return ConstraintCompiler(space, self.constraints, self.derived)

    def validate_row(self, point: Point) -> Point:
        """Check a row against the constraints, and return it with its derived columns exact."""
        if self.feasible_set is None:
            return point
        space, completed = self.space, self.feasible_set.recompute_derived(point)
        for name, text in self.derived.items():
            feature = space.get_index(name)
            actual, expected = point[feature], completed[feature]
            decimals = int(space.decimals[feature])
            is_exact = decimals == FULL_PRECISION or space.integral[feature]
            error = 0.0 if is_exact else 0.5000001 * 10.0**-decimals
            relative_error = 0.0 if space.integral[feature] else _DERIVED_RELATIVE_TOLERANCE
            if not np.isclose(expected, actual, relative_error, error, equal_nan=True):
                raise RowError(
                    f"the row has {name!r} = {actual}, but derived= defines it as {text}, "
                    f"which is {expected}"
                )
        for text, formula in self._row_formulas:
            if not formula.evaluate(completed):
                features = dict.fromkeys(variable.feature for variable in formula.variables)
                values = (
                    f"{space.names[f]} = {space.decode_value(f, point[f])!r}" for f in features
                )
                raise RowError(f"the row breaks the constraint {text!r}: {', '.join(values)}")
        return completed

    def bind_changes(self, point: Point) -> FeasibleSet | None:
        """Return the feasible set for changes from `point`, which includes `delta` constraints."""
        if not self._delta_constraints:
            return self.feasible_set
        parsers = (
            ExpressionParser(t, self.space, "constraint", point) for t in self._delta_constraints
        )
        formulas = [part for parser in parsers for part in list_conjuncts(parser.parse_formula())]
        base = self.feasible_set or FeasibleSet()
        return replace(base, formulas=(*base.formulas, *formulas))

    def _compile_constraints(self) -> None:
        for column in self._parse_derived():
            self.space = self._widen_domain(column)
        used_features: set[int] = set()
        for index, text in enumerate(self.constraints):
            parser = ExpressionParser(text, self.space, f"constraints[{index}]")
            formula = parser.parse_formula()
            used_features.update(variable.feature for variable in formula.variables)
            if parser.uses_delta:
                self._delta_constraints.append(text)
            else:
                self._row_formulas.append((text, formula))
        formulas = [part for _, formula in self._row_formulas for part in list_conjuncts(formula)]
        if formulas or self.derived:
            self.feasible_set = FeasibleSet(tuple(formulas), self._parse_derived())
            used_features.update(self.feasible_set.coupled_features.tolist())
        if used_features & self.space.ignored:
            self.space = replace(self.space, ignored=self.space.ignored - used_features)

    def _parse_derived(self) -> tuple[DerivedColumn, ...]:
        """Return the derived columns in dependency order."""
        space, columns = self.space, {}
        for name, text in self.derived.items():
            parser = ExpressionParser(text, space, f"derived[{name!r}]")
            feature = space.get_index(name)
            columns[feature] = DerivedColumn(feature, parser.parse_expression())
            if feature in space.labels:
                raise InputError(
                    f"derived[{name!r}] must be a numeric column, not a categorical one"
                )
            if parser.uses_delta or not columns[feature].expression.variables:
                raise InputError(f"derived[{name!r}] must be computed from columns, without delta")
        graph = {
            f: [v.feature for v in column.expression.variables] for f, column in columns.items()
        }
        try:
            return tuple(
                columns[f] for f in TopologicalSorter(graph).static_order() if f in columns
            )
        except CycleError as error:
            cycle = " -> ".join(repr(space.names[feature]) for feature in error.args[1])
            raise InputError(f"derived columns depend on each other in a cycle: {cycle}") from None

    def _widen_domain(self, column: DerivedColumn) -> FeatureSpace:
        """Return the space in which a derived column has every value of its expression."""
        space, feature, expression = self.space, column.feature, column.expression
        domain, name = space.domain, space.names[feature]
        low, high = expression.compute_bounds(domain)
        if not (math.isfinite(low) and math.isfinite(high)) or max(-low, high) > 1e30:
            raise InputError(
                f"derived[{name!r}] = {self.derived[name]} is unbounded on the domains; "
                "give its denominator a range without 0 in domains="
            )
        is_missing = any(variable.can_be_missing(domain) for variable in expression.variables)
        is_integer = bool(space.integral[feature] and expression.is_integer)
        low, high = np.fmin(low, domain.low[feature]), np.fmax(high, domain.high[feature])
        expected = low, high, is_missing or domain.missing[feature], is_integer
        arrays: list[Any] = [
            array.copy() for array in (domain.low, domain.high, domain.missing, space.integral)
        ]
        if feature not in space.declared and all(
            a[feature] == v for a, v in zip(arrays, expected, strict=True)
        ):
            return space
        for array, value in zip(arrays, expected, strict=True):
            array[feature] = value
        declared = space.declared - {feature}
        return replace(space, domain=Region(*arrays[:3]), integral=arrays[3], declared=declared)
