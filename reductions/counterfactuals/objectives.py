"""The metrics that a counterfactual minimises."""

from functools import cached_property
from typing import Any

import numpy as np

from ...importers.expression_parser import get_numeric_labels
from ...importers.statistics import read_sorted_columns
from ...importers.tabular.values import is_missing
from ...models.features import FeatureSpace, Point
from ...models.metric import Metric, StepFunction
from ...runtime.arrays import Floats, Ints


def build_unit_metric(space: FeatureSpace, point: Point, derived_features: Ints) -> Metric:
    """The L1 distance in the features' own units. An ordinal feature counts its ranks."""
    weights = np.where(space.enumerated_mask, -1.0, 1.0)
    weights[list(space.ordinal)], weights[derived_features] = 1.0, 0.0
    return Metric(point, weights)


class DataStatistics:
    """The scales and distributions of the columns of `data`."""

    def __init__(self, space: FeatureSpace, data: Any) -> None:
        self._space, self._columns = space, read_sorted_columns(space, data)

    def build_metric(self, objective: str, point: Point, costs: Floats) -> Metric:
        """Return the `distance` or `percentile` metric from `point`, with these feature costs."""
        if objective == "percentile":
            scales, transforms = np.ones(len(point)), self._distributions
        else:
            scales, transforms = self._scales, self._label_values
        space = self._space
        is_unordered = np.isnan(point)
        for feature, labels in space.labels.items():
            is_unordered[feature] = feature not in transforms or is_missing(
                labels[int(point[feature])]
            )
        weights = np.where(is_unordered, -costs, costs / scales)
        transforms = {f: function for f, function in transforms.items() if weights[f] > 0}
        return Metric(point, weights, transforms)

    @cached_property
    def _label_values(self) -> dict[int, StepFunction]:
        """For each enumerated feature of ascending numbers, the map from its codes to them."""
        functions = {}
        for feature in self._space.ordinal:
            labels = get_numeric_labels(self._space, feature)
            if labels is not None and not (np.diff(labels) < 0).any():
                knots = np.arange(1.0, len(labels))
                functions[feature] = StepFunction(knots, np.fmax.accumulate(labels))
        return functions

    @cached_property
    def _scales(self) -> Floats:
        """Each column's median absolute deviation or, where that is 0, its range."""
        domain, scales = self._space.domain, []
        for feature, column in enumerate(self._columns):
            ends = np.array([domain.low[feature], domain.high[feature]])
            if (function := self._label_values.get(feature)) is not None:
                column, ends = function.evaluate(column), function.evaluate(ends)
            spreads = (
                [np.median(np.abs(column - np.median(column))), np.ptp(column)]
                if len(column)
                else []
            )
            scales.append(next((spread for spread in (*spreads, np.ptp(ends)) if spread > 0), 1.0))
        return np.array(scales)

    @cached_property
    def _distributions(self) -> dict[int, StepFunction]:
        """The empirical distribution function of each ordered feature."""
        functions = {}
        for feature, column in enumerate(self._columns):
            if self._space.get_kind(feature) != "categorical":
                knots, counts = np.unique(column, return_counts=True)
                levels = np.r_[0, np.cumsum(counts)] / max(1, len(column))
                functions[feature] = StepFunction(knots, levels)
        return functions
