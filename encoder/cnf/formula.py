"""Propositional formulas: CNF, pseudo-Boolean constraints and QBF."""

from dataclasses import dataclass, field
from typing import NamedTuple

type Terms = tuple[tuple[int, int], ...]
"""Pairs of a literal and a positive weight. Their value is the total weight of the true ones."""


@dataclass(slots=True, eq=False)
class Cnf:
    """Clauses over the variables 1 to `n_variables`, with literals as DIMACS integers."""

    n_variables: int = 0
    clauses: list[list[int]] = field(default_factory=list)

    def new_variable(self) -> int:
        self.n_variables += 1
        return self.n_variables


class LinearConstraint(NamedTuple):
    """The value of `terms` is at least `bound`, or equal to it if `is_equality`."""

    terms: Terms
    bound: int
    is_equality: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Qbf:
    """∃ `outer` ∀ `universal` ∃ (the other variables): `cnf`."""

    cnf: Cnf
    outer: list[int]
    universal: list[int]
