"""Meta-estimators around one estimator: pipelines, searches and decision thresholds."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from ...errors import InputError
from ...models.features import Name
from ...models.link import Link, make_affine
from ...runtime.arrays import Ints
from ..estimators.adapter import (
    DECISION,
    PROBABILITY,
    EstimatorAdapter,
    Lowering,
    Preprocessing,
    ScoreModel,
)
from ..estimators.registry import create_adapter
from ..fit_state import check_fitted
from ..overrides import find_overridden_method
from ..tabular.column_check import check_columns
from ..tabular.columns import Column
from ..tabular.table_space import TableSpace
from ..transformers.steps import StepSequence
from ..transformers.tracer import ColumnTracer


class DelegatingAdapter(EstimatorAdapter):
    """A wrapper that returns the outputs of the estimator inside it."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.members = [create_adapter(self._get_estimator())]

    def _get_estimator(self) -> Any:
        model = self.model
        if isinstance(model, FrozenEstimator):
            return model.estimator
        if hasattr(model, "refit") and not hasattr(model, "best_estimator_"):
            raise InputError(f"this {self.name} has no fitted model, as it has refit=False")
        return model.best_estimator_ if hasattr(model, "refit") else model.estimator_

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return self.members[0].classes

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return self.members[0].lower(preprocessing)

    def predict(self, model: Any, table: Any) -> Ints:
        return self.members[0].predict(model, table)

    def compute_response(self, model: Any, method: str, table: Any) -> Any:
        return self.members[0].compute_response(model, method, table)


class PipelineAdapter(DelegatingAdapter):
    requires_fit = False

    def _get_estimator(self) -> Any:
        return self.model.steps[-1][1]

    @cached_property
    def _steps(self) -> StepSequence:
        return StepSequence(list(_flatten_steps(self.model.steps[:-1])))

    @property
    def n_features(self) -> int:
        signature = self._steps.get_input_signature()
        return super().n_features if signature is None else signature[1]

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        signature = self._steps.get_input_signature()
        return super().get_feature_names(available_names) if signature is None else signature[0]

    @property
    def replaces_spaces(self) -> bool:
        return self._steps.get_input_signature() is None and super().replaces_spaces

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        super().trace_inputs(self._steps.trace(columns, None, tracer)[0], tracer)

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        preprocessing = preprocessing.append(self._steps)
        if self._steps.steps:
            check_columns(preprocessing.container, preprocessing.trace, preprocessing.transform)
        return super().lower(preprocessing)


def _flatten_steps(steps: list[tuple[str, Any]]) -> Iterator[Any]:
    for _, step in steps:
        if isinstance(step, Pipeline) and not find_overridden_method(step, Pipeline):
            yield from _flatten_steps(step.steps)
        # imbalanced-learn applies its samplers only during `fit`.
        elif not (step is None or isinstance(step, str) or hasattr(step, "fit_resample")):
            yield step


class RFEAdapter(PipelineAdapter):
    requires_fit = True

    def _get_estimator(self) -> Any:
        return self.model.estimator_

    @cached_property
    def _steps(self) -> StepSequence:
        return StepSequence([self.model])


class ThresholdAdapter(EstimatorAdapter):
    """`FixedThresholdClassifier` and `TunedThresholdClassifierCV`."""

    requires_fit = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not hasattr(model, "threshold"):  # a fixed threshold may wrap a fitted estimator
            check_fitted(model)
        self.members = [create_adapter(getattr(model, "estimator_", model.estimator))]

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return partial(self._apply_threshold, self.members[0].lower(preprocessing))

    def _apply_threshold(self, lowering: Lowering, space: TableSpace) -> ScoreModel:
        model, inner = self.model, lowering(space)
        is_auto = model.response_method == "auto"
        methods = (PROBABILITY, DECISION) if is_auto else (model.response_method,)
        method, response = self.members[0].get_response(inner, methods)
        if hasattr(model, "best_threshold_"):
            level, positive_label = model.best_threshold_, model._curve_scorer._get_pos_label()
        else:
            level, positive_label = model.threshold, model.pos_label
        level = 0.5 * (method == PROBABILITY) if level == "auto" else float(level)
        if positive_label in (None, self.classes[1]):
            return inner.with_cutoff(response, level, strict=False)
        # The first class's response is `1 - p` or `-d`, and the second class wins below `level`.
        shift = make_affine(1.0, -1.0, inner.dtype) if method == PROBABILITY else Link()
        return inner.with_cutoff(response.compose(shift), -level, strict=True)
