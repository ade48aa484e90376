"""The multiple-choice encoding of a metric that is piecewise constant in every feature.

A feature selects at most one *level*: an interval from the anchor within which its distance is at
most the level's cost. The LP relaxation is the convex envelope of each feature's distance.
"""

from dataclasses import dataclass

import numpy as np

from ...models.features import Region
from ...models.metric import Metric
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from .constraints import AffineForm, make_sum, sum_forms
from .network import NetworkEncoding

_MAX_LISTED_VALUES = 1000


@dataclass(frozen=True, eq=False)
class Levels:
    """Parallel arrays, one entry per level. `cost` is in addition to the anchor's distance."""

    feature: Ints
    low: Floats
    high: Floats
    cost: Floats

    @classmethod
    def from_metric(cls, question: Question, metric: Metric, integral: Bools) -> Levels | None:
        """Return `None` if a feature can be missing, or its distance is not piecewise constant."""
        region, anchor, blocks = question.region, question.anchor, [np.empty((4, 0))]
        for feature in np.flatnonzero(region.free_mask).tolist():
            low, high, value = region.low[feature], region.high[feature], anchor[feature]
            is_uniform = metric.unordered_mask[feature] or not metric.weights[feature]
            if region.missing[feature]:
                return None
            if is_uniform:
                ends = np.array([low if low != value else high])
            elif feature in metric.transforms:
                knots = metric.transforms[feature].knots
                knots = np.ceil(knots) if integral[feature] else knots
                tops = knots - 1 if integral[feature] else np.nextafter(knots, -np.inf)
                ends = np.r_[low, knots[knots < value], tops[tops > value], high]
                ends = np.setdiff1d(np.clip(ends, low, high), [value])
            elif integral[feature] and high - low < _MAX_LISTED_VALUES:
                ends = np.setdiff1d(np.arange(low, high + 1), [value])
            else:
                return None
            terms = metric.compute_terms(np.full(len(ends) + 1, feature), np.r_[value, ends])
            bounds = (
                (low, high) if is_uniform else (np.minimum(ends, value), np.maximum(ends, value))
            )
            blocks.append(np.array(np.broadcast_arrays(feature, *bounds, terms[1:] - terms[0])))
        features, lows, highs, costs = np.hstack(blocks)
        return cls(features.astype(np.int64), lows, highs, costs)

    def select(self, mask: Bools) -> Levels:
        return Levels(self.feature[mask], self.low[mask], self.high[mask], self.cost[mask])

    def get_hull(self, question: Question) -> Region:
        """Return the smallest box that holds the anchor and all these levels."""
        low, high = question.anchor.copy(), question.anchor.copy()
        np.minimum.at(low, self.feature, self.low)
        np.maximum.at(high, self.feature, self.high)
        return Region(low, high, question.region.missing)

    def add_to(self, encoding: NetworkEncoding) -> Ints:
        """Confine each feature to its selected level, and return one binary per level."""
        builder, anchor = encoding.builder, encoding.question.anchor
        variables = builder.add_variables(len(self.cost), integral=True)
        for feature in np.unique(self.feature).tolist():
            is_own, states = self.feature == feature, encoding.inputs.get_states(feature)
            builder.add_entries(builder.add_rows(1, high=1), variables[is_own], 1)
            for sign, ends, bounds in ((1.0, self.high, states.low), (-1.0, self.low, states.high)):
                limit = make_sum(variables[is_own], ends[is_own] - anchor[feature])
                value = sum_forms(map(AffineForm.__mul__, states.indicators, bounds, strict=True))
                form = (limit + AffineForm(anchor[feature]) - value - states.offset) * sign
                form.add_nonnegative_row(builder)
        return variables
