import os
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_solver_agrees
from helpers.mixed_networks import make_random_question

import sufficit as sf
from sufficit.models.exact import to_fractions
from sufficit.models.features import FeatureSpace, Region, get_changed_mask
from sufficit.models.goal import Goal
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound import network_oracle
from sufficit.solvers.branch_and_bound.input_splitting import search as search_module
from sufficit.solvers.branch_and_bound.input_splitting import state
from sufficit.solvers.branch_and_bound.network_oracle import NetworkSearch
from sufficit.solvers.contract import Stop


def filter_solutions(network, question, points):
    near = question.goal.compute_margins(network.compute_scores(points)[0]) > -1e-6
    return [point for point in points[near] if question.goal.accepts(point)]


def compute_distance(point, anchor, weights):
    steps = np.abs(point - anchor)
    return np.abs(weights) @ np.where(
        np.isnan(steps) | (weights < 0), get_changed_mask(point, anchor), steps
    )


@pytest.mark.parametrize("pool", brute.POOLS)
@pytest.mark.parametrize("kind", ["perceptron", "mlp"])
def test_queries_agree_with_brute_force(kind, pool):
    for seed in range(12):
        assert_solver_agrees("search", kind, seed, 8 if seed else 12, pool)


@pytest.mark.parametrize("integer_weights", [False, True])
def test_mixed_features_agree_with_enumeration(integer_weights):
    for seed in range(250):
        network, question, points = make_random_question(seed, integer_weights=integer_weights)
        outcome = NetworkSearch(network).find(question, Deadline(20))
        if filter_solutions(network, question, points):
            assert outcome.stop is Stop.SOLVED, seed
            assert question.is_feasible(outcome.point) and question.goal.accepts(outcome.point), (
                seed
            )
        else:
            assert outcome.stop is Stop.INFEASIBLE, seed


@pytest.mark.parametrize("integer_weights", [False, True])
def test_real_features_miss_no_solution_on_grid(integer_weights):
    undecided = 0
    for seed in range(150):
        network, question, points = make_random_question(
            seed, real=True, integer_weights=integer_weights
        )
        outcome = NetworkSearch(network).find(question, Deadline(20))
        undecided += outcome.stop is Stop.LIMIT
        if outcome.stop is Stop.SOLVED:
            assert question.is_feasible(outcome.point) and question.goal.accepts(outcome.point), (
                seed
            )
        elif outcome.stop is Stop.INFEASIBLE:
            assert not filter_solutions(network, question, points), seed
    assert undecided <= 2


@pytest.mark.parametrize("real", [False, True])
def test_closest_minimizes_distance(real):
    for seed in range(150):
        network, question, points = make_random_question(seed, real=real)
        goal = question.goal
        scores = network.compute_scores(points)[0]
        solutions = points[goal.compute_margins(scores) > 1e-6]
        if not len(solutions):
            continue
        weights = np.random.default_rng(seed).choice([-1, 0.3, 1, 2], points.shape[1])
        weights = np.where(network.cells.integral, weights, np.abs(weights))
        distances = [compute_distance(point, question.anchor, weights) for point in solutions]
        start = solutions[np.argmax(distances)]
        outcome = NetworkSearch(network).closest(question, weights, start, Deadline(20))
        assert outcome.stop is Stop.SOLVED, seed
        assert question.is_feasible(outcome.point) and goal.accepts(outcome.point), seed
        assert compute_distance(outcome.point, question.anchor, weights) <= min(distances) * (
            1 + 1e-5
        ), seed


def build_real_question(weights, biases, low, high, rows, offsets, strict=False):
    """Build the question whether `rows @ outputs + offsets >= 0` at some point of a box."""
    network = sf.MLP(weights, biases).network
    rows, offsets = np.array(rows, float), np.array(offsets, float)

    def accepts(point):
        margins = to_fractions(rows) @ network.compute_exact_scores(point) + to_fractions(offsets)
        return bool((margins > 0 if strict else margins >= 0).all())

    goal = Goal(rows, offsets, np.full(len(rows), strict), np.array([0, len(rows)]), accepts)
    region = Region(np.array(low, float), np.array(high, float), np.zeros(len(low), bool))
    return network, Question(region, goal, region.low)


def find_point(network, question, seconds=20):
    return NetworkSearch(network).find(question, Deadline(seconds))


TIES = {
    "a corner": ([[[1], [2]]], [[-3]], [0, 0], [1, 1], [[1]], [0]),
    "dead neurons": ([[[1], [1]], [[1]]], [[-5], [0]], [0, 0], [1, 1], [[1]], [0]),
    "a ridge": ([[[1, -1], [-1, 1]], [[-1], [-1]]], [[0, 0], [0]], [0, 1], [3, 2], [[1]], [0]),
    "a kink": ([[[4, -4]], [[-1], [-1]]], [[-1, 1], [0]], [0], [0.7], [[1]], [0]),
    "two rows": ([[[1], [-1]]], [[0]], [0, 0.3], [1, 0.9], [[1], [-1]], [0, 0]),
    "an ignored feature": ([[[0], [1]]], [[-1]], [-1e9, 0], [1e9, 1], [[1]], [0]),
}


