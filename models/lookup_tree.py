"""Builds a balanced decision tree that looks values up in a table."""

from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Floats, Ints


class LookupTree(NamedTuple):
    """Node 0 is the root, parents precede children, and a leaf has -1 for both children."""

    children: Ints
    axis: Ints
    split: Ints
    """A node takes its second child if the index on `axis` is at least this."""
    value: Floats


def build_lookup_tree(table: Floats) -> LookupTree:
    """The last axis of `table` holds the outputs. Runs of equal entries share a leaf."""
    run_starts = []
    for axis in range(table.ndim - 1):
        slices = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        run_starts.append(np.flatnonzero(np.append(True, (slices[1:] != slices[:-1]).any(axis=1))))
        table = table.take(run_starts[-1], axis)
    starts_leaf = np.ones(table.shape[:-1], bool)
    starts_leaf[..., 1:] = (table[..., 1:, :] != table[..., :-1, :]).any(axis=-1)
    keys, corners, values = (
        np.flatnonzero(starts_leaf),
        np.argwhere(starts_leaf),
        table[starts_leaf],
    )
    strides = np.array(starts_leaf.strides)
    starts = np.column_stack([run_starts[axis][corners[:, axis]] for axis in range(len(strides))])
    first, end, levels, node_count = np.array([0]), np.array([len(keys)]), [], 1
    while len(first):
        is_inner = end - first > 1
        axes = (corners[first] != corners[end - 1]).argmax(axis=1)
        # Split at the boundary on that axis which is next to the median leaf.
        block = keys[(first + end) // 2] // strides[axes] * strides[axes]
        middle = np.searchsorted(keys, block)
        middle = np.where(middle > first, middle, np.searchsorted(keys, block + strides[axes]))
        middle = np.where(is_inner, middle, first)
        children = node_count + 2 * (np.cumsum(is_inner) - 1)[:, None] + [0, 1]
        children[~is_inner] = -1
        levels.append((children, axes, starts[middle, axes], values[first] * ~is_inner[:, None]))
        node_count += 2 * int(is_inner.sum())
        bounds = np.column_stack([first, middle, end])[is_inner]
        first, end = bounds[:, :2].ravel(), bounds[:, 1:].ravel()
    return LookupTree(*map(np.concatenate, zip(*levels, strict=True)))
