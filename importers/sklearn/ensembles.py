"""Voting, bagging and stacking, as weighted sums of their members' outputs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.tree import BaseDecisionTree

from ...models.decision import Argmax, IntervalRule
from ...models.features import Name
from ...models.link import IncreasingStage, Link, get_eps
from ...models.network import Layer
from ...models.response import Response
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import (
    PREDICTION,
    PROBABILITY,
    EstimatorAdapter,
    Lowering,
    Preprocessing,
    ScoreModel,
)
from ..estimators.network_lowering import NetworkAdapter, make_layer
from ..estimators.registry import create_adapter, validate_adapter
from ..estimators.weighted_sum import WeightedSum
from ..fit_state import get_input_names
from ..tabular.columns import Column
from ..tabular.table_space import TableSpace
from ..tabular.values import is_sparse_matrix
from ..transformers.tracer import ColumnTracer
from .linear import LinearAdapter
from .trees import ForestAdapter

_MAX_ENUMERATED_VOTERS = 16


class _EnsembleAdapter(EstimatorAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.members = [create_adapter(member) for member in model.estimators_]

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return partial(self._lower_sum, self._lower_members(preprocessing), WeightedSum(self.name))

    def _lower_members(self, preprocessing: Preprocessing) -> list[Lowering]:
        return [member.lower(preprocessing) for member in self.members]

    def _lower_sum(
        self, lowerings: list[Lowering], weighted_sum: WeightedSum, space: TableSpace
    ) -> ScoreModel:
        return self._combine_members([lowering(space) for lowering in lowerings], weighted_sum)

    @abstractmethod
    def _combine_members(
        self, models: list[ScoreModel], weighted_sum: WeightedSum
    ) -> ScoreModel: ...

    def _scale_probabilities(self, model: ScoreModel, matrix: Floats) -> Floats:
        """Turn a matrix that multiplies a member's probabilities into one for its scores."""
        if model.probability_scale is None or model.core.n_outputs != len(self.classes):
            raise self._make_multiclass_error()
        return model.probability_scale * matrix

    def _make_multiclass_error(self) -> Exception:
        return self.make_unsupported_error(
            "with more than two classes, except over the probabilities of trees and forests,",
            "explain one of its members, or use sparse_explanation",
        )


class VotingAdapter(_EnsembleAdapter):
    def _get_weights(self) -> Floats:
        weights = self.model._weights_not_none
        return np.ones(len(self.members)) if weights is None else np.array(weights, np.float64)

    def _is_hard(self) -> bool:
        return getattr(self.model, "voting", None) == "hard"

    def check_supported(self) -> None:
        if len(self.classes) > 2 and self._is_hard():
            raise self._make_multiclass_error()

    def _combine_members(self, models: list[ScoreModel], weighted_sum: WeightedSum) -> ScoreModel:
        weights = self._get_weights()
        fractions = weights / weights.sum()
        if len(self.classes) > 2:
            matrices = [fraction * np.eye(len(self.classes)) for fraction in fractions]
            matrices = list(map(self._scale_probabilities, models, matrices, strict=True))
            model = weighted_sum.add_scores(models, matrices, np.zeros(len(self.classes)))
            return replace(model, probability_scale=1.0)
        method = PROBABILITY if self.classes else PREDICTION
        if self._is_hard():
            responses = list(map(self._get_vote, self.members, models, strict=True))
        else:
            pairs = zip(self.members, models, strict=True)
            responses = [member.get_response(model, [method])[1] for member, model in pairs]
        model, response = weighted_sum.add_responses(models, responses, fractions)
        if hasattr(self.model, method):
            model = replace(model, responses={method: response})
        if not self.classes:
            return model
        level = _find_majority_level(weights) if self._is_hard() else 0.5
        return replace(model.with_cutoff(response, level, strict=True), threshold=0.5)

    def _get_vote(self, member: EstimatorAdapter, model: ScoreModel) -> Response:
        """Return the member's class index as a step function of its score."""
        rule, n_outputs = model.rule, model.core.n_outputs
        if not isinstance(rule, Argmax | IntervalRule):
            option = f"with hard votes of a {member.name} that is itself a nonlinear ensemble"
            raise self.make_unsupported_error(option, "use voting='soft'")
        goal = rule.make_goal(n_outputs, 1, True, bool, 0.0)
        compare = np.less if goal.strict[0] else np.less_equal
        step = Link((IncreasingStage(partial(compare, -goal.offsets[0])),))
        return Response(step, None, model.rounding_tolerance, tuple(goal.weights[0]))


def _find_majority_level(weights: Floats) -> float:
    """Return a fraction of the weight strictly between the losing and the winning coalitions."""
    if len(weights) > _MAX_ENUMERATED_VOTERS:
        return 0.5 + 0.25 / len(weights) * bool((weights == 1).all())
    totals = np.zeros(1)
    for weight in weights:
        totals = np.append(totals, totals + weight)
    wins = totals > totals[::-1]
    return float((totals[wins].min() + totals[~wins].max()) / 2 / weights.sum())


