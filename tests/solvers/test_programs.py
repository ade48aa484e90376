"""Solver programs behind `exec:FORMAT:COMMAND`: real ones, and scripts that fail in known ways."""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_solver_agrees

import sufficit as sf
from sufficit.encoder.cnf.formula import Cnf
from sufficit.reductions import hardness
from sufficit.runtime import process
from sufficit.solvers.conformance import assert_conforms
from sufficit.solvers.conformance.oracles import check_oracle, random_question
from sufficit.solvers.contract import Stop
from sufficit.solvers.oracles.selection import open_oracle
from sufficit.solvers.programs.output import parse_assignment, parse_count
from sufficit.solvers.registry import find_solver

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="runs shell scripts")
MAJORITY = sf.Perceptron([1, 1, 1], -1.5)
COUNTER = Path(__file__).parents[1] / "helpers" / "model_counter.py"
COUNTER_SOLVER = f"exec:count:{shlex.join([sys.executable, '-P', str(COUNTER)])}"


def require_program(solver):
    program = solver.split(":")[2].split()[0]
    mark = pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
    return pytest.param(solver, marks=mark)


NAMES = "exec:cnf:cadical", "exec:wcnf:clasp", "exec:opb:clasp", "exec:qdimacs:depqbf --qdo"
PROGRAMS = [require_program(name) for name in NAMES]


@pytest.fixture
def make_script(tmp_path, monkeypatch):
    """Return a factory of solver names, and check afterwards that no temporary file is left."""
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    def write_script(body, file_format="cnf"):
        (path := tmp_path / "my solver").write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return f"exec:{file_format}:{shlex.quote(str(path))}"

    yield write_script
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("solver", PROGRAMS)
def test_programs_conform(solver):
    assert_conforms(solver)


@pytest.mark.parametrize("solver", PROGRAMS)
@pytest.mark.parametrize(
    ("kind", "pool"), [("diagram", None), ("perceptron", "tenths"), ("mlp", "small")]
)
def test_programs_agree_with_brute_force(solver, kind, pool):
    for seed in (1, 3):
        assert_solver_agrees(solver, kind, seed, max_features=5, pool=pool)
        spec = brute.generate_spec(seed, kind, 4, pool)
        count = sf.Explainer(spec.build(sf), solver=solver).count()
        assert (count.status, count.value) == ("exact", [*spec.truth_table.values()].count(1))


@pytest.mark.parametrize("solver", PROGRAMS[1:])
def test_optimizing_programs_on_integer_and_missing_features(solver):
    for seed in range(24):
        core, question = random_question(seed)
        check_oracle(open_oracle(core, solver), question, f"seed {seed}")


@pytest.mark.parametrize("solver", PROGRAMS[1:])
def test_rounded_weights_are_refined(solver):
    explainer = sf.Explainer(sf.Perceptron([1.0] * 8 + [2.0**-30], -4 - 2.0**-29), solver=solver)
    assert explainer.minimum_change([0] * 9).size == 5
    assert explainer.minimum_reason([1] * 9).size == 5
    assert explainer.minimum_reason([0] * 9).size == 4


@pytest.mark.parametrize("solver", [PROGRAMS[3], require_program("exec:qdimacs:depqbf")])
def test_qbf_solver_finds_planted_implicant_core(solver):
    planted = hardness.planted.implicant_core(2, outside=2)
    assert len(planted.problem.solve(solver)) == planted.answer


