import itertools
import math
import time

import numpy as np
import pytest
from scipy.optimize import minimize

import sufficit as sf
from sufficit.reductions.sparse_regression.thresholding import project_to_sparse_set
from sufficit.solvers.contract import Capability, Outcome, Stop

KINDS = [
    "local", "correlated", "duplicate", "constant", "few", "box", "edge", "exact", "tiny", "real",
]  # fmt: skip


def make_problem(kind, d, seed, k):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    m = max(1, d // 2) if kind == "few" else 120
    x = rng.choice([-1.0, 1.0], d)
    z = np.where(rng.random((m, d)) < 0.27, -x, x)
    if kind == "correlated":
        z = np.where(rng.random((m, d)) < 0.1, -1, 1) * rng.choice([-1.0, 1.0], (m, 1))
    if kind == "duplicate":
        z[:, d // 2 :] = z[:, : d - d // 2] * rng.choice([-1, 1], d - d // 2)
    if kind == "constant":
        z[:, ::3], z[:, -1] = 1, 0
    if kind == "real":
        z, x = rng.normal(size=(m, d)) * 10.0 ** rng.uniform(-1, 1, d), rng.normal(size=d)
        x[1::3] = 0
    truth = rng.normal(size=d) * (1.5 if kind == "box" else 0.2)
    y = z @ truth + 0.2 * z[:, 0] * z[:, -1] + 0.05 * rng.normal(size=m)
    fx = rng.uniform(-1, 1) * np.abs(x).max()
    if kind == "edge":
        fx = min(k, d) - rng.choice([0, 0.3])
    if kind == "exact":
        y, fx = 0.5 * z[:, 0] - 0.25 * z[:, -1], 0.5 * x[0] - 0.25 * x[-1]
    return (z, y * 1e-5, x, fx * 1e-5) if kind == "tiny" else (z, y, x, fx)


def solve_on_face(z, y, x, fx, pinned):
    """Least squares with the anchor, where `pinned` has each weight's bound, or 0 if free."""
    w, free = np.array(pinned, float), np.array(pinned) == 0
    if x[free].any():
        w[free] = x[free] * (fx - w @ x) / (x[free] @ x[free])
        basis = np.linalg.svd(x[free][None])[2][1:].T
    else:
        basis = np.eye(free.sum())
    left, sizes, right = np.linalg.svd(z[:, free] @ basis, full_matrices=False)
    rank = sizes > 1e-9
    w[free] += basis @ right[rank].T @ (left[:, rank].T @ (y - z @ w) / sizes[rank])
    return (np.mean((z @ w - y) ** 2) if abs(w @ x - fx) < 1e-11 else math.inf), w


def enumerate_optimum(z, y, x, fx, k):
    k, best = min(k, len(x)), math.inf
    supports = [list(s) for s in itertools.combinations(range(len(x)), k)]
    unboxed = [(*solve_on_face(z[:, s], y, x[s], fx, [0] * k), s) for s in supports]
    for bound, w, s in sorted(unboxed, key=lambda entry: entry[0]):
        if bound >= best:
            break
        faces = itertools.product([0, -1, 1], repeat=k) if np.abs(w).max() > 1 else [[0] * k]
        for error, w in (solve_on_face(z[:, s], y, x[s], fx, face) for face in faces):
            if np.abs(w).max() <= 1 + 1e-12:
                best = min(best, error)
    return best


def assert_valid(result, z, y, x, fx, k):
    assert np.count_nonzero(result.weights) == len(result.features) <= k
    assert np.abs(result.weights).max() <= 1
    assert abs(result.weights @ x - fx) <= 1e-9
    assert result.fidelity == pytest.approx(np.mean((z @ result.weights - y) ** 2))
    assert 0 <= result.lower_bound <= result.fidelity


def assert_optimal(result, optimum, y):
    assert result.status == "optimal"
    assert result.fidelity == pytest.approx(optimum, rel=1e-6, abs=1e-10 * np.mean(y**2))


@pytest.mark.parametrize("kind", KINDS)
def test_search_equals_enumeration(kind):
    for seed, (d, k) in enumerate([(1, 1), (4, 9), (9, 1), (14, 2), (12, 3), (8, 4), (6, 5)]):
        arguments = make_problem(kind, d, seed, k)
        result = sf.sparse_fit(*arguments, k)
        assert_valid(result, *arguments, k)
        assert_optimal(result, enumerate_optimum(*arguments, k), arguments[1])


@pytest.mark.parametrize("kind", KINDS)
def test_mip_equals_enumeration(kind):
    for seed, (d, k) in enumerate([(3, 3), (7, 1), (7, 3)]):
        arguments = make_problem(kind, d, seed, k)
        result = sf.sparse_fit(*arguments, k, method="mip")
        assert result.solver == "highs"
        assert_valid(result, *arguments, k)
        assert_optimal(result, enumerate_optimum(*arguments, k), arguments[1])


@pytest.mark.parametrize("kind", ["local", "correlated", "duplicate"])
def test_mip_finds_what_its_heuristic_misses(kind, monkeypatch):
    monkeypatch.setattr(
        "sufficit.reductions.sparse_regression.mip._run_swap_search",
        lambda fit, *_: np.arange(fit.k),
    )
    for d in 8, 18:  # without and with presolve
        arguments = make_problem(kind, d, 5, 3)
        assert_optimal(
            sf.sparse_fit(*arguments, 3, method="mip"),
            enumerate_optimum(*arguments, 3),
            arguments[1],
        )


def test_quadratic_solver_agrees():
    pytest.importorskip("pyscipopt")
    arguments = make_problem("local", 10, 0, 3)
    result = sf.sparse_fit(*arguments, 3, solver="pyomo:scip_direct")
    assert result.method == "mip"
    assert_optimal(result, enumerate_optimum(*arguments, 3), arguments[1])


def test_worked_example():
    z = np.array(list(itertools.product([-1, 1], repeat=3)))
    arguments = z, z @ [0.5, 0.3, 0.2], [1, 1, 1], 1.0, 2
    for method, status in ("search", "optimal"), ("mip", "optimal"), ("iht", "feasible"):
        result = sf.sparse_fit(*arguments, method=method)
        assert (result.status, result.features) == (status, (0, 1))
        assert result.weights == pytest.approx([0.6, 0.4, 0])
        assert result.fidelity == pytest.approx(0.06)
    relaxed = sf.sparse_fit(*arguments, method="convex")
    assert relaxed.weights == pytest.approx([0.5, 0.3, 0.2])
    assert relaxed.status == "relaxed" and not relaxed.is_sparse and "not 2-sparse" in str(relaxed)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_approximations_bracket_the_optimum(kind):
    arguments = make_problem(kind, 12, 1, 3)
    best, greedy, relaxed = (
        sf.sparse_fit(*arguments, 3, method=m) for m in ("auto", "iht", "convex")
    )
    assert_valid(greedy, *arguments, 3)
    assert_valid(relaxed, *arguments, 12)
    assert np.abs(relaxed.weights).sum() <= 3 + 1e-9
    assert relaxed.fidelity - 1e-10 <= best.fidelity <= greedy.fidelity + 1e-10


@pytest.mark.parametrize("kind", ["box", "local", "few", "duplicate", "real"])
def test_relaxation_matches_scipy(kind):
    z, y, x, fx = make_problem(kind, 10, 2, 2)
    split = np.hstack([np.eye(10), -np.eye(10)])
    rules = [
        {"type": "eq", "fun": lambda v: x @ split @ v - fx},
        {"type": "ineq", "fun": lambda v: 2 - v.sum()},
    ]
    reference = minimize(
        lambda v: np.mean((z @ split @ v - y) ** 2),
        np.zeros(20), bounds=[(0, 1)] * 20, constraints=rules, method="SLSQP", tol=1e-12,
    )  # fmt: skip
    result = sf.sparse_fit(z, y, x, fx, 2, method="convex")
    assert result.fidelity == pytest.approx(reference.fun, rel=1e-5, abs=1e-8)


def test_projection_is_exact():
    assert project_to_sparse_set(np.array([-4.0, 1, 1]), 1.0, 2) == pytest.approx([0, 0.5, 0.5])
    rng = np.random.default_rng(0)
    for _ in range(40):
        u, k = rng.normal(size=5) * 2, int(rng.integers(1, 4))
        total = rng.uniform(-k, k)
        nearest = project_to_sparse_set(u, total, k)
        assert nearest.sum() == pytest.approx(total)
        assert np.mean((nearest - u) ** 2) == pytest.approx(
            enumerate_optimum(np.eye(5), u, np.ones(5), total, k)
        )


@pytest.mark.parametrize("method", ["search", "mip"])
def test_timeout_keeps_valid_bounds(method):
    arguments = make_problem("correlated", 150, 0, 10)
    sf.sparse_fit(*make_problem("local", 20, 0, 3), 3, method=method)
    start = time.perf_counter()
    result = sf.sparse_fit(*arguments, 10, method=method, time_limit=0.3)
    assert time.perf_counter() - start < 4
    assert result.status == "timeout" and result.lower_bound < result.fidelity
    assert_valid(result, *arguments, 10)


def test_bound_of_an_interrupted_search_holds(monkeypatch):
    monkeypatch.setattr("sufficit.solvers.branch_and_bound.best_subset.search._SLICE_WORK", 1)
    for kind in "local", "box", "correlated":
        arguments = make_problem(kind, 25, 3, 5)
        stopped, done = sf.sparse_fit(*arguments, 5, time_limit=0), sf.sparse_fit(*arguments, 5)
        assert (stopped.status, done.status) == ("timeout", "optimal")
        assert stopped.lower_bound <= done.fidelity <= stopped.fidelity


def test_solver_limit_gives_timeout_status():
    class Idle:
        name, capabilities = "idle", frozenset({Capability.MILP})

        def solve_milp(self, milp, *, seconds, start=None):
            return Outcome(Stop.LIMIT)

    assert sf.sparse_fit(*make_problem("local", 8, 0, 3), 3, solver=Idle()).status == "timeout"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must"),
        ({"k": 1.5}, "k must"),
        ({"fx": 2.5}, "scale the outputs"),
        ({"fx": math.nan}, "fx must be finite"),
        ({"y": [1.0]}, "y needs 2"),
        ({"Z": [1.0, 2.0]}, "one row per sample"),
        ({"Z": [[1e200] * 3] * 2}, "too large"),
        ({"Z": np.ones((2, 5000)), "x": np.ones(5000)}, "limit of 4096"),
        ({"x": [1, 2, 3], "method": "iht"}, "needs an x of -1 and"),
        ({"method": "lasso"}, "unknown method"),
        ({"method": "iht", "solver": "highs"}, "only method 'mip'"),
        ({"solver": "sat"}, "highs"),
        ({"time_limit": -1}, "time_limit"),
    ],
)
def test_bad_input_raises_input_error(change, message):
    arguments = {"Z": [[1, 1, -1], [1, -1, 1]], "y": [0.5, 0], "x": [1, 1, 1], "fx": 0.5, "k": 2}
    with pytest.raises(sf.InputError, match=message):
        sf.sparse_fit(**arguments | change)


def test_gram_matrix_is_accumulated_in_blocks(monkeypatch):
    Z = np.random.default_rng(0).choice([-1.0, 1.0], (50, 6))
    arguments = Z, Z @ np.linspace(0, 0.3, 6), np.ones(6), 0.9, 3
    whole = sf.sparse_fit(*arguments)
    monkeypatch.setattr("sufficit.reductions.sparse_regression.samples._BLOCK_CELLS", 40)
    assert np.allclose(sf.sparse_fit(*arguments).weights, whole.weights)
    late = sf.sparse_fit(*arguments, time_limit=0)
    assert (late.status, late.lower_bound) == ("timeout", 0)
    assert late.weights.sum() == pytest.approx(0.9) and np.count_nonzero(late.weights) <= 3
