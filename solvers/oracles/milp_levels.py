"""Minimises a piecewise constant metric on a network, by logic-based Benders decomposition.

The master MILP selects one level per feature. `find` then decides the box of those levels exactly,
and an infeasible box gives a cut.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...encoder.deadlines import run_stage
from ...encoder.milp.encoding import MilpEncoder, ObjectiveKind
from ...encoder.milp.levels import Levels
from ...encoder.milp.network import NetworkEncoding
from ...errors import TimeLimitError
from ...models.features import Point
from ...models.metric import Metric
from ...models.network import Network
from ...models.question import Question
from ...runtime.clock import Deadline
from ..contract import MilpSolver, Outcome, Stop
from ..guard import solve_and_validate

_OBJECTIVE_SCALE = 1000
"""The largest level cost in the objective. Solver tolerances are absolute."""
_INCUMBENT_TIME_FRACTION = 0.1
"""The time that the master leaves for deciding its last box."""


class LevelSearch:
    def __init__(
        self,
        network: Network,
        solver: MilpSolver,
        make_encoder: Callable[[Question], MilpEncoder],
        find: Callable[[Question, Deadline], Outcome],
        question: Question,
        metric: Metric,
        deadline: Deadline,
    ) -> None:
        self._network, self._solver, self._make_encoder = network, solver, make_encoder
        self._find, self._question, self._metric, self._deadline = find, question, metric, deadline
        self._offset = metric.compute_distance(question.anchor)
        self._incumbent: Point | None = None
        self._cutoff = math.inf

    def minimize(self, levels: Levels, cutoff: float) -> Outcome:
        self._cutoff, bound = cutoff, math.inf
        levels = levels.select(self._offset + levels.cost < cutoff)
        question = replace(self._question, region=levels.get_hull(self._question))
        try:
            encoder = run_stage(
                self._network, partial(self._make_encoder, question), self._deadline
            )
            for disjunct in encoder.get_open_disjuncts():
                encode = partial(encoder.encode, [disjunct], ObjectiveKind.FEASIBILITY)
                encoding = run_stage(self._network, encode, self._deadline)
                assert isinstance(encoding, NetworkEncoding)
                bound = min(bound, self._solve_disjunct(encoding, levels))
        except TimeLimitError:
            bound = self._offset
        if bound < self._cutoff:
            return Outcome(Stop.LIMIT, self._incumbent, bound)
        if self._incumbent is None:
            return Outcome(Stop.INFEASIBLE)
        return Outcome(Stop.SOLVED, self._incumbent, self._cutoff)

    def _solve_disjunct(self, encoding: NetworkEncoding, levels: Levels) -> float:
        """Return a lower bound if the disjunct is left undecided, and else infinity."""
        builder, variables, bound = encoding.builder, levels.add_to(encoding), self._offset
        unit = (levels.cost.max(initial=0) or 1.0) / _OBJECTIVE_SCALE
        if self._cutoff < math.inf:
            row = builder.add_rows(1, high=self._cutoff - self._offset)
            builder.add_entries(row, variables, levels.cost)
        while bound < self._cutoff:
            build = partial(encoding.build_program, ObjectiveKind.FEASIBILITY)
            milp, cost = (
                run_stage(self._network, build, self._deadline),
                np.zeros(builder.n_variables),
            )
            cost[variables] = levels.cost / unit
            seconds = self._deadline.remaining_seconds * (1 - _INCUMBENT_TIME_FRACTION)
            master = solve_and_validate(
                self._solver, replace(milp, cost=cost, enough=None), seconds
            )
            if master.stop is Stop.INFEASIBLE:
                break
            bound = max(bound, self._offset + (master.bound or 0.0) * unit)
            if master.point is None:
                return bound
            box = levels.select(master.point[variables] > 0.5).get_hull(self._question)
            outcome = self._find(replace(self._question, region=box), self._deadline)
            if outcome.point is not None:
                if (distance := self._metric.compute_distance(outcome.point)) < self._cutoff:
                    self._incumbent, self._cutoff = outcome.point, distance
                return math.inf if master.stop is Stop.SOLVED else bound
            if outcome.stop is Stop.LIMIT or master.stop is Stop.LIMIT:
                return bound
            leaves_box = (levels.low < box.low[levels.feature]) | (
                levels.high > box.high[levels.feature]
            )
            builder.add_entries(builder.add_rows(1, low=1), variables[leaves_box], 1)
        return math.inf
