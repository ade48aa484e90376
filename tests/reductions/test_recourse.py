"""Constraints, derived columns and the options of changes, against enumeration through predict."""

import io
import random
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from helpers import brute_force as brute
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.runtime.clock import clock
from sufficit.solvers.contract import Outcome, Stop
from sufficit.solvers.oracles.milp import MilpOracle

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SOURCES = ["age", "years", "loan", "value", "housing"]
NUMERIC = SOURCES[:-1]
GRID = pd.DataFrame(
    product(range(6), range(4), range(1, 8), range(2, 6), ["free", "own", "rent"]), columns=SOURCES
)
DERIVED = [{}, {"extra": "loan / value"}, {"extra": "loan * years"}, {"extra": "2 * age - loan"}]
CONSTRAINTS = [
    "age >= years + 1",
    "housing != 'own' or years == 0",
    "0.1 * loan + 0.2 * value <= 1.3",
    "not (age < 2 and housing in ['free', 'rent'])",
    "loan - value != 1",
    "1 <= age + years < 7",
    "extra <= 2 or age > 3",
]
DELTA_CONSTRAINTS = [
    "delta(age) >= 0",
    "delta(years) <= delta(age)",
    "delta(loan) + delta(value) <= 1",
]
ESTIMATORS = {
    "linear": LogisticRegression(),
    "network": MLPClassifier((5,), solver="lbfgs", max_iter=40, random_state=0),
    "tree": DecisionTreeClassifier(max_depth=5, random_state=0),
    "boosted": GradientBoostingClassifier(n_estimators=8, learning_rate=0.4, random_state=0),
}


@cache
def fit_model(name, derived_index):
    """Return a pipeline, its training rows, and every row of the domain with its probability."""
    rng, grid = np.random.default_rng(derived_index), GRID
    for column, expression in DERIVED[derived_index].items():
        grid = grid.assign(**{column: grid.eval(expression)})
    score = 0.5 * grid.age + grid.years - 2 * grid.loan / grid.value + 1.5 * (grid.housing == "own")
    labels = score + rng.normal(size=len(grid)) > 1
    rows = [0, len(grid) - 1, *rng.choice(len(grid), 200)]
    columns = make_column_transformer((OneHotEncoder(), ["housing"]), remainder=StandardScaler())
    model = make_pipeline(columns, clone(ESTIMATORS[name])).fit(grid.iloc[rows], labels[rows] * 1)
    return (
        model,
        grid.iloc[rows],
        grid.assign(label=model.predict(grid), p=model.predict_proba(grid)[:, 1]),
    )


class Case:
    """A random model, constraints, row and options, with all valid rows and allowed changes."""

    def __init__(self, seed, solver="auto"):
        rng = self.rng = random.Random(seed)
        derived_index = rng.randrange(len(DERIVED))
        self.model, self.data, table = fit_model(list(ESTIMATORS)[seed % 4], derived_index)
        constraints = rng.sample(CONSTRAINTS[: None if derived_index else -1], rng.randint(0, 3))
        deltas = rng.sample(DELTA_CONSTRAINTS, rng.randint(0, 1))
        self.explainer = sf.Explainer(
            self.model,
            self.data,
            derived=DERIVED[derived_index],
            constraints=constraints + deltas,
            solver=solver,
        )
        for text in constraints:
            table = table.query(text, engine="python")
        self.table, self.columns = table, list(self.data)
        self.x = table.iloc[[rng.randrange(len(table))]][self.columns]
        self.row = row = table.loc[self.x.index[0]]
        allowed = table.assign(**{f"d_{name}": table[name] - row[name] for name in NUMERIC})
        for text in deltas:
            allowed = allowed.query(text.replace("delta(", "(d_"), engine="python")
        self.options = options = {}
        if rng.random() < 0.4:
            options["mutable"] = rng.sample(SOURCES, 4)
            (name,) = set(SOURCES) - set(options["mutable"])
            allowed = allowed[allowed[name] == row[name]]
        if rng.random() < 0.4:
            options["steps"] = {"loan": 2, "age": 1.5}
            allowed = allowed.query(
                "(loan % 2 == 0 or d_loan == 0) and (age % 3 == 0 or d_age == 0)"
            )
        if rng.random() < 0.4:
            options["max_change"] = {"loan": "50%", "years": 1}
            allowed = allowed[(allowed.d_loan.abs() <= row.loan / 2) & (allowed.d_years.abs() <= 1)]
        if rng.random() < 0.25:
            options["plausible"] = detector = self.fit_detector()
            allowed = (
                allowed[detector.predict(allowed[self.columns]) == 1] if len(allowed) else allowed
            )
        self.is_reached = allowed.label != row.label
        if rng.random() < 0.3:
            options["margin"] = 0.11
            self.is_reached = allowed.p <= 0.39 if row.label else allowed.p >= 0.61
        self.allowed, self.changed = allowed, allowed[SOURCES] != row[SOURCES]

    def fit_detector(self):
        columns = make_column_transformer((OneHotEncoder(), ["housing"]), remainder="passthrough")
        return make_pipeline(
            columns, IsolationForest(n_estimators=4, contamination=0.3, random_state=0)
        ).fit(self.data)

    def compute_costs(self, objective, costs):
        terms = self.changed * 1.0
        for name in NUMERIC if objective != "size" else ():
            column, values = self.data[name].to_numpy(), np.r_[self.row[name], self.allowed[name]]
            if objective == "percentile":
                values = (column <= values[:, None]).mean(axis=1)
            else:
                values = values / (np.median(np.abs(column - np.median(column))) or np.ptp(column))
            terms[name] = np.abs(values[1:] - values[0])
        return (terms * pd.Series(costs).reindex(SOURCES, fill_value=1)).sum(axis=1)[
            self.is_reached
        ]

    def find_index(self, table, row):
        """Return the index of the row of `table` that equals `row` in every column."""
        row = row.iloc[0] if isinstance(row, pd.DataFrame) else pd.Series(row)
        (index,) = table.index[(table[self.columns] == row[self.columns]).all(axis=1)]
        return index


