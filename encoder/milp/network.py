"""The big-M encoding of a ReLU network, with neuron bounds that use the budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from ...bounds.dense.neuron_bounds import compute_neuron_bounds
from ...models.exact import ROUNDOFF, UNDERFLOW
from ...models.features import FeatureSpace, Point, get_changed_mask
from ...models.goal import Goal
from ...models.network import Layer, Network
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from .constraints import get_encodable_mask
from .encoding import (
    DistanceFunction,
    MarginRows,
    MilpEncoder,
    MilpEncoding,
    ObjectiveKind,
    get_disjunct_rows,
    project_anchor,
)
from .inputs import MilpInputs


def append_margin_layer(network: Network, goal: Goal) -> Network:
    """Return the network with one more layer, whose outputs are the goal's margins."""
    return replace(
        network, layers=(*network.layers, Layer.from_arrays(goal.weights.T, goal.offsets, False))
    )


class NetworkEncoder(MilpEncoder):
    """`network` comes from `append_margin_layer`."""

    def __init__(self, network: Network, question: Question) -> None:
        self.network, self.question = network, question
        base, budget = project_anchor(question), question.budget
        if budget is not None:  # a forced change is charged here only if the feature is fixed
            settled = get_changed_mask(base, question.anchor) & ~question.region.free_mask
            budget -= question.compute_cost(np.where(settled, base, question.anchor))
        self.bounds = compute_neuron_bounds(
            network, replace(question, anchor=base, budget=budget).relax()
        )
        self.margin_upper_bounds = self.bounds[-1][1]

    def encode(self, disjuncts: Sequence[int], objective_kind: ObjectiveKind) -> NetworkEncoding:
        return NetworkEncoding(self, disjuncts, objective_kind)

    def compute_slope_bounds(self, rows: Ints) -> list[tuple[Floats, Floats]]:
        """Bound the negative and positive slopes of these margins in each layer's inputs.

        The last entry is for the outputs. A bound is 0 exactly if no path has that sign.
        """
        positive_slopes = np.zeros(len(self.margin_upper_bounds))
        positive_slopes[rows] = 1
        slope_bounds = [(np.zeros_like(positive_slopes), positive_slopes)]
        for layer, (_, high) in zip(self.network.layers[::-1], self.bounds[::-1], strict=True):
            both = np.array(slope_bounds[-1]).T * (~layer.relu_mask | (high > 0))[:, None]
            # Scaling, with a floor, keeps a long product from underflowing to "no path".
            both = np.where(both > 0, np.maximum(both / max(both.max(initial=0), 1e-300), 1e-20), 0)
            weights = layer.weights
            if layer.exact:
                vanished = (weights == 0) & (layer.exact[0] != 0)
                weights = np.where(vanished, np.where(layer.exact[0] > 0, 1e-200, -1e-200), weights)
            plus, minus = np.maximum(weights, 0), np.maximum(-weights, 0)
            negative_slopes, positive_slopes = (plus @ both + minus @ both[:, ::-1]).T
            slope_bounds.append((negative_slopes, positive_slopes))
        return slope_bounds[::-1]

    def is_convex(self, disjunct: int) -> bool:
        """Whether the program of `disjunct` needs no binary variable for any ReLU."""
        slopes = self.compute_slope_bounds(get_disjunct_rows(self.question, [disjunct]))
        return not any(
            (layer.relu_mask & (low < 0) & (high > 0) & (positive_slopes > 0)).any()
            for layer, (low, high), (_, positive_slopes) in zip(
                self.network.layers, self.bounds, slopes[1:], strict=True
            )
        )


