"""InterpretML's Explainable Boosting Machines, with one lookup tree for each term."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from ...models.features import Name
from ...models.link import IDENTITY, Link, make_exp, make_sigmoid
from ...models.lookup_tree import build_lookup_tree
from ...runtime.arrays import Floats
from ..estimators.adapter import DECISION, PREDICTION, PROBABILITY
from ..estimators.forest_lowering import TreeAdapter, TreeArrays, TreeEnsemble
from ..tabular.knowledge import Categories
from ..tabular.probes import ColumnReader
from ..tabular.values import is_pandas


class EBMAdapter(TreeAdapter):
    splits_on_missing = True

    def check_supported(self) -> None:
        if self.model.link_ not in ("identity", "log", "logit", "mlogit"):
            raise self.make_unsupported_error(f"with link_={self.model.link_!r}", "use the default")
        for column_index in self.get_categories():
            levels = self.model.bins_[column_index]
            if any(level != levels[0] for level in levels):
                option = "whose interactions group the categories differently"
                raise self.make_unsupported_error(option, "refit it without merging models")

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        names = self.model.feature_names_in_
        if all(name == f"feature_{index:04}" for index, name in enumerate(names)):
            return None
        spelling = {str(name): name for name in available_names}
        return tuple(spelling.get(name, name) for name in names)

    def get_categories(self) -> dict[int, Categories]:
        # Categories are stored as text, so those that may have been numbers are left to the data.
        return {
            index: Categories(tuple(levels[0]) if any(map(_is_text, levels[0])) else ())
            for index, levels in enumerate(self.model.bins_)
            if levels and isinstance(levels[0], dict)
        }

    def get_input_dtype(self, table: Any) -> Any:
        return np.float64

    def get_links(self, dtype: Any) -> dict[str, Link]:
        # Its own exp is accurate to about 12 digits.
        if self.classes:
            return {DECISION: IDENTITY, PROBABILITY: make_sigmoid(np.float32)}
        return {PREDICTION: make_exp(np.float32) if self.model.link_ == "log" else IDENTITY}

    def read_columns(self, table: Any) -> ColumnReader:
        """Replace each category by its bin, which a model with the bins as its scores returns."""
        if not (columns := list(self.get_categories())):
            return ColumnReader(table)
        binner = copy(self.model)
        binner.term_features_, binner.intercept_ = [(column,) for column in columns], 0.0
        bin_counts = [
            max(self.model.bins_[column][0].values(), default=0) + 2 for column in columns
        ]
        binner.term_scores_ = [np.arange(float(count)) for count in bin_counts]
        encoded = np.array(table.astype(object) if is_pandas(table, "DataFrame") else table, object)
        encoded[:, columns] = binner.eval_terms(table)
        return ColumnReader(encoded)

    def read_ensemble(self) -> TreeEnsemble:
        base = np.atleast_1d(np.array(self.model.intercept_, np.float64))
        terms = zip(self.model.term_features_, self.model.term_scores_, strict=True)
        trees = [self._read_term(columns, scores, len(base)) for columns, scores in terms]
        return TreeEnsemble.from_float_sum(trees, base, np.float64)

    def _read_term(self, columns: tuple[int, ...], scores: Floats, n_outputs: int) -> TreeArrays:
        table, bin_starts = scores.reshape(*scores.shape[: len(columns)], n_outputs), []
        for axis, column in enumerate(columns):
            levels = self.model.bins_[column]
            bins = levels[min(len(levels), len(columns)) - 1]
            if isinstance(bins, dict):
                bin_starts.append(np.arange(float(table.shape[axis])))
            else:
                # Bin 0 is for missing values, and the last one for text that is no number.
                bin_starts.append(np.r_[np.nan, -np.inf, bins])
                table = table.take(np.arange(len(bins) + 2), axis)
        tree, offsets = build_lookup_tree(table), np.cumsum([0, *map(len, bin_starts)])
        thresholds = np.concat(bin_starts)[offsets[tree.axis] + tree.split]
        missing_branch = np.zeros(len(thresholds), bool)
        return TreeArrays(
            tree.children, np.array(columns)[tree.axis], thresholds, missing_branch, tree.value
        )


def _is_text(category: str) -> bool:
    try:
        float(category)
    except ValueError:
        return category not in ("True", "False")
    return False
