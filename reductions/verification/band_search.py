"""Searches near a tie for an input that the runtime confirms, by bisection on the margin."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...errors import TimeLimitError
from ...models.features import Point, Region
from ...models.goal import Goal
from ...models.graph.network import GraphNetwork
from ...models.network import Network
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome
from .goals import build_score_goal
from .witness_replay import WitnessReplay

_BISECTION_STEPS = 10
_MARGIN_GROWTH = 32.0


@dataclass(frozen=True, eq=False)
class BandSearch:
    core: Network | GraphNetwork
    find_point: Callable[[Region, Goal, Deadline], Outcome]
    replay: WitnessReplay

    def search_above(
        self, goal: Goal, point: Point, roundoff: float, deadline: Deadline
    ) -> Point | None:
        """Look for a positive margin that is attainable, and wide enough to survive rounding.

        `point` satisfies `goal` in real arithmetic. The bisection is geometric.
        """
        region = self.replay.region
        points = np.array([point, point.clip(region.low, region.high)])
        scores, error = self.core.compute_scores(points)
        unit = 2 * roundoff or float(np.finfo(np.float64).eps)
        margin = _MARGIN_GROWTH * float(unit * np.abs(scores).max() + np.ptp(scores, axis=0).max())
        margin += float(error.max()) if isinstance(self.core, Network) else 0.0
        too_small, too_large = 0.0, math.inf
        candidate: Point | None = point
        for step in range(_BISECTION_STEPS + 1):
            if candidate is None:
                too_large = margin
                margin = max(margin / _MARGIN_GROWTH, math.sqrt(margin * too_small))
            elif (witness := self.replay.confirm_point(candidate)) is not None:
                return witness
            elif step:
                too_small = margin
                margin = min(margin * _MARGIN_GROWTH, math.sqrt(margin * too_large))
            if deadline.expired or step == _BISECTION_STEPS:
                break
            shifts = margin * np.abs(goal.weights).sum(axis=1) * (step < _BISECTION_STEPS - 1)
            candidate = self._find_with_offsets(goal, goal.offsets - shifts, deadline)
        return None

    def search_below(
        self, goal: Goal | None, relaxed_goal: Goal, point: Point, deadline: Deadline
    ) -> Point | None:
        """Tighten `relaxed_goal`, which `point` satisfies, toward `goal`, and replay each point."""
        if goal and len(goal.offsets) == len(relaxed_goal.offsets):
            widths = relaxed_goal.offsets - goal.offsets
        else:  # only a saturated activation satisfies some row
            widths = 1 + np.abs(relaxed_goal.offsets)
        attained, unattained = 0.0, 1.0
        try:
            for _ in range(_BISECTION_STEPS):
                fraction = (attained + unattained) / 2
                offsets = relaxed_goal.offsets - fraction * widths
                if (candidate := self._find_with_offsets(relaxed_goal, offsets, deadline)) is None:
                    unattained = fraction
                elif (witness := self.replay.confirm_point(candidate)) is not None:
                    return witness
                else:
                    attained, point = fraction, candidate
            return self.replay.search_neighbors(point, deadline)
        except TimeLimitError:
            return None

    def _find_with_offsets(self, goal: Goal, offsets: Floats, deadline: Deadline) -> Point | None:
        shifted_goal = build_score_goal(self.core, goal.weights, offsets, goal.strict, goal.start)
        step_deadline = deadline.limit_to(deadline.remaining_seconds / 2)
        return self.find_point(self.replay.region, shifted_goal, step_deadline).point
