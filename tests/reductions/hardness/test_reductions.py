"""Each reduction against brute force on its source problem."""

import random
from itertools import combinations, product

import pytest

import sufficit as sf
from sufficit.reductions import hardness

seeds = pytest.mark.parametrize("seed", range(25))


def enumerate_subsets(items):
    return (set(c) for size in range(len(items) + 1) for c in combinations(items, size))


def enumerate_assignments(n):
    return [set(signs) for signs in product(*([v, -v] for v in range(1, n + 1)))]


def generate_formula(rng, n, max_count):
    choices = [v for v in range(-n, n + 1) if v]
    lengths = rng.choices([0, 1, 2, 3], [1, 10, 20, 10], k=rng.randint(0, max_count))
    return [rng.choices(choices, k=length if n else 0) for length in lengths]


def assert_smallest(actual, is_solution, n):
    assert is_solution(actual)
    assert len(actual) == len(next(filter(is_solution, enumerate_subsets(range(n)))))


def generate_pairs(rng, n):
    return [(rng.randrange(n), rng.randrange(n)) for _ in range(rng.randint(0, 2 * n))]


@seeds
def test_vertex_cover(seed):
    rng, n = random.Random(seed), seed % 9
    edges = generate_pairs(rng, n)
    cover = hardness.vertex_cover(n, edges).solve()
    assert_smallest(cover, lambda s: all(u in s or v in s for u, v in edges), n)


@seeds
def test_hitting_set(seed):
    rng, n = random.Random(seed), seed % 8
    sets = [rng.choices(range(n), k=rng.randint(1, 3)) for _ in range(rng.randint(0, n))]
    assert_smallest(hardness.hitting_set(n, sets).solve(), lambda s: all(s & {*a} for a in sets), n)


@seeds
def test_dominating_set(seed):
    rng, n = random.Random(seed), seed % 9
    arcs = [sorted(arc) if seed % 3 else arc for arc in generate_pairs(rng, n)]
    selected = hardness.dominating_set(n, arcs).solve()
    assert_smallest(selected, lambda s: len(s | {v for u, v in arcs if u in s}) == n, n)


@seeds
def test_shortest_implicant_core(seed):
    rng, n = random.Random(seed), seed % 6
    last = [rng.choice([v, -v]) for v in rng.sample(range(1, n + 1), min(n, 3))]
    terms = [*generate_formula(rng, n, 6), last + last[:1]]

    def implies(core):
        return all(any({*t} <= a for t in terms) for a in enumerate_assignments(n) if core <= a)

    fewest = len(next(filter(implies, enumerate_subsets(last))))
    for k in range(5):
        core = hardness.shortest_implicant_core(n, terms, k).solve()
        assert (core is None) == (k < fewest)
        assert core is None or (implies(core) and len(core) <= k and core <= {*last})


@seeds
def test_formulas(seed):
    rng, n = random.Random(seed), seed % 6
    groups = generate_formula(rng, n, 12)
    models = sum(all({*clause} & a for clause in groups) for a in enumerate_assignments(n))
    always = all(any({*term} <= a for term in groups) for a in enumerate_assignments(n))
    assert hardness.unsatisfiable(n, groups).solve() is (models == 0)
    assert hardness.tautology(n, groups).solve() is always
    assert hardness.count_models(n, groups).solve() == models


@seeds
def test_knapsack_both_ways(seed):
    rng, n = random.Random(seed), seed % 8
    scale = rng.choice([1, 10**30])
    sizes, capacity = [rng.randint(0, 9 * scale) for _ in range(n)], rng.randint(-2, 20) * scale
    fitting = sum(sum(sizes[i] for i in s) <= capacity for s in enumerate_subsets(range(n)))
    assert hardness.count_knapsack(sizes, capacity).solve() == fitting

    model = sf.Perceptron([rng.choice([-1, 0.1, 0.2, -0.3, 0, 2]) for _ in range(n)], 0)
    knapsack = hardness.as_knapsack(model, [rng.choice([0, 1, None, None]) for _ in range(n)])
    for packed in enumerate_subsets(range(len(knapsack.sizes))):
        fits = sum(knapsack.sizes[i] for i in packed) <= knapsack.capacity
        assert model.predict(knapsack.decode(packed)) == fits