class NetworkEncoding(MilpEncoding):
    """Stable neurons are folded into the next layer, and only the others get variables."""

    def __init__(
        self, encoder: NetworkEncoder, disjuncts: Sequence[int], objective_kind: ObjectiveKind
    ) -> None:
        super().__init__(question := encoder.question)
        network, rows = encoder.network, get_disjunct_rows(question, disjuncts)
        slopes = encoder.compute_slope_bounds(rows)
        self.influence = _sum_by_feature(network, question, slopes[0][0] + slopes[0][1])
        """An estimate of each feature's largest effect on the margins."""
        if question.goal.rounding_tolerance:  # under rounding, any nonzero weight can decide a tie
            is_read = network.read_column_mask[:-1].astype(np.float64)
            read = _sum_by_feature(network, question, is_read) > 0
            self.influence = np.maximum(self.influence, read * UNDERFLOW)
        is_constrained = get_encodable_mask(question.constraints, question.region)
        self.influence = np.maximum(self.influence, is_constrained * UNDERFLOW)
        self.inputs = inputs = MilpInputs(
            self.builder,
            network,
            question.region,
            self.base_point,
            self.influence > 0,
            count_changes=question.budget is not None
            or objective_kind is not ObjectiveKind.FEASIBILITY,
        )
        self.indicator_variables = inputs.indicator_variables
        self.indicator_features = inputs.feature[inputs.indicator_segments]
        self._variable_bounds = inputs.variable_bounds

        # Each value is within `error` of `constant + v @ forms`, a sum of terms of total `size`.
        forms, constant = inputs.column_deltas, network.encode_points(inputs.base_point[None])[0]
        size, error = np.abs(constant) + inputs.column_magnitudes, np.zeros(len(constant))
        for layer, (low, high), (negative_slopes, positive_slopes) in zip(
            network.layers, encoder.bounds, slopes[1:], strict=True
        ):
            terms, constant = forms @ layer.weights, constant @ layer.weights + layer.bias
            underflow = (size.sum() + 1) * UNDERFLOW
            size = size @ layer.abs_weights + np.abs(layer.bias)
            error = error @ layer.abs_weights + size * (len(layer.weights) + 8) * ROUNDOFF
            error += underflow
            used = (negative_slopes + positive_slopes > 0) & (~layer.relu_mask | (high > 0))
            unstable = used & layer.relu_mask & (low < 0)
            linear, unstable_indices = used & ~unstable, np.flatnonzero(unstable)
            if layer is network.layers[-1]:
                break
            outputs = self._add_relus(
                terms[:, unstable_indices],
                constant[unstable_indices],
                error[unstable_indices],
                low[unstable_indices],
                high[unstable_indices],
                positive_slopes[unstable_indices] > 0,
            )
            forms = _build_linear_forms(
                terms,
                linear,
                outputs,
                unstable_indices,
                high[unstable_indices],
                self.builder.n_variables,
            )
            constant, error = constant * linear, error * linear
            size = np.where(unstable, high, size * linear)
        margins = MarginRows(
            terms[:, rows], constant[rows], error[rows], high[rows], self._variable_bounds
        )
        self._add_goal(disjuncts, margins, objective_kind)
        self._add_constraints(network.cells, inputs.get_states)
        self._add_budget()

    def _add_relus(
        self,
        terms: Floats,
        constant: Floats,
        error: Floats,
        low: Floats,
        high: Floats,
        needs_binary: Bools,
    ) -> Ints:
        """Add `input = high * output + low * negative_part` per ReLU, and return the outputs.

        A binary forces one of the two to 0. Where a larger output cannot raise a margin,
        `needs_binary` is false, and the convex constraint `high * output >= input` is exact.
        """
        builder, count = self.builder, int(needs_binary.sum())
        outputs = builder.add_variables(len(needs_binary))
        rows = builder.add_rows(
            len(needs_binary), np.where(needs_binary, -constant - error, -np.inf), -constant + error
        )
        variables, neurons = np.nonzero(terms)
        builder.add_entries(rows[neurons], variables, terms[variables, neurons])
        builder.add_entries(rows, outputs, -high)
        negative_parts = builder.add_variables(count)
        active = builder.add_variables(count, integral=True)
        builder.add_entries(rows[needs_binary], negative_parts, -low[needs_binary])
        builder.add_entries(
            builder.add_rows(count, high=0), [outputs[needs_binary], active], [[1], [-1]]
        )
        builder.add_entries(builder.add_rows(count, high=1), [negative_parts, active], 1)
        self._variable_bounds = np.concatenate(
            [self._variable_bounds, np.ones(len(needs_binary) + 2 * count)]
        )
        return outputs

    def _decode_model_variables(self, solution: Floats) -> Point:
        return self.inputs.decode(solution)

    def get_offset_features(self, solution: Floats) -> Bools:
        """Return a mask of the features whose selected segment has an offset variable."""
        inputs, mask = self.inputs, np.zeros(len(self.base_point), bool)
        is_selected = inputs.get_selected_segments(solution)[inputs.offset_segments]
        mask[inputs.feature[inputs.offset_segments[is_selected]]] = True
        return mask

    def add_no_good_cut(self, solution: Floats) -> bool:
        if self.get_offset_features(solution).any():
            return False
        on = solution[self.inputs.indicator_variables] > 0.5
        row = self.builder.add_rows(1, 1 - on.sum())
        self.builder.add_entries(row, self.inputs.indicator_variables, np.where(on, -1, 1))
        return True

    def describe_variables(self, space: FeatureSpace) -> Iterator[tuple[int, str]]:
        inputs = self.inputs
        for indicator, segment in zip(
            inputs.indicator_variables.tolist(), inputs.indicator_segments, strict=True
        ):
            feature = int(inputs.feature[segment])
            value = space.decode_value(feature, inputs.segment_start[segment])
            yield indicator, f"1 sets feature {space.names[feature]!a} to {value!a}"
        for offset_variable, segment, stride in zip(
            inputs.offset_variables.tolist(),
            inputs.offset_segments,
            inputs.stride.tolist(),
            strict=True,
        ):
            yield (
                offset_variable,
                f"each 1 then adds {stride} to {space.names[inputs.feature[segment]]!a}",
            )

    def _get_distance_terms(self, distance_function: DistanceFunction) -> tuple[Ints, Floats]:
        return self.inputs.get_distance_terms(distance_function)


