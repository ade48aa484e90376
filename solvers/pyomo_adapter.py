"""The adapter for Pyomo's solvers. It runs in a worker, which is killed at the time limit."""

import math
import shutil
import time
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import SolverError, TimeLimitError, UnsupportedError
from ..runtime.arrays import Floats
from ..runtime.child import GRACE_SECONDS, run_in_child
from .contract import Capability, Outcome, Stop
from .guard import find_milp_outcome_error
from .optimality_gap import make_optimal_outcome

if TYPE_CHECKING:
    from ..encoder.milp.program import Milp


@dataclass(frozen=True, slots=True)
class _Family:
    """The solver-specific option names, which Pyomo does not unify."""

    module: str | None = None
    program: str | None = None
    time_option: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    target_option: str | None = None
    quadratic: bool = False


FAMILIES = {
    "highs": _Family("highspy", None, "time_limit", {"mip_rel_gap": 0.0}, "objective_target"),
    "scip": _Family("pyscipopt", "scip", "limits/time", {"limits/gap": 0.0}, "limits/primal", True),
    "gurobi": _Family("gurobipy", "gurobi.sh", "TimeLimit", {"MIPGap": 0.0}, "BestObjStop", True),
    "cplex": _Family("cplex", "cplex", "timelimit", {"mip_tolerances_mipgap": 0.0}, None, True),
    "xpress": _Family("xpress", None, "timelimit", {"miprelstop": 0.0}, None, True),
    "cbc": _Family(None, "cbc", "seconds", {"ratioGap": 0.0}),
    "glpk": _Family(None, "glpsol", "tmlim"),
}
KNOWN_VARIANTS = tuple(FAMILIES)
_INTERFACES = {"{}", "{}_direct", "{}_persistent", "appsi_{}"}


class Pyomo:
    """The solver that Pyomo's `SolverFactory` has under this name, with its own options."""

    punctual = True

    def __init__(self, solver: str, options: dict[str, Any] | None = None) -> None:
        self.name = f"pyomo:{solver}"
        family = next((name for name in FAMILIES if name in solver.split("_")), "")
        self._family = FAMILIES.get(family, _Family())
        self.trusted = bool(family)
        self._is_known_interface = bool(family) and solver in {
            form.format(family) for form in _INTERFACES
        }
        # Pyomo's plain `scip` needs a program, which the pyscipopt package does not install.
        self._solver = "scip_direct" if solver == "scip" and find_spec("pyscipopt") else solver
        self._options = self._family.options | (options or {})
        extra = [Capability.QUADRATIC] if self._family.quadratic else []
        self.capabilities = frozenset({Capability.MILP, *extra})

    def unavailable(self) -> str | None:
        if not self._is_known_interface:
            return _probe_availability(self._solver)
        module, program = self._family.module, self._family.program
        if (module and find_spec(module)) or (program and shutil.which(program)):
            return None
        return f"it needs the package {module}" if module else f"it needs {program} on the PATH"

    def solve_milp(self, milp: Milp, *, seconds: float, start: Floats | None = None) -> Outcome:
        if milp.quadratic is not None and not self._family.quadratic:
            raise UnsupportedError(f"solver {self.name!r} does not take a quadratic objective")
        options = self._options
        if milp.enough is not None and self._family.target_option:
            options = options | {self._family.target_option: milp.enough}
        job = milp, self._solver, options, self._family.time_option, time.time() + seconds
        imports = ["pyomo.environ", type(milp).__module__, *filter(None, [self._family.module])]
        try:
            return run_in_child(
                self.name, _solve_in_worker, *job, seconds=seconds + GRACE_SECONDS, imports=imports
            )
        except TimeLimitError:
            return Outcome(Stop.LIMIT)


@cache
def _probe_availability(solver: str) -> str | None:
    return run_in_child(f"pyomo:{solver}", _get_unavailability_reason, solver, seconds=60)


def _get_unavailability_reason(solver: str) -> str | None:
    from pyomo.environ import SolverFactory

    if solver not in SolverFactory:
        return f"Pyomo has no solver named {solver!r}"
    return None if SolverFactory(solver).available(False) else "Pyomo cannot find or start it"


