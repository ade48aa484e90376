"""Widens the domains inferred from `data` to cover what the fitted model knows.

`data` may be a few rows. If it is the training table, nothing here changes a domain.
"""

import math
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

import numpy as np

from ...models.features import FULL_PRECISION, DomainOrigin, Region
from ...models.forest import Forest
from ...runtime.arrays import Bools, Floats, Ints
from .knowledge import FittedRange, ModelKnowledge
from .operations import MAX_VALUE, evaluate_chain, find_crossings
from .table_space import TableSpace

RANGE_TOLERANCE = 1e-6
"""The relative error of a fitted statistic, which may have been computed in float32."""
_BOOLEAN_THRESHOLDS = np.array([0.0, 0.5, 1.0])
"""Where LightGBM, scikit-learn and XGBoost split a column of 0 and 1."""


def cover_fitted_ranges(space: TableSpace, knowledge: ModelKnowledge) -> TableSpace:
    """Include the ranges that scalers and discretisers recorded in their training data."""
    low, high = space.domain.low.copy(), space.domain.high.copy()
    extensible, shown_boolean = _get_extensible_mask(space), np.zeros(len(space), bool)
    for fitted in knowledge.fitted_ranges:
        feature, chain = fitted.column.source, fitted.column.chain or ()
        if any(len(getattr(operation, "turning_points", ())) for operation in chain):
            continue
        bounds = sorted(evaluate_chain(chain, np.array([low[feature], high[feature]])).tolist())
        if fitted.variance and not chain:
            boolean_variance = fitted.low * (1 - fitted.low)
            shown_boolean[feature] = math.isclose(fitted.variance, boolean_variance, rel_tol=1e-6)
            fitted = FittedRange(fitted.column, 0, 1) if shown_boolean[feature] else fitted
        if extensible[feature] and (levels := _find_uncovered_levels(fitted, *bounds)):
            for value in find_crossings(chain, np.array(levels)).tolist():
                # Undo the chain's rounding error, so that it does not add a unit of precision.
                value = float(f"{value:.12g}")
                low[feature], high[feature] = min(low[feature], value), max(high[feature], value)
    return _confirm_boolean(_widen_ranges(space, low, high), shown_boolean)


def _find_uncovered_levels(fitted: FittedRange, low: float, high: float) -> list[float]:
    tolerance = RANGE_TOLERANCE * max(abs(fitted.low), abs(fitted.high), high - low)
    levels = [fitted.low, fitted.high]
    if fitted.is_magnitude:
        levels = [-fitted.high if -low > high else fitted.high]
    # Bhatia-Davis inequality: a variable within [low, high] has no larger variance than this.
    max_variance = (high - fitted.low + tolerance) * (fitted.low - low + tolerance)
    if fitted.variance > max(max_variance, 0):
        deviation = math.sqrt(fitted.variance)
        levels = [fitted.low - deviation, fitted.high + deviation]
        if levels[0] <= 0 <= min(low, fitted.low):  # a skewed column that is never negative
            levels[0] = fitted.low
    return [level for level in levels if not low - tolerance <= level <= high + tolerance]


def cover_thresholds(
    space: TableSpace, forest: Forest, knowledge: ModelKnowledge, *, splits_on_missing: bool = False
) -> TableSpace:
    """Include both sides of every threshold of `forest`.

    With `splits_on_missing`, a feature's outermost threshold may lie beyond the training data and
    only separate the missing values, as in XGBoost and LightGBM.
    """
    cells, domain = forest.cells, space.domain
    nodes, edges = _find_threshold_edges(forest, space)
    features = cells.feature[edges]
    below, above = cells.high[edges - 1], cells.low[edges]
    is_outside = (below < domain.low[features]) | (above > domain.high[features])
    is_needed = is_outside & ~np.isin(nodes, nodes[~is_outside])

    is_artefact = np.isin(features, list(knowledge.constant_imputed))
    if splits_on_missing:
        first, last = np.full(len(space), len(cells)), np.zeros(len(space), np.int64)
        np.minimum.at(first, features, edges)
        np.maximum.at(last, features, edges)
        is_artefact |= (edges == first[features]) | (edges == last[features])
    is_needed &= ~(is_artefact & _find_split_nodes(forest, space)[nodes])
    is_needed &= _get_extensible_mask(space)[features]

    low, high = domain.low.copy(), domain.high.copy()
    np.minimum.at(low, features[is_needed], below[is_needed])
    np.maximum.at(high, features[is_needed], above[is_needed])
    return _widen_ranges(space, low, high)


