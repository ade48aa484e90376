"""Monotonicity proofs from the signs of slopes, with case splits on ReLU phases.

Two copies of a model tie wherever both lie on the decision boundary, so no bound on their product
can prove monotonicity in a real feature. For a model that rounds, exact slopes prove nothing; one
of two stronger criteria must hold:

- `INCREMENT`: each step of a discrete feature raises the margin by more than the rounding error.
- `SIGNS`: no path through the network has a negative sign. Each floating-point operation is
  monotone, so their composition is too.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bounds.dense.neuron_bounds import compute_neuron_bounds
from ...models.classifier import Classifier
from ...models.decision import Argmax
from ...models.exact import find_common_denominator, scale_to_integers, to_fractions
from ...models.features import Region
from ...models.forest import Forest
from ...models.network import Network
from ...models.question import Question
from ...models.transforms import append_input_feature, append_preactivation_outputs
from ...runtime.arrays import Exact, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..box_splitting import replace_interval
from .goals import build_score_goal, get_midpoint
from .pairs import SubquerySolver

MAX_SPLIT_NEURONS = 300
_MAX_EXACT_WEIGHTS = 50_000
_BOUNDARY_RELATIVE_WIDTH = 1e-7
"""The boundary is widened by this fraction of the scores' magnitude, so a search can hit it."""
_FLOAT_FILTER_TOLERANCE = 1e-9
_FLOAT32_EPSILON = 2.0**-23


class ClippedCell(NamedTuple):
    """The part of a cell that lies in the region."""

    cell: int
    low: float
    high: float


class _Criterion(Enum):
    EXACT = auto()
    INCREMENT = auto()
    SIGNS = auto()


class _Step(NamedTuple):
    """A linear piece of the first layer's preactivations, between two values of the feature."""

    start: float
    end: float
    direction: Exact
    min_increment: float
    """The increase of a margin over the whole step that `INCREMENT` needs."""


