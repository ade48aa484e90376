"""The batched searches against enumeration, MILP optima and hidden counterexamples."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question
from helpers.operator_graphs import (
    add_random_dense,
    build_nonlinear_graph,
    build_residual_cnn,
    create_core,
    create_question,
    sample_box,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from sufficit.bounds.batched.device_graph import DeviceGraph
from sufficit.bounds.batched.reduction import Reduction
from sufficit.bounds.batched.specialization import Specialization
from sufficit.errors import UnsupportedError
from sufficit.models.graph.builder import GraphBuilder, SymbolicTensor
from sufficit.models.graph.network import GraphNetwork
from sufficit.models.graph.nonlinearities import Product, Relu
from sufficit.models.graph.smooth import Sigmoid, Tanh
from sufficit.runtime import progress
from sufficit.runtime.clock import Deadline
from sufficit.runtime.tensors import Backend
from sufficit.solvers.branch_and_bound.batched.attack import ascend_margins, scale_to_box
from sufficit.solvers.branch_and_bound.batched.disjuncts import Disjuncts
from sufficit.solvers.branch_and_bound.batched.neuron_search import NeuronSearch
from sufficit.solvers.branch_and_bound.batched.oracle import BatchedOracle
from sufficit.solvers.contract import Stop
from sufficit.solvers.oracles.selection import open_oracle

SEEDS = st.integers(0, 2**32)
DIRECTION = np.array([[1.0, -1.0, 0.0]])
GRAPH_BUILDERS = {
    "relu": build_residual_cnn,
    "max_pool": lambda rng: build_residual_cnn(rng, has_max_pool=True),
    "tanh": lambda rng: build_residual_cnn(rng, activation=Tanh()),
    "nonlinear": lambda rng: build_nonlinear_graph(rng, 20),
}


def create_extreme_question(graph, rng, radius, excess):
    """Ask for the best margin that PGD finds, plus `excess` times its gain over the center."""
    center = rng.normal(size=graph.input_count)
    box = center - radius, center + radius
    disjuncts = Disjuncts.from_goal(create_question(graph, *box, DIRECTION, [-1e3]).goal)
    starts, targets = rng.random((len(center), 32)), np.zeros(32, int)
    positions, _ = ascend_margins(graph, Backend(), box, disjuncts, targets, starts, 40, Deadline())
    best = (graph.compute_scores(scale_to_box(positions, box).T) @ DIRECTION[0]).max()
    gain = best - graph.compute_scores(center[None])[0] @ DIRECTION[0]
    return create_question(graph, *box, DIRECTION, [-best - excess * gain])


def run_neuron_search(graph, backend, question, batch_count):
    with backend.guard_computation():
        region = question.region
        reduction = Reduction(DeviceGraph(graph, backend), region.low, region.high, Deadline(), 2)
        search = NeuronSearch(reduction, Disjuncts.from_goal(question.goal), Deadline())
        for _ in range(batch_count):
            if search.stack:
                search.expand_batch(Deadline())
    return search


@pytest.mark.parametrize("kind", GRAPH_BUILDERS)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=SEEDS, radius=st.sampled_from([0.03, 0.1]))
def test_branching_never_prunes_hidden_counterexample(backend, kind, seed, radius):
    rng = np.random.default_rng(seed)
    graph = GRAPH_BUILDERS[kind](rng)
    question = create_extreme_question(graph, rng, radius, excess=-1e-9)
    assert not run_neuron_search(graph, backend, question, 8).is_proved


@pytest.mark.parametrize(
    ("kind", "radius", "excess"),
    [("relu", 0.15, 0.03), ("max_pool", 0.05, 0.05), ("tanh", 0.05, 0.05), ("nonlinear", 0.1, 0.1)],
)
def test_branching_proves_what_root_bound_cannot(backend, kind, radius, excess):
    rng = np.random.default_rng(0)
    graph = GRAPH_BUILDERS[kind](rng)
    search = run_neuron_search(
        graph, backend, create_extreme_question(graph, rng, radius, excess), 40
    )
    assert search.is_proved
    assert search.stack.pushed_count > 0


@pytest.mark.parametrize("has_max_pool", [False, True])
@pytest.mark.parametrize(("excess", "expected"), [(-0.01, Stop.SOLVED), (0.1, Stop.INFEASIBLE)])
def test_oracle_agrees_with_milp_on_reduced_program(backend, has_max_pool, excess, expected):
    rng = np.random.default_rng(2)
    graph = build_residual_cnn(rng, has_max_pool=has_max_pool)
    core, question = create_core(graph), create_extreme_question(graph, rng, 0.05, excess)
    for oracle in (BatchedOracle(core, backend), open_oracle(core, "highs")):
        outcome = oracle.find(question, Deadline(60))
        assert outcome.stop is expected
        assert outcome.point is None or question.goal.accepts(outcome.point)


def test_milp_solver_rejects_smooth_operators():
    core = create_core(build_nonlinear_graph(np.random.default_rng(0), 3))
    with pytest.raises(UnsupportedError, match="not piecewise linear"):
        open_oracle(core, "highs")


def test_conjunction_is_refuted_by_multipliers(backend):
    rng = np.random.default_rng(3)
    graph = build_residual_cnn(rng)
    center = rng.normal(size=graph.input_count)
    score = graph.compute_scores(center[None])[0, 0]
    weights, offsets = [[1, 0, 0], [-3, 0, 0]], [-score - 0.005, 3 * score - 0.015]
    question = create_question(graph, center - 0.02, center + 0.02, weights, offsets, [0, 2])
    assert run_neuron_search(graph, backend, question, 10).is_proved


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=SEEDS, budget=st.none() | st.integers(0, 4), rank=st.integers(0, 3))
def test_integer_inputs_with_budget_match_enumeration(backend, seed, budget, rank):
    rng = np.random.default_rng(seed)
    graph = build_nonlinear_graph(rng, 4)
    points = np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=4)))
    threshold = np.sort(graph.compute_scores(points) @ DIRECTION[0])[-1 - rank] + 1e-9
    question = create_question(graph, -np.ones(4), np.ones(4), DIRECTION, [-threshold])
    question = replace(
        question, anchor=rng.choice(points), budget=budget, costs=rng.integers(1, 3, 4)
    )
    core = GraphNetwork.from_graph(graph, np.ones(4, bool))
    outcome = BatchedOracle(core, backend).find(question, Deadline(60))
    solutions = [p.tolist() for p in points if question.is_feasible(p) and question.goal.accepts(p)]
    assert outcome.stop is (Stop.SOLVED if solutions else Stop.INFEASIBLE)
    assert outcome.point is None or outcome.point.tolist() in solutions


@pytest.mark.parametrize("is_real", [False, True])
def test_categories_bins_and_missing_values_match_enumeration(is_real):
    for seed in range(10 if is_real else 30):
        network, question, points = make_random_question(seed, real=is_real)
        outcome = BatchedOracle(network).find(question, Deadline(0.2 if is_real else 60))
        has_solution = any(map(question.goal.accepts, points))
        if outcome.point is not None:
            assert question.is_feasible(outcome.point)
            assert question.goal.accepts(outcome.point)
        elif not (is_real and outcome.stop is Stop.LIMIT):  # some goals tie at the optimum
            assert (outcome.stop, has_solution) == (Stop.INFEASIBLE, False), seed


def build_mostly_constant_graph(rng):
    """Input 0 passes through few neurons, and the other inputs through many."""
    builder = GraphBuilder(6)
    ids = builder.inputs.ids
    narrow = builder.add_nonlinearity(
        Relu(), add_random_dense(builder, rng, SymbolicTensor(ids[:2]), 4)
    )
    wide = builder.add_nonlinearity(
        Relu(), add_random_dense(builder, rng, SymbolicTensor(ids[1:]), 99)
    )
    product = builder.add_nonlinearity(Product(), narrow, add_random_dense(builder, rng, wide, 4))
    return builder.build(
        builder.add_nonlinearity(Sigmoid(), add_random_dense(builder, rng, product, 3))
    )


@pytest.mark.parametrize("feasible_index", [-1, 7])
def test_find_any_searches_many_boxes_together(backend, feasible_index):
    rng = np.random.default_rng(4)
    graph, questions = build_mostly_constant_graph(rng), []
    for index, low in enumerate(rng.normal(size=(20, 6))):
        high = np.nextafter(low + 3 * np.eye(6)[0], np.inf)
        best = (graph.compute_scores(np.linspace(low, high, 3000)) @ DIRECTION[0]).max()
        offset = -best + (1e-4 if index == feasible_index else -1e-3)
        questions.append(create_question(graph, low, high, DIRECTION, [offset]))
    boxes = np.array([low, high])[..., None]
    assert Specialization.from_graph(DeviceGraph(graph, backend), high > low + 1, boxes, Deadline())
    index, outcome = BatchedOracle(create_core(graph), backend).find_any(questions, Deadline(60))
    assert index == feasible_index
    assert outcome.stop is (Stop.INFEASIBLE if feasible_index < 0 else Stop.SOLVED)


def test_reason_on_image_is_sufficient_and_minimal():
    rng = np.random.default_rng(5)
    graph = build_residual_cnn(rng)
    core, question = create_core(graph), create_extreme_question(graph, rng, 0.05, excess=-0.6)
    reason = BatchedOracle(core).blockers(question, Deadline(120), fewest=False)
    assert reason.stop is Stop.SOLVED
    assert 0 < reason.fixed_mask.sum() < graph.input_count / 2
    milp = open_oracle(core, "highs")
    for freed in [None, *np.flatnonzero(reason.fixed_mask)]:
        mask = reason.fixed_mask & (np.arange(graph.input_count) != freed)
        region = question.region.fix_features(mask, question.anchor)
        outcome = milp.find(replace(question, region=region), Deadline(60))
        assert outcome.stop is (Stop.INFEASIBLE if freed is None else Stop.SOLVED)


def test_tie_in_unsplittable_box_is_not_a_proof():
    graph, low = build_residual_cnn(np.random.default_rng(8)), np.ones(36)
    score = graph.compute_scores(low[None])[0] @ DIRECTION[0]
    question = create_question(graph, low, low + 1e-14, DIRECTION, [-score - 1e-13])
    question = replace(question, goal=replace(question.goal, accepts=lambda point: False))
    assert BatchedOracle(create_core(graph)).find(question, Deadline(0.5)).stop is Stop.LIMIT


def test_guess_changes_few_features():
    rng = np.random.default_rng(7)
    graph = build_residual_cnn(rng, side=12)
    question = create_extreme_question(graph, rng, 1.0, excess=-0.8)
    point = BatchedOracle(create_core(graph)).guess(question)
    assert question.goal.accepts(point)
    assert question.compute_cost(point) < graph.input_count / 5


def test_timeout_reports_progress_and_proves_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_REPORT_SECONDS", 0.0)
    rng = np.random.default_rng(6)
    graph, reports = build_residual_cnn(rng, side=12), []
    question = create_extreme_question(graph, rng, 1.0, excess=0.2)
    assert not any(
        map(question.goal.accepts, sample_box(rng, question.region.low, question.region.high))
    )
    with progress.listen_to_progress(reports.append):
        outcome = BatchedOracle(create_core(graph)).find(question, Deadline(1.5))
    assert outcome.stop is Stop.LIMIT
    assert reports[0].open_node_count > 0
    assert reports[0].margin_bound > 0
    assert reports[0].remaining_seconds < 1.5
