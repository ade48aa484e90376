"""Output range analysis: the minimum and maximum of each of a model's scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.classifier import Classifier
from ...models.constraints.feasible_set import FeasibleSet
from ...models.features import Point, Region
from ...models.forest import Forest
from ...models.question import Question
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..ball import validate_distance
from ..context import SolveContext, predict_value
from ..results import Result, Scope, Status, join_truncated
from .bisection import BisectionInterval
from .goals import build_score_goal, get_midpoint, get_score_error

_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Range(Result):
    """Each field has one entry per score. It is `optimal` once all are within the tolerance."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    """It is proved that the scores lie between `low` and `high`."""
    reached_low: tuple[float, ...]
    reached_high: tuple[float, ...]
    low_rows: tuple[Any, ...]
    high_rows: tuple[Any, ...]
    """The rows with the scores `reached_low` and `reached_high`."""
    radius: Any = field(default=None, metadata={"hidden": True})

    def __str__(self) -> str:
        spans = [f"[{low}, {high}]" for low, high in zip(self.low, self.high, strict=True)]
        subject = "score lies" if len(spans) == 1 else "scores lie"
        quality = "tight to the tolerance" if self.status is Status.OPTIMAL else "may be loose"
        coverage = f"{self.scope.format_radius(self.radius)}{self.domain_clause}"
        sentence = f"The {subject} in {join_truncated(spans, ', ')} ({quality}){coverage}."
        return f"{sentence} {self.scope.clipping_note}".strip()


def compute_output_range(
    context: SolveContext,
    classifier: Classifier,
    region: Region,
    constraints: FeasibleSet | None,
    restore: Callable[[Point], Any],
    tolerance: Any,
) -> Range:
    """Minimise each score and its negation by bisection, and widen by the rounding error."""
    core, deadline, count = classifier.core, context.deadline, classifier.core.n_outputs
    tolerance = None if tolerance is None else validate_distance(tolerance, "tolerance")
    error = get_score_error(classifier)
    is_discrete = isinstance(core, Forest) or not (region.free_mask & ~core.cells.integral).any()
    is_exact = is_discrete and (isinstance(core, Forest) or not error)
    midpoint = get_midpoint(region, core.cells.integral)

    @cache
    def compute_scores(point_bytes: bytes) -> list[Any]:
        point = np.frombuffer(point_bytes)
        return (
            core.compute_exact_scores(point)
            if is_exact
            else core.compute_scores(point[None])[0][0].tolist()
        )

    def evaluate(index: int, point: Point) -> float:
        value = compute_scores(point.tobytes())[index % count] * (1 if index < count else -1)
        return float(value) if float(value) <= value else math.nextafter(float(value), -math.inf)

    def find_below(index: int, level: float, step_deadline: Deadline) -> Outcome:
        row = np.eye(1, count, index % count) * (-1 if index < count else 1)
        goal = build_score_goal(core, row, np.array([level]), np.ones(1, bool), np.arange(2))
        anchor = midpoint if (point := intervals[index].point) is None else point
        return context.find(Question(region, goal, anchor, constraints=constraints), step_deadline)

    def get_tolerance(value: float) -> float:
        if tolerance is None:
            return _RELATIVE_TOLERANCE * max(abs(value), 1.0)
        return max(tolerance, 4 * math.ulp(value))

    intervals = [
        BisectionInterval(partial(find_below, index), partial(evaluate, index), get_tolerance)
        for index in range(2 * count)
    ]
    low, high = core.bound_scores(region)
    start: Point | None = midpoint
    if constraints is not None:
        outcome = find_below(0, 2 * abs(high[0]) + 1, deadline)
        if outcome.stop is Stop.INFEASIBLE:
            raise InputError("no row of the domains satisfies the constraints")
        start = outcome.point
    if start is not None:
        for interval in intervals:
            interval.point, interval.upper = start, interval.evaluate(start)
        _tighten_intervals(intervals, deadline, is_exact=is_exact and tolerance is None)
    bounds = np.maximum([interval.lower for interval in intervals], np.r_[low, -high])
    bounds = np.nextafter(bounds - error, -np.inf) if error else bounds
    reached = np.array([interval.upper for interval in intervals])
    reached_low, reached_high = reached[:count], 0.0 - reached[count:]
    low, high = bounds[:count], 0.0 - bounds[count:]
    rows = [restore(interval.point) for interval in intervals if interval.point is not None]
    if classifier.is_regressor and (prediction := classifier.prediction) is not None:
        # A regressor's score is its prediction, after the link function.
        if count > 1 or prediction.summands:
            raise UnsupportedError(
                "output_range needs a regressor whose prediction depends on one score"
            )
        ends = (
            np.array(prediction.bound(np.array([low, high]), np.zeros((2, 1))))
            if error or len(prediction.link.stages)
            else np.r_[low, high]
        )
        low, high = np.array([[ends.min()], [ends.max()]])
        if start is not None:
            values = np.array(
                [predict_value(classifier, i.point) for i in intervals if i.point is not None]
            )
            order = np.argsort(values, kind="stable")
            (reached_low, reached_high), rows = values[order, None], [rows[i] for i in order]
    return Range(
        status=Status.OPTIMAL if all(i.is_closed for i in intervals) else Status.TIMEOUT,
        low=tuple(low.tolist()),
        high=tuple(high.tolist()),
        reached_low=tuple(reached_low.tolist()),
        reached_high=tuple(reached_high.tolist()),
        low_rows=tuple(rows[:count]),
        high_rows=tuple(rows[count:]),
        space=classifier.space,
        scope=Scope(has_constraints=constraints is not None),
        **context.get_provenance(),
    )


def _tighten_intervals(
    intervals: list[BisectionInterval], deadline: Deadline, *, is_exact: bool
) -> None:
    for index, interval in enumerate(intervals):
        time_slice = deadline.limit_to(deadline.remaining_seconds / (len(intervals) - index))
        interval.tighten(time_slice)
        # With finitely many scores, the last one found is usually the extreme itself.
        while is_exact and interval.is_closed and interval.lower < interval.upper:
            if time_slice.expired or not interval.probe_level(interval.upper, time_slice):
                break
    for interval in intervals:
        interval.tighten(deadline)
