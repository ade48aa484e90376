"""Classifies many points, and calls the reference `predict` only near the decision boundary."""

import numpy as np

from ...models.classifier import Classifier
from ...models.forest import Forest
from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline

_PREDICT_BATCH_SIZE = 128
_MIN_COMPILED_WORK = 20_000
"""Rows times trees, above which loading the kernel pays off."""


def compute_scores(classifier: Classifier, points: Floats) -> tuple[Floats, Floats]:
    core = classifier.core
    if isinstance(core, Forest) and len(points) * len(core.roots) > _MIN_COMPILED_WORK:
        from ...solvers.branch_and_bound.counting.evaluation import compute_forest_scores

        return compute_forest_scores(core, points)
    return core.compute_scores(points)


def classify_points(classifier: Classifier, points: Floats, deadline: Deadline) -> Ints:
    indices, margins = classifier.rule.decide(*compute_scores(classifier, points))
    near_tie = ~(margins > classifier.rounding_tolerance)
    indices[near_tie] = predict_in_batches(classifier, points[near_tie], deadline)
    return indices


def predict_in_batches(classifier: Classifier, points: Floats, deadline: Deadline) -> Ints:
    """Call the reference `predict`, which is slow, and check `deadline` between batches."""
    indices = np.empty(len(points), np.int64)
    for start_index in range(0, len(points), _PREDICT_BATCH_SIZE):
        deadline.raise_if_expired()
        batch = slice(start_index, start_index + _PREDICT_BATCH_SIZE)
        indices[batch] = classifier.reference_predict(points[batch])
    return indices
