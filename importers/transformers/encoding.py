"""Rules for scikit-learn's encoders, discretisers and imputers."""

from typing import Any

import numpy as np
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from ...models.features import Sentinel
from ..tabular.coverage import RANGE_TOLERANCE
from ..tabular.knowledge import Categories
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.values import get_distinct, get_float_dtype, is_missing, is_number
from .tracer import Columns, TransformContext


def trace_binarizer(context: TransformContext) -> Columns:
    threshold = float(context.step.threshold)
    for column in context.columns:
        above = next_float(threshold + 4 * RANGE_TOLERANCE * abs(threshold))
        context.record_range(column, threshold, above)
    # NumPy may or may not round the threshold to the table's dtype, so both get a breakpoint.
    levels = next_float([threshold, get_float_dtype(context.table).type(threshold)])
    return [column.discretize(levels) for column in context.get_unmixed_columns()]


def trace_discretizer(context: TransformContext) -> Columns:
    outputs, cast = [], ColumnOperation.from_dtype(context.dtype)
    for column, edges in zip(context.get_unmixed_columns(), context.step.bin_edges_, strict=True):
        context.record_range(column, edges[0], edges[-1])
        binned = column.append_operations(cast).discretize(edges[1:-1])
        outputs += [binned] * (1 if context.step.encode == "ordinal" else len(edges) - 1)
    return outputs


def trace_encoder(context: TransformContext) -> Columns:
    step, outputs = context.step, []
    if isinstance(step, OneHotEncoder):
        widths = step._n_features_outs
    else:
        is_multiclass = getattr(step, "target_type_", None) == "multiclass"
        widths = [len(step.classes_) if is_multiclass else 1] * len(context.columns)
    rejects_unknown = getattr(step, "handle_unknown", None) == "error"
    ordered = isinstance(step, OrdinalEncoder) and not isinstance(step.categories, str)
    for column, known, width in zip(context.columns, step.categories_, widths, strict=True):
        categories = Categories(get_distinct(known), rejects_unknown, ordered)
        outputs += [context.encode(column, categories)] * width
    return outputs


def trace_imputer(context: TransformContext) -> Columns:
    step, columns = context.step, _isolate_sentinel(context)
    is_constant = step.strategy == "constant"
    outputs = []
    for column, fill in zip(columns, step.statistics_, strict=True):
        if step.strategy in ("mean", "median") and not step.keep_empty_features:
            context.record_range(column, fill, fill)
        if step.keep_empty_features or fill == fill:
            missing_value = step.missing_values
            outputs += [
                context.impute(column, fill, is_constant=is_constant, missing_value=missing_value)
            ]
    return outputs + (
        _trace_indicators(context, columns, step.indicator_) if step.add_indicator else []
    )


def trace_missing_indicator(context: TransformContext) -> Columns:
    return _trace_indicators(context, _isolate_sentinel(context), context.step)


def _isolate_sentinel(context: TransformContext) -> Columns:
    """Record the step's `missing_values`, and give a numeric one a cell of its own."""
    value = context.step.missing_values
    if is_missing(value):
        return context.columns
    for column in context.columns:
        if column.is_identity:
            context.tracer.knowledge.sentinels.setdefault(column.source, Sentinel(value))
    if not is_number(value):
        return context.columns
    if isinstance(value, int | float):  # NumPy rounds a Python scalar to the table's dtype
        value = float(get_float_dtype(context.table).type(value))
    return [
        column.add_breakpoints([value, next_float(value)], is_constant_between=True)
        for column in context.get_unmixed_columns()
    ]


def _trace_indicators(context: TransformContext, columns: Columns, indicator: Any) -> Columns:
    context.get_unmixed_columns()
    return [columns[index].to_piecewise_constant() for index in np.asarray(indicator.features_)]
