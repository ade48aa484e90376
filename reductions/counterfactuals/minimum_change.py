"""Counterfactuals: the fewest features to change (MCR), or the least distance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ...display.text import format_count
from ...errors import InputError
from ...models.classifier import Classifier, Core
from ...models.constraints.feasible_set import FeasibleSet, Inliers
from ...models.features import FeatureSpace, Point
from ...models.forest import Forest
from ...models.metric import Metric
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from ...solvers.contract import Outcome, Stop
from ...solvers.deepening import deepen_budget
from ...solvers.oracle import Oracle
from ..context import ExplainedInstance, SolveContext
from ..results import Change, Check, Status
from .objectives import build_unit_metric
from .precision import charge_for_rounding, restrict_to_precision, round_solution, round_to_grid
from .query import INLIER_LABEL, CounterfactualQuery

_MAX_ROUNDING_LOSS = 1e-4
_MIN_TIE_BREAK_SECONDS = 2.0
_MAX_TIE_BREAK_NODES = 1000


@dataclass(frozen=True, eq=False)
class Plausibility:
    """An outlier detector that must accept a change."""

    detector: Classifier
    open_oracle: Callable[[Core], Oracle]
    get_product: Callable[[], Core]
    """Returns the product of the model and the detector."""

    def accepts(self, point: Point) -> bool:
        return bool(self._get_inlier_mask(point[None])[0])

    def attach_detector(
        self, context: SolveContext, query: CounterfactualQuery
    ) -> CounterfactualQuery:
        """Join two forests into one. Beside a network, make the detector a constraint."""
        context.history.clear()
        if isinstance(query.classifier.core, Forest):
            context.core = self.get_product()
            context.oracle = self.open_oracle(context.core)
            return query.with_detector(self.detector)
        detector, question = self.detector, query.question
        assert isinstance(detector.core, Forest)
        context.detector_oracle = self.open_oracle(detector.core)
        goal = detector.get_target_goal(detector.get_class_index(INLIER_LABEL))
        inliers = Inliers(detector.core, goal, self._get_inlier_mask)
        constraints = replace(question.constraints or FeasibleSet(), inliers=inliers)
        return replace(
            query, question=replace(question, constraints=constraints), detector=detector
        )

    def _get_inlier_mask(self, points: Floats) -> Bools:
        mask: Bools = self.detector.classify(points) == self.detector.get_class_index(INLIER_LABEL)
        return mask


class Solution(NamedTuple):
    stop: Stop
    point: Point | None
    lower_bound: float
    is_closest: bool = False


def find_minimum_change(
    context: SolveContext,
    instance: ExplainedInstance,
    query: CounterfactualQuery,
    plausibility: Plausibility | None = None,
) -> Change:
    def solve(lower_bound: float) -> Solution:
        if query.is_solved_by_row(instance):
            return Solution(Stop.SOLVED, instance.point, 0, True)
        return refine_solution(context, query, minimize_objective(context, query, lower_bound))

    if plausibility is None:
        return build_change(context, instance, query, solve(0))
    # The model alone is much cheaper to solve, and its optimum is often plausible already.
    deadline = context.deadline
    context.deadline = deadline.limit_to(deadline.remaining_seconds / 2)
    solution, context.deadline = solve(0), deadline
    is_plausible = solution.point is None or plausibility.accepts(solution.point)
    if solution.stop is not Stop.LIMIT and is_plausible:
        return build_change(
            context, instance, replace(query, detector=plausibility.detector), solution
        )
    query = plausibility.attach_detector(context, query)
    joint = solve(solution.lower_bound)
    if joint.stop is Stop.LIMIT and is_plausible and solution.point is not None:
        points = [point for point in (joint.point, solution.point) if point is not None]
        joint = Solution(Stop.LIMIT, min(points, key=query.compute_cost), joint.lower_bound)
    return build_change(context, instance, query, joint)


def has_change(
    context: SolveContext,
    instance: ExplainedInstance,
    query: CounterfactualQuery,
    plausibility: Plausibility | None,
    k: int,
) -> Check:
    query = query if plausibility is None else plausibility.attach_detector(context, query)
    question = replace(query.question, budget=min(validate_size(k), len(instance.point)))
    if query.is_solved_by_row(instance):
        outcome = Outcome(Stop.SOLVED, instance.point)
    else:
        outcome = context.find(question)
    status = Status.FAILS if outcome.stop is Stop.INFEASIBLE else Status.TIMEOUT
    if (witness := outcome.point) is not None:
        witness = round_solution(query.classifier.space, context.get_core(), question, witness)[0]
        query.replay_witness(instance, witness)
    return Check(
        status=status if witness is None else Status.HOLDS,
        claim=f"there is a change of at most {format_count(k, 'feature')}",
        negation=f"there is no change of at most {format_count(k, 'feature')}",
        witness=None if witness is None else instance.restore(witness),
        moves=instance.list_moves(witness),
        **instance.get_scope(),
        **context.get_provenance(),
    )


def minimize_objective(context: SolveContext, query: CounterfactualQuery, lower: float) -> Solution:
    """Minimise the cost or the distance, which is known to be at least `lower`."""
    question = query.question
    if query.metric is None:
        return _minimize_cost(context, question, max(1, int(lower)))
    questions = [question]
    space, metric = query.classifier.space, query.metric
    # Rounding afterwards would cross a tree's threshold or a percentile, and lose the optimum.
    if isinstance(context.core, Forest):
        questions.insert(0, restrict_to_precision(space, question))
    else:
        metric = charge_for_rounding(space, question, metric)
    for candidate in dict.fromkeys(questions):
        outcome = context.create_search(candidate, metric=metric).solve()
        if outcome.stop is not Stop.INFEASIBLE:
            break
    bound = math.inf if outcome.bound is None else outcome.bound
    if outcome.stop is Stop.LIMIT:
        bound = max(bound, lower)
    if outcome.point is not None:
        context.record_bounds(bound, query.compute_cost(outcome.point))
    return Solution(outcome.stop, outcome.point, bound, outcome.stop is Stop.SOLVED)


def refine_solution(
    context: SolveContext, query: CounterfactualQuery, solution: Solution
) -> Solution:
    """Among the changes of the same cost, move least; then round to the columns' precision."""
    space, question, point = query.classifier.space, query.question, solution.point
    if point is None:
        return solution
    if space.is_boolean and (question.costs is None or query.metric is not None):
        return solution._replace(is_closest=query.metric is None or solution.is_closest)
    core, metric, is_closest = context.get_core(), query.metric, solution.is_closest
    deadline = context.deadline.limit_to(max(_MIN_TIE_BREAK_SECONDS, context.deadline.elapsed))
    if metric is None:
        question = replace(question, budget=question.compute_cost(point))
        metric = build_unit_metric(space, question.anchor, question.derived_features)
    is_relaxed = isinstance(core, Network) and core.is_relaxation
    if is_relaxed:
        question = _exclude_tolerance_band(question)
    on_grid = restrict_to_precision(space, question)
    if query.metric is None:
        start = (
            round_to_grid(core, on_grid, point)
            if on_grid is not question and isinstance(core, Forest)
            else None
        )
        search = context.create_search(question if start is None else on_grid, deadline, metric)
        lower_bound = _bound_distance(space, question, metric)
        outcome = search.solve(point if start is None else start, lower_bound, _MAX_TIE_BREAK_NODES)
        assert outcome.point is not None
        point, is_closest = outcome.point, outcome.stop is Stop.SOLVED
    objective = query.metric and charge_for_rounding(space, question, query.metric)
    unrounded = point
    point, is_at_precision = round_solution(space, core, question, unrounded, objective)
    if query.metric is not None and solution.stop is Stop.SOLVED:
        max_distance = query.compute_cost(unrounded) * (1 + _MAX_ROUNDING_LOSS)
        if query.compute_cost(point) > max_distance:
            # Another rounded row may be nearer. Without a proof on the grid, keep more digits.
            if is_at_precision and on_grid is not question and on_grid.is_feasible(point):
                search = context.create_search(on_grid, deadline, query.metric)
                outcome = search.solve(point, solution.lower_bound, _MAX_TIE_BREAK_NODES)
                if outcome.stop is Stop.SOLVED and outcome.point is not None:
                    point = round_solution(space, core, on_grid, outcome.point, objective)[0]
                    return solution._replace(point=point, lower_bound=outcome.bound or 0.0)
            point = round_solution(space, core, question, unrounded, query.metric, max_distance)[0]
    if not is_at_precision and on_grid is not question and query.metric is None:
        outcome = context.create_search(on_grid, deadline, metric).solve(
            None, 0, _MAX_TIE_BREAK_NODES
        )
        if outcome.point is not None:
            point = round_solution(space, core, question, outcome.point)[0]
            is_closest = outcome.stop is Stop.SOLVED
    return solution._replace(point=point, is_closest=is_closest and not is_relaxed)


