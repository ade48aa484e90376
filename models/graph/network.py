"""The intermediate representations of a network that was imported as an operator graph."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import ClassVar

import numpy as np

from ...errors import UnsupportedError
from ...runtime.arrays import Bools, Floats
from ..cells import Cells
from ..encoding import build_network
from ..features import FeatureSpace, Point, Region
from ..network import ColumnEncoding, Layer, Network
from .builder import GraphBuilder
from .graph import AffineNode, Graph
from .rounding import RoundingAnalysis


@dataclass(frozen=True, eq=False)
class GraphNetwork(ColumnEncoding):
    """An operator graph over the input columns."""

    graph: Graph
    roundoff: float = 0.0
    """The unit roundoff of the runtime that proofs must cover, or 0 for real arithmetic."""
    grid: ClassVar[float] = 0.0

    @classmethod
    def from_graph(cls, graph: Graph, integral: Bools, roundoff: float = 0.0) -> GraphNetwork:
        """Return a network whose input columns are the features themselves."""
        count = len(integral)
        cells = Cells.create_unbounded(integral)
        return cls(cells, np.full(count, -1), np.arange(count), graph, roundoff)

    @classmethod
    def from_space(cls, graph: Graph, space: FeatureSpace, roundoff: float) -> GraphNetwork:
        """Feed `graph` one number per feature. An enumerated feature gives its listed value."""
        total = Layer.from_arrays(np.ones((len(space), 1)), np.zeros(1), False)
        encoding = build_network((total,), space)
        readers = (node for node in graph.nodes if 0 in node.sources)
        if not space.labels and all(isinstance(n, AffineNode) and not n.is_copy for n in readers):
            return cls.from_graph(graph, space.integral, roundoff)
        from scipy.sparse import csr_array

        # Like any node that rounds, this one accounts for the cast to the runtime's float type.
        indices = np.arange(encoding.n_columns), encoding.cells.feature
        decoder = csr_array((encoding.layers[0].weights[:, 0], indices))
        builder = GraphBuilder(encoding.n_columns)
        inputs = builder.add_dense(builder.inputs.ids[None], decoder, np.zeros(len(space)))
        graph = builder.build(builder.add_graph(graph, inputs))
        return cls(encoding.cells, encoding.flag_column, encoding.value_column, graph, roundoff)

    @property
    def n_columns(self) -> int:
        return self.graph.input_count

    @property
    def n_outputs(self) -> int:
        return self.graph.output_count

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Raises, for the algorithms that work on dense layers."""
        raise self.make_dense_form_error("this query")

    def make_dense_form_error(self, subject: str) -> UnsupportedError:
        is_linear = self.graph.is_piecewise_linear
        return UnsupportedError(
            f"{subject} needs dense ReLU layers, but the network "
            f"{'has no dense form within the limits' if is_linear else 'is not piecewise linear'}; "
            "solver='auto' answers verify, check_robust, safe_radius, output_range, changes, "
            "check_reason and minimal_reason on it"
        )

    @cached_property
    def rounding(self) -> RoundingAnalysis:
        return RoundingAnalysis(self.graph, self.roundoff)

    def compute_scores(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the outputs for rows of points, and a bound on the rounding error of each.

        The bound covers both this evaluation, in float64, and the runtime's.
        """
        columns = np.ascontiguousarray(self.encode_points(points).T)
        lower, upper, _ = self.rounding.propagate_intervals(columns, columns)[-1]
        error = np.nan_to_num(upper - lower, nan=np.inf, posinf=np.inf)
        return self.graph.compute_scores(columns.T), error.T

    def bound_scores(self, region: Region) -> tuple[Floats, Floats]:
        """Bound each output over `region` by interval arithmetic."""
        low, high = (ends[:, None] for ends in self.bound_columns(region))
        lower, upper, _ = self.rounding.propagate_intervals(low, high)[-1]
        return np.fmax(lower[:, 0], -np.inf), np.fmin(upper[:, 0], np.inf)

    def bound_margin_error(self, region: Region, weights: Floats) -> float:
        """Bound the runtime's error in `weights @ outputs`, if the graph is piecewise linear."""
        low, high = (ends[:, None] for ends in self.bound_columns(region))
        intervals = self.rounding.propagate_intervals(low, high)
        return float(self.rounding.bound_margin_errors(intervals, weights).max())

    def compute_exact_scores(self, point: Point) -> list[Fraction]:
        """Return the float64 outputs, since those of a smooth operator are not rational."""
        scores = self.graph.compute_scores(self.encode_points(point[None]))[0]
        return list(map(Fraction, np.nan_to_num(scores).tolist()))


@dataclass(frozen=True, eq=False)
class FoldedNetwork(Network):
    """Dense layers together with the graph from which they were folded."""

    source: GraphNetwork
    source_layers: tuple[Layer, ...]
    """Differs from `layers` in a transformed copy, which `source` no longer describes."""
    runtime_tolerance: float
    """The part of a classifier's `rounding_tolerance` that bounds the rounding in `source`."""
    prefers_graph: bool
