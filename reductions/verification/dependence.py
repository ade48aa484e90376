"""Monotonicity and independence: how the class depends on some features."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from ...display.text import format_feature
from ...errors import InputError, TimeLimitError, UnsupportedError
from ...models.classifier import Classifier
from ...models.constraints.feasible_set import FeasibleSet
from ...models.features import Point, Region
from ...models.goal import Goal
from ...models.network import Network
from ...models.question import Question
from ...models.transforms import append_input_outputs
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..box_splitting import replace_interval
from ..context import list_moves
from ..results import Check, Scope, format_features, to_json_value
from .goals import Subquery, find_first_witness, get_claim_status, sample_points
from .pairs import ModelPair, SubquerySolver
from .slopes import SlopeAnalysis

_INITIAL_SEARCH_SECONDS = 0.25
"""The search for a witness that precedes phase splitting."""
_MAX_ENUMERATED_BITS = 12
_SAMPLE_COUNT, _SWEEP_STEP_COUNT = 4000, 16
_NEIGHBORHOOD_SCALES = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5
_ROUNDING_NOTE = (
    "it is true in exact arithmetic, and only the model's rounding at ties is undecided"
)


@dataclass(frozen=True, slots=True, eq=False)
class PairwiseQuery:
    """A query about pairs of rows, both of which satisfy `constraints`."""

    solver: SubquerySolver
    classifier: Classifier
    constraints: FeasibleSet | None

    def get_ordered_region(self, feature: int) -> Region:
        """Return the domain without the missing values of `feature`, which must be ordered."""
        space, name = self.classifier.space, self.classifier.space.names[feature]
        if space.get_kind(feature) == "categorical":
            raise InputError(f"feature {name!r} is categorical, so its values have no order")
        domain, labels = space.domain, space.labels.get(feature, ())
        codes = [code for code, label in enumerate(labels) if to_json_value(label) is not None]
        ends = (codes[0], codes[-1]) if codes else (domain.low[feature], domain.high[feature])
        return replace_interval(domain, feature, *ends)

    def check_monotone(self, feature: int, *, increasing: bool) -> Check:
        name, region = self.classifier.space.names[feature], self.get_ordered_region(feature)
        search = PairSearch(self, region, [feature], 1 if increasing else -1)
        subject, verb = f"raising {format_feature(name)}", "lower" if increasing else "raise"
        return self._check_claim(
            f"{subject} never {verb}s the class", f"{subject} can {verb} the class", [search]
        )

    def check_independent(self, mask: Bools) -> Check:
        space, features = self.classifier.space, np.flatnonzero(mask).tolist()
        # Changing the features one at a time also changes the class at some step, unless a
        # constraint forbids the rows in between.
        is_coupled = self.constraints is not None and mask[self.constraints.coupled_features].any()
        groups = [features] if is_coupled else [[feature] for feature in features]
        subject = f"the features {{{format_features(space.get_names(mask))}}} alone"
        searches = [PairSearch(self, space.domain, group, 0) for group in groups]
        return self._check_claim(
            f"{subject} never change the class", f"{subject} can change the class", searches
        )

    def _check_claim(self, claim: str, negation: str, searches: list[PairSearch]) -> Check:
        model, note, rows = self.classifier, "", None
        model.get_target_goal(0)  # raises for a regressor
        try:
            outcome = find_first_witness(searches, self.solver.deadline)
        except TimeLimitError:
            outcome = Outcome(Stop.LIMIT)
        if outcome.point is not None:
            search = next(search for search in searches if search.outcome is outcome)
            rows = search.pair.replay_witness(outcome.point)
            labels = (model.classes[model.classify_point(row)] for row in rows)
            note = "Class {} becomes {}.".format(*labels)
        is_rounding = outcome.stop is Stop.LIMIT and all(
            search.is_true_exactly or search.outcome.stop is Stop.INFEASIBLE for search in searches
        )
        derived = (self.constraints or FeasibleSet()).derived_features
        return Check(
            status=get_claim_status(outcome),
            claim=claim,
            negation=negation,
            counterexample=None if rows is None else tuple(map(model.space.to_row, rows)),
            moves=() if rows is None else list_moves(model.space, rows[0], rows[1], derived),
            note=f"{_ROUNDING_NOTE.capitalize()}." if is_rounding and rows is None else note,
            advice=_ROUNDING_NOTE if is_rounding else "raise time_limit",
            space=model.space,
            scope=Scope(has_constraints=self.constraints is not None),
            **self.solver.get_provenance(),
        )


class PairSearch:
    """Searches for two rows that differ only in `features`, with classes against `direction`.

    `direction` is 1 or -1 if the class may only rise or fall with the one feature, and 0 if it
    may not change.
    """

    def __init__(
        self, query: PairwiseQuery, region: Region, features: list[int], direction: int
    ) -> None:
        self.classifier, self.solver, self.constraints = (
            query.classifier,
            query.solver,
            query.constraints,
        )
        self.region, self.feature, self.direction = region, features[0], direction
        mask = np.zeros(len(region.low), bool)
        mask[features] = True
        if (constraints := query.constraints) is not None:
            if len(derived := constraints.derived_features[mask[constraints.derived_features]]):
                name = self.classifier.space.names[derived[0]]
                raise InputError(
                    f"{name!r} is a derived column and cannot change alone; name its sources"
                )
            mask = constraints.get_dependent_mask(mask)
        self.pair = ModelPair(
            self.classifier,
            self.classifier,
            np.flatnonzero(mask),
            constraints,
            self.solver.deadline,
        )
        self.outcome, self.is_true_exactly = Outcome(Stop.LIMIT), False

    def __call__(self, deadline: Deadline) -> Outcome:
        self.outcome = self._decide_pair(deadline)
        return self.outcome

    @cached_property
    def _analyses(self) -> list[SlopeAnalysis]:
        """One for each differing feature. They ignore constraints, which only remove rows."""
        features = self.pair.differing_features.tolist()
        return [SlopeAnalysis(self.classifier, self.region, f, self.direction) for f in features]

    @cached_property
    def _analysis(self) -> SlopeAnalysis:
        return next(analysis for analysis in self._analyses if analysis.feature == self.feature)

    def _decide_pair(self, deadline: Deadline) -> Outcome:
        is_single = len(self.pair.differing_features) == 1
        if not self.region.free_mask[self.pair.differing_features].any():
            return Outcome(Stop.INFEASIBLE)
        if (is_single or not self.direction) and all(
            a.is_structurally_monotone(deadline) for a in self._analyses
        ):
            return Outcome(Stop.INFEASIBLE)
        if not isinstance(self.classifier.core, Network) or self._has_few_rows():
            return self._search_subqueries(deadline)
        outcome = self._search_subqueries(
            deadline.limit_to(min(_INITIAL_SEARCH_SECONDS, deadline.remaining_seconds / 4))
        )
        if outcome.stop is not Stop.LIMIT:
            return outcome
        outcome = self._sweep_feature(
            self.region, deadline.limit_to(deadline.remaining_seconds / 4)
        )
        if outcome.point is None and is_single:
            with suppress(UnsupportedError):  # phase splitting needs a solver for real features
                outcome = self._split_phases(deadline.limit_to(deadline.remaining_seconds / 2))
        if outcome.stop is not Stop.LIMIT or (
            self.is_true_exactly and not self.classifier.space.is_finite
        ):
            return outcome
        return self._search_subqueries(deadline)

    def _split_phases(self, deadline: Deadline) -> Outcome:
        """Prove the claim in exact arithmetic and then with rounding, or sweep where that fails."""
        outcome = self._analysis.find_decreasing_point(self.solver, deadline, ignore_rounding=True)
        if outcome.stop is Stop.INFEASIBLE and self._analysis.covers_rounding:
            self.is_true_exactly = True
            outcome = self._analysis.find_decreasing_point(self.solver, deadline)
        if outcome.point is None:
            return outcome
        for box in self._generate_neighborhoods(outcome.point):
            if (outcome := self._sweep_feature(box, deadline)).point is not None:
                return outcome
        return Outcome(Stop.LIMIT)

    def _has_few_rows(self) -> bool:
        """Whether the model rounds, and the domain is small enough to enumerate its ties."""
        if not (self.classifier.rounding_tolerance and self.classifier.space.is_finite):
            return False
        value_counts = np.nan_to_num(self.region.high - self.region.low + 1) + self.region.missing
        return bool(np.log2(value_counts).sum() <= _MAX_ENUMERATED_BITS)

    def _generate_neighborhoods(self, point: Point) -> Iterator[Region]:
        """Yield boxes of decreasing size around a point."""
        region, is_integer = self.region, self.classifier.space.integral
        point = np.where(is_integer, np.round(point), point)
        point[self.feature] = np.fmax(point[self.feature], region.low[self.feature])
        for scale in _NEIGHBORHOOD_SCALES:
            radii = scale * (region.high - region.low)
            radii = np.where(is_integer, np.round(radii), radii)
            low, high = (np.clip(point + sign * radii, region.low, region.high) for sign in (-1, 1))
            yield Region(low, high, np.isnan(point))

    def _sweep_feature(self, region: Region, deadline: Deadline) -> Outcome:
        """Sweep the feature at random rows, since ties can stall a search over pairs."""
        feature, is_integer = self.feature, self.classifier.space.integral
        constraints = self.constraints or FeasibleSet()
        points = sample_points(region, is_integer, _SAMPLE_COUNT)
        values = np.linspace(region.low[feature], region.high[feature], _SWEEP_STEP_COUNT)
        previous_points, previous_bounds = points, None
        for value in np.unique(np.round(values) if is_integer[feature] else values):
            if deadline.expired:
                break
            points = constraints.recompute_derived(
                np.where(np.arange(len(is_integer)) == feature, value, points)
            )
            is_valid = constraints.contains(points) & ~np.isinf(points).any(axis=1)
            if not is_valid.any():
                continue
            valid_bounds = np.array(self._bound_outputs(points[is_valid]))
            bounds = np.full((2, len(points), valid_bounds.shape[2]), np.nan)
            bounds[:, is_valid] = valid_bounds
            if previous_bounds is not None:
                falls, rises = bounds[1] < previous_bounds[0], bounds[0] > previous_bounds[1]
                is_violation = falls & (self.direction >= 0) | rises & (self.direction <= 0)
                if len(rows := np.flatnonzero(is_violation.any(axis=1))):
                    moved = points[rows[0], self.pair.differing_features]
                    return Outcome(Stop.SOLVED, np.r_[previous_points[rows[0]], moved])
            previous_points, previous_bounds = points, bounds
        return Outcome(Stop.LIMIT)

    def _bound_outputs(self, points: Floats) -> tuple[Floats, Floats]:
        """Return lower and upper bounds on the outputs that must be monotone, by row."""
        classes = self.classifier.classify(points)[:, None].astype(np.float64)
        return classes, classes

    def _search_subqueries(self, deadline: Deadline) -> Outcome:
        return find_first_witness(self._subqueries, deadline)

    def _build_goal(self) -> Goal | None:
        # Without a direction the rows are interchangeable, so one order of the classes suffices.
        ascending = combinations(range(len(self.classifier.classes)), 2)
        return self.pair.build_goal((b, a) if self.direction > 0 else (a, b) for a, b in ascending)

    @cached_property
    def _subqueries(self) -> list[Subquery]:
        if (goal := self._build_goal()) is None:
            return []
        find = self.solver(self.pair.product.core)
        if not self.direction:
            return [partial(find, self.pair.build_question(goal, self.region, self.region))]
        core, intervals = self.classifier.core, self._analysis.intervals
        subqueries: list[Subquery] = []
        groups = [intervals]
        for group in groups:  # any two cells lie on opposite sides of exactly one bisection
            if len(group) > 1:
                halves = group[: len(group) // 2], group[len(group) // 2 :]
                groups += halves
                spans = [(half[0].low, half[-1].high) for half in halves]
                subqueries.append(partial(self._solve_spans, find, goal, spans))
        for cell, low, high in intervals:
            if isinstance(core, Network) and core.value_column[cell] >= 0 and low < high:
                subqueries.append(self._build_cell_subquery(goal, cell, low, high))
        return subqueries

    def _solve_spans(
        self,
        find: Callable[[Question, Deadline], Outcome],
        goal: Goal,
        spans: list[tuple[float, float]],
        deadline: Deadline,
    ) -> Outcome:
        """Search with each row's value of the feature in its own span."""
        regions = (replace_interval(self.region, self.feature, *span) for span in spans)
        return find(self.pair.build_question(goal, *regions), deadline)

    def _build_cell_subquery(self, goal: Goal, cell: int, low: float, high: float) -> Subquery:
        """Search for two values in one cell. Their order becomes a row of each disjunct."""
        core, copy_index = self.pair.product.core, self.pair.copy_indices[self.feature]
        assert isinstance(core, Network)
        is_integer = bool(core.cells.integral[self.feature])
        if is_integer and high - low == 1:
            return partial(self._solve_spans, self.solver(core), goal, [(low, low), (high, high)])
        copy_cell = cell - core.cells.start[self.feature] + core.cells.start[copy_index]
        extended = append_input_outputs(core, core.value_column[[cell, copy_cell]].tolist())
        ends, order_row = (
            goal.start[1:],
            np.r_[np.zeros(core.n_outputs), -1.0, 1.0] * (1 + is_integer),
        )
        ordered_goal = replace(
            goal,
            weights=np.insert(np.pad(goal.weights, [(0, 0), (0, 2)]), ends, order_row, 0),
            offsets=np.insert(goal.offsets, ends, -1.0 if is_integer else 0.0),
            strict=np.insert(goal.strict, ends, True),
            start=goal.start + np.arange(len(goal.start)),
            accepts=partial(_accepts_ordered_pair, goal.accepts, self.feature, copy_index),
        )
        return partial(self._solve_spans, self.solver(extended), ordered_goal, [(low, high)] * 2)


def _accepts_ordered_pair(
    accepts: Callable[[Point], bool], first: int, second: int, point: Point
) -> bool:
    return bool(point[first] < point[second]) and accepts(point)
