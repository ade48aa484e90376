"""Sparse regression as a mixed-integer program; the weights and indicators come first."""

from dataclasses import replace

import numpy as np

from ...encoder.milp.program import Milp, MilpBuilder
from ...runtime.arrays import Floats, Ints
from ...solvers.branch_and_bound.best_subset.problem import SubsetProblem

_TANGENT_OFFSETS = np.geomspace(0.25, 16, 7)
_TANGENT_GRID = np.concatenate([-_TANGENT_OFFSETS, [0.0], _TANGENT_OFFSETS])[:, None]
"""The initial tangent points, as offsets from each term's expected value."""


class SparseRegressionMip:
    """Scaled so that the incumbent's largest weight is 10, and a weight of 1 costs about 1.

    For solvers without a quadratic objective, the Gram matrix is split into a diagonal and a
    positive semi-definite remainder. Each diagonal term `u²` gets perspective cuts, the tangents
    of `u²/s` for its indicator `s`. Each eigenvector of the remainder gets ordinary tangents.
    """

    def __init__(self, problem: SubsetProblem, incumbent: Floats, required_features: Ints) -> None:
        self._problem, self._required_features = problem, required_features
        curvature = float(problem.gram.diagonal().mean()) or 1.0
        typical = float(np.abs(incumbent).max()) or min(1.0, np.sqrt(problem.constant / curvature))
        self.weight_unit = typical / 10
        self.error_unit = curvature * self.weight_unit**2
        self._gram = problem.gram / curvature
        self._linear = problem.linear / (curvature * self.weight_unit)
        self._weight_bounds = (
            _compute_weight_bounds(problem, problem.compute_error(incumbent)) / self.weight_unit
        )
        self._diagonal = _compute_separable_diagonal(self._gram, required_features)
        eigenvalues, eigenvectors = np.linalg.eigh(self._gram - np.diag(self._diagonal))
        self._axes = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))).T[eigenvalues > 1e-12]
        u = incumbent / self.weight_unit
        negative_gradient = self._linear - self._gram @ u
        active_anchor = problem.anchor * (u != 0)
        negative_gradient -= (
            problem.anchor
            * (negative_gradient @ active_anchor)
            / (active_anchor @ active_anchor or 1.0)
        )
        on_entry = u + negative_gradient / np.maximum(self._gram.diagonal(), 1e-6)
        self._weight_tangents = [np.clip(on_entry + _TANGENT_GRID, *self._weight_bounds)]
        self._axis_tangents = [self._axes @ u + _TANGENT_GRID / 2]
        self._excluded: list[Ints] = []

    def decode_solution(self, point: Floats) -> tuple[Ints, Floats]:
        """Return the support and the weights in a solver's point."""
        d = len(self._problem)
        support = np.argsort(-point[d : 2 * d], kind="stable")[: self._problem.k]
        return np.sort(support), point[:d] * self.weight_unit

    def objective_to_error(self, objective: float) -> float:
        return objective * self.error_unit + self._problem.constant

    def exclude_support(self, support: Ints, *weights: Floats) -> None:
        """Add a no-good cut for `support`, and tangents at each of `weights`."""
        self._excluded.append(support)
        for u in weights:
            self._weight_tangents.append(np.where(u != 0, u / self.weight_unit, np.nan)[None])
            self._axis_tangents.append((self._axes @ u / self.weight_unit)[None])

    def build_miqp(self) -> Milp:
        return replace(self._build_constraints()[0].build(), quadratic=self._gram)

    def build_outer_approximation(self, cutoff: float) -> Milp:
        """Return a linear relaxation over the remaining supports that may beat `cutoff`."""
        builder, weights, indicators = self._build_constraints()
        squares = builder.add_variables(len(weights), high=np.inf, cost=self._diagonal)
        tangent_points = np.vstack(self._weight_tangents)
        at, term = np.nonzero((np.abs(tangent_points) > 1e-3) & (self._diagonal > 0))
        rows = builder.add_rows(len(term), low=0.0)
        builder.add_entries(rows, squares[term], 1.0)
        builder.add_entries(rows, weights[term], -2 * tangent_points[at, term])
        builder.add_entries(rows, indicators[term], tangent_points[at, term] ** 2)

        projections = builder.add_variables(len(self._axes), -np.inf, np.inf)
        projection_squares = builder.add_variables(len(projections), high=np.inf, cost=1.0)
        rows = builder.add_rows(len(projections), 0.0, 0.0)
        builder.add_entries(rows, projections, -1.0)
        builder.add_entries(rows[:, None], weights, self._axes)
        tangent_points = np.vstack(self._axis_tangents)
        rows = builder.add_rows(tangent_points.size, low=-(tangent_points**2).ravel()).reshape(
            tangent_points.shape
        )
        builder.add_entries(rows, projection_squares, 1.0)
        builder.add_entries(rows, projections, -2 * tangent_points)

        for support in self._excluded:
            builder.add_entries(
                builder.add_rows(1, high=len(support) - 1), indicators[support], 1.0
            )
        row = builder.add_rows(1, high=(cutoff - self._problem.constant) / self.error_unit)
        builder.add_entries(row, weights, -2 * self._linear)
        builder.add_entries(row, squares, self._diagonal)
        builder.add_entries(row, projection_squares, 1.0)
        return builder.build()

    def _build_constraints(self) -> tuple[MilpBuilder, Ints, Ints]:
        problem, (low, high) = self._problem, self._weight_bounds
        d = len(problem)
        builder = MilpBuilder()
        weights = builder.add_variables(
            d, np.minimum(low, 0.0), np.maximum(high, 0.0), cost=-2 * self._linear
        )
        indicators = builder.add_variables(
            d, np.isin(np.arange(d), self._required_features), integral=True
        )
        total = problem.total / self.weight_unit
        builder.add_entries(builder.add_rows(1, total, total), weights, problem.anchor)
        # An active indicator allows a zero weight, so the cardinality can be an equality.
        builder.add_entries(builder.add_rows(1, problem.k, problem.k), indicators, 1.0)
        for rows, end in (builder.add_rows(d, low=0.0), low), (builder.add_rows(d, high=0.0), high):
            builder.add_entries(rows, weights, 1.0)
            builder.add_entries(rows, indicators, -end)
        return builder, weights, indicators


