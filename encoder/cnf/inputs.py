"""The encoding of features as Boolean variables, and the decoding of an assignment."""

from bisect import bisect_right

import numpy as np

from ...errors import UnsupportedError
from ...models.cells import Cells
from ...models.features import Point, Region, get_changed_mask
from ...runtime.arrays import Bools, Floats, Ints
from .arithmetic import ArithmeticBuilder, PseudoBooleanSum
from .gates import FALSE, TRUE

_MAX_ORDER_ENCODED_VALUES = 16
_MAX_VALUES = 2**52


class CnfInputs:
    """Assigns each feature an integer code from 0, in the first variables of the formula.

    A cell that meets `region` has one code, or one per value where `by_value` is true. A feature
    uses the order encoding (variable `i` means `code > i`) or, with many values, binary. In both,
    codes and assignments correspond one to one.
    """

    def __init__(
        self, circuit: ArithmeticBuilder, cells: Cells, region: Region, by_value: Bools
    ) -> None:
        self.circuit, self.cells, self.region = circuit, cells, region
        self.feasible_cell_mask, self.low, self.high = cells.clip(region)
        self.is_value_encoded = by_value & (self.low < self.high)
        widths = np.where(self.is_value_encoded, self.high - self.low + 1, self.feasible_cell_mask)
        if not (cells.integral[cells.feature] & (widths <= _MAX_VALUES))[
            self.is_value_encoded
        ].all():
            raise UnsupportedError(
                "a CNF takes Boolean, categorical and bounded integer features here, but one is "
                "real or unbounded; use the solver auto, search, highs or pyomo:<name>"
            )
        code_offsets = np.concatenate([[0], np.cumsum(widths.astype(np.int64))])
        self.code_counts: list[int] = np.diff(code_offsets[cells.start]).tolist()
        self._first_code = code_offsets[:-1] - code_offsets[cells.start[cells.feature]]
        self._first_codes: list[int] = self._first_code.tolist()
        self._starts: list[int] = cells.start.tolist()
        value_encoded_counts = np.bincount(
            cells.feature[self.is_value_encoded], minlength=cells.n_features
        ).tolist()
        self.is_binary_encoded = [
            bool(s) and n > _MAX_ORDER_ENCODED_VALUES
            for s, n in zip(value_encoded_counts, self.code_counts, strict=True)
        ]
        self.variables = [
            [circuit.new_variable() for _ in range((size - 1).bit_length() if binary else size - 1)]
            for size, binary in zip(self.code_counts, self.is_binary_encoded, strict=True)
        ]
        self.n_variables = circuit.cnf.n_variables
        for feature, variables in enumerate(self.variables):
            if self.is_binary_encoded[feature]:
                circuit.add_clause(
                    [-circuit.encode_binary_at_least(variables, self.code_counts[feature])]
                )
            else:
                for variable in variables[1:]:
                    circuit.add_clause([-variable, variable - 1])

    def encode_cell_at_least(self, feature: int, cell: int) -> int:
        """Return a literal for: `feature` is in `cell` or a later cell."""
        inside = cell < self._starts[feature + 1]
        return self._encode_code_at_least(feature, self._first_codes[cell]) if inside else FALSE

    def encode_in_cell(self, feature: int, cell: int) -> int:
        endpoints = (
            self.encode_cell_at_least(feature, cell),
            -self.encode_cell_at_least(feature, cell + 1),
        )
        return self.circuit.make_and(endpoints)

    def encode_cell_value(self, feature: int, cell: int) -> PseudoBooleanSum:
        """Return the value of `feature` if it is in the value-encoded `cell`, and else 0."""
        value, inside = PseudoBooleanSum(), self.encode_in_cell(feature, cell)
        value.add_literal(inside, int(self.low[cell]) - self._first_codes[cell])
        for bit_index, variable in enumerate(self.variables[feature]):
            weight = 1 << bit_index if self.is_binary_encoded[feature] else 1
            value.add_literal(self.circuit.make_and((variable, inside)), weight)
        return value

    def encode_region(self, region: Region) -> list[int]:
        """Return assumptions that restrict the features to a subset of `self.region`."""
        encoded_region, integer_mask = self.region, self.cells.integral
        low = np.where(integer_mask, np.ceil(region.low), region.low)
        high = np.where(integer_mask, np.floor(region.high), region.high)
        narrower = get_changed_mask(low, encoded_region.low) | get_changed_mask(
            high, encoded_region.high
        )
        features = np.flatnonzero(narrower | (region.missing != encoded_region.missing))
        endpoints = self.get_codes(low), self.get_codes(high), region.missing
        literals = []
        rows = zip(features.tolist(), *(end[features].tolist() for end in endpoints), strict=True)
        for feature, first_code, last_code, missing in rows:
            is_missing = (
                self._encode_code_at_least(feature, self.code_counts[feature] - 1)
                if missing
                else FALSE
            )
            literals.append(
                self.circuit.make_or(
                    (self._encode_code_range(feature, first_code, last_code), is_missing)
                )
            )
        return literals

    def encode_equalities(self, point: Point) -> list[int]:
        """Return, per feature, a literal for: its code equals that of `point`."""
        return [self.encode_code(*pair) for pair in enumerate(self.get_codes(point).tolist())]

    def decode(self, assignment: Floats, region: Region, anchor: Point) -> Point:
        """Return the point of `assignment`. A cell with one code gives its nearest value."""
        truth = (assignment[: self.n_variables] > 0.5).tolist()
        selected_cells, offsets = [], []
        for feature, variables in enumerate(self.variables):
            true_bits = [
                bit_index for bit_index, variable in enumerate(variables) if truth[variable - 1]
            ]
            code = (
                sum(1 << bit_index for bit_index in true_bits)
                if self.is_binary_encoded[feature]
                else len(true_bits)
            )
            cell = bisect_right(self._first_codes, code, *self._starts[feature : feature + 2]) - 1
            selected_cells.append(cell)
            offsets.append(code - self._first_codes[cell])
        cells = np.array(selected_cells, np.int64)
        low = np.maximum(self.low[cells], region.low)
        high = np.minimum(self.high[cells], region.high)
        nearest = np.clip(np.nan_to_num(anchor, posinf=np.inf, neginf=-np.inf), low, high)
        return np.where(self.is_value_encoded[cells], self.low[cells] + offsets, nearest)

    def get_codes(self, point: Point) -> Ints:
        cell = self.cells.locate(point)
        offsets = np.subtract(
            point, self.low[cell], np.zeros(len(cell)), where=self.is_value_encoded[cell]
        )
        codes: Ints = self._first_code[cell] + offsets.astype(np.int64)
        return codes

    def get_feature_codes(self, feature: int, values: Floats) -> Ints:
        """Return the code of each of several values of one feature."""
        start, end = self._starts[feature : feature + 2]
        cell = start + np.searchsorted(self.cells.low[start:end], values, side="right") - 1
        offsets = np.where(self.is_value_encoded[cell], values - self.low[cell], 0)
        codes: Ints = self._first_code[cell] + offsets.astype(np.int64)
        return codes

    def encode_code(self, feature: int, code: int) -> int:
        """Return a literal for: the code of `feature` is `code`."""
        return self._encode_code_range(feature, code, code)

    def _encode_code_at_least(self, feature: int, code: int) -> int:
        if not 0 < code < self.code_counts[feature]:
            return TRUE if code <= 0 else FALSE
        if self.is_binary_encoded[feature]:
            return self.circuit.encode_binary_at_least(self.variables[feature], code)
        return self.variables[feature][code - 1]

    def _encode_code_range(self, feature: int, first_code: int, last_code: int) -> int:
        endpoints = (
            self._encode_code_at_least(feature, first_code),
            -self._encode_code_at_least(feature, last_code + 1),
        )
        return (
            endpoints[endpoints[0] == TRUE]
            if TRUE in endpoints
            else self.circuit.make_and(endpoints)
        )
