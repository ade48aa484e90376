"""A projected gradient (PGD) attack with restarts. It never proves infeasibility."""

import numpy as np

from ...models.features import Point
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline

_STEP_SIZES = np.geomspace(0.5, 0.004, 24)
"""As fractions of each feature's range."""
_WEIGHTS_PER_STEP = 1_500_000
"""Determines the number of restarts, so that one call takes milliseconds on any network."""
_EXTRA_STEPS = 3
"""The number of steps after the first solution, which increase its margin."""
_MAX_REPLAYS = 4


def run_pgd_attack(
    network: Network, question: Question, deadline: Deadline, seed: int = 0
) -> Point | None:
    """Run one batch of restarts drawn from `seed`. Return a verified solution, or `None`."""
    goal, region = question.goal, question.region
    if question.budget is not None or not goal.n_disjuncts:
        return None
    if np.isinf(region.low).any() or np.isinf(region.high).any():
        return None
    with np.errstate(all="ignore"):
        points, margins = _GradientAscent(network, question, seed).run(deadline)
    for start in np.argsort(-margins)[:_MAX_REPLAYS]:
        point: Point = points[start]
        if (
            margins[start] >= -goal.rounding_tolerance
            and question.is_feasible(point)
            and goal.accepts(point)
        ):
            return point
    return None


class _GradientAscent:
    """Each restart maximises the smallest margin of one disjunct, within the region."""

    def __init__(self, network: Network, question: Question, seed: int) -> None:
        self.network, self.goal, self.anchor = network, question.goal, question.anchor
        self.random, self.seed = np.random.default_rng(seed), seed
        feasible_mask, self.cell_low, self.cell_high = network.cells.clip(question.region)
        self.feasible_cells = np.flatnonzero(feasible_mask)
        self.cell_counts = np.bincount(
            network.cells.feature[self.feasible_cells], minlength=len(self.anchor)
        )
        work = sum(layer.weights.size + 20 * len(layer.weights) for layer in network.layers)
        self.restart_count = min(
            max(_WEIGHTS_PER_STEP // (work + len(self.goal.offsets) + 1), 10), 128
        )

    def run(self, deadline: Deadline) -> tuple[Floats, Floats]:
        """Return the best point of each restart, and its margin."""
        goal, cells = self.goal, self.network.cells
        target_disjuncts = (
            np.arange(self.restart_count) + self.seed * self.restart_count
        ) % goal.n_disjuncts
        rows = np.arange(len(goal.offsets))
        row_mask = (goal.start[target_disjuncts, None] <= rows) & (
            rows < goal.start[target_disjuncts + 1, None]
        )
        cell, points = self._sample_points()
        if not self.seed:
            central = slice(min(goal.n_disjuncts, self.restart_count))
            points[central], cell[central] = self.anchor, cells.locate(self.anchor)
        best, best_margins = points.copy(), np.full(self.restart_count, -np.inf)
        momentum, remaining_steps = (
            np.zeros((self.restart_count, self.network.n_columns + 1)),
            _EXTRA_STEPS,
        )
        for step in _STEP_SIZES:
            margins, gradient = self._compute_gradient(points, row_mask)
            better = margins > best_margins
            best[better], best_margins[better] = points[better], margins[better]
            remaining_steps -= bool(best_margins.max() > goal.rounding_tolerance)
            if remaining_steps < 0 or deadline.expired:
                break
            momentum *= 0.5
            momentum[:, :-1] += gradient
            cell, points = self._take_step(cell, points, momentum, step)
        return best, best_margins

    def _sample_points(self) -> tuple[Ints, Floats]:
        """Return random cells and points in them."""
        shape = self.restart_count, len(self.cell_counts)
        cell_offsets = (self.random.random(shape) * self.cell_counts).astype(np.int64)
        cell = self.feasible_cells[np.cumsum(self.cell_counts) - self.cell_counts + cell_offsets]
        low, high = self.cell_low[cell], self.cell_high[cell]
        samples = low + self.random.random(shape) * (high - low)
        samples = np.where(np.isfinite(samples), samples, self.anchor)
        samples = np.where(self.network.cells.integral, np.rint(samples), samples)
        return cell, np.clip(samples, low, high)

    def _compute_gradient(self, points: Floats, row_mask: Bools) -> tuple[Floats, Floats]:
        """Return each restart's smallest margin, and its gradient with respect to the inputs."""
        goal, values, active_masks = self.goal, self.network.encode_points(points), []
        for layer in self.network.layers:
            values = values @ layer.weights + layer.bias
            active_masks.append((values > 0) | ~layer.relu_mask)
            values *= active_masks[-1]
        if not row_mask.size:
            return np.full(len(points), np.inf), np.zeros((len(points), self.network.n_columns))
        margins = np.where(row_mask, values @ goal.weights.T + goal.tie_free_offsets, np.inf)
        gradient = goal.weights[margins.argmin(axis=1)]
        for layer, active_mask in zip(self.network.layers[::-1], active_masks[::-1], strict=True):
            gradient = (gradient * active_mask) @ layer.weights.T
        return margins.min(axis=1), gradient

    def _take_step(
        self, cell: Ints, points: Floats, gradient: Floats, step: float
    ) -> tuple[Ints, Floats]:
        network, integral = self.network, self.network.cells.integral

        def gather_gradient(columns: Ints) -> Floats:
            return np.take_along_axis(gradient, columns, axis=1)

        def compute_linear_gain(cell: Ints, points: Floats) -> Floats:
            value = gather_gradient(network.value_column[cell]) * np.nan_to_num(points)
            return gather_gradient(network.flag_column[cell]) + value

        if network.has_identity_encoding:
            low, high, slope = self.cell_low, self.cell_high, gradient[:, :-1]
        else:
            other_cell, other = self._sample_points()
            switch = compute_linear_gain(other_cell, other) > compute_linear_gain(cell, points)
            switch &= (other_cell != cell) & (self.random.random(points.shape) < np.sqrt(step))
            cell, points = np.where(switch, other_cell, cell), np.where(switch, other, points)
            low, high, slope = (
                self.cell_low[cell],
                self.cell_high[cell],
                gather_gradient(network.value_column[cell]),
            )
        stride = step * (high - low)
        if integral.any():
            stride = np.where(integral, np.floor(stride + self.random.random(points.shape)), stride)
        return cell, np.clip(points + np.sign(slope) * stride, low, high)