def build_change(
    context: SolveContext,
    instance: ExplainedInstance,
    query: CounterfactualQuery,
    solution: Solution,
    solved_status: Status = Status.OPTIMAL,
) -> Change:
    """Replay a solution on the user's model, and decode it."""
    fields, lower_bound, to_user_units = dict[str, Any](), solution.lower_bound, query.to_user_units
    if (point := solution.point) is not None:
        moves, cost = instance.list_moves(point), query.compute_cost(point)
        lower_bound = min(lower_bound, cost)
        fields = {
            "new_label": query.replay_witness(instance, point),
            "size": len(moves),
            "features": tuple(move.feature for move in moves),
            "instance": instance.restore(point),
            "moves": moves,
            "cost": to_user_units(cost),
            "closest": solution.is_closest and solution.stop is not Stop.LIMIT,
        }
    statuses = {Stop.SOLVED: solved_status, Stop.INFEASIBLE: Status.IMPOSSIBLE}
    return Change(
        status=statuses.get(solution.stop, Status.TIMEOUT),
        row=instance.point,
        label=instance.label,
        lower_bound=to_user_units(lower_bound),
        history=tuple((t, to_user_units(a), b and to_user_units(b)) for t, a, b in context.history),
        has_target=query.classifier is not instance.classifier
        or (query.target is not None and len(query.classifier.classes) > 2)
        or query.target == instance.predicted_class
        or instance.classifier.target is not None,
        minimizes_distance=query.metric is not None,
        is_restricted=query.is_restricted,
        **fields,
        **instance.get_scope(),
        **context.get_provenance(),
    )


