import random
from itertools import product

import numpy as np
import pytest
from helpers import brute_force as brute
from pysat.formula import CNF
from pysat.solvers import Solver

import sufficit as sf
from sufficit.encoder.cnf import arithmetic, dimacs
from sufficit.encoder.cnf.arithmetic import ArithmeticBuilder, PseudoBooleanSum
from sufficit.encoder.cnf.gates import TRUE
from sufficit.models.question import Question
from sufficit.reductions.hardness import cnf_network
from sufficit.runtime.clock import Deadline


def export_formula(model, path, **options):
    classifier = sf.Explainer(model).classifier
    anchor = np.zeros(len(classifier.space))
    question = Question(classifier.space.domain, classifier.get_target_goal(1), anchor)
    claim = dimacs.write_dimacs(classifier.core, question, path, every_value=True, **options)
    return claim, CNF(from_file=str(path))


def enumerate_models(formula, n):
    with Solver(name="glucose4", bootstrap_with=[[formula.nv + n + 1], *formula.clauses]) as solver:
        rows = product((0, 1), repeat=n)
        return {x for x in rows if solver.solve([v if b else -v for v, b in enumerate(x, 1)])}


@pytest.mark.parametrize("seed", range(40))
def test_comparisons_and_relus_equal_the_arithmetic(seed, monkeypatch):
    rng, circuit = random.Random(seed), ArithmeticBuilder(Deadline())
    if seed % 2:
        monkeypatch.setattr(arithmetic, "_MAX_BDD_NODES", 0)
    n, size, unit = rng.randint(1, 7), rng.choice([1, 2, 40, 2**70]), rng.choice([1, 6])
    weights = {circuit.new_variable(): unit * rng.randint(-size, size) for _ in range(n)}
    number = PseudoBooleanSum(rng.randint(-size * unit, size * unit), weights)
    bounds = [rng.randint(-2 * size * unit, 2 * size * unit) for _ in range(5)]
    tests = [circuit.encode_at_least(number, bound) for bound in bounds]
    (relu,) = circuit.encode_relus([(number, None)])
    circuit.emit_definitions([*tests, *relu.weights])
    with Solver(
        name="glucose4", bootstrap_with=[[circuit.new_variable()], *circuit.take_clauses()]
    ) as solver:
        for x in product((0, 1), repeat=n):
            assert solver.solve([v if bit else -v for v, bit in zip(weights, x, strict=True)])
            true = {TRUE, *solver.get_model()}
            value, output = (
                s.constant + sum(w for v, w in s.weights.items() if v in true)
                for s in (number, relu)
            )
            assert output == max(value, 0)
            assert [test in true for test in tests] == [value >= bound for bound in bounds]


def test_clause_network_encodes_to_its_clauses(tmp_path):
    rng = random.Random(0)
    clauses = [[v * rng.choice([1, -1]) for v in rng.sample(range(1, 31), 3)] for _ in range(90)]
    claim, formula = export_formula(cnf_network(30, clauses), tmp_path / "f.cnf")
    assert claim == "exact"
    assert set(map(frozenset, formula.clauses)) == set(map(frozenset, clauses))


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_an_exported_file_has_the_accepted_inputs_as_its_models(kind, seed, tmp_path):
    spec = brute.generate_spec(seed, kind, 5, ["small", "thirds", "tenths"][seed % 3])
    claim, formula = export_formula(spec.build(sf), tmp_path / "f.cnf")
    assert claim == "exact"
    assert f"c p show {' '.join(map(str, range(1, spec.n + 1)))} 0" in formula.comments
    assert enumerate_models(formula, spec.n) == {
        x for x, label in spec.truth_table.items() if label == 1
    }


def test_rounded_export_is_reported_and_keeps_every_model(tmp_path, monkeypatch):
    monkeypatch.setattr(dimacs, "_PRECISIONS", (3,))
    spec = brute.generate_spec(1, "perceptron", 8, "normal")
    names = [f"größe\n{i} 0" for i in range(spec.n)]
    claim, formula = export_formula(spec.build(sf), tmp_path / "f.cnf", names=names)
    assert "rounded outward" in claim and formula.comments[0] == f"c {claim}"
    assert enumerate_models(formula, spec.n) >= {
        x for x, label in spec.truth_table.items() if label == 1
    }


def test_a_count_is_exported_over_the_free_features(tmp_path):
    explainer = sf.Explainer(sf.Perceptron([3, -2, 1, 0], -3), domains={2: (0, 20)})
    assert explainer.export_count(tmp_path / "f.cnf", {0: 0}, target=0) == "exact"
    formula = CNF(from_file=str(tmp_path / "f.cnf"))
    assert "c p show 1 2 3 4 5 6 7 0" in formula.comments
    assert len(enumerate_models(formula, 7)) == explainer.count({0: 0}, target=0).value == 16
