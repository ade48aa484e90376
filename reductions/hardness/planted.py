"""Seeded instances with a known answer. Each generator plants a solution and a matching bound."""

from dataclasses import dataclass
from itertools import combinations, product
from random import Random
from typing import Any

from . import checks, covers, formulas, knapsack
from .problem import Problem


@dataclass(frozen=True)
class Planted:
    problem: Problem[Any]
    answer: int | bool
    """The size of the optimum, the count, or the verdict."""
    arguments: tuple[Any, ...]
    """The source problem, as it was passed to its reduction."""


def vertex_cover(cliques: int, size: int = 3, density: float = 0.2, seed: int = 0) -> Planted:
    """Disjoint cliques, and random edges that never join two of one marked vertex per clique."""
    rng, n = Random(seed), checks.validate_size(cliques) * checks.validate_integer(size, "size", 2)
    label = rng.sample(range(n), n)
    edges = [
        (label[u], label[v])
        for u, v in combinations(range(n), 2)
        if u // size == v // size or ((u % size or v % size) and rng.random() < density)
    ]
    return Planted(covers.vertex_cover(n, edges), cliques * (size - 1), (n, edges))


def hitting_set(k: int, size: int = 3, extra: int | None = None, seed: int = 0) -> Planted:
    """`k` disjoint sets with a marked element each, and `extra` sets that hold a marked one."""
    n, sets = _generate_set_system(k, size, extra, Random(seed))
    return Planted(covers.hitting_set(n, sets), k, (n, sets))


def dominating_set(k: int, size: int = 3, extra: int | None = None, seed: int = 0) -> Planted:
    """A root over the elements of a planted hitting set, each over the sets that hold it."""
    n, sets = _generate_set_system(k, size, extra, Random(seed))
    root = n + len(sets)
    arcs = [(root, element) for element in range(n)]
    arcs += [(element, n + j) for j, members in enumerate(sets) for element in members]
    return Planted(covers.dominating_set(root + 1, arcs), k + 1, (root + 1, arcs))


