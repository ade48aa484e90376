"""Equivalence checking: do two models agree on every row?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from ...errors import InputError, TimeLimitError, UnsupportedError
from ...models.features import Point
from ...models.forest import Forest
from ...models.goal import Goal
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..ball import validate_distance
from ..results import Check, Scope
from .goals import build_score_goal, get_claim_status, get_score_error, sample_points
from .pairs import ModelPair, SubquerySolver, are_margins_opposed

_SAMPLE_COUNT = 500
_BOUNDARY_SAMPLE_COUNT, _BISECTION_STEPS = 16, 64
_TIE_SEARCH_SECONDS = 2.0
"""A search can rarely exhaust the near-ties of real features, so it gets only this long."""


@dataclass(eq=False)
class EquivalenceQuery:
    solver: SubquerySolver
    pair: ModelPair
    has_same_runtime: Callable[[], bool]
    """Whether the two models round identically wherever their cores are identical."""
    is_rounding_undecided: bool = False

    def with_target(self, target: Any) -> EquivalenceQuery:
        first, second = (model.with_target(target) for model in (self.pair.first, self.pair.second))
        return replace(self, pair=replace(self.pair, first=first, second=second))

    def check(self, tolerance: Any) -> Check:
        models, note = (self.pair.first, self.pair.second), ""
        try:
            if tolerance is None:
                outcome = self._find_class_difference()
            else:
                outcome = self._find_score_difference(validate_distance(tolerance, "tolerance"))
        except TimeLimitError:
            outcome = Outcome(Stop.LIMIT)
        if tolerance is None:
            claim = f"the two models give every row the same {models[0].outcome_name}"
            negation, advice = (
                "the two models differ on a row",
                "pass tolerance= to compare their scores",
            )
            if outcome.point is not None:
                rows = zip(models, self.pair.replay_witness(outcome.point), strict=True)
                labels = (model.classes[model.classify_point(row)] for model, row in rows)
                note = "One says {} where the other says {}.".format(*labels)
        else:
            claim = f"the scores of the two models never differ by more than {tolerance}"
            negation = f"the scores of the two models differ by more than {tolerance} on a row"
            error = sum(map(get_score_error, models))
            advice = f"their rounding error is up to {error:.2g}, so raise tolerance"
        is_rounding = (
            self.is_rounding_undecided and outcome.stop is Stop.LIMIT and outcome.point is None
        )
        return Check(
            status=get_claim_status(outcome),
            claim=claim,
            negation=negation,
            counterexample=None if outcome.point is None else models[0].space.to_row(outcome.point),
            note=f"Only rounding is undecided; {advice}." if is_rounding else note,
            advice=f"only rounding is undecided; {advice}" if is_rounding else "raise time_limit",
            space=models[0].space,
            scope=Scope(has_constraints=self.pair.constraints is not None),
            **self.solver.get_provenance(),
        )

    def _find_class_difference(self) -> Outcome:
        pair, deadline = self.pair, self.solver.deadline
        first, second = pair.first.classes, pair.second.classes
        tolerance = pair.rounding_tolerance
        if not set(first) & set(second):
            raise InputError(
                f"the models have no class in common: {list(first)} and {list(second)}"
            )
        # The product of a network and a forest can be too large to build, so sample first.
        is_mixed = type(pair.first.core) is not type(pair.second.core)
        if is_mixed and (point := self._select_disagreement(self._sample_points())) is not None:
            return Outcome(Stop.SOLVED, point)
        indices = product(range(len(first)), range(len(second)))
        class_pairs = [(a, b) for a, b in indices if first[a] != second[b]]
        is_identical = (
            bool(tolerance) and pair.build_goal(class_pairs, ignore_rounding=True) is None
        )
        if is_identical:
            if self.has_same_runtime():
                return Outcome(Stop.INFEASIBLE)
            self.is_rounding_undecided = True
        has_few_ties = isinstance(pair.product.core, Forest) or pair.first.space.is_finite
        if tolerance and (is_identical or not has_few_ties):
            point = self._search_boundary(deadline.limit_to(deadline.remaining_seconds / 4))
            if point is not None:
                return Outcome(Stop.SOLVED, point)
        if is_identical and not has_few_ties:
            deadline = deadline.limit_to(_TIE_SEARCH_SECONDS)
        outcome = self._find_disagreement(pair.build_goal(class_pairs), deadline)
        self.is_rounding_undecided |= not deadline.expired
        return outcome

    def _find_score_difference(self, tolerance: float) -> Outcome:
        first, second = self.pair.first, self.pair.second
        for model in first, second:
            response = model.prediction if model.is_regressor else None
            if response is not None and (response.link.stages or response.summands):
                raise UnsupportedError(
                    "tolerance compares scores, and this regressor's prediction is a nonlinear or "
                    "rescaled function of its scores; compare the models on target=(low, high)"
                )
        count, other_count = first.core.n_outputs, second.core.n_outputs
        if count != other_count:
            raise InputError(f"one model has {count} scores, and the other has {other_count}")
        if tolerance == np.inf:
            return Outcome(Stop.INFEASIBLE)
        core, unit = self.pair.product.core, np.eye(2 * count)
        gaps = [
            sign * (a - b)
            for a, b in zip(unit[:count], unit[count:], strict=True)
            if not are_margins_opposed(core, a, -b, scaled=False)
            for sign in (1, -1)
        ]
        error = get_score_error(first) + get_score_error(second)
        if not gaps and (error <= tolerance or self.has_same_runtime()):
            return Outcome(Stop.INFEASIBLE)

        def find_gap_above(level: float) -> Outcome:
            offsets, strict = np.full(len(gaps), -level), np.ones(len(gaps), bool)
            start = np.arange(len(gaps) + 1)
            goal = build_score_goal(core, np.array(gaps), offsets, strict, start) if gaps else None
            return self._find_disagreement(goal, self.solver.deadline)

        if error <= tolerance:
            outcome = find_gap_above(tolerance - error)
            if outcome.point is None or not error:
                return outcome
        outcome = find_gap_above(tolerance + error)
        self.is_rounding_undecided = outcome.stop is Stop.INFEASIBLE
        return Outcome(Stop.LIMIT) if outcome.point is None else outcome

    def _find_disagreement(self, goal: Goal | None, deadline: Deadline) -> Outcome:
        if goal is None:
            return Outcome(Stop.INFEASIBLE)
        domain, find = self.pair.first.space.domain, self.solver(self.pair.product.core)
        return find(self.pair.build_question(goal, domain, domain), deadline)

    def _search_boundary(self, deadline: Deadline) -> Point | None:
        """Bisect between rows of different classes, down to the first model's rounded boundary."""
        model, points = self.pair.first, self._sample_points()
        if not len(points):
            return None
        classes = model.classify(points)
        inside, outside = points[classes == classes[0]], points[classes != classes[0]]
        count = min(len(inside), len(outside), _BOUNDARY_SAMPLE_COUNT)
        inside, outside = inside[:count], outside[:count]
        for _ in range(_BISECTION_STEPS if count else 0):
            if deadline.expired:
                break
            middle = inside / 2 + outside / 2
            middle = model.space.round_to_dtype(
                np.where(model.space.integral, np.round(middle), middle)
            )
            is_inside = (model.classify(middle) == classes[0])[:, None]
            inside, outside = (
                np.where(is_inside, middle, inside),
                np.where(is_inside, outside, middle),
            )
        return self._select_disagreement(np.vstack([inside, outside]))

    def _sample_points(self) -> Floats:
        space = self.pair.first.space
        return space.round_to_dtype(sample_points(space.domain, space.integral, _SAMPLE_COUNT))

    def _select_disagreement(self, points: Floats) -> Point | None:
        first, second, constraints = self.pair.first, self.pair.second, self.pair.constraints
        if constraints is not None:
            points = constraints.recompute_derived(points)
            points = points[constraints.contains(points)]
        if not len(points):
            return None
        for point, a, b in zip(
            points, first.classify(points), second.classify(points), strict=True
        ):
            if first.classes[a] != second.classes[b] and first.space.domain.contains(point):
                return np.asarray(point)
        return None
