"""The tensor operations that ONNX and PyTorch share, composed from the nodes of a graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, UnsupportedError
from ...runtime.arrays import Floats, Ints
from .builder import (
    MAX_ACTIVATIONS,
    GraphBuilder,
    SymbolicTensor,
    check_size,
    to_finite_floats,
)
from .nonlinearities import Maximum, Product, Relu
from .smooth import Exp, Log, Power

type Constant = NDArray[Any]
type Tensor = SymbolicTensor | Constant

_UNBOUNDED = float(np.finfo(np.float32).max)
_MAX_PAIRWISE_SOFTMAX = 128


def require_constant(tensor: Any, role: str) -> Constant:
    if not isinstance(tensor, np.ndarray | np.generic | float | int):
        raise UnsupportedError(f"{role} must be constant, but depends on the input")
    return np.asarray(tensor)


def add_tensors(builder: GraphBuilder, a: Tensor, b: Tensor, factor: float = 1.0) -> SymbolicTensor:
    """Return `a + factor * b`."""
    if not isinstance(b, SymbolicTensor):
        terms, bias = [(builder.to_symbolic(a), 1.0)], to_finite_floats(b) * factor
        return builder.add_weighted_sum(terms, bias, rounded=_may_round(b, factor))
    if isinstance(a, SymbolicTensor):
        return builder.add_weighted_sum([(a, 1.0), (b, factor)])
    return builder.add_weighted_sum([(b, factor)], a)


def multiply_tensors(builder: GraphBuilder, a: Tensor, b: Tensor) -> SymbolicTensor:
    if not isinstance(a, SymbolicTensor):
        return builder.add_weighted_sum([(builder.to_symbolic(b), a)])
    if not isinstance(b, SymbolicTensor):
        return builder.add_weighted_sum([(a, b)])
    if np.array_equal(a.ids, b.ids):
        return builder.add_nonlinearity(Power(2), a)
    return builder.add_nonlinearity(Product(), a, b)


def divide_tensors(builder: GraphBuilder, a: Tensor, b: Tensor) -> SymbolicTensor:
    if isinstance(b, SymbolicTensor):
        return multiply_tensors(builder, a, builder.add_nonlinearity(Power(-1), b))
    divisor = to_finite_floats(b)
    if not divisor.all():
        raise InputError("it divides by 0")
    terms = [(builder.to_symbolic(a), 1 / divisor)]
    return builder.add_weighted_sum(terms, rounded=not is_power_of_two(divisor))


def raise_to_power(builder: GraphBuilder, base: Tensor, exponent: Tensor) -> SymbolicTensor:
    if not isinstance(exponent, SymbolicTensor):
        exponents, x = to_finite_floats(exponent), builder.to_symbolic(base)
        ids = np.broadcast_to(x.ids, np.broadcast_shapes(x.shape, exponents.shape)).copy()
        for value in np.unique(exponents[exponents != 1]).tolist():
            mask = np.broadcast_to(exponents == value, ids.shape)
            if value:
                ids[mask] = builder.add_nonlinearity(Power(value), SymbolicTensor(ids[mask])).ids
            else:
                ids[mask] = builder.to_symbolic(1.0).ids
        return SymbolicTensor(ids)
    logarithm: Tensor
    if isinstance(base, SymbolicTensor):
        logarithm = builder.add_nonlinearity(Log(), base)
    elif (to_finite_floats(base) > 0).all():
        logarithm = np.log(to_finite_floats(base))
    else:
        raise UnsupportedError("the base of a variable exponent must be positive")
    return builder.add_nonlinearity(Exp(), multiply_tensors(builder, logarithm, exponent))


def multiply_matrices(
    builder: GraphBuilder, a: Tensor, b: Tensor, factor: float = 1.0
) -> SymbolicTensor:
    """Return `factor * (a @ b)` by NumPy's rules."""
    if not (a.shape and b.shape and a.shape[-1] == b.shape[-min(len(b.shape), 2)]):
        raise InputError(f"the shapes {a.shape} and {b.shape} do not multiply")
    left = index_tensor(a, np.s_[None, :]) if len(a.shape) == 1 else a
    right = index_tensor(b, np.s_[:, None]) if len(b.shape) == 1 else b
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], -1)
    if isinstance(right, np.ndarray) and math.prod(right.shape[:-2]) == 1:
        ids = _apply_matrix(builder, builder.to_symbolic(left).ids, right, factor).reshape(shape)
    elif isinstance(left, np.ndarray) and math.prod(left.shape[:-2]) == 1:
        ids = _apply_matrix(builder, builder.to_symbolic(right).ids.mT, left.mT, factor)
        ids = ids.mT.reshape(shape)
    else:
        factors = index_tensor(left, np.s_[..., None]), index_tensor(right, np.s_[..., None, :, :])
        products = np.moveaxis(multiply_tensors(builder, *factors).ids, -2, 0)
        ids = builder.add_gather(products, np.full(1, factor), np.zeros(())).ids
    vector_axes = [axis for axis, tensor in ((-2, a), (-1, b)) if len(tensor.shape) == 1]
    return SymbolicTensor(ids.squeeze(tuple(vector_axes)))


