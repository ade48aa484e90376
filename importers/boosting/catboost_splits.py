"""CatBoost's splits as decision diagrams over the input columns.

A split on a counter (CTR) compares a statistic of a combination of categories and binarised
numbers with a border. It is tabulated over the combinations, and reduced to a diagram.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Bools, Floats, Ints
from ..estimators.forest_lowering import TreeArrays
from ..tabular.operations import next_float

_HASH_MULTIPLIER = np.uint64(0x4906BA494954CB65)
_MAX_COMBINATIONS = 4_000_000
_FALSE, _TRUE = -1, -2


class _Test(NamedTuple):
    """A test of one column, as in `TreeArrays`."""

    column: int
    threshold: float = math.nan
    missing_branch: bool = False
    codes: Ints | None = None


class _Axis(NamedTuple):
    """One element of a combination: all categories of `column`, or the two outcomes of `test`."""

    hashes: Any
    column: int
    test: _Test | None = None


class _Diagram(NamedTuple):
    """Nodes in topological order. A child is a node's index, `_FALSE` or `_TRUE`."""

    children: Ints
    fields: Floats
    """Per node: the column, the threshold and the missing branch."""
    category_sets: dict[int, Ints]


class SplitDiagrams:
    def __init__(self, document: Any, labels: Mapping[int, list[str]]) -> None:
        info = document["features_info"]
        self._statistics = document.get("ctr_data", {})
        self._floats = {f["feature_index"]: f for f in info.get("float_features", ())}
        categorical = info.get("categorical_features", ())
        self._columns = {f["feature_index"]: f["flat_feature_index"] for f in categorical}
        hashes = {entry["value"]: entry["hash"] for entry in info.get("cat_features_hash", ())}
        self._hashes = {
            column: np.array([hashes[label] for label in values], np.int64).astype(np.int32)
            for column, values in labels.items()
        }
        # `split_index` counts the float borders, then the one-hot values, then the CTR borders.
        self._splits: list[_Test | tuple[Any, float]] = [
            *(
                self._make_float_test(i, b)
                for i, f in self._floats.items()
                for b in f["borders"] or ()
            ),
            *(
                self._make_one_hot_test(f["feature_index"], v)
                for f in categorical
                for v in f.get("values") or ()
            ),
            *((ctr, border) for ctr in info.get("ctrs", ()) for border in ctr["borders"] or ()),
        ]
        self._diagrams: dict[int, _Diagram] = {}
        self._lookups: dict[str, tuple[list[_Axis], Floats]] = {}

    def count_nodes(self, split_index: int) -> int:
        return len(self._get_diagram(split_index).children)

    def expand_tree(self, children: Ints, split_indices: Ints, values: Floats) -> TreeArrays:
        """Replace each inner node of a tree by the diagram of its split."""
        leaf = _Diagram(np.full((1, 2), -1), np.zeros((1, 3)), {})
        diagrams = [leaf if i < 0 else self._get_diagram(i) for i in split_indices.tolist()]
        sizes = np.array([len(diagram.children) for diagram in diagrams])
        starts, parents = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        local = np.concat([diagram.children for diagram in diagrams])
        exits = starts[children[parents[:, None], 1 * (local == _TRUE)]]
        links = np.where(local >= 0, starts[parents, None] + local, exits)
        links[split_indices[parents] < 0] = -1
        columns, thresholds, missing = np.concat([diagram.fields for diagram in diagrams]).T
        category_sets = {
            start + node: codes
            for start, diagram in zip(starts.tolist(), diagrams, strict=True)
            for node, codes in diagram.category_sets.items()
        }
        return TreeArrays(
            links, columns.astype(np.int64), thresholds, missing > 0, values[parents], category_sets
        )

    def _make_float_test(self, index: int, border: float) -> _Test:
        feature = self._floats[index]
        threshold = float(next_float(np.float32(border)))
        return _Test(
            feature["flat_feature_index"], threshold, feature["nan_value_treatment"] == "AsTrue"
        )

    def _make_one_hot_test(self, index: int, value: int) -> _Test:
        column = self._columns[index]
        return _Test(
            column, codes=np.flatnonzero(self._hashes[column] == np.int64(value).astype(np.int32))
        )

    def _get_diagram(self, split_index: int) -> _Diagram:
        if split_index not in self._diagrams:
            split = self._splits[split_index]
            if isinstance(split, _Test):
                axes, table = [_Axis(None, split.column, split)], np.array([False, True])
            else:
                axes, values = self._tabulate_ctr(split[0])
                table = values > np.float32(split[1])
            self._diagrams[split_index] = _reduce_table(axes, table)
        return self._diagrams[split_index]

    def _tabulate_ctr(self, ctr: Any) -> tuple[list[_Axis], Any]:
        """Return the CTR's value on each combination, computed in float32 as CatBoost does."""
        axes, counts = self._look_up_statistics(ctr)
        kind, index = ctr["ctr_type"], ctr["target_border_idx"]
        if kind in ("Counter", "FeatureFreq"):
            positive, total = (
                counts[..., 0],
                self._statistics[ctr["identifier"]]["counter_denominator"],
            )
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            positive, total = counts[..., 0], counts[..., 1]
        else:
            positive = (
                counts[..., index] if kind == "Buckets" else counts[..., index + 1 :].sum(axis=-1)
            )
            total = counts.sum(axis=-1)
        numerator = np.asarray(positive, np.float32) + np.float32(ctr["prior_numerator"])
        ratio = numerator / (np.asarray(total, np.float32) + np.float32(ctr["prior_denomerator"]))
        return axes, (ratio + np.float32(ctr["shift"])) * np.float32(ctr["scale"])

    def _look_up_statistics(self, ctr: Any) -> tuple[list[_Axis], Floats]:
        """Return the axes, shortest first, and the training counts of each combination on them."""
        if (identifier := ctr["identifier"]) not in self._lookups:
            axes = list(map(self._read_axis, ctr["elements"]))
            if math.prod(len(axis.hashes) for axis in axes) > _MAX_COMBINATIONS:
                raise UnsupportedError(
                    f"a CatBoost split combines more than {_MAX_COMBINATIONS:,} categories, which "
                    "is the limit; fit it with max_ctr_complexity=1"
                )
            hashes = np.zeros((), np.uint64)
            for axis in axes:
                hashes = _HASH_MULTIPLIER * (hashes[..., None] + _HASH_MULTIPLIER * axis.hashes)
            statistics = self._statistics[identifier]
            entries = np.array(statistics["hash_map"], object).reshape(
                -1, statistics["hash_stride"]
            )
            keys = np.array([int(key) for key in entries[:, 0]], np.uint64)
            order = np.argsort(keys)
            rows = order[np.minimum(np.searchsorted(keys[order], hashes), len(keys) - 1)]
            counts = entries[:, 1:].astype(np.float64)[rows] * (keys[rows] == hashes)[..., None]
            ranks = np.argsort([len(axis.hashes) for axis in axes], kind="stable")
            self._lookups[identifier] = (
                [axes[i] for i in ranks],
                counts.transpose(*ranks, len(axes)),
            )
        return self._lookups[identifier]

    def _read_axis(self, element: Any) -> _Axis:
        if element["combination_element"] == "cat_feature_value":
            column = self._columns[element["cat_feature_index"]]
            return _Axis(self._hashes[column].astype(np.uint64), column)
        if element["combination_element"] == "float_feature":
            test = self._make_float_test(element["float_feature_index"], element["border"])
        else:
            test = self._make_one_hot_test(element["cat_feature_index"], element["value"])
        return _Axis(np.arange(2, dtype=np.uint64), test.column, test)


