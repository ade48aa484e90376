import shutil
import subprocess
from itertools import combinations

import highspy
import numpy as np
import pytest
from helpers import brute_force as brute
from pysat.formula import CNF
from pysat.solvers import Solver

import sufficit as sf
from sufficit.models.features import FeatureSpace
from sufficit.reductions.context import ExplainedInstance
from sufficit.reductions.export import QueryExport


def export_query(*arguments, **options):
    return QueryExport(*arguments, **options).write()


def solve_with_highs(path):
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    assert highs.readModel(path) == highspy.HighsStatus.kOk
    highs.run()
    if highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return None
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(highs.getObjectiveValue())


def solve_with_scip(path):
    model = pytest.importorskip("pyscipopt").Model()
    model.hideOutput()
    model.readProblem(path)
    model.optimize()
    return None if model.getStatus() == "infeasible" else round(model.getObjVal())


def solve_with_gurobi(path):
    gurobi = pytest.importorskip("gurobipy")
    with gurobi.Env(params={"OutputFlag": 0}) as env, gurobi.read(path, env) as model:
        model.optimize()
        return round(model.ObjVal) if model.SolCount else None


def generate_cases():
    """The feature names would end or corrupt the file if they were written as they are."""
    for kind in brute.KINDS:
        for seed in range(12):
            spec = brute.generate_spec(seed, kind, pool="small" if seed % 2 else "normal")
            names = [f"âge {i}\nEnd\r\nENDATA\n{'x + ' * 900}" for i in range(spec.n)]
            x = brute.generate_row(seed, spec.n)
            classifier = spec.build(sf).lower(FeatureSpace.create_boolean(names))
            yield (
                ExplainedInstance.from_point(classifier, np.array(x, float)),
                brute.enumerate_minimal_changes(spec.truth_table, x),
            )


@pytest.mark.parametrize("read", [solve_with_highs, solve_with_scip, solve_with_gurobi])
@pytest.mark.parametrize("suffix", [".lp", ".mps"])
def test_other_solvers_find_the_same_optimum(read, suffix, tmp_path):
    path = str(tmp_path / f"problem{suffix}")
    for case, changes in generate_cases():
        export_query(case, path)
        assert read(path) == min(map(len, changes), default=None)
        export_query(case, path, "check", np.arange(len(case.point)) == 0, k=2)
        allowed = [len(change) for change in changes if 0 not in change and len(change) <= 2]
        assert read(path) == min(allowed, default=None)


def test_a_cnf_is_satisfiable_when_the_reason_fails(tmp_path):
    path = tmp_path / "problem.cnf"
    for case, changes in list(generate_cases())[1::2]:
        export_query(case, path, "check", np.arange(len(case.point)) == 0)
        with Solver(bootstrap_with=CNF(from_file=path).clauses) as solver:
            assert solver.solve() == any(0 not in change for change in changes)


def run_program(command, path):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.run([*command, path], capture_output=True, check=False).stdout


@pytest.mark.parametrize("suffix", [".wcnf", ".opb"])
def test_optimum_of_maxsat_and_opb_files_decodes_to_a_minimum_change(suffix, tmp_path):
    for instance, changes in list(generate_cases())[1::2]:
        export = QueryExport(instance, tmp_path / f"problem{suffix}")
        assert export.write() == "exact"
        answer = export.decode(run_program(["clasp"], export.path))
        assert answer.count(" = ") == min(map(len, changes), default=0)
        assert ("no such change" in answer) == (not changes)


def test_qdimacs_file_is_true_from_the_minimum_reason_size(tmp_path):
    for instance, changes in list(generate_cases())[1::2]:
        n = len(instance.point)
        subsets = (set(s) for k in range(n + 1) for s in combinations(range(n), k))
        size = len(next(s for s in subsets if all(s & change for change in changes)))
        for k in range(max(size - 1, 0), size + 1):
            export = QueryExport(instance, tmp_path / "problem.qdimacs", "reason", k=k)
            export.write()
            answer = export.decode(run_program(["depqbf", "--qdo"], export.path))
            assert ("no such reason" in answer) == (k < size)
            assert k < size or answer.count("âge") == size


def test_decoding_rejects_an_assignment_that_the_model_refutes(tmp_path):
    classifier = sf.Explainer(sf.Perceptron([1, 1], -2)).classifier
    export = QueryExport(ExplainedInstance.from_point(classifier, np.zeros(2)), "a.cnf")
    assert "class becomes 1" in export.decode(b"s SATISFIABLE\nv 1 2 0")
    with pytest.raises(sf.InputError, match="refutes"):
        export.decode(b"s SATISFIABLE\nv 1 -2 0")


@pytest.mark.parametrize(
    ("name", "query", "cause"),
    [
        ("a.txt", "change", r"use \.lp"),
        ("a.lp", "reason", r"query 'reason'.*use \.qdimacs"),
        ("a.qdimacs", "reason", "needs k"),
        ("a.qdimacs", "change", r"use \.lp"),
        ("a.lp", "check", "needs the features"),
        ("missing/a.lp", "change", "cannot write"),
    ],
)
def test_a_refusal_leaves_no_file(name, query, cause, tmp_path):
    with pytest.raises(sf.InputError, match=cause):
        export_query(next(generate_cases())[0], tmp_path / name, query)
    assert not list(tmp_path.iterdir())
