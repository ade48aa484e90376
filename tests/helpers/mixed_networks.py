"""Random networks over every kind of feature, with questions whose points can be listed."""

from fractions import Fraction
from itertools import pairwise, product

import numpy as np

from sufficit.models.cells import Cells
from sufficit.models.features import Region
from sufficit.models.goal import Goal
from sufficit.models.network import Layer, Network
from sufficit.models.question import Question

# Per kind, its cells as (low, high, has a flag, has a value).
_KINDS = {
    "boolean": [(0, 1, False, True)],
    "integer": [(-2, 3, False, True)],
    "category": [(0, 0, True, False), (1, 1, False, False), (2, 2, True, False)],
    "bins": [(-1, 0, True, False), (1, 3, True, True)],
    "imputed": [(0, 2, False, True), (np.nan, np.nan, True, False)],
}


def make_random_question(seed, *, real=False, integer_weights=False):
    """Return a network, a question, and its admitted points: on a grid if features are `real`."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(list(_KINDS), rng.integers(1, 6)).tolist()
    n = len(kinds)
    integral = np.array([not (real and kind in ("integer", "imputed")) for kind in kinds])
    low, high, flagged, valued = np.array(
        [cell for kind in kinds for cell in _KINDS[kind]], float
    ).T
    start = np.cumsum([0, *(len(_KINDS[kind]) for kind in kinds)])
    mask = np.concatenate([flagged, valued]) > 0
    flags, values = np.where(mask, np.cumsum(mask) - 1, -1).reshape(2, -1)

    def draw(*shape):
        return (
            rng.integers(-2, 3, shape).astype(float) if integer_weights else rng.normal(size=shape)
        )

    widths = [mask.sum(), *rng.integers(1, 12, rng.integers(1, 5))]
    layers = tuple(
        Layer.from_arrays(
            draw(a, b), draw(b), rng.random(b) < (0.85 if depth < len(widths) - 2 else 0.1)
        )
        for depth, (a, b) in enumerate(pairwise(widths))
    )
    network = Network(Cells(start, low, high, integral), flags, values, layers)

    domain = Region(
        np.fmin.reduceat(low, start[:-1]),
        np.fmax.reduceat(high, start[:-1]),
        np.array([kind == "imputed" for kind in kinds]),
    )
    axes = [
        [*np.arange(a, b + 0.1, 1 if is_integer else 0.5), *[np.nan] * int(missing)]
        for a, b, missing, is_integer in zip(
            domain.low, domain.high, domain.missing, integral, strict=True
        )
    ]
    points = np.array(list(product(*axes)))
    anchor = points[rng.integers(len(points))]
    region = domain.fix_features(rng.random(n) < 0.15, anchor)
    costs = rng.integers(1, 4, n) if rng.random() < 0.4 else None
    budget = int(rng.integers(0, n + 2)) if rng.random() < 0.7 else None
    scope = Question(region, None, anchor, budget, costs)
    points = points[[scope.is_feasible(point) for point in points]]
    goal = _make_boundary_goal(rng, network, points, draw)
    return network, Question(region, goal, anchor, budget, costs), points


def _make_boundary_goal(rng, network, points, draw):
    """A goal that the best of the points only just meets, or only just misses."""
    start = np.cumsum([0, *rng.integers(1, 4, rng.integers(1, 4))])
    weights, strict = draw(start[-1], network.n_outputs), rng.random(start[-1]) < 0.5
    offsets, margins = draw(start[-1]), network.compute_scores(points)[0] @ weights.T
    for start_index, end_index in pairwise(start):
        best = (margins + offsets)[:, start_index:end_index].min(axis=1).max()
        offsets[start_index:end_index] -= best + rng.choice([-0.25, 0, 0.25, 0.25, 1])

    def accepts(point):
        scores = network.compute_exact_scores(point)
        exact = [
            sum(Fraction(w) * s for w, s in zip(row, scores, strict=True)) + Fraction(offset)
            for row, offset in zip(weights, offsets, strict=True)
        ]
        met = [m > 0 if above else m >= 0 for m, above in zip(exact, strict, strict=True)]
        return any(all(met[start_index:end_index]) for start_index, end_index in pairwise(start))

    return Goal(weights, offsets, strict, start, accepts)
