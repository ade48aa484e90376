"""Answers by enumeration, from the numbers alone. Nothing here imports sufficit."""

import random
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import product

POOLS = {
    "small": [-2, -1, -1, 0, 0, 1, 1, 2, 3],
    "tenths": [0.1, 0.2, 0.3, -0.1, -0.2, -0.3, 0.1 + 0.2, 0.0],
    "thirds": [Fraction(n, 3) for n in range(-3, 4)],
    "scales": [s * 10.0**e for s in (1, -1) for e in (-9, -5, 0, 0, 4, 9)],
    "normal": None,
}
KINDS = ("diagram", "perceptron", "mlp")


@dataclass
class ModelSpec:
    """A model's constructor name and arguments, and its truth table."""

    constructor: str
    arguments: tuple
    n: int

    def build(self, package):
        return getattr(package, self.constructor)(*self.arguments)

    def evaluate(self, x):
        if self.constructor == "DecisionDiagram":
            _, nodes, node = self.arguments
            while not isinstance(node, bool):
                node = nodes[node][1 + x[nodes[node][0]]]
            return int(node)
        values = self.compute_scores(x)
        return int(values[0] >= 0) if len(values) == 1 else values.index(max(values))

    def compute_scores(self, x):
        values = list(x)
        for depth, (weights, biases) in enumerate(self._layers):
            if depth:
                values = [max(v, 0) for v in values]
            values = [
                b + sum(v * row[j] for v, row in zip(values, weights, strict=True) if v)
                for j, b in enumerate(biases)
            ]
        return values

    @cached_property
    def _layers(self):
        weights, biases = self.arguments
        if self.constructor == "Perceptron":
            weights, biases = [[[w] for w in weights]], [[biases]]
        return [
            ([[Fraction(w) for w in row] for row in matrix], [Fraction(b) for b in vector])
            for matrix, vector in zip(weights, biases, strict=True)
        ]

    @cached_property
    def truth_table(self):
        return {x: self.evaluate(x) for x in product((0, 1), repeat=self.n)}


def generate_spec(seed, kind, max_features=8, pool=None):
    rng = random.Random(f"{kind}{seed}")
    n = rng.randint(1, max_features)
    if kind == "diagram":
        return ModelSpec("DecisionDiagram", _generate_diagram(rng, n), n)
    values = pool if isinstance(pool, list) else POOLS[pool or rng.choice(list(POOLS))]

    def draw(count):
        return [rng.choice(values) if values else rng.gauss(0, 1) for _ in range(count)]

    if kind == "perceptron":
        return ModelSpec("Perceptron", (draw(n), draw(1)[0]), n)
    hidden = [rng.randint(1, 5) for _ in range(rng.randint(0, 3))]
    widths = [n, *hidden, rng.choice([1, 1, 1, 2, 3])]
    weights = [[draw(b) for _ in range(a)] for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return ModelSpec("MLP", (weights, [draw(width) for width in widths[1:]]), n)


def _generate_diagram(rng, n):
    nodes, reads = {}, {True: frozenset(), False: frozenset()}
    root = rng.choice([True, False])
    for name in (f"n{i}" for i in range(rng.randint(0, 4 * n))):
        feature = rng.randrange(n)
        allowed = [child for child, below in reads.items() if feature not in below]
        low, high = rng.sample(allowed[-4:], 2)
        nodes[name], reads[name] = (feature, low, high), reads[low] | reads[high] | {feature}
        root = max(root, name, key=lambda node: len(reads[node]))
    return n, nodes, root


def generate_row(seed, n):
    rng = random.Random(seed)
    return tuple(rng.randint(0, 1) for _ in range(n))


def filter_minimal_sets(sets):
    kept = []
    for candidate in sorted(set(sets), key=len):
        if not any(smaller <= candidate for smaller in kept):
            kept.append(candidate)
    return set(kept)


def enumerate_minimal_changes(table, x, target=None):
    """`table` maps every row of any finite domain to its class."""
    return filter_minimal_sets(
        frozenset(i for i, (a, b) in enumerate(zip(x, z, strict=True)) if a != b)
        for z, label in table.items()
        if (label != table[x] if target is None else label == target)
    )


def enumerate_minimal_reasons(table, x):
    changes = enumerate_minimal_changes(table, x)
    subsets = (
        frozenset(i for i, kept in enumerate(mask) if kept)
        for mask in product((0, 1), repeat=len(x))
    )
    return filter_minimal_sets(s for s in subsets if all(s & change for change in changes))
