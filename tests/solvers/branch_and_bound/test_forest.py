import random
from dataclasses import replace

import numpy as np
import pytest
from helpers.agreement import assert_solver_agrees
from helpers.random_forests import enumerate_points, make_random_classifier
from sklearn.ensemble import RandomForestClassifier

import sufficit as sf
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound.forest.oracle import ForestSearch
from sufficit.solvers.contract import Stop
from sufficit.solvers.distance import compute_distance


@pytest.mark.parametrize("seed", range(30))
def test_diagrams_agree_with_brute_force(seed):
    assert_solver_agrees("search", "diagram", seed)


@pytest.mark.parametrize("seed", range(150))
def test_ensembles_agree_with_brute_force(seed):
    classifier, rng = make_random_classifier(seed), random.Random(seed)
    space, oracle = classifier.space, ForestSearch(classifier.core)
    points = enumerate_points(space.domain)
    classes, n = classifier.reference_predict(points), len(space)
    for _ in range(8):
        anchor, label = rng.choice(points), rng.choice(classifier.classes)
        is_target = rng.random() < 0.5
        question = Question(
            space.domain.fix_features(np.array([rng.random() < 0.2 for _ in range(n)]), anchor),
            classifier.get_target_goal(label) if is_target else classifier.get_flip_goal(label),
            anchor,
            rng.choice([None, 0, 1, 2, 3, 5]),
            rng.choice([None, np.array([rng.randint(1, 4) for _ in range(n)])]),
        )
        answers = [p for p in points[(classes == label) == is_target] if question.is_feasible(p)]
        outcome = oracle.find(question, Deadline())
        assert outcome.stop is (Stop.SOLVED if answers else Stop.INFEASIBLE)
        if answers:
            weights = np.array([rng.choice([1, 1, 2.5, -1, -3]) for _ in range(n)], float)
            closest = oracle.closest(question, weights, rng.choice(answers), Deadline())
            assert closest.stop is Stop.SOLVED
            least = min(compute_distance(answer, anchor, weights) for answer in answers)
            assert compute_distance(closest.point, anchor, weights) == least
            for point in (outcome.point, closest.point, oracle.guess(question)):
                assert question.is_feasible(point) and question.goal.accepts(point)


def test_deep_diagram_with_shared_nodes():
    n = 50_000
    nodes = {}
    for i in range(n):  # true if at least two features are 1
        last = i == n - 1
        nodes[i, 0] = (i, False if last else (i + 1, 0), False if last else (i + 1, 1))
        nodes[i, 1] = (i, False if last else (i + 1, 1), True)
    explainer = sf.Explainer(sf.DecisionDiagram(n, nodes, (0, 0)), solver="search")
    change = explainer.minimum_change([0] * n)
    assert (change.status, change.size) == ("optimal", 2)
    assert explainer.has_change([0] * n, 1).status == "fails"


@pytest.mark.parametrize("seed", range(6))
def test_large_forest_agrees_with_predict(seed):
    """The forest is large enough to need branching, local search and a larger stack."""
    rng = np.random.default_rng(seed)
    grid = np.indices((3,) * 8).reshape(8, -1).T
    rows = grid[rng.choice(len(grid), 400)]
    labels = (rows[:, :3].sum(axis=1) + rng.normal(0, 1, 400) > [[3], [4.5]]).astype(int)
    labels = labels.sum(axis=0) if seed % 2 else labels[0]
    model = RandomForestClassifier(20, random_state=seed).fit(rows, labels)
    classes, explainer = model.predict(grid), sf.Explainer(model, grid, solver="search")
    for row in rng.choice(len(grid), 4):
        gaps = np.abs(grid - grid[row])
        for target in set(classes) - {classes[row]}:
            change = explainer.minimum_change(grid[row], target=target)
            reaching = gaps[classes == target]
            least = min(zip((reaching > 0).sum(axis=1), reaching.sum(axis=1), strict=True))
            assert (change.size, np.abs(change.instance - grid[row]).sum()) == least
        kept = list(explainer.minimal_reason(grid[row]).features)
        differing = (gaps[classes != classes[row]][:, kept] > 0).astype(int)
        assert differing.any(axis=1).all()
        assert differing[differing.sum(axis=1) == 1].any(axis=0).all()


def test_search_stops_at_deadline():
    rng = np.random.default_rng(0)
    rows = rng.random((1500, 40))
    model = RandomForestClassifier(60, random_state=0).fit(rows, rng.random(1500) < 0.5)
    classifier = sf.Explainer(model, rows).classifier
    goal = replace(
        classifier.get_target_goal(1), rounding_tolerance=1e9, grid=0.0, accepts=lambda _: False
    )
    oracle, deadline = ForestSearch(classifier.core), Deadline(0.3)
    outcome = oracle.find(Question(classifier.space.domain, goal, rows[0]), deadline)
    assert outcome.stop is Stop.LIMIT and deadline.elapsed < 3
