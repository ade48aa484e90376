"""scikit-learn's decision trees, and the forests that average them."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.ensemble._iforest import _average_path_length
from sklearn.tree import BaseDecisionTree

from ...models.classifier import Core
from ...models.exact import find_common_denominator
from ...models.features import FeatureSpace
from ...models.link import AffineStage, IncreasingStage, Link, get_eps, make_affine
from ...runtime.arrays import Floats, Ints
from ..estimators.adapter import DECISION, PROBABILITY, ScoreModel
from ..estimators.forest_lowering import TreeAdapter, TreeArrays, TreeEnsemble, find_set_bits
from ..estimators.registry import check_not_overridden
from ..tabular.knowledge import Categories
from ..tabular.operations import next_float
from ..tabular.probes import ColumnReader
from ..tabular.values import get_distinct

_BITSET_SPLIT, _HASH_SPLIT = 1, 2


class SklearnTreeAdapter(TreeAdapter):
    """An estimator that may encode categorical columns itself, before its trees see them."""

    @cached_property
    def _trees(self) -> list[Any]:
        trees = getattr(self.model, "estimators_", [self.model])
        return trees.ravel().tolist() if isinstance(trees, np.ndarray) else trees

    @cached_property
    def _categorical_columns(self) -> list[int]:
        return list(self.get_categories())

    def check_supported(self) -> None:
        for tree in self._trees:
            if not isinstance(tree, BaseDecisionTree):
                raise self.make_unsupported_error(
                    f"over {type(tree).__name__}", "use decision trees"
                )
            check_not_overridden(tree, BaseDecisionTree)
            if tree.n_outputs_ > 1:
                raise self.make_multioutput_error()
            if np.any(getattr(tree, "is_categorical_", None)) and not self._categorical_columns:
                option = "over trees with categorical_features"
                raise self.make_unsupported_error(option, "use a random forest, or an encoder")

    def get_categories(self) -> dict[int, Categories]:
        mask = getattr(self.model, "is_categorical_", None)
        if not np.any(mask) or getattr(self.model, "_preprocessor", None) is None:
            return {}
        known = self.model._preprocessor.transformers_[0][1].categories_
        pairs = zip(np.flatnonzero(np.asarray(mask)).tolist(), known, strict=True)
        return {column_index: Categories(get_distinct(values)) for column_index, values in pairs}

    def read_columns(self, table: Any) -> ColumnReader:
        return ColumnReader(
            self.model._preprocess_X(table, reset=False) if self._categorical_columns else table
        )

    def _get_tree_columns(self) -> list[Ints]:
        """Return, for each tree, the indices of the columns that it was fitted on."""
        all_columns = [np.arange(self.n_features)] * len(self._trees)
        return list(getattr(self.model, "estimators_features_", all_columns))

    def _read_trees(self, values: list[Floats]) -> list[TreeArrays]:
        return list(
            map(self._read_tree, self._trees, self._get_tree_columns(), values, strict=True)
        )

    def _read_tree(self, tree: Any, columns: Ints, value: Floats) -> TreeArrays:
        nodes = tree.tree_.__getstate__()["nodes"]
        children = np.column_stack([nodes["left_child"], nodes["right_child"]])
        threshold, missing_branch = next_float(nodes["threshold"]), nodes["missing_go_to_left"] == 0
        # Releases without categorical splits have no `split_kind`.
        kind = nodes["split_kind"] if "split_kind" in nodes.dtype.names else np.zeros(len(nodes))
        by_set = ((kind == _BITSET_SPLIT) | (kind == _HASH_SPLIT)) & (children[:, 0] >= 0)
        category_sets = {}
        for node in np.flatnonzero(by_set).tolist():
            words = nodes["left_cat_bitset"][node]
            if kind[node] == _BITSET_SPLIT:
                category_sets[node] = find_set_bits(words)
            else:
                count = self.model._categorical_counts[nodes["feature"][node]]
                category_sets[node] = _get_hashed_left_codes(words[0], count)
        # The codes in the set go left, so left becomes the second child.
        children[by_set], threshold[by_set] = children[by_set, ::-1], np.nan
        column = columns[np.maximum(nodes["feature"], 0)]
        return TreeArrays(
            children, column, threshold, missing_branch ^ by_set, value, category_sets
        )


def _get_hashed_left_codes(seed: Any, count: int) -> Ints:
    """Return the codes that an extra tree sends left: those whose "lowbias32" hash is odd."""
    mixed = np.arange(count, dtype=np.uint32) ^ seed
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x7FEB352D)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x846CA68B)
    return np.flatnonzero((mixed ^ (mixed >> 16)) & 1)


class ForestAdapter(SklearnTreeAdapter):
    """A tree, a forest or bagged trees.

    A classifier's scores are its leaf probabilities summed over the trees; with two classes there
    is one score, their difference. A regressor's score is its prediction.
    """

    def read_ensemble(self) -> TreeEnsemble:
        count = len(self._trees)
        if not self.classes:
            trees = self._read_trees([tree.tree_.value[:, 0] / count for tree in self._trees])
            ensemble = TreeEnsemble.from_float_sum(trees, np.zeros(1), np.float64)
            return ensemble if count > 1 else replace(ensemble, rounding_tolerance=0.0)
        probabilities = list(map(self._read_probabilities, self._trees))
        is_binary = len(self.classes) == 2
        trees = self._read_trees([np.diff(p) if is_binary else p for p in probabilities])
        leaves = [p[tree.children[:, 0] < 0] for tree, p in zip(trees, probabilities, strict=True)]
        # Short binary fractions add up exactly, and dividing the totals keeps them distinct.
        self._has_exact_sums = find_common_denominator(np.concat(leaves)) * count < 2**48
        is_exact = self._has_exact_sums or count == 1
        tolerance = 0.0 if is_exact else 2 * (count + 2) * count * get_eps(np.float64)
        return TreeEnsemble(trees, np.zeros(trees[0].value.shape[1]), tolerance)

    def _read_probabilities(self, tree: Any) -> Floats:
        """Return each node's probability of each of `classes`."""
        # An ensemble fits its trees on class indices, and a bootstrap sample may lack some.
        labels = self.model.classes_
        labels = labels if tree is self.model else labels[np.asarray(tree.classes_, np.int64)]
        probabilities = np.zeros((tree.tree_.node_count, len(self.classes)))
        probabilities[:, [self.classes.index(label) for label in labels]] = tree.tree_.value[:, 0]
        return probabilities

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if not self.classes:
            return super().get_links(dtype)
        count, error = len(self._trees), 0.0 if self._has_exact_sums else 4 * get_eps(dtype)
        return {PROBABILITY: Link((AffineStage(1.0, count, 2.0 * count, absolute_error=error),))}

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        model = super().make_score_model(space, core, tolerance, dtype)
        return replace(model, probability_scale=1 / len(self._trees))


class IsolationForestAdapter(SklearnTreeAdapter):
    """The score is the total path length. The classes are -1 for an outlier and 1 for an inlier."""

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return -1, 1

    def _get_tree_columns(self) -> list[Ints]:
        if self.model._max_features == self.n_features:
            return [np.arange(self.n_features)] * len(self._trees)
        return super()._get_tree_columns()

    def read_ensemble(self) -> TreeEnsemble:
        lengths = self.model._decision_path_lengths, self.model._average_path_length_per_tree
        values = [(depth + rest - 1.0)[:, None] for depth, rest in zip(*lengths, strict=True)]
        return TreeEnsemble.from_float_sum(self._read_trees(values), np.zeros(1), np.float64)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        expected_length = len(self._trees) * _average_path_length([self.model._max_samples])[0]
        exponent = make_affine(-1 / expected_length) if expected_length else make_affine(0.0, -1.0)
        anomaly_score = exponent.compose(
            IncreasingStage(partial(np.power, 2.0), 8 * get_eps(dtype))
        )
        return {DECISION: anomaly_score.compose(make_affine(-1.0, -self.model.offset_))}

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        model = super().make_score_model(space, core, tolerance, dtype)
        return model.with_cutoff(model.responses[DECISION], 0.0, strict=False)
