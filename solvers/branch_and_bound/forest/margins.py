"""The contribution of each leaf to the margins of one disjunct."""

from dataclasses import dataclass, field

import numpy as np

from ....models.exact import ROUNDOFF, UNDERFLOW
from ....models.forest import Forest
from ....models.goal import Goal
from ....runtime.arrays import Floats, Ints

_MAX_SCALE_EXPONENT = 10


@dataclass(frozen=True, slots=True, eq=False)
class LeafMargins:
    margins: Floats
    base: Floats
    representatives: Ints
    """For each leaf, the first leaf with the same margins."""
    reject_threshold: float
    """A point with a computed margin below this violates the disjunct."""
    accept_threshold: float
    """A point with all computed margins above this satisfies it."""
    scale: float
    rejected_ties: set[bytes] = field(default_factory=set)
    """Hashes of the leaf combinations between the thresholds that `goal.accepts` rejected."""

    @classmethod
    def from_goal(cls, forest: Forest, goal: Goal, disjunct: int) -> LeafMargins:
        rows = goal.get_rows(disjunct)
        weights, offsets = goal.weights[rows], goal.tie_free_offsets[rows]
        if not len(weights):
            weights = np.zeros((1, forest.n_outputs))
            offsets = np.array([1 + 2 * goal.rounding_tolerance])
        used = np.flatnonzero(weights.any(axis=0))
        leaves, weights, start = forest.leaf_values[:, used], weights[:, used], forest.base[used]
        if len(weights) > 1 and not goal.grid:
            factors = _equilibrate_rows(leaves @ weights.T)
            weights, offsets = weights * factors[:, None], offsets * factors
        largest = len(forest.roots) * np.abs(leaves).max(axis=0, initial=0) + np.abs(start)
        scale = float((np.abs(weights) @ largest + np.abs(offsets)).max())
        error = (len(forest.roots) + len(used) + len(weights) + 4) * ROUNDOFF * scale + UNDERFLOW
        return cls(
            margins=np.ascontiguousarray(leaves @ weights.T),
            base=weights @ start + offsets,
            representatives=find_first_duplicates(leaves),
            reject_threshold=goal.grid / 2 - goal.rounding_tolerance - error,
            accept_threshold=goal.rounding_tolerance + error - goal.grid / 2,
            scale=scale,
        )


def _equilibrate_rows(margins: Floats) -> Floats:
    """Return powers of two, at most 1, that give the rows' leaves a similar spread.

    The subgradient steps on the rows' weights assume that. A factor below 1 only widens the band
    around 0 in which a point goes to `goal.accepts`.
    """
    spreads = np.array([column[column != 0].std() if column.any() else 0 for column in margins.T])
    target = spreads[spreads > 0].min(initial=np.inf)
    exponents = np.log2(np.maximum(spreads / target, 1)).astype(int)
    scales: Floats = np.ldexp(1.0, -np.minimum(exponents, _MAX_SCALE_EXPONENT))
    return scales


def find_first_duplicates(rows: Floats) -> Ints:
    """Return, for each of `rows`, the index of the first equal row."""
    if not rows.shape[1]:
        return np.zeros(len(rows), np.int64)
    order = np.lexsort(rows.T)
    starts = np.append(True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1))
    first_indices = np.empty(len(rows), np.int64)
    first_indices[order] = order[starts][np.cumsum(starts) - 1]
    return first_indices
