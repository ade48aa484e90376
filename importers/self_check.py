"""Compares an imported model with the user's own, at split thresholds and near ties."""

from collections.abc import Iterator

import numpy as np

from ..models.cells import Cells
from ..models.classifier import Classifier
from ..models.features import FeatureSpace
from ..runtime.arrays import Floats, Ints

_MAX_ROWS, _MAX_VALUES = 64, 100_000
_BISECTION_PAIRS, _BISECTION_STEPS = 4, 10


def agrees_with_reference(classifier: Classifier, extra_points: Floats) -> bool:
    """Whether classes, probabilities and predictions match within their rounding tolerances."""
    core = classifier.core
    points = np.vstack([_sample_cell_boundaries(core.cells, classifier.space), extra_points])
    scores, error = core.compute_scores(points)
    if not classifier.is_regressor:
        indices = classifier.rule.decide(scores, error)[0]
        batches = [(points, scores, error), *_bisect_decision_boundary(classifier, points, indices)]
        points, scores, error = map(np.vstack, zip(*batches, strict=True))
    for response in classifier.probability, classifier.prediction:
        if response is not None and response.predict is not None:
            (low, high), actual = response.bound(scores, error), response.predict(points)
            if ((actual < low) | (actual > high)).any():
                return False
    if classifier.is_regressor:
        return True
    indices, margins = classifier.rule.decide(scores, error)
    # Without rounding, scores on a grid are computed exactly, so ties are checked too.
    is_exact = not classifier.rounding_tolerance and core.grid > 0
    is_decided = (margins > classifier.rounding_tolerance) | is_exact
    return bool((classifier.reference_predict(points) == indices)[is_decided].all())


def _sample_cell_boundaries(cells: Cells, space: FeatureSpace) -> Floats:
    """Return seeded points of the space, with each feature at an end of a random cell."""
    is_feasible, low, high = cells.clip(space.domain)
    feasible_cells, rng = np.flatnonzero(is_feasible), np.random.default_rng(0)
    start = np.searchsorted(feasible_cells, cells.start)
    shape = max(2, min(_MAX_ROWS, _MAX_VALUES // len(space))), len(space)
    selected = feasible_cells[start[:-1] + (rng.random(shape) * np.diff(start)).astype(np.int64)]
    return np.where(rng.random(shape) < 0.5, low[selected], high[selected])


def _bisect_decision_boundary(
    classifier: Classifier, points: Floats, indices: Ints
) -> Iterator[tuple[Floats, Floats, Floats]]:
    """Bisect between `points` of different classes; yield the iterates, scores and errors."""
    count = min(_BISECTION_PAIRS, len(points) // _BISECTION_STEPS)
    others = points[indices != indices[0]][:count]
    first = points[indices == indices[0]][: len(others)]
    second, rng = others[: len(first)], np.random.default_rng(0)
    for _ in range(_BISECTION_STEPS if len(first) else 0):
        middle = first / 2 + second / 2
        crossover = np.where(rng.random(first.shape) < 0.5, first, second)
        middle = np.where(classifier.space.integral | np.isnan(middle), crossover, middle)
        scores, error = classifier.core.compute_scores(middle)
        is_same = (classifier.rule.decide(scores, error)[0] == indices[0])[:, None]
        first, second = np.where(is_same, middle, first), np.where(is_same, second, middle)
        yield middle, scores, error
