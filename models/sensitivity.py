"""One-at-a-time sensitivity analysis, which orders the features for deletion-based search."""

import numpy as np

from ..runtime.arrays import Floats
from ..runtime.clock import Deadline
from .classifier import Core
from .graph.network import GraphNetwork
from .question import Question

_MAX_BATCH_ROWS = 256
_MAX_BATCH_ELEMENTS = 1 << 20
_MAX_ENUMERATED_VALUES = 16


def estimate_sensitivity(core: Core, question: Question, deadline: Deadline) -> Floats:
    """Return, per feature, the largest goal margin found by changing only that feature.

    It samples both ends of each range, and every value of a small integer range.
    """
    region, anchor = question.region, question.anchor
    span = region.high - region.low
    small_features = np.flatnonzero(
        core.cells.integral & (span > 1) & (span <= _MAX_ENUMERATED_VALUES)
    )
    step, inner = np.nonzero(np.arange(1, _MAX_ENUMERATED_VALUES)[:, None] < span[small_features])
    features = np.concatenate([np.tile(np.arange(len(anchor)), 2), small_features[inner]])
    values = np.concatenate([region.low, region.high, region.low[small_features[inner]] + step + 1])
    probes = np.flatnonzero((values != anchor[features]) & ~np.isnan(values))
    sensitivities = np.full(len(anchor), -np.inf)
    step_deadline = deadline.limit_to(deadline.remaining_seconds / 10)
    batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_ELEMENTS // max(1, len(anchor))))
    for start_index in range(0, len(probes), batch_size):
        if step_deadline.expired:
            break
        batch = probes[start_index : start_index + batch_size]
        points = np.tile(anchor, (len(batch), 1))
        points[np.arange(len(batch)), features[batch]] = values[batch]
        if question.constraints is not None:
            points = question.constraints.recompute_derived(points)
            points = np.where(np.isinf(points), anchor, points)
        if isinstance(core, GraphNetwork):  # whose error bound costs several more passes
            scores = core.graph.compute_scores(core.encode_points(points))
        else:
            scores = core.compute_scores(points)[0]
        margins = question.goal.compute_margins(scores)
        np.maximum.at(sensitivities, features[batch], margins)
    return sensitivities
