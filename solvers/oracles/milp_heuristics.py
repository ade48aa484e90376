"""Primal heuristics around a MILP solve: greedy construction, reverting changes, and repair."""

import numpy as np

from ...models.classifier import Core
from ...models.features import Point, get_changed_mask
from ...models.forest import Forest
from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline

_MAX_CANDIDATES = 256
_MAX_BATCH_ELEMENTS = 1 << 22


def find_greedy_forest_witness(
    forest: Forest, question: Question, deadline: Deadline
) -> Point | None:
    """Apply the change of largest margin gain per cost, until the goal is satisfied."""
    cells, point = forest.cells, question.anchor.copy()
    feasible_cell_mask, low, high = cells.clip(question.region)
    feasible_cell_mask[cells.locate(point)] = False
    candidate_cells = np.flatnonzero(feasible_cell_mask)
    max_candidates = max(1, min(_MAX_CANDIDATES, _MAX_BATCH_ELEMENTS // max(len(point), 1)))
    candidate_cells = candidate_cells[
        np.unique(
            np.linspace(
                0, len(candidate_cells) - 1, min(max_candidates, len(candidate_cells))
            ).astype(int)
        )
    ]
    features = cells.feature[candidate_cells]
    values = np.where(
        high[candidate_cells] < point[features], high[candidate_cells], low[candidate_cells]
    )
    change_costs = (
        np.ones(len(candidate_cells)) if question.costs is None else question.costs[features]
    )
    margin = _compute_margins(forest, question, point[None])[0]
    while not (margin >= -question.goal.rounding_tolerance and question.goal.accepts(point)):
        remaining_budget = (
            np.inf if question.budget is None else question.budget - question.compute_cost(point)
        )
        candidates = np.flatnonzero(
            ~get_changed_mask(point, question.anchor)[features] & (change_costs <= remaining_budget)
        )
        if not len(candidates) or deadline.expired:
            return None
        points = np.tile(point, (len(candidates), 1))
        points[np.arange(len(candidates)), features[candidates]] = values[candidates]
        margins = _compute_margins(forest, question, points)
        best = np.argmax((margins - margin) / change_costs[candidates])
        if margins[best] <= margin:
            return None
        point, margin = points[best], margins[best]
    return revert_redundant_changes(forest, question, point, deadline)


def revert_redundant_changes(
    core: Core, question: Question, point: Point, deadline: Deadline
) -> Point:
    """Revert the changes that the goal does not need, by ascending effect on the margin."""
    anchor = question.anchor
    while (
        len(changed_features := np.flatnonzero(get_changed_mask(point, anchor)))
        and not deadline.expired
    ):
        if len(changed_features) * len(point) > _MAX_BATCH_ELEMENTS:
            break
        points = np.tile(point, (len(changed_features), 1))
        points[np.arange(len(changed_features)), changed_features] = anchor[changed_features]
        order = changed_features[
            np.argsort(-_compute_margins(core, question, points), kind="stable")
        ]
        points[:, order] = np.where(np.tri(len(order), dtype=bool), anchor[order], point[order])
        promising_indices = np.flatnonzero(
            _compute_margins(core, question, points) >= -question.goal.rounding_tolerance
        )
        reverted = next(
            (points[i] for i in promising_indices[::-1][:3] if question.goal.accepts(points[i])),
            None,
        )
        if reverted is None:
            break
        point = reverted.copy()
    return point


def repair_point(question: Question, point: Point, real_mask: Bools) -> Point | None:
    """Return an accepted point near `point`, which misses the goal by a solver's tolerance.

    It bisects on a step that moves the `real_mask` features further from the anchor.
    """
    region, accepts = question.region, question.goal.accepts
    direction = np.where(
        real_mask, np.sign(point - question.anchor) * (region.high - region.low), 0.0
    )
    direction = np.nan_to_num(direction)

    def move_point(step_size: float) -> Point:
        return np.where(
            direction != 0, np.clip(point + step_size * direction, region.low, region.high), point
        )

    rejected_step = 0.0
    for accepted_step in (1e-9, 1e-6, 1e-4, 1e-3):
        if accepts(move_point(accepted_step)):
            for _ in range(30):
                middle = (rejected_step + accepted_step) / 2
                rejected_step, accepted_step = (
                    (rejected_step, middle)
                    if accepts(move_point(middle))
                    else (middle, accepted_step)
                )
            return move_point(accepted_step)
        rejected_step = accepted_step
    return None


def _compute_margins(core: Core, question: Question, points: Floats) -> Floats:
    return question.goal.compute_margins(core.compute_scores(points)[0])
