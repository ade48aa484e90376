"""Selects the compiled branch and bound for a model."""

from collections.abc import Callable
from typing import Any

from ...models.classifier import Core
from ...models.network import Network
from ...runtime.clock import clock
from ..oracle import Oracle


def open_search_oracle(core: Core) -> Oracle:
    """The import of Numba takes longer than most queries, so the query clock pauses for it."""
    oracle_class: Callable[[Any], Oracle]
    with clock.paused():
        if isinstance(core, Network):
            from ..branch_and_bound.network_oracle import NetworkSearch as oracle_class
        else:
            from ..branch_and_bound.forest.oracle import ForestSearch as oracle_class
    oracle = oracle_class(core)
    oracle.has_minimal_witnesses = True
    return oracle
