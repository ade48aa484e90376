"""Layers over a model's columns, lowered to a Network with the preprocessing fused into layer 0."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.exact import ROUNDOFF, find_common_denominator
from ...models.graph.builder import GraphBuilder
from ...models.graph.network import GraphNetwork
from ...models.graph.smooth import SmoothFunction
from ...models.network import Layer, Network
from ...runtime.arrays import Floats
from ..tabular.probes import ProbeGrid, get_base_point
from ..tabular.table_space import TableSpace
from ..tabular.values import get_float_dtype, is_sparse_matrix
from .adapter import EstimatorAdapter, Lowering, Preprocessing, ScoreModel
from .fusion import FusedPreprocessing, PreprocessingFuser


class NetworkAdapter(EstimatorAdapter):
    """An estimator whose scores are affine layers and ReLUs."""

    has_link = False
    """Whether the class is decided from rounded probabilities, not from the scores."""
    activation: SmoothFunction | None = None
    """A function with slopes in [0, 1] that follows each hidden layer, in place of ReLUs."""

    @abstractmethod
    def read_layers(self) -> list[Layer]: ...

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, np.float64)

    def get_error_weights(self) -> Floats | None:
        """Return weights, and last a bias, that bound further rounding error in units of eps."""
        return None

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        container, layers = preprocessing.container, self._read_finite_layers()
        space = container.space
        columns, _ = preprocessing.trace(container(get_base_point(space)[None]))
        probes = ProbeGrid.from_columns(columns, container)
        columns, table = preprocessing.trace(container(probes.points))
        fused, cells = PreprocessingFuser(probes, space).fuse_columns(columns, table), probes.cells
        is_used = np.diff(fused.matrix.indptr).reshape(2, len(cells)).T > 0
        # Each category gets a flag column, and each one-cell number a value column, even if unread.
        is_enumerated = space.enumerated_mask[cells.feature]
        is_used[:, 0] |= is_enumerated
        is_used[:, 1] |= (np.diff(cells.start)[cells.feature] == 1) & ~is_enumerated
        indices = np.where(is_used, np.cumsum(is_used).reshape(-1, 2) - 1, -1)
        cell, is_value = np.nonzero(is_used)
        first = layers[0]
        matrix = fused.matrix[is_value * len(cells) + cell]
        weights = matrix @ first.weights
        is_cancelled = (abs(matrix) @ first.abs_weights.sum(axis=1) > 0) & ~weights.any(axis=1)
        bias = fused.offset @ first.weights + first.bias
        fused_layers = Layer.from_arrays(weights, bias, first.relu_mask), *layers[1:]
        flag_column, value_column = indices.T.copy()
        is_relaxation = bool(fused.linearization_error.any())
        # A feature that feeds one column keeps the signs of the estimator's weights.
        sources = [c.source for c, row in zip(columns, first.weights, strict=True) if row.any()]
        is_mixed = is_relaxation or any(column.projection for column in columns)
        mask = (
            None
            if is_mixed
            else np.bincount(np.array(sources, np.int64), minlength=len(space)) <= 1
        )
        core = Network(
            cells,
            flag_column,
            value_column,
            fused_layers,
            is_relaxation=is_relaxation,
            unfolded_mask=mask,
            cancelled_mask=np.bincount(cells.feature[cell], is_cancelled, cells.n_features) > 0,
        )
        dtype = self.get_compute_dtype(table)
        if self.activation:
            return _NetworkLowering(
                self, _insert_activation(core, self.activation), fused, layers, dtype
            )
        return _NetworkLowering(self, core, fused, layers, dtype)

    def _read_finite_layers(self) -> list[Layer]:
        layers = self.read_layers()
        if not all(np.isfinite(part).all() for layer in layers for part in layer.exact_parameters):
            raise InputError(f"this {self.name} has NaN or infinite weights")
        if np.size(getattr(self.model, "classes_", ())) == 1:
            score = 2.0 * self.classes.index(self.model.classes_[0]) - 1
            layers[-1] = make_layer(np.zeros((len(layers[-1].weights), 1)), score)
        return layers


@dataclass(frozen=True, eq=False)
class _NetworkLowering:
    adapter: NetworkAdapter
    core: Network | GraphNetwork
    fused: FusedPreprocessing
    layers: list[Layer]
    """The estimator's own layers, before fusion."""
    dtype: np.dtype[Any]

    def __call__(self, space: TableSpace) -> ScoreModel:
        tolerance = self._compute_rounding_tolerance(space)
        return self.adapter.make_score_model(space, self.core, tolerance, self.dtype)

    def _compute_rounding_tolerance(self, space: TableSpace) -> float:
        """Propagate a forward error bound, using interval bounds on each layer's terms."""
        info, error_weights = np.finfo(self.dtype), self.adapter.get_error_weights()
        magnitude, error = self.fused.get_bounds(space)
        is_affine = self.fused.gain.sum(axis=1) > 0
        is_exact = not error.any() and error_weights is None and space.integral[is_affine].all()
        denominator = find_common_denominator(self.fused.matrix.data)
        max_magnitude, low, high = float(magnitude.max(initial=0)), -magnitude, magnitude
        for depth, layer in enumerate(self.layers):
            terms = (np.maximum(-low, high) + error) @ layer.abs_weights + np.abs(layer.bias)
            roundoff = 0.51 * float(info.eps) + (0 if depth else ROUNDOFF)
            error = error @ layer.abs_weights + (len(low) + 3) * (roundoff * terms + info.tiny)
            center = (low + high) / 2 @ layer.weights + layer.bias
            radius = (high - low) / 2 @ layer.abs_weights + (len(low) + 3) * ROUNDOFF * terms
            minimum = np.where(layer.relu_mask, 0, -np.inf)
            low, high = np.maximum(center - radius, minimum), np.maximum(center + radius, minimum)
            if (activation := self.adapter.activation) and depth < len(self.layers) - 1:
                low, high = activation.bound_interval(low[None], high[None])
                error += activation.bound_rounding_error(np.ones(1), float(info.eps))
                is_exact = False
            if is_exact:
                denominator *= layer.denominator
                max_magnitude = max(max_magnitude, float(terms.max()))
                is_exact = denominator < 2**52 and denominator * max_magnitude < 2.0**info.nmant
        link_error = 8 * float(info.eps) * self.adapter.has_link
        # Short binary fractions are multiplied and added without rounding, in any order.
        if is_exact and link_error * denominator < 1:
            return 0.0
        tolerance = np.sort(error)[-2:].sum() + link_error * (1 + np.maximum(-low, high).max())
        if error_weights is not None:
            tolerance += np.append(magnitude, 1) @ error_weights * float(info.eps)
        return float(tolerance)


def _insert_activation(network: Network, activation: SmoothFunction) -> GraphNetwork:
    builder = GraphBuilder(network.n_columns)
    values = builder.inputs
    for depth, layer in enumerate(network.layers):
        values = builder.add_nonlinearity(activation, values) if depth else values
        values = builder.add_dense(values.ids.reshape(1, -1), layer.weights, layer.bias)
    encoding = network.cells, network.flag_column, network.value_column
    return GraphNetwork(*encoding, builder.build(values))


def make_layer(weights: Any, bias: Any, has_relu: bool = False) -> Layer:
    """`weights` has one row per input, and may be sparse."""
    weights = to_dense(weights)
    return Layer.from_arrays(weights, np.zeros(weights.shape[1]) + to_dense(bias).ravel(), has_relu)


def to_dense(array: Any) -> Floats:
    return np.asarray(array.toarray() if is_sparse_matrix(array) else array, np.float64)
