import os
import time
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_solver_agrees
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points

import sufficit as sf
from sufficit.errors import UnsupportedError
from sufficit.models.features import FeatureSpace, Region
from sufficit.models.goal import Goal
from sufficit.models.question import Question
from sufficit.models.sensitivity import estimate_sensitivity
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound.attack import run_pgd_attack
from sufficit.solvers.branch_and_bound.relu_splitting import annealing as annealing_module
from sufficit.solvers.branch_and_bound.relu_splitting import deletion as deletion_module
from sufficit.solvers.branch_and_bound.relu_splitting import search as search_module
from sufficit.solvers.branch_and_bound.relu_splitting.deletion import find_minimal_reason
from sufficit.solvers.branch_and_bound.relu_splitting.distance import minimize_distance
from sufficit.solvers.branch_and_bound.relu_splitting.distance_columns import (
    DistanceColumns,
    DistanceLimit,
)
from sufficit.solvers.branch_and_bound.relu_splitting.search import ReluSplittingSearch
from sufficit.solvers.contract import Capability, Outcome, Stop
from sufficit.solvers.distance import compute_distance
from sufficit.solvers.oracle import Oracle, Proof


class ReluSplittingOracle(Oracle):
    """Branch and bound on ReLU phases. It resumes if given the same `Question` object."""

    name, proof = "search", Proof.EXACT

    def __init__(self, core):
        self._network = core
        self._search = None

    def find(self, question, deadline):
        search, self._search = self._search, None
        if search is None or search.question is not question:
            search = ReluSplittingSearch(self._network, question)
        outcome = search.advance(deadline)
        if outcome.stop is Stop.LIMIT:
            self._search = search
        return outcome


class ReluSplittingSolver(ReluSplittingOracle):
    """ReLU splitting as a solver for every query."""

    capabilities = frozenset({Capability.MODEL})

    def open_oracle(self, core):
        return ReluSplittingSolver(core)

    def blockers(self, question, deadline, *, fewest):
        return None if fewest else find_minimal_reason(self._network, question, deadline, self.find)


def build_random_mlp(seed, widths):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(a, b)) / a**0.5 for a, b in pairwise(widths)]
    return sf.MLP(weights, [rng.normal(size=width) / 4 for width in widths[1:]])


def build_boolean_case(seed, widths):
    classifier = build_random_mlp(seed, widths).lower(FeatureSpace.create_boolean(range(widths[0])))
    x = np.array(brute.generate_row(seed, widths[0]), float)
    goal = classifier.get_flip_goal(classifier.classify_point(x))
    return classifier.core, Question(classifier.space.domain, goal, x)


def build_threshold_question(network, low, high, level, sign=1, strict=False):
    """Is `sign` times the only output ever at least `level` on a box?"""

    def accepts(point):
        score = sign * network.compute_exact_scores(point)[0]
        return score > level if strict else score >= level

    parts = [[1.0 * sign]], [-1.0 * level], [strict], [0, 1]
    low, high = (np.full(network.n_columns, end, float) for end in (low, high))
    goal = Goal(*map(np.array, parts), accepts)
    return Question(Region(low, high, np.zeros(len(low), bool)), goal, low)


def decide_question(network, question):
    outcome = ReluSplittingOracle(network).find(question, Deadline(30))
    if outcome.stop is Stop.SOLVED:
        assert question.is_feasible(outcome.point) and question.goal.accepts(outcome.point)
    return outcome.stop


@pytest.mark.parametrize("pool", brute.POOLS)
def test_queries_agree_with_brute_force(pool):
    for seed in range(12):
        assert_solver_agrees(ReluSplittingSolver(None), "mlp", seed, 6, pool, check_options=False)


