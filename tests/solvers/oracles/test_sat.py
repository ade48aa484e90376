import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_agrees, assert_solver_agrees
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier

import sufficit as sf
from sufficit.encoder.cnf import gates
from sufficit.encoder.cnf.formula import Cnf
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers import pysat_adapter
from sufficit.solvers.contract import Capability, Outcome, Stop
from sufficit.solvers.oracles.sat import SatOracle
from sufficit.solvers.pysat_adapter import PySat


class NonIncrementalSolver:
    name, capabilities = "whole", frozenset({Capability.SAT})

    def solve_cnf(self, cnf, *, seconds):
        return PySat().solve_cnf(cnf, seconds=seconds)


def make_pigeonhole_formula(holes):
    slots = np.arange(1, holes * (holes + 1) + 1).reshape(holes + 1, holes)
    apart = [[-a, -b] for hole in slots.T.tolist() for a, b in combinations(hole, 2)]
    return Cnf(slots.size, slots.tolist() + apart)


def make_dense_network(*widths):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in zip(widths, (*widths[1:], 1), strict=True)]
    return sf.MLP(weights, [np.zeros(len(matrix.T)) for matrix in weights])


def assert_finds(oracle, question, answers):
    outcome = oracle.find(question, Deadline())
    assert outcome.stop is (Stop.SOLVED if answers else Stop.INFEASIBLE)
    assert not answers or (
        question.is_feasible(outcome.point) and question.goal.accepts(outcome.point)
    )


@pytest.mark.parametrize("seed", range(15))
def test_diagrams_agree_with_brute_force(seed):
    assert_solver_agrees("sat", "diagram", seed)


@pytest.mark.parametrize("pool", brute.POOLS)
@pytest.mark.parametrize("kind", ["perceptron", "mlp"])
@pytest.mark.parametrize("seed", range(5))
def test_networks_agree_with_brute_force(kind, seed, pool):
    assert_solver_agrees("sat", kind, seed, pool=pool)


@pytest.mark.parametrize("seed", range(30))
def test_networks_on_mixed_features(seed):
    network, question, points = make_random_question(seed, integer_weights=seed % 3 > 0)
    oracle = SatOracle(network, PySat())
    # The narrow question comes first, so that the encoding has to be widened.
    alone = replace(question, region=question.region.fix_features(np.array(True), question.anchor))
    assert_finds(oracle, alone, question.goal.accepts(question.anchor))
    assert_finds(oracle, question, any(map(question.goal.accepts, points)))


@pytest.mark.parametrize("seed", range(40))
def test_ensembles_agree_with_brute_force(seed):
    classifier, rng = make_random_classifier(seed), random.Random(seed)
    domain, oracle = classifier.space.domain, SatOracle(classifier.core, PySat())
    points = enumerate_points(domain)
    classes, n = classifier.reference_predict(points), len(classifier.space)
    for _ in range(6):
        anchor, label, is_target = (
            rng.choice(points),
            rng.choice(classifier.classes),
            rng.random() < 0.5,
        )
        question = Question(
            domain.fix_features(np.array([rng.random() < 0.3 for _ in range(n)]), anchor),
            classifier.get_target_goal(label) if is_target else classifier.get_flip_goal(label),
            anchor,
            rng.choice([None, 0, 1, 2, 3]),
            rng.choice([None, np.array([rng.randint(1, 4) for _ in range(n)])]),
        )
        assert_finds(
            oracle,
            question,
            any(map(question.is_feasible, points[(classes == label) == is_target])),
        )


def test_wide_integers_are_written_in_binary():
    model = sf.MLP([[[1, -1], [-3, 3]], [[-1], [-1]]], [[-7, 7], [0]])  # a - 3b == 7
    explainer = sf.Explainer(model, domains={0: (-5, 10**6), 1: (20, 1000)}, solver="sat")
    assert list(explainer.minimum_change([5, 900]).instance) == [2707, 900]
    assert explainer.minimum_change([5, 900], frozen=[0]).status == "impossible"


def test_precision_refinement_decides_a_rounded_tie():
    """Blocking alone would have to rule out C(24, 12) points."""
    explainer = sf.Explainer(sf.Perceptron([1.0] * 24 + [2.0**-30], -12 - 2.0**-29), solver="sat")
    assert explainer.has_change([0] * 25, 12).status == "fails"
    assert explainer.minimum_change([0] * 25).size == 13


