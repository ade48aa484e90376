"""Input splitting on few free features, and ReLU splitting with the triangle LP on many."""

from typing import Any

import numpy as np

from ...certificates.boxes import BoxBatch, Subdomain
from ...certificates.network_bounds import NetworkRelaxation
from ...certificates.refutation import Bound, RefutationProblem
from ...models.network import Network
from ...models.relevance import get_relevant_features
from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline
from .linear_program import LinearProgram
from .strategy import BranchingStrategy, LpProposal, Step

_MAX_SPLIT_REAL_FEATURES = 8
_MAX_SPLIT_FEATURES = 40
_LP_DEPTH_PER_FEATURE = 4
_ROW_WEIGHT_STEPS = 24


class NetworkStrategy(BranchingStrategy):
    def __init__(self, problem: RefutationProblem, network: Network) -> None:
        super().__init__(problem)
        self._network, question = network, problem.question
        self._relevant_mask = get_relevant_features(network)
        free_mask = question.region.free_mask & self._relevant_mask
        is_wide = ~network.cells.integral | (question.region.high - question.region.low > 16)
        is_read = np.logical_or.reduceat(network.value_column >= 0, network.cells.start[:-1])
        wide_count = int((free_mask & is_wide & is_read).sum())
        if question.budget is None:
            is_small = free_mask.sum() <= _MAX_SPLIT_FEATURES
            is_small &= wide_count <= _MAX_SPLIT_REAL_FEATURES
        else:
            is_small, wide_count = np.True_, min(wide_count, question.budget)
        extra_depth = free_mask.sum() if question.budget is not None or not wide_count else 0
        self._lp_depth = is_small * (extra_depth + _LP_DEPTH_PER_FEATURE * max(wide_count, 1))

    def needs_lp(self, depth: int, node_count: int) -> bool:
        return bool(depth >= self._lp_depth)

    def combine_rows(self, relaxation: NetworkRelaxation, row_bounds: Floats) -> Floats:
        """Minimise the maximum of the weighted linear bounds, by exponentiated subgradient."""
        boxes, weights = relaxation.boxes, np.full(row_bounds.shape, 1 / row_bounds.shape[1])
        if not self._network.has_identity_encoding or boxes.pending_costs is not None:
            return weights
        slopes = relaxation.input_coefficients * (boxes.cell_high - boxes.cell_low)[:, None] / 2
        centers = row_bounds - abs(slopes).sum(axis=2)
        for step in range(_ROW_WEIGHT_STEPS):
            corner = np.sign(weights[:, None] @ slopes)
            values = centers + (slopes * corner).sum(axis=2)
            values -= values.min(axis=1, keepdims=True)
            weights *= np.exp(-_normalize_rows(values) * 3 / (1 + step) ** 0.5)
            weights /= weights.sum(axis=1, keepdims=True)
        rounded: Floats = np.nan_to_num(weights).round(3)
        return rounded

    def select_splits(self, relaxation: NetworkRelaxation, weights: Floats) -> list[Step | None]:
        """Split the feature with the largest product of its width and its sensitivity."""
        network, boxes, cells = self._network, relaxation.boxes, self._network.cells
        relaxation.bound_scores(weights[:, None], abs(weights)[:, None])
        layers = relaxation.bounder.layers
        sensitivity = abs(weights @ layers[-1].weights.T)
        for layer, neurons in zip(layers[-2::-1], relaxation.neurons[::-1], strict=True):
            sensitivity = (sensitivity * neurons.upper_slope) @ layer.abs_weights.T
        slopes = abs(relaxation.input_coefficients[:, 0])
        influence = _normalize_rows(sensitivity) + _normalize_rows(slopes) + 1e-6
        if network.has_identity_encoding and network.n_columns <= _MAX_SPLIT_REAL_FEATURES:
            gains = _attribute_relaxation_gaps(relaxation, weights) + slopes / 2
            influence = _normalize_rows(gains) + 1e-3 * influence
        influence = np.pad(influence, ((0, 0), (0, 1)))  # index -1 reads 0
        live_counts = np.add.reduceat(boxes.is_live, cells.start[:-1], axis=1, dtype=np.int64)
        has_alternatives = boxes.is_live & (live_counts > 1)[:, cells.feature]
        magnitudes = np.maximum(abs(boxes.cell_low), abs(boxes.cell_high))
        widths = boxes.cell_high - boxes.cell_low + has_alternatives * magnitudes
        spreads = influence[:, network.value_column] * widths
        spreads += (influence[:, network.flag_column] + 1e-9) * has_alternatives
        scores = np.maximum.reduceat(spreads, cells.start[:-1], axis=1) * self._relevant_mask
        if boxes.pending_costs is not None:
            # A feature is charged as soon as it is split, which tightens every other one.
            scores *= np.where(boxes.pending_costs > 0, 4.0, 1.0)
        return [
            self._split_feature(boxes, row, feature) if scores[row, feature] > 0 else None
            for row, feature in enumerate(scores.argmax(axis=1).tolist())
        ]

    def _split_feature(self, boxes: BoxBatch, row: int, feature: int) -> Step:
        first, end = boxes.cells.start[feature : feature + 2]
        live = first + np.flatnonzero(boxes.is_live[row, first:end])
        lows, highs = boxes.cell_low[row, live], boxes.cell_high[row, live]
        anchor = boxes.nearest_points[row, feature]
        if boxes.pending_costs is not None and boxes.pending_costs[row, feature] > 0:
            threshold = np.nextafter(anchor, -np.inf) if lows[0] < anchor else anchor
            threshold = highs[-2] if np.isnan(anchor) else threshold
        elif len(live) > 1:
            threshold = highs[len(live) // 2 - 1]
        else:
            threshold = min(lows[0] / 2 + highs[0] / 2, np.nextafter(highs[0], -np.inf))
        return ["split", feature, float(threshold)]

    def solve_lp(self, subdomain: Subdomain, disjunct: int, deadline: Deadline) -> LpProposal:
        """Write each input and each unstable neuron as a convex combination of its vertices."""
        relaxation: Any = self.problem.bounder.bind(self.problem.make_boxes([subdomain]))
        base, moves, features, costs = self._list_input_moves(relaxation.boxes)
        neurons, equations, margins = self._fold_layers(relaxation, base, moves, disjunct)
        variable_count, boxes = len(equations) - 1, relaxation.boxes
        groups = np.concatenate([features, features.max(initial=0) + 1 + np.repeat(neurons, 2)])
        group_ids, group_sizes = np.unique(groups, return_counts=True)
        convexity = groups == group_ids[group_sizes > 1, None]
        inequalities = np.vstack([np.pad(costs, (0, 2 * len(neurons))), convexity])
        matrix = np.vstack([equations[1:].T, margins[1:].T, inequalities])
        objective = np.repeat([0, -1, 0], [len(neurons), margins.shape[1], len(inequalities)])
        row_low = np.r_[-equations[0], -margins[0], np.full(len(inequalities), -np.inf)]
        row_high = np.r_[-equations[0], np.full(margins.shape[1], np.inf), boxes.remaining_budget]
        row_high = np.r_[row_high, np.ones(len(convexity))]
        bounds = np.r_[np.zeros(variable_count), -np.inf], np.r_[np.ones(variable_count), np.inf]
        if not np.isfinite(matrix).all():
            return LpProposal()
        program = LinearProgram(np.c_[matrix, objective], (row_low, row_high), bounds)
        if (solution := program.solve(deadline)) is None:
            return LpProposal()
        multipliers, row_weights = np.split(
            solution.duals, np.cumsum([len(neurons), len(margins.T)])
        )[:2]
        bound = Bound(subdomain, disjunct, np.maximum(row_weights, 0), neurons, multipliers)
        if solution.values is None or not len(neurons):
            return LpProposal(bound)
        violations = solution.values[len(moves) : -1].reshape(-1, 2).min(axis=1)
        scores = violations * (abs(solution.duals[-len(neurons) :]) + 1e-9)
        if violations.max() < 1e-7:
            return LpProposal(bound)
        return LpProposal(bound, ["relu", int(neurons[scores.argmax()])])

    def _list_input_moves(self, boxes: BoxBatch) -> tuple[Floats, Floats, Ints, Floats]:
        """Return a base point's columns, and each vertex's offset from them, feature and cost."""
        network, cells = self._network, self._network.cells
        live = np.flatnonzero(boxes.is_live[0])
        point = boxes.nearest_points[0].copy()
        if boxes.pending_costs is None:
            first = live[np.searchsorted(live, cells.start[:-1])]
            point = np.where(np.isnan(cells.low[first]), np.nan, boxes.cell_low[0, first])
        base_cells, base_values = cells.locate(point), np.nan_to_num(point)
        ends = np.concatenate([boxes.cell_low[0, live], boxes.cell_high[0, live]])
        vertices = np.unique(np.c_[np.tile(live, 2), ends], axis=0)
        vertex_cells, values = vertices[:, 0].astype(np.int64), vertices[:, 1]
        features = cells.feature[vertex_cells]
        differs = (vertex_cells != base_cells[features]) | (values != base_values[features])
        vertex_cells, values, features = vertex_cells[differs], values[differs], features[differs]
        moves, rows = np.zeros((len(features), network.n_columns + 1)), np.arange(len(features))
        for sign, cell, value in (
            (1, vertex_cells, values),
            (-1, base_cells[features], base_values[features]),
        ):
            moves[rows, network.flag_column[cell]] += sign
            moves[rows, network.value_column[cell]] += sign * value
        costs = 0.0 * values if boxes.pending_costs is None else boxes.pending_costs[0, features]
        return np.nan_to_num(network.encode_points(point[None])[0]), moves[:, :-1], features, costs

    def _fold_layers(
        self, relaxation: NetworkRelaxation, base: Floats, moves: Floats, disjunct: int
    ) -> tuple[Ints, Floats, Floats]:
        """Return the unstable or split neurons, their equations and the margins, one per column.

        Row 0 is the constant. Each such neuron adds two variables: the weights of `low` and `high`.
        """
        bounder, goal = relaxation.bounder, self.problem.question.goal
        values, equations, indices = np.vstack([base, moves]), [], [np.zeros(0, np.int64)]
        for layer, bounds, offset in zip(
            bounder.layers, relaxation.neurons, bounder.offsets, strict=False
        ):
            values = values @ layer.weights
            values[0] += layer.bias
            low, high = np.minimum(bounds.low[0], 0), np.maximum(bounds.high[0], 0)
            is_split = relaxation.phases[0, offset : offset + len(low)] != 0
            kept = np.flatnonzero(layer.relu_mask & ((low < 0) & (high > 0) | is_split))
            rows = len(values) + 2 * np.arange(len(kept))
            values = np.pad(values, ((0, 2 * len(kept)), (0, 0)))
            equation = values[:, kept].copy()
            equation[rows, np.arange(len(kept))] = -low[kept]
            equation[rows + 1, np.arange(len(kept))] = -high[kept]
            values[:, layer.relu_mask & ((bounds.low[0] < 0) | is_split)] = 0
            values[rows + 1, kept] = high[kept]
            equations.append(equation)
            indices.append(offset + kept)
        weights = goal.weights[goal.get_rows(disjunct)].T
        margins = values @ (bounder.layers[-1].weights @ weights)
        margins[0] += (
            bounder.layers[-1].bias @ weights + goal.tie_free_offsets[goal.get_rows(disjunct)]
        )
        padded = [np.pad(block, ((0, len(values) - len(block)), (0, 0))) for block in equations]
        return np.concatenate(indices), np.hstack([values[:, :0], *padded]), margins


def _attribute_relaxation_gaps(relaxation: NetworkRelaxation, weights: Floats) -> Floats:
    """Share each ReLU's gap among the inputs by their part in its range, per unit of width."""
    layers, boxes = relaxation.bounder.layers, relaxation.boxes
    gaps, coefficients = [], weights
    for layer, neurons in zip(layers[:0:-1], relaxation.neurons[::-1], strict=True):
        coefficients = coefficients @ layer.weights.T
        gaps.append(abs(coefficients) * neurons.upper_intercept)
        coefficients = coefficients * neurons.upper_slope
    widths = boxes.cell_high - boxes.cell_low
    jacobians, gains = np.eye(widths.shape[1])[None], np.zeros(widths.shape)
    for layer, neurons, gap in zip(layers, relaxation.neurons, gaps[::-1], strict=False):
        jacobians = jacobians @ layer.weights
        ranges = (widths[:, None] @ abs(jacobians))[:, 0]
        gains += (abs(jacobians) @ (gap / (ranges + 1e-300))[..., None])[..., 0]
        jacobians = jacobians * neurons.upper_slope[:, None]
    return gains


def _normalize_rows(array: Floats) -> Floats:
    array = np.nan_to_num(array)
    normalized: Floats = array / (array.max(axis=1, keepdims=True) + 1e-300)
    return normalized