def index_tensor(tensor: Tensor, index: Any) -> Tensor:
    return (
        SymbolicTensor(tensor.ids[index]) if isinstance(tensor, SymbolicTensor) else tensor[index]
    )


def apply_relu(builder: GraphBuilder, x: SymbolicTensor) -> SymbolicTensor:
    return builder.add_nonlinearity(Relu(), x)


def apply_leaky_relu(builder: GraphBuilder, x: SymbolicTensor, slope: Any) -> SymbolicTensor:
    # One ReLU beside a linear part relaxes more tightly than two ReLUs would.
    slope = to_finite_floats(require_constant(slope, "the slope"))
    terms = [(x, slope), (apply_relu(builder, x), 1 - slope)]
    return builder.add_weighted_sum(terms, rounded=bool((1 - (1 - slope) != slope).any()))


def take_maximum(builder: GraphBuilder, a: Tensor, b: Tensor) -> SymbolicTensor:
    a, b = (a, b) if isinstance(a, SymbolicTensor) else (b, a)
    return add_tensors(builder, apply_relu(builder, add_tensors(builder, a, b, -1.0)), b)


def take_minimum(builder: GraphBuilder, a: Tensor, b: Tensor) -> SymbolicTensor:
    a, b = (a, b) if isinstance(a, SymbolicTensor) else (b, a)
    return add_tensors(builder, a, apply_relu(builder, add_tensors(builder, a, b, -1.0)), -1.0)


def clip_tensor(builder: GraphBuilder, x: SymbolicTensor, low: Any, high: Any) -> SymbolicTensor:
    """Either bound may be `None`. If they cross, `high` wins."""
    low = np.asarray(-np.inf if low is None else require_constant(low, "the minimum"), np.float64)
    high = np.asarray(np.inf if high is None else require_constant(high, "the maximum"), np.float64)
    result = x if (low <= -_UNBOUNDED).all() else take_maximum(builder, x, np.minimum(low, high))
    if (high >= _UNBOUNDED).all():
        return result
    excess = apply_relu(builder, add_tensors(builder, x, high, -1.0))
    return add_tensors(builder, result, excess, -1.0)


def apply_softmax(
    builder: GraphBuilder, x: SymbolicTensor, axes: Sequence[int], *, log: bool
) -> SymbolicTensor:
    """Use `1 / sum_j exp(x_j - x_i)`, which relaxes best, unless the pairs are too many."""
    moved = np.moveaxis(x.ids, axes, range(len(axes)))
    logits = SymbolicTensor(moved.reshape(-1, *moved.shape[len(axes) :]))
    is_pairwise = len(logits.ids) <= _MAX_PAIRWISE_SOFTMAX
    reference = logits if is_pairwise else sum_axes(builder, logits, [0], keep=True, mean=True)
    shifted = add_tensors(builder, index_tensor(logits, np.s_[:, None]), reference, -1.0)
    powers = builder.add_nonlinearity(Exp(), shifted)
    total = sum_axes(builder, powers, [0], keep=False, mean=False)
    if log:
        minuend = np.zeros(()) if is_pairwise else index_tensor(shifted, np.s_[:, 0])
        result = add_tensors(builder, minuend, builder.add_nonlinearity(Log(), total), -1.0)
    else:
        dividend = np.ones(()) if is_pairwise else index_tensor(powers, np.s_[:, 0])
        result = divide_tensors(builder, dividend, total)
    return SymbolicTensor(np.moveaxis(result.ids.reshape(moved.shape), range(len(axes)), axes))


def apply_batch_norm(
    builder: GraphBuilder, x: SymbolicTensor, statistics: Sequence[Any], epsilon: float
) -> SymbolicTensor:
    """`statistics` holds the scale, the shift, the mean and the variance of each channel."""
    arrays = (to_finite_floats(require_constant(array, "the statistics")) for array in statistics)
    scale, shift, mean, variance = (
        array.reshape(array.shape + (1,) * (x.ids.ndim - 1 - array.ndim)) for array in arrays
    )
    if not (variance + epsilon > 0).all():
        raise InputError("a variance is not positive")
    # Two nodes, so that the rounding analysis sees the magnitudes of both the mean and the shift.
    terms = [(add_tensors(builder, x, mean, -1.0), scale / np.sqrt(variance + epsilon))]
    return builder.add_weighted_sum(terms, shift, rounded=True)


