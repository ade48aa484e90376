"""Row scaling, so that a solver's tolerances cannot remove a feasible point."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ...runtime.arrays import Bools, Floats
from .program import Milp

_SMALLEST_TERM = 2e-6
"""Just above the usual feasibility tolerance, below which presolve is unreliable."""
_SMALLEST_COEFFICIENT = 1e-8
"""HiGHS silently drops coefficients of 1e-9 and less."""


def scale_rows(milp: Milp) -> Milp:
    """Return a relaxation without tiny or huge numbers, for variables between 0 and a bound.

    Each row is scaled by a power of two. A term too small for a solver to respect is removed, and
    the row's sides move outward by all that it could have added.
    """
    matrix, count = milp.matrix, len(milp.row_low)
    rows, variables = np.repeat(np.arange(count), np.diff(matrix.indptr)), matrix.indices
    unit = np.where(milp.integral, milp.high, np.minimum(milp.high, 1.0))
    largest = np.zeros(count)
    np.maximum.at(largest, rows, np.abs(matrix.data) * unit[variables])
    shift = np.where(largest > 0, -np.frexp(largest * 0.75)[1], 0)
    values = np.ldexp(matrix.data, shift[rows])
    terms = values * milp.high[variables]
    tiny = (np.abs(terms) < _SMALLEST_TERM) | (np.abs(values) < _SMALLEST_COEFFICIENT)

    def sum_by_row(parts: Floats, mask: Bools) -> Floats:
        return np.bincount(rows[mask], parts[mask], count).astype(np.float64)

    positive_terms, negative_terms = np.maximum(terms, 0), np.minimum(terms, 0)
    with np.errstate(over="ignore"):
        low = np.ldexp(milp.row_low, shift) - sum_by_row(positive_terms, tiny)
        high = np.ldexp(milp.row_high, shift) - sum_by_row(negative_terms, tiny)
    min_activity, max_activity = (
        sum_by_row(negative_terms, ~tiny) - 1,
        sum_by_row(positive_terms, ~tiny) + 1,
    )
    kept = values[~tiny], (rows[~tiny], variables[~tiny])
    return replace(
        milp,
        matrix=sparse.csr_array(kept, shape=matrix.shape),
        row_low=np.where(low < min_activity, -np.inf, np.minimum(low, max_activity)),
        row_high=np.where(high > max_activity, np.inf, np.maximum(high, min_activity)),
    )
