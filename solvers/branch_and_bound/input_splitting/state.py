"""The state of one thread of the input-splitting search."""

import numpy as np

from ....bounds.dense.state import CrownState
from ....models.constraints.feasible_set import FeasibleSet
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Floats, Ints
from ....runtime.jit.simd import LANES, SimdArray, allocate_aligned, allocate_rows, pad_to_lanes
from ....runtime.jit.struct import Record, RecordVector, Struct
from ..constraints.packing import PackedConstraints, pack_constraints

_INITIAL_CAPACITY = 32


class NodeMetadata(Record):
    disjunct: int
    """The disjunct of the goal that the node is searched for, or -1 for all."""
    best_margin: float
    """The largest margin found in the node or its parent."""
    is_reported: int
    """Whether the node's candidate point was returned to the caller."""
    tie_streak: int
    """The number of consecutive bounds that were within rounding error of 0."""


class DualState(Struct):
    """The dual variables of α-CROWN. Each lane holds one trial value of them."""

    slopes: Floats
    envelope_weights: Floats
    multipliers: Floats
    """The top node's best values, stored after it on the stack. A negative one is unset."""
    trial_multipliers: SimdArray
    """The Lagrange multipliers of the disjunct's `n_rows` rows, which start at `first_row`."""
    first_row: int
    n_rows: int
    row_constants: Floats
    row_bounds: Floats
    row_values: Floats
    row_steps: Floats
    n_unstable: int
    unstable: Ints
    slope_steps: Floats
    envelope_steps: Floats
    step_sizes: SimdArray
    best_lane: int
    best_moves: Ints
    """Per free feature, its move at the maximiser of the best lane's bound, or -1."""

    def __init__(self, n_features: int, n_neurons: int) -> None:
        super().__init__()
        self.slope_steps, self.envelope_steps = allocate_rows(2, n_neurons)
        self.unstable = np.zeros(n_neurons, np.int64)
        self.best_moves = np.zeros(n_features, np.int64)
        self.step_sizes = allocate_aligned(LANES)
        self.step_sizes[:] = 4, 2, 1, 0.5, 0.25, 0.12, 0.05, 0.015


class Segments(Struct):
    """Per move, the part of the segment ending there that the bounds have not excluded."""

    source_move: Ints
    """The move at which the segment starts, or -1 for the base point."""
    min_fraction: Floats
    max_fraction: Floats
    allows_base: Ints
    """Per free feature, whether it may keep its base value."""

    def __init__(self, n_features: int, max_moves: int) -> None:
        super().__init__()
        self.source_move = np.zeros(max_moves, np.int64)
        self.min_fraction, self.max_fraction = np.zeros((2, max_moves))
        self.allows_base = np.zeros(n_features, np.int64)


class WorkerState(Struct):
    """A stack of `depth` open nodes. Each is a `Node` buffer followed by its dual variables."""

    crown: CrownState
    dual: DualState
    segments: Segments
    stack: Floats
    metadata: RecordVector[NodeMetadata]
    node_size: int
    depth: int
    capacity: int
    node_count: int
    next_jump: int
    drops_ties: int
    """Whether to discard, instead of report, a node near a tie that has a free real feature."""
    dropped_count: int
    has_real_feature: int
    """Whether the top node has a free real feature."""
    is_candidate: int
    """Whether the reported point may be a solution."""

    violated: int
    """The constraint at which `repair_point` failed in the top node, or -1."""

    # The distance limit is one more row of every disjunct.
    distance_weights: Floats
    max_distance: float
    distance_scale: float
    """Scales that row to the magnitude of the others. It is 0 without a limit."""
    move_distances: Floats
    """What each move adds to `base_distance`."""
    base_distance: float

    move_scores: Floats
    lane_scores: SimdArray
    relaxation_gaps: Floats

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.crown = crown = CrownState(network)
        n_features, n_neurons = crown.network.n_features, crown.network.n_neurons
        max_moves = len(crown.moves.value)
        self.dual, self.segments = DualState(n_features, n_neurons), Segments(n_features, max_moves)
        self.distance_weights = np.zeros(n_features)
        self.move_distances, self.move_scores = np.zeros((2, max_moves))
        self.lane_scores = allocate_aligned(max_moves * LANES)
        self.relaxation_gaps = allocate_aligned(n_neurons)
        self.stack, self.metadata = allocate_aligned(0), np.zeros(0, NodeMetadata.dtype)
        self._goal_start: Ints | None = None
        self._feasible_set: FeasibleSet | None = None
        self._integral = network.cells.integral
        self.constraints: PackedConstraints | None = None

    def load_question(self, question: Question) -> None:
        """Load `question` with no distance limit. Call the kernel `init_search` next."""
        crown, query, dual = self.crown, self.crown.query, self.dual
        query.load_question(question)
        self.distance_scale, query.moves_from_anchor = 0.0, 0
        if (feasible_set := question.constraints) is not self._feasible_set:
            self.constraints = packed = pack_constraints(feasible_set, self._integral)
            query.is_constrained[:] = (
                0 if packed is None else (packed.variable_index >= 0) | (packed.step_numerators > 0)
            )
            self._feasible_set = feasible_set
        if query.goal_start is not self._goal_start:
            self._goal_start = query.goal_start
            max_rows = pad_to_lanes(int(np.diff(query.goal_start).max(initial=0)) + 1)
            dual.trial_multipliers = allocate_aligned(max(max_rows, LANES + 1) * LANES)
            dual.row_constants, dual.row_values, dual.row_steps = np.zeros((3, max_rows))
            dual.row_bounds = allocate_aligned(len(query.goal_offsets))
            self.node_size, self.depth = crown.node.size + 2 * crown.network.n_neurons + max_rows, 0
            self.reserve_nodes(_INITIAL_CAPACITY + query.n_disjuncts)

    def reserve_nodes(self, capacity: int) -> None:
        nodes, metadata = self.open_nodes, self.open_metadata
        self.stack, self.capacity = allocate_aligned(capacity * self.node_size), capacity
        self.metadata = np.zeros(capacity, NodeMetadata.dtype)
        self.open_nodes[:], self.open_metadata[:] = nodes, metadata

    @property
    def open_nodes(self) -> Floats:
        return self.stack[: self.depth * self.node_size].reshape(self.depth, self.node_size)

    @property
    def open_metadata(self) -> RecordVector[NodeMetadata]:
        return self.metadata[: self.depth]
