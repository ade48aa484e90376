"""A timeout at any oracle call of any query never yields a claim that brute force refutes."""

from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pytest
from helpers import reference_models
from helpers.enumeration_solver import EnumerationSolver
from helpers.query_checks import QueryCases
from sklearn.ensemble import RandomForestClassifier

import sufficit as sf
from sufficit.reductions.context import SolveContext
from sufficit.reductions.counterfactuals import minimum_change

# The enumeration solver has only `find`, so it runs the generic loops that `search` overrides.
CASES = [
    *((reference_models.build_boolean_model, seed, "search") for seed in (2, 3, 5, 8, 9, 12)),
    *((reference_models.build_enumerated_model, seed, "search") for seed in (2, 5, 6, 9)),
    *((reference_models.build_pipeline, seed, "search") for seed in (0, 1, 3)),
    *((reference_models.build_boolean_model, seed, "enumeration") for seed in (3, 5, 9)),
    *((reference_models.build_enumerated_model, seed, "enumeration") for seed in (2, 6, 9)),
    (reference_models.build_pipeline, 1, "enumeration"),
]
MAX_CALL_INDEX = 24
"""Only bisection makes more calls on these models, and it repeats the same step."""


class TimeoutInjector:
    """Makes oracle call `call_index` time out and, if `is_permanent`, all later ones too."""

    def __init__(self, monkeypatch):
        self.schedule_timeout(-1, is_permanent=False)
        self.forced_count, call_oracle = 0, SolveContext.call_oracle

        def call_or_time_out(context, question, call):
            self.call_count += 1
            offset = self.call_count - 1 - self.call_index
            is_forced = offset == 0 or (self.is_permanent and offset > 0)
            self.forced_count += is_forced
            return call_oracle(context, question, self._time_out if is_forced else call)

        monkeypatch.setattr(SolveContext, "call_oracle", call_or_time_out)

    def schedule_timeout(self, call_index, *, is_permanent):
        self.call_index, self.is_permanent, self.call_count = call_index, is_permanent, 0

    def generate_results(self, query):
        """Yield the result of `query` with a timeout at each oracle call in turn."""
        for is_permanent in (False, True):
            for call_index in range(MAX_CALL_INDEX + 1):
                self.schedule_timeout(call_index, is_permanent=is_permanent)
                with suppress(sf.TimeLimitError):
                    yield query()
                if self.call_count <= call_index:
                    break

    @staticmethod
    def _time_out():
        raise sf.TimeLimitError("forced")


@pytest.mark.parametrize(("build_model", "seed", "solver"), CASES)
def test_timeout_at_each_oracle_call_gives_no_stronger_claim(
    build_model, seed, solver, monkeypatch
):
    injector = TimeoutInjector(monkeypatch)
    solver = EnumerationSolver() if solver == "enumeration" else solver
    cases = QueryCases(build_model(seed), seed)
    for check in cases.list_cases(solver):
        list(injector.generate_results(partial(check, solver)))
    assert injector.forced_count


GRID = np.array(list(product(range(8), repeat=3)))
ROW_INDICES = 9, 140, 301


@pytest.fixture(scope="module")
def forest():
    labels = GRID @ [2, -1, 1] + np.random.default_rng(0).normal(0, 3, len(GRID)) > 7
    return RandomForestClassifier(3, max_depth=4, random_state=0).fit(GRID, labels)


def test_timeout_does_not_widen_a_condition(forest, monkeypatch):
    injector, explainer = TimeoutInjector(monkeypatch), sf.Explainer(forest, GRID)
    classes = forest.predict(GRID)
    for index in ROW_INDICES:
        for reason in injector.generate_results(partial(explainer.minimal_reason, GRID[index])):
            mask = np.ones(len(GRID), bool)
            for feature, _, low, high, _ in reason.conditions:
                mask &= (low <= GRID[:, feature]) & (GRID[:, feature] <= high)
            assert (classes[mask] == classes[index]).all(), reason


@pytest.mark.parametrize("objective", ["size", "distance"])
@pytest.mark.parametrize("solver", ["search", EnumerationSolver()], ids=["search", "enumeration"])
def test_timeout_does_not_prove_a_distance(forest, objective, solver, monkeypatch):
    injector, explainer = TimeoutInjector(monkeypatch), sf.Explainer(forest, GRID, solver=solver)
    for row in GRID[list(ROW_INDICES)]:
        query = partial(explainer.minimum_change, row, objective=objective)
        injector.schedule_timeout(-1, is_permanent=False)
        expected = query()
        min_distance = np.abs(expected.instance - row).sum()
        for change in injector.generate_results(query):
            assert change.status != "impossible" and change.lower_bound <= expected.cost, change
            assert change.status != "optimal" or change.cost == expected.cost, change
            assert not change.closest or np.abs(change.instance - row).sum() == min_distance, change


@pytest.mark.parametrize("max_nodes", [0, 1])
def test_node_limit_does_not_prove_a_move_closest(forest, max_nodes, monkeypatch):
    explainer = sf.Explainer(forest, GRID, solver=EnumerationSolver())
    rows = GRID[::23]
    expected = [np.abs(explainer.minimum_change(row).instance - row).sum() for row in rows]
    monkeypatch.setattr(minimum_change, "_MAX_TIE_BREAK_NODES", max_nodes)
    changes = list(map(explainer.minimum_change, rows))
    assert not all(change.closest for change in changes)
    for row, change, min_distance in zip(rows, changes, expected, strict=True):
        assert not change.closest or np.abs(change.instance - row).sum() == min_distance, change
