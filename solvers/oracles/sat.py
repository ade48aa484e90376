"""The oracle for SAT, MaxSAT and pseudo-Boolean solvers."""

import weakref
from dataclasses import dataclass, field, replace

import numpy as np

from ...encoder.cnf.encoding import INITIAL_BITS, ModelCnf
from ...encoder.cnf.formula import Terms
from ...encoder.cnf.gates import FALSE, ClauseLimitError
from ...errors import SolverError, TimeLimitError
from ...models.classifier import Core
from ...models.features import Point, Region, get_changed_mask
from ...models.goal import Goal
from ...models.question import Question
from ...runtime.clock import Deadline
from ..contract import Capability, Outcome, Proof, Solver, Stop
from ..oracle import Oracle
from ..sat_session import CircuitSession, can_optimize

_MAX_REVERT_ATTEMPTS = 128
_CLAUSE_GROWTH_ALLOWANCE = 20_000
_MAX_OBJECTIVE_SUM = 2**30
"""Many solvers hold weights in 32 bits. Larger costs are minimised through budgets."""


class SatOracle(Oracle):
    """Abstraction refinement: solves an over-approximation of the model, and replays each point.

    A spurious point gets a blocking clause. After many of them, the weights get twice the bits.
    """

    supports_constraints = True

    def __init__(self, core: Core, solver: Solver) -> None:
        self.name, self.proof = solver.name, Proof.EXACT
        self.core, self.solver = core, solver
        self.reset()

    def reset(self) -> None:
        self._state: _IncrementalState | None = None
        self._bits, self._can_refine = INITIAL_BITS, True

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        outcome = self._solve_with_refinement(question, deadline, minimize=False)
        if outcome.point is None:
            return outcome
        return Outcome(Stop.SOLVED, _revert_redundant_changes(question, outcome.point, deadline))

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        is_too_large = question.costs is not None and question.costs.sum() > _MAX_OBJECTIVE_SUM
        if is_too_large or not can_optimize(self.solver):
            return None
        return self._solve_with_refinement(question, deadline, minimize=True)

    def _solve_with_refinement(
        self, question: Question, deadline: Deadline, *, minimize: bool
    ) -> Outcome:
        try:
            while not deadline.expired:
                is_reused = self._state is not None and self._state.encoding.bits == self._bits
                try:
                    state = self._prepare_state(question, deadline)
                    objective = state.encoding.encode_cost(question) if minimize else ()
                    outcome = state.solve(
                        question, objective, deadline, can_refine=self._can_refine
                    )
                except ClauseLimitError:
                    self._state = None  # a new encoding drops the clauses of earlier questions
                    if not is_reused:
                        if self._bits == INITIAL_BITS:
                            raise
                        self._bits, self._can_refine = self._bits // 2, False
                    continue
                state.initial_clause_count = (
                    state.initial_clause_count or state.encoding.circuit.clause_count
                )
                if outcome is not None:
                    return outcome
                self._bits *= 2
        except TimeLimitError:
            self._state = None
        except BaseException:
            self._state = None
            raise
        return Outcome(Stop.LIMIT)

    def _prepare_state(self, question: Question, deadline: Deadline) -> _IncrementalState:
        """Reuse the encoding if it covers the region, or else encode the hull of both."""
        encoded_region = question.region
        if self._state is not None:
            encoding = self._state.encoding
            old, integer_mask = encoding.inputs.region, self.core.cells.integral
            if _contains_region(old, encoded_region):
                is_current = encoding.bits == self._bits and not self._state.needs_rebuild
                if is_current and encoding.can_encode(question.constraints):
                    encoding.circuit.deadline = deadline
                    return self._state
                encoded_region = old
            else:
                low, high = (
                    np.fmin(old.low, encoded_region.low),
                    np.fmax(old.high, encoded_region.high),
                )
                boolean = integer_mask & (low >= 0) & (high <= 1)
                low, high = np.where(boolean, 0, low), np.where(boolean, 1, high)
                # A real feature of a network is encodable only while it is fixed.
                fixed_mask = ~integer_mask & ~old.free_mask & ~encoded_region.free_mask
                encoded_region = Region(
                    low, high, old.missing | encoded_region.missing
                ).fix_features(fixed_mask, encoded_region.low)
        self._state = None
        encoding = ModelCnf(
            self.core,
            replace(question, region=encoded_region),
            deadline,
            self._bits,
            pseudo_boolean=Capability.PSEUDO_BOOLEAN in self.solver.capabilities,
        )
        self._state = _IncrementalState(encoding, self.solver)
        return self._state


