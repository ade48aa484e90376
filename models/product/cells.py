"""The features and cells of a product."""

from dataclasses import dataclass

import numpy as np

from ...runtime.arrays import Floats, Ints
from ..cells import Cells


@dataclass(frozen=True, slots=True, eq=False)
class FactorMapping:
    """How one of the two cores reads the product's input."""

    features: Ints
    """For each of its features, the product's."""
    source_cells: Ints
    """For each of the product's cells, its own cell that contains it, or -1."""


def join_cells(
    first: Cells, second: Cells, duplicated_features: Ints
) -> tuple[Cells, FactorMapping, FactorMapping]:
    """Share all features but `duplicated_features`, whose second copies come last."""
    common, in_first, in_second = refine_cells(first, second)
    copied = np.flatnonzero(np.isin(common.feature, duplicated_features))
    ends = len(common) + np.cumsum(np.diff(common.start)[duplicated_features])
    cells = Cells(
        np.r_[common.start, ends],
        np.r_[common.low, common.low[copied]],
        np.r_[common.high, common.high[copied]],
        np.r_[common.integral, common.integral[duplicated_features]],
    )
    features = np.arange(common.n_features)
    moved = features.copy()
    moved[duplicated_features] = common.n_features + np.arange(len(duplicated_features))
    source_cells = np.r_[in_second, in_second[copied]]
    source_cells[copied] = -1
    return (
        cells,
        FactorMapping(features, np.r_[in_first, np.full(len(copied), -1)]),
        FactorMapping(moved, source_cells),
    )


def refine_cells(first: Cells, second: Cells) -> tuple[Cells, Ints, Ints]:
    """Return the overlaps of two sets of cells, and the cell of each set that each lies in."""
    if np.array_equal(first.start, second.start) and all(
        np.array_equal(a, b, equal_nan=True)
        for a, b in ((first.low, second.low), (first.high, second.high))
    ):
        return first, np.arange(len(first)), np.arange(len(first))
    pairs = [_intersect_cells(first, second, feature) for feature in range(first.n_features)]
    a, b = np.hstack(pairs)
    start = np.cumsum([0, *(pair.shape[1] for pair in pairs)])
    low, high = np.maximum(first.low[a], second.low[b]), np.minimum(first.high[a], second.high[b])
    return Cells(start, low, high, first.integral), a, b


def _intersect_cells(first: Cells, second: Cells, feature: int) -> Ints:
    def get_lows(cells: Cells) -> Floats:
        return cells.low[cells.start[feature] : cells.start[feature + 1]]

    starts = np.union1d(get_lows(first), get_lows(second))  # NaN sorts last, like the missing cell
    cell_indices, inside = [], np.ones(len(starts), bool)
    for cells in (first, second):
        local = np.searchsorted(get_lows(cells), starts, side="right") - 1
        cell_indices.append(cell := cells.start[feature] + local)
        both_missing = np.isnan(starts) & np.isnan(cells.high[cell])
        inside &= (local >= 0) & ((starts <= cells.high[cell]) | both_missing)
    return np.array(cell_indices)[:, inside]
