"""The oracle for MILP solvers. It solves one program per disjunct of the goal.

Solvers work to a tolerance, so each solution is replayed, and a spurious one gets a no-good cut.
After several cuts the region is split, which shrinks the coefficients and so the absolute error.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, pairwise

import numpy as np

from ...bounds.dense.neuron_bounds import find_greedy_witness
from ...encoder.deadlines import run_stage
from ...encoder.milp.encoding import MilpEncoder, ObjectiveKind, project_anchor
from ...encoder.milp.forest import ForestEncoder
from ...encoder.milp.levels import Levels
from ...encoder.milp.network import NetworkEncoder, NetworkEncoding, append_margin_layer
from ...errors import TimeLimitError
from ...models.classifier import Core, require_dense_form
from ...models.features import Point, Region
from ...models.forest import Forest
from ...models.metric import Metric
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ..contract import MilpSolver, Outcome, Proof, Stop
from ..distance import compute_distance, compute_feature_distances
from ..guard import run_smoke_test, solve_and_validate
from ..oracle import Oracle
from .milp_heuristics import find_greedy_forest_witness, repair_point, revert_redundant_changes
from .milp_levels import LevelSearch

_CUTS_BEFORE_SPLIT = 3
_MAX_REAL_SPLITS = 200
"""Splitting a tie on real features need not terminate, so past this it stays undecided."""
_MAX_OBJECTIVE_COST = 10_000
"""With larger costs in an objective, a solver's tolerance could hide a difference of 1."""
_RELATIVE_DISTANCE_GAP = 1e-4
"""The relative optimality gap of a distance over real features."""
_HEURISTIC_SECONDS = 0.25


def make_encoder_factory(core: Core) -> Callable[[Question], MilpEncoder]:
    core = require_dense_form(core, "a MILP")
    if isinstance(core, Forest):
        return partial(ForestEncoder, core)
    # Neuron bounds are cached per network object, so each goal reuses its network.
    get_margin_network = lru_cache(maxsize=16)(partial(append_margin_layer, core))
    return lambda question: NetworkEncoder(get_margin_network(question.goal), question)


class MilpOracle(Oracle):
    supports_constraints = True

    def __init__(self, core: Core, solver: MilpSolver) -> None:
        self.core, self.solver = require_dense_form(core, "a MILP"), solver
        self.name, self.proof = solver.name, Proof.TOLERANCE
        self._is_trusted = bool(getattr(solver, "trusted", False))
        self.make_encoder = make_encoder_factory(core)

    def guess(self, question: Question) -> Point | None:
        return self._run_heuristic(question, Deadline(2 * _HEURISTIC_SECONDS))

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if not self._is_ready(deadline):
            return Outcome(Stop.LIMIT)
        point = self._run_heuristic(question.relax(), deadline)
        if point is not None and question.is_feasible(point):
            return Outcome(Stop.SOLVED, point)
        outcome = _RefinementSearch(self, question, ObjectiveKind.FEASIBILITY, deadline).run()
        if outcome.point is None or question.constraints is not None:
            return Outcome(outcome.stop, outcome.point)
        heuristic_deadline = deadline.limit_to(_HEURISTIC_SECONDS)
        return Outcome(
            Stop.SOLVED,
            revert_redundant_changes(self.core, question, outcome.point, heuristic_deadline),
        )

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        """Minimise directly, unless budgets would give easier programs."""
        if not self._is_ready(deadline):
            return Outcome(Stop.LIMIT)
        if question.costs is not None and question.costs.max(initial=0) > _MAX_OBJECTIVE_COST:
            return None
        if isinstance(self.core, Forest):
            if len(self.core.roots) > 1:
                return None
        # With real features, the cheapest solution tends to lie on the decision boundary.
        elif (question.region.free_mask & ~self.core.cells.integral).any():
            return None
        if not isinstance(self.core, Forest) and not self.is_convex(question, deadline):
            return None
        start = self._run_heuristic(question, deadline)
        return _RefinementSearch(self, question, ObjectiveKind.COST, deadline, start).run()

    def is_convex(self, question: Question, deadline: Deadline) -> bool:
        """Whether the model is a network in which no ReLU needs a binary. `False` on a timeout."""

        def check_convexity() -> bool:
            encoder = self.make_encoder(question)
            disjuncts = encoder.get_open_disjuncts()
            return isinstance(encoder, NetworkEncoder) and all(map(encoder.is_convex, disjuncts))

        try:
            return run_stage(self.core, check_convexity, deadline)
        except TimeLimitError:
            return False

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        if not self._is_ready(deadline):
            return Outcome(Stop.LIMIT, start)
        return _RefinementSearch(
            self, question, ObjectiveKind.DISTANCE, deadline, start, weights
        ).run()

    def minimize_metric(
        self, question: Question, metric: Metric, cutoff: float, deadline: Deadline
    ) -> Outcome | None:
        if isinstance(self.core, Forest) or not metric.transforms:
            return None
        levels = Levels.from_metric(question, metric, self.core.cells.integral)
        # With binary ReLUs, the master problem rarely finds an incumbent in time.
        if levels is None or not self.is_convex(question, deadline):
            return None
        if not self._is_ready(deadline):
            return Outcome(Stop.LIMIT)
        search = LevelSearch(
            self.core, self.solver, self.make_encoder, self.find, question, metric, deadline
        )
        return search.minimize(levels, cutoff)

    def _is_ready(self, deadline: Deadline) -> bool:
        self._is_trusted = self._is_trusted or run_smoke_test(self.solver, deadline)
        return self._is_trusted and not deadline.expired

    def _run_heuristic(self, question: Question, deadline: Deadline) -> Point | None:
        if isinstance(self.core, Forest):
            return find_greedy_forest_witness(
                self.core, question, deadline.limit_to(_HEURISTIC_SECONDS)
            )
        try:
            return run_stage(self.core, partial(find_greedy_witness, self.core, question), deadline)
        except TimeLimitError:
            return None


