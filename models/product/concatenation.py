"""Any number of cores over the same features as one, with their outputs in order."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ..cells import Cells
from ..classifier import Core
from ..exact import ROUNDOFF
from ..features import Region
from ..forest import Forest
from ..lookup_tree import build_lookup_tree
from ..network import Layer, Network
from .cells import FactorMapping, refine_cells
from .forests import join_forests
from .pair import ProductModel

_MAX_TABULATED_VALUES = 100_000
_NO_FEATURES = np.zeros(0, np.int64)


def get_concatenation_key(cores: Sequence[Core], region: Region) -> Hashable:
    """Return what `concatenate_cores` depends on, besides the structure of `cores`."""
    ranges = region.low.tobytes(), region.high.tobytes()
    return tuple(cores), ranges if _can_tabulate(cores, region) else None


def concatenate_cores(cores: Sequence[Core], region: Region) -> tuple[Core, Floats]:
    """Return the core, which is valid in `region`, and a bound on the error of each output."""
    errors = [np.zeros(core.n_outputs) for core in cores]
    if _can_tabulate(cores, region):
        cores = list(cores)
        for index, core in enumerate(cores):
            if isinstance(core, Network):
                cores[index], errors[index] = _tabulate_linear_model(core, region)
    forests = [core for core in cores if isinstance(core, Forest)]
    groups: list[Core] = [_concatenate_forests(forests)] if forests else []
    groups += [core for core in cores if not isinstance(core, Forest)]
    result = reduce(lambda a, b: ProductModel.from_factors(a, b, _NO_FEATURES).core, groups)
    if forests and isinstance(result, Network):
        is_network = [isinstance(core, Network) for core in cores for _ in range(core.n_outputs)]
        order, last = np.argsort(np.argsort(is_network, kind="stable")), result.layers[-1]
        last = Layer.from_arrays(last.weights[:, order], last.bias[order], last.relu_mask[order])
        result = replace(result, layers=(*result.layers[:-1], last))
    return result, np.concatenate(errors)


def _concatenate_forests(forests: Sequence[Forest]) -> Forest:
    cells = reduce(lambda a, b: refine_cells(a, b)[0], (forest.cells for forest in forests))
    features = np.arange(cells.n_features)
    mappings = (FactorMapping(features, refine_cells(cells, f.cells)[2]) for f in forests)
    return join_forests(cells, list(zip(forests, mappings, strict=True)), Deadline())


def _can_tabulate(cores: Sequence[Core], region: Region) -> bool:
    """Whether there are forests, and all other cores are linear in few enough integer values."""
    networks = [core for core in cores if isinstance(core, Network)]
    for network in networks:
        is_feasible, low, high = network.cells.clip(region)
        is_affine = is_feasible & (network.value_column >= 0) & (low < high)
        is_linear = len(network.layers) == 1 and not network.layers[0].relu_mask.any()
        if not (is_linear and network.cells.integral[network.cells.feature[is_affine]].all()):
            return False
        if (high - low)[is_affine].sum() > _MAX_TABULATED_VALUES:
            return False
    return 0 < len(networks) < len(cores)


def _tabulate_linear_model(network: Network, region: Region) -> tuple[Forest, Floats]:
    """Return one lookup tree per feature, with a cell for each of its values in `region`."""
    cells, (layer,) = network.cells, network.layers
    is_feasible, low, high = cells.clip(region)
    is_affine = is_feasible & (network.value_column >= 0)
    counts = np.where(is_affine, high - low + 1, 1).astype(np.int64)
    source = np.repeat(np.arange(len(cells)), counts)
    rank = np.arange(len(source)) - (np.cumsum(counts) - counts)[source]
    values = np.where(is_affine[source], low[source] + rank, 0.0)
    start = np.append(0, np.cumsum(counts))[cells.start]
    new_low = np.where(rank == 0, cells.low[source], values)
    new_high = np.where(rank == counts[source] - 1, cells.high[source], values)
    weights = np.vstack([layer.weights, np.zeros(network.n_outputs)])  # index -1 reads zeros
    terms = (
        weights[network.flag_column[source]],
        values[:, None] * weights[network.value_column[source]],
    )
    table, new_cells = terms[0] + terms[1], Cells(start, new_low, new_high, cells.integral)
    trees = [build_lookup_tree(rows) for rows in np.split(table, start[1:-1])]
    children, _, split, leaf_values = map(np.concatenate, zip(*trees, strict=True))
    sizes = np.array([len(tree.axis) for tree in trees])
    roots, feature = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(trees)), sizes)
    is_inner = children[:, 0] >= 0
    link = np.where(is_inner, np.cumsum(is_inner) - 1, -np.cumsum(~is_inner))
    forest = Forest(
        cells=new_cells,
        roots=link[roots],
        feature=feature[is_inner],
        edge_start=np.arange(is_inner.sum() + 1),
        edges=(start[feature] + split)[is_inner],
        children=link[(children + roots[feature, None])[is_inner]],
        leaf_values=leaf_values[~is_inner],
        base=layer.bias,
    )
    magnitudes = np.maximum.reduceat(np.abs(terms[0]) + np.abs(terms[1]), start[:-1])
    return forest, 2 * ROUNDOFF * magnitudes.sum(axis=0)
