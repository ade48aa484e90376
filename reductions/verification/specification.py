"""Decides a VNN-LIB property: searches each region for an unsafe input, and replays it.

A `Real` property is proved in real arithmetic, but an input that is unsafe only by the runtime's
rounding refutes it too. The proof of a floating-point property covers that rounding.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from ...errors import TimeLimitError
from ...models.features import Region
from ...models.goal import Goal
from ...models.graph.heads import OutputActivation
from ...models.graph.network import GraphNetwork
from ...models.native.mlp import MLP
from ...models.network import Network
from ...models.question import Question
from ...models.specification import Declarations, UnsafeRegion, VerificationProperty
from ...models.traced import TracedModel, cast_inputs
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Proof, Stop
from ...solvers.oracles.graph import BatchOracle
from ...solvers.oracles.selection import SolverChoice, accepts_graphs, open_oracle
from ..context import SolveContext
from ..results import Check, Status
from .band_search import BandSearch
from .boolean_inputs import restrict_to_integers
from .goals import find_first_witness, get_claim_status, get_midpoint
from .property_goals import GoalCompiler
from .witness_replay import WitnessReplay, compute_outputs

_CLAIM = "no input in the region meets the property's unsafe condition"
_MEASURED_ERROR_FACTOR = 4
_MIN_BAND_SECONDS = 1.0
"""The search within rounding error gets this long, or as long as the proof took."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Verdict(Check):
    answer: str
    """The competition's word: `unsat`, `sat`, `timeout` or `unknown`."""
    outputs: list[float] | None = None
    """The network's outputs for the counterexample."""
    declarations: Declarations = field(metadata={"hidden": True})


def make_timeout_verdict(
    declarations: Declarations, solver: SolverChoice, deadline: Deadline
) -> Verdict:
    """Return the verdict for a time limit that is reached before any solver starts."""
    return Verdict(
        status=Status.TIMEOUT,
        answer="timeout",
        declarations=declarations,
        claim=_CLAIM,
        solver=solver if isinstance(solver, str) else solver.name,
        seconds=deadline.elapsed,
        proof=Proof.EXACT,
    )


def verify_property(
    model: MLP | TracedModel,
    specification: VerificationProperty,
    solver: SolverChoice,
    device: str,
    deadline: Deadline,
) -> Verdict:
    search = _PropertySearch(model, specification, solver, device, deadline)
    regions = specification.unsafe_regions
    subqueries = (partial(search.solve_region, r) for r in search.filter_regions(regions))
    outcome = find_first_witness(subqueries, deadline)
    status, point = get_claim_status(outcome), outcome.point
    undecided = "timeout" if deadline.expired else "unknown"
    answer = {Status.HOLDS: "unsat", Status.FAILS: "sat"}.get(status, undecided)
    note = "" if regions else "The input region is empty."
    if answer == "unknown":
        note = "The answer lies within rounding error of a tie, where no input was confirmed."
    elif point is not None and (is_cast := cast_inputs(search.inputs, point) != point).any():
        ends = np.cumsum([tensor.size for tensor in search.inputs])
        dtype = search.inputs[np.searchsorted(ends, index := is_cast.argmax(), "right")].dtype
        note = f"No {dtype} lies within the bounds of X_{index}, so the nearest was run."
    return Verdict(
        status=status,
        answer=answer,
        declarations=specification.declarations,
        claim=_CLAIM,
        counterexample=None if point is None else point.tolist(),
        outputs=None if point is None else compute_outputs(model, point).tolist(),
        note=note,
        **search.context.get_provenance(),
    )


