"""The schema of a fitted estimator, whether or not it can be encoded."""

from contextlib import suppress
from typing import Any

from sklearn.pipeline import Pipeline

from ...errors import UnsupportedError
from ..tabular.columns import Column
from ..tabular.schema import Schema
from ..transformers.tracer import ColumnTracer
from .registry import UnknownAdapter, create_adapter


class _TolerantTracer(ColumnTracer):
    """Continues past unknown steps, and records the features that reach them unread."""

    def trace_step(self, step: Any, columns: list[Column], table: Any) -> tuple[list[Column], Any]:
        unread = {c.source for c in columns if c.projection is None} - self.read_features
        try:
            return super().trace_step(step, columns, table)
        except UnsupportedError:
            self.opaque_features |= unread
            return columns, table


def get_estimator_schema(model: Any) -> Schema:
    adapter, tracer = create_adapter(model), _TolerantTracer()
    features = range(adapter.n_features)
    # An unknown step may change the number of columns, which misaligns the later steps.
    with suppress(ValueError, LookupError):
        adapter.trace_inputs(list(map(Column, features)), tracer)
    parameters = model.get_params() if isinstance(adapter, UnknownAdapter) else {}
    if any(isinstance(value, Pipeline) for value in parameters.values()):
        tracer.opaque_features.update(features)
    # Where the model does not store its categories, they may be numbers or text.
    tracer.opaque_features |= {f for f, hint in tracer.categories.items() if not hint.known}
    names, opaque = adapter.get_feature_names(()), frozenset(tracer.opaque_features)
    return Schema(
        len(features),
        None if names is None else tuple(map(str, names)),
        tracer.categories,
        frozenset(features) - tracer.read_features - opaque,
        opaque,
        adapter.replaces_spaces,
    )