def list_cases(count):
    solvers = [(seed, solver) for seed in range(count, count + 4) for solver in ("highs", "sat")]
    return [
        *((seed, "auto") for seed in range(count)),
        *(case for case in solvers if case[1] == "highs" or case[0] % 4 == 2),
    ]


@pytest.mark.parametrize(("seed", "solver"), list_cases(28))
def test_changes_equal_brute_force(seed, solver):
    case = Case(seed, solver)
    costs = case.rng.choice([{}, {"age": 2, "housing": 0.5}])
    for objective in "size", "distance", "percentile":
        expected = case.compute_costs(objective, costs)
        result = case.explainer.minimum_change(
            case.x, objective=objective, costs=costs, **case.options
        )
        assert result.status == ("optimal" if len(expected) else "impossible"), result
        if len(expected):
            index = case.find_index(case.allowed, result.instance)
            assert result.cost == pytest.approx(expected.min()) == expected[index]
            assert result.size == case.changed.loc[index].sum() and result.closest
    sets = [frozenset(np.array(SOURCES)[mask]) for mask in case.changed[case.is_reached].to_numpy()]
    assert bool(case.explainer.has_change(case.x, 1, **case.options)) == any(
        len(s) == 1 for s in sets
    )
    changes = case.explainer.changes(case.x, **case.options)
    assert {frozenset(change.features) for change in changes} == brute.filter_minimal_sets(sets)


@pytest.mark.parametrize("seed", range(16))
def test_responsiveness_equals_brute_force(seed, monkeypatch):
    if seed % 8 < 4:
        monkeypatch.setattr("sufficit.reductions.counterfactuals.ranking._MAX_ENUMERATED_MOVES", 0)
    case = Case(seed)
    is_single = case.changed.sum(axis=1) == 1
    moves = {name: case.is_reached[is_single & case.changed[name]] for name in SOURCES}
    expected = {name: reached.mean() for name, reached in moves.items() if len(reached)}
    result = case.explainer.rank_features(case.x, k=9, **case.options)
    assert result.status == "exact"
    assert dict(zip(result.features, result.scores, strict=True)) == pytest.approx(expected)
    assert list(result.scores) == sorted(result.scores, reverse=True)


