"""The preprocessing steps in front of an estimator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..fit_state import get_input_names
from ..tabular.columns import Column
from .tracer import ColumnTracer


@dataclass(frozen=True, eq=False)
class StepSequence:
    steps: Sequence[Any]

    def get_input_signature(self) -> tuple[tuple[str, ...] | None, int] | None:
        """Return the names, if any, and the count of the columns at fit time, if a step has it."""
        for step in self.steps:
            if hasattr(step, "n_features_in_"):
                return get_input_names(step), step.n_features_in_
        return None

    def trace(
        self, columns: list[Column], table: Any, tracer: ColumnTracer | None = None
    ) -> tuple[list[Column], Any]:
        """Return the output columns, and the transform of `table` unless that is None."""
        tracer = tracer or ColumnTracer()
        for step in self.steps:
            columns, table = tracer.trace_step(step, columns, table)
        return columns, table

    def transform(self, table: Any) -> Any:
        for step in self.steps:
            table = step.transform(table)
        return table
