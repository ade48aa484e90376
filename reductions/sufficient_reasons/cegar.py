"""Counterexample-guided search (CEGAR) for a minimum sufficient reason.

A minimum reason is a minimum hitting set of the changes, so the implicit hitting set algorithm is
one source of candidates. For a network, knapsack bounds are another, which is faster on nearly
linear networks and large reasons. The two alternate, and the oracle refutes their candidates.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from ...models.classifier import Classifier, Core
from ...models.features import Point
from ...models.forest import Forest
from ...models.network import Network
from ...models.question import Question
from ...models.sparsity import is_boolean_circuit
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.candidates.hitting_set import HittingSetSearch, reduce_family
from ...solvers.contract import ReasonOutcome, Stop
from ...solvers.oracles.polynomial.diagram import ShortestPathOracle
from ..context import SolveContext
from .deletion import shrink_reason

_LOWER_BOUND_TIME_FRACTION = 0.1
_MAX_REDUCED_SIZE = 1000
_PROPOSALS_PER_STEP = 12
"""Work is counted in steps, not seconds, so that results are deterministic."""


class _CandidateSearch(Protocol):
    """Proposes sets of at most `max_size` features that no counterexample so far refutes."""

    def restart(self, max_size: int) -> None: ...
    def set_max_size(self, max_size: int) -> None: ...
    def add_counterexample(self, witness: Point) -> None: ...
    def step(self) -> Stop:
        """Search for a few milliseconds. When solved, `candidate` is the proposal."""

    @property
    def candidate(self) -> Bools: ...


class _ChangeHittingSets(HittingSetSearch):
    def __init__(
        self, core: Core, question: Question, known: Iterable[Bools | Ints], *, reduce: bool
    ) -> None:
        super().__init__(len(question.anchor))
        self._core, self._question, self._reduce = core, question, reduce
        for change in known:
            self.add_set(change)

    def add_counterexample(self, witness: Point) -> None:
        """Add the witness's changed features, after greedily reverting the redundant ones."""
        anchor, goal, constraints = (
            self._question.anchor,
            self._question.goal,
            self._question.constraints,
        )
        change_mask = self._question.get_changed_mask(witness)
        while (
            self._reduce and 1 < len(features := np.flatnonzero(change_mask)) <= _MAX_REDUCED_SIZE
        ):
            trials = np.tile(np.where(change_mask, witness, anchor), (len(features), 1))
            trials[np.arange(len(features)), features] = anchor[features]
            if constraints is not None:
                trials = constraints.recompute_derived(trials)
            scores, error = self._core.compute_scores(trials)
            excess_margins = (
                goal.compute_margins(scores) - goal.rounding_tolerance - 2 * error.max(axis=1)
            )
            if constraints is not None:
                excess_margins[~np.array(list(map(self._question.is_feasible, trials)))] = -np.inf
            if excess_margins.max() <= 0:
                break
            change_mask[features[excess_margins.argmax()]] = False
        self.add_set(change_mask)


def _list_tree_changes(core: Core, question: Question, deadline: Deadline) -> list[Ints] | None:
    """Enumerate a single tree's changes from its paths, and apply hitting-set reductions."""
    if not isinstance(core, Forest) or len(core.roots) > 1:
        return None
    if (changes := ShortestPathOracle(core).enumerate_changes(question)) is None:
        return None
    smaller = reduce_family(changes, deadline.limit_to(deadline.remaining_seconds / 4))
    return [np.array(sorted(change), np.int64) for change in smaller]


