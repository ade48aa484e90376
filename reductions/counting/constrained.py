"""Counting under constraints, by enumerating the coupled features or by rejection sampling."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...errors import TimeLimitError, UnsupportedError
from ...models.classifier import Core
from ...models.constraints.feasible_set import FeasibleSet
from ...models.features import Point
from ...models.forest import Forest
from ...models.relevance import get_relevant_features
from ...runtime.arrays import Bools, Floats, Ints
from ...solvers.contract import ModelCount
from .bounds import is_exact, select_estimate
from .distribution import ProductDistribution, compute_product
from .evaluation import classify_points
from .populations import CountOutcome, CountRequest, IndependentPopulation, Population
from .problem import make_certain_bounds
from .sampling import estimate_count
from .strategy import DEFAULT_EPSILON

MAX_ASSIGNMENTS = 1 << 20
_MAX_EVALUATED_POINTS = 1 << 16
_MAX_SUBCOUNTS = 32
_NUMBERS_PER_BATCH = 1 << 19
_PROBABILITY_SCALE = 2**53


@dataclass(frozen=True, eq=False)
class ConstrainedPopulation(Population):
    """`distribution`, in which the derived features are fixed, conditioned on `constraints`."""

    distribution: ProductDistribution
    constraints: FeasibleSet

    def fix_features(self, fixed_mask: Bools, point: Point) -> ConstrainedPopulation:
        return replace(self, distribution=self.distribution.fix_features(fixed_mask, point))

    @property
    def description(self) -> str:
        return f"{self.distribution.description or 'uniform'}, given the constraints"

    def has_improbable_points(self, request: CountRequest) -> bool:
        return IndependentPopulation(self.distribution).has_improbable_points(request)

    @cached_property
    def _coupled_mask(self) -> Bools:
        return np.isin(
            np.arange(len(self.distribution.region.low)), self.constraints.coupled_features
        )

    @property
    def _batch_size(self) -> int:
        return max(1, _NUMBERS_PER_BATCH // len(self._coupled_mask))

    def count_class(self, request: CountRequest) -> CountOutcome:
        is_weighted = bool(self.distribution.marginals)
        outcome = CountOutcome(make_certain_bounds(0, 1), 1, (), is_weighted=True)
        with suppress(TimeLimitError):
            if (assignments := self._group_assignments(request)) is not None:
                points, weights = assignments
                rest = self.distribution.fix_features(
                    self._coupled_mask, self.distribution.reference_point
                )
                total = sum(weights) * rest.total
                outcome = CountOutcome(make_certain_bounds(0, total), total, (), is_weighted)
                if not total:
                    return outcome
                if bounds := self._evaluate_all(request, rest, points, weights):
                    return outcome._replace(bounds=bounds, solvers=("direct",))
                if request.epsilon == 0 or len(weights) <= _MAX_SUBCOUNTS:
                    return self._sum_subcounts(request, outcome, points, weights)
            elif request.epsilon == 0:
                raise UnsupportedError(
                    "an exact count needs the features in constraints= and derived= to be finite, "
                    f"with at most {MAX_ASSIGNMENTS:,} combinations; fix some, or pass an epsilon"
                )
            else:
                outcome = outcome._replace(total=_PROBABILITY_SCALE)
            return outcome._replace(
                bounds=self._count_by_rejection_sampling(request, outcome.total),
                solvers=("sample",),
            )
        return outcome

    def _group_assignments(self, request: CountRequest) -> tuple[Floats, list[int]] | None:
        """Return a point and a weight per class of feasible assignments that the model equates."""
        distribution, core = self.distribution, request.classifier.core
        features = np.flatnonzero(self._coupled_mask & distribution.region.free_mask)
        tables = [
            distribution.tabulate(f, core.cells.integral[f], MAX_ASSIGNMENTS)
            for f in features.tolist()
        ]
        finite_tables = [table for table in tables if table is not None]
        shape = [len(table.values) for table in finite_tables]
        if len(finite_tables) < len(tables) or compute_product(shape) > MAX_ASSIGNMENTS:
            return None
        group_weights, representatives = Counter[bytes](), dict[bytes, Floats]()
        for start in range(0, compute_product(shape), self._batch_size):
            request.deadline.raise_if_expired()
            flat = np.arange(start, min(start + self._batch_size, compute_product(shape)))
            points = np.tile(distribution.reference_point, (len(flat), 1))
            weights = np.ones(len(flat), object)
            for feature, table in zip(features, finite_tables, strict=True):
                flat, indices = np.divmod(flat, len(table.values))
                points[:, feature] = table.values[indices]
                weights *= np.array(table.weights, object)[indices]
            points = self.constraints.recompute_derived(points)
            is_feasible = self.constraints.contains(points)
            points, weights = points[is_feasible], weights[is_feasible]
            keys = _compute_signatures(core, points, np.flatnonzero(self._coupled_mask))
            keys, first_rows, groups = np.unique(keys, True, True, axis=0)
            sums = np.zeros(len(keys), object)
            np.add.at(sums, groups.ravel(), weights)
            for key, row, weight in zip(map(bytes, keys), first_rows, sums, strict=True):
                group_weights[key] += weight
                representatives.setdefault(key, points[row, self._coupled_mask])
        return np.array([*representatives.values()]), [*group_weights.values()]

    def _evaluate_all(
        self,
        request: CountRequest,
        rest: ProductDistribution,
        assignments: Floats,
        weights: list[int],
    ) -> ModelCount | None:
        """Classify each assignment with each interval of the other features, if they are few."""
        partition = IndependentPopulation(rest).create_problem(request).partition
        point_count = len(weights) * partition.combination_count
        if partition.unresolved_mask.any() or point_count > max(
            _MAX_EVALUATED_POINTS, len(weights)
        ):
            return None
        intervals, rest_weights = partition.enumerate_combinations(
            np.arange(len(self._coupled_mask))
        )
        count = 0
        for start in range(0, point_count, self._batch_size):
            request.deadline.raise_if_expired()
            flat = np.arange(start, min(start + self._batch_size, point_count))
            groups, rows = np.divmod(flat, len(intervals))
            points = partition.representative_values[intervals[rows]]
            points[:, self._coupled_mask] = assignments[groups]
            hits = (
                classify_points(request.classifier, points, request.deadline)
                == request.target_class
            )
            pairs = zip(groups[hits].tolist(), rows[hits].tolist(), strict=True)
            count += sum(weights[group] * rest_weights[row] for group, row in pairs)
        return make_certain_bounds(count, count)

    def _sum_subcounts(
        self, request: CountRequest, outcome: CountOutcome, assignments: Floats, weights: list[int]
    ) -> CountOutcome:
        """Count the other features once per assignment, with a union bound on `delta`."""
        # Half the error leaves room for a sum of deterministic and statistical bounds.
        epsilon = (DEFAULT_EPSILON if request.epsilon is None else request.epsilon) / 2
        point, parts = self.distribution.reference_point.copy(), []
        for index, values in enumerate(assignments):
            point[self._coupled_mask] = values
            seconds = request.deadline.remaining_seconds * min(1, 4 / (len(weights) - index))
            subrequest = replace(
                request,
                deadline=request.deadline.limit_to(seconds) if epsilon else request.deadline,
                is_sufficient=lambda bounds, _: select_estimate(epsilon, bounds) is not None,
                epsilon=request.epsilon and epsilon,
                delta=request.delta / len(weights),
                exact_time_budget=request.exact_time_budget / len(weights),
            )
            rest = self.distribution.fix_features(self._coupled_mask, point)
            parts.append(IndependentPopulation(rest).count_class(subrequest))
            if request.deadline.expired:
                break
        value, lower, upper = (
            sum(w * getattr(part.bounds, name) for w, part in zip(weights, parts, strict=False))
            for name in ("value", "lower", "upper")
        )
        upper += sum(weights[len(parts) :]) * parts[0].total
        bounds = ModelCount(value, lower, upper, all(part.bounds.certain for part in parts))
        solvers = dict.fromkeys(name for part in parts for name in part.solvers)
        return outcome._replace(bounds=bounds, solvers=(*solvers,))

    def _count_by_rejection_sampling(self, request: CountRequest, total: int) -> ModelCount:
        rng, hits, trials = np.random.default_rng(request.seed), 0, 0
        bounds = make_certain_bounds(0, total)
        with suppress(TimeLimitError):
            while not (is_exact(bounds) or request.is_sufficient(bounds, total)):
                request.deadline.raise_if_expired()
                points = self.distribution.draw_samples(
                    rng, min(self._batch_size, 512 + trials // 4)
                )
                points = self.constraints.recompute_derived(points)
                points = points[self.constraints.contains(points)]
                if len(points):
                    classes = classify_points(request.classifier, points, request.deadline)
                    hits, trials = (
                        hits + int((classes == request.target_class).sum()),
                        trials + len(points),
                    )
                    bounds = estimate_count(hits, trials, total, request.delta)
        return bounds


def _compute_signatures(core: Core, points: Floats, features: Ints) -> Floats:
    """Return a row per point that determines the model's input from `features`."""
    features = features[get_relevant_features(core)[features]]
    cells = core.cells.locate(points)[:, features]
    is_read = False if isinstance(core, Forest) else core.value_column[cells] >= 0
    values = np.where(is_read, points[:, features], 0)
    return np.column_stack([np.zeros(len(points)), cells, values])
