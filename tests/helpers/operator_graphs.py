"""Random operator graphs, and questions about them."""

import numpy as np

from sufficit.models.features import Region
from sufficit.models.goal import Goal
from sufficit.models.graph.builder import GraphBuilder, SymbolicTensor
from sufficit.models.graph.network import GraphNetwork
from sufficit.models.graph.nonlinearities import Maximum, Product, Relu
from sufficit.models.graph.smooth import Exp, Power, Sigmoid, Tanh
from sufficit.models.question import Question


def draw_weights(rng, shape, fan_in):
    """Return float32 numbers, so that a float32 evaluation has the same weights."""
    return (rng.normal(size=shape) / np.sqrt(fan_in)).astype(np.float32).astype(np.float64)


def add_random_dense(builder, rng, tensor, size):
    weights = draw_weights(rng, (tensor.ids.size, size), tensor.ids.size)
    return builder.add_dense(tensor.ids.reshape(1, -1), weights, draw_weights(rng, size, 16))


def add_random_convolution(builder, rng, image, filter_count, stride=1, transposed=False):
    _, channel_count, side, _ = image.shape
    channels = (channel_count, filter_count) if transposed else (filter_count, channel_count)
    output_side = (side - 1) * stride + 1 if transposed else (side - 1) // stride + 1
    return builder.add_convolution(
        image,
        draw_weights(rng, (*channels, 3, 3), 4 * channel_count),
        draw_weights(rng, filter_count, 16),
        output_shape=(output_side, output_side),
        strides=(stride, stride),
        dilations=(1, 1),
        padding=(1, 1),
        transposed=transposed,
    )


def build_residual_cnn(rng, side=6, channel_count=3, activation=None, has_max_pool=False):
    activation = activation or Relu()
    builder = GraphBuilder(side * side)
    image = SymbolicTensor(builder.inputs.ids.reshape(1, 1, side, side))
    hidden = add_random_convolution(builder, rng, image, channel_count, stride=2)
    hidden = builder.add_nonlinearity(activation, hidden)
    branch = add_random_convolution(builder, rng, hidden, channel_count, transposed=True)
    scale, shift = draw_weights(rng, (2, channel_count, 1, 1), 1)
    branch = builder.add_weighted_sum([(branch, scale)], shift / 4)
    branch = builder.add_nonlinearity(activation, branch)
    branch = add_random_convolution(builder, rng, branch, channel_count)
    hidden = builder.add_nonlinearity(
        activation, builder.add_weighted_sum([(branch, 1), (hidden, 1)])
    )
    if has_max_pool:
        hidden = builder.add_nonlinearity(
            Maximum(channel_count), *map(SymbolicTensor, hidden.ids[0])
        )
    return builder.build(add_random_dense(builder, rng, hidden, 3))


def build_nonlinear_graph(rng, input_count):
    """A gated layer, a softmax and a cube, which use every kind of relaxation."""
    builder = GraphBuilder(input_count)
    first, second = (add_random_dense(builder, rng, builder.inputs, 4) for _ in range(2))
    gate, value = (
        builder.add_nonlinearity(Sigmoid(), first),
        builder.add_nonlinearity(Tanh(), second),
    )
    gated = builder.add_nonlinearity(Product(), gate, value)
    exponentials = builder.add_nonlinearity(Exp(), add_random_dense(builder, rng, gated, 3))
    total = builder.add_gather(exponentials.ids.T, np.ones(1), np.zeros(()))
    inverse = builder.add_nonlinearity(Power(-1), total)
    fractions = builder.add_nonlinearity(Product(), exponentials, inverse)
    cubes = builder.add_nonlinearity(Power(3), add_random_dense(builder, rng, gated, 3))
    return builder.build(builder.add_weighted_sum([(fractions, 1), (cubes, 1)]))


def create_core(graph, roundoff=0.0):
    return GraphNetwork.from_graph(graph, np.zeros(graph.input_count, bool), roundoff)


def create_question(graph, low, high, weights, offsets, start=None):
    """Without `start`, each row is a disjunct of its own."""
    weights, offsets = np.array(weights, float), np.array(offsets, float)
    start = np.arange(len(offsets) + 1) if start is None else np.array(start)

    def accepts(point):
        margins = weights @ graph.compute_scores(point[None])[0] + offsets
        return any(part.min() >= 0 for part in np.split(margins, start[1:-1]))

    goal = Goal(weights, offsets, np.zeros(len(offsets), bool), start, accepts)
    return Question(Region(low, high, np.zeros(len(low), bool)), goal, (low + high) / 2)


def sample_box(rng, low, high, count=300):
    """Return rows of points: half of them corners, and half of them interior."""
    positions = rng.random((count, len(low)))
    positions[::2] = positions[::2].round()
    return np.clip(low + positions * (high - low), low, high)