@dataclass(frozen=True, slots=True, eq=False)
class _DisjunctSubproblem:
    """One disjunct within a region. `None` stands for all disjuncts."""

    region: Region
    disjunct: int | None = None
    bound: float = 0.0


class _RefinementSearch:
    def __init__(
        self,
        oracle: MilpOracle,
        question: Question,
        objective_kind: ObjectiveKind,
        deadline: Deadline,
        incumbent: Point | None = None,
        weights: Floats | None = None,
    ) -> None:
        self.oracle, self.question = oracle, question
        self.objective_kind, self.deadline = objective_kind, deadline
        self.incumbent, self.weights = incumbent, weights
        self.subproblems = [_DisjunctSubproblem(question.region)]
        self.undecided_bounds: list[float] = []
        """The lower bounds of the subproblems that were left undecided."""
        self.real_split_count = 0
        self._get_encoder = lru_cache(maxsize=1)(self._make_encoder)

    def run(self) -> Outcome:
        while self.subproblems and not self.deadline.expired:
            if self.objective_kind is ObjectiveKind.FEASIBILITY and self.incumbent is not None:
                return Outcome(Stop.SOLVED, self.incumbent)
            subproblem = self.subproblems.pop()
            try:
                self._process_subproblem(subproblem)
            except TimeLimitError:
                self.undecided_bounds.append(subproblem.bound)
        value = self._evaluate_objective(self.incumbent)
        bound = min(
            [*self.undecided_bounds, *(subproblem.bound for subproblem in self.subproblems), value]
        )
        if bound < value:
            return Outcome(Stop.LIMIT, self.incumbent, bound)
        return (
            Outcome(Stop.INFEASIBLE)
            if self.incumbent is None
            else Outcome(Stop.SOLVED, self.incumbent, value)
        )

    def _process_subproblem(self, subproblem: _DisjunctSubproblem) -> None:
        if subproblem.bound >= (cutoff := self._evaluate_objective(self.incumbent)):
            return
        if (encoder := self._get_encoder(subproblem.region, cutoff)) is None:
            return
        disjuncts = encoder.get_open_disjuncts()
        if subproblem.disjunct is None:
            self.subproblems += [replace(subproblem, disjunct=d) for d in disjuncts[::-1]]
        elif subproblem.disjunct in disjuncts:
            self._solve_subproblem(subproblem, encoder)

    def _run_stage[T](self, stage: Callable[..., T], *arguments: object) -> T:
        return run_stage(self.oracle.core, partial(stage, *arguments), self.deadline)

    def _evaluate_objective(self, point: Point | None) -> float:
        if point is None:
            return math.inf
        if self.weights is not None:
            return compute_distance(point, self.question.anchor, self.weights)
        return self.question.compute_cost(point) if self.objective_kind is ObjectiveKind.COST else 0

    def _make_encoder(self, region: Region, cutoff: float) -> MilpEncoder | None:
        """Return an encoder for the points of `region` below `cutoff`, if any can exist."""
        question = replace(self.question, region=region)
        if self.weights is not None:
            integral = self.oracle.core.cells.integral
            question = replace(
                question, region=_restrict_to_radius(question, self.weights, cutoff, integral)
            )
            if (question.region.low > question.region.high).any():
                return None
        elif cutoff < math.inf:
            question = replace(question, budget=int(cutoff) - 1)
        forced_cost = question.compute_cost(project_anchor(question))
        if question.budget is not None and forced_cost > question.budget:
            return None
        return self._run_stage(self.oracle.make_encoder, question)

    def _solve_subproblem(self, subproblem: _DisjunctSubproblem, encoder: MilpEncoder) -> None:
        assert subproblem.disjunct is not None
        encoding = self._run_stage(encoder.encode, [subproblem.disjunct], self.objective_kind)
        question = replace(encoder.question, constraints=None)  # the caller checks those
        if isinstance(encoding, NetworkEncoding) and not len(encoding.inputs.feature):
            self._update_incumbent(encoding.base_point)  # no feature matters
            return
        max_distance = 2 * self._evaluate_objective(self.incumbent)
        distance_function = (
            None
            if self.weights is None
            else partial(self._compute_capped_distances, self.weights, max_distance)
        )
        for attempt in count():
            milp = self._run_stage(encoding.build_program, self.objective_kind, distance_function)
            unit = 1.0
            if distance_function is not None:  # normalise, since tolerances are absolute
                largest = float(np.abs(milp.cost * milp.high).max(initial=0))
                size = min(largest or 1.0, self._evaluate_objective(self.incumbent))
                milp = replace(milp, cost=milp.cost / size * 1000, offset=milp.offset / size * 1000)
                unit = size / 1000
            if attempt:
                milp = replace(milp, enough=None)
            outcome = solve_and_validate(self.oracle.solver, milp, self.deadline.remaining_seconds)
            if outcome.stop is Stop.INFEASIBLE:
                return
            subproblem = replace(
                subproblem, bound=max(subproblem.bound, self._get_objective_bound(outcome, unit))
            )
            solution = outcome.point
            point = None if solution is None else encoding.decode(solution)
            is_accepted = (
                point is not None and question.is_feasible(point) and self._update_incumbent(point)
            )
            if outcome.stop is Stop.LIMIT or solution is None or point is None:
                self.undecided_bounds.append(subproblem.bound)
                return
            if is_accepted or subproblem.bound >= self._evaluate_objective(self.incumbent) * (
                1 - 1e-9
            ):
                return
            if not question.is_feasible(point):
                encoding.add_budget_cut(solution)
            elif not isinstance(encoding, NetworkEncoding):
                encoding.add_no_good_cut(solution)
            elif self._repair_solution(encoding, solution, point, milp.objective(solution) * unit):
                return
            elif attempt >= _CUTS_BEFORE_SPLIT or not encoding.add_no_good_cut(solution):
                self._split_region(
                    replace(subproblem, region=question.region), encoding, solution, point
                )
                return

    def _compute_capped_distances(
        self, weights: Floats, max_distance: float, values: Floats, features: Ints
    ) -> Floats:
        """Cap distances that cannot improve the incumbent: solvers treat 1e20 as infinite."""
        feature_distances = compute_feature_distances(
            values, self.question.anchor[features], weights[features]
        )
        return np.minimum(feature_distances, max_distance)

    def _get_objective_bound(self, outcome: Outcome, unit: float) -> float:
        if self.objective_kind is ObjectiveKind.FEASIBILITY or outcome.bound is None:
            return 0.0
        if self.objective_kind is ObjectiveKind.COST:
            return math.ceil(outcome.bound - 1e-4 - 1e-7 * abs(outcome.bound))
        return outcome.bound * unit

    def _update_incumbent(self, point: Point) -> bool:
        if not self.question.goal.accepts(point):
            return False
        if self._evaluate_objective(point) < self._evaluate_objective(self.incumbent):
            self.incumbent = point
        return True

    def _repair_solution(
        self, encoding: NetworkEncoding, solution: Floats, point: Point, lower_bound: float
    ) -> bool:
        """Try `repair_point`. Return whether that closes a subproblem with this bound."""
        real = encoding.get_offset_features(solution) & ~self.oracle.core.cells.integral
        repaired = repair_point(self.question, point, real) if real.any() else None
        if repaired is not None:
            self._update_incumbent(repaired)
        if self.objective_kind is ObjectiveKind.DISTANCE:
            return bool(real.any()) and self._evaluate_objective(self.incumbent) <= lower_bound * (
                1 + _RELATIVE_DISTANCE_GAP
            )
        return repaired is not None

    def _split_region(
        self,
        subproblem: _DisjunctSubproblem,
        encoding: NetworkEncoding,
        solution: Floats,
        point: Point,
    ) -> None:
        """Split on the most influential feature, preferring those with an offset variable."""
        offset_mask = encoding.get_offset_features(solution)
        feature = int(np.argmax(encoding.influence * (offset_mask if offset_mask.any() else 1)))
        is_integer = bool(self.oracle.core.cells.integral[feature])
        self.real_split_count += not is_integer
        if not is_integer and self.real_split_count > _MAX_REAL_SPLITS:
            self.undecided_bounds.append(subproblem.bound)
            return
        regions = _partition_region(subproblem.region, feature, point[feature], is_integer)
        self.subproblems += [replace(subproblem, region=region) for region in regions]


