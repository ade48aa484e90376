"""The reduced program: what remains of a network in one box after stable neurons are folded away.

Its variables `v` are the free inputs minus their centers, followed by one residual per neuron:

    z = weights @ v[:start] + bias        v[start:stop] = f(z) - (slopes * z).sum(0) - offset

The linear part of each neuron is folded into later weights, and each residual lies within its
radius of 0. So `abs(weights) @ radii` is a zonotope bound, with no back-substitution.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ...models.graph.nonlinearities import Nonlinearity
from ...runtime.arrays import Floats, Ints
from ...runtime.tensors import Array, Backend, to_numpy


@dataclass(frozen=True, eq=False)
class AffineRows:
    """`weights @ v + bias`, to within `error`. `bias` and `error` are column vectors."""

    weights: Array
    bias: Array
    error: Array

    def select(self, rows: Array) -> AffineRows:
        return AffineRows(self.weights[rows], self.bias[rows], self.error[rows])

    def convert(self, backend: Backend) -> Self:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        converted = {name: backend.convert(a) for name, a in arrays.items() if hasattr(a, "shape")}
        return replace(self, **converted)


@dataclass(frozen=True, eq=False)
class NeuronStage(AffineRows):
    """The unstable neurons of one node. The rows are their arguments, one after another."""

    function: Nonlinearity
    slopes: Array
    offset: Array
    neuron_error: Array
    row_mass: Array
    """Bounds `abs(weights) @ abs(v) + abs(bias)`, the scale of a row's rounding errors."""
    lower: Array
    upper: Array
    first_row: int
    first_neuron: int

    @property
    def size(self) -> int:
        return len(self.offset)

    @property
    def start(self) -> int:
        return int(self.weights.shape[1])

    @property
    def variables(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.bias))

    @property
    def neurons(self) -> slice:
        return slice(self.first_neuron, self.first_neuron + self.size)

    def split_arguments(self, values: Array) -> Array:
        return values.reshape(self.function.arity, self.size, -1)


@dataclass(frozen=True, eq=False)
class ReducedProgram:
    center: Floats
    """The center of the box, in all inputs."""
    free_inputs: Ints
    input_radius: Array
    stages: tuple[NeuronStage, ...] = ()

    @property
    def neuron_count(self) -> int:
        return self.stages[-1].neurons.stop if self.stages else 0

    @property
    def row_count(self) -> int:
        return self.stages[-1].rows.stop if self.stages else 0

    @property
    def variable_count(self) -> int:
        return len(self.free_inputs) + self.neuron_count

    @property
    def weight_count(self) -> int:
        return sum(len(stage.bias) * stage.start for stage in self.stages)

    def convert(self, backend: Backend) -> ReducedProgram:
        stages = tuple(stage.convert(backend) for stage in self.stages)
        return replace(self, input_radius=backend.convert(self.input_radius), stages=stages)

    def restore_inputs(self, deviations: Array) -> Floats:
        """Return points of shape (input, batch) for values of the first variables."""
        points = np.repeat(self.center[:, None], deviations.shape[1], 1)
        points[self.free_inputs] += to_numpy(deviations[: len(self.free_inputs)])
        return points
