"""Constraints inside the MILP and CNF encodings, and in exported files, against enumeration."""

import shutil
import subprocess
from itertools import combinations, product

import highspy
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import sufficit as sf
from sufficit.reductions.export import QueryExport
from sufficit.solvers.oracles import auto
from sufficit.solvers.programs.output import ProgramStatus, parse_objective, parse_verdict

SOURCES = ["a", "b", "c", "d"]
DOMAINS = {"a": (0, 5), "b": (1, 4), "c": (0, 3), "d": (0, 1)}
CONSTRAINTS = [
    ["a >= b - 1", "c + d <= 3"],
    ["a + c == 4 or d == 1"],
    ["0.3 * a < 0.1 * b + c and not (b == 2 and c > 1)"],
    ["a - b > c or a < 2", "e <= 7"],
]


def build_case(seed, is_forest, expression):
    """Return an explainer, all valid rows with their classes, and one of the rows."""
    rng, constraints = np.random.default_rng(seed), CONSTRAINTS[seed % len(CONSTRAINTS)]
    rows = pd.DataFrame(product(*(range(a, b + 1) for a, b in DOMAINS.values())), columns=SOURCES)
    rows["e"] = rows.eval(expression)
    scores = rows @ rng.normal(size=5)
    model = GradientBoostingClassifier(n_estimators=4, max_depth=2, random_state=0)
    model = (model if is_forest else LogisticRegression()).fit(rows, scores > scores.median())
    rows = rows.query(" and ".join(f"({text})" for text in constraints))
    explainer = sf.Explainer(
        model, rows, domains=DOMAINS, derived={"e": expression}, constraints=constraints
    )
    row = rows.iloc[[rng.integers(len(rows))]]
    others = rows[model.predict(rows) != model.predict(row)[0]]
    return explainer, row, (others[SOURCES].to_numpy() != row[SOURCES].to_numpy()), others


def find_minimum_reason_size(changes):
    subsets = (list(s) for size in range(5) for s in combinations(range(4), size))
    return len(next(s for s in subsets if changes[:, s].any(axis=1).all()))


CASES = [(False, "a + 2 * c"), (True, "a + 2 * c"), (True, "a / b"), (True, "a * c")]


@pytest.mark.parametrize("solver", ["highs", "sat"])
@pytest.mark.parametrize(("is_forest", "expression"), CASES)
def test_queries_agree_with_enumeration(solver, is_forest, expression):
    for seed in range(4):
        explainer, row, changes, others = build_case(seed, is_forest, expression)
        change = explainer.minimum_change(row, solver=solver)
        assert change.size == min(changes.sum(axis=1), default=None)
        assert explainer.minimum_reason(row, solver=solver).size == find_minimum_reason_size(
            changes
        )
        is_on_step = (others.a % 2 == 0) | (others.a == row.a.item())
        change = explainer.minimum_change(row, steps={"a": 2}, solver=solver)
        assert change.size == min(changes[is_on_step].sum(axis=1), default=None)
        distances = [
            explainer.minimum_change(row, objective="distance", solver=s).cost
            for s in (solver, "auto")
        ]
        assert distances[0] == pytest.approx(distances[1])


def run_program(program, path):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.run([program, path], capture_output=True, check=False).stdout


@pytest.mark.parametrize(("is_forest", "expression"), CASES)
def test_exported_files_agree_with_enumeration(is_forest, expression, tmp_path):
    for seed in range(8):
        explainer, row, changes, _ = build_case(seed, is_forest, expression)
        instance = explainer.session.read_instance(row, None, None)[1]
        optimum = min(changes.sum(axis=1), default=None)
        for suffix in (".wcnf", ".opb"):
            QueryExport(instance, path := tmp_path / f"problem{suffix}").write()
            assert parse_objective(run_program("clasp", path)) == optimum
        size = find_minimum_reason_size(changes)
        for k in range(max(size - 1, 0), size + 1):
            QueryExport(instance, path := tmp_path / "problem.qdimacs", "reason", k=k).write()
            is_false = parse_verdict(run_program("depqbf", path)) is ProgramStatus.UNSATISFIABLE
            assert is_false == (k < size)
        export = QueryExport(instance, tmp_path / "problem.lp")
        if expression == "a * c":
            with pytest.raises(sf.UnsupportedError, match="constraints on 'a', 'c', 'e'"):
                export.write()
            continue
        export.write()
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.readModel(str(export.path))
        highs.run()
        is_solved = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
        assert (round(highs.getObjectiveValue()) if is_solved else None) == optimum


