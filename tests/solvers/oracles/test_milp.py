import threading
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_solver_agrees

import sufficit as sf
from sufficit.encoder.cnf import network as cnf_network
from sufficit.encoder.milp import network as milp_network
from sufficit.encoder.milp.encoding import ObjectiveKind
from sufficit.models.features import Region
from sufficit.models.goal import Goal
from sufficit.models.network import Network
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.conformance.oracles import check_oracle, random_question
from sufficit.solvers.contract import Stop
from sufficit.solvers.highs_adapter import Highs
from sufficit.solvers.oracles.milp import MilpOracle


@pytest.fixture
def disable_heuristic(monkeypatch):
    """Makes every witness come from the solver."""
    monkeypatch.setattr(MilpOracle, "_run_heuristic", lambda *_: None)


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_brute_force(kind, seed):
    assert_solver_agrees("highs", kind, seed, max_features=12 if seed < 3 else 7)


@pytest.mark.parametrize("pool", ["scales", "tenths"])
@pytest.mark.parametrize("kind", ["perceptron", "mlp"])
@pytest.mark.parametrize("seed", range(10, 18))
def test_ties_and_extreme_weights(pool, kind, seed, disable_heuristic):
    assert_solver_agrees("highs", kind, seed, max_features=7, pool=pool)


@pytest.mark.parametrize(
    ("name", "library"), [("highs", "highspy"), ("scip", "pyscipopt"), ("gurobi", "gurobipy")]
)
def test_pyomo_solvers_agree(name, library, disable_heuristic):
    pytest.importorskip(library)
    for kind in brute.KINDS:
        for seed in range(3):
            assert_solver_agrees(f"pyomo:{name}", kind, seed, max_features=5)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_cells_missing_values_costs_and_closest_points(first, request):
    if first:
        request.getfixturevalue("disable_heuristic")
    for seed in range(first, first + 50):
        core, question = random_question(seed)
        check_oracle(MilpOracle(core, Highs()), question, f"seed {seed}")


@pytest.mark.parametrize("costs", [(100001, 100000), (10**9 + 1, 10**9), (2, 1)])
@pytest.mark.parametrize("presolve", ["on", "off"])
def test_nearly_equal_costs(costs, presolve, disable_heuristic):
    explainer = sf.Explainer(sf.Perceptron([1, 1], -0.5), solver=Highs(presolve=presolve))
    assert explainer.minimum_change([0, 0], costs=costs).features == (1,)
    assert explainer.minimum_change([0, 0], costs=costs[::-1]).features == (0,)


def make_oracle_and_question(model, low, high, *disjuncts, strict=False, integral=False):
    """Each alternative `(sign, bound)` asks for `sign * y >= sign * bound`."""
    low, high = np.array([low, high], float)
    network = Network.from_layers(model.network.layers, np.full(len(low), integral))

    def accepts(point):
        margins = [s * (network.compute_exact_scores(point)[0] - Fraction(b)) for s, b in disjuncts]
        return max(margins) > 0 if strict else max(margins) >= 0

    signs, bounds = np.array(disjuncts, float).T
    rows = np.arange(len(signs) + 1)
    goal = Goal(signs[:, None], -signs * bounds, np.full(len(signs), strict), rows, accepts)
    question = Question(Region(low, high, np.zeros(len(low), bool)), goal, low)
    return MilpOracle(network, Highs()), question


def make_relu_network(weights, biases, outputs):
    return sf.MLP([weights, [[weight] for weight in outputs]], [biases, [0]])


BIG = make_relu_network([[2e6, 1e6], [2e6, 2e6]], [-1, -1], [1, -1])
SPIKE = make_relu_network([[4096] * 3], [-1535, -1536, -1537], [1, -2, 1])
RELU, ABS = make_relu_network([[1]], [0], [1]), make_relu_network([[1, -1]], [0, 0], [1, 1])


