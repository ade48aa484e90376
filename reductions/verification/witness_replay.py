"""Turns a solver's real point into an input on which the runtime satisfies the property."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ...models.features import Point, Region
from ...models.goal import Goal
from ...models.native.mlp import MLP
from ...models.specification import TensorSpec, UnsafeRegion
from ...models.traced import TracedModel, cast_inputs
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline

_MANTISSA_BITS = (16, 10, 4)
"""A solver's point is often a round number plus noise, and only the round one is on a boundary."""
_NEIGHBOR_COUNT = 256


class WitnessReplay:
    def __init__(
        self,
        model: MLP | TracedModel,
        inputs: tuple[TensorSpec, ...],
        unsafe: UnsafeRegion,
        real_goal: Goal | None,
        deadline: Deadline,
    ) -> None:
        self._model, self._inputs, self._disjuncts = model, inputs, unsafe.disjuncts
        self._real_goal, self._deadline = real_goal, deadline
        self.region = _shrink_to_representable(unsafe, inputs)
        """The box of the values that the inputs' types can hold."""
        self._is_representable = (cast_inputs(inputs, self.region.low) == self.region.low).all()

    def confirm_point(self, point: Point) -> Point | None:
        """Return `point`, rounded in one of a few ways, if the runtime confirms it."""
        mantissa, exponent = np.frexp(point)
        rounded = (np.ldexp(np.round(mantissa * 2**n), exponent - n) for n in _MANTISSA_BITS)
        return next((w for p in (point, *rounded) if (w := self._try_point(p)) is not None), None)

    def search_neighbors(self, point: Point, deadline: Deadline) -> Point | None:
        """Try random points around `point`, since rounding errors vary irregularly."""
        generator, width = np.random.default_rng(0), self.region.high - self.region.low
        for scale in 2.0 ** generator.uniform(-24, 0, _NEIGHBOR_COUNT):
            if deadline.expired:
                break
            witness = self._try_point(point + scale * width * generator.uniform(-1, 1, len(point)))
            if witness is not None:
                return witness
        return None

    def _try_point(self, point: Point) -> Point | None:
        low, high = self.region.low, self.region.high
        witness = np.clip(cast_inputs(self._inputs, np.clip(point, low, high)), low, high)
        # Where the cast leaves the box, the runtime alone does not decide.
        if not self._is_representable and not (
            self._real_goal and self._real_goal.accepts(witness)
        ):
            return None
        if self._is_unsafe(witness, compute_outputs(self._model, witness).tolist()):
            return witness
        if not isinstance(self._model, MLP):
            return None
        exact_outputs = self._model.network.compute_exact_scores(witness)
        return witness if self._is_unsafe(witness, exact_outputs) else None

    def _is_unsafe(self, point: Point, outputs: Sequence[float | Fraction]) -> bool:
        inputs = point.tolist()
        for constraints in self._disjuncts:
            if all(constraint.is_satisfied_by(inputs, outputs) for constraint in constraints):
                return True
            self._deadline.raise_if_expired()
        return False


def compute_outputs(model: MLP | TracedModel, point: Point) -> Floats:
    if isinstance(model, MLP):
        return np.array(model.network.compute_scores(point[None])[0][0])
    return model.run_row(point)[0]


def _shrink_to_representable(unsafe: UnsafeRegion, inputs: tuple[TensorSpec, ...]) -> Region:
    """An interval that holds no value of its input's type shrinks to its midpoint."""
    low, high = np.ceil(unsafe.low), np.floor(unsafe.high)
    start = 0
    for tensor in inputs:
        part = slice(start, start := start + tensor.size)
        if (dtype := np.dtype(tensor.dtype)).kind == "f":
            for result, ends, sign in (low, unsafe.low[part], 1), (high, unsafe.high[part], -1):
                with np.errstate(over="ignore"):
                    nearest = ends.astype(dtype)
                inward = np.nextafter(nearest, dtype.type(sign * np.inf))
                result[part] = np.where(sign * nearest < sign * ends, inward, nearest)
    middle, is_empty = unsafe.low / 2 + unsafe.high / 2, low > high
    low, high = np.where(is_empty, middle, low), np.where(is_empty, middle, high)
    return Region(low, high, unsafe.region.missing)