def _reduce_table(axes: list[_Axis], table: Bools) -> _Diagram:
    """Build the reduced ordered decision diagram of a Boolean table."""
    nodes: list[tuple[int, int, _Test]] = []  # children before parents
    known: dict[tuple[int, bytes], int] = {}

    def add_branches(axis: _Axis, groups: list[tuple[int, list[int]]]) -> int:
        if len(groups) == 1:
            return groups[0][0]
        first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        codes = np.array([code for _, group in second for code in group])
        test = axis.test or _Test(axis.column, codes=codes)
        nodes.append((add_branches(axis, first), add_branches(axis, second), test))
        return len(nodes) - 1

    def build(depth: int, values: bytes) -> int:
        if 0 not in values or 1 not in values:
            return _TRUE if values[0] else _FALSE
        if (depth, values) not in known:
            groups: dict[int, list[int]] = {}
            size = len(values) // table.shape[depth]
            for code in range(table.shape[depth]):
                child = build(depth + 1, values[code * size : (code + 1) * size])
                groups.setdefault(child, []).append(code)
            known[depth, values] = add_branches(axes[depth], list(groups.items()))
        return known[depth, values]

    if (root := build(0, table.tobytes())) < 0:  # constant on these categories
        nodes.append(
            (root, root, axes[0].test or _Test(axes[0].column, codes=np.zeros(0, np.int64)))
        )
    nodes.reverse()
    children = np.array([node[:2] for node in nodes])
    return _Diagram(
        np.where(children >= 0, len(nodes) - 1 - children, children),
        np.array([test[:3] for _, _, test in nodes], np.float64),
        {index: test.codes for index, (_, _, test) in enumerate(nodes) if test.codes is not None},
    )
