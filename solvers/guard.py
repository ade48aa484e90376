"""Calls into a solver that may raise, exceed its time limit or return an invalid outcome."""

import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from ..errors import SolverError, SufficitError, TimeLimitError
from ..runtime.arrays import Floats
from ..runtime.child import GRACE_SECONDS
from ..runtime.clock import Deadline
from ..runtime.watchdog import call_with_deadline
from .contract import Capability, MilpSolver, Outcome, Solver, Stop

if TYPE_CHECKING:
    from ..encoder.milp.program import Milp

_TOLERANCE = 1e-4


def call_guarded[T](solver: Solver, call: Callable[[], T], seconds: float) -> T:
    """Return `call()`. Raise `SolverError` if it fails, and `TimeLimitError` if it overruns.

    Unless `solver.punctual` is true, the call runs in a thread, which is abandoned on an overrun.
    """

    def call_and_wrap_errors() -> T:
        try:
            return call()
        except SufficitError:
            raise
        except (Exception, SystemExit) as error:
            raise SolverError(
                f"solver {solver.name!r} failed: {type(error).__name__}: {error}"
            ) from error

    if getattr(solver, "punctual", False):
        return call_and_wrap_errors()
    return call_with_deadline(call_and_wrap_errors, Deadline(seconds + GRACE_SECONDS))


def solve_and_validate(
    solver: MilpSolver, milp: Milp, seconds: float, start: Floats | None = None
) -> Outcome:
    """Solve within `seconds`. Raise `SolverError` if the outcome is inconsistent with `milp`."""
    if seconds <= 0:
        return Outcome(Stop.LIMIT)
    use_warm_start = start is not None and Capability.WARM_START in solver.capabilities
    start_argument = {"start": start} if use_warm_start else {}
    try:
        outcome = call_guarded(
            solver, lambda: solver.solve_milp(milp, seconds=seconds, **start_argument), seconds
        )
    except TimeLimitError:
        return Outcome(Stop.LIMIT)
    if problem := find_milp_outcome_error(outcome, milp):
        raise SolverError(f"solver {solver.name!r} returned {problem}")
    point = None if outcome.point is None else np.asarray(outcome.point, np.float64)
    return Outcome(outcome.stop, point, get_finite_bound(outcome))


def run_smoke_test(solver: MilpSolver, deadline: Deadline) -> bool:
    """Solve two known programs. Raise on a wrong answer, and return `False` on a timeout.

    An infeasibility claim cannot be replayed, so this is the only check of such claims.
    """
    from ..encoder.milp.program import MilpBuilder

    builder = MilpBuilder()
    variables = builder.add_variables(2, integral=True, cost=[2, 3])
    builder.add_entries(builder.add_rows(1, low=1), variables, [2, 1])
    feasible = builder.build()
    builder.add_entries(builder.add_rows(1, 1, 1), variables, [2, 2])
    for milp, optimum in ((feasible, 2), (builder.build(), None)):
        outcome = solve_and_validate(solver, milp, deadline.remaining_seconds)
        if outcome.stop is Stop.LIMIT:
            return False
        if (None if outcome.point is None else round(milp.objective(outcome.point))) != optimum:
            raise make_smoke_test_error(solver)
    return True


def make_smoke_test_error(solver: Solver) -> SolverError:
    return SolverError(
        f"solver {solver.name!r} is wrong on a trial problem with a known answer; "
        "run sufficit.solvers.conformance on it"
    )


def find_milp_outcome_error(outcome: Outcome, milp: Milp) -> str | None:
    """Describe the first error in a MILP solver's outcome that is detectable without solving."""
    if (problem := find_format_error(outcome, len(milp.cost))) or outcome.point is None:
        return problem
    point = np.asarray(outcome.point, np.float64)
    tolerance = _TOLERANCE * (1 + np.abs(point))
    in_bounds = (milp.low - tolerance <= point) & (point <= milp.high + tolerance)
    if not (np.isfinite(point) & in_bounds).all():
        return "a point outside the variables' bounds"
    if (np.abs(point - np.round(point)) > _TOLERANCE)[milp.integral].any():
        return "a point in which an integer variable is fractional"
    row_values, tolerance = milp.matrix @ point, _TOLERANCE + abs(milp.matrix) @ tolerance
    if ((row_values < milp.row_low - tolerance) | (row_values > milp.row_high + tolerance)).any():
        return "a point that violates a constraint"
    value = milp.objective(point)
    return find_bound_error(outcome, value, _TOLERANCE * (1 + abs(value) + abs(milp.cost).sum()))


def find_bound_error(outcome: Outcome, objective: float, tolerance: float = 0.0) -> str | None:
    if (bound := get_finite_bound(outcome)) is not None and bound > objective + tolerance:
        return f"a lower bound above the objective of its own point: {bound:g} > {objective:g}"
    return None


def get_finite_bound(outcome: Outcome) -> float | None:
    return outcome.bound if outcome.bound is not None and math.isfinite(outcome.bound) else None


def find_format_error(outcome: object, variable_count: int) -> str | None:
    if not isinstance(outcome, Outcome) or not isinstance(outcome.stop, Stop):
        return f"{outcome!r:.60}, which is not an Outcome with a Stop"
    if outcome.bound is not None and not isinstance(outcome.bound, Real):
        return f"the bound {outcome.bound!r:.60}, which is not a number"
    if outcome.point is None:
        return "SOLVED without a point" if outcome.stop is Stop.SOLVED else None
    if outcome.stop is Stop.INFEASIBLE:
        return "INFEASIBLE together with a point"
    point = np.asarray(outcome.point)
    if point.shape != (variable_count,) or point.dtype.kind not in "biuf":
        return f"a point of shape {point.shape} and type {point.dtype}, not {variable_count} floats"
    return None
