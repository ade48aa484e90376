"""Batches of subdomains, and the maximum of a separable function over them under a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..models.cells import Cells
from ..models.exact import to_fractions
from ..models.features import Region
from ..models.question import Question
from ..runtime.arrays import Bools, Floats, Ints


class Subdomain(NamedTuple):
    """A box and fixed ReLU phases. A feature with `low > high` has no numeric value."""

    low: Floats
    high: Floats
    missing: Bools
    phases: tuple[tuple[int, bool], ...] = ()
    """Pairs of a neuron index and whether that neuron is active."""

    @classmethod
    def from_region(cls, region: Region) -> Subdomain:
        is_numeric = region.low <= region.high
        low, high = np.where(is_numeric, region.low, 1.0), np.where(is_numeric, region.high, 0.0)
        return cls(low, high, region.missing)

    def to_region(self) -> Region:
        ends = np.where(self.low <= self.high, [self.low, self.high], np.nan)
        return Region(ends[0], ends[1], self.missing)

    def split_feature(
        self, feature: int, threshold: float, *, is_integer: bool, is_continuum: bool
    ) -> tuple[Subdomain, Subdomain]:
        """Return the parts with `value <= threshold`, and with a larger or missing value."""
        low, high, missing = self.low.copy(), self.high.copy(), self.missing.copy()
        last = np.floor(threshold) if is_integer else threshold
        successor = last if is_continuum else np.nextafter(last, np.inf)
        low[feature] = max(low[feature], np.ceil(successor) if is_integer else successor)
        high[feature], missing[feature] = min(high[feature], last), False
        return self._replace(high=high, missing=missing), self._replace(low=low)

    def split_neuron(self, neuron: int) -> tuple[Subdomain, Subdomain]:
        inactive, active = ((*self.phases, (neuron, phase)) for phase in (False, True))
        return self._replace(phases=inactive), self._replace(phases=active)


@dataclass(frozen=True, eq=False)
class BoxBatch:
    """One row per subdomain, with the features that exceed the remaining budget fixed."""

    cells: Cells
    subdomains: Sequence[Subdomain]
    is_empty: Bools
    is_live: Bools
    """Whether each cell meets the box."""
    cell_low: Floats
    cell_high: Floats
    """The intersection with each cell, or 0 for a dead or missing cell."""
    nearest_points: Floats
    """A point of minimum cost in each box."""
    pending_costs: Floats | None
    """Each feature's cost if the box contains its anchor value, else 0. `None` without a budget."""
    remaining_budget: Floats

    @classmethod
    def from_subdomains(
        cls, cells: Cells, question: Question, subdomains: Sequence[Subdomain]
    ) -> BoxBatch:
        if question.constraints is not None:
            subdomains = [_propagate_constraints(question, part) for part in subdomains]
        low, high, missing = (np.array([part[i] for part in subdomains]) for i in range(3))
        anchor, is_numeric = question.anchor, low <= high
        is_empty = ~(is_numeric | missing).all(axis=1)
        has_anchor = _mark_anchor(anchor, low, high, missing)
        nearest = np.where(is_numeric, np.fmin(np.fmax(anchor, low), high), np.nan)
        nearest = np.where(has_anchor, anchor, nearest)
        pending_costs = None
        remaining: Any = np.zeros(len(low))
        if question.budget is not None:
            costs = _get_costs(question)
            remaining = question.budget - ~has_anchor @ costs
            is_empty |= remaining < 0
            is_fixed = has_anchor & (costs > remaining[:, None])
            low, high = np.where(is_fixed, anchor, low), np.where(is_fixed, anchor, high)
            missing = np.where(is_fixed, np.isnan(anchor), missing)
            pending_costs = np.where(has_anchor & ~is_fixed, costs, 0)
        cell_low = np.maximum(cells.low, low[:, cells.feature])
        cell_high = np.minimum(cells.high, high[:, cells.feature])
        has_values = cell_low <= cell_high
        is_live = has_values | (np.isnan(cells.low) & missing[:, cells.feature])
        is_empty |= ~np.logical_or.reduceat(is_live, cells.start[:-1], axis=1).all(axis=1)
        ends = np.where(has_values, cell_low, 0.0), np.where(has_values, cell_high, 0.0)
        return cls(cells, subdomains, is_empty, is_live, *ends, nearest, pending_costs, remaining)

    def to_exact(self) -> Any:
        """Return this batch with rational numbers, so that arithmetic on it does not round."""
        names = "cell_low", "cell_high", "pending_costs", "remaining_budget"
        arrays = {name: getattr(self, name) for name in names}
        exact: Any = {name: to_fractions(a) for name, a in arrays.items() if a is not None}
        return replace(self, **exact)

    def maximize_sum(self, cell_maxima: Any, anchor_values: Any) -> Any:
        """Bound a sum of one term per feature, for arrays of shape (batch, function, ...).

        `cell_maxima` has each term's maximum on each cell, and `anchor_values` its value at
        `nearest_points`. The budget is dualised with the multiplier of the fractional knapsack;
        any non-negative multiplier is sound.
        """
        maxima = cell_maxima
        if len(self.cells) > self.cells.n_features:
            maxima = np.where(self.is_live[:, None], cell_maxima, -np.inf)
            maxima = np.maximum.reduceat(maxima, self.cells.start[:-1], axis=2)
        if self.pending_costs is None:
            return maxima.sum(axis=2)
        costs, budget = self.pending_costs[:, None], self.remaining_budget[:, None, None]
        ratios = np.where(costs > 0, maxima - anchor_values, 0 * costs) / np.maximum(costs, 1)
        order: Ints = np.argsort(-ratios, axis=2)
        cumulative_costs = np.take_along_axis(
            np.broadcast_to(costs, ratios.shape), order, 2
        ).cumsum(axis=2)
        excluded = np.where(cumulative_costs > budget, np.take_along_axis(ratios, order, 2), 0)
        multiplier = excluded.max(axis=2, keepdims=True, initial=0)
        terms = np.maximum(maxima - multiplier * costs, anchor_values)
        return terms.sum(axis=2) + (multiplier * budget)[..., 0]


def _propagate_constraints(question: Question, subdomain: Subdomain) -> Subdomain:
    """Fix the features that the budget cannot change, and propagate the constraints."""
    constraints, anchor, region = question.constraints, question.anchor, subdomain.to_region()
    assert constraints is not None
    if not ((subdomain.low <= subdomain.high) | subdomain.missing).all():
        return subdomain
    if question.budget is not None:
        has_anchor, costs = _mark_anchor(anchor, *subdomain[:3]), _get_costs(question)
        region = region.fix_features(
            has_anchor & (costs > question.budget - ~has_anchor @ costs), anchor
        )
    tightened = constraints.tighten(region)
    if tightened is not None and not tightened.free_mask[constraints.coupled_features].any():
        # On a single assignment, evaluation decides the ties that intervals leave open.
        tightened = tightened if replace(constraints, steps=None).contains(tightened.low) else None
    if tightened is None:
        return Subdomain(np.ones(len(anchor)), np.zeros(len(anchor)), np.zeros(len(anchor), bool))
    return Subdomain.from_region(tightened)._replace(phases=subdomain.phases)


def _mark_anchor(anchor: Floats, low: Floats, high: Floats, missing: Bools) -> Bools:
    has_anchor: Bools = ((low <= anchor) & (anchor <= high)) | (missing & np.isnan(anchor))
    return has_anchor


def _get_costs(question: Question) -> Ints:
    return np.ones(len(question.anchor), np.int64) if question.costs is None else question.costs
