"""The rule for `FunctionTransformer`: symbolic execution of NumPy code, or else tabulation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...errors import UnsupportedError
from ..tabular.columns import Column
from ..tabular.operations import ColumnOperation, NonlinearOperation, next_float
from ..tabular.values import get_numeric_dtype, is_number, is_pandas
from .tracer import Columns, TransformContext

_POSITIVE = {"low": 0, "excludes_low": True}
_EVEN = {"turning_points": (0,), "knots": (0,)}
_UNARY_FUNCTIONS: dict[np.ufunc, dict[str, Any]] = {
    **dict.fromkeys([np.log, np.log2, np.log10], _POSITIVE),
    **dict.fromkeys([np.cbrt, np.tanh, np.arctan, np.arcsinh], {"knots": (0,)}),  # noqa: RUF024
    **dict.fromkeys([np.exp, np.expm1, np.exp2, np.negative], {}),  # noqa: RUF024
    **dict.fromkeys([np.absolute, np.fabs, np.square], _EVEN),
    np.log1p: {"low": -1, "excludes_low": True},
    np.sqrt: {"low": 0},
    np.arcsin: {"low": -1, "high": 1, "knots": (0,)},
}
"""The `NonlinearOperation` fields of each supported function."""
_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}


class SymbolicColumn(NDArrayOperatorsMixin):
    """Stands for a table in a user's function, and records the elementwise operations on it.

    Any other use raises `TypeError` or `AttributeError`.
    """

    def __init__(self, context: TransformContext, column: Column, dtype: np.dtype[Any]) -> None:
        self._context, self._column, self._dtype = context, column, dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        constants = [value for value in inputs if value is not self]
        is_elementwise = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
        if options or not is_elementwise or not all(map(is_number, constants)):
            return NotImplemented

        def function(values: Any) -> Any:
            return ufunc(*(values if value is self else value for value in inputs))

        dtype = function(np.zeros(0, self._dtype)).dtype
        if ufunc in _COMPARISONS and constants:
            levels = np.array(
                [constants[0], _to_float_dtype(self._dtype).type(constants[0])], float
            )
            column = self._column.discretize([*levels, *next_float(levels)])
        elif ufunc in (np.maximum, np.minimum) and constants:
            bounds = (constants[0], None) if ufunc is np.maximum else (None, constants[0])
            return self.clip(*bounds)
        else:
            column = self._apply_ufunc(ufunc, function, inputs, _to_float_dtype(dtype))
        return SymbolicColumn(self._context, column, dtype)

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError("a symbolic column has no values")

    __bool__ = __array__

    def astype(self, dtype: Any) -> SymbolicColumn:
        dtype, column = np.dtype(dtype), self._column
        if dtype.kind == "f":
            column = column.append_operations(ColumnOperation.from_dtype(dtype))
        else:
            column = self._context.tabulate(column)
        return SymbolicColumn(self._context, column, dtype)

    def clip(self, lower: Any = None, upper: Any = None, out: None = None) -> SymbolicColumn:
        cast = _to_float_dtype(self._dtype).type
        low, high = (None if bound is None else float(cast(bound)) for bound in (lower, upper))
        return SymbolicColumn(self._context, self._column.clip(low, high), self._dtype)

    def fillna(self, value: float) -> SymbolicColumn:
        column = self._context.impute(self._column, float(value), is_constant=True)
        return SymbolicColumn(self._context, column, self._dtype)

    def copy(self) -> SymbolicColumn:
        return self

    toarray = todense = to_numpy = copy

    def _apply_ufunc(
        self, ufunc: np.ufunc, function: Callable[[Any], Any], inputs: Any, dtype: np.dtype[Any]
    ) -> Column:
        column, is_first = self._column, inputs[0] is self
        constant = inputs[-1] if is_first else inputs[0]
        properties = _UNARY_FUNCTIONS.get(ufunc)
        if constant is not self:
            is_shift = ufunc is np.add or (ufunc is np.subtract and is_first)
            is_scale = ufunc is np.multiply or (ufunc is np.divide and is_first)
            if is_shift or (is_scale and constant > 0):
                return column.append_operations(ColumnOperation(ufunc, constant, dtype))
            if is_scale or ufunc is np.subtract:
                properties = {}
            elif ufunc is np.divide:
                properties = _POSITIVE
            elif ufunc is np.power and is_first:
                is_natural = constant > 0 and constant % 1 == 0
                properties = _EVEN if is_natural else {"low": 0, "excludes_low": constant < 0}
        elif ufunc is np.reciprocal and self._dtype.kind == "f":
            properties = _POSITIVE
        if properties is None:
            return self._context.tabulate(column)
        return self._context.apply_nonlinear(
            column, NonlinearOperation(function, dtype, **properties)
        )


def trace_function(
    context: TransformContext, function: Callable[[Any], Any], column: Column, dtype: Any
) -> Column:
    """Return `function` of `column`, whose values have `dtype`. Raises if it is not elementwise."""
    result = function(SymbolicColumn(context, column, get_numeric_dtype(dtype) or np.dtype(float)))
    if not isinstance(result, SymbolicColumn):
        raise TypeError(f"the function returned a {type(result).__name__}")
    return result._column


def trace_function_transformer(context: TransformContext) -> Columns:
    step, table = context.step, context.table
    if step.func is None:
        context.read_columns = context.columns if step.validate else []
        return context.columns
    context.name += f"({getattr(step.func, '__name__', step.func)})"
    columns, options = context.get_unmixed_columns(), step.kw_args or {}
    if is_pandas(table, "DataFrame") and not step.validate:
        dtypes = table.dtypes.tolist()
    else:
        table = np.asarray(table) if is_pandas(table, "DataFrame") else table
        dtypes = [getattr(table, "dtype", None)] * len(columns)
    try:
        return [
            trace_function(context, lambda x: step.func(x, **options), column, dtype)
            for column, dtype in zip(columns, dtypes, strict=True)
        ]
    except Exception as error:  # noqa: BLE001 - the function is arbitrary code
        if len({column.source for column in columns}) > 1:
            raise UnsupportedError(
                f"the step {context.name} cannot be encoded exactly, as it takes several features "
                f"and is not elementwise NumPy code ({type(error).__name__}: {error}); give each "
                "column its own FunctionTransformer in a ColumnTransformer"
            ) from None
    varying = next((column for column in columns if column.chain is not None), None)
    if varying is None:
        breakpoints = tuple(item for column in columns for item in column.breakpoints)
        tabulated_by = max(column.tabulated_by for column in columns)
        output = Column(columns[0].source, None, breakpoints, tabulated_by=tabulated_by)
    else:
        output = context.tabulate(varying)
    return [output] * _count_outputs(context)


def _count_outputs(context: TransformContext) -> int:
    """Return the function's column count. Before there is a table, try it on a row of ones."""
    step, sample = context.step, np.ones((1, len(context.columns)))
    if context.table is not None:
        return int((*context.output.shape, 1)[1])
    if step.feature_names_out is not None:
        return len(step.get_feature_names_out())
    try:
        if hasattr(step, "feature_names_in_"):
            import pandas as pd

            return int(
                step.transform(pd.DataFrame(sample, columns=step.feature_names_in_)).shape[1]
            )
        return int(step.transform(sample).shape[1])
    except Exception:  # noqa: BLE001 - it may take text; the count is checked later
        return len(context.columns)


def _to_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)
