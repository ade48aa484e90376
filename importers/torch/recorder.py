"""Records the ATen operators that a PyTorch module calls.

A tensor that depends on the input holds ids in place of values. PyTorch itself therefore does the
reshaping, and views and in-place operators alias exactly as they do in the real module.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import InputError, UnsupportedError
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head, Tracer
from .operators import OPERATORS

_MOVE_OPERATORS = frozenset({
    "_reshape_alias", "_to_copy", "_unsafe_view", "alias", "clone", "detach", "expand", "flip",
    "index", "index_select", "permute", "repeat", "select", "slice", "split", "split_with_sizes",
    "squeeze", "squeeze_", "t", "transpose", "unbind", "unsqueeze", "unsqueeze_", "view",
    "pixel_shuffle", "pixel_unshuffle", "roll", "upsample_nearest1d", "upsample_nearest2d",
    "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "reflection_pad1d",
    "reflection_pad2d", "replication_pad1d", "replication_pad2d",
})  # fmt: skip
_FLOAT_TYPES = torch.float32, torch.float64


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.tracer = Tracer(input_count)
        self.uses_float32 = False
        # By storage address. Holding the tensors prevents the reuse of their addresses.
        self._traced: dict[int, tuple[Any, Head | UnsupportedError | None]] = {}

    def create_inputs(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self._create_tensor(SymbolicTensor(self.tracer.inputs.ids.reshape(shape)), dtype)

    def get_value(self, item: Any) -> Any:
        """Convert an argument to a `SymbolicTensor`, a label or a NumPy constant."""
        if isinstance(item, list):
            return list(map(self.get_value, item))
        if not isinstance(item, torch.Tensor):
            return item
        if not self._is_traced(item):
            return item.detach().to_dense().numpy().copy()
        match self._traced[_get_address(item)][1]:
            case UnsupportedError() as error:
                raise error
            case Head() as label:
                return replace(label, shape=tuple(item.shape))
        return SymbolicTensor(item.long().numpy())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = [*args, *kwargs.values()]
        flat = [item for arg in arguments for item in (arg if isinstance(arg, list) else [arg])]
        if not (traced := [item for item in flat if self._is_traced(item)]):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        try:
            if name in _MOVE_OPERATORS and len(traced) == 1 and traced[0] is args[0]:
                return self._register_move(args[0], func(*args, **kwargs))
            if (operator := OPERATORS.get(name.removesuffix("_"))) is None or "out" in kwargs:
                raise UnsupportedError("it is not supported")
            if any(isinstance(self.get_value(item), Head) for item in traced):
                raise UnsupportedError(
                    "it reads a class label, which is supported only as an output"
                )
            options = {key: self.get_value(value) for key, value in kwargs.items()}
            try:
                value = operator(self.tracer, *map(self.get_value, args), **options)
            except TypeError as error:
                raise UnsupportedError(f"these arguments are not supported: {error}") from None
            result = self._create_tensor(value, traced[0].dtype)
            if name.endswith("_"):
                return self._write_in_place(args[0], result)
        except InputError as error:
            raise type(error)(f"the operator {name}: {error}") from None
        # Batch normalization also returns statistics, and pooling returns indices.
        unsupported_error = UnsupportedError(f"only the first result of {name} is supported")
        extras = [
            self._register_tensor(torch.zeros_like(result), unsupported_error)
            for _ in func._schema.returns[1:]
        ]
        return (result, *extras) if extras else result

    def _write_in_place(self, target: Any, result: Any) -> Any:
        if not self._is_traced(target) and (target._is_view() or target.dtype not in _FLOAT_TYPES):
            raise UnsupportedError("it writes into a part of a constant; use torch.cat instead")
        return self._register_tensor(target.copy_(result), None)

    def _register_move(self, source: Any, result: Any) -> Any:
        annotation = self._traced[_get_address(source)][1]
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(annotation, Head) and tensor.numel() != 1:
                raise UnsupportedError("it repeats a class label")
            if tensor.dtype not in _FLOAT_TYPES and annotation is None:
                raise UnsupportedError(f"a cast to {tensor.dtype} is not supported")
            self._register_tensor(tensor, annotation)
        return result

    def _create_tensor(self, value: SymbolicTensor | Head, dtype: Any) -> Any:
        if isinstance(value, Head):
            return self._register_tensor(torch.zeros(value.shape, dtype=torch.int64), value)
        return self._register_tensor(torch.tensor(np.array(value.ids), dtype=dtype), None)

    def _register_tensor(self, tensor: Any, annotation: Head | UnsupportedError | None) -> Any:
        self.uses_float32 |= tensor.dtype == torch.float32 and annotation is None
        self._traced[_get_address(tensor)] = tensor, annotation
        return tensor

    def _is_traced(self, item: Any) -> bool:
        is_dense = isinstance(item, torch.Tensor) and item.layout == torch.strided
        return is_dense and _get_address(item) in self._traced


def _get_address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())