def test_formula_export_refuses_constraints_on_real_features(tmp_path):
    rows = pd.DataFrame({"a": [0.5, 1.5, 2.5, 3.5], "b": [0.25, 0.5, 1.0, 1.5]})
    model = GradientBoostingClassifier(n_estimators=2).fit(rows, [0, 0, 1, 1])
    explainer = sf.Explainer(model, rows, constraints=["a >= 2 * b"])
    instance = explainer.session.read_instance(rows[:1], None, None)[1]
    with pytest.raises(sf.UnsupportedError, match="constraints on 'a', 'b'"):
        QueryExport(instance, tmp_path / "problem.cnf").write()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("solver", ["highs", "auto"])
@pytest.mark.parametrize("seed", range(4))
def test_percentile_objective_of_the_milp_equals_branching(solver, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.integers(0, 9, (25, 3)) ** 2, columns=["a", "b", "c"])
    rows["d"] = rng.integers(0, 2, 25)
    model = LogisticRegression().fit(rows / 64, np.arange(25) % (2 + seed % 2))
    model.coef_ = rng.normal(size=model.coef_.shape)
    model.intercept_ = -model.coef_ @ rows.mean().to_numpy()
    explainer = sf.Explainer(model, rows, constraints=["a + b <= 128 - d"] * (seed > 1))
    monkeypatch.setattr(auto, "_MAX_SEARCH_KNOTS", 0)
    for index in range(2):
        actual, expected = (
            explainer.minimum_change(rows.iloc[[index]], objective="percentile", solver=name)
            for name in (solver, "search")
        )
        assert actual.status == expected.status != "timeout"
        assert actual.cost == pytest.approx(expected.cost)


@pytest.mark.parametrize("seed", range(6))
def test_categorical_missing_and_real_features_agree_with_branching(seed, tmp_path):
    rng, is_real = np.random.default_rng(seed), seed % 3 == 2
    rows = pd.DataFrame(
        {
            "housing": rng.choice(["own", "rent", "free"], 80),
            "rent": rng.integers(0, 30, 80) * (1.25 if is_real else 1),
            "age": np.where(rng.random(80) < 0.2 * (seed % 3 == 1), np.nan, rng.integers(0, 9, 80)),
        }
    )
    rows.loc[rows.housing == "own", "rent"] = 0
    rows = rows[~(rows.rent > 4 * rows.age + 10)]
    columns = make_column_transformer((OneHotEncoder(), ["housing"]), remainder=SimpleImputer())
    scores = columns.fit_transform(rows) @ (rng.normal(size=5) * [9, 9, 9, 1, 3])
    model = (
        GradientBoostingClassifier(n_estimators=5, max_depth=2)
        if seed % 2
        else LogisticRegression()
    )
    model = make_pipeline(columns, model).fit(rows, scores > np.median(scores))
    constraints = ["housing != 'own' or rent == 0", "rent <= 4 * age + 10"]
    explainer = sf.Explainer(model, rows, constraints=constraints)
    for index in range(3):
        row, results = rows.iloc[[index]], []
        for solver in ("search", "highs", "sat")[: 2 if is_real and not seed % 2 else 3]:
            change = explainer.minimum_change(row, solver=solver)
            nearest = explainer.minimum_change(row, objective="distance", solver=solver)
            reason = explainer.minimum_reason(row, solver=solver)
            assert "timeout" not in (change.status, nearest.status, reason.status)
            results.append((change.size or 0, nearest.cost or 0, reason.size))
            assert results[-1] == pytest.approx(results[0], rel=0.02), solver
        if not is_real:
            instance = explainer.session.read_instance(row, None, None)[1]
            QueryExport(instance, path := tmp_path / "problem.wcnf").write()
            optimum = parse_objective(run_program("clasp", path))
            assert optimum == change.size
