"""Free binary decision diagrams, trees included."""

from collections.abc import Hashable, Mapping
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.arrays import Exact, Floats, Ints
from ..cells import Cells
from ..classifier import Classifier
from ..features import FeatureSpace
from ..forest import Forest
from .base import NativeModel
from .read_once import find_repeated_feature

MAX_FEATURES = 10**7


class DecisionDiagram(NativeModel):
    """`nodes` maps a name to `(feature, if_0, if_1)`; a child is a node's name, True or False."""

    def __init__(self, n_features: int, nodes: Mapping[Any, Any], root: Any) -> None:
        if not _is_index(n_features) or not 0 <= n_features <= MAX_FEATURES:
            raise InputError(
                f"n_features must be an integer from 0 to {MAX_FEATURES:,}, not {n_features!r}"
            )
        if not isinstance(nodes, Mapping):
            raise InputError("nodes must map each node's name to (feature, if_0, if_1)")
        self.n_features, self.nodes, self.root = int(n_features), dict(nodes), root
        self._forest = self._build_forest()

    def __repr__(self) -> str:
        return f"<DecisionDiagram of {len(self.nodes)} nodes on {self.n_features} features>"

    def serialize(self) -> dict[str, Any]:
        # A list, since the keys of a JSON object would turn every name into a string.
        nodes = [[name, *node] for name, node in self.nodes.items()]
        return {"type": "diagram", "n_features": self.n_features, "nodes": nodes, "root": self.root}

    def lower(self, space: FeatureSpace) -> Classifier:
        domain = space.domain
        is_boolean = space.integral & (domain.low >= 0) & (domain.high <= 1) & ~domain.missing
        for feature, values in space.labels.items():
            is_boolean[feature] = values == (0, 1)[: len(values)]
        if not is_boolean.all():
            name = space.get_names(~is_boolean)[0]
            raise InputError(f"a diagram takes Boolean features, but {name!r} is not 0 or 1")
        return Classifier(space, self._forest, (0, 1), self._classify_points)

    def _classify_points(self, points: Floats) -> Ints:
        if len(points) > 64:
            return self._forest.find_leaves(points)[:, 0]
        return np.array([self._forest.find_leaves(point[None])[0, 0] for point in points], np.int64)

    def _predict_rows(self, rows: Floats | Exact) -> list[Any]:
        if (invalid := rows[(rows != 0) & (rows != 1)]).size:
            raise InputError(f"a diagram takes Boolean values, 0 or 1, not {invalid[0]}")
        return list(self._classify_points(rows.astype(np.float64)).tolist())

    def _build_forest(self) -> Forest:
        names = list(self.nodes)
        index = {name: node_index for node_index, name in enumerate(names)}

        def resolve_child(child: Any, parent: str) -> int:
            if isinstance(child, bool | np.bool_):
                return ~int(child)
            if isinstance(child, Hashable) and child in index:
                return index[child]
            raise InputError(f"{parent} is {child!r}, which is not a node's name, True or False")

        features, children = [], []
        for name, node in self.nodes.items():
            if isinstance(name, bool | np.bool_):
                raise InputError(f"a node cannot be named {name}: that name is a leaf")
            if not isinstance(node, tuple | list) or len(node) != 3:
                raise InputError(f"node {name!r} must be (feature, if_0, if_1), not {node!r}")
            feature, low, high = node
            if not _is_index(feature) or not 0 <= feature < self.n_features:
                raise InputError(
                    f"node {name!r} reads the unknown feature {feature!r}; "
                    f"features are numbered 0 to {self.n_features - 1}"
                )
            features.append(feature)
            try:
                children.append((resolve_child(low, "a child"), resolve_child(high, "a child")))
            except InputError as error:
                raise InputError(f"node {name!r}: {error}") from None
        root = resolve_child(self.root, "the root")
        order = np.array(_sort_topologically(children, root, names), np.int64)
        renumbered = np.empty(len(names) + 2, np.int64)
        renumbered[order], renumbered[-2:] = np.arange(len(order)), (-2, -1)
        tested = np.array(features, np.int64)[order]
        links = np.fromiter(chain.from_iterable(children), np.int64).reshape(-1, 2)
        links = renumbered[links[order]]
        if (node := find_repeated_feature(tested, links)) is not None:
            raise InputError(
                f"the diagram is not free: feature {tested[node]} is read twice on a path "
                f"through node {names[order[node]]!r}"
            )
        return Forest(
            cells=Cells.create_boolean(self.n_features),
            roots=renumbered[[root]],
            feature=tested,
            edge_start=np.arange(len(order) + 1),
            edges=2 * tested + 1,
            children=links,
            leaf_values=np.array([[-1.0], [1.0]]),
            base=np.zeros(1),
            is_read_once=True,
        )


def _is_index(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _sort_topologically(children: list[tuple[int, int]], root: int, names: list[Any]) -> list[int]:
    """Return the nodes reachable from `root` in topological order, by Kahn's algorithm."""
    parents = [0] * (len(children) + 2)  # the last two slots absorb the leaves
    for low, high in children:
        parents[low] += 1
        parents[high] += 1
    order = [node for node in range(len(children)) if not parents[node]]
    reached = [False] * len(parents)
    reached[root] = True
    for node in order:
        for child in children[node]:
            parents[child] -= 1
            reached[child] |= reached[node]
            if child >= 0 and not parents[child]:
                order.append(child)
    if len(order) < len(children):
        cycle_node = next(node for node in range(len(children)) if parents[node])
        raise InputError(f"the diagram has a cycle, at or above node {names[cycle_node]!r}")
    return [node for node in order if reached[node]]