def test_counter_program_gives_exact_counts():
    model = sf.Perceptron([0.3, -0.2, 0.1, 0.1 + 0.2], -0.3)
    explainer = sf.Explainer(model, domains={2: (0, 20)})
    count = explainer.count(solver=COUNTER_SOLVER)
    assert (count.status, count.value) == ("exact", explainer.count(epsilon=0).value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("kill -SEGV $$", "no valid 's' line.*Segmentation"),
        ("echo broken >&2; exit 20", "no valid 's' line.*broken"),
        ("printf '\\377\\000'", "no valid 's' line"),
        ("echo s UNSATISFIABLE; exit 10", "UNSATISFIABLE but ended with exit status 10"),
        ("echo s UNSATISFIABLE; kill -SEGV $$", "UNSATISFIABLE but ended with Segmentation"),
        ("echo s SATISFIABLE; echo s UNSATISFIABLE", "contradictory"),
        ("echo s SATISFIABLE; exit 10", "without 'v' lines"),
        ("echo s SATISFIABLE; echo v 1 yes 0; exit 10", "not a list of literals"),
        ("echo s SATISFIABLE; echo v 1 2 0; exit 10", "wrong on a trial"),
        ("echo s UNSATISFIABLE; exit 20", "wrong on a trial"),
        ("yes", "more than the limit"),
    ],
)
def test_failing_program_is_an_error(make_script, monkeypatch, body, message):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 1 << 20)
    with pytest.raises(sf.SolverError, match=f"my solver.*{message}"):
        sf.Explainer(MAJORITY, solver=make_script(body)).minimum_change([1, 1, 1])


@pytest.mark.parametrize("file_format", ["cnf", "wcnf", "opb", "qdimacs", "count"])
def test_program_that_ignores_the_time_limit_is_killed(make_script, tmp_path, file_format):
    body = f"trap '' TERM; mktemp; echo s UNSATISFIABLE; sleep 60 & echo $! > {tmp_path}/pid; wait"
    explainer = sf.Explainer(MAJORITY, solver=make_script(body, file_format), time_limit=0.4)
    result = explainer.count() if file_format == "count" else explainer.minimum_reason([1, 1, 1])
    assert result.status == "timeout" and result.seconds < 2
    if (path := tmp_path / "pid").exists() and psutil.pid_exists(pid := int(path.read_text())):
        descendants = psutil.wait_procs([psutil.Process(pid)], timeout=0.2)[1]
        assert all(p.status() == psutil.STATUS_ZOMBIE for p in descendants)


def test_unproved_optimum_is_only_an_incumbent(make_script):
    def solve(body):
        solver = find_solver(make_script(body, "wcnf"))
        return solver.solve_maxsat(Cnf(2, [[1, 2]]), ((1, 2), (2, 3)), seconds=30)

    outcome = solve("echo s SATISFIABLE; echo v 01")
    assert (outcome.stop, outcome.point.tolist()) == (Stop.LIMIT, [0, 1])
    assert solve("echo s UNKNOWN").stop is Stop.LIMIT
    with pytest.raises(sf.SolverError, match="optimum 2, but an assignment of cost 3"):
        solve("echo o 2; echo s OPTIMUM FOUND; echo v 01; exit 30")


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ("exec:cnf:no-such-solver-program", "'no-such-solver-program' was not found"),
        ("exec:smt:sh", "FORMAT is one of cnf"),
        ("exec:cnf:", "exec:FORMAT:COMMAND"),
        ("exec:cnf:sh 'a", "No closing quotation"),
        ("exec:count:sh", "cannot answer this query"),
    ],
)
def test_invalid_specification_names_the_cause(solver, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(MAJORITY, solver=solver).minimum_change([1, 1, 1])


def test_command_is_not_interpreted_by_a_shell(make_script, tmp_path):
    solver = make_script(f'echo "$1" > {tmp_path}/argument; echo s UNKNOWN')
    find_solver(f"{solver} $HOME;x").solve_cnf(Cnf(1, [[1]]), seconds=30)
    assert (tmp_path / "argument").read_text() == "$HOME;x\n"


@pytest.mark.parametrize(
    "output",
    [b"v 1 -2\nv 3 0", b"v x1 -x2 x3\r\n", b"v 101", b"V 1 0\nV 3 0", b"v 2 0\nv 1 -2 3 0"],
)
def test_assignment_conventions(output):
    assert np.array_equal(parse_assignment(output, 3), [1, 0, 1])


def test_count_conventions():
    assert parse_count(b"s SATISFIABLE\nc s exact arb int 1" + b"0" * 5000) == 10**5000
    assert (parse_count(b"s mc 12"), parse_count(b"s UNSATISFIABLE", 20)) == (12, 0)
    assert parse_count(b"s UNKNOWN") is None
    for output in (b"c s approx arb int 8\ns mc 8", b"s UNSATISFIABLE\ns mc 3", b"s SATISFIABLE"):
        with pytest.raises(sf.SolverError):
            parse_count(output)
