"""Candidates for the minimum sufficient reason of a network, from knapsack constraints."""

import numpy as np

from ...bounds.dense.state import CrownState
from ...models.features import Point
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from ...runtime.jit.simd import allocate_aligned, pad_to_lanes
from ..contract import Stop
from . import knapsack_kernel as kernel
from .status import STOPS

_WORK_PER_STEP = 3_000_000
_LEARNED_STRATEGIES = 2
_MAX_FEATURES = 4096


def supports_knapsack_search(question: Question) -> bool:
    rows = np.diff(question.goal.start)
    return len(question.anchor) <= _MAX_FEATURES and set(rows.tolist()) == {1}


class KnapsackSearch:
    """Generates feature sets that block every attack strategy. See `HittingSetSearch`."""

    def __init__(self, network: Network, question: Question) -> None:
        self._network, self._question, self._learned_count = network, question, 0
        self._state = state = kernel.KnapsackState()
        state.crown = crown = CrownState(network)
        crown.query.load_question(question)
        state.root_node = allocate_aligned(crown.node.size)
        kernel.init_search(state)
        crown.query.check_overflow()
        n = crown.network.n_features
        width = int(crown.network.layer_start[1])
        n_moves = int(crown.moves.start[crown.moves.n_free])
        move_counts = np.zeros(n + 1, np.int64)
        move_counts[crown.moves.features[: crown.moves.n_free] + 1] = np.diff(
            crown.moves.start[: crown.moves.n_free + 1]
        )
        self._root_decisions = np.where(
            move_counts[1:], kernel.Decision.UNDECIDED, kernel.Decision.FREE
        )
        state.move_start, state.move_cell = np.cumsum(move_counts), crown.moves.cell.copy()
        state.move_value, state.deltas = crown.moves.value.copy(), allocate_aligned(n_moves * width)
        deltas = crown.moves.deltas[: n_moves * crown.moves.delta_size].reshape(
            n_moves, crown.moves.delta_size
        )
        state.deltas[: n_moves * width] = deltas[:, :width].ravel()

        state.n_strategies, state.stride = crown.query.n_disjuncts, pad_to_lanes(n + 1)
        max_strategies = crown.query.n_disjuncts + _LEARNED_STRATEGIES
        state.target_disjunct = np.arange(max_strategies)
        state.binding = np.zeros(max_strategies, np.int64)
        state.decisions = np.zeros((n + 2) * n, np.int64)
        state.open_features = np.zeros(n + 1, np.int64)
        state.slopes = allocate_aligned(max_strategies * crown.network.n_neurons)
        state.gradient = allocate_aligned(crown.network.n_neurons)
        state.slopes[: max_strategies * crown.network.n_neurons] = np.tile(
            self._compute_phases(question.anchor), max_strategies
        )
        state.multipliers = np.zeros((n + 2) * max_strategies)
        state.capacity = np.zeros(max_strategies)
        state.excess = np.zeros(max_strategies)
        state.item_weights = allocate_aligned(max_strategies * state.stride)
        state.free_fraction = np.full(n, 0.5)
        state.feature_weights = np.zeros(n)
        state.reduced_weights, state.best_reduced_weights, state.mean_solution = (
            allocate_aligned(state.stride) for _ in range(3)
        )

    def restart(self, max_size: int) -> None:
        self._state.decisions[: len(self._root_decisions)] = self._root_decisions
        self._state.depth, self._state.max_size = 0, max_size

    def set_max_size(self, max_size: int) -> None:
        self._state.max_size = max_size

    def add_counterexample(self, witness: Point) -> None:
        """Discard the `candidate`, and learn a strategy from its counterexample `witness`."""
        state, goal = self._state, self._question.goal
        strategy = goal.n_disjuncts + self._learned_count % _LEARNED_STRATEGIES
        self._learned_count += 1
        margins = goal.weights @ self._network.compute_scores(witness[None])[0][0] + goal.offsets
        state.target_disjunct[strategy] = margins.argmax()
        state.n_strategies = max(state.n_strategies, strategy + 1)
        phases = self._compute_phases(witness)
        state.slopes[strategy * len(phases) : (strategy + 1) * len(phases)] = phases
        state.depth -= 1

    def step(self) -> Stop:
        return STOPS[kernel.explore_nodes(self._state, _WORK_PER_STEP)]

    @property
    def candidate(self) -> Bools:
        n, depth = len(self._root_decisions), self._state.depth
        fixed: Bools = self._state.decisions[depth * n : (depth + 1) * n] == kernel.Decision.FIXED
        return fixed

    def _compute_phases(self, point: Point) -> Floats:
        crown, values = self._state.crown, self._network.encode_points(point[None])[0]
        phases = np.zeros(crown.network.n_neurons)
        for start, layer in zip(
            crown.network.layer_start.tolist(), self._network.layers, strict=False
        ):
            values = values @ layer.weights + layer.bias
            phases[start : start + len(values)] = is_active = (values > 0) | ~layer.relu_mask
            values *= is_active
        return phases
