"""Linear operators between flat tensors. A batch of vectors has the shape (size, batch)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ...runtime.arrays import Floats
from ...runtime.tensors import Array, Backend


class LinearMap(ABC):
    """A matrix of shape (output size, input size), stored according to its structure."""

    weights: Any

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def fan_in(self) -> int:
        """The largest number of products that are summed into one output."""

    @property
    def fan_out(self) -> int:
        """An upper bound on the number of outputs that read one input."""
        return self.shape[0]

    @abstractmethod
    def apply(self, values: Array) -> Array:
        """Return `matrix @ values` as a new array."""

    @abstractmethod
    def apply_transpose(self, values: Array) -> Array:
        """Return `matrix.T @ values` as a new array."""

    @abstractmethod
    def to_matrix(self) -> Any:
        """Return the explicit matrix, as a NumPy array or a SciPy CSR array."""

    @property
    @abstractmethod
    def entry_count(self) -> int:
        """The number of entries in `to_matrix()`, which is the cost of one application."""

    @property
    def parameters(self) -> Floats:
        """The stored weights, in no particular order."""
        return np.asarray(self.weights)

    def convert(self, backend: Backend) -> Self:
        return self._replace_weights(backend.convert(self.weights))

    def take_absolute(self) -> Self:
        """Return the map whose entries are the absolute values of these."""
        return self._replace_weights(abs(self.weights))

    def scale_rows(self, factors: Floats) -> Self | None:
        """Return `diag(factors) @ matrix`, or `None` if that does not have this structure."""
        return None

    def _replace_weights(self, weights: Any) -> Self:
        return replace(self, weights=weights)  # type: ignore[type-var]


@dataclass(eq=False)
class DenseMap(LinearMap):
    """Applies `weights` of shape (outputs, inputs) to each of `block_count` consecutive blocks."""

    weights: Array
    block_count: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        row_count, column_count = self.weights.shape
        return self.block_count * row_count, self.block_count * column_count

    @property
    def fan_in(self) -> int:
        return int(self.weights.shape[1])

    @property
    def entry_count(self) -> int:
        return self.shape[0] * self.fan_in

    def apply(self, values: Array) -> Array:
        return self._multiply_blocks(self.weights, values)

    def apply_transpose(self, values: Array) -> Array:
        return self._multiply_blocks(self.weights.T, values)

    def to_matrix(self) -> Any:
        if self.block_count == 1:
            return self.weights
        from scipy.sparse import csr_array, eye_array, kron

        return csr_array(kron(eye_array(self.block_count), self.weights))

    def scale_rows(self, factors: Floats) -> Self | None:
        if self.block_count > 1:
            return None
        return self._replace_weights(self.weights * factors[:, None])

    def _multiply_blocks(self, matrix: Array, values: Array) -> Array:
        if self.block_count == 1:
            return matrix @ values
        batch_size = values.shape[1]
        return (matrix @ values.reshape(self.block_count, -1, batch_size)).reshape(-1, batch_size)


@dataclass(eq=False)
class DiagonalMap(LinearMap):
    """Multiplies elementwise by the vector `weights`."""

    weights: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), len(self.weights)

    @property
    def fan_in(self) -> int:
        return 1

    @property
    def fan_out(self) -> int:
        return 1

    @property
    def entry_count(self) -> int:
        return len(self.weights)

    def apply(self, values: Array) -> Array:
        return values * self.weights[:, None]

    def apply_transpose(self, values: Array) -> Array:
        return self.apply(values)

    def to_matrix(self) -> Any:
        from scipy.sparse import diags_array

        return diags_array(self.weights, format="csr")

    def scale_rows(self, factors: Floats) -> Self:
        return self._replace_weights(self.weights * factors)


@dataclass(eq=False)
class SparseMap(LinearMap):
    """A CSR matrix: sparse weights, pooling, reductions, gathers and concatenations."""

    weights: Any
    """Always a SciPy array."""
    device_matrices: tuple[Any, Any] | None = None
    """The matrix and its transpose on the backend, after `convert`."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape  # type: ignore[no-any-return]

    @property
    def fan_in(self) -> int:
        return int(np.diff(self.weights.indptr).max())

    @property
    def fan_out(self) -> int:
        return int(np.bincount(self.weights.indices).max(initial=0))

    @property
    def entry_count(self) -> int:
        return int(self.weights.nnz)

    @property
    def parameters(self) -> Floats:
        return np.asarray(self.weights.data)

    def apply(self, values: Array) -> Array:
        return (self.device_matrices[0] if self.device_matrices else self.weights) @ values

    def apply_transpose(self, values: Array) -> Array:
        return (self.device_matrices[1] if self.device_matrices else self.weights.T) @ values

    def to_matrix(self) -> Any:
        return self.weights

    def convert(self, backend: Backend) -> Self:
        matrix, transpose = map(backend.convert_sparse, (self.weights, self.weights.T.tocsr()))
        return replace(self, device_matrices=(matrix, transpose))
