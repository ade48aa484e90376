"""The encoding of a network's features as MILP variables.

A feature keeps its base value or selects one *segment*: an interval within one cell, on one side
of the base. The segment's indicator variable sets the feature to the segment's start, and its
offset variable moves it towards the end. A Boolean feature is one indicator, a categorical one has
an indicator per other value, and a numeric one has an indicator and an offset per direction.
"""

import numpy as np
from scipy import sparse

from ...errors import UnsupportedError
from ...models.features import Point, Region
from ...models.network import Network
from ...runtime.arrays import Bools, Floats, Ints
from .constraints import AffineForm, FeatureStates, make_sum
from .encoding import DistanceFunction
from .program import MAX_INTEGER_STEPS, MilpBuilder


class MilpInputs:
    """Only `relevant` features vary. Without `count_changes`, numeric ones have no indicator."""

    def __init__(
        self,
        builder: MilpBuilder,
        network: Network,
        region: Region,
        base: Point,
        relevant: Bools,
        *,
        count_changes: bool,
    ) -> None:
        cells = network.cells
        feasible_cell_mask, low, high = cells.clip(region)
        feasible_cell_mask &= (relevant & region.free_mask)[cells.feature]
        has_value_column = network.value_column >= 0
        if (unbounded := feasible_cell_mask & has_value_column & np.isinf(high - low)).any():
            raise UnsupportedError(
                f"feature {cells.feature[unbounded][0]} is unbounded; a MILP needs finite bounds"
            )
        step = cells.integral[cells.feature].astype(np.float64)
        is_only_cell = (
            np.bincount(cells.feature[feasible_cell_mask], minlength=len(base))[cells.feature] == 1
        )
        has_no_indicator = (
            feasible_cell_mask
            & is_only_cell
            & has_value_column
            & (high - low > step)
            & (not count_changes)
        )
        self.base_point = base = base.copy()
        base[cells.feature[has_no_indicator]] = low[has_no_indicator]
        base_cells, value = cells.locate(base), base[cells.feature]
        is_base_cell = base_cells[cells.feature] == np.arange(len(cells))
        above = feasible_cell_mask & np.where(
            is_base_cell, has_value_column & (value < high), ~(high < value)
        )
        below = feasible_cell_mask & np.where(
            is_base_cell, has_value_column & (low < value), high < value
        )
        cell = np.concatenate([np.flatnonzero(above), np.flatnonzero(below)])
        sign = np.where(np.arange(len(cell)) < above.sum(), 1.0, -1.0)
        endpoints = low[cell], high[cell]
        first_step = value[cell] + sign * np.where(has_no_indicator[cell], 0.0, step[cell])
        self.segment_start = np.where(
            is_base_cell[cell], first_step, np.where(sign > 0, *endpoints)
        )
        self.segment_end = np.where(
            has_value_column[cell], np.where(sign < 0, *endpoints), self.segment_start
        )
        self.feature, self.is_integer = cells.feature[cell], step[cell] > 0

        length = np.abs(self.segment_end - self.segment_start)
        self.indicator_segments = np.flatnonzero(~has_no_indicator[cell])
        self.offset_segments = np.flatnonzero(length > 0)
        stepped = (self.is_integer & (length <= MAX_INTEGER_STEPS))[self.offset_segments]
        self.steps = np.where(stepped, length[self.offset_segments], 1.0)
        self.stride = (sign * length)[self.offset_segments] / self.steps
        self.indicator_variables = builder.add_variables(
            len(self.indicator_segments), integral=True
        )
        self.offset_variables = builder.add_variables(
            len(self.offset_segments), high=self.steps, integral=stepped
        )
        self.variable_bounds = np.concatenate([np.ones(len(self.indicator_segments)), self.steps])
        self._add_rows(builder)
        self._cell_bounds = np.where(has_value_column, np.nan, [low, high])
        self._segment_cells, self._base_cells = cell, base_cells
        self.column_deltas, self.column_magnitudes = self._compute_column_deltas(
            network, cell, base_cells
        )

    def _add_rows(self, builder: MilpBuilder) -> None:
        _, feature_index, segment_counts = np.unique(
            self.feature[self.indicator_segments], return_inverse=True, return_counts=True
        )
        several = segment_counts > 1
        rows = np.zeros(len(segment_counts), np.int64)
        rows[several] = builder.add_rows(int(several.sum()), high=1)
        builder.add_entries(rows[feature_index], self.indicator_variables, several[feature_index])
        _, indicator_index, offset_index = np.intersect1d(
            self.indicator_segments, self.offset_segments, return_indices=True
        )
        rows = builder.add_rows(len(offset_index), high=0)
        builder.add_entries(rows, self.offset_variables[offset_index], 1)
        builder.add_entries(
            rows, self.indicator_variables[indicator_index], -self.steps[offset_index]
        )

    def _compute_column_deltas(
        self, network: Network, cell: Ints, base_cells: Ints
    ) -> tuple[sparse.csr_array[np.float64], Floats]:
        """Return each variable's effect on the input columns, and each column's total change."""
        feature_index = self.feature[self.indicator_segments]
        ones = np.ones(len(self.indicator_segments))
        target_cells, source_cells = cell[self.indicator_segments], base_cells[feature_index]
        parts = [
            (self.indicator_variables, network.flag_column[target_cells], ones),
            (self.indicator_variables, network.flag_column[source_cells], -ones),
            (
                self.indicator_variables,
                network.value_column[target_cells],
                self.segment_start[self.indicator_segments],
            ),
            (
                self.indicator_variables,
                network.value_column[source_cells],
                -self.base_point[feature_index],
            ),
            (self.offset_variables, network.value_column[cell[self.offset_segments]], self.stride),
        ]
        variables, columns, values = map(np.concatenate, zip(*parts, strict=True))
        variables, columns, values = (a[columns >= 0] for a in (variables, columns, values))
        shape = len(self.variable_bounds), network.n_columns
        column_magnitudes = np.bincount(
            columns, np.abs(values) * self.variable_bounds[variables], network.n_columns
        )
        column_deltas = sparse.csr_array((values, (variables, columns)), shape=shape)
        return column_deltas, column_magnitudes.astype(np.float64)

    def get_states(self, feature: int) -> FeatureStates:
        """A cell without a value column leaves the feature anywhere in that cell."""
        is_own = self.feature[self.indicator_segments] == feature
        segments, variables = self.indicator_segments[is_own], self.indicator_variables[is_own]
        starts = np.append(self.base_point[feature], self.segment_start[segments])
        bounds = self._cell_bounds[
            :, np.append(self._base_cells[feature], self._segment_cells[segments])
        ]
        low, high = np.where(np.isnan(bounds), starts, bounds).tolist()
        indicators = [AffineForm(0.0, {variable: 1.0}) for variable in variables.tolist()]
        is_own = self.feature[self.offset_segments] == feature
        offset = make_sum(self.offset_variables[is_own], self.stride[is_own])
        return FeatureStates(
            [AffineForm(1.0) - make_sum(variables), *indicators], low, high, offset
        )

    def get_selected_segments(self, solution: Floats) -> Bools:
        """Return a mask of the segments that `solution` selects."""
        mask = np.ones(len(self.feature), bool)
        mask[self.indicator_segments] = solution[self.indicator_variables] > 0.5
        return mask

    def decode(self, solution: Floats) -> Point:
        values, offset_segments = self.segment_start.copy(), self.offset_segments
        moved = self.segment_start[offset_segments] + solution[self.offset_variables] * self.stride
        moved = np.where(self.is_integer[offset_segments], np.round(moved), moved)
        fraction = solution[self.offset_variables] / self.steps
        # Snap to the endpoints, since a tie there is a solution only at the exact value.
        moved = np.where(fraction > 1 - 1e-12, self.segment_end[offset_segments], moved)
        values[offset_segments] = np.where(
            fraction < 1e-12, self.segment_start[offset_segments], moved
        )
        point, selected = self.base_point.copy(), self.get_selected_segments(solution)
        point[self.feature[selected]] = values[selected]
        return point

    def get_distance_terms(self, distance_function: DistanceFunction) -> tuple[Ints, Floats]:
        """Return the variables and their coefficients in the distance from the anchor."""
        start, near, far = (
            distance_function(values, self.feature)
            for values in (self.base_point[self.feature], self.segment_start, self.segment_end)
        )
        added = (
            (near - start)[self.indicator_segments],
            (far - near)[self.offset_segments] / self.steps,
        )
        return np.concatenate([self.indicator_variables, self.offset_variables]), np.concatenate(
            added
        )