@pytest.mark.parametrize("family", pysat_adapter._FAMILIES)
def test_every_pysat_solver_is_correct(family):
    """Kissat ignores assumptions, and MapleSAT crashes on an empty formula."""
    solver = PySat(family)
    if problem := solver.unavailable():
        pytest.skip(problem)
    assert solver.solve_cnf(Cnf(), seconds=30).stop is Stop.SOLVED
    assert solver.solve_cnf(Cnf(3, [[-1], [1, 2]]), seconds=30).point[:2].tolist() == [0, 1]
    assert solver.solve_cnf(Cnf(1, [[1], []]), seconds=30).stop is Stop.INFEASIBLE
    spec = brute.generate_spec(5, "mlp", 5, "small")
    assert_agrees(sf.Explainer(spec.build(sf), solver=solver), spec.truth_table, (0,) * spec.n)


@pytest.mark.parametrize("kind", brute.KINDS)
def test_non_incremental_solver_answers_every_query(kind):
    assert_solver_agrees(NonIncrementalSolver(), kind, 3, max_features=6)


def test_session_moves_to_worker_and_survives_worker_exit(monkeypatch):
    monkeypatch.setitem(pysat_adapter._MAX_IN_PROCESS_CLAUSES, pysat_adapter.DEFAULT_FAMILY, 1)
    session = PySat().open_session()
    session.add([[1, 2]])
    assert session.solve([-1], seconds=30).stop is Stop.SOLVED
    session.add([[-2]])
    for _ in range(2):
        assert session.solve([-1], seconds=30).stop is Stop.INFEASIBLE
        assert session._worker.is_alive
        session._worker.close()


def test_a_wrong_assignment_is_an_error():
    class WrongAssignment(NonIncrementalSolver):
        trusted = True

        def solve_cnf(self, cnf, *, seconds):
            return Outcome(Stop.SOLVED, np.zeros(cnf.n_variables))

    with pytest.raises(sf.SolverError, match="wrong assignment"):
        sf.Explainer(sf.Perceptron([1, 1], -2), solver=WrongAssignment()).minimum_change([0, 0])


def test_real_features_unknown_names_and_huge_formulas_are_refused(monkeypatch):
    real = sf.Explainer(sf.Perceptron([1, 1], -1), domains={0: (0.0, 1.5)}, solver="sat")
    with pytest.raises(sf.UnsupportedError, match=r"real.*search, highs"):
        real.minimum_change([0.25, 0])
    assert real.check_reason([0.25, 0], [0]).status == "fails"
    assert real.check_reason([1.25, 0], [0]).status == "holds"
    with pytest.raises(sf.InputError, match="glucose4"):
        real.minimum_change([0.25, 0], solver="sat:glucoze")
    monkeypatch.setattr(gates, "MAX_CLAUSES", 5000)
    with pytest.raises(sf.UnsupportedError, match="5,000 clauses"):
        sf.Explainer(make_dense_network(30, 16), solver="sat").minimum_change([0] * 30)


def test_too_large_a_layer_is_refused_before_any_of_it_is_built(monkeypatch):
    monkeypatch.setattr(gates.GateBuilder, "make_full_adder", None)
    with pytest.raises(sf.UnsupportedError, match="4,000,000 clauses"):
        sf.Explainer(make_dense_network(700, 400), solver="sat").minimum_change([0] * 700)


@pytest.mark.parametrize("name", ["cadical195", "glucose4", "lingeling"])
def test_a_hard_formula_ends_at_the_deadline(name):
    start = time.perf_counter()
    assert PySat(name).solve_cnf(make_pigeonhole_formula(14), seconds=0.3).stop is Stop.LIMIT
    assert time.perf_counter() - start < 3


def test_encoding_ends_at_the_deadline():
    explainer = sf.Explainer(make_dense_network(700, 64), solver="sat")
    change = explainer.minimum_change([0] * 700, time_limit=0.3)
    assert change.status == "timeout" and change.seconds < 2


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_interrupts_repeatedly():
    """On the main thread PySAT would raise its own error, and never restore the handler."""
    script = f"""
import signal
from sufficit.encoder.cnf.formula import Cnf
from sufficit.solvers.pysat_adapter import PySat
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(2):
    try:
        print("solving", flush=True)
        PySat().solve_cnf({make_pigeonhole_formula(14)}, seconds=20)
    except KeyboardInterrupt:
        print("stopped", flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as child:
        for _ in range(2):
            assert child.stdout.readline() == "solving\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "stopped\n"
    assert child.returncode == 0
