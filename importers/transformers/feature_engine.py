"""The rule for the column-wise steps of feature-engine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ..tabular.columns import Column
from ..tabular.knowledge import Categories
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.values import get_column_dtype, get_distinct
from .functions import trace_function
from .nonlinear import make_box_cox, make_yeo_johnson
from .tracer import Columns, TransformContext

type _VariableRule = Callable[[TransformContext, Any, Column], dict[Any, Column]]
"""Maps the name and column of one of `variables_` to the columns that it replaces or adds."""


def trace_step(context: TransformContext) -> Columns:
    step = context.step
    columns = dict(zip(step.feature_names_in_, context.columns, strict=True))
    classes = [cls.__name__ for cls in type(step).__mro__]
    if "BaseSelector" in classes:
        context.read_columns = []
    elif "SklearnTransformerWrapper" in classes:
        context.read_columns = []
        return _trace_wrapper(context, columns)
    elif rule := next((_RULES[name] for name in classes if name in _RULES), None):
        context.read_columns = [columns[name] for name in step.variables_]
        if any(column.projection for column in context.read_columns):
            context.get_unmixed_columns()
        for name in step.variables_:
            columns |= rule(context, name, columns[name])
    else:
        raise UnsupportedError(
            f"feature_engine.{context.name} cannot be encoded exactly, as it is not a known "
            "deterministic function of one column; apply it to the data first"
        )
    names = step.get_feature_names_out() if context.table is None else context.output.columns
    return [columns[name] for name in names]


def _trace_wrapper(context: TransformContext, columns: dict[Any, Column]) -> Columns:
    step, table = context.step, context.table
    if hasattr(step, "features_to_drop_"):
        return [column for name, column in columns.items() if name not in step.features_to_drop_]
    if table is not None and not hasattr(table, "columns"):
        import pandas as pd

        table = pd.DataFrame(table, columns=step.feature_names_in_)
    inputs = [columns[name] for name in step.variables_]
    part = None if table is None else table[step.variables_]
    outputs, _ = context.tracer.trace_step(step.transformer_, inputs, part)
    if type(step.transformer_).__name__ == "OneHotEncoder":
        return [column for name, column in columns.items() if name not in step.variables_] + outputs
    return list((columns | dict(zip(step.variables_, outputs, strict=True))).values())


def _get_input_dtype(context: TransformContext, name: Any) -> np.dtype[Any]:
    return get_column_dtype(context.table, context.step.feature_names_in_.index(name))


def _trace_encoder(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    step = context.step
    known = get_distinct(step.encoder_dict_[name])
    encoded = context.encode(column, Categories(known, getattr(step, "unseen", None) == "raise"))
    suffixes = ["nan" if label == "" else label for label in step.encoder_dict_[name]]
    is_expanded = hasattr(step, "_get_new_features_name")
    return dict.fromkeys([f"{name}_{s}" for s in suffixes] if is_expanded else [name], encoded)


def _trace_imputer(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    is_statistic = getattr(context.step, "imputation_method", "") in ("mean", "median", "frequent")
    fill_value = context.step.imputer_dict_[name]
    return {name: context.impute(column, fill_value, is_constant=not is_statistic)}


def _trace_indicator(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    return {f"{name}_na": column.to_piecewise_constant()}


def _trace_discretizer(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    edges = context.step.binner_dict_[name]
    if hasattr(edges, "best_estimator_"):  # a tree, which compares in float32
        tree = edges.best_estimator_.tree_
        column = column.append_operations(ColumnOperation.from_dtype(np.float32))
        return {name: column.discretize(next_float(tree.threshold[tree.feature >= 0]))}
    context.limit_inputs(column, edges[0], edges[-1])
    if len(edges) > 2:
        context.record_range(column, edges[1], edges[-2])
    return {name: column.discretize(next_float(edges[1:-1]))}


def _trace_capper(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    step = context.step
    clipped = column.clip(step.left_tail_caps_.get(name), step.right_tail_caps_.get(name))
    indicator = clipped.to_piecewise_constant()
    added = (f"{name}_left", f"{name}_right") if getattr(step, "add_indicators", False) else ()
    return {name: clipped} | dict.fromkeys(added, indicator)


def _trace_cyclical(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
    return dict.fromkeys([f"{name}_sin", f"{name}_cos"], context.tabulate(column))


def _make_power_rule(make_operation: Callable[[float, Any], Any]) -> _VariableRule:
    def trace(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
        operation = make_operation(context.step.lambda_dict_[name], _get_input_dtype(context, name))
        return {name: context.apply_nonlinear(column, operation)}

    return trace


def _make_formula_rule(formula: Callable[[Any, Any, Any], Any]) -> _VariableRule:
    def trace(context: TransformContext, name: Any, column: Column) -> dict[Any, Column]:
        step, dtype = context.step, _get_input_dtype(context, name)
        return {name: trace_function(context, lambda x: formula(step, name, x), column, dtype)}

    return trace


def _compute_log(step: Any, name: Any, x: Any) -> Any:
    shift = getattr(step, "C_", 0)
    x = x.astype(float) + (shift[name] if isinstance(shift, dict) else shift)
    return np.log(x) if step.base == "e" else np.log10(x)


_FORMULAS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "LogTransformer": _compute_log,
    "LogCpTransformer": _compute_log,
    "PowerTransformer": lambda step, _, x: np.power(x.astype(float), step.exp),
    "ReciprocalTransformer": lambda _, __, x: 1 / x.astype(float),
    "ArcsinTransformer": lambda _, __, x: np.arcsin(np.sqrt(x)),
    "ArcSinhTransformer": lambda step, _, x: np.arcsinh((x.astype(float) - step.loc) / step.scale),
    "MeanNormalizationScaler": lambda step, name, x: (
        (x - np.float64(step.mean_[name])) / np.float64(step.range_[name])
    ),
}
_RULES: dict[str, _VariableRule] = {
    "CategoricalMethodsMixin": _trace_encoder,
    **dict.fromkeys(
        ["MeanMedianImputer", "ArbitraryNumberImputer", "EndTailImputer", "CategoricalImputer"],
        _trace_imputer,
    ),
    "CyclicalFeatures": _trace_cyclical,
    "AddMissingIndicator": _trace_indicator,
    **dict.fromkeys(["BaseDiscretiser", "DecisionTreeDiscretiser"], _trace_discretizer),
    **dict.fromkeys(["Winsorizer", "ArbitraryOutlierCapper"], _trace_capper),
    "BoxCoxTransformer": _make_power_rule(make_box_cox),
    "YeoJohnsonTransformer": _make_power_rule(make_yeo_johnson),
    **{name: _make_formula_rule(formula) for name, formula in _FORMULAS.items()},
}
