"""A weighted counting problem, and the interval partition that the exact algorithms work on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from ...models.classifier import Classifier, require_dense_form
from ...models.exact import ROUNDOFF, UNDERFLOW
from ...models.goal import Goal
from ...models.network import ColumnEncoding, Network
from ...models.question import Question
from ...models.relevance import get_relevant_features
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount
from .distribution import ProductDistribution, compute_product
from .evaluation import classify_points, predict_in_batches

_MAX_INTERVALS = 1 << 20
_INTERVALS_PER_REAL_CELL = 1024


@dataclass(frozen=True, eq=False)
class IntervalPartition:
    """A partition of each feature's range into ascending intervals, each within one cell."""

    start: Ints
    cell: Ints
    low: Floats
    high: Floats
    unresolved_mask: Bools
    """True for intervals on which the model is not constant."""
    cumulative_weights: list[int]
    """Prefix sums of the interval weights, with one more entry than there are intervals."""

    @cached_property
    def interval_counts(self) -> Ints:
        return np.diff(self.start)

    @cached_property
    def combination_count(self) -> int:
        return compute_product(self.interval_counts.tolist())

    @cached_property
    def representative_values(self) -> Floats:
        """One value inside each interval."""
        values: Floats = np.clip(0.0, self.low, self.high)
        return values

    @property
    def has_zero_weight(self) -> bool:
        return any(start == end for start, end in pairwise(self.cumulative_weights))

    def get_weights(self, feature: int) -> list[int]:
        interval_indices = range(self.start[feature], self.start[feature + 1])
        return [
            self.cumulative_weights[atom + 1] - self.cumulative_weights[atom]
            for atom in interval_indices
        ]

    def enumerate_combinations(self, features: Ints) -> tuple[Ints, list[int]]:
        """Return the Cartesian product of the intervals of `features`, with row weights."""
        weights = [1]
        for feature in features.tolist():
            weights = [a * b for a in weights for b in self.get_weights(feature)]
        offsets = np.empty((len(weights), len(features)), np.int64)
        quotient = np.arange(len(weights))
        for column in reversed(range(len(features))):
            quotient, offsets[:, column] = np.divmod(
                quotient, self.interval_counts[features[column]]
            )
        return self.start[features] + offsets, weights


@dataclass(frozen=True, eq=False)
class CountingProblem:
    """The total weight under `distribution` of the points classified as `target_class`."""

    classifier: Classifier
    target_class: int
    distribution: ProductDistribution
    deadline: Deadline

    @property
    def goal(self) -> Goal:
        return self.classifier.get_target_goal(self.target_class)

    @property
    def question(self) -> Question:
        return Question(self.distribution.region, self.goal, self.distribution.reference_point)

    @cached_property
    def relevant_mask(self) -> Bools:
        return get_relevant_features(self.classifier.core)

    def evaluate_points(self, points: Floats) -> Bools:
        return np.equal(classify_points(self.classifier, points, self.deadline), self.target_class)

    def evaluate_with_reference(self, points: Floats) -> Bools:
        classes = predict_in_batches(self.classifier, points, self.deadline)
        return np.equal(classes, self.target_class)

    @cached_property
    def rounding_tolerance(self) -> float:
        """A margin above this magnitude has a certain sign, in any order of summation."""
        core = require_dense_form(self.classifier.core, "exact counting")
        if isinstance(core, Network):
            feasible_cell_mask, low, high = core.cells.clip(self.distribution.region)
            size, operations = np.zeros(core.n_columns + 1), 2
            size[core.flag_column[feasible_cell_mask]] = 1
            size[core.value_column[feasible_cell_mask]] = np.maximum(-low, high)[feasible_cell_mask]
            size = size[:-1]
            with np.errstate(over="ignore", invalid="ignore"):
                for layer in core.layers:
                    size = size @ layer.abs_weights + np.abs(layer.bias) + UNDERFLOW
                    operations += len(layer.weights) + 3
        else:
            operations = len(core.roots) + 3
            size = np.abs(core.leaf_values).max(axis=0) * len(core.roots) + np.abs(core.base)
        return (
            self.goal.rounding_tolerance + 2 * float(size.max()) * operations * ROUNDOFF + UNDERFLOW
        )

    @cached_property
    def partition(self) -> IntervalPartition:
        """One interval per cell, subdivided where a network reads the value."""
        core, distribution = self.classifier.core, self.distribution
        cells = core.cells
        feasible_cell_mask, low, high = cells.clip(distribution.region)
        cell = np.flatnonzero(feasible_cell_mask)
        is_first_cell = np.diff(cells.feature[cell], prepend=-1) > 0
        cell = cell[is_first_cell | self.relevant_mask[cells.feature[cell]]]
        value_read_mask = np.zeros(len(cells), bool)
        if isinstance(core, ColumnEncoding):
            value_read_mask = (core.value_column >= 0) & self.relevant_mask[cells.feature]
        source, low, high = _split_intervals(
            low[cell], high[cell], cells.integral[cells.feature[cell]], value_read_mask[cell]
        )
        cell = cell[source]
        feature_indices = cells.feature[cell]
        start = np.searchsorted(feature_indices, np.arange(cells.n_features + 1))
        is_integer_range = cells.integral[feature_indices] & (low < high) & np.isfinite(high - low)
        weights: list[int] = (
            np.where(is_integer_range, high - low, 0).astype(np.int64) + 1
        ).tolist()
        for feature, marginal in distribution.marginals.items():
            feature_intervals = slice(start[feature], start[feature + 1])
            weights[feature_intervals] = np.diff(
                np.array([0, *marginal.compute_cumulative_weights(high[feature_intervals])], object)
            ).tolist()
        for feature in np.flatnonzero(~self.relevant_mask).tolist():
            weights[start[feature]] = distribution.feature_weights[feature]
        return IntervalPartition(
            start, cell, low, high, value_read_mask[cell] & (low < high), [0, *accumulate(weights)]
        )


def _split_intervals(
    low: Floats, high: Floats, is_integer: Bools, split_mask: Bools
) -> tuple[Ints, Floats, Floats]:
    """Subdivide the intervals in `split_mask`. Return each part's source index and endpoints."""
    split_mask = split_mask & (low < high) & np.isfinite(high - low)
    span = np.where(split_mask, high - low + is_integer, 0)
    max_parts = max(2, _MAX_INTERVALS // max(1, int(np.count_nonzero(span > 2))))
    requested_parts = np.minimum(np.where(is_integer, span, _INTERVALS_PER_REAL_CELL), max_parts)
    parts = np.where(split_mask, requested_parts, 1).astype(np.int64)
    source = np.repeat(np.arange(len(parts)), parts)
    part_index = np.arange(len(source)) - (np.cumsum(parts) - parts)[source]
    steps = (part_index + np.array([[0], [1]])) * (span / parts)[source]
    part_low, part_end = low[source] + np.where(is_integer[source], np.floor(steps), steps)
    return (
        source,
        part_low,
        np.where(part_index + 1 < parts[source], part_end - is_integer[source], high[source]),
    )


def make_certain_bounds(lower: int, upper: int) -> ModelCount:
    """Return deterministic bounds, whose estimate is 0 only if `upper` is 0."""
    return ModelCount((lower + upper + 1) // 2, lower, upper, certain=True)
