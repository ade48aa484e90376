"""Imports a fitted estimator, with any preprocessing before it."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...errors import InputError, SufficitError, UnsupportedError
from ...models.classifier import Classifier
from ...models.features import DomainOrigin, FeatureSpace
from ...models.forest import Forest
from ...runtime.arrays import Floats, Ints
from ...runtime.warning_filters import suppress_warnings
from ..self_check import agrees_with_reference
from ..tabular.columns import Column
from ..tabular.containers import TableBuilder
from ..tabular.coverage import cover_boolean_thresholds, cover_thresholds
from ..tabular.data import select_columns
from ..tabular.domains import infer_feature_names, infer_space
from ..tabular.operations import MAX_VALUE
from ..tabular.probes import get_base_point
from ..tabular.table_space import TableSpace
from ..tabular.values import format_values, is_missing, is_pandas
from ..transformers.tracer import ColumnTracer
from .adapter import PREDICTION, PROBABILITY, EstimatorAdapter, Lowering, Preprocessing
from .registry import create_adapter, validate_adapter

_MAX_CACHE_ENTRIES = 8


@dataclass(frozen=True, eq=False)
class _ReferenceEstimator:
    """The user's own model, as functions of points."""

    adapter: EstimatorAdapter
    container: TableBuilder

    def predict_classes(self, points: Floats) -> Ints:
        if not len(points):
            return np.zeros(0, np.int64)
        with suppress_warnings():
            return self.adapter.predict(self.adapter.model, self.container(points))

    def compute_response(self, method: str, points: Floats) -> Any:
        if not len(points):
            return np.zeros(0)
        with suppress_warnings():
            return self.adapter.compute_response(self.adapter.model, method, self.container(points))

    def find_error(self, points: Floats) -> Exception | None:
        try:
            if self.adapter.classes:
                self.predict_classes(points)
            else:
                self.compute_response(PREDICTION, points)
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (each library has its own exception types)
            return error
        return None


class EstimatorSource:
    def __init__(self, model: Any, table: Any, domains: Any) -> None:
        self._adapter = adapter = create_adapter(model)
        validate_adapter(adapter)
        available_names = [
            *(domains if hasattr(domains, "keys") else ()),
            *(table if is_pandas(table, "DataFrame") else ()),
        ]
        names = adapter.get_feature_names(available_names)
        n_features = adapter.n_features
        data = None if table is None else select_columns(table, names, n_features)
        tracer = ColumnTracer(data)
        adapter.trace_inputs(list(map(Column, range(n_features))), tracer)
        self._knowledge = knowledge = tracer.get_knowledge(n_features)
        self._dtypes = data.dtypes if data else [None] * n_features
        has_categorical_dtype = any(hasattr(dtype, "categories") for dtype in self._dtypes)
        self._is_frame = names is not None or has_categorical_dtype
        names = data.names if data else infer_feature_names(names, n_features, domains)
        self._lowerings: dict[Hashable, Lowering] = {}
        self._classifiers: dict[FeatureSpace, Classifier] = {}
        self.space = infer_space(names, data, domains, knowledge)
        self._member_forests: list[Forest] = []
        core = self.lower(self.space).core
        on_missing = any(member.splits_on_missing for member in _iterate_adapters(adapter))
        for forest in [core] if isinstance(core, Forest) else self._member_forests:
            self.space = cover_thresholds(
                self.space, forest, knowledge, splits_on_missing=on_missing
            )
        is_assumed = self.space.origins & DomainOrigin.ASSUMED > 0
        if isinstance(core, Forest) and is_assumed.any():
            real_space = replace(self.space, integral=self.space.integral & ~is_assumed)
            with suppress(InputError):  # such as a step that is encoded on integers only
                if isinstance(real_core := self.lower(real_space).core, Forest):
                    self.space = cover_boolean_thresholds(self.space, real_core)

    def lower(self, space: FeatureSpace) -> Classifier:
        if space not in self._classifiers:
            _evict_oldest(self._classifiers)
            with suppress_warnings():
                self._classifiers[space] = self._build_classifier(TableSpace.from_space(space))
        return self._classifiers[space]

    def _build_classifier(self, space: TableSpace) -> Classifier:
        if (is_too_large := space.max_magnitude > MAX_VALUE).any():
            name = space.get_names(is_too_large)[0]
            raise InputError(f"feature {name!r} has values beyond the limit of ±{MAX_VALUE:g}")
        container = TableBuilder(space, self._dtypes, self._knowledge, self._is_frame)
        reference = _ReferenceEstimator(self._adapter, container)
        if (lowering := self._lowerings.get(container.cache_key)) is not None:
            return _make_classifier(lowering, reference)
        container.check_limits()
        self._check_categories(space)
        try:
            lowering = self._adapter.lower(preprocessing := Preprocessing(container))
            self._member_forests = preprocessing.forests
            classifier = _make_classifier(lowering, reference)
            agrees = agrees_with_reference(classifier, _make_input_probes(space))
        except MemoryError:
            raise
        except Exception as error:
            _check_inputs_accepted(reference)
            if isinstance(error, SufficitError) or not isinstance(error, ValueError):
                raise
            cause = str(error).partition("\n")[0]  # such as a bin that a later encoder never saw
            raise InputError(f"the model fails on some rows of these domains: {cause}") from error
        if not agrees:
            raise UnsupportedError(
                f"this {self._adapter.name} does not predict as its parameters say, so it cannot "
                "be encoded exactly; it may be modified, or from an unsupported library version"
            )
        _evict_oldest(self._lowerings)
        self._lowerings[container.cache_key] = lowering
        return classifier

    def _check_categories(self, space: TableSpace) -> None:
        for feature, hint in self._knowledge.categories.items():
            if feature not in space.labels:
                raise UnsupportedError(
                    f"the model reads feature {space.names[feature]!r} as categories, but its "
                    f"domain is the range {space.describe_domain(feature)}; list its values"
                )
            if rejected := hint.find_rejected(space.labels[feature]):
                raise InputError(
                    f"feature {space.names[feature]!r} has the unknown category {rejected[0]!r}; "
                    f"the model takes only {format_values(hint.known)}"
                )