@pytest.mark.parametrize(("seed", "solver"), list_cases(8))
def test_reasons_and_properties_equal_brute_force(seed, solver):
    case = Case(seed, solver)
    explainer, table, row = case.explainer, case.table, case.row
    others = table[table.label != row.label]
    is_equal = others[SOURCES] == row[SOURCES]
    subsets = (s for size in range(6) for s in combinations(SOURCES, size))
    expected = brute.filter_minimal_sets(
        frozenset(s) for s in subsets if not is_equal[list(s)].all(axis=1).any()
    )
    assert {frozenset(reason.features) for reason in explainer.reasons(case.x)} == expected
    reason = explainer.minimum_reason(case.x)
    assert reason.status == "optimal" and reason.size == min(map(len, expected))
    assert not np.all(
        [others[c.feature].between(c.low, c.high) for c in reason.conditions], axis=0
    ).any()
    distances = (others[NUMERIC] - row[NUMERIC]).abs().max(axis=1)[is_equal.housing]
    assert bool(explainer.check_robust(case.x, 1)) == (distances > 1).all()
    for features in ["years", "age"], ["value"]:
        groups = table.groupby([name for name in SOURCES if name not in features]).label
        check = explainer.check_independent(features)
        assert bool(check) == (groups.nunique() == 1).all()
        assert (
            check
            or table.label[[case.find_index(table, r) for r in check.counterexample]].nunique() == 2
        )
    for name, increasing in ("loan", False), ("years", True):
        steps = table.groupby([other for other in SOURCES if other != name]).label.diff()
        assert bool(explainer.check_monotone(name, increasing)) == (
            not (steps == (-1 if increasing else 1)).any()
        )


@cache
def fit_credit_model(name):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"loan": rng.uniform(5e3, 9e4, 300), "value": rng.uniform(6e4, 2e5, 300)}
    ).round(2)
    data = data.assign(income=rng.lognormal(10, 0.4, 300), ltv=data.loan / data.value)
    labels = data.income / 4e4 - 2 * data.ltv + rng.normal(0, 0.1, 300) > -0.2
    return make_pipeline(StandardScaler(), clone(ESTIMATORS[name])).fit(data, labels), data


