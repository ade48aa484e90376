"""A solver that tries every point of a finite region, to test the loops above the oracles."""

from itertools import product

import numpy as np

from sufficit.solvers.contract import Capability, Outcome, Stop
from sufficit.solvers.oracle import Oracle, Proof


class EnumerationSolver(Oracle):
    name, proof = "enumerating", Proof.EXACT
    capabilities = frozenset({Capability.MODEL})

    def open_oracle(self, core):
        return self

    def find(self, question, deadline):
        region = question.region
        axes = [
            (list(np.arange(low, high + 1)) if low <= high else []) + [np.nan] * int(missing)
            for low, high, missing in zip(region.low, region.high, region.missing, strict=True)
        ]
        for point in map(np.array, product(*axes)):
            if question.is_feasible(point) and question.goal.accepts(point):
                return Outcome(Stop.SOLVED, point)
        return Outcome(Stop.INFEASIBLE)
