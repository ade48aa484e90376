"""Selection and scheduling of the counting algorithms for each solver name.

Work is budgeted in steps where possible, so that a seed gives a reproducible answer.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np

from ...errors import TimeLimitError, UnsupportedError
from ...models.forest import Forest
from ...models.sparsity import has_sparse_first_layer, is_boolean_circuit
from ...runtime.clock import Deadline
from ...solvers.contract import Capability, ModelCount, ModelCounter, Solver
from ...solvers.oracles.builtin import BuiltInSolver, CountingAlgorithm
from ...solvers.registry import find_solver
from . import knapsack
from .bounds import BoundTracker
from .formulas import count_by_enumeration, count_by_model_counter
from .importance_sampling import count_by_importance_sampling
from .knapsack import KnapsackInstance
from .problem import CountingProblem, make_certain_bounds
from .sampling import MonteCarloSampler
from .trees import count_tree

DEFAULT_EPSILON = 0.1
_MAX_ENUMERATED_POINTS = 1 << 12
_EXACT_STEPS = 500
_PILOT_WORK = 10**10
"""In multiplications: a few tenths of a second."""
_SAT_MODELS_PER_STEP = 20
"""Models enumerated by the SAT solver for each step of the search."""


@dataclass(eq=False)
class CountingStrategy:
    tracker: BoundTracker
    epsilon: float | None
    """`None` asks for an exact count if that is cheap."""
    delta: float
    seed: int
    exact_time_budget: float = 2.0
    """Seconds to spend on deterministic bounds when statistical ones would be sufficient."""

    @property
    def problem(self) -> CountingProblem:
        return self.tracker.problem

    def run(self, solver: str | Solver) -> None:
        """Run `solver` until the tracker converges or the deadline expires, set-up included."""
        with suppress(TimeLimitError):
            self._dispatch_solver(_find_counting_solver(solver))

    def _dispatch_solver(self, solver: Solver) -> None:
        if not isinstance(solver, BuiltInSolver):
            self._count_on_cnf(solver)
            return
        match solver.counting_algorithm:
            case CountingAlgorithm.AUTOMATIC:
                self._run_auto()
            case CountingAlgorithm.POLYNOMIAL:
                self._run_direct()
            case CountingAlgorithm.BRANCH_AND_BOUND:
                self.tracker.run_algorithm("search", self._tree_counter or self._search_counter)
            case CountingAlgorithm.SAMPLING:
                self._run_sampling()
            case _:
                self._run_knapsack_algorithm(solver)

    def _try_exact_algorithms(self) -> None:
        """Run the exact algorithms whose estimated time is within the budget."""
        tracker, problem = self.tracker, self.problem
        with tracker.require_exact():
            if self._tree_counter:
                tracker.run_algorithm("direct", self._tree_counter)
            elif self._knapsack:
                self._try_exact_knapsack(self._knapsack)
            if (
                not tracker.is_finished
                and problem.partition.combination_count <= _MAX_ENUMERATED_POINTS
            ):
                tracker.run_algorithm("search", _count_by_evaluation(problem))
        # A linear model is left with just the points near a tie, or else is too large.
        if self.epsilon is None and (tracker.is_converged or not self._knapsack):
            self._search_while_converging()

    def _run_auto(self) -> None:
        tracker, problem = self.tracker, self.problem
        self._try_exact_algorithms()
        if tracker.is_finished:
            return
        if self._knapsack and self._estimate_fptas_seconds(self._knapsack) < self._time_budget:
            self._run_fptas(self._knapsack)
        if self.epsilon == 0:
            self._alternate_search_and_sat()
            self._run_until_done(None)
            return
        rng = np.random.default_rng(self.seed)
        sampler = MonteCarloSampler(problem, self.delta / 2, rng)
        samples = iter(sampler)
        if (seconds := self._run_pilot_sampling(sampler, samples)) > self._time_budget:
            self._count_rare_class(
                rng, sampling_exceeds_deadline=seconds > problem.deadline.remaining_seconds
            )
        self._run_until_done(samples)

    def _count_rare_class(
        self, rng: np.random.Generator, *, sampling_exceeds_deadline: bool
    ) -> None:
        """Spend the second half of `delta` on importance sampling or, last, on hashing."""
        tracker, deadline = self.tracker, self.problem.deadline
        if self._knapsack:
            step_deadline = deadline.limit_to(deadline.remaining_seconds / 2)
            tracker.run_algorithm(
                "sample",
                count_by_importance_sampling(self._knapsack, self.delta / 2, rng, step_deadline),
                200,
            )
            self._run_fptas(self._knapsack)
        self._alternate_search_and_sat()
        if sampling_exceeds_deadline and not self._knapsack and not tracker.is_finished:
            with suppress(UnsupportedError):
                self._run_model_counter(find_solver("approxmc"), self.delta / 2, time_fraction=0.7)

    def _run_direct(self) -> None:
        items = None if self._tree_counter else self._require_knapsack("direct")
        self._try_exact_algorithms()
        if items:
            self._run_fptas(items)
        self._run_until_done(None)  # for what lies within rounding error of a tie

    def _run_knapsack_algorithm(self, solver: BuiltInSolver) -> None:
        name, algorithm = solver.name, solver.counting_algorithm
        items, deadline = self._require_knapsack(name), self.problem.deadline
        algorithms = {
            CountingAlgorithm.DYNAMIC_PROGRAMMING: partial(knapsack.count_by_dp, items),
            CountingAlgorithm.MEET_IN_THE_MIDDLE: partial(knapsack.count_by_meet_in_middle, items),
            CountingAlgorithm.FPTAS: partial(
                knapsack.count_by_fptas, items, self._effective_epsilon
            ),
        }
        if not algorithm.is_always_exact:
            self._require_positive_epsilon(name)
        self.tracker.run_algorithm(name, algorithms[algorithm](deadline))
        self._run_until_done(None)

    def _run_sampling(self) -> None:
        self._require_positive_epsilon("sample")
        sampler = MonteCarloSampler(self.problem, self.delta, np.random.default_rng(self.seed))
        samples = iter(sampler)
        if (
            self._run_pilot_sampling(sampler, samples) > self._time_budget
        ):  # no sample can show that a count is 0
            self._try_exact_algorithms()
            self._alternate_search_and_sat()
        self._run_until_done(samples)

    def _count_on_cnf(self, solver: Solver) -> None:
        tracker, problem = self.tracker, self.problem
        can_enumerate = solver.capabilities & {Capability.SAT, Capability.INCREMENTAL}
        if Capability.COUNT in solver.capabilities and (self.epsilon != 0 or not can_enumerate):
            self._run_model_counter(solver, self.delta, time_fraction=1.0)
            if (
                problem.goal.rounding_tolerance
            ):  # no CNF can decide what lies within rounding error of a tie
                self._run_until_done(None)
            return
        # Whichever side has fewer points ends the count.
        enumerations = [
            count_by_enumeration(problem, solver, problem.deadline, rejected=side)
            for side in (False, True)
        ]
        while all(tracker.run_algorithm(solver.name, side, 64) for side in enumerations):
            pass

    def _run_model_counter(self, counter: Solver, delta: float, time_fraction: float) -> None:
        deadline = self.problem.deadline.limit_to(
            time_fraction * self.problem.deadline.remaining_seconds
        )
        epsilon = DEFAULT_EPSILON if self.epsilon is None else self.epsilon
        algorithm = count_by_model_counter(
            self.problem, cast(ModelCounter, counter), epsilon, delta, self.seed, deadline
        )
        self.tracker.run_algorithm(counter.name, algorithm)

    def _run_pilot_sampling(
        self, sampler: MonteCarloSampler, samples: Iterator[ModelCount]
    ) -> float:
        """Draw a pilot sample, and return the estimated seconds that sampling still needs."""
        tracker, start = self.tracker, self.problem.deadline.elapsed
        while tracker.run_algorithm("sample", samples, 1):
            work = sampler.trials * sampler.work_per_trial
            is_exhausted = (
                8 * work > _PILOT_WORK or sampler.trials > 16 * self.problem.distribution.total
            )
            if is_exhausted and not sampler.hits:
                return math.inf
            if work > _PILOT_WORK:
                required_hits = 2 * (12 - math.log(self.delta)) / self._effective_epsilon**2
                return (self.problem.deadline.elapsed - start) * required_hits / sampler.hits
        return 0.0

    def _search_while_converging(self) -> None:
        """Continue the search while the decided fraction extrapolates to completion."""
        tracker, total = self.tracker, self.problem.distribution.total
        step_deadline = self.problem.deadline.limit_to(self.problem.deadline.remaining_seconds / 3)
        is_progress_irregular = has_sparse_first_layer(self.problem.classifier.core)
        with tracker.require_exact():
            if self._is_circuit and not tracker.is_finished:
                self._alternate_search_and_sat(step_deadline)
            for steps in range(8, _EXACT_STEPS, 8):
                if step_deadline.expired or not tracker.try_algorithm(
                    "search", self._search_counter, 8
                ):
                    return
                decided = total - (tracker.latest.upper - tracker.latest.lower)
                safety_factor = 2 + 200 // steps  # early steps extrapolate poorly
                if (
                    not is_progress_irregular
                    and decided * safety_factor * _EXACT_STEPS < total * steps
                ):
                    return

    def _alternate_search_and_sat(self, deadline: Deadline | None = None) -> None:
        """Alternate search and AllSAT, which are fast on simple models and on rare classes."""
        tracker, deadline = self.tracker, deadline or self.problem.deadline
        # On circuits either algorithm can be far faster, so they alternate in growing slices.
        step_counts, time_fraction = (
            ((2, 8, 32, 128), 1 / 2) if self._is_circuit else ((100,), 1 / 8)
        )
        max_models, sat_enumeration = _SAT_MODELS_PER_STEP * sum(step_counts), None
        for steps in step_counts:
            if deadline.expired:
                return
            tracker.try_algorithm("search", self._search_counter, steps)
            points = tracker.statistical.lower * self.problem.partition.combination_count
            if not tracker.is_finished and points < max_models * self.problem.distribution.total:
                step_deadline = deadline.limit_to(time_fraction * deadline.remaining_seconds)
                sat_enumeration = sat_enumeration or count_by_enumeration(
                    self.problem, find_solver("sat"), step_deadline
                )
                tracker.try_algorithm("sat", sat_enumeration, _SAT_MODELS_PER_STEP * steps)

    def _run_until_done(self, samples: Iterator[ModelCount] | None) -> None:
        tracker = self.tracker
        if samples is None:
            tracker.run_algorithm("search", self._search_counter)
        while samples is not None and not tracker.is_finished:
            tracker.run_algorithm("sample", samples, 200)
            tracker.try_algorithm("search", self._search_counter, 50)

    def _try_exact_knapsack(self, items: KnapsackInstance) -> None:
        bits = items.table_bits
        fits = bits <= knapsack.MAX_TABLE_BITS
        algorithms = [
            (bits * items.option_count * 1e-10 if fits else math.inf, knapsack.count_by_dp),
            (2 ** min(items.halves[2], 99) * 3e-7, knapsack.count_by_meet_in_middle),
        ]
        for seconds, algorithm in sorted(algorithms, key=lambda entry: entry[0]):
            if seconds <= self._time_budget and seconds < math.inf:
                self.tracker.try_algorithm("direct", algorithm(items, self.problem.deadline))

    def _estimate_fptas_seconds(self, items: KnapsackInstance) -> float:
        length = len(items.items) * items.total_weight.bit_length() / self._effective_epsilon
        return items.option_count * length * 6e-9

    def _run_fptas(self, items: KnapsackInstance) -> None:
        algorithm = knapsack.count_by_fptas(items, self._effective_epsilon, self.problem.deadline)
        self.tracker.try_algorithm("direct", algorithm)

    def _require_knapsack(self, name: str) -> KnapsackInstance:
        if self._knapsack is None:
            raise UnsupportedError(
                f"solver {name!r} cannot count this model, which is not a two-class linear one on "
                "finite features; choose from auto, search, sample, sat, approxmc"
            )
        return self._knapsack

    def _require_positive_epsilon(self, name: str) -> None:
        if self.epsilon == 0:
            raise UnsupportedError(
                f"solver {name!r} needs an epsilon above 0; "
                "for an exact count choose from auto, direct, search, sat"
            )

    @property
    def _time_budget(self) -> float:
        return min(
            math.inf if self.epsilon == 0 else self.exact_time_budget,
            self.problem.deadline.remaining_seconds / 2,
        )

    @property
    def _effective_epsilon(self) -> float:
        return self.epsilon or DEFAULT_EPSILON

    @cached_property
    def _is_circuit(self) -> bool:
        return is_boolean_circuit(self.problem.classifier.core)

    @cached_property
    def _tree_counter(self) -> Iterator[ModelCount] | None:
        core = self.problem.classifier.core
        is_single_tree = isinstance(core, Forest) and len(core.roots) == 1
        return count_tree(self.problem, cast(Forest, core)) if is_single_tree else None

    @cached_property
    def _knapsack(self) -> KnapsackInstance | None:
        return KnapsackInstance.from_problem(self.problem)

    @cached_property
    def _search_counter(self) -> Iterator[ModelCount]:
        """The resumable search. Numba is imported at its first step."""
        return _count_by_lazy_search(self.problem)


def is_exact_solver(solver: str | Solver) -> bool:
    """Return whether `solver` computes the exact count when no `epsilon` is given."""
    instance = _find_counting_solver(solver)
    if isinstance(instance, BuiltInSolver):
        return instance.counting_algorithm.is_always_exact
    capabilities = instance.capabilities
    return Capability.EXACT_COUNT in capabilities or Capability.COUNT not in capabilities


def _find_counting_solver(solver: str | Solver) -> Solver:
    accepted = Capability.MODEL_COUNT, Capability.COUNT, Capability.SAT, Capability.INCREMENTAL
    return find_solver(solver, *accepted)


def _count_by_lazy_search(problem: CountingProblem) -> Iterator[ModelCount]:
    from .search import count_by_search

    yield from count_by_search(problem)


def _count_by_evaluation(problem: CountingProblem) -> Iterator[ModelCount]:
    """Evaluate the model on every combination of intervals, which avoids compiling a kernel."""
    partition = problem.partition
    if (
        partition.unresolved_mask.any()
        or partition.combination_count * len(partition.interval_counts) > 1 << 22
    ):
        return
    varied = np.flatnonzero(partition.interval_counts > 1)
    rows, weights = partition.enumerate_combinations(varied)
    points = np.tile(partition.representative_values[partition.start[:-1]], (len(rows), 1))
    points[:, varied] = partition.representative_values[rows]
    accepted = sum(np.array(weights, object)[problem.evaluate_points(points)])
    result = accepted * (problem.distribution.total // sum(weights))
    yield make_certain_bounds(result, result)