@pytest.mark.parametrize("integer_weights", [False, True])
@pytest.mark.parametrize("real", [False, True])
def test_mixed_features_agree_with_enumeration(real, integer_weights):
    attacked = solvable = 0
    for seed in range(250):
        network, question, points = make_random_question(
            seed, real=real, integer_weights=integer_weights
        )
        if question.budget is not None:
            continue
        margins = question.goal.compute_margins(network.compute_scores(points)[0])
        near = points[margins > -1e-6]
        exists, stop = any(map(question.goal.accepts, near)), decide_question(network, question)
        assert stop is not Stop.INFEASIBLE or not exists, seed
        assert stop is not Stop.LIMIT or (real and abs(margins.max()) < 1e-9), seed
        solvable += exists
        if (point := run_pgd_attack(network, question, Deadline())) is not None:
            assert question.is_feasible(point) and question.goal.accepts(point), seed
            assert stop is not Stop.INFEASIBLE, seed
            attacked += exists
    assert attacked >= 0.8 * solvable > 0


@pytest.mark.parametrize("small_stack", [False, True])
@pytest.mark.parametrize("hidden", [(40,), (24, 16), (16, 12, 12, 8)])
def test_maximum_output_is_found_and_proved(hidden, small_stack, monkeypatch):
    if small_stack:
        monkeypatch.setattr(search_module, "_SLICE_WORK", 100_000)
        monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    points = np.array(list(product([0.0, 1.0], repeat=13)))
    for seed in range(2 if small_stack else 10):
        network, _ = build_boolean_case(seed, (13, *hidden, 1))
        largest = network.compute_scores(points)[0].max()
        for gap, stop in (-1e-9, Stop.SOLVED), (1e-9, Stop.INFEASIBLE):
            search = ReluSplittingSearch(
                network, build_threshold_question(network, 0, 1, largest + gap)
            )
            search._capacity = 3 if small_stack else search._capacity
            assert search.advance(Deadline(60)).stop is stop, seed


@pytest.mark.parametrize("with_costs", [False, True])
def test_maximum_output_within_budget_is_found_and_proved(with_costs):
    points = np.array(list(product([0.0, 1.0], repeat=12)))
    for seed in range(30):
        rng = np.random.default_rng(seed)
        network, case = build_boolean_case(seed, (12, 10, 6, 1))
        costs = rng.integers(1, 5 if with_costs else 2, 12)
        limit = {"anchor": case.anchor, "budget": int(rng.integers(0, 9)), "costs": costs}
        affordable = points[(points != case.anchor) @ costs <= limit["budget"]]
        largest = network.compute_scores(affordable)[0].max()
        for gap, stop in (-1e-9, Stop.SOLVED), (1e-9, Stop.INFEASIBLE):
            question = replace(build_threshold_question(network, 0, 1, largest + gap), **limit)
            assert decide_question(network, question) is stop, seed


def test_real_inputs_agree_with_a_milp_solver():
    for seed in range(4):
        model = build_random_mlp(seed, (12, 10, 8, 1))
        low, high = -10.0, 10.0
        while high - low > 1e-4:
            level = (low + high) / 2
            reached = (
                decide_question(
                    model.network, build_threshold_question(model.network, -1, 1, level)
                )
                is Stop.SOLVED
            )
            low, high = (level, high) if reached else (low, level)
        assert (
            decide_question(
                model.network, build_threshold_question(model.network, -1, 1, high + 1e-4)
            )
            is Stop.INFEASIBLE
        )
        shifted = sf.MLP(model.weights, [*model.biases[:-1], model.biases[-1] - high - 1e-4])
        explainer = sf.Explainer(shifted, domains=dict.fromkeys(range(12), (-1.0, 1.0)))
        assert explainer.check_reason([0.0] * 12, [], solver="highs").status == "holds"


STEEP = [[[2e6, 1e6], [2e6, 2e6]], [[1], [-1]]], [[-1, -1], [0]]
SPIKE = [[[4096] * 3], [[1], [-2], [1]]], [[-1535, -1536, -1537], [0]]
RELU = [[[1]], [[1]]], [[0], [0]]


