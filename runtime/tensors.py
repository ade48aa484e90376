"""Array backends for batched code, which uses only the functions that NumPy and PyTorch share."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, SolverError, UnsupportedError

type Array = Any
"""A NumPy array or a PyTorch tensor."""


def get_namespace(array: Array) -> Any:
    """Return the module, `numpy` or `torch`, whose functions apply to `array`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def to_numpy(array: Array) -> Any:
    return array if isinstance(array, np.ndarray | np.generic) else array.cpu().numpy()


def create_zeros(shape: tuple[int, ...], like: Array) -> Array:
    return get_namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def cast_like(array: Array, like: Array) -> Array:
    return get_namespace(like).asarray(array, dtype=like.dtype, device=like.device)


@dataclass(frozen=True, slots=True)
class Backend:
    """The device and float type of a computation."""

    torch_device: str | None = None
    """A PyTorch device, or `None` for NumPy."""
    float_type: str = "float64"

    @classmethod
    def from_device(cls, device: str) -> Backend:
        """Return NumPy for `"cpu"`, and PyTorch for `"cuda"` or `"cuda:N"`."""
        if device == "cpu":
            return cls()
        kind, separator, index = str(device).partition(":")
        if kind != "cuda" or (separator and not index.isdecimal()):
            raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {device!r}")
        try:
            import torch
        except ImportError:
            raise UnsupportedError(f"device={device!r} needs PyTorch: pip install torch") from None
        if int(index or 0) >= (device_count := torch.cuda.device_count()):
            raise UnsupportedError(
                f"device={device!r} is not available: PyTorch finds {device_count} CUDA devices"
            )
        return cls(device)

    @property
    def namespace(self) -> Any:
        return np if self.torch_device is None else sys.modules["torch"]

    @property
    def is_gpu(self) -> bool:
        return self.torch_device not in (None, "cpu")

    @property
    def single_precision(self) -> Backend:
        return replace(self, float_type="float32")

    def convert(self, array: Array) -> Array:
        """Move an array to this backend. Floats get `float_type`; other types are kept."""
        xp = self.namespace
        if isinstance(array, np.ndarray):
            is_float = array.dtype.kind == "f"
            if xp is not np:  # PyTorch rejects read-only arrays and negative strides
                array = np.require(array, requirements=["C", "W"])
        else:
            is_float = array.is_floating_point()
        dtype = getattr(xp, self.float_type) if is_float else None
        return xp.asarray(array, dtype=dtype, device=self.torch_device)

    def convert_sparse(self, matrix: Any) -> Any:
        """Move a SciPy CSR matrix to this backend."""
        if self.torch_device is None:
            return matrix.astype(self.float_type, copy=False)
        parts = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data
        with warnings.catch_warnings(action="ignore"):  # PyTorch labels CSR tensors as beta
            return self.namespace.sparse_csr_tensor(*map(self.convert, parts), size=matrix.shape)

    def create_zeros(self, *shape: int) -> Array:
        xp = self.namespace
        return xp.zeros(shape, dtype=getattr(xp, self.float_type), device=self.torch_device)

    @contextmanager
    def guard_computation(self) -> Iterator[None]:
        """Silence floating-point warnings, and raise `SolverError` if GPU memory runs out."""
        xp = self.namespace
        memory_errors = () if xp is np else (xp.OutOfMemoryError,)
        try:
            with np.errstate(all="ignore"):
                yield
        except memory_errors as error:
            raise SolverError(
                f"device={self.torch_device!r} is out of memory; free it, or use device='cpu'"
            ) from error
