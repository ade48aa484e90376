"""Checks of MaxSAT, pseudo-Boolean and QBF solvers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np

from ...encoder.cnf.formula import Cnf, LinearConstraint, Qbf, Terms
from ..contract import MaxSatSolver, Outcome, PseudoBooleanSolver, QbfSolver, Stop
from .cnf import enumerate_models, generate_clauses
from .expect import call_with_long_timeout, expect

_VARIABLE_COUNT = 7


def check_minimises_soft_clauses(solver: MaxSatSolver) -> None:
    for seed in range(16):
        rng = np.random.default_rng(seed)
        cnf = Cnf(_VARIABLE_COUNT, generate_clauses(rng, _VARIABLE_COUNT, 2 * seed, 3))
        objective = _generate_terms(rng, 100_000 * (seed % 2))
        outcome = call_with_long_timeout(solver, partial(solver.solve_maxsat, cnf, objective))
        _expect_optimum(outcome, list(enumerate_models(cnf)), partial(_evaluate_terms, objective))


def check_minimises_under_linear_constraints(solver: PseudoBooleanSolver) -> None:
    for seed in range(16):
        rng = np.random.default_rng(seed)
        cnf = Cnf(_VARIABLE_COUNT, generate_clauses(rng, _VARIABLE_COUNT, seed // 2, 3))
        rows = [LinearConstraint(_generate_terms(rng), 12, row < seed % 2) for row in range(2)]
        objective = _generate_terms(rng) if seed % 4 else ()
        models = list(enumerate_models(cnf))
        for terms, bound, is_equality in rows:
            values = ((model, _evaluate_terms(terms, model)) for model in models)
            models = [m for m, v in values if v == bound or (v > bound and not is_equality)]
        solve = partial(solver.solve_pseudo_boolean, cnf, rows, objective)
        outcome = call_with_long_timeout(solver, solve)
        _expect_optimum(outcome, models, partial(_evaluate_terms, objective))


def check_decides_quantified_formulas(solver: QbfSolver) -> None:
    for seed in range(24):
        clauses = generate_clauses(np.random.default_rng(seed), _VARIABLE_COUNT, 3 + seed // 2, 3)
        qbf = Qbf(Cnf(_VARIABLE_COUNT, clauses), outer=[1, 2, 3], universal=[4, 5])
        prefixes = {model[:5] for model in enumerate_models(qbf.cnf)}
        certificates = [
            outer
            for outer in product((0, 1), repeat=3)
            if all((*outer, *universal) in prefixes for universal in product((0, 1), repeat=2))
        ]
        outcome = call_with_long_timeout(solver, partial(solver.solve_qbf, qbf))
        _expect_optimum(outcome, certificates, lambda _: 0)


def _generate_terms(rng: np.random.Generator, base_weight: int = 0) -> Terms:
    literals = (rng.permutation(_VARIABLE_COUNT)[:5] + 1) * rng.choice([-1, 1], 5)
    return tuple(
        zip(literals.tolist(), (base_weight + rng.integers(1, 9, 5)).tolist(), strict=True)
    )


def _evaluate_terms(terms: Terms, model: Sequence[int]) -> int:
    return sum(weight for literal, weight in terms if model[abs(literal) - 1] == (literal > 0))


def _expect_optimum(
    outcome: Outcome, models: list[tuple[int, ...]], evaluate: Callable[[Sequence[int]], int]
) -> None:
    expected = Stop.SOLVED if models else Stop.INFEASIBLE
    expect(outcome.stop is expected, f"returned {outcome.stop.name} instead of {expected.name}")
    if models:
        values = [] if outcome.point is None else [int(value > 0.5) for value in outcome.point]
        model = tuple([*values, *[0] * _VARIABLE_COUNT][: len(models[0])])
        expect(model in models, "returned an assignment that is not a solution")
        value, optimum = evaluate(model), min(map(evaluate, models))
        expect(value == optimum, f"found {value}, but the optimum is {optimum}")
