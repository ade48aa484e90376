"""A forest's outputs as integer sums of literals: one per leaf, true when it is reached."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np

from ...models.exact import find_common_denominator, scale_to_integers
from ...models.features import Point
from ...models.forest import Forest
from .arithmetic import PseudoBooleanSum, get_rounding_step
from .gates import FALSE, TRUE
from .inputs import CnfInputs

_MAX_UNARY_LEVELS = 5


class ForestCnf:
    """All sums are multiplied by `scale`."""

    def __init__(self, forest: Forest, inputs: CnfInputs, bits: int) -> None:
        self._forest, self._circuit, self._bits = forest, inputs.circuit, bits
        self.scale = max(
            find_common_denominator(forest.leaf_values), find_common_denominator(forest.base)
        )
        self._leaf_literals = _encode_leaves(forest, inputs)

    def combine_outputs(self, factors: list[int]) -> PseudoBooleanSum:
        """Return `factors @ outputs`."""
        used = np.flatnonzero(factors)
        row = np.array(factors, dtype=object)[used]
        total = PseudoBooleanSum(scale_to_integers(self._forest.base[used], self.scale) @ row)
        trees: list[list[int]] = []
        for leaf_literals in self._leaf_literals:
            self._circuit.deadline.raise_if_expired()
            table = self._forest.leaf_values[list(leaf_literals)][:, used]
            values = (scale_to_integers(table, self.scale) @ row).tolist()
            total.constant += (minimum := min(values))
            trees.append([value - minimum for value in values])
        step = get_rounding_step([value for values in trees for value in values], self._bits)
        for leaf_literals, values in zip(self._leaf_literals, trees, strict=True):
            self._circuit.deadline.raise_if_expired()
            levels = defaultdict(list)
            for literal, value in zip(leaf_literals.values(), values, strict=True):
                levels[(value + step // 2) // step * step].append(literal)
            total.error += max(min(value % step, -value % step) for value in values)
            self._add_tree(total, {v: self._circuit.make_or(levels[v]) for v in sorted(levels)})
        return total

    def get_equivalence_literals(self, point: Point) -> list[int]:
        """Return literals whose conjunction implies the same leaves as `point`."""
        leaves = self._forest.find_leaves(point[None])[0].tolist()
        return [
            leaf_literals.get(leaf, FALSE)
            for leaf_literals, leaf in zip(self._leaf_literals, leaves, strict=True)
        ]

    def _add_tree(self, total: PseudoBooleanSum, levels: dict[int, int]) -> None:
        """Add a value given by ascending levels from 0, exactly one of whose literals is true."""
        make_or = self._circuit.make_or
        if len(levels) <= _MAX_UNARY_LEVELS:
            for below, level in pairwise(levels):
                total.add_literal(make_or(levels[v] for v in levels if v >= level), level - below)
        else:
            unit = math.gcd(*levels)
            for bit_index in range((max(levels) // unit).bit_length()):
                bit = make_or(levels[v] for v in levels if v // unit >> bit_index & 1)
                total.add_literal(bit, unit << bit_index)


def _encode_leaves(forest: Forest, inputs: CnfInputs) -> list[dict[int, int]]:
    """Return, for each root, the literal of each leaf that is reachable in the region."""
    circuit = inputs.circuit
    features, children = forest.feature.tolist(), forest.children.tolist()
    starts, edges = forest.edge_start.tolist(), forest.edges.tolist()
    into_leaves: list[dict[int, list[int]]] = [defaultdict(list) for _ in forest.roots]
    into_nodes: dict[int, tuple[int, list[int]]] = {}

    def add_path(tree: int, child: int, path: int) -> None:
        if path == FALSE:
            return
        if child < 0:
            into_leaves[tree][~child].append(path)
        else:
            into_nodes.setdefault(child, (tree, []))[1].append(path)

    for tree, root in enumerate(forest.roots.tolist()):
        add_path(tree, root, TRUE)
    for node, feature in enumerate(features):
        if not node % 1024:
            circuit.deadline.raise_if_expired()
        if node in into_nodes:
            tree, paths = into_nodes.pop(node)
            node_literal = circuit.make_or(paths)
            edge_literals = [
                inputs.encode_cell_at_least(feature, e)
                for e in edges[starts[node] : starts[node + 1]]
            ]
            runs = zip(edge_literals[::2], [*edge_literals[1::2], FALSE], strict=False)
            test = circuit.make_or(
                circuit.make_and((run_start, -run_end)) for run_start, run_end in runs
            )
            add_path(tree, children[node][0], circuit.make_and((node_literal, -test)))
            add_path(tree, children[node][1], circuit.make_and((node_literal, test)))
    return [{leaf: circuit.make_or(paths) for leaf, paths in tree.items()} for tree in into_leaves]
