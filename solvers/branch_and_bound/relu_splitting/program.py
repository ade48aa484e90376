"""Lowers a question to one triangular system of equations per disjunct of its goal.

Stable ReLUs are folded away. What remains is `z[j] = bias[j] + rows[j] @ v` with `v = (columns,
relu(z))`: one row per unstable ReLU, followed by the constraints `z[j] >= 0`.
"""

import numpy as np

from ....errors import UnsupportedError
from ....models.exact import ROUNDOFF, UNDERFLOW
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Bools, Floats
from ....runtime.jit.struct import BoolVector, FloatMatrix, FloatVector, IntVector, Struct
from .columns import AffineForms, InputColumns, check_size
from .distance_columns import DistanceColumns, DistanceLimit

_MAX_MARGIN = 4.0


class ReluProgram(Struct):
    """Maximise the last column, which every margin of the goal must exceed.

    Variable `n_columns + j` belongs to row `j`. Rows are scaled to a range of about 1.
    """

    rows: FloatMatrix
    columns: FloatMatrix
    """The transpose of `rows`."""
    bias: FloatVector
    rounding_error: FloatVector
    """Per row, a bound on the error of folding it and of any sum that the search forms from it."""
    row_length: IntVector
    """Each row is zero from this index on."""
    square_row_length: IntVector
    """`row_length` of a dense square matrix with as many rows."""
    low: FloatVector
    high: FloatVector
    integral: BoolVector
    n_columns: int
    n_neurons: int


class ProgramBuilder:
    """Builds the rows that all disjuncts share once, and decodes columns to points."""

    def __init__(
        self, network: Network, question: Question, limit: DistanceLimit | None = None
    ) -> None:
        self._goal = question.goal
        inputs = (
            DistanceColumns(network, question, limit) if limit else InputColumns(network, question)
        )
        self.decode_point = inputs.decode_point
        self.features = inputs.features
        """The feature of each column, if each is simply a feature's value."""
        self._low, self._high = np.append(inputs.low, 0), np.append(inputs.high, _MAX_MARGIN)
        self._integral = np.append(inputs.integral, False)
        self._magnitudes = np.maximum(-self._low, self._high)
        self._blocks: list[AffineForms] = []
        bounds, layers = inputs.bound_neurons(), network.layers
        if not all(np.isfinite(end).all() for pair in bounds for end in pair):
            raise UnsupportedError("the network's values overflow on this region")
        unstable_masks = [
            layer.relu_mask & (low < 0) & (high > 0)
            for layer, (low, high) in zip(layers, bounds, strict=True)
        ]
        check_size(sum(map(np.count_nonzero, unstable_masks)), len(self._low))
        goal = self._goal
        offsets = goal.tie_free_offsets + goal.rounding_tolerance
        steps = [(layer.weights, layer.bias) for layer in layers[1:]] + [(goal.weights.T, offsets)]
        forms = inputs.build_first_layer()
        for layer, (low, high), unstable, step in zip(
            layers, bounds, unstable_masks, steps, strict=True
        ):
            linear = ~layer.relu_mask | (low >= 0)
            forms = self._fold_layer(forms, linear, unstable, low[unstable], high[unstable], *step)
        self._margins = forms._replace(error=forms.error + np.abs(goal.offsets) * ROUNDOFF)
        self._constraints = inputs.build_constraints()
        n_rows = len(self._low) - len(self._integral) + len(self._constraints.bias)
        self.shape = n_rows + int(np.diff(goal.start).max(initial=0)), len(self._integral)
        """The rows and columns of the largest disjunct's program."""

    def _fold_layer(
        self,
        forms: AffineForms,
        linear: Bools,
        unstable: Bools,
        low: Floats,
        high: Floats,
        weights: Floats,
        bias: Floats,
    ) -> AffineForms:
        """Add a variable for each `unstable` neuron, and return the next layer's affine forms."""
        passed = forms.select_forms(linear)
        scale = _compute_scales(high - low)
        count = len(self._magnitudes)
        self._blocks.append(AffineForms(*(part * scale for part in forms.select_forms(unstable))))
        self._low = np.concatenate([self._low, low * scale])
        self._high = np.concatenate([self._high, high * scale])
        self._magnitudes = np.maximum(-self._low, self._high)
        linear_weights, folded = weights[linear], np.zeros((len(self._magnitudes), len(bias)))
        folded[: len(passed.weights)] = passed.weights @ linear_weights
        folded[count:] = weights[unstable] / scale[:, None]
        rounding, linear_magnitudes = (len(weights) + 4) * ROUNDOFF, np.abs(linear_weights)
        magnitude = (
            passed.bound_magnitude(self._magnitudes) @ linear_magnitudes
            + high @ np.abs(weights[unstable])
            + np.abs(bias)
        )
        error = (
            passed.error @ linear_magnitudes
            + magnitude * rounding
            + UNDERFLOW * (1 + self._magnitudes.sum())
        )
        return AffineForms(folded, passed.bias @ linear_weights + bias, error)

    def build_program(self, rows: slice) -> ReluProgram:
        """Return the program in which the goal's `rows` must be non-negative."""
        margins, blocks, upper_bounds = self._margins.select_forms(rows), [], []
        for forms in (self._constraints, margins):
            magnitude = 2 * forms.bound_magnitude(self._magnitudes)
            scale = _compute_scales(magnitude)
            blocks.append(AffineForms(*(part * scale for part in forms)))
            upper_bounds.append(magnitude * scale)
        blocks = self._blocks + blocks
        high = np.concatenate([self._high, *upper_bounds])
        n_columns, n_variables = len(self._integral), len(high)
        n_rows = n_variables - n_columns
        check_size(n_rows, n_columns)
        low = np.append(self._low, np.zeros(n_variables - len(self._low)))
        columns, row = np.zeros((n_variables, n_rows)), 0
        for block in blocks:
            columns[: len(block.weights), row : row + len(block.bias)] = block.weights
            row += len(block.bias)
        columns[n_columns - 1, n_rows - len(margins.bias) :] = -1
        row_length = np.repeat([len(b.weights) for b in blocks], [len(b.bias) for b in blocks])
        bias, error = (np.concatenate([block[part] for block in blocks]) for part in (1, 2))
        magnitudes = np.maximum(-low, high)
        magnitude = magnitudes @ np.abs(columns) + np.abs(bias) + magnitudes[n_columns:]
        return ReluProgram(
            rows=np.ascontiguousarray(columns.T),
            columns=columns,
            bias=bias,
            rounding_error=error + magnitude * (4 * (n_variables + n_rows + 8) * ROUNDOFF),
            row_length=row_length,
            square_row_length=np.full(n_rows, n_rows),
            low=low,
            high=high,
            integral=self._integral,
            n_columns=n_columns,
            n_neurons=len(self._low) - n_columns,
        )


def _compute_scales(magnitudes: Floats) -> Floats:
    """Return the powers of two that scale `magnitudes` to about 1 without rounding."""
    return np.ldexp(1.0, np.clip(-np.frexp(magnitudes)[1], -500, 500))
