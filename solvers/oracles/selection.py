"""Opens the oracle that fits a solver's capabilities, and caches it per model."""

import threading
from functools import partial
from typing import cast

from ...models.classifier import Core
from ...models.forest import Forest
from ...models.graph.network import FoldedNetwork, GraphNetwork
from ...models.network import Network
from ..contract import Capability, MilpSolver, Solver
from ..oracle import ModelSolver, Oracle
from ..registry import find_solver
from .builtin import BuiltInSolver
from .graph import FoldedNetworkOracle, ReducedProgramOracle, open_batched_oracle

type SolverChoice = str | Solver

_ORACLE_CAPABILITIES = Capability.MODEL, Capability.MILP, Capability.SAT, Capability.INCREMENTAL
_MAX_CACHED_SOLVER_OBJECTS = 3
"""A caller may pass a new solver object with every query."""


def open_oracle(core: Core, choice: SolverChoice, device: str = "cpu") -> Oracle:
    """`device` is where the batched bounds run."""
    solver, takes_graphs = find_solver(choice, *_ORACLE_CAPABILITIES), accepts_graphs(choice)
    if isinstance(core, GraphNetwork):
        if takes_graphs:
            return open_batched_oracle(core, device)
        if Capability.MILP not in solver.capabilities:
            raise core.make_dense_form_error(f"solver {solver.name!r}")
        return ReducedProgramOracle(core, solver.name, partial(_open_dense_oracle, solver=solver))
    if isinstance(core, FoldedNetwork) and core.layers is core.source_layers:
        dense_oracle = _open_dense_oracle(core, solver)
        return FoldedNetworkOracle(core, dense_oracle, device if takes_graphs else None)
    if takes_graphs and device != "cpu" and isinstance(core, Network) and len(core.layers) > 1:
        return open_batched_oracle(core, device)
    return _open_dense_oracle(core, solver)


def accepts_graphs(choice: SolverChoice) -> bool:
    """Whether the solver works on operator graphs as well as on dense layers."""
    solver = find_solver(choice, *_ORACLE_CAPABILITIES)
    return isinstance(solver, BuiltInSolver) and solver.takes_graphs


def _open_dense_oracle(core: Network | Forest, solver: Solver) -> Oracle:
    if Capability.MODEL in solver.capabilities:
        if isinstance(solver, BuiltInSolver):
            return cast(ModelSolver, solver).open_oracle(core)
        from .guarded import GuardedOracle

        return GuardedOracle(cast(ModelSolver, solver), core)
    if Capability.MILP in solver.capabilities:
        from .milp import MilpOracle

        return MilpOracle(core, cast(MilpSolver, solver))
    if Capability.QBF in solver.capabilities:
        from .qbf import QbfOracle

        return QbfOracle(core, solver)
    from .sat import SatOracle

    return SatOracle(core, solver)


class OracleCache:
    """The oracles of one model: one per solver and thread, opened on first use."""

    def __init__(self, core: Core, device: str = "cpu") -> None:
        self.core, self.device = core, device
        self._local = threading.local()

    def __reduce__(self) -> tuple[type[OracleCache], tuple[Core, str]]:
        return OracleCache, (self.core, self.device)

    def get(self, solver: SolverChoice) -> Oracle:
        entries, key = self._entries, solver if isinstance(solver, str) else id(solver)
        if key not in entries:
            object_keys = [key for key in entries if isinstance(key, int)]
            for stale_key in object_keys[:-_MAX_CACHED_SOLVER_OBJECTS]:
                del entries[stale_key]
            # The reference to the solver object keeps its id from being reused.
            entries[key] = solver, open_oracle(self.core, solver, self.device)
        return entries[key][1]

    def reset(self) -> None:
        """Call `Oracle.reset` on the oracles of this thread."""
        for _, oracle in self._entries.values():
            oracle.reset()

    @property
    def _entries(self) -> dict[str | int, tuple[SolverChoice, Oracle]]:
        entries: dict[str | int, tuple[SolverChoice, Oracle]] = self._local.__dict__.setdefault(
            "entries", {}
        )
        return entries
