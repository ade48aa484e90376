"""Lazy enumeration of all minimal changes and all minimal reasons, by hitting-set duality.

Both traverse one tree: a node fixes some features, and branches on a change that avoids them.
Feature sets are bitmasks.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from ...errors import TimeLimitError
from ...runtime.arrays import Bools
from ...solvers.contract import Outcome, ReasonOutcome, Stop
from ..context import ExplainedInstance, SolveContext
from ..counterfactuals import minimum_change
from ..counterfactuals.query import CounterfactualQuery
from ..results import Change, Reason, Status
from . import queries
from .deletion import find_minimal_fixed_set, shrink_reason


def enumerate_changes(
    context: SolveContext,
    instance: ExplainedInstance,
    query: CounterfactualQuery,
    plausibility: minimum_change.Plausibility | None,
) -> Iterator[Change]:
    """Best-first search by cost. No change contains all the features of an earlier one."""
    context = context.restart()  # the clock starts at the first `next`
    query = query if plausibility is None else plausibility.attach_detector(context, query)
    if query.is_solved_by_row(instance):
        yield minimum_change.find_minimum_change(context, instance, query)
        return
    question, feature_count = query.question, len(instance.point)
    known_changes: list[int] = []
    cost_bounds: list[tuple[int, float]] = []  # with these features fixed, no change costs less
    tie_breaker = count(0, -1)
    heap: list[tuple[float, int, int, int]] = [(0 if query.metric else 1, 0, 0, 0)]
    min_cost, solutions = None, dict[int, minimum_change.Solution]()

    def restrict_query(fixed_mask: Bools) -> CounterfactualQuery:
        return replace(query, question=question.fix_features(fixed_mask))

    while heap:
        context.deadline.raise_if_expired()
        lower, _, fixed_bits, excluded_bits = heapq.heappop(heap)
        known = next((bits for bits in known_changes if not bits & fixed_bits), None)
        if known is not None:
            for child in _list_branches(known, fixed_bits, excluded_bits):
                heapq.heappush(heap, (lower, next(tie_breaker), *child))
            continue
        subquery = restrict_query(_bits_to_mask(fixed_bits, feature_count))
        if fixed_bits not in solutions:
            bound = max((cost for bits, cost in cost_bounds if not bits & ~fixed_bits), default=0)
            if bound <= lower:
                solution = _require_decided(
                    minimum_change.minimize_objective(context, subquery, lower)
                )
                solutions[fixed_bits], bound = solution, solution.lower_bound
                cost_bounds.append((fixed_bits, bound))
            if bound < np.inf:
                heapq.heappush(heap, (bound, next(tie_breaker), fixed_bits, excluded_bits))
            continue
        solution = solutions.pop(fixed_bits)
        assert solution.point is not None
        if min_cost is None:  # the first is the minimum change, so it may move to other features
            min_cost = lower
        else:
            subquery = restrict_query(
                question.variable_mask & ~question.get_changed_mask(solution.point)
            )
        solution = minimum_change.refine_solution(
            context, subquery, solution._replace(lower_bound=min_cost)
        )
        assert solution.point is not None
        known_changes.append(_mask_to_bits(question.get_changed_mask(solution.point)))
        heapq.heappush(heap, (lower, next(tie_breaker), fixed_bits, excluded_bits))
        status = Status.OPTIMAL if lower <= min_cost else Status.MINIMAL
        yield minimum_change.build_change(context, instance, query, solution, status)
        context = context.restart()


def enumerate_reasons(context: SolveContext, instance: ExplainedInstance) -> Iterator[Reason]:
    context, question, n = context.restart(), instance.build_question(), len(instance.point)
    known_reasons: list[int] = []
    pool: list[int] = []

    def record_reason(outcome: ReasonOutcome) -> Reason:
        known_reasons.append(_mask_to_bits(outcome.fixed_mask))
        return queries.build_reason(context, instance, _require_decided(outcome), Status.MINIMAL)

    yield record_reason(find_minimal_fixed_set(context, instance.classifier, question))
    context = context.restart()
    sensitivities = context.get_sensitivities(instance.classifier.core, question)
    stack = [(0, 0)]
    while stack:
        context.deadline.raise_if_expired()
        fixed_bits, excluded_bits = stack.pop()
        if any(not known & ~fixed_bits for known in known_reasons):
            continue
        missed = [change_bits for change_bits in pool if not change_bits & fixed_bits]
        if not missed:
            outcome = _require_decided(
                context.find(question.fix_features(_bits_to_mask(fixed_bits, n)))
            )
            if outcome.point is None:
                known_changes: list[Bools] = []
                yield record_reason(
                    shrink_reason(
                        context,
                        question,
                        _bits_to_mask(fixed_bits, n),
                        sensitivities,
                        known_changes,
                    )
                )
                context = context.restart()
                pool += map(_mask_to_bits, known_changes)
                continue
            pool.append(_mask_to_bits(question.get_changed_mask(outcome.point)))
            missed = pool[-1:]
        stack += _list_branches(
            min(missed, key=lambda change_bits: (change_bits & ~excluded_bits).bit_count()),
            fixed_bits,
            excluded_bits,
        )


def _list_branches(change_bits: int, fixed_bits: int, excluded_bits: int) -> list[tuple[int, int]]:
    """Fix each feature of a change in turn, excluding the earlier ones so that no set recurs."""
    children, left = [], change_bits & ~excluded_bits
    while left:
        feature = left & -left
        children.append((fixed_bits | feature, excluded_bits))
        excluded_bits, left = excluded_bits | feature, left ^ feature
    return children[::-1]


def _require_decided[T: (Outcome, ReasonOutcome, minimum_change.Solution)](outcome: T) -> T:
    if outcome.stop is Stop.LIMIT:
        raise TimeLimitError("the time limit was reached before the next explanation was proved")
    return outcome


def _mask_to_bits(mask: Bools) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _bits_to_mask(bits: int, n: int) -> Bools:
    packed = np.frombuffer(bits.to_bytes((n + 7) // 8, "little"), np.uint8)
    return np.unpackbits(packed, count=n, bitorder="little").astype(bool)
