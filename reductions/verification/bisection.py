"""Minimisation by bisection, with probes that may time out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...models.features import Point
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop


@dataclass(slots=True)
class BisectionInterval:
    """It is proved that no point is below `lower`, and `point` is at `upper`."""

    find_below: Callable[[float, Deadline], Outcome]
    """Searches for a point whose value is below a level."""
    evaluate: Callable[[Point], float]
    tolerance: Callable[[float], float]
    """The width at which the interval counts as closed, given `upper`."""
    lower: float = -math.inf
    upper: float = math.inf
    point: Point | None = None

    @property
    def is_closed(self) -> bool:
        return self.upper < math.inf and self.upper - self.lower <= self.tolerance(self.upper)

    def probe_level(self, level: float, deadline: Deadline) -> bool:
        """Search below `level`, and return whether that was decided."""
        outcome = self.find_below(level, deadline)
        if outcome.point is not None:
            self.upper, self.point = min(self.evaluate(outcome.point), level), outcome.point
        elif outcome.stop is Stop.INFEASIBLE:
            self.lower = level
        return outcome.point is not None or outcome.stop is Stop.INFEASIBLE

    def tighten(
        self, deadline: Deadline, upper_limit: float = math.inf, *, is_integer: bool = False
    ) -> None:
        """Bisect with short time limits, then spend most of the time just below `upper`.

        `upper_limit` replaces `upper` until a point is found. With `is_integer`, levels are too.
        """
        self._bisect_interval(deadline, upper_limit, is_integer, time_divisor=32, max_undecided=4)
        self._descend_from_upper(deadline.limit_to(deadline.remaining_seconds * 0.7), is_integer)
        self._bisect_interval(deadline, upper_limit, is_integer, time_divisor=4, max_undecided=16)

    def _descend_from_upper(self, deadline: Deadline, is_integer: bool) -> None:
        """Probe just below `upper`. After each new point, briefly try a longer stride."""
        stride = 1
        while self.point is not None and not self.is_closed and not deadline.expired:
            before, gap = self.upper, stride * self.tolerance(self.upper)
            level = math.ceil(before - gap) if is_integer else before - 0.99 * gap
            if self.lower < level < before:
                self.probe_level(
                    level,
                    deadline
                    if stride == 1
                    else deadline.limit_to(deadline.remaining_seconds / 128),
                )
            if self.upper == before and stride == 1:
                return
            stride = 4 * stride if self.upper < before else 1

    def _bisect_interval(
        self,
        deadline: Deadline,
        upper_limit: float,
        is_integer: bool,
        time_divisor: int,
        max_undecided: int,
    ) -> None:
        """Bisect on both sides of the undecided levels, each probe with a part of the time."""
        undecided: list[float] = []
        stride = max(abs(self.upper), 1.0)
        while max_undecided and not self.is_closed and not deadline.expired:
            top = min(self.upper, upper_limit)
            undecided = [level for level in undecided if self.lower < level < top]
            below = self.lower, min(undecided, default=top)
            above = max(undecided, default=self.lower), top
            low, high = max(below, above, key=lambda gap: gap[1] - gap[0])
            level = high - stride if low == -math.inf else low / 2 + high / 2
            level, stride = math.floor(level) if is_integer else level, stride * 4
            if not low < level < high or high - low <= self.tolerance(top) / 4:
                break
            if not self.probe_level(
                level, deadline.limit_to(deadline.remaining_seconds / time_divisor)
            ):
                undecided.append(level)
                max_undecided -= 1
