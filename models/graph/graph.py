"""The operator graph: a network as affine and nonlinear nodes over flat tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Floats
from ...runtime.tensors import Array, Backend, create_zeros
from .linear_maps import LinearMap
from .nonlinearities import Nonlinearity

SPARE_OPERATIONS = 6
"""Roundings in an affine node besides its sum: the bias, scale factors, a division or a root."""


class AffineTerm(NamedTuple):
    source: int
    """The index of the node that `linear_map` reads."""
    linear_map: LinearMap


@dataclass(frozen=True, eq=False)
class InputNode:
    size: int

    @property
    def sources(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class AffineNode:
    """`bias` plus the sum of the terms. Without terms it is a constant."""

    terms: tuple[AffineTerm, ...]
    bias: Array
    rounded: bool = False
    """Whether the weights or the bias are only within a few roundings of the true ones."""
    is_copy: bool = False
    """Whether each value is a source's value or zero, so that evaluation does not round."""

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(term.source for term in self.terms)

    @property
    def bias_magnitude(self) -> Array:
        """The sum of the absolute values of the constants that a runtime adds."""
        return abs(self.bias)

    @cached_property
    def operation_count(self) -> int:
        """An upper bound on the roundings that affect one value, in any order of summation."""
        if self.is_copy:
            return 0
        return sum(term.linear_map.fan_in for term in self.terms) + SPARE_OPERATIONS

    def apply_terms(self, values: Sequence[Array] | Mapping[int, Array], like: Array) -> Array:
        """Return the sum of the terms, without the bias. `like` has the type and batch size."""
        if not self.terms:
            return create_zeros((self.size, like.shape[1]), like)
        first, *others = (linear_map.apply(values[source]) for source, linear_map in self.terms)
        return sum(others, first)


@dataclass(frozen=True, eq=False)
class NonlinearNode:
    """Applies `function` to the node `source`, which holds its arguments one after another."""

    function: Nonlinearity
    source: int
    size: int

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def split_arguments(self, values: Array) -> Array:
        """Reshape the source's values to (arity, size, batch)."""
        return values.reshape(self.function.arity, self.size, -1)


type GraphNode = InputNode | AffineNode | NonlinearNode


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order. The first is the input, and the last is the affine output."""

    nodes: tuple[GraphNode, ...]

    @property
    def input_count(self) -> int:
        return self.nodes[0].size

    @property
    def output_count(self) -> int:
        return self.nodes[-1].size

    @property
    def nonlinear_nodes(self) -> list[NonlinearNode]:
        return [node for node in self.nodes if isinstance(node, NonlinearNode)]

    @property
    def linear_maps(self) -> list[LinearMap]:
        affine_nodes = (node for node in self.nodes if isinstance(node, AffineNode))
        return [term.linear_map for node in affine_nodes for term in node.terms]

    @property
    def is_piecewise_linear(self) -> bool:
        return all(node.function.is_piecewise_linear for node in self.nonlinear_nodes)

    def convert(self, backend: Backend, *, absolute: bool = False) -> Graph:
        """Return the graph on `backend`; with `absolute`, that of the parameters' magnitudes."""
        nodes = list(self.nodes)
        for index, node in enumerate(nodes):
            if isinstance(node, AffineNode):
                terms = tuple(
                    AffineTerm(
                        source, (weights.take_absolute() if absolute else weights).convert(backend)
                    )
                    for source, weights in node.terms
                )
                bias = backend.convert(node.bias_magnitude if absolute else node.bias)
                nodes[index] = replace(node, terms=terms, bias=bias)
        return Graph(tuple(nodes))

    def compute_scores(self, points: Floats) -> Floats:
        """Return one row of outputs for each row of `points`."""
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate_nodes(np.ascontiguousarray(points.T))[-1].T)

    def evaluate_nodes(self, inputs: Array) -> list[Array]:
        """Return the values of every node for `inputs` of shape (input_count, batch)."""
        values = [inputs]
        for node in self.nodes:
            if isinstance(node, AffineNode):
                values.append(node.apply_terms(values, inputs) + node.bias[:, None])
            elif isinstance(node, NonlinearNode):
                values.append(node.function.evaluate(node.split_arguments(values[node.source])))
        return values

    def compute_gradient(self, values: Sequence[Array], output_weights: Array) -> Array:
        """Return the input gradient of `(output_weights * outputs).sum(0)` at the node `values`."""
        gradients = {0: create_zeros(values[0].shape, values[0]), len(values) - 1: output_weights}
        for index in range(len(values) - 1, 0, -1):
            node, gradient = self.nodes[index], gradients.pop(index)
            if isinstance(node, AffineNode):
                for source, linear_map in node.terms:
                    add_to_total(gradients, source, linear_map.apply_transpose(gradient))
            elif isinstance(node, NonlinearNode):
                arguments = node.split_arguments(values[node.source])
                partials = node.function.differentiate(arguments) * gradient
                add_to_total(gradients, node.source, partials.reshape(values[node.source].shape))
        return gradients[0]


def add_to_total(totals: dict[int, Array], index: int, addend: Array) -> None:
    totals[index] = totals[index] + addend if index in totals else addend


def remove_unused_nodes(nodes: Sequence[GraphNode]) -> Graph:
    """Return the graph of the input, the last node and the nodes on which that depends."""
    used = {0, len(nodes) - 1}
    for index in reversed(range(len(nodes))):
        if index in used:
            used.update(nodes[index].sources)
    new_index = {old: new for new, old in enumerate(sorted(used))}
    kept = []
    for node in (nodes[index] for index in new_index):
        if isinstance(node, AffineNode):
            terms = tuple(
                AffineTerm(new_index[source], linear_map) for source, linear_map in node.terms
            )
            kept.append(replace(node, terms=terms))
        elif isinstance(node, NonlinearNode):
            kept.append(replace(node, source=new_index[node.source]))  # type: ignore[arg-type]
    return Graph((nodes[0], *kept))
