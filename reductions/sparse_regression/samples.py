"""Labelled samples, and the centred quadratic form that every method works on."""

from dataclasses import dataclass

import numpy as np

from ...errors import InputError, UnsupportedError
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.branch_and_bound.best_subset.problem import SubsetProblem

MAX_FEATURES = 4096
MAX_WEIGHTS = 1500
_BLOCK_CELLS = 2_000_000


def check_feature_count(feature_count: int) -> None:
    if feature_count > MAX_FEATURES:
        raise UnsupportedError(
            f"{feature_count} features are more than the limit of {MAX_FEATURES}"
        )


@dataclass(frozen=True, slots=True, eq=False)
class LabelledSamples:
    """Points `z` with outputs `y`, around a point `x` with output `fx`."""

    z: Floats
    y: Floats
    x: Floats
    fx: float

    @property
    def signs(self) -> Floats:
        """The factors that convert between weights and the problem's variables."""
        return np.where(self.x < 0, -1.0, 1.0)

    @property
    def block_size(self) -> int:
        """The number of samples added to the Gram matrix between two deadline checks."""
        return _BLOCK_CELLS // len(self.x) + 1

    def compute_error(self, weights: Floats) -> float:
        return float(np.mean((self.z @ weights - self.y) ** 2))

    def build_problem(self, k: int, deadline: Deadline | None = None) -> SubsetProblem:
        """Return the regression as a quadratic form that is nearly diagonal for samples around `x`.

        Given `anchor @ u == total`, subtracting a multiple of `anchor` from every sample leaves
        the residuals unchanged; the median multiple removes the columns' common component.
        Blocks after `deadline` are omitted.
        """
        check_feature_count(len(self.x))
        size = float(np.abs(self.x).max()) or 1.0
        anchor, total = np.abs(self.x) / size, self.fx / size
        with np.errstate(over="ignore", invalid="ignore"):
            means = self.z[: self.block_size].mean(axis=0) * self.signs
            typical = np.sort(means[anchor > 0.5] / anchor[anchor > 0.5])
            shift = typical[(len(typical) - 1) // 2] if len(typical) else 0.0
            gram, linear, m = np.zeros((len(anchor), len(anchor))), np.zeros(len(anchor)), 0
            targets = self.y - shift * total
            while m < len(targets) and not (m and deadline and deadline.expired):
                rows = self.z[m : m + self.block_size] * self.signs
                rows -= shift * anchor
                gram += rows.T @ rows
                linear += targets[m : m + self.block_size] @ rows
                m += len(rows)
            gram /= m
            constant = float(targets[:m] @ targets[:m] / m)
        if not (gram.diagonal().max() < 1e100 and constant < 1e100):
            raise InputError("the samples hold numbers too large to square; rescale them")
        problem = SubsetProblem(gram, linear / m, constant, anchor, total, min(k, len(gram)))
        if not problem.is_feasible_support(problem.select_initial_support()):
            raise InputError(
                f"no {problem.k} weights between -1 and 1 give w @ x == {self.fx:g}; "
                "scale the outputs into [-1, 1]"
            )
        return problem
