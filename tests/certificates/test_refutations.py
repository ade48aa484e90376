"""Refutations exist exactly for the questions without a solution, and every bound is sound."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier

import sufficit as sf
from sufficit.certificates.boxes import Subdomain
from sufficit.certificates.refutation import RefutationProblem, check_refutation
from sufficit.certificates.validation import InvalidProofError
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.certifying.forest import ForestStrategy
from sufficit.solvers.certifying.network import NetworkStrategy
from sufficit.solvers.certifying.search import find_refutation


def make_forest_question(seed):
    classifier, rng = make_random_classifier(seed, max_features=4), np.random.default_rng(seed)
    points = enumerate_points(classifier.space.domain)
    anchor = points[rng.integers(len(points))]
    region = classifier.space.domain.fix_features(rng.random(len(anchor)) < 0.3, anchor)
    goal = classifier.get_target_goal(int(rng.integers(len(classifier.classes))))
    if seed % 2:
        goal = classifier.get_flip_goal(classifier.classify_point(anchor))
    budget = int(rng.integers(4)) if rng.random() < 0.6 else None
    question = Question(region, goal, anchor, budget, rng.integers(1, 3, len(anchor)))
    return classifier.core, question, points[[question.is_feasible(point) for point in points]]


GENERATORS = {
    "forest": make_forest_question,
    "network": make_random_question,
    "ties": partial(make_random_question, integer_weights=True),
}


@pytest.mark.parametrize("uses_lp", [False, True])
@pytest.mark.parametrize("kind", GENERATORS)
def test_refutation_exists_iff_brute_force_finds_no_solution(kind, uses_lp, monkeypatch):
    for strategy in (ForestStrategy, NetworkStrategy):
        monkeypatch.setattr(strategy, "needs_lp", lambda *_: uses_lp)
    refuted_count = 0
    for seed in range(45):
        core, question, points = GENERATORS[kind](seed)
        problem = RefutationProblem(core, question)
        if any(map(question.goal.accepts, points)):
            if len(points) < 30:  # the search stops only once it has isolated a solution
                with pytest.raises(sf.SolverError, match="counterexample"):
                    find_refutation(problem, Deadline(30))
            continue
        steps = json.loads(json.dumps(find_refutation(problem, Deadline(30)), allow_nan=False))
        check_refutation(problem, steps)
        refuted_count += 1
        with pytest.raises(InvalidProofError, match="open"):
            check_refutation(problem, steps[:-1])
    assert refuted_count > 10


@pytest.mark.parametrize("kind", GENERATORS)
def test_bounds_hold_for_arbitrary_multipliers(kind):
    for seed in range(80):
        core, question, points = GENERATORS[kind](seed)
        problem, rng, goal = (
            RefutationProblem(core, question),
            np.random.default_rng(seed),
            question.goal,
        )
        relaxation = problem.bounder.bind(
            problem.make_boxes([Subdomain.from_region(question.region)])
        )
        row_weights = rng.random((1, 1, len(goal.offsets)))
        margins = core.compute_scores(points)[0] @ goal.weights.T + goal.tie_free_offsets
        expected = (margins @ row_weights[0, 0]).max()
        for scale in (None, 0.01, 1):
            multipliers = scale and scale * rng.normal(size=(1, problem.bounder.multiplier_count))
            if scale:
                multipliers[rng.random(multipliers.shape) < 0.7] = np.nan
            assert (
                problem.bound_margins(relaxation, slice(None), row_weights, multipliers) >= expected
            )


@pytest.mark.parametrize("kind", GENERATORS)
def test_refutation_is_rejected_for_a_larger_budget_that_has_a_solution(kind):
    rejected_count = 0
    for seed in range(100):
        core, question, points = GENERATORS[kind](seed)
        costs = [question.compute_cost(point) for point in points if question.goal.accepts(point)]
        if min(costs, default=0) > 0:
            weaker = RefutationProblem(core, replace(question, budget=min(costs) - 1))
            steps = find_refutation(weaker, Deadline(30))
            with pytest.raises(InvalidProofError):
                check_refutation(RefutationProblem(core, question), steps)
            rejected_count += 1
    assert rejected_count > 5


@pytest.mark.parametrize(
    "step",
    [
        None,
        [],
        ["split", -1, 0.5],
        ["split", 0, "x"],
        ["split", True, 0],
        ["relu", 10**9],
        ["bound", 0],
        ["bound", 0, [-1.0]],
        ["bound", 0, [0.0]],
        ["exact", 0, [0.0]],
        ["bound", 0, [1.0], [0, 0], [1, 1]],
        ["bound", 0, [1e307], [0], [1e307]],
        ["bound", 0, [1.0], [0], [10**400]],
        ["point"],
    ],
)
def test_malformed_step_is_rejected(step):
    classifier = sf.Explainer(sf.MLP([[[1, -1], [1, 1]], [[1], [1]]], [[0, 0], [-1]])).classifier
    question = Question(classifier.space.domain, classifier.get_target_goal(1), np.zeros(2))
    with pytest.raises(InvalidProofError):
        check_refutation(RefutationProblem(classifier.core, question), [step])
