"""A `Metric`, packed for the kernels."""

from typing import Any

import numpy as np

from ....models.metric import Metric
from ....runtime.arrays import Floats
from ....runtime.jit.inline import subroutine
from ....runtime.jit.struct import FloatVector, IntVector, Struct

_MAX_DISTANCE = 1e300


class PackedMetric(Struct):
    reference: FloatVector
    weights: FloatVector
    knot_start: IntVector
    """Feature `f` has the step function `knot_start[f]:knot_start[f + 1]`, if that is not empty."""
    knots: FloatVector
    """Each function's first knot is minus infinity."""
    levels: FloatVector

    def __init__(self, n_features: int) -> None:
        super().__init__(knot_start=np.zeros(n_features + 1, np.int64))
        self.reference, self.weights = np.zeros((2, n_features))
        self._transforms: dict[int, Any] = {}

    def load_weights(self, reference: Floats, weights: Floats | float) -> None:
        self.reference[:], self.weights[:] = reference, weights
        if self._transforms:
            self.knot_start[:], self._transforms = 0, {}

    def load_metric(self, metric: Metric) -> None:
        self.reference[:], self.weights[:] = metric.reference, metric.weights
        transforms = dict(sorted(metric.transforms.items()))
        is_loaded = transforms.keys() == self._transforms.keys()
        if is_loaded and all(self._transforms[f] is transforms[f] for f in transforms):
            return
        counts = np.zeros(len(self.knot_start), np.int64)
        counts[[f + 1 for f in transforms]] = [len(t.levels) for t in transforms.values()]
        self.knot_start, self._transforms = np.cumsum(counts), transforms
        self.knots = np.hstack([[], *(np.r_[-np.inf, t.knots] for t in transforms.values())])
        self.levels = np.hstack([[], *(t.levels for t in transforms.values())])


@subroutine
def _transform_value(metric: PackedMetric, feature: int, value: float) -> float:
    low, high = metric.knot_start[feature], metric.knot_start[feature + 1]
    if low == high:
        return value
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if metric.knots[middle] <= value else (low, middle)
    return float(metric.levels[low])


@subroutine
def compute_term(metric: PackedMetric, feature: int, value: float) -> float:
    """Return the distance of `value` from the reference, as `Metric.compute_terms` does."""
    reference, weight = metric.reference[feature], metric.weights[feature]
    if (value == reference) | ((value != value) & (reference != reference)):
        return 0.0
    if (weight <= 0) | (value != value) | (reference != reference):
        return float(abs(weight))
    gap = _transform_value(metric, feature, value) - _transform_value(metric, feature, reference)
    return float(min(weight * abs(gap), _MAX_DISTANCE))
