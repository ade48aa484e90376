import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.enumeration_solver import EnumerationSolver

import sufficit as sf
from sufficit.encoder.milp.program import MilpBuilder
from sufficit.encoder.milp.scaling import scale_rows
from sufficit.solvers.conformance import assert_conforms, run_checks
from sufficit.solvers.contract import Capability, Outcome, Stop
from sufficit.solvers.highs_adapter import Highs
from sufficit.solvers.pyomo_adapter import Pyomo
from sufficit.solvers.registry import find_solver, list_solvers

MAJORITY = sf.Perceptron([1, 1, 1], -1.5)


class FaultySolver:
    name, capabilities = "faulty", frozenset({Capability.MILP})

    def __init__(self, answer):
        self.answer = answer

    def solve_milp(self, milp, *, seconds):
        return self.answer(milp)


@pytest.mark.parametrize(
    "name", ["highs", "pyomo:highs", "pyomo:scip", "pyomo:gurobi", "sat", "approxmc"]
)
def test_built_in_adapters_conform(name):
    if problem := {listing.name: listing.problem for listing in list_solvers()}[name]:
        pytest.skip(problem)
    assert_conforms(name)


def test_conformance_checks_model_solvers():
    class BudgetOverride(EnumerationSolver):
        def find(self, question, deadline):
            return super().find(replace(question, budget=1), deadline)

    assert_conforms(EnumerationSolver())
    with pytest.raises(sf.SolverError, match="gave INFEASIBLE, not SOLVED"):
        assert_conforms(BudgetOverride())


def test_conformance_detects_gap_and_timeout_reported_as_infeasible():
    class NonzeroGap(Highs):
        def solve_milp(self, milp, *, seconds, start=None):
            outcome = super().solve_milp(milp, seconds=seconds)
            return Outcome(Stop.INFEASIBLE) if outcome.stop is Stop.LIMIT else outcome

    failed = {
        finding.check for finding in run_checks(NonzeroGap(mip_rel_gap=0.01)) if finding.problem
    }
    assert failed >= {"closes the gap", "stops at the time limit"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda milp: 1 / 0, "failed: ZeroDivisionError"),
        (lambda milp: sys.exit(1), "failed: SystemExit"),
        (lambda milp: None, "not an Outcome"),
        (lambda milp: Outcome(Stop.SOLVED), "without a point"),
        (lambda milp: Outcome(Stop.SOLVED, np.zeros(99)), "shape"),
        (lambda milp: Outcome(Stop.SOLVED, milp.low), "violates a constraint"),
        (lambda milp: Outcome(Stop.SOLVED, milp.high / 2), "fractional"),
        (lambda milp: Outcome(Stop.SOLVED, milp.high * np.nan), "bounds"),
        (lambda milp: Outcome(Stop.SOLVED, milp.high), "wrong on a trial"),
        (lambda milp: Outcome(Stop.INFEASIBLE), "wrong on a trial"),
    ],
)
def test_a_broken_plug_in_is_an_error(answer, message):
    with pytest.raises(sf.SolverError, match=f"'faulty'.*{message}"):
        sf.Explainer(MAJORITY, solver=FaultySolver(answer)).minimum_change([1, 1, 1])


def test_infeasible_point_from_plugin_oracle_is_an_error():
    class AnchorOracle(EnumerationSolver):
        def find(self, question, deadline):
            return Outcome(Stop.SOLVED, question.anchor)

    with pytest.raises(sf.SolverError, match="accepts rejects"):
        sf.Explainer(MAJORITY, solver=AnchorOracle()).minimal_reason([1, 1, 1])


def test_hanging_plugin_gives_timeout():
    release = threading.Event()

    class Blocking(EnumerationSolver):
        def find(self, question, deadline):
            release.wait()

    for solver in (FaultySolver(lambda milp: release.wait()), Blocking()):
        change = sf.Explainer(MAJORITY, solver=solver, time_limit=0.1).minimum_change([1, 1, 1])
        assert change.status == "timeout" and change.seconds < 1.1
    release.set()


@pytest.mark.parametrize(
    "solver", ["nope", "", "pyomo", "pyomo:", "pyomo:nope", "highs:x", 3, Highs]
)
def test_an_unusable_solver_lists_the_choices(solver):
    with pytest.raises(sf.InputError, match=r"choose from auto.*highs.*sat"):
        sf.Explainer(MAJORITY, solver=solver).minimum_change([1, 1, 1])


def test_only_solvers_that_can_do_the_query_are_offered():
    with pytest.raises(sf.UnsupportedError, match=r"cannot answer this query; choose from sat$"):
        find_solver("highs", Capability.SAT)


def test_highs_reports_a_misspelt_option():
    with pytest.raises(sf.SolverError, match="presolv="):
        Highs(presolv="off").solve_milp(make_one_row_program(1, 1), seconds=30)


def make_one_row_program(weight, low, high=1):
    builder = MilpBuilder()
    builder.add_entries(builder.add_rows(1, low), builder.add_variables(1, high=high), weight)
    return builder.build()


def test_row_scaling_keeps_coefficients_that_highs_drops_or_refuses():
    tiny, huge = make_one_row_program(1e-10, 0.5, high=1e10), make_one_row_program(1e16, 1e15)
    assert Highs().solve_milp(tiny, seconds=30).stop is Stop.INFEASIBLE
    with pytest.raises(sf.SolverError, match="refused the model"):
        Highs().solve_milp(huge, seconds=30)
    for milp in (tiny, huge):
        assert Highs().solve_milp(scale_rows(milp), seconds=30).stop is Stop.SOLVED


def test_the_manuals_package_installs_and_is_found_by_name(tmp_path):
    pytest.importorskip("setuptools")
    pytest.importorskip("pip")
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    for name, language in (("scipy_solver.py", "python"), ("pyproject.toml", "toml")):
        (source / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    paths = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": paths}
        command = [sys.executable, *arguments]
        process = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    offline = "--no-index", "--no-deps", "--no-build-isolation"
    python("-m", "pip", "install", *offline, "--target", target, source)
    assert "ok      milp: closes the gap" in python("-m", "sufficit.solvers.conformance", "scipy")
    query = (
        "import sufficit as sf; ex = sf.Explainer(sf.Perceptron([1, 1, 1], -1.5), solver='scipy');"
        "change = ex.minimum_change([1, 1, 1]); print(change.solver, change.size)"
    )
    assert python("-c", query) == "scipy 2\n"


@pytest.mark.parametrize("solver", [Highs(mip_rel_gap=0.9), Pyomo("highs", {"mip_rel_gap": 0.9})])
def test_a_run_that_stops_at_a_gap_is_not_solved(solver):
    rng, builder = np.random.default_rng(0), MilpBuilder()
    variables = builder.add_variables(40, integral=True, cost=rng.integers(50, 99, 40))
    for weights in rng.integers(1, 99, (8, 40)):
        builder.add_entries(builder.add_rows(1, low=weights.sum() / 2), variables, weights)
    outcome = solver.solve_milp(milp := builder.build(), seconds=30)
    assert outcome.stop is Stop.LIMIT and outcome.bound < milp.objective(outcome.point)
