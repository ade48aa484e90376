"""The state of the ReLU-splitting search: a stack of nodes, each with its own simplex basis."""

from enum import IntEnum

import numpy as np

from ....runtime.jit.struct import FloatMatrix, FloatVector, IntVector, Struct

_FLOAT_VECTORS, _INT_VECTORS = 9, 3


def compute_node_bytes(n_rows: int, n_variables: int) -> int:
    return 8 * (n_rows + _FLOAT_VECTORS + _INT_VECTORS) * n_variables


class NodeStage(IntEnum):
    NEW = 0
    """Only the bounds are valid."""
    COLD = 1
    """The multipliers are valid too."""
    WARM = 2
    """The basis is valid too."""
    SOLVED = 3
    STALLED = 4
    """The simplex did not reach the optimum, even after a restart."""


class SimplexNode(Struct):
    """The vectors are indexed by variable, except for the three that are indexed by basis slot."""

    low: FloatVector
    high: FloatVector
    dual: FloatVector
    cost: FloatVector
    value: FloatVector
    output: FloatVector
    slope: FloatVector
    """Of the triangle's edge along which a basic neuron moves."""
    edge_slot: IntVector
    interior_slot: IntVector
    """The slots of the motion along that edge and into the triangle, or -1."""
    slot_variable: IntVector
    """-1 for an artificial variable, whose value is `slot_excess`."""
    slot_excess: FloatVector
    slot_norm: FloatVector
    """The steepest-edge pricing weight."""
    inverse: FloatMatrix
    float_buffer: FloatVector
    int_buffer: IntVector
    """The storage of all arrays above."""

    stage: NodeStage
    pivot_count: int
    restart_count: int
    tightening_rounds: int
    next_neuron: int
    """The neuron at which an interrupted round of tightening resumes."""
    bound: float
    previous_bound: float
    branch_variable: int
    parent_branch: int
    """`2 * variable + side` of the branch that created the node."""
    removed_error: float
    """The relaxation error that this branch removed."""

    def __init__(self, n_rows: int, n_variables: int) -> None:
        super().__init__()
        size = _FLOAT_VECTORS * n_variables
        self.float_buffer = np.zeros(size + n_rows * n_rows)
        self.int_buffer = np.zeros(_INT_VECTORS * n_variables, np.int64)
        vectors = self.float_buffer[:size].reshape(_FLOAT_VECTORS, -1)
        self.low, self.high, self.dual, self.cost, self.value, self.output, self.slope = vectors[:7]
        self.slot_excess, self.slot_norm = vectors[7:]
        self.inverse = self.float_buffer[size:].reshape(n_rows, n_rows)
        self.edge_slot, self.interior_slot, self.slot_variable = self.int_buffer.reshape(3, -1)


class SimplexWorkspace(Struct):
    ray: FloatVector
    """The direction of the dual step."""
    rate: FloatVector
    """The change of each cost along `ray`."""
    ratio: FloatVector
    gain: FloatVector
    target: FloatVector
    """Per variable: its next breakpoint, the infeasibility removed there, and its new corner."""
    queue: IntVector
    shift: FloatVector
    basic_shift: FloatVector
    pivot_column: FloatVector
    corner: FloatVector
    span: FloatVector
    loss: FloatVector
    """Per column: its best bound, the signed distance to the other, and the margin lost there."""
    form: FloatVector
    form_duals: FloatVector

    def __init__(self, n_variables: int) -> None:
        super().__init__()
        self.ray, self.rate, self.ratio, self.gain, self.target = np.zeros((5, n_variables))
        self.shift, self.basic_shift, self.pivot_column = np.zeros((3, n_variables))
        self.corner, self.span, self.loss, self.form, self.form_duals = np.zeros((5, n_variables))
        self.queue = np.zeros(n_variables + 1, np.int64)


class ReluTree(Struct):
    nodes: list[SimplexNode]
    capacity: int
    depth: int
    """The number of open nodes."""
    is_undecided: int
    """Whether a node was closed without a proof."""
    remaining_work: int
    bound_decreases: FloatVector
    removed_errors: FloatVector
    """Summed per `2 * variable + side`. Their ratio is the branch's pseudocost."""
    tightening_multipliers: FloatVector
    """Per `2 * variable + side`, the best multiplier of `tighten_neurons` times the bound."""
    candidate: FloatVector
    workspace: SimplexWorkspace