@pytest.mark.parametrize("tie", TIES)
def test_zero_maximum_margin_is_decided(tie):
    network, question = build_real_question(*TIES[tie])
    assert question.goal.accepts(find_point(network, question).point)
    assert find_point(*build_real_question(*TIES[tie], strict=True)).stop is Stop.INFEASIBLE


def test_unresolved_tie_is_not_reported_as_solution():
    # relu(t) - relu(-t) - t is 0 everywhere, but only boxes off the plane t = 0 show it.
    weights = [[[1, -1, 1], [-1, 1, -1], [1, -1, 1]], [[1], [-1], [-1]]]
    arguments = weights, [[0, 0, 9], [9]], [0, 0, 0], [1, 1, 1], [[1]], [0]
    outcome = find_point(*build_real_question(*arguments, strict=True), seconds=25)
    assert outcome.stop is not Stop.SOLVED


def test_decisive_solution_is_preferred_to_tie():
    # The output is 0 on most of the box, and positive only near one end.
    network, question = build_real_question([[[1]], [[1]]], [[-0.9], [0]], [0], [1], [[1]], [0])
    assert find_point(network, question).point[0] > 0.9


def build_deep_question(n, width, depth, offset_factor):
    """The goal exceeds the largest sampled output by `offset_factor` standard deviations."""
    rng = np.random.default_rng(0)
    widths = [n, *[width] * depth, 1]
    weights = [rng.normal(size=shape) * (2 / shape[0]) ** 0.5 for shape in pairwise(widths)]
    biases = [rng.normal(size=width) / 4 for width in widths[1:]]
    samples = sf.MLP(weights, biases).network.compute_scores(rng.uniform(-1, 1, (20_000, n)))[0]
    offset = -samples.max() - offset_factor * samples.std()
    return build_real_question(weights, biases, [-1] * n, [1] * n, [[1]], [offset])


@pytest.mark.parametrize(("offset_factor", "stop"), [(0, Stop.SOLVED), (1, Stop.INFEASIBLE)])
def test_work_stealing_uses_all_threads(monkeypatch, offset_factor, stop):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    monkeypatch.setattr(search_module, "_SLICE_WORK", 20_000)
    network, question = build_deep_question(3, 20, 4, offset_factor)
    search = search_module.InputSplittingSearch(network)
    search.start(question)
    assert search.advance(Deadline(20)).stop is stop
    assert len(search._active_workers) == 3


def test_stack_grows_and_memory_limit_is_undecided(monkeypatch):
    monkeypatch.setattr(state, "_INITIAL_CAPACITY", 2)
    network, question = build_deep_question(3, 20, 4, 1)
    assert find_point(network, question).stop is Stop.INFEASIBLE
    monkeypatch.setattr(search_module, "_MAX_STACK_BYTES", 1)
    search = search_module.InputSplittingSearch(network)
    search.start(question)
    assert search.advance(Deadline(20)).stop is Stop.LIMIT


def test_hard_question_stops_at_deadline():
    network, question = build_deep_question(60, 100, 4, 12)
    deadline = Deadline(0.3)
    assert NetworkSearch(network).find(replace(question, budget=30), deadline).stop is Stop.LIMIT
    assert deadline.elapsed < 2


def test_budget_on_many_features_agrees_with_enumeration():
    n, rng = 40, np.random.default_rng(0)
    flips = np.array([np.isin(range(n), selected) for selected in combinations(range(n + 2), 3)])
    for _ in range(10):
        widths = [n, 24, 12, 3]
        weights = [rng.normal(size=shape) for shape in pairwise(widths)]
        classifier = sf.MLP(weights, [rng.normal(size=w) for w in widths[1:]]).lower(
            FeatureSpace.create_boolean(range(n))
        )
        anchor = rng.integers(0, 2, n).astype(float)
        best = (classifier.core.compute_scores(np.abs(anchor - flips))[0] @ [1, -1, 0]).max()
        for offset_factor, stop in (-1e-6, Stop.SOLVED), (1e-6, Stop.INFEASIBLE):
            rows, offsets = np.array([[1.0, -1, 0]]), np.array([-best - offset_factor])
            goal = Goal(rows, offsets, np.zeros(1, bool), np.arange(2), None)
            question = Question(classifier.space.domain, goal, anchor, budget=3)
            assert find_point(classifier.core, question).stop is stop


def test_greedy_search_runs_first_after_slow_solutions(monkeypatch):
    monkeypatch.setattr(network_oracle, "_INITIAL_WORK", -1)
    network, question = build_real_question(
        [np.ones((9, 1))], [[0]], [0] * 9, [1] * 9, [[1]], [-2.5]
    )
    oracle = NetworkSearch(network)
    points = [oracle.find(question, Deadline(20)).point for _ in range(4)]
    assert all(map(question.goal.accepts, points))
    assert np.count_nonzero(points[-1]) == 3 < np.count_nonzero(points[0])
    oracle.reset()
    assert np.array_equal(oracle.find(question, Deadline(20)).point, points[0])