def concatenate_tensors(
    builder: GraphBuilder, parts: Sequence[Tensor], axis: int
) -> SymbolicTensor:
    return SymbolicTensor(np.concatenate([builder.to_symbolic(part).ids for part in parts], axis))


def pad_tensor(
    builder: GraphBuilder, x: SymbolicTensor, widths: Ints, value: Any
) -> SymbolicTensor:
    """`widths` has the amounts before and after each axis. A negative amount crops."""
    check_tensor_size(math.prod((widths.clip(0).sum(axis=1) + x.shape).tolist()))
    if not widths.any():
        return x
    padding_id = builder.to_symbolic(to_finite_floats(value)).ids.item()
    ids = np.pad(x.ids, widths.clip(0), constant_values=padding_id)
    crops = (slice(-before, after or None) for before, after in widths.clip(None, 0).tolist())
    return SymbolicTensor(ids[tuple(crops)])


def sum_axes(
    builder: GraphBuilder, x: SymbolicTensor, axes: Sequence[int], *, keep: bool, mean: bool
) -> SymbolicTensor:
    ids = _merge_leading_axes(x.ids, axes)
    count = np.full(1, len(ids) if mean else 1.0)
    total = builder.add_gather(ids, 1 / count, np.zeros(()), rounded=not is_power_of_two(count))
    return SymbolicTensor(np.expand_dims(total.ids, tuple(axes))) if keep else total


def maximize_axes(
    builder: GraphBuilder, x: SymbolicTensor, axes: Sequence[int], *, keep: bool
) -> SymbolicTensor:
    ids = _merge_leading_axes(x.ids, axes)
    result = SymbolicTensor(ids[0, ...])
    if len(ids) > 1:
        result = builder.add_nonlinearity(Maximum(len(ids)), *map(SymbolicTensor, ids))
    return SymbolicTensor(np.expand_dims(result.ids, tuple(axes))) if keep else result


def resample_axis(
    builder: GraphBuilder, x: SymbolicTensor, axis: int, matrix: Floats
) -> SymbolicTensor:
    """Apply a mostly zero `matrix` of shape (new length, old length) along `axis`."""
    tap_count = int(np.count_nonzero(matrix, axis=1).max())
    taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, :tap_count]
    weights = np.take_along_axis(matrix, taps, 1).T
    check_tensor_size(x.ids.size // matrix.shape[1] * len(matrix))
    ids = np.moveaxis(x.ids, axis, 0)[taps.T]
    if len(weights) == 1 and (weights == 1).all():
        return SymbolicTensor(np.moveaxis(ids[0], 0, axis))
    weights = weights.reshape(weights.shape + (1,) * (x.ids.ndim - 1))
    result = builder.add_gather(ids, weights, np.zeros(()), rounded=True)
    return SymbolicTensor(np.moveaxis(result.ids, 0, axis))


def check_tensor_size(size: int) -> int:
    return check_size(size, MAX_ACTIVATIONS, "values in one tensor")


def is_power_of_two(numbers: Any) -> bool:
    return bool((np.abs(np.frexp(numbers)[0]) == 0.5).all())


def _apply_matrix(builder: GraphBuilder, ids: Ints, weights: Constant, factor: float) -> Ints:
    matrix: Constant = weights.reshape(weights.shape[-2:])
    product = builder.add_dense(
        ids.reshape(-1, len(matrix)),
        matrix if factor == 1 else to_finite_floats(matrix) * factor,
        np.zeros(matrix.shape[1]),
        rounded=_may_round(matrix, factor),
    )
    return product.ids.reshape(*ids.shape[:-1], -1)


def _merge_leading_axes(ids: Ints, axes: Sequence[int]) -> Ints:
    moved = np.moveaxis(ids, axes, range(len(axes)))
    return moved.reshape(-1, *moved.shape[len(axes) :])


def _may_round(numbers: Constant, factor: float) -> bool:
    """Whether `numbers * factor` can round. A product of two float32 numbers fits a float64."""
    if is_power_of_two(factor):
        return False
    with np.errstate(over="ignore"):
        return not all((np.float32(a) == np.asarray(a)).all() for a in (numbers, factor))
