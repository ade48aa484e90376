"""Imports a PyTorch module as an operator graph, by tracing one forward pass."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...errors import InputError, SufficitError, UnsupportedError
from ...models.graph.builder import SymbolicTensor
from ...models.graph.heads import Head
from ...models.specification import TensorSpec
from ...models.traced import TracedModel, UnknownInputSizeError
from ...runtime.arrays import Floats
from .recorder import Recorder

_SHAPE_ERRORS = RuntimeError, ValueError, IndexError, TypeError
_MAX_INFERRED_SIDE = 64
_CONVOLUTIONS = torch.nn.modules.conv._ConvNd


def import_torch(
    module: Any, shape: int | Sequence[int] | None = None, output_count: int = 0
) -> TorchModel:
    """Import a copy of `module` in evaluation mode.

    `shape` is that of one input without the batch axis, or only its number of elements. A
    positive `output_count` keeps only the first outputs, which have that many elements.
    """
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            f"a PyTorch model must be a plain torch.nn.Module, not a {type(module).__name__}; "
            "export any other to ONNX"
        )
    module = copy.deepcopy(module).cpu().eval()
    dtype = next((weights.dtype for weights in module.parameters()), torch.float32)
    if dtype not in (torch.float32, torch.float64):
        raise UnsupportedError(f"the module holds {dtype}; convert it with .float()")
    return TorchModel(module, (1, *_infer_shape(module, shape, dtype)), dtype, output_count)


class TorchModel(TracedModel):
    def __init__(self, module: Any, shape: tuple[int, ...], dtype: Any, output_count: int) -> None:
        self._module, self._dtype = module, dtype
        recorder = Recorder(math.prod(shape))
        inputs = recorder.create_inputs(shape, dtype)
        try:
            with torch.no_grad(), recorder:
                result = module(inputs)
        except SufficitError:
            raise
        except _SHAPE_ERRORS as error:
            raise InputError(
                f"the module cannot take an input of shape {shape}: {error}"
            ) from error
        values = [recorder.get_value(output) for output in _list_outputs(result)]
        if output_count:
            sizes = np.cumsum([math.prod(getattr(value, "shape", ())) for value in values])
            values = values[: np.searchsorted(sizes, output_count) + 1]
        label = values[0] if len(values) == 1 and isinstance(values[0], Head) else None
        if not label and not (values and all(isinstance(v, SymbolicTensor) for v in values)):
            raise UnsupportedError(
                "the module must return a label, or tensors that depend on its input"
            )
        scores = None if label else SymbolicTensor(np.concatenate([v.ids for v in values], None))
        input_type = np.dtype(np.float32 if dtype == torch.float32 else np.float64)
        self.inputs = (TensorSpec("input", shape, input_type),)
        self.outputs = tuple(TensorSpec(f"output {i}", v.shape) for i, v in enumerate(values))
        float_type = np.dtype(np.float32) if recorder.uses_float32 else input_type
        super().__init__(recorder.tracer, scores, label, float_type)

    def run_row(self, row: Floats) -> tuple[Floats, int | None]:
        with torch.no_grad():
            result = self._module(
                torch.tensor(row, dtype=self._dtype).reshape(self.inputs[0].shape)
            )
        outputs = _list_outputs(result)[: len(self.outputs)]
        flat = np.concatenate([output.double().numpy() for output in outputs], None)
        return flat, int(flat[0]) if self.head.labels else None

    def _make_mismatch_error(self, actual: Any, expected: Any) -> UnsupportedError:
        return UnsupportedError(
            "the module's output does not follow from its PyTorch operations alone: on a sample "
            f"input it is {actual}, but they give {expected}"
        )


def _list_outputs(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, list | tuple) else [result]


def _infer_shape(module: Any, shape: int | Sequence[int] | None, dtype: Any) -> tuple[int, ...]:
    """Return the shape that `module` accepts, among those that fit what is known."""
    if isinstance(shape, Sequence):
        return tuple(shape)
    kinds = torch.nn.Linear, _CONVOLUTIONS, torch.nn.Unflatten
    first_layer: Any = next((layer for layer in module.modules() if isinstance(layer, kinds)), None)
    if isinstance(first_layer, torch.nn.Unflatten):
        return (shape or math.prod(first_layer.unflattened_size),)
    if not isinstance(first_layer, _CONVOLUTIONS) and (shape or first_layer):
        return (shape or first_layer.in_features,)
    shapes = _iterate_image_shapes(first_layer, shape) if first_layer else iter(())
    accepted = (candidate for candidate in shapes if _accepts_shape(module, candidate, dtype))
    first_shape = next(accepted, None)
    if shape:
        return first_shape or (shape,)
    if first_shape is None or next(accepted, None):
        raise UnknownInputSizeError(
            "the module does not determine the size of its input; pass data= with one example, "
            "such as an array of shape (rows, channels, height, width)"
        )
    return first_shape


def _iterate_image_shapes(layer: Any, size: int | None) -> Iterator[tuple[int, ...]]:
    """Yield the flat shape of `size` elements, and the square ones for a convolution `layer`."""
    rank = len(layer.kernel_size)
    sides = range(1, _MAX_INFERRED_SIDE + 1)
    if size:
        yield (size,)
        side = round((size / layer.in_channels) ** (1 / rank))
        sides = range(side, side + (layer.in_channels * side**rank == size))
    for side in sides:
        if size or side**rank <= _MAX_INFERRED_SIDE**2:
            yield layer.in_channels, *[side] * rank


def _accepts_shape(module: Any, shape: tuple[int, ...], dtype: Any) -> bool:
    # A batch of one flat row would also pass for an unbatched Conv1d input with one channel.
    batch_size = 2 if len(shape) == 1 else 1
    try:
        with torch.no_grad():
            module(torch.zeros((batch_size, *shape), dtype=dtype))
    except _SHAPE_ERRORS:
        return False
    return True
