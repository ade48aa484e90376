"""Selects the polynomial-time algorithm for a model, if it has one."""

from typing import cast

from ....errors import UnsupportedError
from ....models.classifier import Core
from ....models.forest import Forest
from ....models.network import Network
from ...oracle import Oracle
from .diagram import ShortestPathOracle
from .linear import LinearOracle


def has_polynomial_algorithm(core: Core) -> bool:
    if isinstance(core, Forest):
        return len(core.roots) == 1
    return (
        isinstance(core, Network) and len(core.layers) == 1 and not core.layers[0].relu_mask.any()
    )


def open_polynomial_oracle(core: Core) -> Oracle:
    if not has_polynomial_algorithm(core):
        raise UnsupportedError(
            "solver 'direct' takes one diagram, tree or linear model; "
            "for this one use 'auto', 'search', 'highs', 'sat' or 'pyomo:<name>'"
        )
    return (
        LinearOracle(core) if isinstance(core, Network) else ShortestPathOracle(cast(Forest, core))
    )
