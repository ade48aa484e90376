"""Importance sampling by exponential tilting, for a linear model that rarely accepts."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count

import numpy as np

from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount
from .knapsack import KnapsackInstance, compute_power_of_two
from .sampling import compute_confidence_sequence

_BATCH = 2048


def count_by_importance_sampling(
    knapsack: KnapsackInstance, delta: float, rng: np.random.Generator, deadline: Deadline
) -> Iterator[ModelCount]:
    """Sample options with weight times `2**(-tilt * size)`, so that about half the samples fit.

    A feasible sample is accepted with probability `2**(-tilt * remaining_capacity)`, which
    cancels the tilt. The count is then a known multiple of the acceptance rate, which is not
    small.
    """
    rounded_instance = next(knapsack.iterate_roundings())
    if rounded_instance.outer_capacity < 0 or not rounded_instance.items:
        return
    sizes = np.array([size for options, _ in rounded_instance.items for size in options], np.int64)
    logs = np.array(
        [math.log2(weight) for _, weights in rounded_instance.items for weight in weights]
    )
    lengths = [len(options) for options, _ in rounded_instance.items]
    starts = np.cumsum([0, *lengths[:-1]])
    low, high = -80.0, 8.0
    for _ in range(30):
        deadline.raise_if_expired()
        tilt = 2 ** ((low + high) / 2)
        totals = np.logaddexp2.reduceat(logs - tilt * sizes, starts)
        probabilities = np.exp2(logs - tilt * sizes - np.repeat(totals, lengths))
        fits = probabilities @ sizes <= rounded_instance.outer_capacity + 0.5
        low, high = (low, math.log2(tilt)) if fits else (math.log2(tilt), high)
    scale = (
        compute_power_of_two(math.fsum(totals) + tilt * rounded_instance.outer_capacity)
        * knapsack.factor
    )
    items = list(zip(np.split(sizes, starts[1:]), np.split(probabilities, starts[1:]), strict=True))
    inner_hits = outer_hits = 0
    for trials in count(_BATCH, _BATCH):
        sums = np.zeros(_BATCH, np.int64)
        for options, option_probabilities in items:
            deadline.raise_if_expired()
            sums += options[
                np.searchsorted(np.cumsum(option_probabilities[:-1]), rng.random(_BATCH))
            ]
        kept = sums[
            rng.exponential(size=_BATCH)
            >= (rounded_instance.outer_capacity - sums) * tilt * math.log(2)
        ]
        inner_hits += int(np.count_nonzero(kept <= rounded_instance.inner_capacity))
        outer_hits += int(np.count_nonzero(kept <= rounded_instance.outer_capacity))
        lower = math.ceil(
            Fraction(compute_confidence_sequence(inner_hits, trials, delta / 2)[0]) * scale
        )
        upper = math.floor(
            Fraction(compute_confidence_sequence(outer_hits, trials, delta / 2)[1]) * scale
        )
        yield ModelCount(
            round(scale * outer_hits / trials), lower, max(upper, lower), certain=False
        )
