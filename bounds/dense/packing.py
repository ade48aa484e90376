"""A network and a question, packed into flat arrays for the kernels."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary, ref

import numpy as np

from ...errors import UnsupportedError
from ...models.exact import ROUNDOFF, UNDERFLOW
from ...models.goal import Goal
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Floats, Ints
from ...runtime.jit.simd import allocate_aligned, pad_to_lanes
from ...runtime.jit.struct import Struct

_MAX_MAGNITUDE = 1e290
_MAX_CACHED_WEIGHTS = 2**21
"""The kernels read a larger matrix at the speed of main memory."""


class PackedNetwork(Struct):
    """Read-only. Neurons are numbered through all layers, each padded to a multiple of `LANES`."""

    n_layers: int
    n_neurons: int
    layer_start: Ints
    layer_width: Ints
    weight_start: Ints
    weights: Floats
    """Row-major matrices. The first ends with `zero_row`, which stands for an absent column."""
    zero_row: int
    bias: Floats
    output_floor: Floats
    """A neuron outputs `max(preactivation, output_floor)`: 0 for a ReLU, else minus infinity."""
    roundoff: float
    """A bound on the relative rounding error of any sum that a kernel computes."""
    growth: float
    """A bound on the ratio of any neuron's magnitude to the first layer's."""
    cycles_per_work: int
    """Processor cycles per unit of `CrownState.work`."""
    n_features: int
    n_cells: int
    cell_start: Ints
    cell_low: Floats
    cell_high: Floats
    flag_row: Ints
    value_row: Ints
    integral: Ints

    def __init__(self, network: Network) -> None:
        super().__init__()
        layers, cells = network.layers, network.cells
        widths = [pad_to_lanes(max(len(layer.bias), 1)) for layer in layers]
        sizes = np.multiply([network.n_columns + 1, *widths[:-1]], widths)
        self.n_layers, self.n_neurons = len(layers), sum(widths)
        self.layer_start, self.weight_start = np.cumsum([0, *widths]), np.cumsum([0, *sizes])
        self.layer_width = np.array([len(layer.bias) for layer in layers])
        self.weights = allocate_aligned(int(sizes.sum()))
        self.bias = allocate_aligned(self.n_neurons)
        self.output_floor = allocate_aligned(self.n_neurons)
        self.growth = 1.0
        for depth, layer in enumerate(layers):
            height, width = layer.weights.shape
            matrix = self.weights[self.weight_start[depth] : self.weight_start[depth + 1]]
            matrix.reshape(-1, widths[depth])[:height, :width] = layer.weights
            neurons = slice(self.layer_start[depth], self.layer_start[depth] + width)
            self.bias[neurons] = layer.bias
            self.output_floor[neurons] = np.where(layer.relu_mask, 0, -np.inf)
            if depth:
                self.growth *= float((layer.abs_weights.sum(0) + np.abs(layer.bias)).max(initial=1))
        self.roundoff = 8 * (self.n_neurons + 2 * len(cells) + 16) * ROUNDOFF
        self.cycles_per_work = 8 if sizes.max() > _MAX_CACHED_WEIGHTS else 1
        self.n_features, self.n_cells = cells.n_features, len(cells)
        self.cell_start = np.array(cells.start, np.int64)
        self.cell_low, self.cell_high = np.array([cells.low, cells.high], np.float64)
        self.integral = cells.integral.astype(np.int64)
        self.zero_row = network.n_columns
        is_used = network.read_column_mask
        self.flag_row = np.where(is_used[network.flag_column], network.flag_column, self.zero_row)
        self.value_row = np.where(
            is_used[network.value_column], network.value_column, self.zero_row
        )


_packed_networks: WeakKeyDictionary[Network, PackedNetwork] = WeakKeyDictionary()


def pack_network(network: Network) -> PackedNetwork:
    """Return the packed form of `network`, which all threads and queries share."""
    if network not in _packed_networks:
        _packed_networks[network] = PackedNetwork(network)
    return _packed_networks[network]


class PackedQuery(Struct):
    """A `Question`. The kernel `init_root_node` sets the fields from `anchor_cell` on."""

    region_low: Floats
    region_high: Floats
    region_missing: Ints
    anchor: Floats
    costs: Floats
    budget: float
    is_fractional: int
    """Whether a fraction of a move costs only that fraction."""
    n_disjuncts: int
    goal_start: Ints
    goal_weights: Floats
    goal_offsets: Floats
    tolerance: float
    """The goal's `rounding_tolerance`."""
    moves_from_anchor: int
    """Whether all moves start at the anchor, even where an endpoint would need fewer of them."""
    is_constrained: Ints
    """Per feature, whether constraints may distinguish values that the network does not."""
    anchor_cell: Ints
    anchor_value: Floats
    """Kernels represent a missing value as 0 in its own cell."""
    anchor_preactivations: Floats
    """Of the first layer."""
    underflow: float
    """A bound on the absolute error that underflow adds to any neuron."""

    def __init__(self, network: PackedNetwork) -> None:
        super().__init__()
        n = network.n_features
        self.region_low, self.region_high, self.anchor, self.anchor_value = np.zeros((4, n))
        self.region_missing, self.is_constrained, self.anchor_cell = np.zeros((3, n), np.int64)
        self.costs = np.zeros(n)
        self.anchor_preactivations = allocate_aligned(int(network.layer_start[1]))
        self._output_width = int(network.n_neurons - network.layer_start[-2])
        self._get_goal: Callable[[], Goal | None] = lambda: None

    def load_region(self, question: Question) -> None:
        """Load all of `question` except its goal, which may refer to another network."""
        region = question.region
        self.region_low[:] = region.low
        self.region_high[:] = region.high
        self.region_missing[:] = region.missing
        self.anchor[:] = question.anchor
        self.costs[:] = 1 if question.costs is None else question.costs
        self.is_fractional = 0
        self.budget = math.inf if question.budget is None else float(question.budget)

    def load_question(self, question: Question) -> None:
        self.load_region(question)
        goal = question.goal
        if goal is not self._get_goal():
            rows = allocate_aligned(len(goal.weights) * self._output_width)
            rows.reshape(-1, self._output_width)[:, : goal.weights.shape[1]] = goal.weights
            self.goal_weights, self.goal_start = rows, np.array(goal.start, np.int64)
            self.goal_offsets = np.array(goal.tie_free_offsets, np.float64)
            self.n_disjuncts, self.tolerance = goal.n_disjuncts, float(goal.rounding_tolerance)
            self._get_goal = ref(goal)  # a strong reference would keep the network alive

    def check_overflow(self) -> None:
        """Raise if a bound may overflow. Call it after `init_root_node`."""
        if not self.underflow < _MAX_MAGNITUDE * UNDERFLOW:
            raise UnsupportedError(
                f"the network's values may exceed {_MAX_MAGNITUDE:g} on this region; "
                "give every feature a finite range, or scale the weights down"
            )
