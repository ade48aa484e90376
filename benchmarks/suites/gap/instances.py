"""Seeded instances: random ones, which are hard where planted ones are not, and trained models."""

import warnings
from functools import cache, lru_cache
from itertools import combinations
from random import Random
from typing import Any

import numpy as np

from ....models.native.diagram import DecisionDiagram
from ....models.native.mlp import MLP, Perceptron
from ....reductions import hardness
from ....runtime.arrays import Ints
from ..direct import make_layered_diagram, make_random_perceptron
from .scaling import ScalingCase

QUERIES = {"MCR": "minimum_change", "MSR": "minimum_reason", "CSR": "check_reason", "CC": "count"}


def make_query_case(query: str, model: Any, row: Ints, size: int | None = None) -> ScalingCase:
    """CSR is asked of every other feature, and CC exactly and with nothing fixed."""
    if query == "CC":
        return ScalingCase(model, "count", options={"epsilon": 0}, size=size)
    arguments = (row, range(0, len(row), 2)) if query == "CSR" else (row,)
    return ScalingCase(model, QUERIES[query], arguments, size=size)


def make_vertex_cover(n: int, seed: int) -> ScalingCase:
    edges = Random(seed).sample(list(combinations(range(n), 2)), 4 * n)
    return ScalingCase.from_problem(hardness.vertex_cover(n, edges))


