"""Rules for the steps that route columns: pipelines, unions and selectors."""

from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ..tabular.operations import ColumnOperation
from ..tabular.values import get_column_dtype
from .tracer import Columns, TransformContext


def trace_pipeline(context: TransformContext) -> Columns:
    columns, table, context.read_columns = context.columns, context.table, []
    for _, step in context.step.steps:
        columns, table = context.tracer.trace_step(step, columns, table)
    context.output = table
    return columns


def trace_feature_union(context: TransformContext) -> Columns:
    outputs, context.read_columns = [], []
    for name, branch in context.step.transformer_list:
        outputs += _trace_branch(context, name, branch, context.columns, context.table)
    return outputs


def trace_column_transformer(context: TransformContext) -> Columns:
    step, table, outputs, context.read_columns = context.step, context.table, [], []
    for name, branch, selection in step.transformers_:
        if indices := list(step._transformer_to_input_indices[name]):
            key = indices[0] if np.isscalar(selection) else indices
            part = None if table is None else getattr(table, "iloc", table)[:, key]
            columns = [context.columns[index] for index in indices]
            outputs += _trace_branch(context, name, branch, columns, part)
    return outputs


def trace_selector(context: TransformContext) -> Columns:
    return [context.columns[index] for index in context.step.get_support(indices=True)]


def _trace_branch(
    context: TransformContext, name: str, branch: Any, columns: Columns, table: Any
) -> Columns:
    columns, table = context.tracer.trace_step(branch, columns, table)
    if (weight := (context.step.transformer_weights or {}).get(name)) is None:
        return columns
    if np.ndim(weight) or not weight > 0:
        raise UnsupportedError(
            f"the transformer_weights of a {context.name} must be positive numbers; got {weight!r}"
        )
    weighted = None if table is None or not columns else table * weight
    return [
        column.append_operations(
            ColumnOperation(np.multiply, weight, get_column_dtype(weighted, index))
        )
        for index, column in enumerate(columns)
    ]
