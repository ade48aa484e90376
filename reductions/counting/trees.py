"""Exact counting on one tree or read-once diagram, by propagating weight from the root."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import batched, pairwise

import numpy as np

from ...models.forest import Forest
from ...runtime.arrays import Ints
from ...solvers.contract import ModelCount
from .problem import CountingProblem, make_certain_bounds

type _ScaledWeight = tuple[int, int]
"""`(e, m)` is `m * 2**e`. In a tree `m` stays short, however many features there are."""
type _Path = dict[int, list[tuple[int, int]]]
"""For each feature tested so far, the remaining ranges of interval indices."""
_LOW_BITS = 2**60 - 1


def count_tree(problem: CountingProblem, forest: Forest) -> Iterator[ModelCount]:
    margins = problem.goal.compute_margins(forest.leaf_values + forest.base)
    accepted, near_tie = margins > 0, ~(np.abs(margins) > problem.rounding_tolerance)
    edges = np.searchsorted(problem.partition.cell, forest.edges)
    if forest.is_read_once and not near_tie.any():
        true_weights, total_weights = _compute_read_once_weights(problem, forest, edges)
    else:
        true_weights, total_weights, paths = _compute_path_weights(problem, forest, edges)
        for leaves in batched((leaf for leaf in paths if near_tie[leaf]), 1024, strict=False):
            interval_indices = np.tile(problem.partition.start[:-1], (len(leaves), 1))
            for row, leaf in zip(interval_indices, leaves, strict=True):
                row[list(paths[leaf])] = [runs[0][0] for runs in paths[leaf].values()]
            accepted[list(leaves)] = problem.evaluate_with_reference(
                problem.partition.representative_values[interval_indices]
            )
    # Every accepting leaf becomes one last node, and the others are dropped.
    sink_index = len(forest.feature)
    node_index = np.concatenate([np.arange(sink_index), np.where(accepted, sink_index, -1)[::-1]])
    if (root := int(node_index[forest.roots[0]])) < 0:
        yield make_certain_bounds(0, 0)
        return
    incoming_weights: dict[int, list[_ScaledWeight]] = {
        root: [_normalize_weight(0, problem.distribution.total)]
    }
    nodes = zip(*node_index[forest.children].T.tolist(), true_weights, total_weights, strict=True)
    for node, (if_0, if_1, true_weight, total_weight) in enumerate(nodes):
        if not node % 256:
            problem.deadline.raise_if_expired()
        if (masses := incoming_weights.pop(node, None)) is None:
            continue
        exponent, mantissa = masses[0] if len(masses) == 1 else _sum_weights(masses)
        trailing_zeros = (total_weight & -total_weight).bit_length() - 1
        if (
            total_weight >> trailing_zeros > 1
        ):  # even dividing or multiplying by 1 is a pass over a long number
            mantissa //= total_weight >> trailing_zeros
        for child, branch_weight in (if_0, total_weight - true_weight), (if_1, true_weight):
            if branch_weight and child >= 0:
                mass = (
                    exponent - trailing_zeros,
                    mantissa if branch_weight == 1 else mantissa * branch_weight,
                )
                incoming_weights.setdefault(child, []).append(
                    mass if branch_weight & 1 else _normalize_weight(*mass)
                )
    exponent, mantissa = (
        _sum_weights(incoming_weights[sink_index]) if sink_index in incoming_weights else (0, 0)
    )
    yield make_certain_bounds(mantissa << exponent, mantissa << exponent)


def _normalize_weight(exponent: int, mantissa: int) -> _ScaledWeight:
    if mantissa & 1:
        return exponent, mantissa
    low = mantissa & _LOW_BITS or mantissa
    trailing_zeros = (low & -low).bit_length() - 1
    return exponent + trailing_zeros, mantissa >> trailing_zeros


def _sum_weights(masses: list[_ScaledWeight]) -> _ScaledWeight:
    """Sum pairwise in order of exponent, which keeps most mantissas short."""
    masses.sort()
    while len(masses) > 1:
        pairs = zip(masses[::2], masses[1::2], strict=False)
        odd = masses[len(masses) & ~1 :]
        masses = [(e, m + (n << (f - e))) for (e, m), (f, n) in pairs] + odd
    return _normalize_weight(*masses[0])


def _compute_read_once_weights(
    problem: CountingProblem, forest: Forest, edges: Ints
) -> tuple[list[int], list[int]]:
    """Return, per node, the weight of the values that take the true branch, and of all values."""
    partition, n_edges = problem.partition, np.diff(forest.edge_start)
    cumulative_weights = np.array(
        partition.cumulative_weights,
        np.int64 if partition.cumulative_weights[-1] < 2**62 else object,
    )
    first, end = (
        cumulative_weights[partition.start[forest.feature]],
        cumulative_weights[partition.start[forest.feature + 1]],
    )
    odd = (np.arange(len(edges)) - np.repeat(forest.edge_start[:-1], n_edges)) & 1
    beyond = np.repeat(end, n_edges) - cumulative_weights[edges]
    sums = np.concatenate([[0], np.cumsum(np.where(odd, -beyond, beyond))])
    return np.diff(sums[forest.edge_start]).tolist(), (end - first).tolist()


def _compute_path_weights(
    problem: CountingProblem, forest: Forest, edges: Ints
) -> tuple[list[int], list[int], dict[int, _Path]]:
    """Like `_compute_read_once_weights`, given each node's path. Also return leaf paths."""
    cumulative_weights, start = (
        problem.partition.cumulative_weights,
        problem.partition.start.tolist(),
    )
    cuts, cut_start = edges.tolist(), forest.edge_start.tolist()
    true_weights, total_weights = [0] * len(forest.feature), [0] * len(forest.feature)
    paths: dict[int, _Path] = {int(forest.roots[0]): {}}
    nodes = zip(forest.feature.tolist(), forest.children.tolist(), strict=True)
    for node, (feature, children) in enumerate(nodes):
        if (path := paths.pop(node, None)) is None:
            continue
        problem.deadline.raise_if_expired()
        node_cuts = cuts[cut_start[node] : cut_start[node + 1]]
        sides: tuple[list[tuple[int, int]], ...] = [], []
        for first, end in path.get(feature, [(start[feature], start[feature + 1])]):
            passed = bisect_right(node_cuts, first)
            ends = [first, *node_cuts[passed : bisect_left(node_cuts, end)], end]
            for side, (a, b) in enumerate(pairwise(ends), passed):
                if cumulative_weights[a] < cumulative_weights[b]:
                    sides[side & 1].append((a, b))
        false_weight, true_weight = (
            sum(cumulative_weights[b] - cumulative_weights[a] for a, b in runs) for runs in sides
        )
        true_weights[node], total_weights[node] = true_weight, false_weight + true_weight
        for child, runs in zip(children, sides, strict=True):
            if runs and child not in paths:
                paths[child] = path | {feature: runs}
    return true_weights, total_weights, {~leaf: path for leaf, path in paths.items()}
