import random
from fractions import Fraction

import numpy as np
import pytest
from helpers.agreement import assert_agrees, assert_solver_agrees
from helpers.brute_force import ModelSpec, generate_row
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf


@pytest.mark.parametrize("kind", ["diagram", "perceptron"])
@pytest.mark.parametrize("seed", range(80))
def test_agrees_with_brute_force(kind, seed):
    most = 12 if seed < 4 else 7
    assert_solver_agrees("direct", kind, seed, most, check_options=kind == "diagram")


@pytest.mark.parametrize("seed", range(20))
def test_linear_model_of_three_classes(seed):
    rng = random.Random(seed)
    rows = [[rng.choice([0.1, 0.2, 0.3, -0.3, 0, 1]) for _ in range(3)] for _ in range(7)]
    spec = ModelSpec("MLP", ([rows[1:]], rows[:1]), 6)
    assert_agrees(
        sf.Explainer(spec.build(sf), solver="direct"), spec.truth_table, generate_row(seed, 6)
    )


def test_weights_that_floats_cannot_tell_apart():
    big = 10**30
    model = sf.Perceptron([big, big + 1, big - 1, Fraction(1, big)], -big - 1 - Fraction(1, big))
    change = sf.Explainer(model, solver="direct").minimum_change([0, 0, 0, 0], frozen=[0, 2])
    assert change.features == (1, 3)
    model = sf.Perceptron([big, big + 1, big - 1], -big - 1)
    assert sf.Explainer(model, solver="direct").minimum_change([0, 0, 0]).features == (1,)


def test_a_chain_far_deeper_than_the_recursion_limit():
    n = 20_000
    nodes = {i: (i, False, i + 1 if i + 1 < n else True) for i in range(n)}
    explainer = sf.Explainer(sf.DecisionDiagram(n, nodes, 0), solver="direct")
    assert explainer.minimum_change([0] * n).size == n
    assert explainer.minimal_reason([1] * n).size == n
    assert explainer.minimal_reason([0] * n).size == 1


def test_refusals_name_the_solvers_that_can():
    network = sf.MLP([[[1.0]], [[1.0]]], [[0.0], [-0.5]])
    with pytest.raises(sf.UnsupportedError, match="search"):
        sf.Explainer(network, solver="direct").minimum_change([0])
    with pytest.raises(sf.UnsupportedError, match=r"costs.*search"):
        sf.Explainer(sf.Perceptron([1, 1], -1), solver="direct").minimum_change(
            [0, 0], costs={0: 2}
        )


@pytest.mark.parametrize("solver", ["auto", "direct"])
def test_the_smallest_move_is_not_on_the_features_of_largest_gain(solver):
    model = sf.Perceptron([1] * 27 + [10] * 3, -29)
    domains = {i: (0.0, 14.0 if i < 27 else 1.0) for i in range(30)}
    change = sf.Explainer(model, domains=domains, solver=solver).minimum_change([0.0] * 30)
    assert change.features == (27, 28, 29) and change.closest
    assert sum(change.instance) == pytest.approx(2.9, rel=1e-4)


def test_a_tree_with_more_thresholds_on_one_feature_than_a_word_has_bits():
    rows = np.arange(300)[:, None]
    tree = DecisionTreeClassifier().fit(rows, rows[:, 0] // 3 % 2)
    explainer = sf.Explainer(tree, rows, solver="direct")
    for value in range(3, 297, 3):
        assert explainer.minimum_change([value]).instance == [value - 1]
        assert explainer.check_robust([value + 1], 1)
