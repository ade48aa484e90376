"""Samples a model around one row, and fits the samples in the model's output units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.search import search_supports_with_first
from .methods import FitMethod, SparseSolution
from .quality import Labeller, draw_flips
from .samples import LabelledSamples

_BATCH_SIZE = 2048
_BASELINE_SLICES = 20


class ScaledSolution(NamedTuple):
    """A fit in the model's units: `baseline + weights @ z`, with no weight beyond `scale`."""

    solution: SparseSolution
    baseline: float
    scale: float


@dataclass(frozen=True, slots=True, eq=False)
class Neighbourhood:
    flips: Bools
    outputs: Floats
    fx: float
    has_baseline: bool

    @classmethod
    def sample(
        cls,
        label: Labeller,
        features: int,
        count: int,
        sigma: float,
        rng: np.random.Generator,
        deadline: Deadline,
        *,
        has_baseline: bool,
    ) -> Neighbourhood:
        """Label `count` samples, or as many batches as `deadline` allows. Sample 0 is the row."""
        draw_deadline, blocks = deadline.limit_to(deadline.remaining_seconds / 2), []
        for start in range(0, count + 1, _BATCH_SIZE):
            blocks.append(draw_flips(rng, min(_BATCH_SIZE, count + 1 - start), features, sigma))
            if draw_deadline.expired:
                break
        flips = np.concat(blocks)
        flips[0] = False
        batches = [label(flips[:_BATCH_SIZE], rng)]
        for start in range(_BATCH_SIZE, len(flips), _BATCH_SIZE):
            if deadline.expired:
                break
            batches.append(label(flips[start : start + _BATCH_SIZE], rng))
        outputs = np.concatenate(batches)
        return cls(flips[1 : len(outputs)], outputs[1:], float(outputs[0]), has_baseline)

    def fit(self, k: int, method: FitMethod, deadline: Deadline) -> ScaledSolution:
        """Fit at most `k` weights, on features that are +1 at the row."""
        z = 1.0 - 2.0 * self.flips
        baseline, max_weight = (
            self._fit_baseline(z, k, deadline) if self.has_baseline else (0.0, 1.0)
        )
        y, fx = self.outputs - baseline, self.fx - baseline
        scale = max(float(np.abs(y).max()), abs(fx), max_weight) or 1.0
        solution = method.solve(
            LabelledSamples(z, y / scale, np.ones(z.shape[1]), fx / scale), k, deadline
        )
        error, bound = solution.fidelity * scale**2, solution.lower_bound * scale**2
        return ScaledSolution(
            SparseSolution(solution.weights * scale, error, bound, solution.status), baseline, scale
        )

    def _fit_baseline(self, z: Floats, k: int, deadline: Deadline) -> tuple[float, float]:
        """Return the shift of the outputs that `k` weights fit best, and the largest such weight.

        It is one more weight, on a constant column, in a box wide enough not to matter.
        """
        k = min(k, z.shape[1])
        output_deltas = self.outputs - self.fx
        width = k * float(np.abs(output_deltas).max())
        if not width:
            return self.fx, 0.0
        z = np.hstack([np.ones((len(z), 1)), z])
        problem = LabelledSamples(z, output_deltas / width, np.ones(z.shape[1]), 0.0).build_problem(
            k + 1, deadline
        )
        fit = search_supports_with_first(
            problem, _BASELINE_SLICES, deadline.limit_to(deadline.remaining_seconds / 2)
        )
        weights = fit.weights * width
        return self.fx + float(weights[0]), float(np.abs(weights[1:]).max())
