"""Batches of feature regions with change budgets: linear minimisation over them, and splitting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....bounds.batched.dual import NodeBatch
from ....models.network import ColumnEncoding
from ....models.question import Question
from ....runtime.arrays import Bools, Floats, Ints

_MIN_RELATIVE_WIDTH = 2.0**-40
_WIDTH_WEIGHT = 0.1
"""Makes every feature get split eventually, even where its coefficient is 0."""


def mark_wide(low: Floats, high: Floats) -> Bools:
    """Mark the intervals that exceed rounding error, unlike a decimal constant rounded outward."""
    return np.asarray(high - low > _MIN_RELATIVE_WIDTH * np.maximum(-low, high))


@dataclass(eq=False)
class Boxes(NodeBatch):
    """`low`, `high` and `missing` are as in `Region`, with the shape (feature, batch)."""

    question_index: Ints
    """The index of each box's question."""
    low: Floats
    high: Floats
    missing: Bools
    budget: Floats
    """What is left for the features with a positive `cost`; infinite if there is no budget."""
    cost: Floats
    """0 for a feature whose change is already charged to the budget."""
    is_open: Bools
    """Per disjunct."""

    @classmethod
    def from_questions(cls, questions: Sequence[Question], disjunct_count: int) -> Boxes:
        regions = [question.region for question in questions]
        ones = np.ones(len(regions[0].low))
        costs = [
            ones * (q.budget is not None) * (1 if q.costs is None else q.costs) for q in questions
        ]
        return cls(
            np.full(len(questions), -np.inf),
            np.arange(len(questions)),
            np.stack([region.low for region in regions], 1),
            np.stack([region.high for region in regions], 1),
            np.stack([region.missing for region in regions], 1),
            np.array([np.inf if q.budget is None else q.budget for q in questions], np.float64),
            np.stack(costs, 1),
            np.ones((disjunct_count, len(questions)), bool),
        )

    @property
    def free_mask(self) -> Bools:
        return np.asarray((self.low < self.high) | (self.missing & (self.low == self.high)))

    def fix_features(self, mask: Bools, values: Floats) -> None:
        self.low, self.high = np.where(mask, values, self.low), np.where(mask, values, self.high)
        self.missing = np.where(mask, np.isnan(values), self.missing)


