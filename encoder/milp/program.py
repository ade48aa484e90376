"""Mixed-integer programs, held as the arrays that solvers load."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ...runtime.arrays import Bools, Floats, Ints

MAX_INTEGER_STEPS = 10_000
"""A longer integer range is relaxed to a continuous one: its step is below solver tolerances."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Milp:
    """Minimise `cost @ v + offset` with `row_low <= matrix @ v <= row_high`, `low <= v <= high`."""

    cost: Floats
    low: Floats
    high: Floats
    integral: Bools
    matrix: sparse.csr_array[np.float64]
    row_low: Floats
    row_high: Floats
    offset: float = 0.0
    quadratic: Floats | None = None
    """A positive semi-definite Q that adds `u @ Q @ u` to the cost, where `u = v[:len(Q)]`."""
    enough: float | None = None
    """A solver may stop at the first point whose objective is at most this, and call it solved."""

    def objective(self, point: Floats) -> float:
        value = self.cost @ point + self.offset
        if self.quadratic is not None:
            head = point[: len(self.quadratic)]
            value += head @ self.quadratic @ head
        return float(value)


class MilpBuilder:
    """Collects variables and rows in blocks."""

    def __init__(self) -> None:
        self.n_variables = 0
        self.n_rows = 0
        self._variables: list[Floats] = [np.empty((4, 0))]
        self._sides: list[Floats] = [np.empty((2, 0))]
        self._entries: list[tuple[Ints, Ints, Floats]] = []
        self.add_entries([], [], [])

    def add_variables(
        self,
        count: int,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        *,
        integral: ArrayLike = False,
        cost: ArrayLike = 0.0,
    ) -> Ints:
        """Add variables and return their indices."""
        self._variables.append(_broadcast_columns(count, low, high, integral, cost))
        self.n_variables += count
        return np.arange(self.n_variables - count, self.n_variables)

    def add_rows(self, count: int, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> Ints:
        """Add empty rows and return their indices."""
        self._sides.append(_broadcast_columns(count, low, high))
        self.n_rows += count
        return np.arange(self.n_rows - count, self.n_rows)

    def add_entries(self, rows: ArrayLike, variables: ArrayLike, values: ArrayLike) -> None:
        """Add coefficients. The arguments broadcast, and duplicate entries are summed."""
        row_indices, column_indices, value = (
            a.ravel() for a in np.broadcast_arrays(rows, variables, values)
        )
        nonzero_mask = value != 0
        self._entries.append(
            (
                row_indices[nonzero_mask].astype(np.int64),
                column_indices[nonzero_mask].astype(np.int64),
                value[nonzero_mask].astype(np.float64),
            )
        )

    def build(self) -> Milp:
        low, high, integral, cost = np.hstack(self._variables)
        row_low, row_high = np.hstack(self._sides)
        rows, variables, values = map(np.concatenate, zip(*self._entries, strict=True))
        shape = self.n_rows, self.n_variables
        return Milp(
            cost=cost,
            low=low,
            high=high,
            integral=integral.astype(bool),
            matrix=sparse.csr_array((values, (rows, variables)), shape=shape),
            row_low=row_low,
            row_high=row_high,
        )


def _broadcast_columns(count: int, *columns: ArrayLike) -> Floats:
    return np.array([np.broadcast_to(column, count) for column in columns], np.float64)
