"""The oracles among which `auto` chooses."""

from enum import Enum, auto
from typing import cast

from ...models.classifier import Core
from ..contract import MilpSolver
from ..oracle import Oracle
from ..registry import find_solver
from .polynomial.selection import open_polynomial_oracle
from .search import open_search_oracle


class OracleKind(Enum):
    POLYNOMIAL = auto()
    SEARCH = auto()
    MILP = auto()
    SAT = auto()


class OraclePool:
    """Opens each back end on first use, so that only the libraries in use are imported."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._oracles: dict[OracleKind, Oracle] = {}

    def get(self, backend: OracleKind) -> Oracle:
        if backend not in self._oracles:
            self._oracles[backend] = self._open_oracle(backend)
        return self._oracles[backend]

    def reset(self) -> None:
        for oracle in self._oracles.values():
            oracle.reset()

    def _open_oracle(self, backend: OracleKind) -> Oracle:
        match backend:
            case OracleKind.POLYNOMIAL:
                return open_polynomial_oracle(self.core)
            case OracleKind.SEARCH:
                return open_search_oracle(self.core)
            case OracleKind.MILP:
                from .milp import MilpOracle

                return MilpOracle(self.core, cast(MilpSolver, find_solver("highs")))
            case OracleKind.SAT:
                from .sat import SatOracle

                return SatOracle(self.core, find_solver("sat"))
