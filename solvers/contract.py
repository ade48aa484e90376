"""The solver interfaces and their result types. A timeout is an outcome; a failure raises."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ..encoder.cnf.formula import Cnf, LinearConstraint, Qbf, Terms
    from ..encoder.milp.program import Milp
    from ..runtime.arrays import Bools, Floats


class Capability(StrEnum):
    MILP = auto()
    """Implements `MilpSolver`."""
    QUADRATIC = auto()
    """Also supports `Milp.quadratic`."""
    WARM_START = auto()
    """Also accepts a feasible point as `start=`."""
    SAT = auto()
    """Implements `SatSolver`."""
    INCREMENTAL = auto()
    """Implements `IncrementalSatSolver`."""
    MAXSAT = auto()
    """Implements `MaxSatSolver`, in addition to `SatSolver`."""
    PSEUDO_BOOLEAN = auto()
    """Implements `PseudoBooleanSolver`, in addition to `SatSolver`."""
    QBF = auto()
    """Implements `QbfSolver`, in addition to `SatSolver`."""
    COUNT = auto()
    """Implements `ModelCounter`."""
    EXACT_COUNT = auto()
    """Also returns exact counts, whatever `epsilon` is."""
    MODEL = auto()
    """Implements `oracle.ModelSolver`."""
    MODEL_COUNT = auto()
    """Counts on the model itself, without a CNF. Only a `BuiltInSolver` does."""


class Stop(Enum):
    """The termination status of a solve."""

    SOLVED = auto()
    """A solution was found, and it is optimal if there is an objective."""
    INFEASIBLE = auto()
    """It is proved that no solution exists."""
    LIMIT = auto()
    """Undecided. There may be an incumbent and a bound."""


class Proof(StrEnum):
    EXACT = auto()
    """Integer, rational or outward-rounded arithmetic."""
    TOLERANCE = auto()
    """The bound of a floating-point solver."""
    STATISTICAL = auto()
    """Correct with probability at least 1 - δ."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Attributed:
    """The provenance of an outcome. `None` means the `name` or `proof` of the oracle called."""

    solver: str | None = None
    proof: Proof | None = None

    def __bool__(self) -> bool:
        raise TypeError(f"{type(self).__name__} has no truth value; compare its stop")


@dataclass(frozen=True, slots=True, eq=False)
class Outcome(Attributed):
    """The termination status, the best solution found, and a lower bound on the objective.

    `point` has one value per variable of the problem that was solved. For a CNF, `point[v - 1]` is
    1 if variable `v` is true, else 0.
    """

    stop: Stop
    point: Floats | None = None
    bound: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class ReasonOutcome(Attributed):
    """A sufficient reason, and a lower bound on the size of any. It is valid at `LIMIT` too."""

    stop: Stop
    fixed_mask: Bools
    bound: float | None = None


@dataclass(frozen=True, slots=True)
class ModelCount:
    """`lower <= count <= upper`: always if `certain`, else with probability at least 1 - δ."""

    value: int
    lower: int
    upper: int
    certain: bool


class Solver(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> frozenset[Capability]: ...


class MilpSolver(Solver, Protocol):
    def solve_milp(self, milp: Milp, *, seconds: float, start: Floats | None = None) -> Outcome:
        """Solve to a gap of 0. `start` is passed only to solvers with `WARM_START`."""


class SatSolver(Solver, Protocol):
    def solve_cnf(self, cnf: Cnf, *, seconds: float) -> Outcome: ...


class MaxSatSolver(SatSolver, Protocol):
    def solve_maxsat(self, cnf: Cnf, objective: Terms, *, seconds: float) -> Outcome:
        """Minimise `objective` over the models of `cnf`."""


class PseudoBooleanSolver(SatSolver, Protocol):
    def solve_pseudo_boolean(
        self, cnf: Cnf, constraints: Sequence[LinearConstraint], objective: Terms, *, seconds: float
    ) -> Outcome:
        """Minimise `objective`, which may be empty, subject to `cnf` and `constraints`."""


class QbfSolver(SatSolver, Protocol):
    def solve_qbf(self, qbf: Qbf, *, seconds: float) -> Outcome:
        """`SOLVED` means true, with a point that is valid for the variables of `qbf.outer`."""


class SatSession(Protocol):
    """An incremental solver: clauses persist between calls, and assumptions do not."""

    def add(self, clauses: Iterable[list[int]]) -> None: ...

    def solve(self, assumptions: Sequence[int], *, seconds: float) -> Outcome: ...

    def close(self) -> None: ...


class IncrementalSatSolver(Solver, Protocol):
    def open_session(self) -> SatSession: ...


class ModelCounter(Solver, Protocol):
    def count_models(
        self,
        cnf: Cnf,
        projection: Sequence[int],
        *,
        epsilon: float,
        delta: float,
        seed: int,
        seconds: float,
    ) -> ModelCount | None:
        """Count the assignments to `projection` that extend to a model; `None` on a timeout."""
