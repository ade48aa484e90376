"""The mutable state of CROWN bound propagation on one branch-and-bound node."""

from enum import IntEnum

import numpy as np

from ...models.network import Network
from ...runtime.arrays import Floats, Ints
from ...runtime.jit.simd import LANES, SimdArray, allocate_aligned, allocate_rows, pad_to_lanes
from ...runtime.jit.struct import Struct
from .packing import PackedNetwork, PackedQuery, pack_network

MAX_RANKED = 32
"""If at most this many equal costs fit the budget, the largest gains are selected by sorting."""


class FeatureStatus(IntEnum):
    FIXED = 0
    """The feature has the anchor's value."""
    COST_PENDING = 1
    """Changing it consumes budget."""
    COST_CHARGED = 2
    """It varies at no further cost."""


class Node(Struct):
    """A subdomain and its neuron bounds: a view that `bind_node` points at `size` floats."""

    size: int
    buffer: Floats
    """Storage for one node, for callers that keep no stack."""
    remaining_budget: Floats
    """One element."""
    lower: Floats
    upper: Floats
    """Bounds on each neuron's preactivation."""
    low: Floats
    high: Floats
    """The interval in each cell. An empty one has `low > high`."""
    status: Ints
    """A `FeatureStatus` for each feature."""

    def __init__(self, network: PackedNetwork) -> None:
        super().__init__()
        self._cells_offset = LANES + 2 * network.n_neurons
        self._cells_size = pad_to_lanes(network.n_cells)
        self.size = self._cells_offset + 2 * self._cells_size + pad_to_lanes(network.n_features)
        self.buffer = allocate_aligned(self.size)

    def get_neuron_bounds(self, buffer: Floats) -> Floats:
        """Return `lower` and `upper` of the node stored in `buffer`, as two rows."""
        return buffer[LANES : self._cells_offset].reshape(2, -1)

    def get_domain(self, buffer: Floats) -> tuple[Floats, Floats, Ints]:
        """Return `low`, `high` and `status` of the node stored in `buffer`."""
        _, low, high, rest = np.split(buffer, self._cells_offset + np.arange(3) * self._cells_size)
        return low, high, rest.view(np.int64)


class Moves(Struct):
    """A node's points as a base point plus a fraction of at most one move per free feature."""

    base_cell: Ints
    base_value: Floats
    base_preactivations: Floats
    """Of the first layer."""
    n_free: int
    features: Ints
    """The free features. `costs`, `convex_weights` and `start` are indexed like this."""
    costs: Floats
    convex_weights: Floats
    """The weights of the convex combination from which the budget envelopes are derived."""
    start: Ints
    is_budgeted: int
    """Whether the budget excludes any point of the node."""
    n_ranked: int
    """The number of changes within the budget if costs are equal, up to `MAX_RANKED`; else 0."""
    cell: Ints
    value: Floats
    """The endpoint of each move."""
    deltas: Floats
    """Per move, its effect on the first layer's preactivations, then on each ReLU's envelope."""
    delta_size: int

    def __init__(self, network: PackedNetwork, max_moves: int) -> None:
        super().__init__()
        n, first_width = network.n_features, int(network.layer_start[1])
        self.base_cell, self.features, self.start = np.zeros((3, n + 1), np.int64)
        self.base_value, self.costs, self.convex_weights = np.zeros((3, n))
        self.base_preactivations = allocate_aligned(first_width)
        self.cell, self.value = np.zeros(max_moves, np.int64), np.zeros(max_moves)
        self.deltas = allocate_aligned(max_moves * (first_width + network.n_neurons))


class ReluRelaxations(Struct):
    """`lower_slope * z <= relu(z) <= upper_slope * z + upper_intercept`, and budget envelopes."""

    active: Ints
    """From each layer's start, the offsets of its `n_active` neurons that can be non-zero."""
    n_active: Ints
    lower_slope: SimdArray
    upper_slope: Floats
    upper_intercept: Floats
    envelope_base: Floats
    """The envelope's value at the base point, or -1 if the neuron has none."""
    envelope_weight: SimdArray
    """The upper bound is this convex combination of the envelope and the chord."""
    rounding_error: Floats
    """Per neuron, a bound on the rounding error of its value and of its term in a bound."""

    def __init__(self, network: PackedNetwork) -> None:
        super().__init__()
        n = network.n_neurons
        self.active, self.n_active = np.zeros(n, np.int64), np.zeros(network.n_layers, np.int64)
        self.lower_slope, self.envelope_weight = allocate_rows(2, n * LANES)
        self.upper_slope, self.upper_intercept = allocate_rows(2, n)
        self.envelope_base, self.rounding_error = allocate_rows(2, n)


