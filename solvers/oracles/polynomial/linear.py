"""Greedy algorithms for linear models. The margin is separable, so sorting by gain is optimal."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....errors import UnsupportedError
from ....models.exact import ROUNDOFF, UNDERFLOW, find_common_denominator, scale_to_integers
from ....models.features import Point, get_changed_mask
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Bools, Floats, Ints
from ....runtime.clock import Deadline
from ...contract import Outcome, Proof, ReasonOutcome, Stop
from ...oracle import Oracle
from ..search import open_search_oracle

_MAX_ENUMERATED_FEATURES = 32

type Numbers = NDArray[Any]
"""Floats, or Python integers on a common scale."""


@dataclass(frozen=True, slots=True)
class _SortedGains:
    """The features that can raise one margin, largest gain first, and their best values."""

    features: Ints
    values: Floats
    gains: Numbers
    margin: Any
    """At the anchor."""
    error_bound: float
    """A bound on the rounding error of a margin."""

    def count_required_changes(self, gains: Numbers) -> tuple[int, int]:
        """Return a lower and an upper bound on the gains needed for a positive margin."""
        margins = np.cumsum(np.concatenate([np.array([self.margin], gains.dtype), gains]))
        return int((margins < -self.error_bound).sum()), int((margins <= self.error_bound).sum())

    def apply_changes(self, anchor: Point, count: int) -> Point:
        point = anchor.copy()
        point[self.features[:count]] = self.values[:count]
        return point


class LinearOracle(Oracle):
    name, proof = "direct", Proof.EXACT
    has_minimal_witnesses = True

    def __init__(self, network: Network) -> None:
        self._network = network

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if question.budget is not None:
            _check_equal_costs(question)
        outcome = self._find_greedily(question, minimize=False)
        return self._fallback_oracle.find(question, deadline) if outcome is None else outcome

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        _check_equal_costs(question)
        return self._find_greedily(question, minimize=True)

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        if question.goal.n_disjuncts != 1:
            return None
        for exact in self._get_exactness_levels(question):
            row = self._compute_gains(question, 0, exact)
            # Free features by ascending gain. The one that makes the goal reachable stays fixed.
            min_count, sufficient_count = row.count_required_changes(row.gains[::-1])
            if min_count == sufficient_count > 0:
                fixed = np.zeros(len(question.anchor), bool)
                fixed[row.features[: len(row.features) + 1 - sufficient_count]] = True
                return ReasonOutcome(Stop.SOLVED, fixed, int(fixed.sum()))
        return None

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        # The caller's enumeration of feature sets avoids loading a kernel.
        single = question.costs is None and get_changed_mask(start, question.anchor).sum() == 1
        if single and question.region.free_mask.sum() <= _MAX_ENUMERATED_FEATURES:
            return None
        return self._fallback_oracle.closest(question, weights, start, deadline)

    @cached_property
    def _fallback_oracle(self) -> Oracle:
        """For margins within `rounding_tolerance`, where `goal.accepts` decides each point."""
        return open_search_oracle(self._network)

    @staticmethod
    def _get_exactness_levels(question: Question) -> tuple[bool, ...]:
        return (False,) if question.goal.rounding_tolerance else (False, True)

    def _find_greedily(self, question: Question, *, minimize: bool) -> Outcome | None:
        """Return a solution, optimal if `minimize`, or `None` if rounding error decides."""
        goal, anchor = question.goal, question.anchor
        max_changes = (
            len(anchor) if question.budget is None else question.budget // _get_unit_cost(question)
        )
        best = None
        for disjunct in range(goal.n_disjuncts):
            for exact in self._get_exactness_levels(question):
                row = self._compute_gains(question, disjunct, exact)
                min_count, sufficient_count = row.count_required_changes(row.gains)
                available_changes = min(max_changes, len(row.features))
                if min_count > available_changes:
                    break
                if min_count < sufficient_count and goal.accepts(
                    row.apply_changes(anchor, min_count)
                ):
                    sufficient_count = min_count
                if sufficient_count == min_count or (
                    sufficient_count <= available_changes and not minimize
                ):
                    best, max_changes = (
                        row.apply_changes(anchor, sufficient_count),
                        sufficient_count - 1,
                    )
                    break
            else:
                if minimize or best is None:
                    return None
        return Outcome(Stop.INFEASIBLE if best is None else Stop.SOLVED, best)

    def _compute_gains(self, question: Question, disjunct: int, exact: bool) -> _SortedGains:
        network, goal, anchor = self._network, question.goal, question.anchor
        cells, layer = network.cells, network.layers[0]
        rows = goal.get_rows(disjunct)
        if rows.stop - rows.start != 1:
            raise _make_knapsack_error("a target among several classes")
        goal_weights, offset = goal.weights[rows.start], goal.offsets[rows.start]
        feasible_cell_mask, low, high = cells.clip(question.region)
        anchor_cells = cells.locate(anchor)
        used = feasible_cell_mask & (network.value_column >= 0)
        # From a missing value, any value of a cell is as near as another.
        nearest = np.minimum(np.fmax(anchor[cells.feature], low), high)
        endpoints = np.where(used, [low, high, nearest], 0)
        if exact:
            weights, bias = layer.scaled_parameters
            step, scale = (
                find_common_denominator(endpoints),
                find_common_denominator(np.append(goal_weights, offset)),
            )
            scaled_goal_weights = scale_to_integers(goal_weights, scale)
            columns, scaled_endpoints = (
                np.append(weights @ scaled_goal_weights, 0),
                scale_to_integers(endpoints, step),
            )
            constant = (
                bias @ scaled_goal_weights + int(Fraction(offset) * scale) * layer.denominator
            )
            # All terms are doubled, so that adding or subtracting 1 breaks ties by strictness.
            flags = 2 * step * columns[network.flag_column]
            slopes = 2 * columns[network.value_column]
            constant = 2 * step * constant + (-1 if goal.strict[rows.start] else 1)
            error_bound = 0.0
        else:
            columns, scaled_endpoints = np.append(layer.weights @ goal_weights, 0), endpoints
            flags, slopes = columns[network.flag_column], columns[network.value_column]
            constant = layer.bias @ goal_weights + goal.tie_free_offsets[rows.start]
            sizes = np.append(layer.abs_weights @ np.abs(goal_weights), 0) + UNDERFLOW
            size = sizes[network.flag_column] @ feasible_cell_mask + sizes[
                network.value_column
            ] @ abs(endpoints).max(0)
            size += np.abs(layer.bias) @ np.abs(goal_weights) + abs(offset) + goal.grid
            error_bound = (
                goal.rounding_tolerance
                + 4 * size * (len(anchor) + len(goal_weights) + 3) * ROUNDOFF
                + UNDERFLOW
            )
        cell_indices = np.arange(len(cells))
        endpoint_index = np.where(slopes < 0, 0, np.where(slopes > 0, 1, 2))
        anchor_terms = (flags + slopes * scaled_endpoints[2])[anchor_cells]
        gains = (
            flags
            + slopes * scaled_endpoints[endpoint_index, cell_indices]
            - anchor_terms[cells.feature]
        )
        best = _select_best_cells(gains, feasible_cell_mask, cells.feature)
        values = np.where(used, endpoints[endpoint_index, cell_indices], nearest)
        margin = constant + anchor_terms.sum()
        return _SortedGains(cells.feature[best], values[best], gains[best], margin, error_bound)


def _select_best_cells(gains: Numbers, feasible_cell_mask: Bools, cell_features: Ints) -> Ints:
    """Return each feature's cell of largest positive gain, in descending order of gain."""
    improving_cells = np.flatnonzero(feasible_cell_mask & (gains > 0))
    ranked = improving_cells[np.argsort(-gains[improving_cells], kind="stable")]
    return ranked[np.sort(np.unique(cell_features[ranked], return_index=True)[1])]


def _get_unit_cost(question: Question) -> int:
    return 1 if question.costs is None else int(question.costs.max(initial=1))


def _check_equal_costs(question: Question) -> None:
    if question.costs is not None and (question.costs != _get_unit_cost(question)).any():
        raise _make_knapsack_error("unequal costs")


def _make_knapsack_error(description: str) -> UnsupportedError:
    return UnsupportedError(
        f"solver 'direct' cannot take {description} on a linear model (a knapsack problem); "
        "use 'auto', 'search', 'highs', 'sat' or 'pyomo:<name>'"
    )
