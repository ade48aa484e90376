"""XGBoost's estimators and boosters."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from ...errors import InputError
from ...models.classifier import Core
from ...models.features import FeatureSpace, Name
from ...models.link import IDENTITY, Link, get_eps, make_exp, make_sigmoid
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import PREDICTION, PROBABILITY, ScoreModel
from ..estimators.forest_lowering import TreeAdapter, TreeArrays, TreeEnsemble, expand_to_outputs
from ..tabular.columns import Column
from ..tabular.knowledge import Categories
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.probes import ColumnReader
from ..tabular.values import encode_categories, is_pandas

_LOGISTIC = ("binary:logistic", "reg:logistic")
_CLASSIFICATION = (*_LOGISTIC, "binary:logitraw", "binary:hinge", "multi:softprob", "multi:softmax")
_EXPONENTIAL = "count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"
_IDENTITY = (
    "reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror",
    "reg:quantileerror", "binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map",
)  # fmt: skip
_EPS = get_eps(np.float32)


class XGBoostAdapter(TreeAdapter):
    output_dtype, splits_on_missing = np.float32, True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._is_booster = not hasattr(model, "get_booster")
        self._booster = model if self._is_booster else model.get_booster()
        missing = None if self._is_booster else model.missing
        self._missing = np.nan if missing is None else float(np.float32(missing))
        try:
            self._learner = json.loads(self._booster.save_raw("json"))["learner"]
        except ValueError as error:
            raise InputError(f"this XGBoost {self.name} is not fitted, or is damaged") from error
        self._objective = self._learner["objective"]["name"]
        self._n_outputs = max(int(self._learner["learner_model_param"]["num_class"]), 1)

    def check_supported(self) -> None:
        supported = _CLASSIFICATION if self.classes else (*_IDENTITY, *_EXPONENTIAL, *_LOGISTIC)
        if self._objective not in supported:
            option = f"with the objective {self._objective}"
            raise self.make_unsupported_error(option, "use binary:logistic or reg:squarederror")
        if self._learner["gradient_booster"]["name"] == "gblinear":
            raise self.make_unsupported_error(
                "with booster='gblinear'", "use trees, or LogisticRegression"
            )
        if int(self._learner["learner_model_param"]["num_target"]) > 1:
            raise self.make_multioutput_error()

    @property
    def n_features(self) -> int:
        return int(self._booster.num_features())

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        if not self._booster.feature_names:
            return None
        spelling = {str(name): name for name in available_names}
        return tuple(spelling.get(name, name) for name in self._booster.feature_names)

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        is_classifier = (
            self._objective in _CLASSIFICATION
            if self._is_booster
            else hasattr(self.model, "predict_proba")
        )
        return tuple(range(max(self._n_outputs, 2))) if is_classifier else ()

    @cached_property
    def _stored_categories(self) -> dict[int, list[Any]]:
        """The categories of the DataFrame that the model was fitted on."""
        return _read_stored_categories(self._booster)

    @property
    def _gbtree(self) -> Any:
        booster = self._learner["gradient_booster"]
        return booster.get("gbtree", booster)

    def get_missing_sentinels(self) -> dict[int, float]:
        if math.isnan(self._missing):
            return {}
        return dict.fromkeys(range(self.n_features), self.model.missing)

    def get_categories(self) -> dict[int, Categories]:
        return get_booster_categories(self._booster)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if self._objective in _EXPONENTIAL:
            return {PREDICTION: make_exp(dtype)}
        if self._objective == "binary:hinge":
            return {}
        link = IDENTITY if self._objective in _IDENTITY else make_sigmoid(dtype)
        if not self.classes:
            return {PREDICTION: link}
        return {} if self._is_booster and link is IDENTITY else {PROBABILITY: link}

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        model = super().make_score_model(space, core, tolerance, dtype)
        if self._objective == "binary:logitraw" and PROBABILITY in model.responses:
            # XGBClassifier returns the raw margin as its probability, and compares that with 0.5.
            return model.with_cutoff(model.responses[PROBABILITY], 0.5, strict=True)
        return model

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        if not self._is_booster:
            return getattr(model, method)(table)
        if method == PROBABILITY and self._objective == "multi:softmax":
            return softmax(model.inplace_predict(table, predict_type="margin"), axis=1)
        return model.inplace_predict(table)

    def predict(self, model: Any, table: Any) -> Ints:
        output = np.asarray(self.call_method(model, PREDICTION, table))
        if output.ndim == 2:
            return output.argmax(axis=1)
        if self._is_booster and self._n_outputs == 1:
            output = output > (0 if self._objective == "binary:logitraw" else 0.5)
        return output.astype(np.int64)

    def read_columns(self, table: Any) -> ColumnReader:
        if is_pandas(table, "DataFrame"):
            table = encode_categories(table, self._stored_categories)
        return ColumnReader(table, absent=np.nan)

    def add_special_cuts(self, column: Column, cast: ColumnOperation) -> Column:
        column = column.add_breakpoints([0, next_float(0)])  # a sparse matrix leaves zeros out
        if math.isnan(self._missing):
            return column
        return column.append_operations(cast).add_breakpoints(
            [self._missing, next_float(self._missing)]
        )

    def map_special_values(self, values: Floats, column_index: int, table: Any) -> Floats:
        return np.where(values == self._missing, np.nan, values)

    def read_ensemble(self) -> TreeEnsemble:
        booster, model = self._learner["gradient_booster"], self._gbtree["model"]
        count = len(model["trees"])
        if not self._is_booster and hasattr(self.model, "best_iteration"):
            count = model["iteration_indptr"][self.model.best_iteration + 1]
        weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * count
        tree_records = zip(model["trees"][:count], model["tree_info"], weights, strict=False)
        trees = [self._read_tree(*booster) for booster in tree_records]
        stored_values = json.loads(self._learner["learner_model_param"]["base_score"])
        base = np.broadcast_to(np.float32(stored_values), self._n_outputs).astype(np.float64)
        link_error = 8 * _EPS if self.classes or self._objective not in _IDENTITY else 0.0
        if self._objective in _LOGISTIC:
            base = np.clip(base, np.float32(1e-6), np.float32(1) - np.float32(1e-6))
            link_error += 2 * _EPS / (1 - base[0])  # XGBoost takes this logit in float32
            base = np.log(base / (1 - base))
        elif self._objective in _EXPONENTIAL:
            base = np.log(base)
        return TreeEnsemble.from_float_sum(trees, base, np.float32, link_error)

    def _read_tree(self, tree: Any, output: int, weight: float) -> TreeArrays:
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise self.make_unsupported_error(
                "with multi_strategy='multi_output_tree'", "use the default strategy"
            )
        conditions = np.array(tree["split_conditions"], np.float32).astype(np.float64)
        spans = zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
        codes = np.array(tree["categories"], np.int64)
        category_sets = {
            node: codes[start : start + size]
            for node, (start, size) in zip(tree["categories_nodes"], spans, strict=True)
        }
        return TreeArrays(
            np.column_stack([tree["left_children"], tree["right_children"]]),
            np.array(tree["split_indices"]),
            np.where(tree["split_type"], np.nan, conditions),
            np.array(tree["default_left"]) == 0,
            expand_to_outputs(conditions * float(np.float32(weight)), output, self._n_outputs),
            category_sets,
        )


def get_booster_categories(booster: Any) -> dict[int, Categories]:
    feature_types = enumerate(booster.feature_types or ())
    return {column_index: Categories() for column_index, kind in feature_types if kind == "c"} | {
        column_index: Categories(tuple(known), rejects_unknown=True, as_category=True)
        for column_index, known in _read_stored_categories(booster).items()
    }


def _read_stored_categories(booster: Any) -> dict[int, list[Any]]:
    if "c" not in (booster.feature_types or ()) or booster.get_categories().empty():
        return {}
    stored_values = booster.get_categories(export_to_arrow=True).to_arrow()
    return {
        i: values.to_pylist() for i, (_, values) in enumerate(stored_values) if values is not None
    }