def _build_linear_forms(
    terms: Floats, linear: Bools, outputs: Ints, neurons: Ints, scales: Floats, n_variables: int
) -> sparse.csr_array[np.float64]:
    """Return a layer's values as linear forms: its `terms` where `linear`, else its `outputs`."""
    passed = np.flatnonzero(linear)
    variables, columns = np.nonzero(terms[:, passed])
    values = np.concatenate([terms[variables, passed[columns]], scales])
    coordinates = np.concatenate([variables, outputs]), np.concatenate([passed[columns], neurons])
    return sparse.csr_array((values, coordinates), shape=(n_variables, len(linear)))


def _sum_by_feature(network: Network, question: Question, per_column: Floats) -> Floats:
    """Sum `per_column` over each free feature's columns, weighted by their ranges."""
    cells, padded = network.cells, np.append(per_column, 0.0)
    feasible_cell_mask, low, high = cells.clip(question.region)
    is_only_cell = (
        np.bincount(cells.feature[feasible_cell_mask], minlength=cells.n_features)[cells.feature]
        == 1
    )
    max_change = np.nan_to_num(
        np.where(is_only_cell, high - low, np.maximum(-low, high)), posinf=1e100
    )
    slope = padded[network.value_column]
    moved = padded[network.flag_column] * ~is_only_cell + slope * max_change
    moved = np.maximum(moved, ((slope > 0) & (max_change > 0)) * UNDERFLOW)
    total: Floats = (
        np.bincount(cells.feature[feasible_cell_mask], moved[feasible_cell_mask], cells.n_features)
        * 1.0
    )
    return total * question.region.free_mask
