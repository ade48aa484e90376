"""A network traced from a runtime, which remains the reference for every witness."""

import math
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from ..runtime.arrays import Exact, Floats, Ints
from .classifier import Classifier
from .decision import Argmax
from .encoding import build_network
from .features import FeatureSpace
from .graph.builder import SymbolicTensor
from .graph.folding import DenseLowering
from .graph.graph import Graph
from .graph.heads import Head, OutputActivation, Tracer
from .graph.network import FoldedNetwork, GraphNetwork
from .graph.rounding import RoundingAnalysis
from .graph.self_check import compare_outputs, find_expected_label
from .link import IDENTITY, make_sigmoid
from .native.base import VectorModel
from .native.mlp import classify_exactly
from .network import Network
from .response import Response
from .specification import Declarations, TensorSpec

_CHECKED_ROW_COUNT = 5
_MIN_GRAPH_INPUTS, _MIN_GRAPH_NEURONS, _MIN_GRAPH_WEIGHTS = 256, 500, 1_000_000
_ACTIVATION_ULPS = 16
"""A final activation can map logits that differ by this many epsilons to one output."""


class UnknownInputSizeError(InputError):
    """A module accepts inputs of several sizes, and nothing tells which one is meant."""


class TracedModel(VectorModel):
    """Its features are the elements of `inputs`, in row-major order.

    The class is the label that the network outputs, or else the index of the first largest output.
    A single output means class 1 if it is >= 0 or, after a sigmoid, above 0.5.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    is_regressor = False
    max_integer = math.inf
    """The magnitude at which the graph's integer arithmetic overflows."""

    def __init__(
        self,
        tracer: Tracer,
        scores: SymbolicTensor | None,
        label: Head | None,
        float_type: np.dtype[Any],
    ) -> None:
        """`float_type` is the least precise type in which the runtime computes."""
        self.n_features, self.float_type = tracer.input_count, float_type
        score_head = None if scores is None else tracer.find_head(scores)
        head = label or score_head
        assert head is not None
        self.head, self.score_activation = head, None
        """`score_activation` is set if the outputs are an activation of `head.logits`."""
        if score_head and np.array_equal(score_head.logits, head.logits):
            self.score_activation = score_head.activation
        self.classes = head.labels or tuple(range(max(2, len(head.logits))))
        self.graph = tracer.build(SymbolicTensor(head.logits))
        """The graph up to the logits."""
        is_logits = self.score_activation is OutputActivation.NONE
        self.output_graph: Graph | None = None
        """The graph up to the outputs, unless the only one is a label."""
        if scores:
            self.output_graph = self.graph if is_logits else tracer.build(scores)
        self.integer_mask = np.repeat(
            [np.dtype(tensor.dtype).kind != "f" for tensor in self.inputs],
            [tensor.size for tensor in self.inputs],
        )
        self._is_checked = False

    def __repr__(self) -> str:
        widths = (node.size for node in self.graph.nonlinear_nodes)
        shape = "-".join(map(str, [self.n_features, *widths, self.graph.output_count]))
        return f"<{type(self).__name__} {shape}>"

    @abstractmethod
    def run_row(self, row: Floats) -> tuple[Floats, int | None]:
        """Return the runtime's flat outputs and, if it gives a label, that label's index.

        Rows run one at a time, since a runtime may round differently in a batch.
        """

    def select_tensors(self, declarations: Declarations) -> TracedModel:
        """Return the model with the inputs and outputs that a property declares."""
        return self

    @property
    def roundoff(self) -> float:
        return float(np.finfo(self.float_type).eps) / 2

    @cached_property
    def rounding(self) -> RoundingAnalysis:
        return RoundingAnalysis(self.graph, self.roundoff)

    @cached_property
    def lowering(self) -> DenseLowering:
        return DenseLowering(self.graph)

    @cached_property
    def network(self) -> Network | GraphNetwork:
        """The logits in real arithmetic: as dense layers, if the graph has a small enough form."""
        if self.graph.is_piecewise_linear:
            with suppress(UnsupportedError):
                return Network.from_layers(self.lowering.fold_layers(), self.integer_mask)
        return GraphNetwork.from_graph(self.graph, self.integer_mask)

    @cached_property
    def prefers_graph(self) -> bool:
        """Whether the batched search on the graph is faster than the searches on dense layers.

        That holds for many inputs and neurons, and where the layers would mostly repeat weights.
        """
        sizes = [node.size for node in self.graph.nonlinear_nodes]
        if (
            self.n_features >= _MIN_GRAPH_INPUTS
            and len(sizes) > 1
            and sum(sizes) >= _MIN_GRAPH_NEURONS
        ):
            return True
        dense_count = self.lowering.min_weight_count
        stored_count = sum(weights.parameters.size for weights in self.graph.linear_maps)
        return dense_count > max(_MIN_GRAPH_WEIGHTS, 4 * stored_count)

    def scores(self, rows: Any) -> Floats:
        """Return the runtime's outputs, with one row for each row of inputs."""
        try:
            inputs = np.asarray(rows, np.float64).reshape(len(rows), self.n_features)
        except TypeError, ValueError:
            raise InputError(f"the model takes rows of {self.n_features} numbers") from None
        return np.array([self.run_row(row)[0] for row in inputs])

    def lower(self, space: FeatureSpace) -> Classifier:
        source = GraphNetwork.from_space(self.graph, space, self.roundoff * self._uses_runtime)
        tables = {index: np.array(values, np.float64) for index, values in space.labels.items()}
        low, high = space.domain.low.copy(), space.domain.high.copy()
        is_integer = space.integral.copy()
        for index, values in tables.items():
            low[index], high[index] = values.min(), values.max()
            is_integer[index] = (values % 1 == 0).all()
        if (is_real := self.integer_mask & ~is_integer).any():
            name = space.get_names(is_real)[0]
            raise InputError(f"the network takes whole numbers, but feature {name!r} is real")
        self.check_integer_range(low, high)
        if not self._is_checked:
            self.compare_with_runtime(low[None], high[None])
        errors = self._bound_logit_errors(low, high, bool(is_integer.all()))
        runtime_error, folding_error, activation_error = errors
        core: FoldedNetwork | GraphNetwork = source
        if isinstance(self.network, Network) and not (runtime_error and self._has_cancelled_input):
            dense = build_network(self.network.layers, space)
            encoding = dense.cells, dense.flag_column, dense.value_column
            tolerance = runtime_error * self._uses_runtime
            core = FoldedNetwork(
                *encoding,
                dense.layers,
                source,
                dense.layers,
                tolerance,
                self.prefers_graph,
                unfolded_mask=np.full(len(space), self._preserves_signs),
            )
        error = 0.0 if core is source else runtime_error + folding_error
        probability, prediction = self._make_responses(tables, error)
        if self.is_regressor:
            assert prediction is not None
            return Classifier.from_regressor(space, core, prediction)
        is_logit = self.head.activation is OutputActivation.NONE
        return Classifier(
            space,
            core,
            self.classes,
            partial(self._classify_points, tables),
            Argmax(self.head.last_wins if self.head.labels else is_logit),
            (error + activation_error) * self._uses_runtime,
            probability=probability,
            prediction=prediction,
        )

    def check_integer_range(self, low: Floats, high: Floats) -> None:
        """Raise unless the inputs from `low` to `high` fit their types, and cause no overflow."""
        for tensor, lows, highs in zip(self.inputs, *map(self.split_row, (low, high)), strict=True):
            if (dtype := np.dtype(tensor.dtype)).kind != "f":
                limits = np.iinfo(dtype.name)
                if lows.min() < limits.min or highs.max() > limits.max:
                    raise InputError(
                        f"the input {tensor.name!r} is {dtype}, from {limits.min} to {limits.max}, "
                        f"but gets values from {lows.min():g} to {highs.max():g}"
                    )
        if self.max_integer < math.inf:
            analysis = RoundingAnalysis(self.output_graph or self.graph, 0.0)
            magnitudes = analysis.bound_magnitudes(np.maximum(-low, high))
            if not all(magnitude.max() <= self.max_integer for magnitude in magnitudes):
                raise UnsupportedError(
                    f"the network's integer arithmetic can overflow past {self.max_integer} on "
                    "these inputs; cast them to a float type first"
                )

    def split_row(self, row: Floats) -> list[Floats]:
        """Return the part of `row` that belongs to each of `inputs`, along its last axis."""
        return np.split(row, np.cumsum([tensor.size for tensor in self.inputs[:-1]], dtype=int), -1)

    def compare_with_runtime(self, lows: Floats, highs: Floats) -> float:
        """Raise if the graph and the runtime disagree at sample points of these boxes.

        Return the largest difference between their outputs, which is due to rounding.
        """
        generator = np.random.default_rng(0)
        boxes = generator.integers(len(lows), size=_CHECKED_ROW_COUNT)
        rows = lows[boxes] + generator.random(lows[boxes].shape) * (highs[boxes] - lows[boxes])
        rows[0] = np.clip(0, lows[boxes[0]], highs[boxes[0]])  # where ties are most likely
        rows = cast_inputs(self.inputs, rows)
        results = list(map(self.run_row, rows))
        largest_error = 0.0
        if self.output_graph:
            analysis = RoundingAnalysis(self.output_graph, self.roundoff)
            actual = np.array([outputs for outputs, _ in results])
            largest_error, mismatch = compare_outputs(analysis, rows, actual)
            if mismatch:
                raise self._make_mismatch_error(*mismatch)
        for row, (_, index) in zip(rows, results, strict=True):
            if index is not None and not self._has_sigmoids:
                expected = find_expected_label(
                    self.rounding,
                    row,
                    index,
                    last_wins=self.head.last_wins,
                    resolution=self.bound_activation_error(0),
                )
                if expected != index:
                    raise self._make_mismatch_error(self.classes[index], self.classes[expected])
        self._is_checked = True
        return largest_error

    def bound_activation_error(self, max_logit: float) -> float:
        """Bound the difference of two logits whose activations can tie or swap."""
        if self.head.activation is OutputActivation.NONE:
            return 0.0
        error = 2 * _ACTIVATION_ULPS * self.roundoff
        if self._has_sigmoids:  # which saturate exponentially
            return min(4 * error * math.exp(min(max_logit, 100)), 2 * max_logit + 1)
        return error

    def _bound_logit_errors(
        self, low: Floats, high: Floats, is_integer: bool
    ) -> tuple[float, float, float]:
        """Bound a margin's error from the runtime, from dense folding and from the activation."""
        intervals = self.rounding.propagate_intervals(low[:, None], high[:, None])
        activation_error = self.bound_activation_error(np.fmin(intervals[-1].magnitude.max(), 1e30))
        if not isinstance(self.network, Network):
            return 0.0, 0.0, activation_error
        magnitudes, max_float = np.maximum(-low, high), float(np.finfo(self.float_type).max)
        if not all(interval.magnitude.max() < max_float / 2 for interval in intervals):
            raise UnsupportedError(f"the network can overflow {self.float_type} on these domains")
        errors = self.lowering.bound_errors(magnitudes)
        may_be_exact = is_integer and not errors.any() and not self.head.last_wins
        if may_be_exact and self.rounding.find_exact_grid(magnitudes) > activation_error:
            return 0.0, 0.0, 0.0
        runtime_errors = self.rounding.bound_margin_errors(intervals, np.eye(len(errors)))
        return float(np.sort(runtime_errors)[-2:].sum()), 2 * float(errors.max()), activation_error

    def _make_responses(
        self, tables: dict[int, Floats], error: float
    ) -> tuple[Response | None, Response | None]:
        """Return the probability of the second class and the single output, where they exist."""
        predict, sigmoid = partial(self._predict_last_output, tables), make_sigmoid(self.float_type)
        match self.score_activation, len(self.head.logits), self.head.labels:
            case OutputActivation.NONE, 1, None:
                return None, Response(IDENTITY, predict, error)
            case OutputActivation.SIGMOID, 1, None:
                return Response(sigmoid, predict, error), Response(sigmoid, predict, error)
            case OutputActivation.SIGMOID | OutputActivation.PAIR, 1, _:
                return Response(sigmoid, predict, error), None
            case OutputActivation.SOFTMAX, 2, _:
                return Response(sigmoid, predict, error, (-1.0, 1.0)), None
        return None, None

    def _make_mismatch_error(self, actual: Any, expected: Any) -> UnsupportedError:
        return UnsupportedError(
            f"on a sample input the runtime gives {actual}, but the network's operators, as "
            f"specified, give {expected}; no proof about them would describe this model"
        )

    def _predict_rows(self, rows: Floats | Exact) -> list[Any]:
        points = rows.astype(np.float64)
        if self.is_regressor:
            return list(self._predict_last_output({}, points).tolist())
        return [self.classes[index] for index in self._classify_points({}, points)]

    def _predict_last_output(self, tables: dict[int, Floats], points: Floats) -> Floats:
        return np.array([self.run_row(row)[0][-1] for row in _decode_points(tables, points)])

    def _classify_points(self, tables: dict[int, Floats], points: Floats) -> Ints:
        rows = _decode_points(tables, points)
        if self._uses_runtime:
            return np.array([self._classify_row(row) for row in rows], np.int64)
        if isinstance(self.network, Network):
            return classify_exactly(self.network, rows)
        return np.asarray(self.graph.compute_scores(rows).argmax(axis=1))

    def _classify_row(self, row: Floats) -> int:
        outputs, label_index = self.run_row(row)
        if label_index is not None:
            return label_index
        if len(outputs) > 1:
            return int(outputs.argmax())
        is_logit = self.head.activation is OutputActivation.NONE
        return int(outputs[0] >= 0 if is_logit else outputs[0] > 0.5)

    @cached_property
    def _preserves_signs(self) -> bool:
        return self.lowering.preserves_signs(self.network.layers)

    @cached_property
    def _has_cancelled_input(self) -> bool:
        """Whether folding removes an input that the runtime's rounding still depends on."""
        is_unused = ~self.network.layers[0].weights.any(axis=1)
        if not is_unused.any():
            return False
        graph = RoundingAnalysis(self.lowering.graph, 0.0).absolute_graph
        values = graph.evaluate_nodes(np.ones((self.n_features, 1)))
        return bool(graph.compute_gradient(values, np.ones_like(values[-1]))[is_unused].any())

    @property
    def _has_sigmoids(self) -> bool:
        return self.head.activation is OutputActivation.SIGMOID and len(self.head.logits) > 1

    @property
    def _uses_runtime(self) -> bool:
        """Several sigmoids can all round to 1, so the logits decide unless there is a label."""
        return not self._has_sigmoids or self.head.labels is not None


def cast_inputs(inputs: tuple[TensorSpec, ...], rows: Floats) -> Floats:
    """Round each element along the last axis of `rows` to the nearest value of its input's type."""
    result, start = rows.copy(), 0
    for tensor in inputs:
        part, dtype = result[..., start : (start := start + tensor.size)], np.dtype(tensor.dtype)
        with np.errstate(over="ignore"):
            part[...] = part.astype(dtype) if dtype.kind == "f" else np.round(part)
    return result


def _decode_points(tables: dict[int, Floats], points: Floats) -> Floats:
    rows = points.copy()
    for index, values in tables.items():
        rows[:, index] = values[points[:, index].astype(np.int64)]
    return rows
