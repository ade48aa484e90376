"""Random ensembles on small mixed domains, with a reference `predict` in exact arithmetic."""

import random
from fractions import Fraction
from itertools import product

import numpy as np

from sufficit.models.cells import Cells
from sufficit.models.classifier import Classifier
from sufficit.models.features import FeatureSpace, Region
from sufficit.models.forest import Forest

LEAF_VALUES = {"votes": [-1.0, 1.0], "tenths": [0.1, 0.2, 0.3, -0.1, -0.2, -0.3], "normal": None}


def make_mixed_space(rng, max_features=5, max_values=5):
    n = rng.randint(1, max_features)
    high = np.array([rng.randint(1, max_values - 1) for _ in range(n)], float)
    labels = {f: tuple("abcdefghijkl"[: int(high[f]) + 1]) for f in range(n) if rng.random() < 0.4}
    missing = np.array([f not in labels and rng.random() < 0.3 for f in range(n)])
    ordinal = frozenset(f for f in labels if rng.random() < 0.3)
    domain = Region(np.zeros(n), high, missing)
    return FeatureSpace(range(n), domain, np.ones(n, bool), labels, ordinal)


def enumerate_points(region):
    axes = [
        (list(np.arange(low, high + 1)) if low <= high else []) + [np.nan] * int(missing)
        for low, high, missing in zip(region.low, region.high, region.missing, strict=True)
    ]
    return np.array(list(product(*axes)))


def make_random_classifier(seed, **sizes):
    """A third of them break ties by the leaves reached, as a model that rounds may."""
    rng = random.Random(seed)
    space = make_mixed_space(rng, **sizes)
    cells = _make_cells(rng, space)
    pool, outputs = LEAF_VALUES[rng.choice(list(LEAF_VALUES))], rng.choice([1, 1, 3, 4])
    nodes, leaves = [], []

    def grow_tree(depth):
        if not depth or rng.random() < 0.15:
            leaves.append([rng.choice(pool) if pool else rng.gauss(0, 1) for _ in range(outputs)])
            return -len(leaves)
        feature, node_index = rng.randrange(len(space)), len(nodes)
        feature_cells = range(cells.start[feature], cells.start[feature + 1])
        nodes.append(
            [
                feature,
                sorted(
                    rng.sample(feature_cells, min(len(feature_cells), rng.choice([1, 1, 2, 3])))
                ),
            ]
        )
        nodes[node_index].append([grow_tree(depth - 1), grow_tree(depth - 1)])
        return node_index

    roots = [grow_tree(rng.randint(1, 4)) for _ in range(rng.randint(1, 8))]
    forest = Forest(
        cells=cells,
        roots=np.array(roots),
        feature=np.array([node[0] for node in nodes], np.int64),
        edge_start=np.cumsum([0] + [len(node[1]) for node in nodes]),
        edges=np.array([edge for node in nodes for edge in node[1]], np.int64),
        children=np.array([node[2] for node in nodes], np.int64).reshape(-1, 2),
        leaf_values=np.array(leaves),
        base=np.zeros(outputs),
    )
    tolerance = rng.choice([0.0, 0.0, 1e-9])

    def reference_predict(points):
        classes = []
        for reached in forest.find_leaves(points).tolist():
            scores = [sum(Fraction(leaves[leaf][k]) for leaf in reached) for k in range(outputs)]
            if tolerance:
                noise = random.Random(str(reached))
                scores = [
                    score + Fraction(noise.uniform(-tolerance, tolerance) / 4) for score in scores
                ]
            classes.append(int(scores[0] >= 0) if outputs == 1 else scores.index(max(scores)))
        return np.array(classes)

    return Classifier(
        space,
        forest,
        tuple(range(max(2, outputs))),
        reference_predict,
        rounding_tolerance=tolerance,
    )


def _make_cells(rng, space):
    start, low, high = [0], [], []
    for feature, top in enumerate(space.domain.high):
        cuts = [value for value in range(1, int(top) + 1) if rng.random() < 0.8]
        absent = [np.nan] * int(space.domain.missing[feature])
        low += [-np.inf, *cuts, *absent]
        high += [*(cut - 1 for cut in cuts), np.inf, *absent]
        start.append(len(low))
    return Cells(np.array(start), np.array(low), np.array(high), space.integral)
