"""The product of forests. Trees with identical splits in several factors are stored once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ..cells import Cells
from ..forest import Forest
from ..network import Layer, Network
from .cells import FactorMapping

MAX_PATH_WEIGHTS = 2**24


class _TreeStructure(NamedTuple):
    """One root's part of a forest, with its nodes and leaves numbered from 0."""

    root: Ints
    feature: Ints
    n_edges: Ints
    edges: Ints
    children: Ints


def join_forests(
    cells: Cells, factors: Sequence[tuple[Forest, FactorMapping]], deadline: Deadline
) -> Forest:
    base = np.concatenate([forest.base for forest, _ in factors])
    structures: list[_TreeStructure] = []
    leaves: list[Floats] = []
    trees_by_structure: dict[tuple[bytes, ...], list[int]] = {}
    end_index = 0
    for forest, mapping in factors:
        outputs = slice(end_index, end_index := end_index + forest.n_outputs)
        occurrences: Counter[tuple[bytes, ...]] = Counter()
        for structure, values in _extract_trees(forest, mapping, cells):
            deadline.raise_if_expired()
            key = tuple(array.tobytes() for array in structure)
            matches = trees_by_structure.setdefault(key, [])
            if occurrences[key] == len(matches):
                matches.append(len(structures))
                structures.append(structure)
                leaves.append(np.zeros((len(values), len(base))))
            leaves[matches[occurrences[key]]][:, outputs] = values
            occurrences[key] += 1
    return _assemble_forest(cells, structures, leaves, base)


def _extract_trees(
    forest: Forest, mapping: FactorMapping, cells: Cells
) -> Iterator[tuple[_TreeStructure, Floats]]:
    """Yield each root's structure over the product's cells, and its leaf values."""
    cell_order = np.argsort(mapping.source_cells, kind="stable")
    ranks = np.searchsorted(mapping.source_cells[cell_order], np.arange(len(forest.cells) + 1))
    new_cells = np.append(cell_order, -1)[ranks]
    new_features = np.append(cells.feature, -1)[new_cells]
    node_order = np.argsort(forest.root_indices, kind="stable")
    starts = np.searchsorted(forest.root_indices[node_order], np.arange(len(forest.roots)))
    local_index = np.zeros(len(forest.feature) + len(forest.leaf_values), np.int64)
    for root, nodes in zip(forest.roots, np.split(node_order, starts)[1:], strict=True):
        links = np.append(root, forest.children[nodes])
        leaves = np.unique(~links[links < 0])
        local_index[nodes], local_index[~leaves] = np.arange(len(nodes)), ~np.arange(len(leaves))
        features = mapping.features[forest.feature[nodes]]
        counts = forest.edge_start[nodes + 1] - forest.edge_start[nodes]
        node = np.repeat(np.arange(len(nodes)), counts)
        shifts = forest.edge_start[nodes] - (np.cumsum(counts) - counts)
        edges = forest.edges[np.arange(len(node)) + shifts[node]]
        keys = (node * len(cells) + new_cells[edges])[new_features[edges] == features[node]]
        if (keys[1:] == keys[:-1]).any():  # coinciding edges cancel in pairs
            keys, repeats = np.unique(keys, return_counts=True)
            keys = keys[repeats % 2 == 1]
        node, edges = np.divmod(keys, len(cells))
        links, n_edges = local_index[links], np.bincount(node, minlength=len(nodes))
        structure = _TreeStructure(links[:1], features, n_edges, edges, links[1:])
        yield structure, forest.leaf_values[leaves]


def _assemble_forest(
    cells: Cells, structures: list[_TreeStructure], leaves: list[Floats], base: Floats
) -> Forest:
    shifted, n_nodes, n_leaves = [_TreeStructure(*np.empty((5, 0), np.int64))], 0, 0
    for structure, values in zip(structures, leaves, strict=True):
        links = np.r_[structure.root, structure.children]
        links += np.where(links < 0, -n_leaves, n_nodes)
        shifted.append(structure._replace(root=links[:1], children=links[1:]))
        n_nodes, n_leaves = n_nodes + len(structure.feature), n_leaves + len(values)
    roots, feature, n_edges, edges, children = map(np.concatenate, zip(*shifted, strict=True))
    values = np.vstack([np.empty((0, len(base))), *leaves])
    edge_start = np.r_[0, np.cumsum(n_edges)]
    return Forest(cells, roots, feature, edge_start, edges, children.reshape(-1, 2), values, base)


def convert_to_network(forest: Forest, deadline: Deadline | None = None) -> Network:
    """Return a network with the same scores: one neuron per path, which is 1 on that path."""
    cells, columns, biases = forest.cells, [], []
    deadline = deadline or Deadline()
    leaves: list[int] = []
    paths: list[tuple[int, dict[int, Bools]]] = [(root, {}) for root in forest.roots.tolist()]
    while paths:
        deadline.raise_if_expired()
        current, allowed = paths.pop()
        if current >= 0:
            feature = int(forest.feature[current])
            feature_cells = np.arange(cells.start[feature], cells.start[feature + 1])
            branches = forest.get_branches(np.full(len(feature_cells), current), feature_cells)
            for branch, child in enumerate(forest.children[current].tolist()):
                paths.append(
                    (child, allowed | {feature: (branches == branch) & allowed.get(feature, True)})
                )
            continue
        if (len(leaves) + 1) * max(len(cells), 256) > MAX_PATH_WEIGHTS:
            raise UnsupportedError(
                f"the trees cannot be combined with a network: leaves times {len(cells):,} cells "
                f"exceeds the limit of {MAX_PATH_WEIGHTS:,}; use fewer or shallower trees"
            )
        columns.append(column := np.zeros(len(cells)))
        for feature, mask in allowed.items():
            column[cells.start[feature] : cells.start[feature + 1]] = mask
        biases.append(1.0 - len(allowed))
        leaves.append(~current)
    hidden = Layer.from_arrays(np.array(columns).T, np.array(biases), True)
    scores = Layer.from_arrays(forest.leaf_values[leaves], forest.base, False)
    return Network(cells, np.arange(len(cells)), np.full(len(cells), -1), (hidden, scores))