def _solve_in_worker(
    milp: Milp, solver: str, options: dict[str, Any], time_option: str | None, end_time: float
) -> Outcome:
    from pyomo.environ import SolverFactory
    from pyomo.solvers.plugins.solvers.persistent_solver import PersistentSolver

    empty = np.diff(milp.matrix.indptr) == 0
    if (milp.row_low[empty] > 0).any() or (milp.row_high[empty] < 0).any():
        return Outcome(Stop.INFEASIBLE)
    if reason := _get_unavailability_reason(solver):
        raise UnsupportedError(f"solver 'pyomo:{solver}' is not available: {reason}")
    model, backend = _build_model(milp), SolverFactory(solver)
    if isinstance(backend, PersistentSolver):
        backend.set_instance(model)
    remaining_seconds = max(end_time - time.time(), 0.0)
    if time_option and math.isfinite(remaining_seconds):
        options = options | {
            time_option: math.ceil(remaining_seconds)
            if time_option == "tmlim"
            else remaining_seconds
        }
    results = backend.solve(model, load_solutions=False, options=options)
    termination = str(results.solver.termination_condition)
    bounded = np.isfinite(milp.low + milp.high)[milp.cost != 0].all()
    if termination == "infeasible" or (termination == "infeasibleOrUnbounded" and bounded):
        if "highs" in solver.split("_") and options.get("presolve") != "off":
            # Most HiGHS errors arise in presolve, and Pyomo does not report its verdict.
            return _solve_in_worker(
                milp, solver, options | {"presolve": "off"}, time_option, end_time
            )
        # CBC also reports infeasibility on a timeout during preprocessing.
        return Outcome(Stop.INFEASIBLE if time.time() < end_time else Stop.LIMIT)
    point = None
    if len(results.solution):
        results.solver.status = "ok"  # Pyomo refuses to load the point of an aborted run
        model.solutions.load_from(results)
        # A variable that is in no row has no value.
        values = [model.v[i].value or 0.0 for i in range(len(milp.cost))]
        point = np.clip(np.array(values, np.float64), milp.low, milp.high)
    bound = results.problem.lower_bound
    # A continuous solver that is stopped reports its current value, which bounds nothing.
    if not (milp.integral.any() and isinstance(bound, float) and abs(bound) < 1e19):
        bound = None
    if termination != "optimal" and find_milp_outcome_error(Outcome(Stop.LIMIT, point), milp):
        point = None  # some interfaces return the LP relaxation's solution
    if point is not None and milp.enough is not None and milp.objective(point) < milp.enough + 1e-6:
        return Outcome(Stop.SOLVED, point)
    if point is not None and termination == "optimal":
        return make_optimal_outcome(point, milp.objective(point), bound)
    if (
        termination not in ("maxTimeLimit", "feasible", "intermediateNonInteger")
        and time.time() < end_time
    ):
        raise SolverError(f"solver 'pyomo:{solver}' ended with the status {termination!r}")
    return Outcome(Stop.LIMIT, point, bound)


def _build_model(milp: Milp) -> Any:
    import pyomo.environ as pyo
    from pyomo.core.expr import LinearExpression

    def replace_infinite(bounds: Floats) -> list[float | None]:
        return [end_time if math.isfinite(end_time) else None for end_time in bounds.tolist()]

    def make_linear_expression(weights: list[float], variables: list[Any]) -> Any:
        return LinearExpression(constant=0.0, linear_coefs=weights, linear_vars=variables)

    model, low, high = pyo.ConcreteModel(), replace_infinite(milp.low), replace_infinite(milp.high)
    model.v = pyo.Var(
        range(len(low)),
        domain=lambda _, i: pyo.Integers if milp.integral[i] else pyo.Reals,
        bounds=lambda _, i: (low[i], high[i]),
    )
    model.rows = pyo.ConstraintList()
    variables, starts = list(model.v.values()), milp.matrix.indptr.tolist()
    weights, row_variables = (
        milp.matrix.data.tolist(),
        [variables[i] for i in milp.matrix.indices.tolist()],
    )
    rows = zip(
        starts,
        starts[1:],
        replace_infinite(milp.row_low),
        replace_infinite(milp.row_high),
        strict=False,
    )
    for start_index, end_index, lower_bound, upper_bound in rows:
        if start_index < end_index and (lower_bound, upper_bound) != (None, None):
            body = make_linear_expression(
                weights[start_index:end_index], row_variables[start_index:end_index]
            )
            model.rows.add(
                body == upper_bound
                if lower_bound == upper_bound
                else (lower_bound, body, upper_bound)
            )
    # Several interfaces reject a constant objective, or a model without rows.
    model.zero = pyo.Var(bounds=(0, 1))
    model.rows.add(model.zero <= 0)
    cost = make_linear_expression([*milp.cost.tolist(), 1.0], [*variables, model.zero]) + float(
        milp.offset
    )
    if milp.quadratic is not None:
        pairs = zip(*np.nonzero(milp.quadratic), strict=True)
        cost += pyo.quicksum(
            float(milp.quadratic[i, j]) * variables[i] * variables[j] for i, j in pairs
        )
    model.cost = pyo.Objective(expr=cost)
    return model