@dataclass(frozen=True, eq=False)
class SlopeAnalysis:
    """Proves that the class never moves against `direction`, or at all if that is 0."""

    classifier: Classifier
    region: Region
    feature: int
    direction: int
    score_weights: Floats | None = None
    """If given, the claim is about the exact `score_weights @ scores` at every row instead."""

    @cached_property
    def intervals(self) -> list[ClippedCell]:
        cells = self.classifier.core.cells
        is_feasible, low, high = cells.clip(self.region)
        indices = np.flatnonzero(is_feasible & (cells.feature == self.feature))
        return list(map(ClippedCell, indices.tolist(), low[indices], high[indices], strict=True))

    def is_structurally_monotone(self, deadline: Deadline) -> bool:
        """Whether the proof succeeds without any case split."""
        core, weights = self.classifier.core, self._boundaries[0]
        if self.feature in self.classifier.space.ignored:
            return True
        if isinstance(core, Forest):
            rows = _split_by_output(weights) if self.covers_rounding else weights
            return _are_splits_monotone(core, self.intervals, rows, deadline)
        if not isinstance(core, Network):
            return False
        unknown = [np.zeros(len(layer.bias), np.int64) for layer in core.layers]
        criteria = self._list_criteria(core, ignore_rounding=False)
        return all(
            any(_is_nondecreasing(core, step, weights, unknown, c, deadline) for c in criteria)
            for step in self._generate_steps(core)
        )

    def find_decreasing_point(
        self, solver: SubquerySolver, deadline: Deadline, *, ignore_rounding: bool = False
    ) -> Outcome:
        """Return a point of the decision boundary at which the proof fails, or `INFEASIBLE`."""
        network, (weights, offsets) = self.classifier.core, self._boundaries
        assert isinstance(network, Network)
        neuron_count = sum(len(layer.bias) for layer in network.layers)
        is_large = (
            neuron_count > MAX_SPLIT_NEURONS or network.layers[0].weights.size > _MAX_EXACT_WEIGHTS
        )
        if is_large or np.isnan(offsets).any():
            return Outcome(Stop.LIMIT)
        for step in self._generate_steps(network):
            for criterion in self._list_criteria(network, ignore_rounding):
                splitting = _PhaseSplitting(self, network, step, criterion, solver)
                outcomes = (
                    splitting.solve(*row, deadline) for row in zip(weights, offsets, strict=True)
                )
                if (
                    failure := next((o for o in outcomes if o.stop is not Stop.INFEASIBLE), None)
                ) is None:
                    break
            if failure is not None and failure.point is not None:
                point, fraction = failure.point[:-1].copy(), failure.point[-1]
                point[self.feature] = step.start + fraction * (step.end - step.start)
                return Outcome(Stop.SOLVED, point)
            if failure is not None:
                return failure
        return Outcome(Stop.INFEASIBLE)

    @property
    def covers_rounding(self) -> bool:
        return self.score_weights is None and self.classifier.rounding_tolerance > 0

    @cached_property
    def _boundaries(self) -> tuple[Floats, Floats]:
        """The margins `weights @ scores + offsets` that must not fall."""
        if self.score_weights is not None:
            return self.direction * self.score_weights, np.zeros(len(self.score_weights))
        weights, offsets = self.classifier.rule.get_boundaries(self.classifier.core.n_outputs)
        signs = [self.direction] if self.direction else [1, -1]
        return np.vstack([s * weights for s in signs]), np.concatenate([s * offsets for s in signs])

    def _list_criteria(self, network: Network, ignore_rounding: bool) -> list[_Criterion]:
        if ignore_rounding or not self.covers_rounding:
            return [_Criterion.EXACT]
        mask = network.unfolded_mask
        return [_Criterion.SIGNS] * bool(mask is not None and mask[self.feature]) + [
            _Criterion.INCREMENT
        ]

    def _generate_steps(self, network: Network) -> Iterator[_Step]:
        weights, is_integer = (
            network.layers[0].exact_parameters[0],
            network.cells.integral[self.feature],
        )

        def compute_preactivations(cell: int, value: float) -> Exact:
            total = to_fractions(np.zeros(weights.shape[1]))
            if (column := network.flag_column[cell]) >= 0:
                total = total + to_fractions(weights[column])
            if (column := network.value_column[cell]) >= 0:
                total = total + to_fractions(weights[column]) * Fraction(value)
            return total

        ends = (
            (cell, value, compute_preactivations(cell, value))
            for cell, low, high in self.intervals
            for value in ((low, high) if network.value_column[cell] >= 0 and low < high else (low,))
        )
        for (first_cell, start, before), (last_cell, end, after) in pairwise(ends):
            unit_count = 1.0 if first_cell != last_cell else end - start if is_integer else math.inf
            if (after - before).any() or self.covers_rounding:
                increment = (
                    2.001 * self.classifier.rounding_tolerance * unit_count
                    if self.covers_rounding
                    else 0.0
                )
                yield _Step(start, end, after - before, increment)


def _split_by_output(margin_weights: Floats) -> Floats:
    """Return one row for each signed score. The model rounds each score on its own."""
    unit = np.eye(margin_weights.shape[1])
    return np.vstack(
        [unit[(margin_weights > 0).any(axis=0)], -unit[(margin_weights < 0).any(axis=0)]]
    )


def _are_splits_monotone(
    forest: Forest, intervals: list[ClippedCell], margin_weights: Floats, deadline: Deadline
) -> bool:
    """Whether, at each split on the feature, no leaf of the lower side exceeds one of the upper."""
    first, last = intervals[0].cell, intervals[-1].cell
    edge_nodes = np.repeat(np.arange(len(forest.feature)), np.diff(forest.edge_start))
    is_inside = (first < forest.edges) & (forest.edges <= last)
    nodes, edge_counts = np.unique(edge_nodes[is_inside], return_counts=True)
    if not len(nodes):
        return True
    sides = forest.get_branches(nodes, np.full(len(nodes), first))
    below, above = forest.children[nodes, sides], forest.children[nodes, 1 - sides]
    for row in margin_weights:
        if (
            len(set(np.abs(row[row != 0]).tolist())) > 1
            or max((row > 0).sum(), (row < 0).sum()) > 1
        ):
            return False
        # TwoSum: the rounded difference and its error order the exact differences.
        plus, minus = (forest.leaf_values @ (np.sign(row) == sign) for sign in (1, -1))
        gap = plus - minus
        error = (plus - (gap - (gap - plus))) - (minus + (gap - plus))
        ranks = np.unique(gap + 1j * error if error.any() else gap, return_inverse=True)[1]
        low, high = _compute_rank_bounds(forest, ranks, deadline)
        if (high[below] > low[above]).any() or (high[above] > low[below])[edge_counts > 1].any():
            return False
    return True


