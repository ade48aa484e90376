"""The ApproxMC adapter. It runs in a worker, because the library has no time limit."""

import math
from collections.abc import Sequence
from fractions import Fraction

from ..encoder.cnf.formula import Cnf
from ..errors import InputError, TimeLimitError
from ..runtime.child import run_in_child
from .contract import Capability, ModelCount

_MAX_ENUMERATED_MODELS = 64
_LIBRARIES = "pyapproxmc", "pysat.solvers"


class ApproxMc:
    name = "approxmc"
    capabilities = frozenset({Capability.COUNT})
    punctual = True

    def count_models(
        self,
        cnf: Cnf,
        projection: Sequence[int],
        *,
        epsilon: float,
        delta: float,
        seed: int,
        seconds: float,
    ) -> ModelCount | None:
        # The library ends the whole process on a value out of range.
        if not (0 < epsilon < math.inf and 0 < delta < 1):
            raise InputError(
                f"approxmc needs epsilon above 0 and delta between 0 and 1, not {epsilon} and "
                f"{delta}; for an exact count choose from auto, direct, search, sat"
            )
        projected_variables = sorted({int(variable) for variable in projection})
        arguments = cnf, projected_variables, float(epsilon), float(delta), int(seed) % 2**32
        try:
            return run_in_child(
                self.name, _count_projected_models, *arguments, seconds=seconds, imports=_LIBRARIES
            )
        except TimeLimitError:
            return None


def _count_projected_models(
    cnf: Cnf, projected_variables: list[int], epsilon: float, delta: float, seed: int
) -> ModelCount:
    # The library reports 0 for some formulas with one model, so small counts are made without it.
    models = _enumerate_models(cnf, projected_variables)
    if len(models) <= _MAX_ENUMERATED_MODELS:
        return ModelCount(len(models), len(models), len(models), certain=True)
    import pyapproxmc

    # It also loses a factor 2 for each free variable. So one model is counted a second time, under
    # a selector whose clauses leave none free.
    selector = cnf.n_variables + 1
    counter = pyapproxmc.Counter(seed=seed, epsilon=epsilon, delta=delta)
    counter.add_clauses([*cnf.clauses, *([selector, literal] for literal in models[0])])
    cells, hashes = counter.count([*projected_variables, selector])
    estimate: int = cells << hashes
    factor, max_count = 1 + Fraction(epsilon if hashes else 0), 1 << len(projected_variables)
    lower = min(max(math.ceil(estimate / factor) - 1, len(models)), max_count)
    upper = max(min(math.floor(estimate * factor) - 1, max_count), lower)
    return ModelCount(min(max(estimate - 1, lower), upper), lower, upper, certain=not hashes)


def _enumerate_models(cnf: Cnf, projected_variables: list[int]) -> list[list[int]]:
    """Return the projected models, or one more than `_MAX_ENUMERATED_MODELS` of them."""
    from pysat.solvers import Solver

    extra_variable = cnf.n_variables + 1  # makes the solver assign every variable
    models: list[list[int]] = []
    with Solver(name="cadical195", bootstrap_with=[[extra_variable], *cnf.clauses]) as solver:
        while len(models) <= _MAX_ENUMERATED_MODELS and solver.solve():
            true_literals = set(solver.get_model())
            models.append(
                [
                    variable if variable in true_literals else -variable
                    for variable in projected_variables
                ]
            )
            solver.add_clause([-extra_variable, *(-literal for literal in models[-1])])
    return models
