"""Rules for scikit-learn's affine transformers: scalers and linear projections."""

import numpy as np

from ..tabular.columns import Column, Projection
from ..tabular.values import is_sparse_matrix
from .tracer import Columns, TransformContext


def trace_standard_scaler(context: TransformContext) -> Columns:
    step = context.step
    if step.mean_ is not None:
        context.record_ranges(step.mean_, step.mean_, step.var_)
    if step.with_mean:
        context.apply(np.subtract, step.mean_.astype(context.dtype))
    if step.with_std:
        is_sparse = is_sparse_matrix(context.table)
        context.divide(step.scale_ if is_sparse else step.scale_.astype(context.dtype))
    return context.columns


def trace_robust_scaler(context: TransformContext) -> Columns:
    step = context.step
    if step.with_centering and not is_sparse_matrix(context.table):
        context.record_ranges(step.center_, step.center_)
        context.apply(np.subtract, step.center_)
    if step.with_scaling:
        context.divide(step.scale_)
    return context.columns


def trace_min_max_scaler(context: TransformContext) -> Columns:
    step = context.step
    context.record_ranges(step.data_min_, step.data_max_)
    context.apply(np.multiply, step.scale_)
    context.apply(np.add, step.min_)
    return _clip_columns(context, *step.feature_range)


def trace_max_abs_scaler(context: TransformContext) -> Columns:
    for column, magnitude in zip(context.columns, context.step.max_abs_, strict=True):
        context.record_range(column, magnitude, magnitude, is_magnitude=True)
    context.divide(context.step.scale_)
    return _clip_columns(context, -1, 1)


def trace_projection(context: TransformContext) -> Columns:
    step = context.step
    weights = np.asarray(step.components_.T, np.float64)
    mean = np.asarray(getattr(step, "mean_", np.zeros(len(weights))), np.float64)
    if hasattr(step, "mean_"):
        context.record_ranges(mean, mean)
    # The mean is projected in the dtype of the fit, whatever the dtype of the rows.
    roundoff = float(max(np.finfo(context.dtype).eps, np.finfo(step.components_.dtype).eps))
    offset, magnitude = -mean @ weights, abs(mean) @ abs(weights)
    projection = Projection(
        context.name, context.columns, context.table, weights, offset, magnitude, roundoff
    )
    context.columns = [Column(output, projection=projection) for output in range(weights.shape[1])]
    if getattr(step, "whiten", False):
        scale = np.sqrt(step.explained_variance_)
        context.apply(np.divide, np.maximum(scale, np.finfo(scale.dtype).eps))
    return context.columns


def _clip_columns(context: TransformContext, low: float, high: float) -> Columns:
    if not context.step.clip:
        return context.columns
    bounds = np.array([low, high], context.dtype).tolist()
    return [column.clip(*bounds) for column in context.get_unmixed_columns()]