def implicant_core(k: int, size: int = 2, outside: int = 3, seed: int = 0) -> Planted:
    """A last term of `k` blocks, every core of which meets each block."""
    rng, inside = (
        Random(seed),
        checks.validate_integer(k, "k", 1) * checks.validate_integer(size, "size", 1),
    )
    n = inside + checks.validate_size(outside)
    literal = [rng.choice([v, -v]) for v in rng.sample(range(1, n + 1), n)]
    last_term, core = literal[:inside], literal[:inside:size]
    others = [abs(v) for v in literal if v not in core]
    terms = [core + path for path in _generate_tree_paths(others, min(outside + 1, 6), rng)]
    counterexamples = [
        {-v if index // size == block else v for index, v in enumerate(last_term)}
        | {rng.choice([v, -v]) for v in literal[inside:]}
        for block in range(k)
    ]
    random_terms = (_generate_clause(n, k + 1, rng) for _ in range(2 * n))
    terms += [
        term
        for term in random_terms
        if not any(point.issuperset(term) for point in counterexamples)
    ]
    terms.append(last_term)
    return Planted(formulas.shortest_implicant_core(n, terms, k), k, (n, terms, k))


def tautology(n: int, holds: bool = True, seed: int = 0) -> Planted:
    """Random terms of three literals, with all paths of a tree, or false at one hidden point."""
    rng = Random(seed)
    terms = [
        _generate_clause(n, 3, rng) for _ in range(round(4.3 * checks.validate_integer(n, "n", 1)))
    ]
    if holds:
        terms += _generate_tree_paths(list(range(1, n + 1)), 6, rng)
    else:
        hidden = {rng.choice([v, -v]) for v in range(1, n + 1)}
        terms = [term for term in terms if not hidden.issuperset(term)]
    rng.shuffle(terms)
    return Planted(formulas.tautology(n, terms), holds, (n, terms))


def count_models(n: int, pivots: int, seed: int = 0) -> Planted:
    """Each of `pivots` variables equals the XOR of two earlier ones and a random bit."""
    rng = Random(seed)
    checks.validate_integer(pivots, "pivots", 0, max(0, checks.validate_size(n) - 2))
    label, clauses = rng.sample(range(1, n + 1), n), []
    for pivot in rng.sample(range(2, n), pivots):
        triple, parity = [label[v] for v in (pivot, *rng.sample(range(pivot), 2))], rng.randrange(2)
        clauses += [
            [sign * v for sign, v in zip(signs, triple, strict=True)]
            for signs in product((1, -1), repeat=3)
            if signs.count(-1) % 2 == parity
        ]
    return Planted(formulas.count_models(n, clauses), 2 ** (n - pivots), (n, clauses))


def count_knapsack(n: int, bits: int = 10, seed: int = 0) -> Planted:
    """Random sizes with an odd total, so that exactly half of the subsets fit into half of it."""
    rng, largest = Random(seed), 2 ** checks.validate_integer(bits, "bits", 1)
    sizes = [rng.randrange(largest) for _ in range(checks.validate_integer(n, "n", 1))]
    sizes[0] ^= 1 - sum(sizes) % 2
    capacity = sum(sizes) // 2
    return Planted(knapsack.count_knapsack(sizes, capacity), 2 ** (n - 1), (sizes, capacity))


def majority_circuit(n: int, depth: int, k: int, width: int = 12, seed: int = 0) -> Planted:
    """The AND of a gate that needs `k` inputs and a random circuit that accepts `k` of them.

    The network has `depth` layers, at least 2, and `width` random gates on each hidden one.
    """
    rng = Random(seed)
    checks.validate_integer(k, "k", 1, (checks.validate_integer(n, "n", 1) + 1) // 2)
    planted_inputs = rng.sample(range(n), 2 * k - 1)
    gates, level, ones = [planted_inputs], list(range(n)), set(planted_inputs[:k])
    for _ in range(checks.validate_integer(depth, "depth", 2) - 1):
        true_wires, start_index = [wire for wire in level if wire in ones], n + len(gates)
        for gate in range(start_index, start_index + checks.validate_integer(width, "width", 1)):
            wires = rng.choices(level, k=5)
            if gate % 2 or gate == start_index:  # these carry the planted input to the top
                wires[:3] = rng.choices(true_wires, k=3)
            gates.append(wires)
            ones |= {gate} if sum(wire in ones for wire in wires) > 2 else set()
        level = list(range(start_index, start_index + width))
    # The first gate has as many wires as the others together, so it is needed, with one of them.
    true_outputs = [wire for wire in level if wire in ones]
    gates.append([n] * len(true_outputs) + true_outputs)
    return Planted(covers.majority_circuit(n, gates, k), k, (n, gates, k))


def _generate_set_system(
    k: int, size: int, extra: int | None, rng: Random
) -> tuple[int, list[list[int]]]:
    n = checks.validate_integer(k, "k", 1) * checks.validate_integer(size, "size", 1)
    label = rng.sample(range(n), n)
    sets = [label[start_index : start_index + size] for start_index in range(0, n, size)]
    for _ in range(2 * n if extra is None else checks.validate_size(extra)):
        sets.append(sorted({label[size * rng.randrange(k)], *rng.sample(label, size - 1)}))
    rng.shuffle(sets)
    return n, sets


def _generate_clause(n: int, length: int, rng: Random) -> list[int]:
    return [rng.choice([v, -v]) for v in rng.sample(range(1, n + 1), min(length, n))]


def _generate_tree_paths(variables: list[int], depth: int, rng: Random) -> list[list[int]]:
    """Return the paths of a random decision tree: terms of which exactly one holds."""
    if not depth or not variables:
        return [[]]
    tested = rng.choice(variables)
    rest = [v for v in variables if v != tested]
    return [
        [v, *path] for v in (tested, -tested) for path in _generate_tree_paths(rest, depth - 1, rng)
    ]
