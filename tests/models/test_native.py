import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from helpers import brute_force as brute

import sufficit as sf


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(20))
def test_evaluation_is_exact_after_save_and_pickle(kind, seed, tmp_path):
    spec = brute.generate_spec(seed, kind, max_features=6)
    model = spec.build(sf)
    model.save(tmp_path / "model.json")
    for copy in (model, sf.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert copy.predict(list(spec.truth_table)) == list(spec.truth_table.values())


def test_weights_use_exact_rational_values(tmp_path):
    assert sf.Perceptron([-0.1, -0.2], 0.3).predict([1, 1]) == 0
    assert sf.Perceptron([Fraction(-1, 10), Fraction(-2, 10)], Fraction(3, 10)).predict([1, 1]) == 1
    assert sf.Perceptron([3], -1).predict([Fraction(1, 3)]) == 1
    assert sf.Perceptron([3], -1).predict([1 / 3]) == 0
    assert sf.Perceptron([2**60 + 1, 0.5], -(2**60) - 1).predict([1, 0]) == 1
    huge = sf.Perceptron([7**9000, 1], -(7**9000) - 1)
    huge.save(tmp_path / "huge.json")
    assert sf.load(tmp_path / "huge.json").predict([[1, 0], [1, 1]]) == [0, 1]


@pytest.mark.parametrize(
    "document",
    [
        {"type": "perceptron", "weights": [1, "1/3"], "bias": "-4/3"},
        {"type": "mlp", "weights": [[[1], [1]], [[0.5]]], "biases": [[-1], [-0.5]]},
        {
            "type": "diagram",
            "n_features": 2,
            "nodes": [["a", 0, False, 1], [1, 1, False, True]],
            "root": "a",
        },
    ],
)
def test_version_1_files_load(document, tmp_path):
    path = tmp_path / "and.json"
    path.write_text(json.dumps({"format": "sufficit-model", "version": 1, **document}))
    assert sf.load(path).predict([[0, 0], [0, 1], [1, 0], [1, 1]]) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sf.Perceptron([1, math.nan], 0), "NaN"),
        (lambda: sf.Perceptron([1], math.inf), "finite"),
        (lambda: sf.Perceptron([[1, 2]], 0), "shape"),
        (lambda: sf.Perceptron(["a"], 0), "numbers"),
        (lambda: sf.Perceptron([1, 2], 0).predict([1]), "2 features"),
        (lambda: sf.MLP([[[1, 2], [3]]], [[0, 0]]), "shape"),
        (lambda: sf.MLP([np.ones((2, 3)), np.ones((2, 1))], [np.ones(3), [0]]), "shape"),
        (lambda: sf.MLP([np.ones((2, 3))], [np.ones(2)]), "shape"),
        (lambda: sf.MLP([], []), "at least one layer"),
        (lambda: sf.DecisionDiagram(1, {"a": (0, "b", True)}, "a"), "'b'"),
        (lambda: sf.DecisionDiagram(1, {"a": (0, 0, 1)}, "a"), "True or False"),
        (lambda: sf.DecisionDiagram(1, {"a": (1, False, True)}, "a"), "unknown feature"),
        (lambda: sf.DecisionDiagram(2, {"a": (0, "b", True), "b": (1, "a", True)}, "a"), "cycle"),
        (lambda: sf.DecisionDiagram(1, {"a": (0, "b", True), "b": (0, False, True)}, "a"), "twice"),
        (lambda: sf.DecisionDiagram(1, {}, True).predict([2]), "Boolean"),
    ],
)
def test_invalid_models_raise_input_error(make, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        make()
    assert isinstance(raised.value, sf.SufficitError)


def test_read_once_check_without_variable_order():
    nodes = {"r": (0, "a", "b"), "a": (1, "c", True), "c": (2, False, True), "b": (2, "d", True)}
    assert sf.DecisionDiagram(3, nodes | {"d": (1, False, True)}, "r").predict([1, 1, 0]) == 1
    with pytest.raises(sf.InputError, match="not free: feature 2"):
        sf.DecisionDiagram(3, nodes | {"d": (1, "c", True)}, "r")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "sufficit-model", "vers', "damaged"),
        ('{"format": "sufficit-model", "version": 2, "type": "mlp"}', "version 2"),
        ('{"format": "sufficit-model", "version": 1, "type": "mlp"}', "damaged"),
        ('{"format": "sufficit-model", "version": 1, "type": "diagram"}', "nodes"),
        ("[1]", "not a sufficit model"),
    ],
)
def test_damaged_files(text, cause, tmp_path):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(sf.InputError, match=cause):
        sf.load(tmp_path / "model.json")


def test_failed_save_preserves_existing_file(tmp_path):
    path = tmp_path / "model.json"
    sf.Perceptron([1], 0).save(path)
    name = frozenset()
    with pytest.raises(sf.InputError, match="node name"):
        sf.DecisionDiagram(1, {name: (0, False, True)}, name).save(path)
    assert isinstance(sf.load(path), sf.Perceptron) and list(tmp_path.iterdir()) == [path]
