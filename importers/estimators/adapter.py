"""The interface between the importer and one kind of fitted estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from joblib import parallel_config

from ...errors import UnsupportedError
from ...models.classifier import Core
from ...models.decision import Argmax, DecisionRule
from ...models.features import FeatureSpace, Name
from ...models.forest import Forest
from ...models.link import IDENTITY, Link
from ...models.response import Response
from ...runtime.arrays import Ints
from ..fit_state import get_input_names
from ..tabular.columns import Column
from ..tabular.containers import TableBuilder
from ..tabular.knowledge import Categories
from ..tabular.table_space import TableSpace
from ..transformers.tracer import ColumnTracer

PREDICTION, PROBABILITY, DECISION = "predict", "predict_proba", "decision_function"


class Transform(Protocol):
    def trace(
        self, columns: list[Column], table: Any, tracer: ColumnTracer | None = None
    ) -> tuple[list[Column], Any]: ...

    def transform(self, table: Any) -> Any: ...


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The transforms from the user's table to an estimator's input columns."""

    container: TableBuilder
    transforms: tuple[Transform, ...] = ()
    forests: list[Forest] = field(default_factory=list)
    """Collects the forest of each tree-based member as it is lowered."""

    def append(self, transform: Transform) -> Preprocessing:
        return replace(self, transforms=(*self.transforms, transform))

    def trace(self, table: Any) -> tuple[list[Column], Any]:
        """Return the estimator's columns as functions of the features, and their values."""
        columns = list(map(Column, range(len(self.container.space))))
        for transform in self.transforms:
            columns, table = transform.trace(columns, table)
        return columns, table

    def transform(self, table: Any) -> Any:
        for transform in self.transforms:
            table = transform.transform(table)
        return table


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """An estimator over one feature space: its core, its decision rule and its numeric outputs."""

    space: FeatureSpace
    core: Core
    rule: DecisionRule
    rounding_tolerance: float
    dtype: Any
    """The floating-point type of the estimator's outputs."""
    responses: Mapping[str, Response] = field(default_factory=dict)
    """By method name. A classifier has them only with two classes, and for the second."""
    threshold: float = 0.5
    probability_scale: float | None = None
    """With more than two classes: the factor from scores to `predict_proba`, if there is one."""

    def with_cutoff(self, response: Response, level: float, *, strict: bool) -> ScoreModel:
        """Pick the second class iff `response` reaches `level` or, if `strict`, exceeds it."""
        rule, tolerance = response.make_rule(self.core, self.space.domain, level, None, strict)
        threshold = self.threshold
        if (probability := self.responses.get(PROBABILITY)) is not None:
            score = response.link.direction * response.link.find_crossing(level, strict=strict)[0]
            boundary = probability.link.bound(score, score)
            threshold = level if response is probability else float(np.mean(boundary))
        return replace(self, rule=rule, rounding_tolerance=tolerance, threshold=threshold)


type Lowering = Callable[[TableSpace], ScoreModel]
"""Serves every space with the same kinds of features, whatever their ranges."""


class EstimatorAdapter(ABC):
    """Reads one fitted estimator. Only `check_supported` and `lower` may refuse it."""

    rule: DecisionRule = Argmax(zero_is_positive=False)
    splits_on_missing = False
    """Whether a split may separate missing values from all numbers."""
    requires_fit = True
    """Whether scikit-learn's `check_is_fitted` applies to the estimator."""

    def __init__(self, model: Any) -> None:
        self.model, self.name = model, type(model).__name__
        self.members: list[EstimatorAdapter] = []
        """The adapters of the estimators inside a meta-estimator."""
        self.base_class = type(model)
        """The registered class that selected this adapter."""

    @abstractmethod
    def lower(self, preprocessing: Preprocessing) -> Lowering: ...

    def check_supported(self) -> None:
        """Raise `UnsupportedError` for any option that `lower` would not encode exactly."""
        return

    @property
    def n_features(self) -> int:
        return self.members[0].n_features if self.members else int(self.model.n_features_in_)

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        """Return the input names, spelled as in `available_names`, if the model has any."""
        if self.members:
            return self.members[0].get_feature_names(available_names)
        return get_input_names(self.model)

    @property
    def replaces_spaces(self) -> bool:
        """Whether the library stores feature names with underscores for spaces."""
        return bool(self.members) and self.members[0].replaces_spaces

    def get_missing_sentinels(self) -> dict[int, float]:
        """Return the number that the estimator reads as missing, for each column that has one."""
        return {}

    def get_categories(self) -> dict[int, Categories]:
        """Return what is known about the columns that the estimator itself reads as categories."""
        return {}

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        """Record in `tracer` how the estimator reads `columns`."""
        for member in self.members:
            member.trace_inputs(columns, tracer)
        if not self.members:
            for column_index, hint in self.get_categories().items():
                tracer.mark_categorical(columns[column_index], hint, self.name)
            tracer.mark_estimator_inputs(columns, self.get_missing_sentinels())

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        """The class labels, which a regressor does not have."""
        classes = tuple(np.asarray(getattr(self.model, "classes_", ())).tolist())
        if len(classes) != 1:
            return classes
        # A model fitted on one class is constant. It gets a second class that it never predicts.
        (label,) = classes
        return (type(label)(0), type(label)(1)) if label in (0, 1) else (label, None)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        """Return the link from the score to each numeric output, keyed by method name."""
        return {} if self.classes else {PREDICTION: IDENTITY}

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        is_constant = np.size(getattr(self.model, "classes_", ())) == 1
        links = {} if len(self.classes) > 2 or is_constant else self.get_links(dtype)
        weights = (1.0,) if core.n_outputs == 1 else (-1.0, 1.0)
        responses = {name: Response(link, None, tolerance, weights) for name, link in links.items()}
        return ScoreModel(space, core, self.rule, tolerance, dtype, responses)

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        """Call a method of `model`, the outermost object, which may wrap `self.model`."""
        # Threads cost more than they save on a few rows, and add a forest's trees in any order.
        with parallel_config(backend="sequential"):
            return getattr(model, method)(table)

    def predict(self, model: Any, table: Any) -> Ints:
        """Return indices into `classes`."""
        labels = np.ravel(self.call_method(model, PREDICTION, table)).tolist()
        return np.array([self._class_indices.get(label, -1) for label in labels], np.int64)

    def compute_response(self, model: Any, method: str, table: Any) -> Any:
        outputs = np.asarray(self.call_method(model, method, table))
        # A float32 probability is compared in float32, as FixedThresholdClassifier does.
        outputs = outputs.reshape(len(outputs), -1)[:, -1]
        return outputs if method == PROBABILITY else outputs.astype(np.float64)

    def get_response(self, score_model: ScoreModel, methods: Sequence[str]) -> tuple[str, Response]:
        """Return the first of `methods` that the estimator has, with its response."""
        method = next((name for name in methods if hasattr(self.model, name)), methods[0])
        if method not in score_model.responses:
            raise UnsupportedError(
                f"{self.name}.{method} cannot be encoded exactly inside another estimator; "
                f"explain the {self.name} itself, or use sparse_explanation"
            )
        return method, score_model.responses[method]

    def make_unsupported_error(self, option: str, advice: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} {option} cannot be encoded exactly; {advice}")

    def make_multioutput_error(self) -> UnsupportedError:
        return self.make_unsupported_error(
            "with several targets or labels per row", "fit one model for each"
        )

    @cached_property
    def _class_indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.classes)}
