"""The registry entries of the solvers that run sufficit's own algorithms on the model itself."""

from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

from ...errors import InputError
from ..contract import Capability

if TYPE_CHECKING:
    from ...models.classifier import Core
    from ..oracle import Oracle


class CountingAlgorithm(Enum):
    AUTOMATIC = auto()
    POLYNOMIAL = auto()
    DYNAMIC_PROGRAMMING = auto()
    MEET_IN_THE_MIDDLE = auto()
    FPTAS = auto()
    BRANCH_AND_BOUND = auto()
    SAMPLING = auto()

    @property
    def is_always_exact(self) -> bool:
        return self in (self.DYNAMIC_PROGRAMMING, self.MEET_IN_THE_MIDDLE, self.BRANCH_AND_BOUND)


class BuiltInSolver:
    """Unlike a plug-in's, its oracle is called directly, without a watchdog thread or replay."""

    name: str
    description: ClassVar[str]
    counting_algorithm: CountingAlgorithm
    takes_graphs = False
    capabilities = frozenset({Capability.MODEL, Capability.MODEL_COUNT})


class AutoSolver(BuiltInSolver):
    name, description = "auto", "chooses among the others"
    counting_algorithm, takes_graphs = CountingAlgorithm.AUTOMATIC, True

    def open_oracle(self, core: Core) -> Oracle:
        from .auto import open_auto_oracle

        return open_auto_oracle(core)


class PolynomialSolver(BuiltInSolver):
    name, description = "direct", "polynomial algorithms for diagrams, trees and linear models"
    counting_algorithm = CountingAlgorithm.POLYNOMIAL

    def __init__(self, variant: str | None = None) -> None:
        """A `variant` selects one algorithm for counting on linear models."""
        if variant is None:
            return
        algorithms = {
            "dp": CountingAlgorithm.DYNAMIC_PROGRAMMING,
            "mitm": CountingAlgorithm.MEET_IN_THE_MIDDLE,
            "fptas": CountingAlgorithm.FPTAS,
        }
        self.name = f"direct:{variant}"
        if variant not in algorithms:
            raise InputError(f"unknown solver {self.name!r} (direct has {', '.join(algorithms)})")
        self.counting_algorithm = algorithms[variant]
        self.capabilities = frozenset({Capability.MODEL_COUNT})

    def open_oracle(self, core: Core) -> Oracle:
        from .polynomial.selection import open_polynomial_oracle

        return open_polynomial_oracle(core)


class SearchSolver(BuiltInSolver):
    name, description = "search", "compiled branch and bound on networks and ensembles"
    counting_algorithm, takes_graphs = CountingAlgorithm.BRANCH_AND_BOUND, True

    def open_oracle(self, core: Core) -> Oracle:
        from .search import open_search_oracle

        return open_search_oracle(core)


class SamplingSolver(BuiltInSolver):
    name, description = "sample", "counts by sampling"
    counting_algorithm = CountingAlgorithm.SAMPLING
    capabilities = frozenset({Capability.MODEL_COUNT})
