import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question

from sufficit.bounds.dense.crown import bound_all_neurons
from sufficit.bounds.dense.neuron_bounds import compute_neuron_bounds, find_greedy_witness
from sufficit.bounds.dense.state import CrownState
from sufficit.errors import UnsupportedError
from sufficit.models.features import Region
from sufficit.models.goal import Goal
from sufficit.models.network import Layer, Network
from sufficit.models.question import Question


def build_linear_question(weights, high=1.0, **limits):
    n = len(weights)
    layer = Layer.from_arrays(np.array(weights, float)[:, None], np.zeros(1), False)
    goal = Goal(np.ones((1, 1)), np.array([-6.5]), np.zeros(1, bool), np.arange(2), bool)
    region = Region(np.zeros(n), np.full(n, high), np.zeros(n, bool))
    return Network.from_layers((layer,), np.ones(n, bool)), Question(
        region, goal, np.zeros(n), **limits
    )


@pytest.mark.parametrize("real", [False, True])
def test_neuron_bounds_contain_every_feasible_point(real):
    for seed in range(200):
        network, question, points = make_random_question(seed, real=real)
        values = network.encode_points(points)
        for layer, (low, high) in zip(
            network.layers, compute_neuron_bounds(network, question), strict=True
        ):
            values = values @ layer.weights + layer.bias
            assert (low <= values).all() and (values <= high).all(), seed
            values = np.where(layer.relu_mask, np.maximum(values, 0), values)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, (-3, 10)),
        ({"budget": 2}, (-3, 7)),
        ({"budget": 0}, (0, 0)),
        ({"budget": 3, "costs": np.array([4, 2, 1, 1, 4])}, (0, 5)),
    ],
)
def test_budget_limits_bounds_to_largest_gains(limits, expected):
    [(low, high)] = compute_neuron_bounds(*build_linear_question([4, 3, 2, 1, -3], **limits))
    assert (low[0], high[0]) == pytest.approx(expected, abs=1e-3)


def test_bounds_include_rounding_error():
    [(_, high)] = compute_neuron_bounds(*build_linear_question([1e16] + [1.0] * 50))
    assert int(high[0]) >= 10**16 + 50


def test_unbounded_region_is_rejected():
    with pytest.raises(UnsupportedError, match="finite range"):
        compute_neuron_bounds(*build_linear_question([1, -1], high=np.inf))


def test_greedy_witnesses_are_solutions():
    result = 0
    for seed in range(200):
        network, question, _ = make_random_question(seed, real=seed % 2)
        if (point := find_greedy_witness(network, question)) is not None:
            assert question.is_feasible(point) and question.goal.accepts(point), seed
            result += 1
    assert result > 30


def test_greedy_search_selects_largest_gains():
    network, question = build_linear_question([1, 4, 2, 3, -3])
    assert find_greedy_witness(network, question).tolist() == [0, 1, 0, 1, 0]
    assert find_greedy_witness(network, replace(question, budget=1)) is None


def test_cached_state_does_not_retain_network():
    network, question, _ = make_random_question(0)
    compute_neuron_bounds(network, question)
    feasible_mask = weakref.ref(network)
    del network, question
    gc.collect()
    assert feasible_mask() is None


def test_work_limit_is_lower_for_a_network_larger_than_the_cache():
    rng, n = np.random.default_rng(0), 256
    shapes = (n, 2048), (2048, 2048), (2048, 1)
    layers = [
        Layer.from_arrays(rng.normal(size=shape), np.zeros(shape[1]), True) for shape in shapes
    ]
    network = Network.from_layers(tuple(layers), np.ones(n, bool))
    crown = CrownState(network)
    crown.query.load_region(build_linear_question(np.ones(n))[1])
    bound_all_neurons(crown)
    assert 0 < crown.forms.n_bounded < 2048 and crown.work < 80_000_000