def _make_input_probes(space: TableSpace) -> Floats:
    """Return a base point, and one with each feature missing or at its last label, if it can be."""
    base_point = get_base_point(space)
    extreme_point = np.where(space.enumerated_mask, space.domain.high, base_point)
    return np.array([base_point, np.where(space.domain.missing, np.nan, extreme_point)])


def _check_inputs_accepted(reference: _ReferenceEstimator) -> None:
    """Name any category or missing value in the space on which the user's `predict` raises."""
    space = reference.container.space
    base_point, extreme_point = points = _make_input_probes(space)
    if (error := reference.find_error(points)) is None:
        return
    cause, features = str(error).partition("\n")[0], np.flatnonzero(base_point != extreme_point)
    for feature in () if reference.find_error(points[:1]) else features.tolist():
        point = np.where(np.arange(len(space)) == feature, extreme_point, base_point)
        if reference.find_error(point[None]):
            value = space.decode_value(feature, extreme_point[feature])
            subject = "missing values (NaN)" if is_missing(value) else f"the value {value!r}"
            raise InputError(
                f"feature {space.names[feature]!r} has {subject}, which the model refuses: {cause}"
            ) from error
    raise InputError(
        f"the model's predict refuses rows of these features and domains: {cause}"
    ) from error


def _make_classifier(lowering: Lowering, reference: _ReferenceEstimator) -> Classifier:
    space = reference.container.space
    model = lowering(space)
    probability, prediction = (
        replace(model.responses[method], predict=partial(reference.compute_response, method))
        if method in model.responses
        else None
        for method in (PROBABILITY, PREDICTION)
    )
    if not (classes := reference.adapter.classes):
        assert prediction is not None
        return Classifier.from_regressor(space, model.core, prediction)
    return Classifier(
        space,
        model.core,
        classes,
        reference.predict_classes,
        model.rule,
        model.rounding_tolerance,
        probability,
        prediction,
        model.threshold,
    ).with_rowwise_ties()


def _iterate_adapters(adapter: EstimatorAdapter) -> Iterator[EstimatorAdapter]:
    yield adapter
    for member in adapter.members:
        yield from _iterate_adapters(member)


def _evict_oldest(cache: dict[Any, Any]) -> None:
    """Drop the oldest entry but the first, which is for the data's own space."""
    if len(cache) > _MAX_CACHE_ENTRIES:
        del cache[list(cache)[1]]
