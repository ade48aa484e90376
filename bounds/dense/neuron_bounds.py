"""Python entry points of the dense kernels: neuron bounds and greedy solutions."""

import math
import threading
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from ...models.features import Point
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Floats

if TYPE_CHECKING:
    from .state import CrownState

_local = threading.local()


def compute_neuron_bounds(
    network: Network, question: Question, fractional_costs: Floats | None = None
) -> list[tuple[Floats, Floats]]:
    """Return, per layer, sound lower and upper bounds on the preactivations over `question`.

    `fractional_costs`, each at most 1, replace the budget: the fractions of the moves from the
    anchor, times these costs, sum to at most 1.
    """
    from .crown import bound_all_neurons

    crown = _get_crown_state(network)
    crown.query.load_region(question)
    if fractional_costs is not None:
        query = crown.query
        query.costs[:], query.budget, query.is_fractional = fractional_costs, 1.0, 1
    bound_all_neurons(crown)
    crown.query.check_overflow()
    lower, upper = crown.node.get_neuron_bounds(crown.node.buffer).copy()
    return [
        (lower[start : start + len(layer.bias)], upper[start : start + len(layer.bias)])
        for start, layer in zip(crown.network.layer_start.tolist(), network.layers, strict=False)
    ]


def find_greedy_witness(network: Network, question: Question) -> Point | None:
    """Return a cheap solution with a decisive margin, or `None` if greedy search finds none."""
    from .greedy import run_greedy_search

    crown = _get_crown_state(network)
    crown.query.load_question(question)
    point, margins = np.empty(len(question.anchor)), np.empty(question.goal.n_disjuncts)
    return point if run_greedy_search(crown, point, margins) < math.inf else None


def _get_crown_state(network: Network) -> CrownState:
    from .state import CrownState

    if not hasattr(_local, "states"):
        _local.states = WeakKeyDictionary()
    if network not in _local.states:
        _local.states[network] = CrownState(network)
    crown: CrownState = _local.states[network]
    return crown