@pytest.mark.parametrize(
    ("model", "low", "high", "level", "sign", "stop"),
    [
        (STEEP, 0, 1, 0.5, -1, Stop.INFEASIBLE),
        (STEEP, -1, 1, 0.5, -1, Stop.SOLVED),
        (([[[1e6]], [[1]]], [[0], [0]]), 0, 4e-6, 3, 1, Stop.SOLVED),
        (([[[1e-10]], [[1]]], [[0], [0]]), 0, 1e10, 0.5, 1, Stop.SOLVED),
        (SPIKE, 0, 1, 0.5, 1, Stop.SOLVED),
        (SPIKE, 0, 1, 1.001, 1, Stop.INFEASIBLE),
        (RELU, -1, 1, 0, -1, Stop.SOLVED),
        (RELU, -1, 1, 1, 1, Stop.SOLVED),
        (RELU, 0.5, 0.5, 0.5, 1, Stop.SOLVED),
    ],
)
def test_badly_scaled_and_boundary_cases(model, low, high, level, sign, stop):
    network = sf.MLP(*model).network
    assert (
        decide_question(network, build_threshold_question(network, low, high, level, sign)) is stop
    )


@pytest.mark.parametrize(("level", "sign"), [(0, -1), (1, 1)])
def test_tie_on_real_inputs_is_undecided(level, sign):
    network = sf.MLP(*RELU).network
    search = ReluSplittingSearch(
        network, build_threshold_question(network, -1, 1, level, sign, strict=True)
    )
    assert search.advance(Deadline(30)).stop is Stop.LIMIT and search.finished


def test_repeated_question_resumes_search(monkeypatch):
    monkeypatch.setattr(search_module, "_SLICE_WORK", 1)
    network, _ = build_boolean_case(0, (10, 16, 8, 1))
    largest = network.compute_scores(np.array(list(product([0.0, 1.0], repeat=10))))[0].max()
    oracle, question = (
        ReluSplittingOracle(network),
        build_threshold_question(network, 0, 1, largest + 0.01),
    )
    stops = (oracle.find(question, Deadline(0)).stop for _ in range(100_000))
    assert next(stops) is Stop.LIMIT and Stop.INFEASIBLE in stops


def test_large_network_stops_at_deadline():
    network = build_random_mlp(0, (300, 250, 250, 250, 1)).network
    question = build_threshold_question(network, -1, 1, 40)
    ReluSplittingOracle(network).find(question, Deadline(0.5))
    start = time.perf_counter()
    assert ReluSplittingOracle(network).find(question, Deadline(0.5)).stop is Stop.LIMIT
    assert time.perf_counter() - start < 5


def test_unsupported_questions_are_rejected():
    network, question = build_boolean_case(0, (5, 4, 1))
    with pytest.raises(UnsupportedError, match="budget"):
        ReluSplittingSearch(network, replace(build_threshold_question(network, 0, 2, 1), budget=2))
    assert run_pgd_attack(network, replace(question, budget=2), Deadline()) is None
    with pytest.raises(UnsupportedError, match="finite"):
        ReluSplittingSearch(network, build_threshold_question(network, 0, np.inf, 1))
    wide = build_random_mlp(0, (3, 2500, 1)).network
    with pytest.raises(UnsupportedError, match="too many"):
        ReluSplittingSearch(wide, build_threshold_question(wide, -100, 100, 1))


def run_sequential_deletion(network, question):
    fixed_mask = question.region.free_mask.copy()
    for feature in np.argsort(estimate_sensitivity(network, question, Deadline()), kind="stable"):
        fixed_mask[feature] = False
        fixed_mask[feature] = (
            decide_question(network, question.fix_features(fixed_mask)) is Stop.SOLVED
        )
    return fixed_mask


@pytest.mark.parametrize("annealing", [True, False])
def test_annealing_matches_sequential_deletion(annealing, monkeypatch):
    def find_nothing(program, state, pool, column, restart_budget):
        pool.margins[:] = -1
        return restart_budget

    update_pool = annealing_module.update_pool if annealing else find_nothing
    monkeypatch.setattr(deletion_module, "update_pool", update_pool)
    for seed in range(6):
        network, question = build_boolean_case(seed, (40 if annealing else 14, 12, 8, 4))
        outcome = find_minimal_reason(
            network, question, Deadline(), ReluSplittingOracle(network).find
        )
        assert outcome.stop is Stop.SOLVED
        assert np.array_equal(outcome.fixed_mask, run_sequential_deletion(network, question)), seed