class BoxGeometry:
    """The cells that a batch of boxes reaches. `anchors` has the shape (feature, batch)."""

    def __init__(self, core: ColumnEncoding, boxes: Boxes, anchors: Floats) -> None:
        self.core, self.boxes, self.anchors = core, boxes, anchors
        cells, self._starts = core.cells, core.cells.start[:-1]
        boxes.fix_features(boxes.cost > boxes.budget, anchors)
        self.has_budget = bool(((boxes.cost * boxes.free_mask).sum(0) > boxes.budget).any())
        self.low = np.maximum(cells.low[:, None], boxes.low[cells.feature])
        self.high = np.minimum(cells.high[:, None], boxes.high[cells.feature])
        is_missing = np.isnan(cells.low)[:, None] & boxes.missing[cells.feature]
        self.is_reachable = (self.low <= self.high) | is_missing
        self._cell_counts = np.add.reduceat(self.is_reachable, self._starts)
        self._ends = [np.where(self.low <= self.high, end, 0.0) for end in (self.low, self.high)]

    def bound_columns(self) -> tuple[Floats, Floats]:
        core = self.core
        if core.has_identity_encoding:
            return self.boxes.low, self.boxes.high
        is_certain = self.is_reachable & (self._cell_counts == 1)[core.cells.feature]
        lower, upper = np.zeros((2, core.n_columns + 1, len(self.boxes)))
        lower[core.flag_column], upper[core.flag_column] = is_certain, self.is_reachable
        low, high = self._ends
        lower[core.value_column] = np.where(is_certain, low, np.minimum(low, 0))
        upper[core.value_column] = np.where(is_certain, high, np.maximum(high, 0))
        return lower[:-1], upper[:-1]

    def minimize_rows(self, coefficients: Floats) -> Floats:
        """Bound the least of each row, for `coefficients` of shape (column, row, batch)."""
        minima = self._reduce_cells(np.minimum, self._minimize_cells(coefficients))
        if not self.has_budget:
            return np.asarray(minima.sum(0))
        losses = minima - self._evaluate_anchors(coefficients)
        return np.asarray((minima - losses * (1 - self._solve_knapsack(losses))).sum(0))

    def find_minimizers(self, coefficients: Floats) -> Floats:
        """Return a point of each box that is least for `coefficients` of shape (column, batch)."""
        cells, coefficients = self.core.cells, coefficients[:, None]
        values = self._minimize_cells(coefficients)[:, 0]
        minima = self._reduce_cells(np.minimum, values)
        is_best = self.is_reachable & ~(values > minima[cells.feature])
        best = self._reduce_cells(np.maximum, is_best * np.arange(len(cells))[:, None])
        slopes = self._split_coefficients(coefficients)[1][:, 0]
        nearest = np.minimum(np.maximum(self.anchors[cells.feature], self.low), self.high)
        ends = np.where(slopes > 0, self.low, np.where(slopes < 0, self.high, nearest))
        points = np.take_along_axis(np.where(np.isnan(ends), self.low, ends), best, 0)
        if self.has_budget:
            losses = minima[:, None] - self._evaluate_anchors(coefficients)
            points = np.where(self._solve_knapsack(losses)[:, 0] == 1, points, self.anchors)
        return points

    def find_centers(self) -> Floats:
        """Return a central point of each box that leaves uncharged features at the anchor."""
        boxes = self.boxes
        centers = boxes.low / 2 + boxes.high / 2
        centers = np.where(self.core.cells.integral[:, None], np.floor(centers), centers)
        return np.where(boxes.cost > 0, self.anchors, centers)

    def mark_splittable(self) -> Bools:
        """Mark the features that are discrete and free, or wider than rounding error."""
        boxes = self.boxes
        is_wide = mark_wide(boxes.low, boxes.high)
        is_discrete = self.core.cells.integral[:, None] | (self._cell_counts > 1)
        return boxes.free_mask & (is_wide | is_discrete)

    def choose_features(self, coefficients: Floats, root_widths: Floats) -> Ints:
        """Return the feature over which `coefficients` (column, batch) vary most in each box."""
        boxes, both = self.boxes, np.stack([coefficients, -coefficients], 1)
        impacts = -self._reduce_cells(np.minimum, self._minimize_cells(both)).sum(1)
        widths = np.nan_to_num((boxes.high - boxes.low) / root_widths) + boxes.missing
        scores = np.zeros_like(widths)
        for values, weight in ((np.nan_to_num(impacts), 1.0), (widths, _WIDTH_WEIGHT)):
            values = values * self.mark_splittable()
            scores += weight * values / np.maximum(values.max(0), 1e-300)
        return np.where(self.mark_splittable(), scores, -1).argmax(0)

    def split(self, features: Ints) -> Boxes:
        """Return both children of each box. An uncharged feature is either fixed or charged."""
        boxes, cells = self.boxes, self.core.cells
        at = features, np.arange(len(boxes))
        low, high, anchor, cost = boxes.low[at], boxes.high[at], self.anchors[at], boxes.cost[at]
        is_integral, is_cost_pending = cells.integral[features], cost > 0
        middle = np.where(is_integral, np.floor(low / 2 + high / 2), low / 2 + high / 2)
        first_high, second_low = middle, middle + is_integral
        is_numeric = self.low <= self.high
        for box in np.flatnonzero(np.add.reduceat(is_numeric, self._starts)[at] > 1).tolist():
            reached = np.flatnonzero(is_numeric[:, box] & (cells.feature == features[box]))
            cell = reached[len(reached) // 2]
            first_high[box], second_low[box] = cells.high[cell - 1], cells.low[cell]
        first, second = boxes.select(at[1]), boxes.select(at[1])
        has_missing = boxes.missing[at]
        # In the cases: uncharged; may be missing; otherwise.
        cases = [is_cost_pending, has_missing]
        first.low[at] = np.select(cases, [anchor, np.nan], low)
        first.high[at] = np.select(cases, [anchor, np.nan], first_high)
        first.missing[at] = np.select(cases, [np.isnan(anchor), True], False)
        can_step = is_integral & (low < high)
        second.low[at] = np.select(cases, [low + (can_step & (anchor == low)), low], second_low)
        second.high[at] = np.select(cases, [high - (can_step & (anchor == high)), high], high)
        second.missing[at] = is_cost_pending & has_missing
        second.budget, second.cost[at] = second.budget - cost, 0
        return first.concatenate(second)

    def _split_coefficients(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """Return each cell's constant and slope."""
        if self.core.has_identity_encoding:
            return np.zeros((1, 1, 1)), coefficients
        padded = np.concatenate([coefficients, np.zeros_like(coefficients[:1])])
        return padded[self.core.flag_column], padded[self.core.value_column]

    def _minimize_cells(self, coefficients: Floats) -> Floats:
        constants, slopes = self._split_coefficients(coefficients)
        values = constants + np.minimum(*(slopes * end[:, None] for end in self._ends))
        return np.where(self.is_reachable[:, None], values, np.inf)

    def _reduce_cells(self, function: np.ufunc, values: Any) -> Any:
        is_trivial = len(values) == len(self._starts)
        return values if is_trivial else function.reduceat(values, self._starts)

    def _evaluate_anchors(self, coefficients: Floats) -> Floats:
        constants, slopes = self._split_coefficients(coefficients)
        values = np.nan_to_num(self.anchors)[:, None]
        if self.core.has_identity_encoding:
            return slopes * values
        cells = self.core.cells.locate(self.anchors.T).T[:, None]
        return (
            np.take_along_axis(constants, cells, 0) + np.take_along_axis(slopes, cells, 0) * values
        )

    def _solve_knapsack(self, losses: Floats) -> Floats:
        """Return the fraction of each feature's loss that the fractional knapsack takes."""
        costs = np.broadcast_to((self.boxes.cost * self.boxes.free_mask)[:, None], losses.shape)
        order = np.argsort(losses / np.maximum(costs, 1), 0)
        sorted_costs = np.take_along_axis(costs, order, 0)
        remaining = self.boxes.budget - np.cumsum(sorted_costs, 0) + sorted_costs
        fractions = np.empty_like(losses)
        np.put_along_axis(
            fractions, order, np.clip(remaining / np.maximum(sorted_costs, 1), 0, 1), 0
        )
        return np.where(costs > 0, fractions, 1.0)
