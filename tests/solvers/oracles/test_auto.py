"""What `auto` chooses, and that its portfolio is correct whichever back end decides."""

import itertools
import random

import numpy as np
import pytest
from helpers import agreement

import sufficit as sf
from sufficit.reductions import hardness
from sufficit.solvers.oracles import auto, portfolio


def generate_clauses(n, count, seed=0):
    rng = random.Random(seed)
    return [[rng.choice([v, -v]) for v in rng.sample(range(1, n + 1), 3)] for _ in range(count)]


def make_pigeonhole_problem(holes):
    homes = np.arange(1, holes * (holes + 1) + 1).reshape(holes + 1, holes)
    clashes = [pair for hole in (-homes.T).tolist() for pair in itertools.combinations(hole, 2)]
    return hardness.unsatisfiable(homes.size, homes.tolist() + clashes)


def test_large_vertex_cover_uses_milp_solver():
    planted = hardness.planted.vertex_cover(40, density=0.05)
    change = planted.problem.run()
    assert (change.status, change.size, change.solver) == ("optimal", planted.answer, "highs")


def test_random_clauses_use_sat_solver():
    check = hardness.unsatisfiable(90, generate_clauses(90, 500)).run()
    assert (check.status, check.proof) == ("holds", "exact")
    assert check.solver.startswith("sat")


@pytest.mark.parametrize("epsilon", [0, None])
def test_sat_solver_gets_a_time_slice_when_counting(epsilon):
    model = hardness.count_models(150, generate_clauses(150, 700)).model
    count = sf.Explainer(model).count(epsilon=epsilon)
    assert (count.status, count.value, count.solver) == ("exact", 0, "sat")


def test_secondary_backend_decides_when_primary_stalls():
    check = make_pigeonhole_problem(13).run()
    assert (check.status, check.solver, check.proof) == ("holds", "highs", "tolerance")


def test_dense_network_uses_branch_and_bound():
    rng = np.random.default_rng(0)
    model = sf.MLP([rng.integers(-3, 4, (30, 8)), rng.integers(-3, 4, (8, 1))], [[0] * 8, [0]])
    assert sf.Explainer(model).minimum_change([0, 1] * 15).solver == "search"


def test_portfolio_runs_on_small_dense_network_with_ties():
    rng = np.random.default_rng(59)
    widths = [rng.integers(35, 81), *rng.integers(3, 7, rng.integers(1, 3)), rng.choice([1, 1, 3])]
    weights = [rng.integers(-2, 3, shape) for shape in itertools.pairwise(widths)]
    model = sf.MLP(weights, [rng.integers(-2, 3, width) for width in widths[1:]])
    change = sf.Explainer(model).minimum_change(rng.integers(0, 2, widths[0]))
    assert (change.status, change.size) == ("optimal", 6)


def test_portfolio_stops_at_the_deadline():
    problem = hardness.unsatisfiable(600, generate_clauses(600, 2800))
    problem.run(time_limit=0.5)  # loads the routes
    check = problem.run(time_limit=0.5)
    assert check.status == "timeout" and check.seconds < 3


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("initial_slice", [0, 1])
def test_portfolio_agrees_with_brute_force(monkeypatch, seed, initial_slice):
    monkeypatch.setattr(auto, "_MAX_SEARCH_ONLY_FEATURES", 0)
    monkeypatch.setattr(auto, "is_boolean_circuit", lambda core: True)
    monkeypatch.setattr(auto, "_LARGE_LAYER_WEIGHT_COUNT", 10**6 if seed % 3 else 0)
    monkeypatch.setattr(portfolio, "_INITIAL_SLICE_SECONDS", initial_slice)
    monkeypatch.setattr(portfolio, "_FIRST_ROUND_SECONDS", 1e-4 if seed % 2 else 1)
    agreement.assert_solver_agrees("auto", "mlp", seed, max_features=5)
