"""Monte Carlo counting with a confidence sequence, which is valid under optional stopping."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from ...models.graph.network import GraphNetwork
from ...models.network import Network
from ...runtime.arrays import Bools
from ...solvers.contract import ModelCount
from .problem import CountingProblem

_WORK_PER_BATCH = 100_000_000
"""Multiplications per batch: a few hundredths of a second."""
_NUMBERS_PER_BATCH = 1 << 20


class MonteCarloSampler:
    def __init__(self, problem: CountingProblem, delta: float, rng: np.random.Generator) -> None:
        self._problem, self._delta, self._rng = problem, delta, rng
        self.hits = self.trials = 0
        core, distribution = problem.classifier.core, problem.distribution
        self._run_trials: Callable[[int], Bools] = lambda n: problem.evaluate_points(
            distribution.draw_samples(rng, n)
        )
        width, overhead = core.cells.n_features, 300
        if isinstance(core, Network):
            region, free = distribution.region, distribution.region.free_mask
            bits = (region.high - region.low == 1) & ~region.missing
            if core.has_identity_encoding and not distribution.marginals and bits[free].all():
                self._run_trials, overhead = self._make_boolean_trial(core), 20
            width = core.n_columns + sum(len(layer.bias) for layer in core.layers)
            work = sum(layer.weights.size for layer in core.layers) + overhead * width
        elif isinstance(core, GraphNetwork):
            width = 4 * sum(node.size for node in core.graph.nodes)
            work = (
                5 * sum(weights.entry_count for weights in core.graph.linear_maps)
                + overhead * width
            )
        else:
            width += len(core.roots) * core.n_outputs
            work = overhead * width + 3000 * len(core.roots)
        self._batch_size = max(1, min(_WORK_PER_BATCH // work, _NUMBERS_PER_BATCH // width))
        self.work_per_trial = work

    def __iter__(self) -> Iterator[ModelCount]:
        total = self._problem.distribution.total
        while True:
            self._problem.deadline.raise_if_expired()
            count = min(self._batch_size, max(256, self.trials // 4))
            self.hits += int(np.count_nonzero(self._run_trials(count)))
            self.trials += count
            yield estimate_count(self.hits, self.trials, total, self._delta)

    def _make_boolean_trial(self, network: Network) -> Callable[[int], Bools]:
        """Return a Boolean sampler that folds fixed features and shares one error bound."""
        problem, low = self._problem, self._problem.distribution.region.low
        free = np.flatnonzero(problem.distribution.region.free_mask & problem.relevant_mask)
        first = network.layers[0]
        layers = [(first.weights[free], low @ first.weights + first.bias, first.relu_mask)]
        layers += [(layer.weights, layer.bias, layer.relu_mask) for layer in network.layers[1:]]

        def run_trials(count: int) -> Bools:
            random_bytes = np.frombuffer(self._rng.bytes(-(-count * len(free) // 8)), np.uint8)
            bits = np.unpackbits(random_bytes, count=count * len(free)).reshape(count, len(free))
            values = bits.astype(np.float64)
            for weights, bias, relu_mask in layers:
                values = values @ weights
                values += bias
                if relu_mask.any():
                    np.maximum(values, np.where(relu_mask, 0, -np.inf), out=values)
            margins = problem.goal.compute_margins(values)
            accepted: Bools = margins > 0
            near_tie = ~(np.abs(margins) > problem.rounding_tolerance)
            points = np.tile(low, (int(near_tie.sum()), 1))
            points[:, free] += bits[near_tie]
            accepted[near_tie] = problem.evaluate_points(points)
            return accepted

        return run_trials


def estimate_count(hits: int, trials: int, total: int, delta: float) -> ModelCount:
    low, high = compute_confidence_sequence(hits, trials, delta)
    lower = max(math.ceil(Fraction(low) * total), min(hits, 1))
    upper = max(math.floor(Fraction(high) * total), lower, 1)  # only a proof reports 0
    return ModelCount((total * hits + trials // 2) // trials, lower, upper, certain=False)


def compute_confidence_sequence(hits: int, trials: int, delta: float) -> tuple[float, float]:
    """Return the success probabilities with at least `delta` times the mixture's likelihood.

    The mixture uses the Jeffreys prior. At the true probability the likelihood ratio is a
    martingale, so by Ville's inequality it ever leaves the interval with probability at most
    `delta`.
    """
    misses = trials - hits
    mixture = math.lgamma(hits + 0.5) + math.lgamma(misses + 0.5) - math.lgamma(trials + 1)
    min_log_likelihood = mixture - math.log(math.pi) + math.log(delta)

    def bisect_endpoint(outside: float) -> float:
        inside = hits / trials
        for _ in range(60):
            if (middle := (inside + outside) / 2) in (inside, outside):
                break
            if hits * math.log(middle) + misses * math.log1p(-middle) >= min_log_likelihood:
                inside = middle
            else:
                outside = middle
        return outside

    return bisect_endpoint(0.0), bisect_endpoint(1.0)
