"""The input columns of a `ReluProgram`: a question's region and budget as linear constraints."""

from typing import NamedTuple

import numpy as np

from ....bounds.dense.neuron_bounds import compute_neuron_bounds
from ....errors import UnsupportedError
from ....models.exact import ROUNDOFF, UNDERFLOW
from ....models.features import Point
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Bools, Floats

MAX_ROWS = 2000
"""The simplex stores a dense inverse of this order for each open node."""
MAX_ENTRIES = 20_000_000


class AffineForms(NamedTuple):
    """The values `v[:len(weights)] @ weights + bias`, each within `error` of the exact value."""

    weights: Floats
    bias: Floats
    error: Floats

    def select_forms(self, selected: Bools | slice) -> AffineForms:
        return AffineForms(self.weights[:, selected], self.bias[selected], self.error[selected])

    def bound_magnitude(self, magnitudes: Floats) -> Floats:
        return (
            magnitudes[: len(self.weights)] @ np.abs(self.weights) + np.abs(self.bias) + self.error
        )


class InputColumns:
    """The free features of a region as bounded columns.

    A feature with several cells has an indicator column for each cell except the first, its
    default.
    """

    def __init__(self, network: Network, question: Question) -> None:
        self._network, cells = network, network.cells
        feasible_mask, self.cell_low, self.cell_high = cells.clip(question.region)
        cell = np.flatnonzero(feasible_mask)
        is_first_cell = np.diff(cells.feature[cell], prepend=-1) > 0
        self.default_cells, self.indicator_cells = cell[is_first_cell], cell[~is_first_cell]
        self.has_several_cells = np.zeros(cells.n_features, bool)
        self.has_several_cells[cells.feature[self.indicator_cells]] = True
        value_cells = cell[network.value_column[cell] >= 0]
        is_shared = self.has_several_cells[cells.feature]
        is_variable = (self.cell_low[value_cells] < self.cell_high[value_cells]) | is_shared[
            value_cells
        ]
        self.value_cells, self._fixed_cells = value_cells[is_variable], value_cells[~is_variable]
        cell_low, cell_high, is_optional = (
            a[self.value_cells] for a in (self.cell_low, self.cell_high, is_shared)
        )
        if not (np.isfinite(cell_low).all() and np.isfinite(cell_high).all()):
            raise UnsupportedError("ReLU splitting requires a finite range for every feature")
        flags = np.ones(len(self.indicator_cells))
        self.low = np.concatenate(
            [np.where(is_optional, np.minimum(cell_low, 0), cell_low), 0 * flags]
        )
        self.high = np.concatenate(
            [np.where(is_optional, np.maximum(cell_high, 0), cell_high), flags]
        )
        self.integral = np.concatenate([cells.integral[cells.feature[self.value_cells]], flags > 0])
        self._question, self._anchor = question, question.anchor
        self.features = None if len(flags) else cells.feature[self.value_cells]
        self._budget_row = self._build_budget_row(question)

    def _build_budget_row(self, question: Question) -> Floats:
        """Return the remaining budget as coefficients of the columns and a constant, if any."""
        if question.budget is None:
            return np.zeros((0, len(self.low) + 1))
        if self.features is None or not (self.integral & (self.high - self.low == 1)).all():
            raise UnsupportedError("ReLU splitting supports a budget only on two-valued features")
        costs = 1.0 if question.costs is None else question.costs[self.features]
        anchor = question.anchor[self.features]
        weights = np.where(anchor == self.low, -1.0, 1.0) * costs
        if not np.abs(weights) @ np.abs(anchor) + question.budget < 2**53:
            raise UnsupportedError(f"budget={question.budget} is not exact in float64")
        return np.append(weights, question.budget - weights @ anchor)[None]

    def bound_neurons(self) -> list[tuple[Floats, Floats]]:
        return compute_neuron_bounds(self._network, self._question)

    def build_first_layer(self) -> AffineForms:
        network, layer = self._network, self._network.layers[0]
        flag, value = network.flag_column, network.value_column
        fixed, magnitudes = np.zeros((2, network.n_columns + 1))  # the last one absorbs index -1
        fixed[flag[self.default_cells]] = 1
        fixed[value[self._fixed_cells]] = self.cell_low[self._fixed_cells]
        magnitudes[flag[self.indicator_cells]] = 1
        magnitudes[value[self.value_cells]] = np.maximum(-self.low, self.high)[
            : len(self.value_cells)
        ]
        magnitude = (magnitudes + np.abs(fixed))[:-1] @ layer.abs_weights + np.abs(layer.bias)
        selected_flags = flag[self.indicator_cells]
        default_flags = flag[self.default_cells[network.cells.feature[self.indicator_cells]]]
        indicator_weights = (selected_flags >= 0)[:, None] * layer.weights[selected_flags]
        indicator_weights -= (default_flags >= 0)[:, None] * layer.weights[default_flags]
        return AffineForms(
            np.vstack([layer.weights[value[self.value_cells]], indicator_weights]),
            fixed[:-1] @ layer.weights + layer.bias,
            magnitude * (network.n_columns + len(selected_flags) + 4) * ROUNDOFF + UNDERFLOW,
        )

    def build_constraints(self) -> AffineForms:
        """Return the rows for the budget, one cell per feature, and 0 in unselected cells."""
        cell_feature, count = self._network.cells.feature, len(self.low)
        indicator_features, offset = cell_feature[self.indicator_cells], len(self.value_cells)
        multi_indicator_features = np.flatnonzero(np.bincount(indicator_features) > 1)
        optional_columns = np.flatnonzero(self.has_several_cells[cell_feature[self.value_cells]])
        check_size(len(multi_indicator_features) + 2 * len(optional_columns), count)
        forms = np.zeros((len(multi_indicator_features) + 2 * len(optional_columns), count + 1))
        forms[: len(multi_indicator_features), offset:-1] = -1.0 * (
            indicator_features == multi_indicator_features[:, None]
        )
        forms[: len(multi_indicator_features), -1] = 1
        for pair, column in enumerate(optional_columns.tolist()):
            cell = self.value_cells[column]
            selected = np.append(self.indicator_cells == cell, 0.0)
            if not selected.any():
                selected = np.append(-1.0 * (indicator_features == cell_feature[cell]), 1.0)
            row = len(multi_indicator_features) + 2 * pair
            forms[row : row + 2, offset:] = np.outer(
                [-self.cell_low[cell], self.cell_high[cell]], selected
            )
            forms[row : row + 2, column] = 1, -1
        forms = np.vstack([forms, self._budget_row])
        return AffineForms(forms[:, :-1].T, forms[:, -1], np.zeros(len(forms)))

    def decode_point(self, columns: Floats) -> Point:
        cell_feature, selected = self._network.cells.feature, self.default_cells.copy()
        active_cells = self.indicator_cells[columns[len(self.value_cells) : len(self.low)] > 0.5]
        selected[cell_feature[active_cells]] = active_cells
        values = self._anchor[cell_feature]
        values[self.value_cells] = columns[: len(self.value_cells)]
        cell_low, cell_high = self.cell_low[selected], self.cell_high[selected]
        return np.where(
            cell_low == cell_low, np.fmin(np.fmax(values[selected], cell_low), cell_high), np.nan
        )


def check_size(n_rows: int, n_columns: int) -> None:
    if n_rows > MAX_ROWS or n_rows * n_columns > MAX_ENTRIES:
        raise UnsupportedError(
            f"{n_rows} unstable ReLUs and constraints on {n_columns} inputs are too many to "
            f"split: the limits are {MAX_ROWS}, and {MAX_ENTRIES} for their product"
        )