@dataclass(eq=False)
class _IncrementalState:
    """One encoding in one solver. Goals, anchors and budgets are enabled by assumptions."""

    encoding: ModelCnf
    solver: Solver
    selectors: dict[tuple[Goal, bool] | bytes, int] = field(default_factory=dict)
    budget_literals: dict[tuple[bytes | None, int], int] = field(default_factory=dict)
    change_variables: list[int] = field(default_factory=list)
    blocking_clauses: set[tuple[int, ...]] = field(default_factory=set)
    initial_clause_count: int = 0
    """The number of clauses after the first question."""

    def __post_init__(self) -> None:
        self.session = CircuitSession(self.solver, self.encoding.circuit)
        weakref.finalize(self, self.session.close).atexit = False

    @property
    def needs_rebuild(self) -> bool:
        """Whether most clauses belong to earlier anchors and budgets."""
        return (
            self.encoding.circuit.clause_count
            > 4 * self.initial_clause_count + _CLAUSE_GROWTH_ALLOWANCE
        )

    def solve(
        self, question: Question, objective: Terms, deadline: Deadline, *, can_refine: bool
    ) -> Outcome | None:
        """Answer `question`, or return `None` to request more bits per weight."""
        encoding, goal = self.encoding, question.goal
        assumptions = encoding.inputs.encode_region(question.region) + self._get_budget_assumptions(
            question
        )
        if question.constraints is not None:
            assumptions.append(encoding.constraints.encode(question.constraints))
        attempt_count, lower_bound = 0, None
        while True:
            # After a few spurious points, try the under-approximation once.
            underapproximate = attempt_count == 3 and not objective
            outcome = self.session.solve(
                [self._get_goal_selector(goal, underapproximate), *assumptions], deadline, objective
            )
            attempt_count += 1
            if outcome.point is None:
                if underapproximate and outcome.stop is Stop.INFEASIBLE:
                    continue
                return replace(outcome, bound=lower_bound)
            point = encoding.inputs.decode(outcome.point, question.region, question.anchor)
            is_feasible = question.region.contains(point) and question.is_within_budget(point)
            is_solution = is_feasible and goal.accepts(point)
            if is_solution or outcome.stop is Stop.LIMIT:
                return Outcome(outcome.stop, point if is_solution else None, lower_bound)
            if objective:
                lower_bound = question.compute_cost(point)
            is_approximate = (
                is_feasible
                and not underapproximate
                and (encoding.is_rounded or goal.rounding_tolerance > 0)
            )
            if not is_approximate or not self._block_point(goal, point):
                raise SolverError(f"solver {self.solver.name!r} returned a wrong assignment")
            if can_refine and encoding.is_rounded and attempt_count > encoding.bits**2 // 2:
                return None

    def _block_point(self, goal: Goal, point: Point) -> bool:
        """Add a blocking clause for `point` under `goal`. Return whether it is new."""
        literals = (
            self._get_goal_selector(goal, False),
            *self.encoding.model.get_equivalence_literals(point),
        )
        is_new = literals not in self.blocking_clauses
        self.blocking_clauses.add(literals)
        self.encoding.circuit.add_clause(-literal for literal in literals)
        return is_new

    def _get_goal_selector(self, goal: Goal, underapproximate: bool) -> int:
        if (goal, underapproximate) not in self.selectors:
            circuit = self.encoding.circuit
            selector = self.selectors[goal, underapproximate] = circuit.new_variable()
            circuit.assert_literal(
                self.encoding.encode_goal(goal, underapproximate=underapproximate), unless=-selector
            )
        return self.selectors[goal, underapproximate]

    def _get_budget_assumptions(self, question: Question) -> list[int]:
        """Bound auxiliary change variables, so that one counter serves every anchor."""
        if question.budget is None:
            return []
        circuit, inputs = self.encoding.circuit, self.encoding.inputs
        if not self.change_variables:
            self.change_variables = [
                circuit.new_variable() if variables else FALSE for variables in inputs.variables
            ]
        if (anchor := question.anchor.tobytes()) not in self.selectors:
            self.selectors[anchor] = circuit.new_variable()
            for unchanged, change_variable in zip(
                inputs.encode_equalities(question.anchor), self.change_variables, strict=True
            ):
                circuit.add_clause([-self.selectors[anchor], unchanged, change_variable])
                circuit.add_clause([-self.selectors[anchor], -unchanged, -change_variable])
        key = None if question.costs is None else question.costs.tobytes(), question.budget
        if key not in self.budget_literals:
            self.budget_literals[key] = self.encoding.encode_budget(
                self.change_variables, question.costs, key[1]
            )
        return [self.selectors[anchor], self.budget_literals[key]]


def _contains_region(outer: Region, inner: Region) -> bool:
    inside = np.isnan(inner.low) | ((outer.low <= inner.low) & (inner.high <= outer.high))
    return bool((inside & (outer.missing | ~inner.missing)).all())


def _revert_redundant_changes(question: Question, point: Point, deadline: Deadline) -> Point:
    """Revert the changes that the goal does not need, by recursive halving."""
    groups = [np.flatnonzero(get_changed_mask(point, question.anchor))]
    revert_deadline = deadline.limit_to(0.2)
    for attempt, group in enumerate(groups):
        if attempt == _MAX_REVERT_ATTEMPTS or revert_deadline.expired:
            break
        candidate = point.copy()
        candidate[group] = question.anchor[group]
        if question.constraints is not None:
            candidate = question.constraints.recompute_derived(candidate)
        if question.is_feasible(candidate) and question.goal.accepts(candidate):
            point = candidate
        elif len(group) > 1:
            groups += np.array_split(group, 2)
    return point