def make_planted_cover(n: int, seed: int) -> ScalingCase:
    planted = hardness.planted.vertex_cover(n // 3, density=min(0.5, 12 / n), seed=seed)
    return ScalingCase.from_problem(planted.problem, planted.answer)


def make_hitting_set(n: int, seed: int) -> ScalingCase:
    rng = Random(seed)
    return _make_tree_case(hardness.hitting_set(n, [rng.sample(range(n), 3) for _ in range(3 * n)]))


def make_planted_hitting_set(n: int, seed: int) -> ScalingCase:
    planted = hardness.planted.hitting_set(n // 3, seed=seed)
    return _make_tree_case(planted.problem, planted.answer)


def make_dominating_set(n: int, seed: int) -> ScalingCase:
    rng = Random(seed)
    arcs = [(tail, head) for head in range(n) for tail in rng.sample(range(head), min(head, 4))]
    return _make_tree_case(hardness.dominating_set(n, arcs))


def _make_tree_case(problem: hardness.Problem[Any], known: Any = None) -> ScalingCase:
    assert isinstance(problem.model, DecisionDiagram)
    size = len(problem.model.nodes)
    return ScalingCase(problem.model, problem.query, (problem.instance,), size=size, known=known)


def make_implicant_core(n: int, seed: int) -> ScalingCase:
    """Each of the last term's `n` literals switches on a share of a random DNF on `n` others."""
    rng = Random(seed)
    terms = [
        [rng.randint(1, n), *term] for term in _sample_clauses(range(n + 1, 2 * n + 1), 12 * n, rng)
    ]
    problem = hardness.shortest_implicant_core(2 * n, [*terms, list(range(1, n + 1))], n // 4)
    return ScalingCase(
        problem.model, problem.query, (problem.instance, problem.k), size=problem.model.n_features
    )


def make_tautology(n: int, seed: int) -> ScalingCase:
    """Just past the threshold, where nearly all are tautologies and proofs are longest."""
    return ScalingCase.from_problem(
        hardness.tautology(n, _sample_clauses(range(1, n + 1), 9 * n // 2, Random(seed)))
    )


def make_model_counting(n: int, seed: int, ratio: float = 3) -> ScalingCase:
    """With `ratio` clauses per variable. Near 4.3 there are few models, if any."""
    clauses = _sample_clauses(range(1, n + 1), round(ratio * n), Random(seed))
    return ScalingCase.from_problem(hardness.count_models(n, clauses))


def _sample_clauses(variables: range, count: int, rng: Random) -> list[list[int]]:
    return [[rng.choice([v, -v]) for v in rng.sample(variables, 3)] for _ in range(count)]


def make_knapsack(n: int, seed: int, bits: int | None = None) -> ScalingCase:
    rng = Random(seed)
    sizes = [rng.getrandbits(bits or n) for _ in range(n)]
    return ScalingCase.from_problem(hardness.count_knapsack(sizes, 2 * sum(sizes) // 5))


def make_majority_network(n: int, layers: int, gates: int, seed: int) -> MLP:
    """Hidden gates of five random wires each, spread evenly over the layers, and one on top."""
    rng, circuit, level = Random(seed), hardness.Circuit(n), list(range(1, n + 1))
    for _ in range(layers - 1):
        level = [circuit.majority(rng.sample(level, 5)) for _ in range(gates // (layers - 1))]
    return circuit.network(circuit.majority(level))


def make_minimum_weight_input(n: int, seed: int, layers: int = 3) -> ScalingCase:
    return make_query_case("MCR", make_majority_network(n, layers, 72, seed), np.zeros(n, np.int64))


def make_large_case(query: str, shape: str, size: int, seed: int) -> ScalingCase:
    return make_query_case(query, *_make_large_model(shape, size, seed))


@lru_cache(maxsize=7)  # one shape's sizes, which take longer to build than to query
def _make_large_model(shape: str, size: int, seed: int) -> tuple[Any, Ints]:
    rng = np.random.default_rng(seed)
    widths = {"wide": 100, "deep": 2}
    model = (
        make_layered_diagram(size, widths[shape], rng)
        if shape in widths
        else make_random_perceptron(size, rng)
    )
    return model, rng.integers(0, 2, model.n_features)


def make_trained_case(query: str, kind: str, step: int, seed: int) -> ScalingCase:
    """The step is the most leaves of a tree, and else the number of features."""
    if kind == "diagram":
        tree, row = fit_parity_model(kind, 256, step, seed)
        return make_query_case(query, tree, row, int(tree.tree_.node_count - tree.tree_.n_leaves))
    return make_query_case(query, *fit_parity_model(kind, step, (16, 8), seed))


@cache
def fit_parity_model(kind: str, n: int, shape: Any, seed: int) -> tuple[Any, Ints]:
    """Return a model that tells odd digits from even by `n` bits, and a row it has not seen."""
    from sklearn.datasets import load_digits
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.tree import DecisionTreeClassifier

    pixels, digits = load_digits(return_X_y=True)
    bits = np.hstack([pixels > level for level in (7, 3, 11, 0)]).astype(np.int64)
    varying_first = np.argsort(-bits.var(axis=0).reshape(4, -1), axis=1, kind="stable")
    bits = bits[:, (varying_first + 64 * np.arange(4)[:, None]).ravel()[:n]]
    order = np.random.default_rng(seed).permutation(len(bits))
    if kind == "diagram":
        model = DecisionTreeClassifier(max_leaf_nodes=shape, random_state=seed)
    elif kind == "perceptron":
        model = LogisticRegression()
    else:
        model = MLPClassifier(shape, max_iter=60, learning_rate_init=0.005, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(bits[order[1:]], digits[order[1:]] % 2), bits[order[0]]


def make_threshold_function(query: str, kind: str, n: int, seed: int) -> ScalingCase:
    """One threshold function with small whole weights, written as any of the three model types."""
    rng = np.random.default_rng(seed)
    parts, row = rng.integers(-1, 2, (n, 8)), rng.integers(0, 2, n)
    weights = parts.sum(axis=1)
    bias = -int(weights.sum()) // 2
    model: Any
    if kind == "perceptron":
        model = Perceptron(weights, bias)
    elif kind == "diagram":
        model = _build_partial_sum_diagram(weights.tolist(), bias)
    else:  # relu(s) - relu(-s) is s
        model = MLP([np.hstack([parts, -parts]), [[1]] * 8 + [[-1]] * 8], [[0] * 16, [bias]])
    return make_query_case(query, model, row)


def _build_partial_sum_diagram(weights: list[int], bias: int) -> DecisionDiagram:
    """The ordered diagram with a node for each sum so far that leaves the class open."""
    min_value, max_value = (
        np.cumsum([0, *f(weights[::-1], 0)])[::-1] for f in (np.minimum, np.maximum)
    )

    def get_child(level: int, total: int) -> Any:
        is_open = total + min_value[level] < 0 <= total + max_value[level]
        return (level, total) if is_open else bool(total + min_value[level] >= 0)

    nodes: dict[Any, Any] = {}
    pending = [root := get_child(0, bias)]
    while pending:
        if not isinstance(name := pending.pop(), bool) and name not in nodes:
            level, total = name
            nodes[name] = (
                level,
                get_child(level + 1, total),
                get_child(level + 1, total + weights[level]),
            )
            pending += nodes[name][1:]
    return DecisionDiagram(len(weights), nodes, root)
