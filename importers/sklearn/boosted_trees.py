"""scikit-learn's gradient boosting and AdaBoost."""

from functools import cached_property
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor

from ...models.decision import Argmax
from ...models.link import IDENTITY, Link, make_sigmoid
from ..estimators.adapter import DECISION, PREDICTION, PROBABILITY
from ..estimators.forest_lowering import TreeArrays, TreeEnsemble, expand_to_outputs, find_set_bits
from ..tabular.operations import next_float
from ..tabular.probes import ColumnReader
from .losses import read_inverse_link
from .trees import SklearnTreeAdapter


class GradientBoostingAdapter(SklearnTreeAdapter):
    rule = Argmax(zero_is_positive=True)

    def check_supported(self) -> None:
        super().check_supported()
        init = self.model.init_
        is_dummy = type(init) in (DummyClassifier, DummyRegressor)
        if not (init == "zero" or (is_dummy and init.strategy != "stratified")):
            raise self.make_unsupported_error(f"with init={init!r}", "leave init at its default")

    def read_ensemble(self) -> TreeEnsemble:
        model, n_outputs = self.model, self.model.estimators_.shape[1]
        base = model._raw_predict_init(np.zeros((1, self.n_features), np.float32))[0]
        values = [
            expand_to_outputs(model.learning_rate * tree.tree_.value[:, 0, 0], output, n_outputs)
            for (_, output), tree in np.ndenumerate(model.estimators_)
        ]
        return TreeEnsemble.from_float_sum(self._read_trees(values), base, np.float64)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        link = read_inverse_link(self.model._loss, dtype)
        return {DECISION: IDENTITY, PROBABILITY: link} if self.classes else {PREDICTION: link}


class HistGradientBoostingAdapter(GradientBoostingAdapter):
    rule = Argmax(zero_is_positive=False)

    def check_supported(self) -> None:
        return

    def get_input_dtype(self, table: Any) -> Any:
        return np.float64

    @cached_property
    def _column_order(self) -> list[int]:
        """The input column behind each of the trees' columns, where categorical ones come first."""
        first = self._categorical_columns
        return first + sorted(set(range(self.n_features)) - set(first))

    def read_columns(self, table: Any) -> ColumnReader:
        encoded = self.model._preprocess_X(table, reset=False)
        return ColumnReader(encoded[:, np.argsort(self._column_order)])

    def read_ensemble(self) -> TreeEnsemble:
        base, order = self.model._baseline_prediction.ravel(), np.array(self._column_order)
        trees = []
        for predictors in self.model._predictors:
            for output, predictor in enumerate(predictors):
                nodes = predictor.nodes
                is_leaf, by_set = nodes["is_leaf"] > 0, nodes["is_categorical"] > 0
                children = np.column_stack([nodes["left"], nodes["right"]]).astype(np.int64)
                children[by_set] = children[by_set, ::-1]
                children[is_leaf] = -1
                category_sets = {
                    node: find_set_bits(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
                    for node in np.flatnonzero(by_set & ~is_leaf).tolist()
                }
                tree = TreeArrays(
                    children,
                    order[nodes["feature_idx"]],
                    np.where(by_set, np.nan, next_float(nodes["num_threshold"])),
                    (nodes["missing_go_to_left"] == 0) ^ by_set,
                    expand_to_outputs(nodes["value"], output, len(base)),
                    category_sets,
                )
                trees.append(tree)
        return TreeEnsemble.from_float_sum(trees, base, np.float64)


class AdaBoostAdapter(SklearnTreeAdapter):
    """SAMME over decision trees. The scores are those of `decision_function`."""

    def check_supported(self) -> None:
        super().check_supported()
        if self.model.n_classes_ == 1:
            raise self.make_unsupported_error("fitted on one class", "fit it on two or more")

    def read_ensemble(self) -> TreeEnsemble:
        count, weights = len(self.classes), self.model.estimator_weights_
        votes = np.where(np.eye(count), 1.0, -1 / (count - 1))
        votes, values = np.diff(votes) if count == 2 else votes, []
        for tree, weight in zip(self._trees, weights / weights.sum(), strict=False):
            indices = np.array([self.classes.index(label) for label in tree.classes_])
            values.append(weight * votes[indices[tree.tree_.value[:, 0].argmax(axis=1)]])
        return TreeEnsemble.from_float_sum(self._read_trees(values), 0 * votes[0], np.float64)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        return {DECISION: IDENTITY, PROBABILITY: make_sigmoid(dtype)}
