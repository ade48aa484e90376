"""Each input column of an estimator, as a function of one feature."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...runtime.arrays import Bools, Floats
from .operations import Chain, ColumnOperation, NonlinearOperation, evaluate_chain, next_float


class Breakpoints(NamedTuple):
    """A column changes its form wherever the result of `chain` crosses one of `levels`."""

    chain: Chain
    levels: Floats
    is_constant_between: bool = False
    """Whether the column is constant on [levels[0], levels[1])."""


@dataclass(frozen=True, eq=False)
class Projection:
    """`inputs @ weights + offset`: columns that depend on several features."""

    step: str
    inputs: list[Column]
    table: Any
    """The values of `inputs` for the traced rows."""
    weights: Floats
    offset: Floats
    offset_magnitude: Floats
    """A bound on the terms that were summed to compute each offset."""
    roundoff: float


@dataclass(frozen=True, slots=True, eq=False)
class Column:
    """A function of the feature `source`, or of output `source` of `projection`.

    Between its breakpoints it is constant or follows `chain`. The constants are not stored: they
    are read from the real transformers' output, as is every value of an enumerated feature.
    """

    source: int
    chain: Chain | None = ()
    """None for a piecewise constant column."""
    breakpoints: tuple[Breakpoints, ...] = ()
    projection: Projection | None = None
    fill_values: tuple[Any, ...] = ()
    """The constants that imputers insert."""
    missing_sentinels: tuple[Any, ...] = ()
    """The values that imputers replace."""
    tabulated_by: str = ""
    """The step, if any, that requires a breakpoint at every value of the feature."""

    @property
    def is_identity(self) -> bool:
        """Whether the column is the feature itself."""
        is_imputed = bool(self.missing_sentinels)
        return self.chain == () and not (self.projection or self.breakpoints or is_imputed)

    def append_operations(self, *operations: ColumnOperation | NonlinearOperation) -> Column:
        return self if self.chain is None else replace(self, chain=self.chain + operations)

    def add_breakpoints(self, levels: Any, *, is_constant_between: bool = False) -> Column:
        if self.chain is None:
            return self
        added = Breakpoints(self.chain, np.array(levels, float), is_constant_between)
        return replace(self, breakpoints=(*self.breakpoints, added))

    def to_piecewise_constant(self) -> Column:
        return replace(self, chain=None)

    def discretize(self, levels: Any) -> Column:
        """Return a column that depends only on which of `levels` this one is at least."""
        return self.add_breakpoints(levels).to_piecewise_constant()

    def clip(self, low: float | None, high: float | None) -> Column:
        column = self
        if low is not None:
            column = column.add_breakpoints([-np.inf, low], is_constant_between=True)
        if high is not None:
            column = column.add_breakpoints([next_float(high), np.inf], is_constant_between=True)
        return column

    def get_chain_mask(self, values: Floats) -> Bools:
        """Return the feature `values` at which the column follows its chain."""
        mask: Bools = ~np.isnan(values) & (self.chain is not None)
        for chain, levels, is_constant_between in self.breakpoints:
            if is_constant_between:
                result = evaluate_chain(chain, values)
                mask &= ~((levels[0] <= result) & (result < levels[1]))
        return mask