def cover_boolean_thresholds(space: TableSpace, forest: Forest) -> TableSpace:
    """Confirm the Boolean default if each such feature has at most one threshold, a usual one.

    `forest` must read those features as real, since integer cells hide the thresholds' values.
    """
    cells = forest.cells
    edges = np.unique(_find_threshold_edges(forest, space)[1])
    edges = edges[space.origins[cells.feature[edges]] & DomainOrigin.ASSUMED > 0]
    below, above = cells.high[edges - 1], cells.low[edges]
    is_usual = np.isclose(above[:, None], _BOOLEAN_THRESHOLDS, atol=1e-6).any(axis=1)
    is_boolean = is_usual & (below >= 0) & (above <= 1)
    is_shown = len(edges) > 0 and is_boolean.all() and np.diff(cells.feature[edges]).all()
    return _confirm_boolean(space, np.full(len(space), is_shown))


def _find_threshold_edges(forest: Forest, space: TableSpace) -> tuple[Ints, Ints]:
    """Return the nodes and edges between numeric cells, except around a sentinel's own cell."""
    cells, edges = forest.cells, forest.edges
    nodes = np.repeat(np.arange(len(forest.feature)), np.diff(forest.edge_start))
    keep = ~space.enumerated_mask[cells.feature[edges]] & (np.abs(cells.low[edges]) < MAX_VALUE)
    nodes, edges = nodes[keep], edges[keep]
    start, end = cells.low[edges[:-1]], cells.high[edges[1:] - 1]
    is_pair = (nodes[:-1] == nodes[1:]) & np.isclose(start, end, rtol=RANGE_TOLERANCE, atol=1e-30)
    keep = np.ones(len(edges), bool)
    keep[:-1] &= ~is_pair
    keep[1:] &= ~is_pair
    return nodes[keep], edges[keep]


def _find_split_nodes(forest: Forest, space: TableSpace) -> Bools:
    """Return the nodes that send a missing value or sentinel another way than the bounds."""
    cells, nodes = forest.cells, np.arange(len(forest.feature))
    domain, sentinels = space.domain, space.domain.low.copy()
    sentinels[list(space.numeric_sentinels)] = list(space.numeric_sentinels.values())
    missing = np.where(domain.missing, np.nan, np.clip(sentinels, domain.low, domain.high))
    points = np.array([domain.low, domain.high, missing])
    branches = [forest.get_branches(nodes, row[forest.feature]) for row in cells.locate(points)]
    return np.asarray(np.ptp(branches, axis=0) > 0)


def _get_extensible_mask(space: TableSpace) -> Bools:
    mask: Bools = space.origins & DomainOrigin.DATA > 0
    mask &= ~space.enumerated_mask & ~space.bool_dtype_mask & ~np.isnan(space.domain.low)
    mask[list(space.declared)] = False
    return mask


def _widen_ranges(space: TableSpace, low: Floats, high: Floats) -> TableSpace:
    """Round the new bounds outward to the column's precision. A sentinel stays outside."""
    domain, origins = space.domain, space.origins.copy()
    widened = np.flatnonzero((low < domain.low) | (high > domain.high))
    if not len(widened):
        return space
    for feature in widened.tolist():
        sentinel = space.sentinels[feature].value if feature in space.sentinels else math.nan
        for new, old, rounding in (
            (low, domain.low, ROUND_FLOOR),
            (high, domain.high, ROUND_CEILING),
        ):
            if new[feature] != old[feature]:
                rounded = _round_bound(new[feature], space.decimals[feature], rounding)
                if not (rounded or space.integral[feature]):  # 0 may be invalid, as for log
                    rounded = _round_bound(new[feature], FULL_PRECISION, rounding)
                new[feature] = rounded
            if low[feature] <= sentinel <= high[feature] and new[feature] == sentinel:
                new[feature] = old[feature]
    origins[widened] |= DomainOrigin.MODEL
    wider = Region(low, high, domain.missing)
    return replace(space, domain=wider, origins=origins).with_rounded_bounds()


def _round_bound(value: float, decimals: int, rounding: str) -> float:
    number = Decimal(repr(float(value)))
    if decimals == FULL_PRECISION:
        return float(Context(6, rounding).plus(number))
    return float(Context(60, rounding).quantize(number, Decimal(10) ** -int(decimals))) + 0.0


def _confirm_boolean(space: TableSpace, shown_boolean: Bools) -> TableSpace:
    confirmed = shown_boolean & (space.origins & DomainOrigin.ASSUMED > 0)
    if not confirmed.any():
        return space
    return replace(space, origins=np.where(confirmed, DomainOrigin.MODEL, space.origins))