class CegarLoop:
    def __init__(self, context: SolveContext, classifier: Classifier, question: Question) -> None:
        self.context, self.question, self.core = context, question, (core := classifier.core)
        self.lower, known_changes = 0, list[Bools]()
        self._descent_deadline = context.deadline.limit_to(
            context.deadline.remaining_seconds * (1 - _LOWER_BOUND_TIME_FRACTION)
        )
        with self._reserve_lower_bound_time():
            first = context.find_blockers(question, fewest=False)
            if first is None:
                first = shrink_reason(
                    context, question, question.variable_mask, self.sensitivities, known_changes
                )
        self._set_incumbent(first)
        self.lower = int(self.upper > 0 and (bool(known_changes) or first.stop is Stop.SOLVED))
        # Tree paths and knapsack bounds ignore constraints, and linear bounds are weak on circuits.
        is_builtin = (
            context.oracle.has_minimal_witnesses
            and question.constraints is None
            and not is_boolean_circuit(core)
        )
        tree_changes = _list_tree_changes(core, question, context.deadline) if is_builtin else None
        self.has_all_changes = tree_changes is not None
        known = known_changes if tree_changes is None else tree_changes
        self.searches: list[_CandidateSearch] = [
            _ChangeHittingSets(core, question, known, reduce=not is_builtin)
        ]
        if is_builtin and isinstance(core, Network):
            from ...solvers.candidates.knapsack import KnapsackSearch, supports_knapsack_search

            if supports_knapsack_search(question):
                self.searches.insert(0, KnapsackSearch(core, question))

    @property
    def sensitivities(self) -> Floats:
        return self.context.get_sensitivities(self.core, self.question)

    @property
    def upper(self) -> int:
        return int(np.count_nonzero(self.best))

    def solve(self, target_size: int | None) -> ReasonOutcome:
        """With `target_size`, stop at any reason of that size, or at a bound above it."""
        if self.lower < self.upper and (target_size is None or target_size < self.upper):
            # Descending from the incumbent is fastest, but gives no lower bound until it ends.
            max_size = self.upper - 1 if target_size is None else target_size
            with self._reserve_lower_bound_time():
                self._search_within_size(max_size, stop_at_first=target_size is not None)
        while self.lower < self.upper and (
            target_size is None or self.lower <= target_size < self.upper
        ):
            if not self._search_within_size(self.lower, stop_at_first=True):
                break
        stop = Stop.SOLVED if self.lower >= self.upper else Stop.LIMIT
        return ReasonOutcome(stop, self.best, self.lower)

    @contextmanager
    def _reserve_lower_bound_time(self) -> Iterator[None]:
        """End every solver call in the block, shrinking included, at the descent's deadline."""
        deadline, self.context.deadline = self.context.deadline, self._descent_deadline
        try:
            yield
        finally:
            self.context.deadline = deadline

    def _search_within_size(self, max_size: int, *, stop_at_first: bool) -> bool:
        """Search for a reason of at most `max_size` features. Return `False` on a timeout."""
        deadline, work_done = self.context.deadline, dict.fromkeys(self.searches, 0)
        for search in self.searches:
            search.restart(max_size)
        while not deadline.expired:
            if (
                work_done[search := self.searches[0]]
                > work_done[self.searches[-1]] + _PROPOSALS_PER_STEP
            ):
                search = self.searches[-1]
            stop = search.step()
            work_done[search] += _PROPOSALS_PER_STEP if stop is Stop.LIMIT else 1
            if stop is Stop.INFEASIBLE:
                self.lower = max(self.lower, max_size + 1)
                self.context.record_bounds(self.lower, self.upper)
                return True
            if stop is Stop.LIMIT:
                continue
            fixed_mask = search.candidate
            outcome = self.context.find(self.question.fix_features(fixed_mask), deadline)
            if outcome.point is not None:
                search.add_counterexample(outcome.point)
            elif outcome.stop is Stop.LIMIT:
                return False
            else:
                # Shrinking only saves oracle calls, and none are needed if all changes are known.
                reason = ReasonOutcome(Stop.SOLVED, fixed_mask.copy())
                self._set_incumbent(
                    reason
                    if self.has_all_changes and not stop_at_first
                    else self._shrink_reason(fixed_mask)
                )
                if stop_at_first:
                    return True
                max_size = self.upper - 1
                for search in self.searches:
                    search.set_max_size(max_size)
        return False

    def _shrink_reason(self, fixed_mask: Bools) -> ReasonOutcome:
        return shrink_reason(self.context, self.question, fixed_mask, self.sensitivities)

    def _set_incumbent(self, reason: ReasonOutcome) -> None:
        self.best = reason.fixed_mask
        self.context.record_bounds(self.lower, self.upper)
