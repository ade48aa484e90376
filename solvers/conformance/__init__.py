"""The checks that an adapter must pass, for each capability that it claims.

Call `assert_conforms(solver)` in a test, or run `python -m sufficit.solvers.conformance NAME`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import SolverError
from ..contract import Capability, Solver
from ..registry import find_solver
from . import cnf, milp, optimization, oracles

_CHECKS: dict[Capability, list[Callable[[Any], None]]] = {
    Capability.MILP: milp.CHECKS,
    Capability.QUADRATIC: [milp.check_minimises_a_quadratic],
    Capability.WARM_START: [milp.check_improves_on_a_start],
    Capability.SAT: cnf.SAT_CHECKS,
    Capability.INCREMENTAL: cnf.SESSION_CHECKS,
    Capability.MAXSAT: [optimization.check_minimises_soft_clauses],
    Capability.PSEUDO_BOOLEAN: [optimization.check_minimises_under_linear_constraints],
    Capability.QBF: [optimization.check_decides_quantified_formulas],
    Capability.COUNT: cnf.COUNT_CHECKS,
    Capability.MODEL: [oracles.check_agrees_with_enumeration],
}


@dataclass(frozen=True, slots=True)
class CheckResult:
    capability: Capability
    check: str
    problem: str | None

    def __str__(self) -> str:
        line = f"{self.capability}: {self.check}"
        return f"ok      {line}" if self.problem is None else f"FAILED  {line}: {self.problem}"


def run_checks(solver: str | Solver) -> Iterator[CheckResult]:
    """Yield the result of each check as it finishes."""
    instance = find_solver(solver, *_CHECKS)
    for capability, checks in _CHECKS.items():
        for check in checks if capability in instance.capabilities else []:
            try:
                check(instance)
                problem = None
            except Exception as error:  # noqa: BLE001 - any failure fails the check
                problem = str(error) or type(error).__name__
            yield CheckResult(
                capability, check.__name__.removeprefix("check_").replace("_", " "), problem
            )


def assert_conforms(solver: str | Solver) -> None:
    """Raise a `SolverError` that lists every check the solver fails."""
    if failures := [str(result) for result in run_checks(solver) if result.problem]:
        raise SolverError("\n".join(["the solver does not conform:", *failures]))