def validate_size(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 0:
        raise InputError(f"k must be a whole number of features, at least 0, not {k!r}")
    return int(k)


def _minimize_cost(context: SolveContext, question: Question, lower: int) -> Solution:
    outcome = incumbent = None
    if question.constraints is None:
        outcome = context.call_oracle(
            question, lambda: context.oracle.cheapest(question, context.deadline)
        )
        incumbent = context.oracle.guess(question) if outcome is None else None
    elif (outcome := context.find(replace(question, budget=lower))).point is None:
        # The smallest budget is the cheapest to search, so it precedes the search for an incumbent.
        lower, outcome = lower + (outcome.stop is Stop.INFEASIBLE), None
    if outcome is None:
        outcome = deepen_budget(
            context.find, question, context.deadline, incumbent, lower, context.record_bounds
        )
    if outcome.stop is Stop.INFEASIBLE:
        return Solution(Stop.INFEASIBLE, None, math.inf)
    upper = None if outcome.point is None else question.compute_cost(outcome.point)
    lower = max(lower, math.ceil(outcome.bound or 0))
    if upper is not None and (outcome.stop is Stop.SOLVED or upper <= lower):
        context.record_bounds(upper, upper)
        return Solution(Stop.SOLVED, outcome.point, upper)
    context.record_bounds(lower, upper)
    return Solution(Stop.LIMIT, outcome.point, lower)


def _exclude_tolerance_band(question: Question) -> Question:
    """Require a margin beyond the tolerance, so that a search need not call `predict` inside it."""
    goal = question.goal
    tolerance = 1e-6 * goal.rounding_tolerance
    offsets = goal.offsets - goal.rounding_tolerance - 2 * tolerance
    return replace(question, goal=replace(goal, offsets=offsets, rounding_tolerance=tolerance))


def _bound_distance(space: FeatureSpace, question: Question, metric: Metric) -> float:
    """Every change that uses up the budget moves this many discrete features by at least 1."""
    assert question.budget is not None
    mask = question.variable_mask
    max_cost = 1 if question.costs is None else int(question.costs[mask].max(initial=1))
    real_count = int(np.count_nonzero(mask & ~space.integral & ~metric.unordered_mask))
    return float(max(0, -(-question.budget // max_cost) - real_count))
