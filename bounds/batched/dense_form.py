"""The reduced program as dense ReLU layers, for the compiled searches, MILP solvers and export."""

from dataclasses import replace

import numpy as np

from ...errors import UnsupportedError
from ...models.graph.builder import GraphBuilder
from ...models.graph.network import GraphNetwork
from ...models.graph.nonlinearities import Relu
from ...models.network import ColumnEncoding, Layer, Network
from ...models.question import Question
from ...runtime.clock import Deadline
from ...runtime.tensors import Backend, to_numpy
from .device_graph import DeviceGraph
from .reduction import Reduction

_SLOPE_STEPS = 2


class DenseReducer:
    """Turns questions about a piecewise-linear graph into questions about small dense networks."""

    def __init__(self, core: GraphNetwork, consumer: str) -> None:
        """`consumer` names what needs the dense form, for error messages."""
        if not core.graph.is_piecewise_linear:
            raise core.make_dense_form_error(consumer)
        builder = GraphBuilder(core.n_columns)
        graph = builder.build(builder.add_graph(core.graph, builder.inputs, expand_maxima=True))
        self._core, self._consumer = core, consumer
        self._graph = DeviceGraph(graph, Backend(), core.roundoff)

    def reduce_question(self, question: Question, deadline: Deadline) -> tuple[Network, Question]:
        """May raise `TimeLimitError`."""
        with self._graph.backend.guard_computation():
            box = self._core.bound_columns(question.region)
            reduction = Reduction(self._graph, *box, deadline, _SLOPE_STEPS)
            if reduction.is_truncated:
                raise UnsupportedError(
                    f"the region leaves more unstable neurons than {self._consumer} can take "
                    f"({reduction.program.row_count:,}); use a smaller radius, or solver='auto'"
                )
            return build_dense_question(reduction, self._core, question)


def has_dense_form(reduction: Reduction) -> bool:
    stages = reduction.program.stages
    return not reduction.is_truncated and all(isinstance(s.function, Relu) for s in stages)


def build_dense_question(
    reduction: Reduction, core: ColumnEncoding, question: Question
) -> tuple[Network, Question]:
    """Return a network over the same features whose outputs are the goal's margins in the region.

    Each layer rectifies one stage, and passes on the partial sums of all later rows.
    """
    program, goal, rate = reduction.program, question.goal, reduction.graph.float64_rate
    outputs, output_mass = reduction.reduce_outputs(goal.weights, goal.offsets)
    blocks, input_count = (*program.stages, outputs), len(program.free_inputs)
    weights = np.zeros((program.row_count + len(goal.offsets), program.variable_count))
    first_rows = np.cumsum([0, *(len(block.bias) for block in blocks)])
    for block, first in zip(blocks, first_rows, strict=False):
        weights[first : first + len(block.bias), : block.weights.shape[1]] = to_numpy(block.weights)
    bias = np.concatenate([to_numpy(block.bias)[:, 0] for block in blocks])
    errors = np.concatenate([to_numpy(block.error)[:, 0] for block in blocks])
    masses = np.concatenate(
        [*(to_numpy(s.row_mass) for s in program.stages), to_numpy(output_mass)]
    )[:, 0]
    center = program.center[program.free_inputs]
    masses = masses + abs(weights[:, :input_count]) @ abs(center)
    bias = bias - weights[:, :input_count] @ center
    matrix = np.zeros((core.n_columns, len(bias)))
    matrix[program.free_inputs] = weights[:, :input_count].T
    layers = []
    for stage in program.stages:
        size, later = stage.size, slice(stage.rows.stop, None)
        fan_out = weights[later, stage.variables].T
        linear_part = to_numpy(stage.slopes)[0] * fan_out
        matrix[:, size:] -= matrix[:, :size] @ linear_part
        bias[size:] -= bias[:size] @ linear_part + to_numpy(stage.offset)[:, 0] @ fan_out
        layers.append(Layer(matrix, bias, np.arange(len(bias)) < size))
        # A residual is 1-Lipschitz in its row.
        row_errors = errors[stage.rows] + rate * masses[stage.rows]
        errors[later] += (row_errors + to_numpy(stage.neuron_error)[:, 0]) @ abs(fan_out)
        masses[later] += 3 * masses[stage.rows] @ abs(fan_out)
        matrix, bias = np.vstack([fan_out, np.eye(len(bias) - size)]), np.zeros(len(bias) - size)
    layers.append(Layer(matrix, bias, np.zeros(len(bias), bool)))
    error = float((errors + rate * masses)[program.row_count :].max(initial=0))
    dense_goal = replace(
        goal,
        weights=np.eye(len(bias)),
        offsets=np.zeros(len(bias)),
        rounding_tolerance=goal.rounding_tolerance + error,
        grid=0.0,
        nonlinear=None,
    )
    # An input whose whole effect lies in `error` has no weight, but can still decide a tie.
    encoding = core.cells, core.flag_column, core.value_column
    network = Network(*encoding, tuple(layers), cancelled_mask=question.region.free_mask)
    return network, replace(question, goal=dense_goal)
