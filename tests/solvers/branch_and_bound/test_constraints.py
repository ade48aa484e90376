"""The searches must enforce constraints on finite domains exactly, with no outer search."""

import math
import random
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.neural_network import MLPClassifier

import sufficit as sf
from sufficit.models.constraints.expressions import Constant, Variable, build_operation
from sufficit.models.constraints.feasible_set import DerivedColumn, FeasibleSet
from sufficit.models.constraints.formulas import Comparison, Conjunction, Disjunction
from sufficit.models.constraints.steps import StepSizes
from sufficit.models.metric import Metric, StepFunction
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound.forest.oracle import ForestSearch
from sufficit.solvers.branch_and_bound.network_oracle import NetworkSearch
from sufficit.solvers.contract import Stop
from sufficit.solvers.distance import compute_distance


def make_feasible_set(rng, domain, anchor):
    """Return random formulas, steps, and possibly a derived last feature, on integer features."""
    n = len(anchor)

    def make_variable(feature_count):
        feature = rng.randrange(feature_count)
        if domain.missing[feature] or not domain.low[feature] >= 0 or rng.random() < 0.7:
            return Variable(feature, True, rng.choice([4, 8]))
        table = [rng.randint(0, 2) for _ in range(int(domain.high[feature]) + 1)]
        return Variable(feature, True, table=np.array(table, float))

    def make_formula(depth):
        if depth and rng.random() < 0.4:
            junction = rng.choice([Conjunction, Disjunction, Disjunction])
            return junction(tuple(make_formula(depth - 1) for _ in range(rng.randint(2, 3))))
        term = build_operation("*", Constant(rng.choice([1.0, -2.0, 0.1])), make_variable(n))
        left = build_operation(rng.choice("+-"), make_variable(n), term)
        sides = rng.sample([left, Constant(float(rng.randint(-1, 3)))], 2)
        return Comparison(*sides, strict=rng.random() < 0.5)

    derived, steps = (), None
    if n > 1 and rng.random() < 0.6:
        expression = build_operation(rng.choice("+-*/"), make_variable(n - 1), make_variable(n - 1))
        derived = (DerivedColumn(n - 1, expression),)
    if rng.random() < 0.4:
        sizes = {rng.randrange(n - len(derived)): Fraction(rng.randint(2, 3))}
        steps = StepSizes.from_fractions(sizes, np.full(n, 8), anchor)
    return FeasibleSet(tuple(make_formula(2) for _ in range(rng.randint(0, 2))), derived, steps)


def make_metric(rng, anchor, constraints, has_transforms):
    weights = np.array([rng.choice([1, 1, 2.5, -1, -3]) for _ in anchor], float)
    weights[constraints.derived_features] = 0
    transforms = {
        feature: StepFunction(np.arange(1.0, 5), np.cumsum(rng.choices([0, 0.5, 2], k=5)))
        for feature in np.flatnonzero(weights > 0).tolist()
        if has_transforms and rng.random() < 0.5
    }
    return Metric(anchor, weights, transforms)


@pytest.mark.parametrize("seed", range(150))
def test_forest_search_agrees_with_enumeration(seed):
    classifier, rng = make_random_classifier(seed), random.Random(seed)
    domain, oracle = classifier.space.domain, ForestSearch(classifier.core)
    points = enumerate_points(domain)
    classes = classifier.reference_predict(points)
    for _ in range(0 if oracle._is_diagram else 10):
        anchor, label = rng.choice(points), rng.choice(classifier.classes)
        constraints = make_feasible_set(rng, domain, anchor)
        costs = np.array([rng.randint(0, 2) for _ in anchor])
        costs[constraints.derived_features] = 0
        budget, goal = rng.choice([None, 0, 1, 2, 3]), classifier.get_target_goal(label)
        question = Question(domain, goal, anchor, budget, costs, constraints)
        candidates = points[(classes == label) & constraints.contains(points)]
        solutions = [p for p in candidates if replace(question, constraints=None).is_feasible(p)]
        metric = make_metric(rng, anchor, constraints, has_transforms=True)
        found = oracle.find(question, Deadline())
        nearest = oracle.minimize_metric(question, metric, math.inf, Deadline())
        assert found.stop is nearest.stop is (Stop.SOLVED if solutions else Stop.INFEASIBLE)
        if solutions:
            expected = min(map(metric.compute_distance, solutions))
            assert metric.compute_distance(nearest.point) == nearest.bound == expected
            for point in found.point, nearest.point:
                assert question.is_feasible(point) and goal.accepts(point)
            outcome = oracle.minimize_metric(question, metric, expected, Deadline())
            assert outcome.stop is Stop.INFEASIBLE


