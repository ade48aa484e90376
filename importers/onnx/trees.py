"""Reads the tree ensembles of the domain `ai.onnx.ml`, with onnxruntime's semantics."""

from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...runtime.arrays import Floats, Ints
from .node import OnnxNode

_MODES = "LEAF", "BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"
_MAX_DEPTH = 10_000


class OnnxTrees:
    """Arrays over the nodes of all trees. A node takes its second child if its column is at least
    `threshold` or, where `is_equality`, equals it. A leaf has -1 for both children.
    """

    def __init__(self, node: OnnxNode, *, is_classifier: bool) -> None:
        node.ignore_attributes("nodes_hitrates", "nodes_hitrates_as_tensor")
        self.post_transform = node.get_choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX")
        tree_ids, node_ids = (
            np.array(node.get_required(f"nodes_{n}ids")) for n in ("tree", "node")
        )
        self.starts = np.flatnonzero(np.diff(tree_ids, prepend=tree_ids[0] - 1))
        self._keys = tree_ids << 32 | node_ids
        self._order = np.argsort(self._keys)
        modes = np.array(node.get_required("nodes_modes"))
        if unknown := set(modes.tolist()) - set(_MODES):
            raise UnsupportedError(f"the mode {min(unknown)} is not supported")
        is_leaf, self.is_equality = modes == "LEAF", np.isin(modes, _MODES[5:])
        self.column = np.array(node.get_required("nodes_featureids"))
        values = _read_floats(node, "nodes_values")
        is_strict = np.isin(modes, ("BRANCH_LEQ", "BRANCH_GT"))
        self.threshold = np.where(is_strict, np.nextafter(values, np.inf), values)
        is_true_second = np.isin(modes, ("BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ"))
        branches = np.c_[tuple(node.get_required(f"nodes_{b}nodeids") for b in ("true", "false"))]
        branches = np.where(is_true_second[:, None], branches[:, ::-1], branches)
        self.children = np.full(branches.shape, -1)
        self.children[~is_leaf] = self._find_nodes(tree_ids[~is_leaf, None], branches[~is_leaf])
        self._check_acyclic(tree_ids)
        tracks_true = np.array(node.get_attribute("nodes_missing_value_tracks_true", 0), bool)
        self.missing_branch = (tracks_true | (modes == "BRANCH_NEQ")) == is_true_second
        self._read_leaves(node, is_classifier=is_classifier)

    def compute_scores(self, table: Any) -> Any:
        """Return the sums before `post_transform`, added in the order of the trees."""
        nodes, rows = np.tile(self.starts, (len(table), 1)), np.arange(len(table))[:, None]
        while (is_inner := self.children[nodes, 0] >= 0).any():
            values, thresholds = table[rows, self.column[nodes] * is_inner], self.threshold[nodes]
            branch = np.where(self.is_equality[nodes], values == thresholds, values >= thresholds)
            branch = np.where(np.isnan(values), self.missing_branch[nodes], branch)
            nodes = np.where(is_inner, self.children[nodes, branch * 1], nodes)
        dtype = np.result_type(table.dtype if table.dtype.kind == "f" else np.float32)
        return self.value[nodes].astype(dtype).cumsum(axis=1)[:, -1] + self.base.astype(dtype)

    def _read_leaves(self, node: OnnxNode, *, is_classifier: bool) -> None:
        prefix = "class" if is_classifier else "target"
        weights, outputs = (
            _read_floats(node, f"{prefix}_weights"),
            node.get_required(f"{prefix}_ids"),
        )
        self.classes: tuple[Any, ...] = ()
        self.cutoff = 0.0
        """With one score, the second class wins above this."""
        if is_classifier:
            labels = node.get_attribute("classlabels_int64s")
            self.classes = tuple(labels or node.get_required("classlabels_strings"))
        else:
            node.get_choice("n_targets", 1)
            node.get_choice("post_transform", "NONE")
            node.get_choice("aggregate_function", "SUM")
        output_count = len(self.classes) if len(self.classes) > 2 else 1
        if set(outputs) - set(range(output_count)):
            raise UnsupportedError(f"with two classes or none, all {prefix}_ids must be 0")
        if len(self.classes) == 2 and (weights >= 0).all():
            self.cutoff = 0.5
        ids = (np.array(node.get_required(f"{prefix}_{name}ids")) for name in ("tree", "node"))
        self.value = np.zeros((len(self.children), output_count))
        np.add.at(self.value, (self._find_nodes(*ids), outputs), weights)
        base = _read_floats(node, "base_values")[:output_count]
        self.base = np.pad(base, (0, output_count - len(base)))
        if not (np.isfinite(self.value).all() and np.isfinite(self.base).all()):
            raise InputError("a leaf value is NaN or infinite")

    def _find_nodes(self, tree_ids: Ints, node_ids: Ints) -> Ints:
        keys = tree_ids << 32 | node_ids
        positions = np.searchsorted(self._keys, keys, sorter=self._order)
        indices: Ints = self._order[positions.clip(None, len(self._order) - 1)]
        if (self._keys[indices] != keys).any():
            raise InputError("a tree refers to a node that it does not have")
        return indices

    def _check_acyclic(self, tree_ids: Ints) -> None:
        if len(self.starts) > len(set(tree_ids.tolist())):
            raise UnsupportedError("the nodes of each tree must be listed together")
        level = self.starts
        for _ in range(_MAX_DEPTH):
            if not len(level := np.setdiff1d(self.children[level], [-1])):
                return
        raise UnsupportedError(f"a tree has a cycle, or is deeper than {_MAX_DEPTH:,}")


def _read_floats(node: OnnxNode, name: str) -> Floats:
    return np.array(node.get_attribute(f"{name}_as_tensor", node.get_attribute(name, [])), float)
