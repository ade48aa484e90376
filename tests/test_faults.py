"""Whatever goes wrong around a query, it ends in the right answer or a clear error."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from helpers.enumeration_solver import EnumerationSolver
from sklearn.linear_model import LogisticRegression

import sufficit as sf
from sufficit.encoder.milp.program import MilpBuilder
from sufficit.runtime import child
from sufficit.runtime.clock import Deadline
from sufficit.solvers.contract import Capability, ModelCount, Outcome, Stop
from sufficit.solvers.guard import solve_and_validate
from sufficit.solvers.highs_adapter import Highs
from sufficit.solvers.oracles import sat
from sufficit.solvers.pysat_adapter import PySat

MAJORITY = sf.Perceptron([1, 1, 1], -1.5)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


def make_network(*widths):
    rng = np.random.default_rng(0)
    weights = [rng.integers(-3, 4, shape) for shape in zip(widths, (*widths[1:], 1), strict=True)]
    return sf.MLP(weights, [np.zeros(len(matrix.T)) for matrix in weights])


def make_rows(count, width):
    return np.random.default_rng(1).integers(0, 2, (count, width)).tolist()


def run_script(source, *arguments):
    command = [sys.executable, "-P", "-c", source, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@pytest.mark.parametrize("solver", ["auto", "highs", "sat"])
def test_threads_share_an_explainer_and_its_iterators(solver):
    explainer, xs = sf.Explainer(make_network(9, 4), solver=solver), make_rows(6, 9)

    def sizes(x, changes):
        first = [change.size for change in islice(changes, 3)]
        return (
            first,
            explainer.minimum_reason(x).size,
            explainer.count(x[:3] + [None] * 6, solver="auto").value,
        )

    expected = [sizes(x, explainer.changes(x)) for x in xs]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sizes, xs, [explainer.changes(x) for x in xs])) == expected


def test_a_thread_may_outlive_a_script_without_a_main_guard():
    source = """
import threading, scipy, sufficit as sf  # SciPy cannot be imported that late
def work():
    threading.main_thread().join()
    explainer = sf.Explainer(sf.Perceptron([1, 1, 1], -1.5))
    for solver in ("sat", "highs"):
        print(explainer.minimum_change([1, 1, 1], solver=solver).size)