def _compute_rank_bounds(forest: Forest, ranks: Ints, deadline: Deadline) -> tuple[Ints, Ints]:
    """Return the extreme leaf ranks under each node or leaf, indexed like `children`."""
    low = np.r_[np.full(len(forest.feature), -1), ranks[::-1]]
    high, pending = low.copy(), np.arange(len(forest.feature))
    while len(pending):  # one pass for each height
        deadline.raise_if_expired()
        children = forest.children[pending]
        is_ready = (low[children] >= 0).all(axis=1)
        low[pending[is_ready]] = low[children[is_ready]].min(axis=1)
        high[pending[is_ready]] = high[children[is_ready]].max(axis=1)
        pending = pending[~is_ready]
    return low, high


def _is_nondecreasing(
    network: Network,
    step: _Step,
    margin_weights: Floats,
    phases: list[Ints],
    criterion: _Criterion,
    deadline: Deadline,
) -> bool:
    """Whether no margin falls along the step. A phase is 1 if active, -1 if inactive, else 0."""
    deadline.raise_if_expired()
    weights, direction = [layer.weights for layer in network.layers[1:]], step.direction
    if criterion is _Criterion.SIGNS:
        rises, falls = direction > 0, direction < 0
        matrices = [*weights, _split_by_output(margin_weights).T]
        for layer, phase, matrix in zip(network.layers, phases, matrices, strict=True):
            is_live = ~layer.relu_mask | (phase >= 0)
            rises, falls, up, down = rises & is_live, falls & is_live, matrix > 0, matrix < 0
            rises, falls = rises @ up | falls @ down, falls @ up | rises @ down
        return not falls.any()
    min_increment = step.min_increment if criterion is _Criterion.INCREMENT else 0.0
    low, high = _compute_slope_bounds(
        network, direction.astype(float), weights, margin_weights, phases
    )
    if (low < min_increment - _FLOAT_FILTER_TOLERANCE * np.maximum(np.abs(high), 1.0)).any():
        return False
    step_scale = find_common_denominator(direction)
    row_scale = find_common_denominator(margin_weights)
    low = _compute_slope_bounds(
        network,
        scale_to_integers(direction, step_scale),
        [layer.scaled_parameters[0] for layer in network.layers[1:]],
        scale_to_integers(margin_weights, row_scale),
        phases,
    )[0]
    scale = step_scale * row_scale * math.prod(layer.denominator for layer in network.layers[1:])
    return bool((low >= Fraction(min_increment) * scale).all())