class LinearForms(Struct):
    """The `LANES` linear functions that one back-substitution bounds."""

    coefficients: SimdArray
    """Of each neuron's output."""
    gains: SimdArray
    """The coefficient of each move."""
    best_gains: SimdArray
    """Per free feature, the largest gain of its moves, or 0."""
    budget_multipliers: SimdArray
    """The gain per cost of the last feature within the budget, and of the next."""
    totals: SimdArray
    """The constant term, and the upper bound."""
    neuron_gains: SimdArray
    """Per group of four `bounded_neurons`: `gains` of their upper bounds, then of their lower."""
    n_bounded: int
    bounded_neurons: Ints

    def __init__(self, network: PackedNetwork, max_moves: int) -> None:
        super().__init__()
        group_count = int(network.n_neurons - network.layer_start[1]) // 4
        self.coefficients = allocate_aligned(network.n_neurons * LANES)
        self.gains = allocate_aligned(max_moves * LANES)
        self.best_gains = allocate_aligned(network.n_features * LANES)
        self.budget_multipliers, self.totals = allocate_rows(2, 2 * LANES)
        self.neuron_gains = allocate_aligned(group_count * max_moves * LANES)
        self.bounded_neurons = np.zeros(network.n_neurons, np.int64)


class EvaluatedPoint(Struct):
    """One point and its forward pass."""

    cell: Ints
    value: Floats
    coordinates: Floats
    """`value`, with NaN where it is missing."""
    preactivations: Floats
    outputs: Floats
    errors: Floats
    """A bound on the rounding error of each output."""
    worst_row: int
    margin_error: float

    def __init__(self, network: PackedNetwork) -> None:
        super().__init__()
        self.cell = np.zeros(network.n_features, np.int64)
        self.value, self.coordinates = np.zeros((2, network.n_features))
        self.preactivations, self.outputs, self.errors = allocate_rows(3, network.n_neurons)


class Workspace(Struct):
    """Scratch memory."""

    identity: Ints
    columns: Ints
    packed: SimdArray
    ranking: SimdArray
    gradient: Floats
    preactivations: Floats

    def __init__(self, network: PackedNetwork, max_moves: int) -> None:
        super().__init__()
        size = 2 * int(np.diff(network.layer_start).max()) + network.n_neurons + 2
        self.identity, self.columns = np.arange(max_moves), np.zeros(size, np.int64)
        self.packed = allocate_aligned(size * LANES)
        self.ranking = allocate_aligned((MAX_RANKED + 1) * LANES)
        self.gradient, self.preactivations = allocate_rows(2, network.n_neurons)


class CrownState(Struct):
    """All that the dense kernels read and write. Each thread needs its own."""

    network: PackedNetwork
    query: PackedQuery
    node: Node
    moves: Moves
    relus: ReluRelaxations
    forms: LinearForms
    point: EvaluatedPoint
    workspace: Workspace
    work: int
    """A deterministic estimate of the time used, which increases with each operation."""

    def __init__(self, network: Network) -> None:
        packed = pack_network(network)
        interval_count = int(
            np.count_nonzero(
                (packed.cell_low < packed.cell_high) | (packed.value_row != packed.zero_row)
            )
        )
        max_moves = pad_to_lanes(packed.n_cells + interval_count + 1)
        super().__init__(
            network=packed,
            query=PackedQuery(packed),
            node=Node(packed),
            moves=Moves(packed, max_moves),
            relus=ReluRelaxations(packed),
            forms=LinearForms(packed, max_moves),
            point=EvaluatedPoint(packed),
            workspace=Workspace(packed, max_moves),
        )