def _compute_weight_bounds(problem: SubsetProblem, error: float) -> Floats:
    """Bound each weight over the ellipsoid of all weight vectors with at most this `error`."""
    curvature = float(problem.gram.diagonal().mean()) or 1.0
    ridge = 1e-8 * curvature  # adds at most ridge * k to the error of any sparse fit
    # The squared residual of the equality is 0 at every feasible point and shrinks the set.
    gram = problem.gram + curvature * np.outer(problem.anchor, problem.anchor)
    linear = problem.linear + curvature * problem.total * problem.anchor
    constant = problem.constant + curvature * problem.total**2
    gram += ridge * np.eye(len(problem))
    centre = np.linalg.solve(gram, linear)
    error_slack = error + ridge * problem.k - (constant - linear @ centre) + 1e-6 * constant
    radius = np.sqrt(np.maximum(error_slack, 0.0) * np.linalg.inv(gram).diagonal())
    return np.array([centre - radius, centre + radius], np.float64).clip(-1.0, 1.0)


def _compute_separable_diagonal(gram: Floats, required_features: Ints) -> Floats:
    """Return a large diagonal whose subtraction leaves `gram` positive semi-definite.

    `required_features` get 0, since perspective cuts do nothing for a fixed indicator.
    """
    diagonal = gram.diagonal().copy()
    diagonal[required_features] = 0.0
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    if eigenvalues[0] < 1e-9 or not diagonal.any():
        return np.zeros(len(gram))
    whitened = np.sqrt(diagonal)[:, None] * eigenvectors / np.sqrt(eigenvalues)
    return diagonal / float(np.linalg.norm(whitened, 2) ** 2)
