"""LightGBM's estimators and boosters."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.pipeline import Pipeline

from ...models.features import Name
from ...models.link import (
    IDENTITY,
    IncreasingStage,
    Link,
    get_eps,
    make_affine,
    make_exp,
    make_sigmoid,
)
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import DECISION, PREDICTION, PROBABILITY
from ..estimators.forest_lowering import (
    TreeAdapter,
    TreeArrays,
    TreeEnsemble,
    expand_to_outputs,
    find_set_bits,
)
from ..tabular.columns import Column
from ..tabular.operations import ColumnOperation, next_float
from ..tabular.probes import ColumnReader
from ..tabular.values import encode_categories, get_fitted_names, is_pandas, is_sparse_matrix
from ..transformers.tracer import ColumnTracer
from .lightgbm_categories import find_categories

_ZERO = float(np.float32(1e-35))
"""LightGBM reads anything this close to 0 as 0."""
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NAN_IS_ZERO, _ZERO_IS_MISSING = 0, 1
_CLASSIFICATION = "binary", "cross_entropy", "multiclass"
_EXPONENTIAL = "poisson", "gamma", "tweedie"
_IDENTITY = (
    "regression", "regression_l1", "huber", "fair", "quantile", "mape", "lambdarank",
    "rank_xendcg", "custom",
)  # fmt: skip


class LightGBMAdapter(TreeAdapter):
    splits_on_missing = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._is_booster = not hasattr(model, "booster_")
        self._booster = model if self._is_booster else model.booster_
        header, *trees = self._booster.model_to_string().split("\nend of trees")[0].split("\nTree=")
        self._header, self._trees = _parse_fields(header), [_parse_fields(tree) for tree in trees]
        self._n_outputs = int(self._header["num_tree_per_iteration"])
        self._objective, *options = self._header.get("objective", "custom").split()
        self._options = dict(option.partition(":")[::2] for option in options)
        self._sigmoid_scale = float(self._options.get("sigmoid", 1))
        self._divisor = len(trees) if "average_output" in self._header else 1

    def check_supported(self) -> None:
        supported = (
            _CLASSIFICATION
            if self.classes
            else (*_IDENTITY, *_EXPONENTIAL, "binary", "cross_entropy")
        )
        is_ambiguous = self._is_booster and self._objective == "custom"
        has_unknown_option = self._options.keys() - {"sigmoid", "num_class", "sqrt"}
        if self._objective not in supported or is_ambiguous or has_unknown_option:
            option = f"with the objective {self._header.get('objective', 'custom')}"
            raise self.make_unsupported_error(option, "use binary, multiclass or regression")
        if not self.classes and self._n_outputs > 1:
            raise self.make_multioutput_error()
        if any(tree.get("is_linear") == "1" for tree in self._trees):
            raise self.make_unsupported_error("with linear_tree=True", "use constant leaves")
        # The estimator passes its parameters to `Booster.predict`; a Booster does not.
        parameters = {} if self._is_booster else self.model.get_params()
        if str(parameters.get("pred_early_stop")).lower() in ("true", "+"):
            option = "with pred_early_stop=True, which skips trees,"
            raise self.make_unsupported_error(option, "call set_params(pred_early_stop=False)")
        zero_as_missing, others = self._columns_by_missing_type
        if zero_as_missing & others:
            option = "with zero_as_missing in only some trees"
            raise self.make_unsupported_error(option, "refit it with one setting")

    @cached_property
    def _columns_by_missing_type(self) -> tuple[set[int], set[int]]:
        """The columns of the splits that read 0 as missing, and those of the other splits."""
        zero_as_missing, others = set[int](), set[int]()
        for tree in self._trees:
            decision_type, column = (
                _parse_array(tree, "decision_type"),
                _parse_array(tree, "split_feature"),
            )
            mask = decision_type >> 2 == _ZERO_IS_MISSING
            zero_as_missing.update(column[mask & (decision_type & _CATEGORICAL == 0)].tolist())
            others.update(column[~mask].tolist())
        return zero_as_missing, others

    @property
    def replaces_spaces(self) -> bool:
        return True

    @property
    def n_features(self) -> int:
        return int(self._booster.num_feature())

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        if (names := get_fitted_names(self._booster)) is None:
            return None
        spelling = {str(name).replace(" ", "_"): name for name in available_names}
        return tuple(spelling.get(name, name) for name in names)

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        if not self._is_booster:
            return super().classes
        return tuple(range(max(self._n_outputs, 2))) if self._objective in _CLASSIFICATION else ()

    def get_missing_sentinels(self) -> dict[int, float]:
        return dict.fromkeys(self._columns_by_missing_type[0], 0)

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        header = self._booster.model_to_string(num_iteration=1).partition("\nTree=")[0]
        infos = _parse_fields(header)["feature_infos"].split()
        sources = {
            index: column.source for index, column in enumerate(columns) if column.is_identity
        }
        categories, ambiguous = find_categories(self._booster, infos, tracer.data, sources)
        for index, hint in categories.items():
            tracer.mark_categorical(columns[index], hint, self.name)
        tracer.opaque_features.update(sources[index] for index in ambiguous & sources.keys())
        super().trace_inputs(columns, tracer)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        link = make_affine(1 / self._divisor) if self._divisor > 1 else IDENTITY
        if self._objective in _CLASSIFICATION:
            scale = self._sigmoid_scale * (self._n_outputs if self._divisor > 1 else 1)
            link = link.compose(make_affine(scale), make_sigmoid(dtype))
        elif self._objective in _EXPONENTIAL:
            link = link.compose(make_exp(dtype))
        elif "sqrt" in self._options:
            link = link.compose(IncreasingStage(_compute_signed_square))
        return {PROBABILITY: link, DECISION: IDENTITY} if self.classes else {PREDICTION: link}

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        # Threads cost more than they save on a few rows, and warnings go to standard output.
        # Other wrappers than a pipeline pass no options on.
        is_pipeline = isinstance(model, Pipeline) and not get_config()["enable_metadata_routing"]
        is_direct = (model[-1] if is_pipeline else model) is self.model
        options = {"num_threads": 1, "verbose": -1} if is_direct else {}
        return getattr(model, PREDICTION if self._is_booster else method)(table, **options)

    def predict(self, model: Any, table: Any) -> Ints:
        if not self._is_booster:
            return super().predict(model, table)
        output = np.asarray(self.call_method(model, PREDICTION, table))
        return output.argmax(axis=1) if output.ndim == 2 else (output > 0.5).astype(np.int64)

    def get_input_dtype(self, table: Any) -> Any:
        # Integers in an array become float32; those in a DataFrame keep their value.
        is_cast_to_float32 = isinstance(table, np.ndarray) and table.dtype.kind in (
            "biuO" if self._is_booster else "biu"
        )
        return np.float32 if is_cast_to_float32 else np.float64

    def read_columns(self, table: Any) -> ColumnReader:
        if is_pandas(table, "DataFrame"):
            column_indices = [
                i for i, dtype in enumerate(table.dtypes) if hasattr(dtype, "categories")
            ]
            known = dict(zip(column_indices, self._booster.pandas_categorical or (), strict=False))
            table = encode_categories(table, known)
        return ColumnReader(table)

    def add_special_cuts(self, column: Column, cast: ColumnOperation) -> Column:
        return column.append_operations(cast).add_breakpoints([-_ZERO, next_float(_ZERO)])

    def map_special_values(self, values: Floats, column_index: int, table: Any) -> Floats:
        if column_index in self._columns_by_missing_type[0]:
            return np.where(np.abs(values) <= _ZERO, np.nan, values)
        return values if is_sparse_matrix(table) else np.where(np.abs(values) <= _ZERO, 0.0, values)

    def read_ensemble(self) -> TreeEnsemble:
        trees = [self._read_tree(tree, i % self._n_outputs) for i, tree in enumerate(self._trees)]
        link_error = 8 * get_eps(np.float64) * self._divisor / self._sigmoid_scale
        return TreeEnsemble.from_float_sum(trees, np.zeros(self._n_outputs), np.float64, link_error)

    def _read_tree(self, tree: dict[str, str], output: int) -> TreeArrays:
        decision_type, threshold = (
            _parse_array(tree, "decision_type"),
            _parse_array(tree, "threshold", np.float64),
        )
        leaves = _parse_array(tree, "leaf_value", np.float64)
        children = np.column_stack(
            [_parse_array(tree, "left_child"), _parse_array(tree, "right_child")]
        )
        children = np.where(children < 0, len(decision_type) + ~children, children)
        by_set = decision_type & _CATEGORICAL > 0
        missing_branch = np.where(
            decision_type >> 2 == _NAN_IS_ZERO, threshold < 0, decision_type & _DEFAULT_LEFT == 0
        )
        # The codes in the set go left, so left becomes the second child. NaN goes right.
        children[by_set] = children[by_set, ::-1]
        bounds, bitset_words = (
            _parse_array(tree, "cat_boundaries"),
            _parse_array(tree, "cat_threshold"),
        )
        category_sets = {
            node: find_set_bits(
                bitset_words[bounds[int(threshold[node])] : bounds[int(threshold[node]) + 1]]
            )
            for node in np.flatnonzero(by_set).tolist()
        }
        leaf_padding = np.zeros(len(leaves), np.int64)
        return TreeArrays(
            np.vstack([children, np.full((len(leaves), 2), -1)]),
            np.append(_parse_array(tree, "split_feature"), leaf_padding),
            np.append(np.where(by_set, np.nan, next_float(threshold)), leaf_padding),
            np.append(missing_branch & ~by_set, leaf_padding > 0),
            expand_to_outputs(
                np.append(np.zeros(len(decision_type)), leaves), output, self._n_outputs
            ),
            category_sets,
        )


def _compute_signed_square(scores: Floats) -> Floats:
    return scores * np.abs(scores)


def _parse_fields(text: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def _parse_array(fields: dict[str, str], name: str, dtype: Any = np.int64) -> Any:
    return np.array(fields.get(name, "").split(), dtype)
