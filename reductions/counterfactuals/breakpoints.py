"""The values of one feature at which a move's feasibility or outcome can change."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from ...errors import TimeLimitError, UnsupportedError
from ...models.classifier import Core
from ...models.constraints.feasible_set import FeasibleSet
from ...models.constraints.formulas import Comparison, Formula
from ...models.forest import Forest
from ...models.network import Network
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline

MAX_POINTS = 2**17
"""Of one feature, evaluated at a time."""
_BRANCHING_FACTOR = 6
_RELATIVE_RESOLUTION = 1e-9


@dataclass(frozen=True, eq=False)
class Path:
    """The points that differ from the anchor in `feature`, and in the columns derived from it."""

    question: Question
    feature: int

    @cached_property
    def constraints(self) -> FeasibleSet:
        return self.question.constraints or FeasibleSet()

    @cached_property
    def moving_features(self) -> Ints:
        if not self.is_coupled:
            return np.array([self.feature])
        mask = np.arange(len(self.question.anchor)) == self.feature
        return np.flatnonzero(self.constraints.get_dependent_mask(mask))

    @cached_property
    def is_coupled(self) -> bool:
        return self.feature in self.constraints.coupled_features

    def build_points(self, values: Floats) -> Floats:
        points = np.repeat(self.question.anchor[None], len(values), axis=0)
        points[:, self.feature] = values
        return self.constraints.recompute_derived(points) if self.is_coupled else points

    def get_valid_mask(self, values: Floats) -> Bools:
        """Mark the values that lie in the feature's range, and differ from the anchor's."""
        region, feature = self.question.region, self.feature
        anchor = self.question.anchor[feature]
        mask: Bools = (region.low[feature] <= values) & (values <= region.high[feature])
        if region.missing[feature] and not np.isnan(anchor):
            mask |= np.isnan(values)
        mask &= values != anchor
        return mask

    def find_breakpoints(self, cores: list[Core], resolution: float, deadline: Deadline) -> Floats:
        """Between two consecutive breakpoints nothing changes, except within the rounding band.

        `cores` has the model first. Breakpoints that are found by bisection are exact to within
        `resolution`, or 1e-9 of the range.
        """
        core, feature = cores[0], self.feature
        low, high = self.question.region.low[feature], self.question.region.high[feature]
        starts = [c.cells.low[c.cells.start[feature] : c.cells.start[feature + 1]] for c in cores]
        values = np.concatenate([*starts, [0.0] * self.is_coupled])
        values = np.unique(np.r_[low, values[(low < values) & (values < high)], high])
        columns = [c for c in self.constraints.derived if c.feature in self.moving_features]
        is_curved = any(column.expression.linear_form is None for column in columns)
        is_repeated = any(
            sum(
                variable.feature in self.moving_features for variable in column.expression.variables
            )
            > 1
            for column in columns
        )
        if (is_curved and is_repeated) or not isinstance(core, Network | Forest):
            raise UnsupportedError("its effect is not piecewise monotone")
        network = core if isinstance(core, Network) else None
        if self.is_coupled:
            resolution = max(resolution, _RELATIVE_RESOLUTION * (high - low))
            values = self._bisect_boundaries(
                values, cores, network if is_curved else None, is_curved, resolution, deadline
            )
        return (
            values if network is None or is_curved else self._insert_zero_crossings(network, values)
        )

    def _insert_zero_crossings(self, network: Network, values: Floats) -> Floats:
        """Insert the zero crossings of each layer's ReLUs, and then of the goal's margins."""
        # A cell's end and the next one's start are separate, as the network may jump between them.
        values = np.sort(np.r_[values, np.nextafter(values[1:], -np.inf)])
        activations = self.encode_points(network, self.build_points(values))
        for layer in network.layers:
            activations = activations @ layer.weights + layer.bias
            values, activations = _insert_crossings(
                values, activations, activations[:, layer.relu_mask]
            )
            activations = np.where(layer.relu_mask, np.maximum(activations, 0), activations)
        return _insert_crossings(values, activations, self._compute_band_margins(activations))[0]

    def _compute_band_margins(self, scores: Floats) -> Floats:
        goal = self.question.goal
        margins = scores @ goal.weights.T + goal.offsets
        return np.hstack([margins - goal.rounding_tolerance, margins + goal.rounding_tolerance])

    def _bisect_boundaries(
        self,
        values: Floats,
        cores: list[Core],
        network: Network | None,
        is_curved: bool,
        resolution: float,
        deadline: Deadline,
    ) -> Floats:
        """Subdivide each interval until its ends, or a curve's bounding box, have one signature."""
        moving, parts = self.moving_features, [values]
        corner_masks = np.array(
            list(product([False, True], repeat=len(moving) if is_curved else 1))
        )[:, None]
        lows, highs = values[:-1], values[1:]
        while len(lows):
            deadline.raise_if_expired()
            if len(lows) > MAX_POINTS:
                raise TimeLimitError("a constraint is tight along a whole range of values")
            first, last = self.build_points(lows), self.build_points(highs)
            corners = np.tile(first, (len(corner_masks), 1, 1))
            corners[..., moving] = np.where(corner_masks, last[:, moving], first[:, moving])
            signatures = self._compute_signatures(np.concatenate(corners), cores, network)
            signatures = signatures.reshape(len(corners), len(lows), -1)
            differs = (signatures != signatures[0]).any(axis=(0, 2))
            is_narrow = highs - lows <= np.maximum(resolution, 8 * np.spacing(np.abs(highs)))
            parts += [lows[differs & is_narrow], highs[differs & is_narrow]]
            lows, highs = lows[differs & ~is_narrow], highs[differs & ~is_narrow]
            cuts = np.linspace(lows, highs, _BRANCHING_FACTOR + 1)
            lows, highs = cuts[:-1].ravel(), cuts[1:].ravel()
        return np.unique(np.concatenate(parts))

    def _compute_signatures(
        self, points: Floats, cores: list[Core], network: Network | None
    ) -> Ints:
        """Return the comparisons, derived cells and ReLU phases, in one row per point."""
        parts = [np.zeros(len(points), bool), *(c.evaluate(points) for c in self._comparisons)]
        region = self.question.region
        for feature in self.moving_features[self.moving_features != self.feature].tolist():
            column = points[:, feature]
            parts += [column < region.low[feature], column > region.high[feature]]
            parts += [core.cells.locate_values(feature, column) for core in cores]
        if network is not None:
            activations = self.encode_points(network, np.where(np.isinf(points), 0, points))
            for layer in network.layers:
                activations = activations @ layer.weights + layer.bias
                parts.append(np.packbits((activations > 0) & layer.relu_mask, axis=1))
                np.maximum(activations, 0, out=activations, where=layer.relu_mask)
            parts.append(self._compute_band_margins(activations) > 0)
        return np.column_stack(parts)

    def encode_points(self, network: Network, points: Floats, base: Floats | None = None) -> Floats:
        """Like `Network.encode_points`, but locate only the features that move.

        `base` is the encoding of the anchor, if the caller has it.
        """
        anchor = self.question.anchor
        columns, rows = np.zeros((len(points), network.n_columns + 1)), np.arange(len(points))
        # The last column absorbs index -1.
        columns[:, :-1] = network.encode_points(anchor[None]) if base is None else base
        for feature in self.moving_features.tolist():
            cell = network.cells.locate_values(feature, anchor[feature : feature + 1])[0]
            columns[:, network.flag_column[cell]] = columns[:, network.value_column[cell]] = 0
            cells = network.cells.locate_values(feature, points[:, feature])
            columns[rows, network.flag_column[cells]] = 1
            columns[rows, network.value_column[cells]] = points[:, feature]
        return columns[:, :-1]

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return [
            comparison
            for formula in self.constraints.formulas
            for comparison in _iterate_comparisons(formula)
            if any(variable.feature in self.moving_features for variable in comparison.variables)
        ]


def _iterate_comparisons(formula: Formula) -> Iterator[Comparison]:
    if isinstance(formula, Comparison):
        yield formula
    else:
        for part in formula.parts:
            yield from _iterate_comparisons(part)


def _insert_crossings(
    values: Floats, activations: Floats, switches: Floats
) -> tuple[Floats, Floats]:
    """Interpolate a new point wherever a column of `switches` changes sign between two values."""
    index, column = np.nonzero(switches[:-1] * switches[1:] < 0)
    fractions = switches[index, column] / (switches[index, column] - switches[index + 1, column])
    order = np.argsort(np.r_[np.arange(len(values)), index + fractions], kind="stable")
    table = np.column_stack([values, activations])
    inserted = table[index] + fractions[:, None] * (table[index + 1] - table[index])
    table = np.vstack([table, inserted])[order]
    return table[:, 0], table[:, 1:]
