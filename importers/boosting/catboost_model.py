"""CatBoost's classifiers and regressors."""

import json
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...errors import InputError
from ...models.classifier import Core
from ...models.features import FeatureSpace, Name
from ...models.link import IDENTITY, Link, get_eps, make_exp, make_sigmoid
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import PREDICTION, PROBABILITY, Lowering, Preprocessing, ScoreModel
from ..estimators.forest_lowering import TreeAdapter, TreeEnsemble, make_constant_tree
from ..tabular.knowledge import Categories
from ..tabular.probes import ColumnReader, ProbeGrid, get_base_point
from ..tabular.values import is_pandas
from .catboost_splits import SplitDiagrams

_CLASSIFICATION_LOSSES = "Logloss", "CrossEntropy", "MultiClass", "MultiClassOneVsAll"
_MAX_NODES = 20_000_000


class CatBoostAdapter(TreeAdapter):
    splits_on_missing = True
    requires_fit = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not model.is_fitted():
            raise InputError(f"this {self.name} is not fitted; call fit first")
        self._category_columns: list[int] = list(model.get_cat_feature_indices())
        self._labels: dict[int, list[str]] = {}
        """The categories in the feature space that is being lowered, as CatBoost spells them."""

    def check_supported(self) -> None:
        if self.model.get_text_feature_indices() or self.model.get_embedding_feature_indices():
            option = "with text or embedding features"
            raise self.make_unsupported_error(option, "fit it on numbers and categories")
        n_outputs = np.size(self.model.get_scale_and_bias()[1])
        if self._loss not in _CLASSIFICATION_LOSSES and (n_outputs > 1 or self.classes):
            raise self.make_unsupported_error(f"with the loss {self._loss}", "use the default loss")

    @cached_property
    def _loss(self) -> str:
        return str(self.model.get_all_params().get("loss_function", "RMSE")).partition(":")[0]

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        if np.size(self.model.classes_):
            return super().classes
        return (0, 1) if self._loss in _CLASSIFICATION_LOSSES else ()

    @property
    def n_features(self) -> int:
        return len(self.model.feature_names_)

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        names = self.model.feature_names_
        if names == [str(index) for index in range(len(names))] or not all(names):
            return None
        spelling = {str(name): name for name in available_names}
        return tuple(spelling.get(name, name) for name in names)

    def get_categories(self) -> dict[int, Categories]:
        # The model stores hashes of the categories, not their values.
        return dict.fromkeys(self._category_columns, Categories())

    def get_links(self, dtype: Any) -> dict[str, Link]:
        # CatBoost's vectorised exp is less accurate than the C library's.
        if self.classes:
            return (
                {}
                if self._loss == "MultiClassOneVsAll"
                else {PROBABILITY: make_sigmoid(np.float32)}
            )
        get_type = getattr(self.model, "_get_default_prediction_type", str)
        return {PREDICTION: make_exp(np.float32) if get_type() == "Exponent" else IDENTITY}

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        model = super().make_score_model(space, core, tolerance, dtype)
        level = float(self.model.get_metadata().get("binclass_probability_threshold", 0.5))
        if level == 0.5 or core.n_outputs > 1 or not self.classes:
            return model
        return model.with_cutoff(model.responses[PROBABILITY], level, strict=True)

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        if model is not self.model:
            return super().call_method(model, method, table)
        if not self.classes:
            return model.predict(table, thread_count=1)
        prediction_type = "Probability" if method == PROBABILITY else "Class"
        return model.predict(table, prediction_type=prediction_type, thread_count=1)

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        container = preprocessing.container
        columns, _ = preprocessing.trace(container(get_base_point(container.space)[None]))
        probes = ProbeGrid.from_columns([columns[i] for i in self._category_columns], container)
        table = preprocessing.transform(container(probes.points))
        # Counter splits are tabulated over these categories, so the trees depend on the space.
        adapter = CatBoostAdapter(self.model)
        adapter._labels = {
            i: list(dict.fromkeys(_read_labels(table, i))) for i in self._category_columns
        }
        return TreeAdapter.lower(adapter, preprocessing)

    def read_columns(self, table: Any) -> ColumnReader:
        if not self._labels:
            return ColumnReader(table)
        encoded = np.array(table.astype(object) if is_pandas(table, "DataFrame") else table, object)
        for column_index, labels in self._labels.items():
            codes = {label: code for code, label in enumerate(labels)}
            encoded[:, column_index] = [codes[label] for label in _read_labels(table, column_index)]
        return ColumnReader(encoded)

    def _export_json(self) -> Any:
        """A pool makes the export include the hash of each category in it."""
        pool = None
        if self._labels:
            rows = np.zeros((max(map(len, self._labels.values())), self.n_features), object)
            for column_index, labels in self._labels.items():
                rows[:, column_index] = np.resize(np.array(labels, object), len(rows))
            pool = import_module("catboost").Pool(
                rows, cat_features=self._category_columns, thread_count=1
            )
        with TemporaryDirectory() as directory:
            path = Path(directory, "model.json")
            self.model.save_model(str(path), format="json", pool=pool)
            return json.loads(path.read_bytes())

    def read_ensemble(self) -> TreeEnsemble:
        document = self._export_json()
        scale, bias = document["scale_and_bias"]
        base, diagrams = (
            np.atleast_1d(np.array(bias, np.float64)),
            SplitDiagrams(document, self._labels),
        )
        # A second root keeps one tree with shared nodes from being taken for a read-once diagram.
        trees, node_count = [make_constant_tree(len(base))], 0
        for tree in document.get("oblivious_trees") or document.get("trees", ()):
            read = _read_oblivious_tree if "leaf_values" in tree else _read_nested_tree
            children, splits, values = read(tree, diagrams, len(base))
            trees.append(diagrams.expand_tree(children, splits, scale * values))
            if (node_count := node_count + len(trees[-1].children)) > _MAX_NODES:
                option = f"whose category combinations need more than {_MAX_NODES:,} nodes"
                raise self.make_unsupported_error(option, "fit it with max_ctr_complexity=1")
        return TreeEnsemble.from_float_sum(trees, base, np.float64, 8 * get_eps(np.float64))