def _partition_region(
    region: Region, feature: int, value: float, is_integer: bool
) -> Iterator[Region]:
    """Bisect the range of `feature`. An integer or missing `value` gets its own region."""
    low, high = float(region.low[feature]), float(region.high[feature])
    middle = low / 2 + high / 2
    if region.missing[feature]:
        intervals = [(math.nan, math.nan), (low, high)]
    elif is_integer and max(-low, high) < 2**53:
        starts = sorted({low, value, value + 1, math.floor(middle) + 1, high + 1})
        intervals = [
            (interval_low, next_start - 1) for interval_low, next_start in pairwise(starts)
        ]
    else:
        middle = min(middle, math.nextafter(high, low))
        next_start = math.nextafter(middle, high)
        intervals = (
            [(low, math.floor(middle)), (math.ceil(next_start), high)]
            if is_integer
            else [(low, middle), (next_start, high)]
        )
    feature_mask = np.arange(len(region.low)) == feature
    for interval_low, interval_high in intervals:
        missing = np.where(feature_mask, math.isnan(interval_low), region.missing)
        yield Region(
            np.where(feature_mask, interval_low, region.low),
            np.where(feature_mask, interval_high, region.high),
            missing,
        )


def _restrict_to_radius(
    question: Question, weights: Floats, radius: float, integral: Bools
) -> Region:
    """Return the part of the region in which no single feature moves further than `radius`."""
    region, anchor = question.region, question.anchor
    numeric = (weights > 0) & ~np.isnan(anchor)
    max_offset = radius * (1 + 1e-9) / np.where(numeric, weights, 1.0)
    max_offset = np.where(integral, np.floor(max_offset), max_offset)
    return Region(
        np.where(numeric, np.maximum(region.low, anchor - max_offset), region.low),
        np.where(numeric, np.minimum(region.high, anchor + max_offset), region.high),
        region.missing,
    )
