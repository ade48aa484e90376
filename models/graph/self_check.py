"""Compares a graph's outputs with those of the runtime from which it was imported."""

import numpy as np

from ...runtime.arrays import Floats
from .rounding import RoundingAnalysis

_OUTPUT_ROUNDINGS = 64
"""A difference of this many roundings of the largest output passes without further analysis."""
_FIRST_ORDER_FACTOR = 4


def is_rounding_error(
    analysis: RoundingAnalysis, row: Floats, weights: Floats, gap: float, magnitude: float
) -> bool:
    """Whether rounding explains a `gap` in `weights @ outputs` at `row`, for outputs this large."""
    excess = gap - _OUTPUT_ROUNDINGS * analysis.roundoff * magnitude
    if excess <= 0:
        return True
    return not excess > _FIRST_ORDER_FACTOR * analysis.estimate_errors(row[None], weights)[0]


def compare_outputs(
    analysis: RoundingAnalysis, rows: Floats, actual: Floats
) -> tuple[float, tuple[Floats, Floats] | None]:
    """Return the largest difference, and a pair of values whose difference is not rounding."""
    expected, largest_gap = analysis.graph.compute_scores(rows), 0.0
    if actual.shape != expected.shape:
        return np.inf, (actual[0], expected[0])
    for row, outputs, scores in zip(rows, actual, expected, strict=True):
        if np.isfinite(outputs).all() and np.isfinite(scores).all():
            gaps = np.abs(outputs - scores)
            index, largest_gap = gaps.argmax(), max(largest_gap, gaps.max())
            weights = 1.0 * (np.arange(len(gaps)) == index)
            if not is_rounding_error(analysis, row, weights, gaps[index], np.abs(scores).max()):
                return largest_gap, (outputs[index], scores[index])
    return largest_gap, None


def find_expected_label(
    analysis: RoundingAnalysis, row: Floats, actual: int, *, last_wins: bool, resolution: float
) -> int:
    """Return the index of the graph's label, or `actual` if rounding explains the difference.

    Where the logits are exact multiples of more than `resolution`, ties must agree too.
    """
    logits = analysis.graph.compute_scores(row[None])[0]
    class_weights = np.eye(len(logits)) if len(logits) > 1 else np.array([[0.0], [1.0]])
    scores = class_weights @ logits
    winners = np.flatnonzero(scores == scores.max())
    if not len(winners) or actual == (expected := int(winners[-1 if last_wins else 0])):
        return actual
    if not (row % 1).any() and analysis.find_exact_grid(np.abs(row)) > resolution:
        return expected
    weights, magnitude = class_weights[expected] - class_weights[actual], np.abs(logits).max() + 1
    return (
        actual
        if is_rounding_error(analysis, row, weights, weights @ logits, magnitude)
        else expected
    )