def _read_labels(table: Any, column_index: int) -> list[str]:
    column = (
        table.iloc[:, column_index] if is_pandas(table, "DataFrame") else table[:, column_index]
    )
    return [str(value) for value in column.tolist()]


def _read_oblivious_tree(
    tree: Any, diagrams: SplitDiagrams, n_outputs: int
) -> tuple[Ints, Ints, Floats]:
    """Return the children, the split index and the values of the nodes, in heap order."""
    splits = np.array([split["split_index"] for split in tree["splits"] or ()], np.int64)
    # Level `l` has 2**l copies of its split, so the largest diagrams go on top.
    order, depth = np.argsort([-diagrams.count_nodes(split) for split in splits]), len(splits)
    values = np.reshape(tree["leaf_values"], (2,) * depth + (n_outputs,))
    values = values.transpose(*(depth - 1 - order), depth).reshape(-1, n_outputs)
    inner_count = 2**depth - 1
    children = np.vstack(
        [np.arange(1, 2 * inner_count + 1).reshape(-1, 2), np.full((2**depth, 2), -1)]
    )
    node_splits = np.append(
        np.repeat(splits[order.astype(np.int64)], 2 ** np.arange(depth)), np.full(2**depth, -1)
    )
    return children, node_splits, np.vstack([np.zeros((inner_count, n_outputs)), values])


def _read_nested_tree(
    tree: Any, diagrams: SplitDiagrams, n_outputs: int
) -> tuple[Ints, Ints, Floats]:
    nodes, children = [tree], []
    for node in nodes:
        children.append((len(nodes), len(nodes) + 1) if "split" in node else (-1, -1))
        nodes += (node["left"], node["right"]) if "split" in node else ()
    splits = [node["split"]["split_index"] if "split" in node else -1 for node in nodes]
    values = [np.zeros(n_outputs) + node.get("value", 0.0) for node in nodes]
    return np.array(children), np.array(splits), np.array(values)
