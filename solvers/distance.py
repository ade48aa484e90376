"""The weighted L1 distance that `Oracle.closest` minimises.

A negative weight marks a categorical feature. Any change of one, and any change to or from a
missing value, counts the absolute weight.
"""

import numpy as np

from ..models.features import Point, get_changed_mask
from ..runtime.arrays import Floats


def compute_feature_distances(point: Point, anchor: Point, weights: Floats) -> Floats:
    differences = np.abs(point - anchor)
    unweighted_distances = np.where(
        (weights < 0) | np.isnan(differences), get_changed_mask(point, anchor), differences
    )
    weighted_distances: Floats = np.abs(weights) * unweighted_distances
    return weighted_distances


def compute_distance(point: Point, anchor: Point, weights: Floats) -> float:
    return float(compute_feature_distances(point, anchor, weights).sum())
