"""Batched projected gradient ascent (PGD) on a goal's margins, and the check of its candidates."""

import numpy as np

from ....models.features import Point
from ....models.graph.graph import Graph
from ....models.network import ColumnEncoding
from ....models.question import Question
from ....runtime.arrays import Floats, Ints
from ....runtime.clock import Deadline
from ....runtime.tensors import Backend, to_numpy
from .disjuncts import Disjuncts

_FIRST_STEP, _LAST_STEP = 0.5, 0.01
"""Step sizes as fractions of the box's width."""
_MOMENTUM = 0.5
_MAX_CHECKED_CANDIDATES = 4
_FLOAT32_NOISE = 1e-5
"""A candidate is checked if its margin is at least minus this, relative to the goal's offsets."""


def ascend_margins(
    graph: Graph,
    backend: Backend,
    box: tuple[Floats, Floats],
    disjuncts: Disjuncts,
    targets: Ints,
    starts: Floats,
    step_count: int,
    deadline: Deadline,
) -> tuple[Floats, Floats]:
    """Maximise, from each column of `starts`, the least margin of the disjunct in `targets`.

    `graph` must be on `backend`. Return the best points, as positions from 0 to 1 in the box, and
    their margins. `starts` holds such positions too, so that float32 resolves any box.
    """
    xp, convert = backend.namespace, backend.convert
    lower, width = convert(box[0][:, None]), convert((box[1] - box[0])[:, None])
    weights, offsets = convert(disjuncts.weights), convert(disjuncts.offsets[:, None])
    rows, columns = convert(disjuncts.rows[:, targets]), convert(np.arange(len(targets)))
    best_points = points = convert(starts)
    best_margins, velocity = convert(np.full(len(targets), -np.inf)), 0.0
    has_succeeded = False
    for step_size in np.geomspace(_FIRST_STEP, _LAST_STEP, step_count).tolist():
        values = graph.evaluate_nodes(lower + points * width)
        margins = (weights @ values[-1] + offsets)[rows, columns]
        least = xp.amin(margins, 0)
        is_better = least > best_margins
        best_points = xp.where(is_better, points, best_points)
        best_margins = xp.where(is_better, least, best_margins)
        # One more step after the first success moves the point away from the boundary.
        if has_succeeded or deadline.expired:
            break
        has_succeeded = bool((least > 0).any())
        gradient = graph.compute_gradient(values, weights[rows[margins.argmin(0), columns]].T)
        velocity = _MOMENTUM * velocity + xp.nan_to_num(gradient)
        points = (points + step_size * xp.sign(velocity)).clip(0, 1)
    return to_numpy(best_points).astype(np.float64), to_numpy(best_margins).astype(np.float64)


def scale_to_box(positions: Floats, box: tuple[Floats, Floats]) -> Floats:
    lower, upper = box[0][:, None], box[1][:, None]
    return np.clip(lower * (1 - positions) + upper * positions, lower, upper)


def find_witness(
    core: ColumnEncoding, question: Question, columns: Floats, margins: Floats
) -> Point | None:
    """Return a solution among the best of `columns`, whose shape is (input column, candidate)."""
    threshold = -_FLOAT32_NOISE * (1 + np.abs(question.goal.offsets).max(initial=0))
    for candidate in np.argsort(-margins)[:_MAX_CHECKED_CANDIDATES]:
        if margins[candidate] >= threshold:
            point = _decode_columns(core, question, columns[:, candidate])
            if question.is_feasible(point) and question.goal.accepts(point):
                return point
    return None


def _decode_columns(core: ColumnEncoding, question: Question, columns: Floats) -> Point:
    """Round input columns to a point of the region, in the cell that they indicate most."""
    cells = core.cells
    is_reachable, low, high = cells.clip(question.region)
    padded = np.append(columns, 0.0)
    values = np.where(
        core.value_column >= 0, padded[core.value_column], question.anchor[cells.feature]
    )
    values = np.fmin(np.fmax(values, low), high)
    values = np.where(cells.integral[cells.feature], np.round(values), values)
    values[np.isnan(cells.low)] = np.nan
    flags = np.where(core.flag_column >= 0, padded[core.flag_column], 0.5)
    order = np.lexsort((-np.where(is_reachable, flags, -np.inf), cells.feature))
    return np.asarray(values[order[cells.start[:-1]]])
