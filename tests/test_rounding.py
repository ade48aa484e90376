"""Cases that a solver gets wrong if it omits one of its rounding allowances."""

import random
import zlib
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from helpers.query_checks import QueryCases
from helpers.random_forests import enumerate_points, make_random_classifier
from helpers.reference_models import build_rounding_model

import sufficit as sf
from sufficit.models.cells import Cells
from sufficit.models.classifier import Classifier
from sufficit.models.forest import Forest
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.conformance.oracles import check_oracle, random_question
from sufficit.solvers.contract import Stop
from sufficit.solvers.oracles.milp import MilpOracle
from sufficit.solvers.oracles.selection import OracleCache

SOLVERS = ["direct", "search", "highs", "sat"]
BIG, TINY = 2.0**53, 2.0**-30


@pytest.fixture(autouse=True)
def disable_heuristic(monkeypatch):
    """Makes every witness come from the MILP solver."""
    monkeypatch.setattr(MilpOracle, "_run_heuristic", lambda *_: None)


@pytest.mark.parametrize("solver", SOLVERS)
def test_reference_predict_decides_within_rounding_tolerance(solver):
    for seed in range(0, 90, 3) if solver == "direct" else range(12):  # every third is a perceptron
        questions = QueryCases(build_rounding_model(seed), seed)
        questions.check_minimum_change(solver)
        questions.check_minimal_reason(solver)
        if solver != "highs":
            questions.check_count(solver)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("sign", [1, -1])
def test_small_terms_that_a_float_sum_loses_still_count(solver, sign):
    for weights in ([BIG, 1, 1, 1, -BIG], [1, 1, BIG, 1, -BIG], [BIG, -BIG, 1, 1, 1]):
        model = sf.Perceptron([sign * weight for weight in weights], -sign * 2.5)
        explainer, ones = sf.Explainer(model, solver=solver), [1] * 5
        fixed = {i: 1 for i, weight in enumerate(weights) if weight != 1}
        counting = {
            "target": int(sign > 0),
            "epsilon": 0,
            "solver": solver.replace("highs", "auto"),
        }
        assert (explainer.count(**counting).value, explainer.count(fixed, **counting).value) == (
            10,
            1,
        )
        assert explainer.minimum_change(ones, frozen=fixed).size == 1
        assert explainer.minimum_change([i in fixed for i in range(5)], frozen=fixed).size == 3


@pytest.mark.parametrize("solver", SOLVERS)
def test_many_terms_below_a_solvers_tolerance_add_up(solver):
    explainer = sf.Explainer(sf.Perceptron([1] + [1e-6] * 60, -1.0000595), solver=solver)
    assert explainer.check_reason([0] * 61, []).status == "fails"


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_ensemble_uses_exact_sum_and_charges_each_feature_once(solver):
    for seed in range(40):
        classifier, rng = make_random_classifier(seed, max_features=3), random.Random(seed)
        domain, oracle = classifier.space.domain, OracleCache(classifier.core).get(solver)
        points = enumerate_points(domain)
        for label in set(classes := classifier.reference_predict(points)):
            question = Question(domain, classifier.get_target_goal(label), rng.choice(points))
            min_cost = min(map(question.compute_cost, points[classes == label]))
            assert oracle.find(replace(question, budget=min_cost), Deadline()).stop is Stop.SOLVED


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_a_small_leaf_that_a_float_sum_loses_still_counts(solver):
    cells = Cells(np.array([0, 2]), np.array([0.0, 1]), np.array([0.0, 1]), np.array([True]))
    forest = Forest(
        cells=cells,
        roots=np.array([~0, ~1, ~2, 0]),
        feature=np.array([0]),
        edge_start=np.array([0, 1]),
        edges=np.array([1]),
        children=np.array([[~3, ~4]]),
        leaf_values=np.array([[BIG], [1], [-BIG], [-2], [-1]]),
        base=np.zeros(1),
    )
    space = sf.Explainer(sf.Perceptron([1], 0)).space
    classifier = Classifier(space, forest, (0, 1), lambda points: points[:, 0].astype(int))
    question = Question(space.domain, classifier.get_target_goal(1), np.zeros(1))
    assert OracleCache(forest).get(solver).find(question, Deadline()).stop is Stop.SOLVED


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_a_neuron_whose_rounding_passes_a_power_of_two(solver):
    weights = [[0.5 - TINY], [0.25 + 2**-8 - TINY], [0.5 - 2**-8 - TINY]]
    model = sf.MLP([weights, [[1]]], [[2 * TINY - 0.25], [-0.9]])
    assert sf.Explainer(model, solver=solver).minimum_change([0, 0, 0]).size == 3


@pytest.mark.parametrize("solver", SOLVERS[1:])
def test_a_weight_too_small_for_a_float_decides_a_tie(solver):
    tiny_weight = Fraction(1, 10**400)
    model = sf.MLP([[[tiny_weight], [0]], [[1]]], [[0], [-tiny_weight]])
    assert sf.Explainer(model, solver=solver).minimum_change([0, 0]).features == (0,)


@pytest.mark.parametrize("solver", SOLVERS)
def test_accepts_decides_within_rounding_tolerance_on_integer_and_missing_features(solver):
    """Within the tolerance, `accepts` is a hash of the leaves or of the first layer's output."""
    for seed in range(40):
        core, question = random_question(seed)
        goal = replace(question.goal, rounding_tolerance=0.55, grid=0.0)

        def accepts(point, core=core, goal=goal):
            margin = goal.compute_margins(core.compute_scores(point[None])[0])[0]
            if abs(margin) > 0.5:
                return bool(margin > 0)
            if isinstance(core, Forest):
                return zlib.crc32(core.find_leaves(point[None]).tobytes()) % 5 == 0
            terms = core.encode_points(point[None]).T * core.layers[0].weights
            return zlib.crc32((terms + 0.0).tobytes()) % 5 == 0

        question = replace(question, goal=replace(goal, accepts=accepts))
        with suppress(sf.UnsupportedError):
            check_oracle(OracleCache(core).get(solver), question, f"seed {seed}")