@pytest.mark.parametrize("seed", range(150))
def test_network_search_agrees_with_enumeration(seed):
    network, question, _ = make_random_question(seed)
    rng, oracle = random.Random(seed), NetworkSearch(network)
    anchor, points = question.anchor, enumerate_points(question.region)
    goal = replace(question.goal, offsets=question.goal.offsets + 1.1, accepts=None)
    points = points[goal.compute_margins(network.compute_scores(points)[0]) > 0]
    for _ in range(8):
        constraints = make_feasible_set(rng, question.region, anchor)
        costs = np.array([rng.randint(0, 2) for _ in anchor])
        costs[constraints.derived_features] = 0
        budget = rng.choice([None, 0, 1, 2, 3])
        question = Question(question.region, goal, anchor, budget, costs, constraints)
        candidates = points[constraints.contains(points)]
        solutions = [p for p in candidates if replace(question, constraints=None).is_feasible(p)]
        found = oracle.find(question, Deadline(20))
        assert found.stop is (Stop.SOLVED if solutions else Stop.INFEASIBLE)
        if solutions:
            weights = make_metric(rng, anchor, constraints, has_transforms=False).weights
            distances = [compute_distance(point, anchor, weights) for point in solutions]
            start = solutions[np.argmax(distances)]
            nearest = oracle.closest(question, weights, start, Deadline(20))
            assert compute_distance(nearest.point, anchor, weights) == min(distances)
            for point in found.point, nearest.point:
                assert any(np.array_equal(point, p, equal_nan=True) for p in solutions)


@pytest.mark.parametrize("model_kind", ["forest", "network"])
@pytest.mark.parametrize("width", [4, 8])
def test_no_sampled_real_point_is_nearer(model_kind, width):
    rng = np.random.default_rng(0)
    x, y, z = (Variable(feature, False, width) for feature in range(3))
    comparison = Comparison(
        build_operation("+", x, y), build_operation("*", Constant(0.7), z), True
    )
    constraints = FeasibleSet((comparison,), (DerivedColumn(3, build_operation("/", x, y)),))
    points = rng.uniform(1, 4, (20_000, 4)).astype(f"f{width}").astype(float)
    points = constraints.recompute_derived(points)
    points = points[constraints.contains(points)]
    labels = (
        points[:, 2] - points[:, 3] - 0.4 * points[:, 1] + rng.normal(0, 0.2, len(points)) > 1.3
    )
    if model_kind == "forest":
        model = GradientBoostingClassifier(n_estimators=20, random_state=0)
    else:
        model = MLPClassifier((6,), solver="lbfgs", tol=1e-2, random_state=0)
    classifier = sf.Explainer(model.fit(points[:500], labels[:500]), points).classifier
    oracle = (ForestSearch if model_kind == "forest" else NetworkSearch)(classifier.core)
    is_accepted, weights = model.predict(points), np.array([1.0, 2, 1.5, 0])
    for anchor in points[~is_accepted][:10]:
        goal = classifier.get_target_goal(1)
        question = Question(classifier.space.domain, goal, anchor, constraints=constraints)
        start = oracle.find(question, Deadline(20)).point
        outcome = oracle.closest(question, weights, start, Deadline(20))
        assert outcome.stop is Stop.SOLVED
        assert question.is_feasible(outcome.point) and goal.accepts(outcome.point)
        sampled_distance = (np.abs(points[is_accepted] - anchor) @ weights).min()
        assert compute_distance(outcome.point, anchor, weights) <= sampled_distance
