"""Checks that no path of a diagram tests a feature twice."""

import numpy as np

from ...runtime.arrays import Ints

_BITS_PER_PASS = 1 << 31


def find_repeated_feature(feature: Ints, children: Ints) -> int | None:
    """Return a node whose feature is tested again below it. Parents precede their children."""
    candidates = _find_candidate_features(feature, children)
    links = children.tolist() if len(candidates) else []
    # One bit per candidate and node; several passes keep the memory of a huge diagram bounded.
    width = max(64, _BITS_PER_PASS // max(1, len(links)))
    for start_index in range(0, len(candidates), width):
        bit = {f: i for i, f in enumerate(candidates[start_index : start_index + width].tolist())}
        below = [0] * (len(links) + 2)
        for node, tested in reversed(list(enumerate(feature.tolist()))):
            low, high = links[node]
            below[node] = below[low] | below[high]
            if tested in bit:
                if below[node] >> bit[tested] & 1:
                    return int(node)
                below[node] |= 1 << bit[tested]
    return None


def _find_candidate_features(feature: Ints, children: Ints) -> Ints:
    """Return the features that could repeat: none at all if the diagram is ordered."""
    repeats = np.bincount(feature) > 1
    parent, side = np.nonzero(children >= 0)
    before, after = feature[parent], feature[children[parent, side]]
    if not repeats.any() or (before < after).all() or (before > after).all():
        return np.empty(0, np.int64)
    from scipy.sparse import coo_array, csgraph

    # A feature that repeats on a path lies on a cycle of the relation "is tested just before".
    graph = coo_array((np.ones(len(before)), (before, after)), shape=(len(repeats), len(repeats)))
    component = csgraph.connected_components(graph, connection="strong")[1]
    on_cycle = np.bincount(component)[component] > 1
    on_cycle[before[before == after]] = True
    return np.flatnonzero(on_cycle & repeats)
