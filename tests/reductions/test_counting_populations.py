"""Counts and probable reasons under constraints and on background rows, against `predict`."""

from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers.random_forests import enumerate_points, make_random_classifier
from pysat.formula import CNF
from pysat.solvers import Solver
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import sufficit as sf
from sufficit.reductions.counting import constrained
from sufficit.solvers.branch_and_bound.counting.evaluation import compute_forest_scores

CONSTRAINT, DERIVED = "a + 1 >= b or c == 0", {"ratio": "a / b"}
MODELS = [LogisticRegression(), GradientBoostingClassifier(n_estimators=8, random_state=0)]


@pytest.fixture(scope="module", params=MODELS, ids=["linear", "forest"])
def fitted(request):
    """A model on every row of a small domain, with a ratio and a one-hot group."""
    rows = product(range(5), range(1, 5), range(3), range(4), "xyz")
    table = pd.get_dummies(pd.DataFrame(rows, columns=[*"abcd", "kind"]), dtype=int)
    table["ratio"] = table.a / table.b
    noise = np.random.default_rng(0).normal(size=len(table))
    labels = table.ratio + table.c - table.d + table.kind_y + noise > 1
    return request.param.fit(table, labels.astype(int)), table


def complete_rows(rows, assignment):
    rows = rows.assign(**assignment)
    return rows.assign(ratio=rows.a / rows.b).query(CONSTRAINT)


def select_rows(table, assignment):
    return table[(table[list(assignment)] == pd.Series(assignment)).all(axis=1)].query(CONSTRAINT)


@pytest.mark.parametrize("max_points", [0, 1 << 16], ids=["subcounts", "evaluation"])
@pytest.mark.parametrize("assignment", [{}, {"a": 1}, {"d": 2, "c": 1}, {"a": 3, "b": 2, "c": 0}])
def test_count_under_constraints_equals_brute_force(fitted, assignment, max_points, monkeypatch):
    monkeypatch.setattr(constrained, "_MAX_EVALUATED_POINTS", max_points)
    model, table = fitted
    explainer = sf.Explainer(model, table, derived=DERIVED, constraints=[CONSTRAINT])
    result, rows = explainer.count(assignment, epsilon=0), select_rows(table, assignment)
    assert (result.status, result.value, result.total) == (
        "exact",
        model.predict(rows).sum(),
        len(rows),
    )
    assert "uniform, given the constraints" in str(result)


def test_weighted_and_sampled_counts_under_constraints(fitted, monkeypatch):
    model, table = fitted
    explainer = sf.Explainer(model, table, derived=DERIVED, constraints=[CONSTRAINT])
    probabilities, rows = {"c": {0: 0.1, 1: 0.2, 2: 0.7}}, table.query(CONSTRAINT)
    expected = np.average(model.predict(rows), weights=rows.c.map(probabilities["c"]))
    assert explainer.count(probabilities=probabilities).probability == pytest.approx(expected)
    monkeypatch.setattr(constrained, "MAX_ASSIGNMENTS", 4)
    result = explainer.count(probabilities=probabilities, delta=1e-6)
    assert (result.status, result.proof) == ("approximate", "statistical")
    assert result.lower <= expected * result.total <= result.upper
    with pytest.raises(sf.UnsupportedError, match="exact count"):
        explainer.count(epsilon=0)


def test_invalid_partial_rows_are_named(fitted):
    model, table = fitted
    explainer = sf.Explainer(model, table, derived=DERIVED, constraints=[CONSTRAINT])
    with pytest.raises(sf.InputError, match="no completion"):
        explainer.count({"a": 0, "b": 4, "c": 1})
    with pytest.raises(sf.InputError, match="'ratio' is derived"):
        explainer.count({"ratio": 1.0})
    with pytest.raises(sf.InputError, match="either background"):
        explainer.count(background=table, probabilities={"c": {0: 1}})
    with pytest.raises(sf.InputError, match=r"background.*missing the column 'a'"):
        explainer.count(background=table.drop(columns="a"))


@pytest.mark.parametrize("assignment", [{}, {"a": 1}, {"d": 9, "b": 3}])
def test_background_count_equals_predict(fitted, assignment):
    model, table = fitted
    background = table.sample(900, replace=True, random_state=1).assign(d=lambda t: t.d * 1.5 - 1)
    explainer = sf.Explainer(model, table, derived=DERIVED, constraints=[CONSTRAINT])
    result = explainer.count(assignment, background=background.iloc[:, ::-1])
    rows = complete_rows(background, assignment)
    assert (result.status, result.value, result.total) == (
        "exact",
        model.predict(rows).sum(),
        len(rows),
    )
    assert "900 background rows" in str(result)


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("threshold", [0.8, 1])
@pytest.mark.parametrize("index", [3, 400, 700])
def test_probable_reason_is_minimal_under_constraints(fitted, index, threshold, has_background):
    model, table = fitted
    x = table.query(CONSTRAINT).iloc[[index % 500]]
    background = table.sample(600, replace=True, random_state=2) if has_background else None
    explainer = sf.Explainer(model, table, derived=DERIVED, constraints=[CONSTRAINT])
    result = explainer.probable_reason(x, threshold, background=background)

    def compute_probability(features):
        assignment = {c: x[c].item() for c in table if c.partition("_")[0] in features}
        rows = (
            complete_rows(background, assignment)
            if has_background
            else select_rows(table, assignment)
        )
        return Fraction(int((model.predict(rows) == model.predict(x)).sum()), len(rows))

    assert result.status == "minimal"
    assert threshold <= result.probability == float(compute_probability(result.features))
    assert all(compute_probability({*result.features} - {f}) < threshold for f in result.features)


@pytest.mark.parametrize("seed", range(30))
def test_bit_parallel_scores_equal_the_plain_traversal(seed):
    classifier = make_random_classifier(seed)
    points = enumerate_points(classifier.space.domain)
    scores, error = compute_forest_scores(classifier.core, points)
    assert (abs(scores - classifier.core.compute_scores(points)[0]) <= 2 * error).all()


def test_exported_count_has_one_model_per_valid_accepted_row(tmp_path):
    model = sf.Perceptron([1, 1, -1], -2)
    domains, constraint = {"a": (0, 3), "b": (0, 2), "c": (0, 1)}, "a <= b + 1"
    explainer = sf.Explainer(model, domains=domains, constraints=[constraint])
    path = tmp_path / "count.cnf"
    assert explainer.export_count(path) == "exact"
    shown = next(line for line in path.read_text().splitlines() if line.startswith("c p show"))
    variables, count = [*map(int, shown.split()[3:-1])], 0
    with Solver(bootstrap_with=CNF(from_file=str(path))) as solver:
        while solver.solve():
            solver.add_clause([-solver.get_model()[v - 1] for v in variables])
            count += 1
    rows = product(range(4), range(3), range(2))
    assert (
        count == sum(a <= b + 1 and a + b - c >= 2 for a, b, c in rows) == explainer.count().value
    )
