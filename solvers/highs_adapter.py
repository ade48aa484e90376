"""The HiGHS adapter. It solves in a worker, because HiGHS can overrun its own time limit."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import SolverError, TimeLimitError, UnsupportedError
from ..runtime.arrays import Floats
from ..runtime.child import GRACE_SECONDS, report, run_in_child
from .contract import Capability, Outcome, Stop
from .optimality_gap import make_optimal_outcome

if TYPE_CHECKING:
    from ..encoder.milp.program import Milp

_OPTIONS = {
    "output_flag": False,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
}
_DENSE_OPTIONS = {"presolve": "off", "mip_allow_cut_separation_at_nodes": False}
"""Presolve and cut separation do not pay on the dense rows of a trained network."""


class Highs:
    """Keyword arguments are HiGHS options."""

    name = "highs"
    capabilities = frozenset({Capability.MILP, Capability.WARM_START})
    punctual = trusted = True

    def __init__(self, **options: float | str) -> None:
        self.options = options

    def solve_milp(self, milp: Milp, *, seconds: float, start: Floats | None = None) -> Outcome:
        if milp.quadratic is not None:
            raise UnsupportedError("HiGHS does not take a quadratic objective")
        matrix, arrays = milp.matrix, _get_arrays(milp)
        options: dict[str, object] = dict(_OPTIONS)
        if matrix.nnz > 10 * matrix.shape[0]:
            options |= _DENSE_OPTIONS
        if milp.enough is not None:
            options["objective_target"] = milp.enough
        reports = [Outcome(Stop.LIMIT)]
        try:
            return run_in_child(
                self.name,
                _solve_in_worker,
                *(arrays, options | self.options, start, time.time() + seconds),
                seconds=seconds + GRACE_SECONDS,
                imports=["highspy"],
                on_report=reports.append,
            )
        except TimeLimitError:
            return reports[-1]


def write_model(milp: Milp, path: Path) -> None:
    """Write an `.lp` or `.mps` file in which variable `i` is named `vi`."""
    highs = _load_model(_get_arrays(milp), {"output_flag": False})
    for index in range(len(milp.cost)):
        highs.passColName(index, f"v{index}")
    _check_status(highs.writeModel(str(path)), f"to write {path.suffix}")


def _get_arrays(milp: Milp) -> tuple[Any, ...]:
    """Return the arguments of `Highs.passModel`. Unpickling plain arrays does not import SciPy."""
    matrix = milp.matrix
    return (
        *(milp.offset, milp.cost, milp.low, milp.high, milp.row_low, milp.row_high),
        *(matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data),
        milp.integral.astype(np.int32),
    )


def _load_model(arrays: tuple[Any, ...], options: dict[str, Any]) -> Any:
    import highspy

    highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, value in options.items():
        _check_status(highs.setOptionValue(option, value), f"the option {option}={value!r}")
    _, cost, _, _, row_low, _, _, _, values, _ = arrays
    layout = highspy.MatrixFormat.kRowwise, highspy.ObjSense.kMinimize
    _check_status(
        highs.passModel(len(cost), len(row_low), len(values), *layout, *arrays), "the model"
    )
    return highs


def _check_status(status: Any, description: str) -> None:
    if status == type(status).kError:
        raise SolverError(f"HiGHS refused {description}")


def _solve_in_worker(
    arrays: tuple[Any, ...], options: dict[str, Any], start: Floats | None, end_time: float
) -> Outcome:
    import highspy

    offset, cost, _, _, row_low, row_high, _, _, _, integral = arrays
    if not len(cost):  # HiGHS calls this an empty model, whatever its rows say
        feasible = (row_low <= 0).all() and (row_high >= 0).all()
        return Outcome(Stop.SOLVED, cost, offset) if feasible else Outcome(Stop.INFEASIBLE)
    highs = _load_model(arrays, options | {"time_limit": max(end_time - time.time(), 0.0)})
    statuses = highspy.HighsModelStatus
    if start is not None:
        highs.setSolution(len(start), np.arange(len(start), dtype=np.int32), start)
    highs.cbMipImprovingSolution.subscribe(
        lambda event: report(Outcome(Stop.LIMIT, np.array(event.data_out.mip_solution)))
    )
    highs.run()
    status, info = highs.getModelStatus(), highs.getInfo()
    has_solution = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    point = np.array(highs.getSolution().col_value) if has_solution else None
    if status == statuses.kOptimal and point is not None:
        value = info.objective_function_value
        return make_optimal_outcome(point, value, info.mip_dual_bound if integral.any() else None)
    if status == statuses.kObjectiveTarget and has_solution:
        return Outcome(Stop.SOLVED, point)
    if status == statuses.kTimeLimit:
        has_bound = integral.any() and math.isfinite(info.mip_dual_bound)
        return Outcome(Stop.LIMIT, point, info.mip_dual_bound if has_bound else None)
    if options.get("presolve") != "off" and (
        status != statuses.kInfeasible or info.simplex_iteration_count <= 0
    ):  # most HiGHS errors arise in presolve, so a verdict of presolve alone is rechecked
        return _solve_in_worker(arrays, options | {"presolve": "off"}, start, end_time)
    if status == statuses.kInfeasible:
        return Outcome(Stop.INFEASIBLE)
    raise SolverError(f"HiGHS ended with the status {highs.modelStatusToString(status)!r}")