class _PropertySearch:
    def __init__(
        self,
        model: MLP | TracedModel,
        specification: VerificationProperty,
        solver: SolverChoice,
        device: str,
        deadline: Deadline,
    ) -> None:
        self._model, self._solver, declarations = model, solver, specification.declarations
        self._device, self._accepts_graphs = device, accepts_graphs(solver)
        self.inputs = declarations.inputs if isinstance(model, MLP) else model.inputs
        self._integer_mask = np.repeat(
            [np.dtype(tensor.dtype).kind != "f" for tensor in self.inputs],
            [tensor.size for tensor in self.inputs],
        )
        self._covers_rounding = isinstance(model, TracedModel) and declarations.has_float_semantics
        self._compiler = GoalCompiler(
            model, specification, self._integer_mask, accepts_graphs=self._accepts_graphs
        )
        self._core = self._compiler.core
        self._roundoff = self._typical_error = 0.0
        if regions := specification.unsafe_regions:
            lows, highs = (
                np.array([r.region.low for r in regions]),
                np.array([r.region.high for r in regions]),
            )
            hull = self._round_integer_bounds(
                Region(lows.min(0), highs.max(0), regions[0].region.missing)
            )
            self._compiler.check_magnitudes(hull)
            if isinstance(model, TracedModel):
                model.check_integer_range(hull.low, hull.high)
                self._roundoff = model.roundoff
                lows, highs = np.maximum(lows, hull.low), np.minimum(highs, hull.high)
                self._typical_error = self._measure_error(model, lows, highs)
        self.context = SolveContext(open_oracle(self._core, solver, device), deadline)

    def filter_regions(self, regions: list[UnsafeRegion]) -> list[UnsafeRegion]:
        """Bound many regions in one batch. Drop them if all are safe, or put a suspect first."""
        oracle, deadline = self.context.oracle, self.context.deadline
        if len(regions) == 1 or self._covers_rounding or not isinstance(oracle, BatchOracle):
            return regions
        suspects, questions = [], []
        for unsafe in regions:
            region = self._round_integer_bounds(unsafe.region)
            if (region.low <= region.high).all() and (
                goal := self._relax_goal(unsafe, region, deadline)
            ):
                suspects.append(unsafe)
                questions.append(Question(region, goal, get_midpoint(region, self._integer_mask)))
        index, outcome = oracle.find_any(questions, deadline)
        if outcome.stop is Stop.INFEASIBLE:
            return []
        return [suspects.pop(index), *suspects]

    def solve_region(self, unsafe: UnsafeRegion, deadline: Deadline) -> Outcome:
        region = self._round_integer_bounds(unsafe.region)
        if (region.low > region.high).any():
            return Outcome(Stop.INFEASIBLE)
        try:
            return self._solve_nonempty_region(unsafe, region, deadline)
        except TimeLimitError:
            return Outcome(Stop.LIMIT)

    def _solve_nonempty_region(
        self, unsafe: UnsafeRegion, region: Region, deadline: Deadline
    ) -> Outcome:
        if (outcome := self._solve_on_integers(unsafe, region, deadline)) is not None:
            return outcome
        if self._covers_rounding and isinstance(self._core, GraphNetwork):
            return self._solve_with_rounding(unsafe, region, deadline)
        timer, relaxed_goal = Deadline(), self._relax_goal(unsafe, region, deadline)
        if relaxed_goal is None:
            return Outcome(Stop.INFEASIBLE)
        relaxed = self._find_point(region, relaxed_goal, deadline)
        if relaxed.stop is Stop.INFEASIBLE or (relaxed.point is None and deadline.expired):
            return relaxed
        goal: Goal | None = relaxed_goal
        if self._roundoff:
            goal = self._compiler.compile_goal(unsafe.disjuncts, region, deadline)
        replay = WitnessReplay(self._model, self.inputs, unsafe, goal, deadline)
        if (
            relaxed.point is not None
            and (witness := replay.confirm_point(relaxed.point)) is not None
        ):
            return Outcome(Stop.SOLVED, witness)
        real = relaxed
        if goal is not relaxed_goal:
            real = self._find_point(region, goal, deadline) if goal else Outcome(Stop.INFEASIBLE)
        witness, band_search = None, BandSearch(self._core, self._find_point, replay)
        if goal and real.point is not None:
            witness = band_search.search_above(goal, real.point, self._roundoff, deadline)
        if witness is None and relaxed.point is not None and self._roundoff:
            band_deadline = deadline.limit_to(max(timer.elapsed, _MIN_BAND_SECONDS))
            witness = band_search.search_below(goal, relaxed_goal, relaxed.point, band_deadline)
        if witness is not None:
            return Outcome(Stop.SOLVED, witness)
        if real.stop is not Stop.INFEASIBLE:
            return Outcome(Stop.LIMIT)
        if self._covers_rounding:
            return self._solve_with_rounding(unsafe, region, deadline)
        return real

    def _find_point(
        self,
        region: Region,
        goal: Goal,
        deadline: Deadline,
        core: Network | GraphNetwork | None = None,
    ) -> Outcome:
        """Query the oracle of `core`, which defaults to the compiler's."""
        midpoint = get_midpoint(region, (core or self._core).cells.integral)
        question = Question(region, goal, midpoint)
        if core is None:
            return self.context.find(question, deadline)
        main_oracle, self.context.oracle = (
            self.context.oracle,
            open_oracle(core, self._solver, self._device),
        )
        try:
            return self.context.find(question, deadline)
        finally:
            self.context.oracle = main_oracle

    def _solve_on_integers(
        self, unsafe: UnsafeRegion, region: Region, deadline: Deadline
    ) -> Outcome | None:
        """With integer inputs, ties are decided exactly and `auto` can use a SAT solver."""
        if not isinstance(self._core, Network) or len(self._core.layers) != 2:
            return None
        if (goal := self._compiler.compile_goal(unsafe.disjuncts, region, deadline)) is None:
            return None
        errors = np.max(self._get_score_errors(region)) if self._covers_rounding else 0.0
        if (problem := restrict_to_integers(self._core, region, goal, errors)) is None:
            return None
        if (problem.region.low > problem.region.high).any():
            return None
        outcome = self._find_point(problem.region, problem.goal, deadline, problem.network)
        if outcome.point is None:
            return outcome
        replay = WitnessReplay(self._model, self.inputs, unsafe, goal, deadline)
        witness = replay.confirm_point(outcome.point)
        return None if witness is None else Outcome(Stop.SOLVED, witness)

    def _solve_with_rounding(
        self, unsafe: UnsafeRegion, region: Region, deadline: Deadline
    ) -> Outcome:
        """Branch and bound with an error term for each neuron, which shrinks with the subdomain."""
        if not self._accepts_graphs and isinstance(self._core, Network):
            return Outcome(Stop.LIMIT)
        errors = self._bound_activation_error(region)
        if (
            goal := self._compiler.compile_goal(unsafe.disjuncts, region, deadline, errors)
        ) is None:
            return Outcome(Stop.INFEASIBLE)
        replay = WitnessReplay(self._model, self.inputs, unsafe, None, deadline)
        goal = replace(goal, accepts=lambda point: replay.confirm_point(point) is not None)
        outcome = self._find_point(region, goal, deadline, self._rounding_core)
        if outcome.point is None:
            return outcome
        return Outcome(Stop.SOLVED, replay.confirm_point(outcome.point))

    def _relax_goal(self, unsafe: UnsafeRegion, region: Region, deadline: Deadline) -> Goal | None:
        """Return the goal of being unsafe, or within the runtime's rounding error of that."""
        relative_error = 0.0 if self._covers_rounding else 4 * self._roundoff
        errors = self._get_score_errors(region)
        return self._compiler.compile_goal(
            unsafe.disjuncts, region, deadline, errors, relative_error
        )

    def _get_score_errors(self, region: Region) -> Floats | float:
        """Return a bound on the runtime's error where the proof must cover it, else an estimate."""
        model = self._model
        if not self._covers_rounding:
            return self._typical_error
        assert isinstance(model, TracedModel)
        activation_error = self._bound_activation_error(region)
        if self._integer_mask.all() and (
            model.rounding.find_exact_grid(np.maximum(-region.low, region.high)) > activation_error
        ):
            return 0.0
        ends = region.low[:, None], region.high[:, None]
        intervals = model.rounding.propagate_intervals(*ends, casts_inputs=False)
        unit_rows = np.eye(model.graph.output_count)
        return model.rounding.bound_margin_errors(intervals, unit_rows) + activation_error

    def _bound_activation_error(self, region: Region) -> float:
        if not isinstance(self._model, TracedModel) or self._compiler.head is None:
            return 0.0
        return self._model.bound_activation_error(np.abs(self._core.bound_scores(region)).max())

    def _measure_error(self, model: TracedModel, lows: Floats, highs: Floats) -> float:
        """Estimate the runtime's error in the scores from a sample of points."""
        error = _MEASURED_ERROR_FACTOR * model.compare_with_runtime(lows, highs)
        head = self._compiler.head
        if head and (head.labels or head.activation is not OutputActivation.NONE):
            logits = model.graph.compute_scores((lows[:1] + highs[:1]) / 2)
            return float(64 * model.roundoff * np.fmax(np.abs(logits).max(), 1))
        return error

    def _round_integer_bounds(self, region: Region) -> Region:
        if not self._integer_mask.any():
            return region
        low, high = region.low.copy(), region.high.copy()
        start = 0
        for tensor in self.inputs:
            part = slice(start, start := start + tensor.size)
            if (dtype := np.dtype(tensor.dtype)).kind != "f":
                low[part] = np.maximum(np.ceil(low[part]), np.iinfo(dtype.name).min)
                high[part] = np.minimum(np.floor(high[part]), np.iinfo(dtype.name).max)
        return replace(region, low=low, high=high)

    @cached_property
    def _rounding_core(self) -> Network | GraphNetwork:
        return self._compiler.create_rounding_core()