@pytest.mark.parametrize(
    ("model", "low", "high", "alternatives", "exists"),
    [
        (BIG, [0, 0], [1, 1], [(-1, -0.5)], False),
        (BIG, [-1, -1], [1, 1], [(-1, -0.5)], True),
        (make_relu_network([[1e6]], [0], [1]), [0], [4e-6], [(1, 3)], True),
        (make_relu_network([[1e-10]], [0], [1]), [0], [1e10], [(1, 0.5)], True),
        (SPIKE, [0], [1], [(1, 0.5)], True),
        (SPIKE, [0], [1], [(1, 1.5)], False),
        (RELU, [-1], [1], [(-1, 0)], True),
        (RELU, [-1], [1], [(1, 1)], True),
        (ABS, [-1], [1], [(1, 2), (-1, -1)], False),
        (ABS, [-1], [1], [(1, 2), (-1, 0.25)], True),
    ],
)
def test_real_inputs_at_the_edge_of_the_tolerance(
    model, low, high, alternatives, exists, disable_heuristic
):
    oracle, question = make_oracle_and_question(model, low, high, *alternatives)
    outcome = oracle.find(question, Deadline(30))
    assert outcome.stop is (Stop.SOLVED if exists else Stop.INFEASIBLE)
    assert not exists or (
        question.is_feasible(outcome.point) and question.goal.accepts(outcome.point)
    )


@pytest.mark.parametrize("alternative", [(-1, 0), (1, 1)])
def test_a_tie_does_not_meet_a_strict_goal(alternative):
    oracle, question = make_oracle_and_question(RELU, [-1], [1], alternative, strict=True)
    assert oracle.find(question, Deadline(30)).point is None


@pytest.mark.parametrize("integral", [False, True])
def test_closest_lands_on_the_boundary_of_a_wide_range(integral):
    model = sf.Perceptron([1, 3], 0)
    oracle, question = make_oracle_and_question(
        model, [0, 0], [1e9, 1e9], (1, 3e8), strict=True, integral=integral
    )
    outcome = oracle.closest(
        replace(question, budget=1), np.ones(2), np.array([1e9, 0]), Deadline()
    )
    assert outcome.stop is Stop.SOLVED
    assert outcome.point[0] == 0 and 1e8 < outcome.point[1] <= 1e8 + 1


def test_an_unbounded_feature_is_refused():
    oracle, question = make_oracle_and_question(RELU, [0], [np.inf], (1, 1e6))
    with pytest.raises(sf.UnsupportedError):
        oracle.find(question, Deadline(30))


def test_a_vertex_cover_network_needs_no_binary_but_the_vertices():
    n = 9
    weights = -np.eye(n) - np.roll(np.eye(n), 1, axis=0)
    explainer = sf.Explainer(make_relu_network(weights, np.ones(n), -np.ones(n)), solver="highs")
    classifier = explainer.classifier
    question = Question(classifier.space.domain, classifier.get_flip_goal(0), np.zeros(n))
    encoding = (
        MilpOracle(classifier.core, Highs()).make_encoder(question).encode([0], ObjectiveKind.COST)
    )
    assert encoding.build_program(ObjectiveKind.COST).integral.sum() == n
    assert explainer.minimum_change([0] * n).size == 5


@pytest.mark.parametrize("solver", ["highs", "pyomo:highs"])
def test_timeout_keeps_deadline_and_bounds(solver):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in [(200, 80), (80, 80), (80, 1)]]
    explainer = sf.Explainer(sf.MLP(weights, [np.zeros(80), np.zeros(80), [3000]]), solver=solver)
    change = explainer.minimum_change([0] * 200, time_limit=1)
    assert change.status == "timeout" and change.seconds < 2
    assert 1 <= change.lower_bound <= (change.size or 200)


@pytest.mark.parametrize("gap", [1e-30, 5e-324])
def test_the_closest_change_is_found_when_moves_differ_vastly_in_size(gap):
    from sklearn.ensemble import HistGradientBoostingClassifier

    data = np.array([[-2 * gap], [2 * gap], [np.nan]] * 2)
    model = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=1)
    explainer = sf.Explainer(model.fit(data, [0, 1, 1] * 2), data)
    actual, expected = (explainer.minimum_change([0.0], solver=s) for s in ("highs", "search"))
    assert (actual.status, actual.instance) == ("optimal", expected.instance)


@pytest.mark.parametrize("solver", ["highs", "sat"])
def test_encoding_of_a_large_network_is_abandoned_at_the_deadline(solver, monkeypatch):
    release = threading.Event()
    for module in (milp_network, cnf_network):
        monkeypatch.setattr(module, "compute_neuron_bounds", lambda *_: release.wait(30))
    model = sf.MLP([np.ones((700, 500)), np.ones((500, 1))], [np.zeros(500), [1]])
    check = sf.Explainer(model, solver=solver).check_reason([0] * 700, [], time_limit=0.3)
    release.set()
    assert check.status == "timeout" and check.seconds < 10