@seeds
def test_majority_circuit(seed):
    rng, n = random.Random(seed), 1 + seed % 6
    gates = [rng.choices(range(n + j), k=rng.randint(0, 5)) for j in range(rng.randint(1, 6))]

    def accepts(ones):
        values = [i in ones for i in range(n)]
        for gate in gates:
            values.append(2 * sum(values[wire] for wire in gate) > len(gate))
        return values[-1]

    for k in range(n + 2):
        actual = hardness.majority_circuit(n, gates, k).solve()
        assert (actual is not None) == any(map(accepts, combinations(range(n), k)))
        assert actual is None or (len(actual) == k and accepts(actual))


@seeds
def test_circuits_keep_their_truth_table(seed):
    rng, n = random.Random(seed), 1 + seed % 4
    circuit, gates = hardness.Circuit(n), []
    for wires in range(n, n + rng.randint(0, 8)):
        inputs = [rng.choice([1, -1]) * rng.randint(1, wires) for _ in range(rng.randint(0, 4))]
        gates.append((rng.randint(-1, len(inputs) + 1), inputs))
        circuit.at_least(*gates[-1])
    output = rng.choice([1, -1]) * rng.choice([1, n + len(gates), n + len(gates)])
    network = circuit.network(output)
    for x in product((0, 1), repeat=n):
        values = [None, *x]
        for threshold, inputs in [*gates, (1, [output])]:
            values.append(sum(values[w] if w > 0 else 1 - values[-w] for w in inputs) >= threshold)
        assert network.predict(x) == values[-1]


@pytest.mark.parametrize("seed", range(5))
def test_planted_answers(seed):
    planted = hardness.planted
    for made in (
        planted.vertex_cover(4, seed=seed),
        planted.hitting_set(4, seed=seed),
        planted.dominating_set(3, seed=seed),
    ):
        assert len(made.problem.solve()) == made.answer
    for made in (
        planted.tautology(8, seed=seed),
        planted.tautology(8, holds=False, seed=seed),
        planted.count_models(9, 4, seed=seed),
        planted.count_knapsack(20, seed=seed),
    ):
        assert made.problem.solve() == made.answer
    for made, reduction in (
        (planted.implicant_core(2, outside=2, seed=seed), hardness.shortest_implicant_core),
        (planted.majority_circuit(10, 4, 3, seed=seed), hardness.majority_circuit),
    ):
        assert len(made.problem.solve()) == made.answer
        assert reduction(*made.arguments[:2], made.answer - 1).solve() is None


def test_decode_takes_the_explainers_own_results():
    problem = hardness.vertex_cover(3, [(0, 1), (1, 2)])
    assert problem.decode(sf.Explainer(problem.model).minimum_change(problem.instance)) == {1}
    problem = hardness.count_models(3, [[1, -2], [2, 3]])
    assert problem.decode(sf.Explainer(problem.model).count(problem.partial)) == 4
    problem = hardness.shortest_implicant_core(3, [[-3], [1, 2]], 2)
    assert problem.decode(sf.Explainer(problem.model).minimum_reason(problem.instance)) == {1, 2}


def test_approximate_count_is_not_decoded_as_exact():
    problem = hardness.planted.count_knapsack(60, bits=50).problem
    with pytest.raises(sf.InputError, match="epsilon=0"):
        problem.decode(sf.Explainer(problem.model).count(epsilon=0.5, solver="direct:fptas"))


def test_solve_raises_when_time_runs_out():
    with pytest.raises(sf.TimeLimitError):
        hardness.planted.hitting_set(30, size=5).problem.solve(time_limit=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hardness.vertex_cover(2, [(0, 2)]), "from 0 to 1"),
        (lambda: hardness.vertex_cover(3, [(0, 1, 2)]), "two vertices"),
        (lambda: hardness.hitting_set(2, [[0], []]), "set 1 is empty"),
        (lambda: hardness.tautology(2, [[0]]), "literal 0"),
        (lambda: hardness.tautology("2", [[1]]), "n must be a whole number"),
        (lambda: hardness.count_models(2, [[3]]), "from -2 to 2"),
        (lambda: hardness.shortest_implicant_core(2, [[1, -1]], 1), "negation"),
        (lambda: hardness.count_knapsack([1.5], 2), "whole number"),
        (lambda: hardness.majority_circuit(2, [[2]], 1), "from 0 to 1"),
    ],
)
def test_bad_problems(call, cause):
    with pytest.raises(sf.InputError, match=cause):
        call()
