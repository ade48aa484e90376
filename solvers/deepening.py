"""Cost minimisation by iterative deepening of the budget, for oracles without `cheapest`."""

from collections.abc import Callable
from dataclasses import replace

from ..models.features import Point
from ..models.question import Question
from ..runtime.clock import Deadline
from .contract import Outcome, Stop


def deepen_budget(
    find: Callable[[Question, Deadline], Outcome],
    question: Question,
    deadline: Deadline,
    incumbent: Point | None,
    lower_bound: int = 0,
    record_bounds: Callable[[int, int | None], None] = lambda lower, upper: None,
) -> Outcome:
    """Raise the budget from `lower_bound`, since small budgets give tight relaxations."""
    if incumbent is None:
        unbudgeted = find(question, deadline.limit_to(deadline.remaining_seconds / 3))
        if unbudgeted.stop is Stop.INFEASIBLE:
            return unbudgeted
        incumbent = unbudgeted.point
    free = question.region.free_mask
    total_cost = int(free.sum() if question.costs is None else question.costs[free].sum())
    upper_bound = total_cost + 1 if incumbent is None else question.compute_cost(incumbent)
    bisect = False
    while lower_bound < upper_bound:
        record_bounds(lower_bound, None if incumbent is None else upper_bound)
        if question.costs is None:
            budget = min(lower_bound + lower_bound // 8, upper_bound - 1)
        else:  # attainable costs are sparse, so bisection alternates with an optimality test
            bisect = not bisect
            budget = (lower_bound + upper_bound - 1) // 2 if bisect else upper_bound - 1
        outcome = find(replace(question, budget=budget), deadline)
        if outcome.point is not None:
            incumbent, upper_bound = outcome.point, question.compute_cost(outcome.point)
        elif outcome.stop is Stop.INFEASIBLE:
            lower_bound = budget + 1
        else:
            return Outcome(Stop.LIMIT, incumbent, lower_bound)
    if incumbent is None:
        return Outcome(Stop.INFEASIBLE)
    return Outcome(Stop.SOLVED, incumbent, upper_bound)