threading.Thread(target=work).start()
"""
    assert run_script(source) == "2\n2\n"


def test_a_used_explainer_and_its_results_pickle():
    explainer, x = sf.Explainer(make_network(6, 3), solver=Highs()), make_rows(1, 6)[0]
    results = [
        explainer.minimum_change(x),
        explainer.minimum_reason(x, solver="sat"),
        explainer.check_reason(x, [0], solver="search"),
        explainer.check_monotone(0),
        explainer.count(solver="auto"),
        explainer.probable_reason(x, solver="auto"),
        explainer.safe_radius(x),
        explainer.output_range(),
    ]
    copy, copies = pickle.loads(pickle.dumps((explainer, results)))
    assert [(str(r), r.to_dict()) for r in copies] == [(str(r), r.to_dict()) for r in results]
    assert copy.minimum_change(x).size == results[0].size


def test_oracle_cache_releases_unused_solvers():
    explainer, solvers = sf.Explainer(MAJORITY), weakref.WeakSet()
    for _ in range(20):
        solvers.add(solver := EnumerationSolver())
        assert explainer.minimum_change([1, 1, 1], solver=solver).size == 2
    gc.collect()
    assert len(solvers) < 5


def test_a_formula_does_not_grow_with_the_number_of_rows(monkeypatch):
    monkeypatch.setattr(sat, "_CLAUSE_GROWTH_ALLOWANCE", 0)
    explainer, sizes = sf.Explainer(sf.Perceptron([1] * 12, -6), solver="sat"), []
    for x in make_rows(150, 12):
        assert bool(explainer.has_change(x, 1)) == (sum(x) in (5, 6))
        sizes.append(
            explainer.session.lower(explainer.space)[1]
            .get("sat")
            ._state.encoding.circuit.clause_count
        )
    assert max(sizes) < 5 * sizes[0]


@pytest.mark.parametrize("solver", ["auto", "direct", "search", "sample", "sat"])
def test_count_with_zero_time_limit_is_a_timeout(solver):
    count = sf.Explainer(MAJORITY).count(solver=solver, time_limit=0)
    assert (count.status, count.lower, count.upper) == ("timeout", 0, 8)


class SessionPlugin:
    """A SAT plug-in that is its own session, and right but for what a subclass overrides."""

    name, capabilities = "sessions", frozenset({Capability.INCREMENTAL})

    def open_session(self):
        session = type(self)()
        session.inner = PySat().open_session()
        return session

    def add(self, clauses):
        self.inner.add(clauses)

    def solve(self, assumptions, *, seconds):
        return self.inner.solve(assumptions, seconds=seconds)

    def close(self):
        self.inner.close()


@pytest.mark.parametrize(
    "solve",
    [
        lambda self, assumptions, seconds: Outcome(Stop.INFEASIBLE),
        lambda self, assumptions, seconds: Outcome(Stop.SOLVED, ["yes"]),
        lambda self, assumptions, seconds: self.inner.solve([], seconds=seconds),
        lambda self, assumptions, seconds: (
            self.add([[a] for a in assumptions]) or self.inner.solve([], seconds=seconds)
        ),
    ],
    ids=["refutes all", "returns text", "ignores assumptions", "keeps assumptions"],
)
def test_incorrect_sat_plugin_raises_solver_error(solve):
    explainer = sf.Explainer(MAJORITY, solver=type("Wrong", (SessionPlugin,), {"solve": solve})())
    for query in (lambda: explainer.minimum_change([1, 1, 1]), explainer.count):
        with pytest.raises(sf.SolverError, match="'sessions'"):
            query()


def test_a_session_is_not_closed_under_a_running_call_and_may_fail_to_close():
    release, closed = threading.Event(), []

    class Blocking(SessionPlugin):
        def solve(self, assumptions, *, seconds):
            release.wait()

        def close(self):
            closed.append(self)

    class Unclosable(SessionPlugin):
        def close(self):
            raise OSError

    explainer = sf.Explainer(MAJORITY, solver=Blocking(), time_limit=0.05)
    assert explainer.minimum_change([1, 1, 1]).status == explainer.count().status == "timeout"
    assert not closed
    release.set()
    assert explainer.count(solver=Unclosable(), time_limit=60).value == 4


def test_a_bound_that_contradicts_its_own_point_is_an_error():
    class InvalidMilpBound(Highs):
        def solve_milp(self, milp, *, seconds, start=None):
            return Outcome(Stop.LIMIT, milp.high, 99.0)

    class InvalidOracleBound(EnumerationSolver):
        def cheapest(self, question, deadline):
            return Outcome(Stop.LIMIT, np.zeros(3), 99.0)

    class Overcounter:
        name, capabilities = "many", frozenset({Capability.COUNT})

        def count_models(self, cnf, projection, **options):
            return ModelCount(99, 99, 99, certain=True)

    builder = MilpBuilder()
    builder.add_variables(1, cost=1)
    with pytest.raises(sf.SolverError, match="bound above"):
        solve_and_validate(InvalidMilpBound(), builder.build(), 30)
    with pytest.raises(sf.SolverError, match="bound above"):
        sf.Explainer(MAJORITY, solver=InvalidOracleBound()).minimum_change([1, 1, 1])
    with pytest.raises(sf.SolverError, match="more models than"):
        sf.Explainer(MAJORITY, solver=Overcounter()).count()


@posix
def test_a_worker_killed_between_queries_is_replaced():
    explainer, x = sf.Explainer(make_network(9, 4), solver="highs"), make_rows(1, 9)[0]
    before = explainer.minimum_reason(x).size
    for worker in list(child._workers):
        if worker.is_alive:
            worker._group.process.kill()
            worker._group.process.wait()
    assert explainer.minimum_reason(x).size == before


@posix
@pytest.mark.parametrize("solver", ["search", "highs", "sat"])
def test_explainer_stays_correct_after_interrupt_at_any_deadline_check(solver, monkeypatch):
    explainer, x = sf.Explainer(make_network(9, 4), solver=solver), make_rows(1, 9)[0]
    expected, expired = explainer.minimum_reason(x, solver="auto").size, Deadline.expired.fget
    for check_count in (1, 2, 3, 5, 8, 13):
        checks = iter(range(check_count))

        def interrupt_at_check(deadline, checks=checks):
            if next(checks, None) is None:
                raise KeyboardInterrupt
            return expired(deadline)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Deadline, "expired", property(interrupt_at_check))
            for _ in range(20):
                explainer.minimum_reason(x)
        assert explainer.minimum_reason(x).size == expected


@posix
def test_a_full_disk_leaves_the_old_file(tmp_path):
    source = """
import resource, sys, sufficit as sf
model = sf.Perceptron([1] * 99, -9)
writers = model.save, sf.Explainer(model).export_count
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
for write in writers:
    try:
        write(sys.argv[1])
    except sf.InputError as error:
        print(error)
"""
    (path := tmp_path / "old.cnf").write_text("old")
    assert run_script(source, path) == 2 * f"cannot write {path}: File too large\n"
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@posix
def test_saving_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.json")
    with pytest.raises(sf.InputError, match="not a regular file"):
        MAJORITY.save(pipe)
    assert pipe.is_fifo()


def test_threads_preserve_warning_filters():
    explainer = sf.Explainer(LogisticRegression().fit([[0], [1]], [0, 1]))
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(explainer.predict, [[1]] * 400)) == {1}
    assert warnings.filters == before
