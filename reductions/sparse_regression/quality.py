"""Out-of-sample error estimates for a sparse explanation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Bools, Floats
from ..results import Status

type Labeller = Callable[[Bools, np.random.Generator], Floats]
"""Maps flip masks, one per sample, to the model's outputs."""


class Quality(NamedTuple):
    fresh_fidelity: float
    """The mean squared error on fresh samples."""
    precision_error: float
    """The mean of `|f(z) - f(x)|` over fresh samples on which the rule gives f(x)."""
    precision_bound: float
    """`sqrt(F / p)`, which the precision error cannot exceed, with `fresh_fidelity` for F."""


class PathPoint(NamedTuple):
    k: int
    fidelity: float
    status: Status


def get_flip_probability(sigma: float) -> float:
    odds = math.exp(-sigma)
    return odds / (1 + odds)


def draw_flips(rng: np.random.Generator, count: int, feature_count: int, sigma: float) -> Bools:
    return rng.random((count, feature_count)) < get_flip_probability(sigma)


def compute_sample_bound(d: int, k: int, epsilon: float, delta: float = 0.05) -> int:
    """Return the sample complexity of Koriche et al. (2025), for outputs in [-1, 1]."""
    logs = 32 * math.log(2 * d) + 8 * math.log(2 / delta)
    return math.ceil(logs * (k + 1) ** 2 / epsilon**4)


def estimate_quality(
    label: Labeller, weights: Floats, fx: float, sigma: float, count: int, rng: np.random.Generator
) -> Quality:
    """Estimate the errors of the rule `fx - 2 * flips @ weights` on `count` fresh samples."""
    flips = draw_flips(rng, count, len(weights), sigma)
    fidelity = float(np.mean((fx - 2 * (flips @ weights) - label(flips, rng)) ** 2))
    # The rule gives f(x) when nothing in it flips, and when the flipped weights cancel exactly.
    # Only the flips inside the rule decide that, so resample the others for those patterns.
    support = np.flatnonzero(weights)
    no_flip_probability = (1 - get_flip_probability(sigma)) ** len(support)
    patterns = flips[:, support]
    near = np.abs(patterns @ weights[support]) <= 1e-9 * np.abs(weights).sum()
    cancelling = [
        pattern
        for pattern in patterns[near & patterns.any(axis=1)]
        if math.fsum(weights[support][pattern]) == 0
    ]
    flips = draw_flips(rng, count, len(weights), sigma)
    flips[:, support] = False
    if cancelling:
        mixed = rng.binomial(
            count, len(cancelling) / (len(cancelling) + count * no_flip_probability)
        )
        flips[:mixed, support] = rng.choice(cancelling, mixed)
    precision = float(np.mean(np.abs(label(flips, rng) - fx)))
    return Quality(
        fidelity,
        precision,
        math.sqrt(fidelity / no_flip_probability) if no_flip_probability else math.inf,
    )