@dataclass(frozen=True, eq=False)
class _ColumnSelection:
    indices: Ints

    def trace(
        self, columns: list[Column], table: Any, tracer: ColumnTracer | None = None
    ) -> tuple[list[Column], Any]:
        return [columns[i] for i in self.indices], None if table is None else self.transform(table)

    def transform(self, table: Any) -> Any:
        return (table.tocsr() if is_sparse_matrix(table) else np.asarray(table))[:, self.indices]


class BaggingAdapter(VotingAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._selections = list(map(_ColumnSelection, model.estimators_features_))

    @property
    def n_features(self) -> int:
        return int(self.model.n_features_in_)

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        return get_input_names(self.model)

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        tracer.mark_read(columns)  # the ensemble validates every column
        for member, selection in zip(self.members, self._selections, strict=True):
            member.trace_inputs(selection.trace(columns, None)[0], tracer)

    def _lower_members(self, preprocessing: Preprocessing) -> list[Lowering]:
        pairs = zip(self.members, self._selections, strict=True)
        return [member.lower(preprocessing.append(selection)) for member, selection in pairs]

    def _get_weights(self) -> Floats:
        return np.ones(len(self.members))

    def _is_hard(self) -> bool:
        return bool(self.classes) and not hasattr(self.members[0].model, PROBABILITY)


def create_bagging_adapter(model: Any) -> EstimatorAdapter:
    has_trees = all(isinstance(member, BaseDecisionTree) for member in model.estimators_)
    return ForestAdapter(model) if has_trees else BaggingAdapter(model)


class _PassthroughAdapter(NetworkAdapter):
    """The final estimator's weights on the input columns, which are its `model`."""

    def read_layers(self) -> list[Layer]:
        return [make_layer(self.model, 0.0)]

    def make_score_model(self, space: Any, core: Any, tolerance: float, dtype: Any) -> ScoreModel:
        return ScoreModel(space, core, self.rule, tolerance, dtype)

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return np.dtype(np.float32 if getattr(table, "dtype", None) == np.float32 else np.float64)


class StackingAdapter(_EnsembleAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._final = create_adapter(model.final_estimator_)

    def check_supported(self) -> None:
        if not isinstance(self._final, LinearAdapter):
            option = f"with a final {self._final.name}"
            raise self.make_unsupported_error(option, "use a linear final_estimator")
        validate_adapter(self._final)
        if len(self.classes) > 2 and set(self._get_methods()) != {PROBABILITY}:
            raise self._make_multiclass_error()

    def _get_methods(self) -> list[str]:
        return [method for method in self.model.stack_method_ if method is not None]

    def _read_final_layer(self) -> Layer:
        assert isinstance(self._final, LinearAdapter)
        return self._final.read_layers()[0]

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        super().trace_inputs(columns, tracer)
        if self.model.passthrough:
            tracer.mark_estimator_inputs(columns, {})

    def _lower_members(self, preprocessing: Preprocessing) -> list[Lowering]:
        lowerings = super()._lower_members(preprocessing)
        if self.model.passthrough:
            weights = self._read_final_layer().weights[-self.n_features :]
            lowerings.append(_PassthroughAdapter(weights).lower(preprocessing))
        return lowerings

    def _combine_members(self, models: list[ScoreModel], weighted_sum: WeightedSum) -> ScoreModel:
        layer, count, n_classes = self._read_final_layer(), len(self.members), len(self.classes)
        if n_classes > 2:
            blocks = np.split(layer.weights[: count * n_classes], count)
            matrices = list(map(self._scale_probabilities, models, blocks, strict=False))
            matrices += [np.eye(n_classes)] * self.model.passthrough
            return weighted_sum.add_scores(models, matrices, layer.bias)
        responses = []
        for member, model, method in zip(self.members, models, self._get_methods(), strict=False):
            if self.classes and method == PREDICTION:
                raise self.make_unsupported_error("over class labels", "use stack_method='auto'")
            responses.append(member.get_response(model, [method])[1])
        responses += [Response(Link(), None, model.rounding_tolerance) for model in models[count:]]
        weights = np.append(layer.weights[:count, 0], np.ones(len(models) - count))
        model, score = weighted_sum.add_responses(models, responses, weights, float(layer.bias[0]))
        score = replace(score, rounding_tolerance=score.rounding_tolerance + get_eps(model.dtype))
        links = self._final.get_links(model.dtype)
        model = replace(
            model, responses={name: score.compose(link) for name, link in links.items()}
        )
        return model.with_cutoff(score, 0.0, strict=True) if self.classes else model
