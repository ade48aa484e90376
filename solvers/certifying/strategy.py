"""What the certifying search needs from each kind of model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ...certificates.boxes import Subdomain
from ...certificates.refutation import Bound, RefutationProblem
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline

type Step = list[Any]


class LpProposal(NamedTuple):
    bound: Bound | None = None
    split: Step | None = None


class BranchingStrategy(ABC):
    def __init__(self, problem: RefutationProblem) -> None:
        self.problem = problem

    @abstractmethod
    def select_splits(self, relaxation: Any, weights: Floats) -> list[Step | None]:
        """Return a split per subdomain that tightens `weights @ scores`; `None` if constant."""

    def combine_rows(self, relaxation: Any, row_bounds: Floats) -> Floats:
        """Return weights for a conjunction whose rows `relaxation` has just bounded one by one."""
        return np.full(row_bounds.shape, 1 / row_bounds.shape[1])

    @abstractmethod
    def needs_lp(self, depth: int, node_count: int) -> bool:
        """Return whether a node that the default multipliers leave open is worth an LP."""

    @abstractmethod
    def solve_lp(self, subdomain: Subdomain, disjunct: int, deadline: Deadline) -> LpProposal: ...
