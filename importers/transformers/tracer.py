"""Traces columns symbolically through fitted transformers, with one registered rule for each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from ...errors import UnsupportedError
from ...models.features import Sentinel
from ..fit_state import check_fitted
from ..overrides import find_overridden_method
from ..registry import Registry, get_class_key
from ..tabular.columns import Column
from ..tabular.data import ReferenceData
from ..tabular.knowledge import Categories, FittedRange, InputLimit, ModelKnowledge
from ..tabular.operations import MAX_VALUE, ColumnOperation, NonlinearOperation, is_cast
from ..tabular.values import get_float_dtype, is_sparse_matrix
from .rule_table import BUILTIN_RULES

type Columns = list[Column]
type TransformerRule = Callable[[TransformContext], Columns]
"""Maps the input columns of a fitted transformer to its output columns."""

TRANSFORMERS = Registry[TransformerRule]("sufficit.transformers", BUILTIN_RULES)


class ColumnTracer:
    """One pass through the steps. With a table, it also learns the dtypes in which they round."""

    def __init__(self, data: ReferenceData | None = None) -> None:
        self.data = data
        self.knowledge = ModelKnowledge()
        self.categories = self.knowledge.categories
        self.read_features: set[int] = set()
        self.opaque_features: set[int] = set()
        """The features whose type the model does not reveal."""

    def trace_step(self, step: Any, columns: Columns, table: Any) -> tuple[Columns, Any]:
        """Return the output columns of `step`, and its transform of `table` unless that is None."""
        if isinstance(step, FrozenEstimator):
            step = step.estimator
        # imbalanced-learn applies its samplers only during `fit`.
        if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
            return ([] if isinstance(step, str) and step == "drop" else columns), table
        rule, context = _find_rule(step), TransformContext(self, step, columns, table)
        if table is None and not hasattr(step, "steps") and not hasattr(step, "transformer_list"):
            check_fitted(step)
        context.check_column_count(len(columns), getattr(step, "n_features_in_", None), "input")
        outputs = rule(context)
        self.mark_read(context.read_columns)
        if table is not None:
            context.check_column_count(len(outputs), (*context.output.shape, 1)[1], "output")
        return outputs, context.output

    def mark_read(self, columns: Iterable[Column]) -> None:
        self.read_features |= {column.source for column in columns if column.projection is None}

    def mark_categorical(self, column: Column, hint: Categories, step: str) -> Column:
        """Record that `step` looks up the values of `column`, so its feature is enumerated."""
        _check_unmixed(column, step)
        if column.chain is not None:
            hint = replace(
                hint, fill_values=column.fill_values, missing_sentinels=column.missing_sentinels
            )
            hint = hint if is_cast(column.chain) else Categories()
            previous = self.categories.get(column.source)
            if previous is None or (hint.rejects_unknown and not previous.rejects_unknown):
                self.categories[column.source] = hint
        return column.to_piecewise_constant()

    def mark_estimator_inputs(self, columns: Columns, sentinels: Mapping[int, float]) -> None:
        """Record that an estimator reads `columns`, with these missing values besides NaN."""
        self.mark_read(columns)
        transformed = {column.source for column in columns if not column.is_identity}
        transformed.update(self.categories)
        for index, value in sentinels.items():
            if (feature := columns[index].source) not in transformed:
                self.knowledge.sentinels[feature] = Sentinel(value, matches_nan=True)

    def get_knowledge(self, feature_count: int) -> ModelKnowledge:
        return replace(self.knowledge, ignored=frozenset(range(feature_count)) - self.read_features)


class TransformContext:
    """The argument of a rule: a fitted `step` and its input `columns`.

    A rule is called first with `table` None, to infer the domains, and then with sample rows.
    """

    def __init__(self, tracer: ColumnTracer, step: Any, columns: Columns, table: Any) -> None:
        self.tracer, self.step, self.columns, self.table = tracer, step, columns, table
        self.name = type(step).__name__
        self.read_columns = columns
        """A rule narrows this if the step forwards or drops columns without reading them."""
        self._output: Any = None

    @property
    def output(self) -> Any:
        """The step's transform of `table`."""
        if self._output is None and (table := self.table) is not None:
            self._output = self.step.transform(table.copy() if hasattr(table, "copy") else table)
        return self._output

    @output.setter
    def output(self, table: Any) -> None:
        self._output = table

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The float type in which the step computes."""
        return get_float_dtype(self.output)

    def apply(self, function: np.ufunc, constants: Any) -> None:
        """Add, subtract, multiply or divide each of `columns` by its entry of `constants`."""
        if function in (np.multiply, np.divide) and not (np.asarray(constants) > 0).all():
            raise UnsupportedError(f"this {self.name} has a scale that is not positive")
        dtype = self.dtype
        self.columns = [
            column.append_operations(ColumnOperation(function, constant, dtype))
            for column, constant in zip(self.columns, constants, strict=True)
        ]

    def divide(self, constants: Any) -> None:
        """Divide as scikit-learn's scalers do, which multiply a sparse matrix by the reciprocal."""
        if is_sparse_matrix(self.table):
            self.apply(np.multiply, 1 / constants)
        else:
            self.apply(np.divide, constants)

    def apply_nonlinear(self, column: Column, operation: NonlinearOperation) -> Column:
        _check_unmixed(column, self.name)
        if column.chain is not None:
            self.tracer.knowledge.range_dependent.add(column.source)
            if min(-operation.low, operation.high) < MAX_VALUE:
                self.limit_inputs(column.append_operations(operation.cast), *operation.bounds)
        return column.append_operations(operation)

    def tabulate(self, column: Column) -> Column:
        """Return an arbitrary function of `column`, which is evaluated on each of its values."""
        _check_unmixed(column, self.name)
        if column.chain is None:
            return column
        self.tracer.knowledge.range_dependent.add(column.source)
        return replace(column, chain=None, tabulated_by=self.name)

    def encode(self, column: Column, categories: Categories) -> Column:
        """Return a function of `column` that looks its value up among `categories`."""
        return self.tracer.mark_categorical(column, categories, self.name)

    def impute(
        self, column: Column, fill_value: Any, *, is_constant: bool, missing_value: Any = np.nan
    ) -> Column:
        """Return `column` with `missing_value` replaced. A statistic is not `is_constant`."""
        if is_constant:
            self.tracer.knowledge.constant_imputed.add(column.source)
        return replace(
            column,
            fill_values=column.fill_values + (fill_value,) * is_constant,
            missing_sentinels=(*column.missing_sentinels, missing_value),
        )

    def limit_inputs(self, column: Column, low: float, high: float) -> None:
        """Record that the step is undefined unless `low <= column <= high`."""
        if column.chain is not None:
            self.tracer.knowledge.range_dependent.add(column.source)
            self.tracer.knowledge.limits.append(
                InputLimit(column, float(low), float(high), self.name)
            )

    def record_ranges(self, lows: Any, highs: Any, variances: Any = None) -> None:
        """Record what the step saw of each of `columns` in its training data."""
        variances = np.zeros(len(self.columns)) if variances is None else variances
        for column, *statistics in zip(self.columns, lows, highs, variances, strict=True):
            self.record_range(column, *statistics)

    def record_range(
        self,
        column: Column,
        low: float,
        high: float,
        variance: float = 0.0,
        *,
        is_magnitude: bool = False,
    ) -> None:
        """Record a `FittedRange`."""
        is_unaltered = column.chain is not None and not (column.projection or column.fill_values)
        if self.table is None and is_unaltered and np.isfinite([low, high, variance]).all():
            fitted = FittedRange(column, float(low), float(high), float(variance), is_magnitude)
            self.tracer.knowledge.fitted_ranges.append(fitted)

    def get_unmixed_columns(self) -> Columns:
        """Return `columns`, for a nonlinear step, which cannot follow a projection."""
        for column in self.columns:
            _check_unmixed(column, self.name)
        return self.columns

    def check_column_count(self, traced: int, actual: int | None, kind: str) -> None:
        if actual not in (None, traced):
            raise UnsupportedError(
                f"the step {self.name} has {actual} {kind} columns where {traced} were traced; "
                "give each FunctionTransformer that changes the column count feature_names_out"
            )


def _check_unmixed(column: Column, step: str) -> None:
    if column.projection is not None:
        raise UnsupportedError(
            f"{step} after {column.projection.step} cannot be encoded exactly, since its inputs "
            "depend on several features; put it first, or follow the projection only with scalers "
            "and a linear model or an MLP"
        )


def _find_rule(step: Any) -> TransformerRule:
    if (match := TRANSFORMERS.find(step)) is None:
        cause = "no rule is registered for it"
    elif method := find_overridden_method(step, match[0]):
        cause = f"it has its own {method}"
    else:
        return match[1]
    raise UnsupportedError(
        f"the step {get_class_key(type(step))} cannot be encoded exactly, as {cause}. Apply it to "
        "the data first and explain the rest of the pipeline, register a rule under the entry "
        "point group sufficit.transformers, or use sparse_explanation"
    )
