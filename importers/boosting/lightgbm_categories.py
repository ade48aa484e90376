"""Recovers which columns of a LightGBM model were pandas categories, and their labels.

LightGBM stores the labels of every `category` column in order, but not the columns' indices. It
also treats an ordered one as numeric, and a plain integer column may be declared categorical.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.arrays import Floats
from ..tabular.data import ReferenceData
from ..tabular.knowledge import Categories
from ..tabular.values import is_missing

_CATEGORICAL_BONUS = 8
_EXACT_RANGE_BONUS = 16


def find_categories(
    booster: Any,
    feature_infos: Sequence[str],
    data: ReferenceData | None,
    sources: Mapping[int, int],
) -> tuple[dict[int, Categories], set[int]]:
    """Return the categories by column, and the columns that are ambiguous without `data`.

    `sources` has the column of `data` behind each model column that no step has transformed.
    """
    codes = {
        index: sorted(code for code in map(int, info.split(":")) if code >= 0)
        for index, info in enumerate(feature_infos)
        if info != "none" and info[0] != "["
    }
    params = booster.params
    declared = params.get("categorical_column") or params.get("categorical_feature") or ()
    codes = {index: [] for index in declared if isinstance(index, int)} | codes
    result = {index: Categories(tuple(values)) for index, values in codes.items()}
    if not (stored := booster.pandas_categorical):
        return result, set()
    scores = np.array(
        [
            [_score_range(info, codes.get(index), len(labels)) for labels in stored]
            for index, info in enumerate(feature_infos)
        ]
    )
    if data is not None:
        _restrict_by_data(scores, stored, data, sources)
    assignment, ambiguous = _align_label_lists(scores)
    if data is None:
        assignment = {index: item for index, item in assignment.items() if index not in ambiguous}
        result = {index: hint for index, hint in result.items() if index not in ambiguous}
    for index, item in assignment.items():
        result[index] = Categories(
            tuple(stored[item]), ordered=index not in codes, as_category=True
        )
    return result, ambiguous if data is None else set()


def _score_range(info: str, codes: list[int] | None, label_count: int) -> float:
    """Score the hypothesis that a column held the codes of `label_count` categories."""
    if codes is not None:
        low, high, bonus = 0.0, float(max(codes, default=0)), _CATEGORICAL_BONUS
    else:
        low, high = (0.0, 0.0) if info == "none" else map(float, info[1:-1].split(":"))
        bonus = 0
    if not (low.is_integer() and high.is_integer() and low >= 0 and high < label_count):
        return -np.inf
    # LightGBM omits rare categories, so the codes of a categorical column may end early.
    is_exact = high == label_count - 1 or (codes is not None and label_count > _EXACT_RANGE_BONUS)
    return bonus + _EXACT_RANGE_BONUS * is_exact


def _restrict_by_data(
    scores: Floats, stored: Sequence[Sequence[Any]], data: ReferenceData, sources: Mapping[int, int]
) -> None:
    """Raise the score of a column that has the dtype `category`, and then by its shared labels."""
    weight = (_CATEGORICAL_BONUS + _EXACT_RANGE_BONUS) * (len(stored) + 1)
    for index, feature in sources.items():
        if np.isfinite(scores[index]).any():
            values = {value for value in data.get_distinct_values(feature) if not is_missing(value)}
            is_category = hasattr(data.dtypes[feature], "categories")
            has_text = any(isinstance(value, str) for value in values)
            for item, labels in enumerate(stored):
                is_shared, is_subset = not values.isdisjoint(labels), values.issubset(labels)
                scores[index, item] += weight * (
                    4 * is_category + 2 * has_text + is_shared + is_subset
                )


def _align_label_lists(scores: Floats) -> tuple[dict[int, int], set[int]]:
    """Assign the label lists to increasing columns with the highest total, by dynamic programming.

    Return one optimal assignment, and the columns on which the optimal assignments differ.
    """
    prefix, suffix = (
        _compute_best_totals(scores),
        _compute_best_totals(scores[::-1, ::-1])[::-1, ::-1],
    )
    if not np.isfinite(best := prefix[-1, -1]):
        return {}, set(range(len(scores)))
    can_take = prefix[:-1, :-1] + scores + suffix[1:, 1:] == best
    can_skip = (prefix[:-1] + suffix[1:] == best).any(axis=1)
    assignment: dict[int, int] = {}
    for index, row in enumerate(scores):
        item = len(assignment)
        if item < len(row) and row[item] + suffix[index + 1, item + 1] == suffix[index, item]:
            assignment[index] = item
    return assignment, set(np.flatnonzero(can_take.sum(axis=1) + can_skip > 1).tolist())


def _compute_best_totals(scores: Floats) -> Floats:
    """Entry (i, j) is the best total for the first j label lists within the first i columns."""
    totals = np.full(np.add(scores.shape, 1), -np.inf)
    totals[:, 0] = 0
    for index, row in enumerate(scores):
        totals[index + 1, 1:] = np.maximum(totals[index, 1:], totals[index, :-1] + row)
    return totals