def test_unproved_features_stay_in_reason():
    network, question = build_boolean_case(1, (40, 12, 8, 4))

    def find_or_time_out(question, deadline):
        if question.region.free_mask.sum() > 5:
            return Outcome(Stop.LIMIT)
        return ReluSplittingOracle(network).find(question, deadline)

    outcome = find_minimal_reason(network, question, Deadline(), find_or_time_out)
    assert outcome.stop is Stop.LIMIT and outcome.fixed_mask.sum() == 35
    assert decide_question(network, question.fix_features(outcome.fixed_mask)) is Stop.INFEASIBLE
    outcome = find_minimal_reason(network, question, Deadline(0), find_or_time_out)
    assert outcome.stop is Stop.LIMIT and outcome.fixed_mask.all()


def test_timeout_returns_fallback_reason():
    """The first feature has the largest weight, and every proof that frees it times out."""
    weights = np.array([[-50.0]] + [[0.01]] * 39)
    network = sf.MLP([weights, [[1]]], [[0], [0]]).network
    question, find = build_threshold_question(network, 0, 1, 1), ReluSplittingOracle(network).find

    class CallLimitedDeadline(Deadline):
        expired = property(lambda self: len(questions) > 6)

    def find_or_time_out(question, deadline):
        questions.append(question)
        return Outcome(Stop.LIMIT) if question.region.free_mask[0] else find(question, deadline)

    questions = []
    outcome = find_minimal_reason(network, question, CallLimitedDeadline(), find_or_time_out)
    assert outcome.stop is Stop.LIMIT and outcome.fixed_mask[0] and outcome.fixed_mask.sum() < 10


def test_attack_is_deterministic_and_reaches_far_corner():
    network = sf.MLP([np.ones((200, 1)), [[1]]], [[0], [0]]).network
    question = build_threshold_question(network, 0, 1, 199.5)
    first, second = (run_pgd_attack(network, question, Deadline(), seed=3) for _ in range(2))
    assert first.sum() >= 199.5 and np.array_equal(first, second)


@pytest.mark.parametrize("real", [False, True])
def test_distance_minimization_agrees_with_enumeration(real):
    solved_count = 0
    for seed in range(250):
        network, question, points = make_random_question(seed, real=real)
        goal = question.goal
        region = replace(question.region, missing=np.isnan(question.anchor))
        question = replace(question, region=region, budget=None)
        points = np.vstack([question.anchor, enumerate_points(region)])
        margins = goal.compute_margins(network.compute_scores(points)[0])
        solutions = points[margins > 1e-6]
        if not len(solutions):
            continue
        weights = np.random.default_rng(seed).choice([-1, 0.3, 1, 2], points.shape[1])
        weights = np.where(network.cells.integral, weights, np.abs(weights))
        distances = [compute_distance(point, question.anchor, weights) for point in solutions]
        start = solutions[np.argmax(distances)]
        with suppress(UnsupportedError):
            outcome = minimize_distance(network, question, weights, start, Deadline(20))
            assert question.is_feasible(outcome.point) and question.goal.accepts(outcome.point)
            assert outcome.bound <= min(distances) * 1.0001, seed
            assert outcome.stop is Stop.SOLVED or (real and np.abs(margins).min() < 1e-9), seed
            solved_count += max(distances) > min(distances)
    assert solved_count > 30


def test_distance_bounds_contain_the_l1_ball():
    for seed in range(20):
        rng, network = np.random.default_rng(seed), build_random_mlp(seed, (6, 9, 7, 1)).network
        anchor, weights = rng.uniform(-1, 1, 6), rng.choice([0.5, 1, 4], 6)
        question = replace(build_threshold_question(network, -1, 1, 0), anchor=anchor)
        limit = DistanceLimit(weights, rng.uniform(0.1, 3))
        steps = rng.dirichlet(np.full(6, 0.3), 3000) * rng.choice([-1, 1], (3000, 6))
        values = np.clip(anchor + steps * limit.value / weights, -1, 1)
        bounds = DistanceColumns(network, question, limit).bound_neurons()
        for layer, (low, high) in zip(network.layers, bounds, strict=True):
            values = values @ layer.weights + layer.bias
            assert (low <= values).all() and (values <= high).all(), seed
            values = np.maximum(values, 0)
