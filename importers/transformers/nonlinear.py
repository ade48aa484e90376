"""Rules for scikit-learn's power, quantile and spline transformers."""

from functools import partial
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.interpolate import BSpline, PPoly
from sklearn.preprocessing._data import BOUNDS_THRESHOLD

from ...errors import UnsupportedError
from ...runtime.arrays import Floats
from ..tabular.operations import (
    MAX_VALUE,
    ColumnOperation,
    NonlinearOperation,
    find_crossings,
    next_float,
)
from ..tabular.values import is_sparse_matrix
from .tracer import Columns, TransformContext


def make_box_cox(exponent: float, dtype: np.dtype[Any]) -> NonlinearOperation:
    return NonlinearOperation(lambda x: special.boxcox(x, exponent), dtype, 0, excludes_low=True)


def make_yeo_johnson(exponent: float, dtype: np.dtype[Any]) -> NonlinearOperation:
    return NonlinearOperation(partial(stats.yeojohnson, lmbda=exponent), dtype)


def trace_power_transformer(context: TransformContext) -> Columns:
    step, dtype = context.step, context.dtype
    make_operation = make_box_cox if step.method == "box-cox" else make_yeo_johnson
    operations = [make_operation(exponent, dtype) for exponent in step.lambdas_]
    if step.method != "box-cox" and hasattr(step, "_yeo_johnson_transform"):
        # Older releases have their own formula, which rounds differently from SciPy's.
        functions = (partial(step._yeo_johnson_transform, lmbda=value) for value in step.lambdas_)
        operations = [NonlinearOperation(function, dtype) for function in functions]
    columns = [
        context.apply_nonlinear(column, operation).append_operations(operation.cast)
        for column, operation in zip(context.columns, operations, strict=True)
    ]
    if not step.standardize:
        return columns
    # The inner scaler needs only the dtype of its input, which is that of the output.
    table = None if context.table is None else np.asarray(context.output)
    return context.tracer.trace_step(step._scaler, columns, table)[0]


def trace_quantile_transformer(context: TransformContext) -> Columns:
    step, dtype = context.step, context.dtype
    if is_sparse_matrix(context.table):
        raise UnsupportedError(
            "QuantileTransformer skips the zeros of a sparse matrix; pass it a dense table"
        )
    context.record_ranges(step.quantiles_[0], step.quantiles_[-1])
    outputs = []
    for column, quantiles in zip(context.columns, step.quantiles_.T, strict=True):
        # The function jumps on both sides of a repeated quantile.
        knots = [quantiles, next_float(quantiles[1:][np.diff(quantiles) == 0])]
        if step.output_distribution == "normal":
            first, last = quantiles[:1], next_float(quantiles[-1:])
            knots += [
                np.interp([0.5], step.references_, quantiles),
                find_crossings((ColumnOperation(np.subtract, BOUNDS_THRESHOLD, dtype),), first),
                find_crossings((ColumnOperation(np.add, BOUNDS_THRESHOLD, dtype),), last),
                np.interp([BOUNDS_THRESHOLD, 1 - BOUNDS_THRESHOLD], step.references_, quantiles),
            ]
        function = partial(step._transform_col, quantiles=quantiles, inverse=False)
        # Near probability 1, the normal quantile function magnifies float32 steps to about 0.1.
        is_smooth = dtype == np.float64 or step.output_distribution == "uniform"
        operation = NonlinearOperation(
            function, dtype, knots=np.concat(knots) if is_smooth else None
        )
        outputs.append(context.apply_nonlinear(column, operation).append_operations(operation.cast))
    return outputs


def trace_spline_transformer(context: TransformContext) -> Columns:
    step, dtype, outputs = context.step, context.dtype, []
    for column, spline in zip(context.get_unmixed_columns(), step.bsplines_, strict=True):
        low, high = spline.t[spline.k], spline.t[-spline.k - 1]
        count = spline.c.shape[1] - (not step.include_bias)
        if isinstance(step.knots, str):
            context.record_range(column, low, high)
        if low == high:
            outputs += [column.to_piecewise_constant()] * count
        elif step.extrapolation == "periodic":
            outputs += [context.tabulate(column)] * count
        else:
            for coefficients in spline.c.T[:count]:
                basis = BSpline(spline.t, coefficients, spline.k)
                operation = _make_basis_operation(basis, step.extrapolation, dtype)
                output = context.apply_nonlinear(column, operation)
                outputs.append(output.append_operations(operation.cast))
    return outputs


def _make_basis_operation(
    basis: Any, extrapolation: str, dtype: np.dtype[Any]
) -> NonlinearOperation:
    low, high = basis.t[basis.k], basis.t[-basis.k - 1]
    slopes = basis([low, high], nu=1) if extrapolation == "linear" else np.zeros(2)

    def evaluate(x: Any) -> Any:
        if extrapolation == "continue":
            return basis(x)
        inside = np.clip(x.astype(np.float64), low, high)
        return basis(inside) + (x - inside) * np.where(x < low, *slopes)

    polynomial = PPoly.from_spline(basis)
    turning_points = np.append(basis.t, _find_roots(polynomial, 1))
    knots = np.append(basis.t, _find_roots(polynomial, 2))
    limits = (low, high) if extrapolation == "error" else (-MAX_VALUE, MAX_VALUE)
    return NonlinearOperation(
        evaluate, dtype, limits[0], limits[1], turning_points=turning_points, knots=knots
    )


def _find_roots(polynomial: Any, order: int) -> Floats:
    """Return the isolated real roots of the derivative of this `order`."""
    roots: Floats = polynomial.derivative(order).roots(discontinuity=False)
    return roots[np.isfinite(roots)]