@pytest.mark.parametrize("objective", ["size", "distance"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_real_changes_keep_ratio_constraints_and_precision(name, objective):
    model, data = fit_credit_model(name)
    constraint = "loan + 0.1 * income <= value + 40000"
    explainer = sf.Explainer(model, data, derived={"ltv": "loan / value"}, constraints=[constraint])
    for index in range(3):
        x = data.iloc[[index]]
        result = explainer.minimum_change(
            x, objective=objective, steps={"loan": 500}, max_change={"income": "10%"}
        )
        row = result.instance
        assert result.status == "optimal" and "ltv" not in result.features
        assert row.eval(f"ltv == loan / value and {constraint}").item()
        assert "loan" not in result.features or row.loan.item() % 500 == 0
        assert (
            row.value.equals(row.value.round(2))
            and abs(row.income.item() / x.income.item() - 1) <= 0.1 + 1e-12
        )
        saved = pd.read_json(io.StringIO(row.to_json()))
        assert model.predict(saved) == result.new_label != result.label


@pytest.mark.parametrize("name", ESTIMATORS)
def test_responsiveness_of_real_features_is_a_share_of_length(name):
    model, data = fit_credit_model(name)
    explainer, x = sf.Explainer(model, data, derived={"ltv": "loan / value"}), data.iloc[[1]]
    result = explainer.rank_features(x)
    assert set(result.features) == {"loan", "value", "income"} and result.to_dict()["scores"][0] > 0
    for feature, score in zip(result.features, result.scores, strict=True):
        rows = x.iloc[[0] * 5000].assign(**{feature: np.linspace(*result.domains[feature], 5000)})
        is_reached = model.predict(rows.assign(ltv=rows.loan / rows.value)) != result.label
        assert score == pytest.approx(is_reached.mean(), abs=1e-3)


@pytest.mark.parametrize("name", ["linear", "boosted"])
def test_percentile_optimum_survives_rounding(name):
    rows = np.random.default_rng(0).uniform(0, 3, (40, 2)).round(1)
    model = clone(ESTIMATORS[name]).fit(rows, rows.sum(axis=1) > 3.5)
    explainer = sf.Explainer(model, rows)
    grid = np.array(
        list(product(*(np.arange(c.min(), c.max() + 0.01, 0.1) for c in rows.T)))
    ).round(1)
    for x in rows[:4]:
        levels = (rows <= np.vstack([x, grid])[:, None]).mean(axis=1)
        expected = np.abs(levels[1:] - levels[0]).sum(axis=1)[
            model.predict(grid) != model.predict([x])
        ]
        result = explainer.minimum_change(x, objective="percentile")
        assert result.status == "optimal" and (result.instance == result.instance.round(1)).all()
        assert (
            result.cost
            == pytest.approx(expected.min())
            == pytest.approx(result.lower_bound, rel=2e-4)
        )


def test_zero_scores_are_ordered_by_gain_and_reasons_by_importance():
    explainer = sf.Explainer(sf.Perceptron([1, 3, 2, 4], -9.5))
    assert explainer.rank_features([0, 0, 0, 0], k=3).features == (3, 1, 2)
    assert str(explainer.minimum_reason([1, 1, 1, 1])).endswith(
        "x[3] is 1 and x[1] is 1 and x[2] is 1 and x[0] is 1"
    )


def test_plausible_true_fits_an_isolation_forest():
    rows = np.random.default_rng(0).normal(size=(200, 3)).round(1)
    model = RandomForestClassifier(5, max_depth=3, random_state=0).fit(rows, rows.sum(axis=1) > 1)
    explainer, detector = sf.Explainer(model, rows), IsolationForest(random_state=0).fit(rows)
    outliers = rows[detector.predict(rows) == -1][:3]
    changed = [explainer.minimum_change(x, plausible=True).instance for x in outliers]
    assert (detector.predict(changed) == 1).all() and (
        model.predict(changed) != model.predict(outliers)
    ).all()


def test_equality_between_real_features_holds_in_floats():
    domains = dict.fromkeys("abc", (0.0, 10.0))
    explainer = sf.Explainer(
        sf.Perceptron([1, 0, 0], -3.3), domains=domains, constraints=["a + b == c"]
    )
    row = explainer.minimum_change({"a": 1.0, "b": 4.0, "c": 5.0}, frozen=["c"]).instance
    assert row["a"] + row["b"] == 5 and row["a"] == pytest.approx(3.3, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": {"loan": 0}}, "positive"),
        ({"steps": {"housing": 1}}, "categorical"),
        ({"steps": {"extra": 1}}, "derived"),
        ({"steps": 5}, "must map"),
        ({"max_change": {"loan": "a lot"}}, "percentage"),
        ({"max_change": {"housing": 1}}, "categorical"),
        ({"mutable": ["lone"]}, "did you mean 'loan'"),
        ({"objective": "l2"}, "objective"),
        ({"margin": -1}, "margin"),
        ({"plausible": "yes"}, "IsolationForest"),
    ],
)
def test_invalid_options_are_named(options, message):
    model, data, _ = fit_model("tree", 1)
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(model, data, derived=DERIVED[1]).minimum_change(data[:1], **options)


def test_invalid_rows_are_refused():
    model, data, _ = fit_model("tree", 1)
    explainer = sf.Explainer(model, data, derived=DERIVED[1], constraints="age >= years")
    with pytest.raises(
        sf.InputError, match="breaks the constraint 'age >= years': age = 0, years = 2"
    ):
        explainer.minimal_reason(data[:1].assign(years=2))
    with pytest.raises(sf.InputError, match="derived= defines it as loan / value"):
        explainer.minimum_change(data[:1].assign(extra=3.0))
    with pytest.raises(sf.InputError, match="data="):
        sf.Explainer(sf.Perceptron([1], -0.5)).minimum_change([0], objective="distance")


def test_distance_timeout_reports_the_solvers_lower_bound(monkeypatch):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("abc"))
    model = MLPClassifier((4,), solver="lbfgs", random_state=0).fit(table, table.a > table.b)
    explainer = sf.Explainer(model, table, solver="highs")
    optimum = explainer.minimum_change(table.iloc[0], objective="distance")
    closest, read_clock = MilpOracle.closest, clock.now

    def time_out_at_half_the_optimum(*arguments):
        outcome = closest(*arguments)
        monkeypatch.setattr(clock, "now", lambda: read_clock() + 1e6)
        return Outcome(Stop.LIMIT, outcome.point, outcome.bound / 2)

    monkeypatch.setattr(MilpOracle, "closest", time_out_at_half_the_optimum)
    change = explainer.minimum_change(table.iloc[0], objective="distance")
    assert change.status == "timeout"
    assert change.lower_bound == pytest.approx(optimum.cost / 2, rel=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_optimal_distance_is_not_lost_to_rounding_on_a_network(seed):
    rng = np.random.default_rng(seed)
    rows = np.array([(a, b) for a in range(11) for b in range(11)]) / 10
    model = sf.Perceptron(rng.uniform(0.5, 2, 2), -1.3)
    x = rows[12]
    result = sf.Explainer(model, rows).minimum_change(x, objective="distance")
    scale = np.median(abs(rows[:, 0] - np.median(rows[:, 0])))
    expected = min(abs(row - x).sum() / scale for row in rows if model.predict(row))
    assert result.status == "optimal" and result.cost <= expected * (1 + 1e-3)
    assert result.lower_bound >= result.cost * (1 - 1e-3)