def _compute_slope_bounds(
    network: Network, direction: Any, weights: list[Any], margin_weights: Any, phases: list[Ints]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bound each margin's directional derivative by interval arithmetic, in any number type."""
    low = high = direction
    if weights and not network.layers[-1].relu_mask.any():
        matrices = [*weights[:-1], weights[-1] @ margin_weights.T]
    else:
        matrices = [*weights, margin_weights.T]
    for layer, phase, matrix in zip(network.layers, phases, matrices, strict=False):
        inactive, unknown = layer.relu_mask & (phase < 0), layer.relu_mask & (phase == 0)
        low = np.where(inactive | (unknown & (low > 0)), 0, low)
        high = np.where(inactive | (unknown & (high < 0)), 0, high)
        positive, negative = np.maximum(matrix, 0), np.minimum(matrix, 0)
        low, high = low @ positive + high @ negative, high @ positive + low @ negative
    return low, high


class _PhaseSplitting:
    """Splits on ReLU phases until each case meets the criterion or misses the decision boundary."""

    def __init__(
        self,
        analysis: SlopeAnalysis,
        network: Network,
        step: _Step,
        criterion: _Criterion,
        solver: SubquerySolver,
    ) -> None:
        self.network, self.step, self.criterion, self.solver = network, step, criterion, solver
        classifier = analysis.classifier
        self.tolerance = 0.0 if criterion is _Criterion.EXACT else classifier.rounding_tolerance
        self.needs_tie = analysis.score_weights is None
        self.needs_top_tie = isinstance(classifier.rule, Argmax) and not self.tolerance
        # The position along the step, from 0 to 1, is one more input.
        box = replace_interval(analysis.region, analysis.feature, step.start, step.start)
        region = Region(np.r_[box.low, 0.0], np.r_[box.high, 1.0], np.r_[box.missing, False])
        extended = append_input_feature(network, step.direction)
        self.probe = append_preactivation_outputs(extended)
        self.find: Callable[[Question, Deadline], Outcome] | None = None
        zeros = np.zeros((1, network.n_outputs))
        trivial_goal = build_score_goal(
            extended, zeros, np.ones(1), np.zeros(1, bool), np.arange(2)
        )
        self.question = Question(
            region, trivial_goal, get_midpoint(region, extended.cells.integral)
        )
        bounds = compute_neuron_bounds(extended, self.question)
        errors = _bound_neuron_errors(extended, region, self.tolerance)
        if criterion is not _Criterion.SIGNS:
            errors = [0 * error for error in errors]
        self.known_phases = [
            np.where(low >= 0, 1, np.where(high <= -error, -1, 0))
            for (low, high), error in zip(bounds, errors, strict=True)
        ]
        self.errors = np.concatenate(errors[::-1])
        self.magnitudes = np.concatenate([np.maximum(-low, high) for low, high in bounds][::-1])

    def solve(self, margin_row: Floats, offset: float, deadline: Deadline) -> Outcome:
        unstable = [
            (depth, neuron)
            for depth, layer in enumerate(self.network.layers[:-1])
            for neuron in np.flatnonzero(layer.relu_mask & (self.known_phases[depth] == 0)).tolist()
            if depth or self.step.direction[neuron]
        ]
        cases: list[tuple[int, ...]] = [()]
        while cases:
            if deadline.expired:
                return Outcome(Stop.LIMIT)
            case, phases = cases.pop(), [known.copy() for known in self.known_phases]
            for (depth, neuron), phase in zip(unstable, case, strict=False):
                phases[depth][neuron] = phase
            if _is_nondecreasing(
                self.network, self.step, margin_row[None], phases, self.criterion, Deadline()
            ):
                continue
            outcome = self._find_boundary_point(margin_row, offset, phases, deadline)
            if outcome.stop is Stop.INFEASIBLE:
                continue
            if len(case) == len(unstable):
                return outcome
            cases += [(*case, -1), (*case, 1)]
        return Outcome(Stop.INFEASIBLE)

    def _find_boundary_point(
        self, margin_row: Floats, offset: float, phases: list[Ints], deadline: Deadline
    ) -> Outcome:
        """Search for a point with these phases at which the margin is 0, within the tolerance."""
        unit = np.eye(self.network.n_outputs)
        top_rows = unit[margin_row.argmax()] - unit[(margin_row == 0) & self.needs_top_tie]
        tie_rows = np.zeros((len(top_rows) + 2, self.probe.n_outputs))
        tie_rows[:, : len(unit)] = [margin_row, -margin_row, *top_rows]
        tie_rows *= self.needs_tie
        split = np.concatenate(
            [a - b for a, b in zip(phases, self.known_phases, strict=True)][::-1]
        )
        weights = np.vstack([tie_rows, np.diag(split)[split != 0]])
        offsets = _BOUNDARY_RELATIVE_WIDTH * (np.abs(weights) @ self.magnitudes)
        offsets[:2] += [self.tolerance + offset, self.tolerance - offset]
        # A neuron counts as inactive only where its rounded value is; "active" covers the rest.
        offsets[len(tie_rows) :] += (self.errors * (split > 0))[split != 0]
        start, strict = np.array([0, len(weights)]), np.zeros(len(weights), bool)
        goal = build_score_goal(self.probe, weights, offsets, strict, start)
        self.find = self.find or self.solver(self.probe)
        return self.find(replace(self.question, goal=goal), deadline)


def _bound_neuron_errors(network: Network, region: Region, tolerance: float) -> list[Floats]:
    """Bound each preactivation's rounding error in float32, or more if `tolerance` implies more."""
    magnitude = np.ones(network.n_columns + 1)  # the last entry absorbs index -1
    feature_magnitudes = np.nan_to_num(np.maximum(-region.low, region.high))
    magnitude[network.value_column] = feature_magnitudes[network.cells.feature]
    magnitudes = [magnitude[:-1]]
    for layer in network.layers:
        magnitudes.append(magnitudes[-1] @ layer.abs_weights + np.abs(layer.bias))
    operation_count = sum(len(layer.weights) + 8 for layer in network.layers)
    factor = max(operation_count * _FLOAT32_EPSILON, tolerance / (magnitudes[-1].max() or 1.0))
    return [factor * magnitude for magnitude in magnitudes[1:]]
