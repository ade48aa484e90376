"""Decision rules on exact cores, against enumeration."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier

import sufficit as sf
from sufficit.models.link import IDENTITY, AffineStage, Link, make_exp, make_sigmoid
from sufficit.models.link_sum import Envelope, LinkSum
from sufficit.models.lookup_tree import build_lookup_tree
from sufficit.models.product.pair import ProductModel
from sufficit.models.single_changes import score_single_changes
from sufficit.runtime.clock import Deadline


@pytest.mark.parametrize("level", [1e-3, 0.2, 0.5, 0.999])
def test_crossing_brackets_the_inverse_sigmoid(level):
    possible, certain = make_sigmoid(np.float32).find_crossing(level, strict=False)
    assert possible < np.log(level / (1 - level)) < certain < possible + 0.01


def test_crossing_of_exact_and_decreasing_links():
    assert IDENTITY.find_crossing(3.0, strict=False) == (3.0, 3.0)
    negation = Link((AffineStage(-2.0),))
    assert negation.direction == -1 and negation.find_crossing(3.0, strict=False) == (1.5, 1.5)
    assert make_exp(np.float64).find_crossing(0.0, strict=False) == (-np.inf, -np.inf)
    assert make_sigmoid(np.float64).find_crossing(1.0, strict=True) == (np.inf, np.inf)


@pytest.mark.parametrize("weights", [[3, -2, 1], [0.1, 0.2, -0.3], [Fraction(1, 3), 1, -0.25]])
@pytest.mark.parametrize("target", [(1, None), (None, 1), (0.3, 1 / 3), (-0.25, 0.75), (0, 0)])
def test_target_goal_equals_exact_comparison(weights, target):
    classifier = sf.Explainer(sf.Perceptron(weights, 0)).classifier.with_target(target)
    low, high = -9 if target[0] is None else target[0], 9 if target[1] is None else target[1]
    goal = classifier.get_target_goal(1)
    assert goal.rounding_tolerance == 0
    for point in enumerate_points(classifier.space.domain):
        (score,) = classifier.core.compute_exact_scores(point)
        rows = zip(goal.weights[:, 0], goal.offsets, goal.strict, strict=True)
        margins = [(Fraction(w) * score + Fraction(b), strict) for w, b, strict in rows]
        is_satisfied = all(margin > 0 if strict else margin >= 0 for margin, strict in margins)
        assert is_satisfied == goal.accepts(point) == (low <= score <= high)
        assert not goal.grid or all(margin * round(1 / goal.grid) % 1 == 0 for margin, _ in margins)


@pytest.mark.parametrize("target", [(2, 1), (None, None), (np.nan, 1), ("a", 1), (1, 2, 3), 5])
def test_invalid_target_raises_input_error(target):
    with pytest.raises(sf.InputError, match="target"):
        sf.Explainer(sf.Perceptron([1], 0)).classifier.with_target(target)


@pytest.mark.parametrize("seed", range(30))
def test_score_bounds_contain_all_scores(seed):
    classifier = make_random_classifier(seed)
    network, question, points = make_random_question(seed)
    domain = classifier.space.domain
    cases = (classifier.core, domain, enumerate_points(domain)), (network, question.region, points)
    for core, region, rows in cases:
        (low, high), scores = core.bound_scores(region), core.compute_scores(rows)[0]
        assert (low <= scores).all() and (scores <= high).all()


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_envelope_support_lies_above_link_sum(sign):
    sigmoid, rng = make_sigmoid(np.float64), np.random.default_rng(0)
    links = (
        sigmoid,
        Link((AffineStage(-3.0, 1.0),)).compose(sigmoid),
        Link((AffineStage(-0.5, 2.0),)),
    )
    low, high = np.array([-6.0, -1.0, 0.0]), np.array([2.0, 5.0, 1.0])
    link_sum, scores = LinkSum(links, low, high), rng.uniform(low, high, (2000, 3))
    values = sign * link_sum.bound(scores, scores)[0]
    for point in scores[:10]:
        slopes, intercepts = Envelope(link_sum, sign, low, high).find_support(point)
        assert (scores @ slopes + intercepts.sum() >= values).all()


@pytest.mark.parametrize("seed", range(40))
def test_single_change_scores_equal_direct_evaluation(seed):
    classifier = make_random_classifier(seed)
    forest, points = classifier.core, enumerate_points(classifier.space.domain)
    point, features = points[seed % len(points)], forest.cells.feature
    changed = np.tile(point, (len(features), 1))
    changed[np.arange(len(features)), features] = forest.cells.clip(classifier.space.domain)[1]
    scores, error = score_single_changes(forest, point)
    assert (
        np.abs(scores - forest.compute_scores(changed)[0]) <= error
    ).all() and error.max() < 1e-9


@pytest.mark.parametrize("shape", [(1,), (9,), (5, 7), (3, 1, 4), (4, 3, 5)])
def test_lookup_tree_reproduces_table(shape):
    table = np.random.default_rng(0).integers(0, 2, (*shape, 1)).astype(float)
    tree = build_lookup_tree(table)
    for index in np.ndindex(shape):
        node = 0
        while tree.children[node, 0] >= 0:
            node = tree.children[node, int(index[tree.axis[node]] >= tree.split[node])]
        assert tree.value[node] == table[index]


def test_product_construction_stops_at_deadline():
    forest = make_random_classifier(0).core
    with pytest.raises(sf.TimeLimitError):
        ProductModel.from_factors(forest, replace(forest), np.array([0]), Deadline(0))
