"""Exact counting by branch and bound on a network or an ensemble, with anytime bounds."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from ...errors import UnsupportedError
from ...models.classifier import require_dense_form
from ...models.network import Network
from ...models.sparsity import has_sparse_first_layer
from ...runtime.arrays import Ints
from ...runtime.jit.status import KernelStatus
from ...solvers.branch_and_bound.counting.depth_first import DepthFirstState
from ...solvers.contract import ModelCount
from .problem import CountingProblem, make_certain_bounds

_CYCLES_PER_STEP = 30_000_000
_MAX_TABLE_SIZE = 1 << 15
_MAX_NEAR_TIE_POINTS = 1 << 12
_MAX_DEPTH = 1 << 16


def count_by_search(problem: CountingProblem) -> Iterator[ModelCount]:
    """Yield bounds after steps of about 10 ms.

    Depth-first search finishes soonest but gives weak bounds until then, so one step in eight
    runs iterative deepening instead.
    """
    search = _CountingSearch(problem)
    shallow = chain.from_iterable(
        search.run_depth_first(depth) for depth in range(8, _MAX_DEPTH, 3)
    )
    for step, bounds in enumerate(search.run_depth_first(_MAX_DEPTH), 1):
        yield bounds
        if step % 7 == 4:
            yield next(shallow, bounds)


class _CountingSearch:
    def __init__(self, problem: CountingProblem) -> None:
        core = require_dense_form(problem.classifier.core, "counting by branch and bound")
        self._problem, partition = problem, problem.partition
        self._table_features = (
            _select_table_features(problem, core)
            if isinstance(core, Network)
            else partition.cell[:0]
        )
        self._rows, self._weights = partition.enumerate_combinations(self._table_features)
        self._run_kernel: Callable[[DepthFirstState], None]
        if isinstance(core, Network):
            from ...solvers.branch_and_bound.counting.network import (
                NetworkCounter,
                count_network_boxes,
            )

            if not problem.rounding_tolerance < 1e270:
                raise UnsupportedError("search needs a finite range for each feature; use sample")
            in_table = np.isin(np.arange(len(partition.interval_counts)), self._table_features)
            intervals, table = (
                (partition.cell, partition.low, partition.high),
                (in_table, self._rows, self._weights),
            )
            boxes = NetworkCounter(
                core, problem.question, problem.rounding_tolerance, intervals, table
            )
            self._run_kernel = partial(count_network_boxes, boxes)
        else:
            from ...solvers.branch_and_bound.counting.forest import (
                ForestCounter,
                count_forest_boxes,
            )

            trees = ForestCounter(core, problem.goal, partition.cell, problem.rounding_tolerance)
            self._run_kernel = partial(count_forest_boxes, trees)

    def run_depth_first(self, max_depth: int) -> Iterator[ModelCount]:
        problem, cumulative_weights, table_weight = (
            self._problem,
            self._problem.partition.cumulative_weights,
            sum(self._weights),
        )
        max_near_ties = min(256, max(1, _MAX_NEAR_TIE_POINTS // len(self._rows)))
        state = DepthFirstState(problem.partition.start, max_depth, table_weight, max_near_ties)
        masses = {0: problem.distribution.total // table_weight}
        accepted = decided = 0
        while state.depth >= 0:
            problem.deadline.raise_if_expired()
            state.remaining_work, state.n_logged, state.n_ties = _CYCLES_PER_STEP, 0, 0
            self._run_kernel(state)
            log = state.log[: state.n_logged]
            if state.n_ties:
                is_tie = log["status"] == KernelStatus.NEAR_TIE
                log["accepted_weight"][is_tie] = self._evaluate_near_tie_boxes(state)
            for depth, a, b, c, d, status, accepted_weight in log.tolist():
                mass = masses[depth]
                if depth and mass:
                    mass = (
                        mass
                        * (cumulative_weights[d] - cumulative_weights[c])
                        // (cumulative_weights[b] - cumulative_weights[a])
                    )
                if status == KernelStatus.BRANCHED:
                    masses[depth + 1] = mass
                elif status != KernelStatus.OPEN:
                    accepted += mass * accepted_weight
                    decided += mass
            yield make_certain_bounds(
                accepted, accepted + problem.distribution.total - decided * table_weight
            )

    def _evaluate_near_tie_boxes(self, state: DepthFirstState) -> Ints:
        boxes = state.tie_points[: state.n_ties * state.n_features].reshape(state.n_ties, -1)
        selected_indices = np.repeat(boxes, len(self._rows), axis=0)
        selected_indices[:, self._table_features] = np.tile(self._rows, (len(boxes), 1))
        accepted = self._problem.evaluate_points(
            self._problem.partition.representative_values[selected_indices]
        )
        accepted_weights: Ints = accepted.reshape(len(boxes), -1) @ np.array(self._weights)
        return accepted_weights


def _select_table_features(problem: CountingProblem, network: Network) -> Ints:
    """Select the least influential features, whose combinations are tabulated in the CPU cache."""
    from ...solvers.branch_and_bound.counting.network import compute_neuron_importance

    partition, first = problem.partition, network.layers[0]
    column_influence = np.append(
        first.abs_weights @ compute_neuron_importance(network), 0
    )  # for index -1
    flags, values = (
        column_influence[c[partition.cell]] for c in (network.flag_column, network.value_column)
    )
    effects = flags + np.where(values > 0, values * (partition.high - partition.low + 1), 0)
    influence = np.add.reduceat(effects, partition.start[:-1])
    usable = ~np.logical_or.reduceat(partition.unresolved_mask, partition.start[:-1]) & (
        partition.interval_counts > 1
    )
    # In a sparse network, branching prunes more than tabulation saves.
    max_rows = (
        8
        if has_sparse_first_layer(network)
        else min(2048, max(32, _MAX_TABLE_SIZE // len(first.bias)))
    )
    selected_indices, rows, weight = [], 1, 1
    for feature in np.flatnonzero(usable)[np.argsort(influence[usable], kind="stable")].tolist():
        size = problem.distribution.feature_weights[feature]
        if rows * partition.interval_counts[feature] <= max_rows and weight * size < 2**53:
            selected_indices.append(feature)
            rows, weight = rows * int(partition.interval_counts[feature]), weight * size
    return np.array(selected_indices, np.int64)
