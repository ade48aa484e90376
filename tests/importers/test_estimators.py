"""Each kind of estimator against brute force through its own `predict`."""

from functools import cache
from importlib.metadata import EntryPoint

import numpy as np
import pandas as pd
import pytest
from helpers import estimators as cases
from helpers.estimators import ROWS, make_booster
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

pytestmark = pytest.mark.filterwarnings("ignore")
make_case = cache(cases.make_estimator_case)
DIFFERS = ROWS.to_numpy()[:, None] != ROWS.to_numpy()


@cache
def make_explainer(name):
    return sf.Explainer(make_case(name).model, ROWS)


def get_mask(features):
    return ROWS.columns.isin(features)


def assert_matches_brute_force(explainer, is_positive, row_index, solver="auto", **target):
    """Check a change, a reason and a count. A regressor's `target` is where `is_positive` holds."""
    row, differs = ROWS.iloc[[row_index]], DIFFERS[row_index]
    is_other = is_positive != is_positive[row_index]
    if not (target and is_positive[row_index]):
        change = explainer.minimum_change(row, solver=solver, **target)
        assert change.size == (differs[is_other].sum(axis=1).min() if is_other.any() else None)
        assert change.status == ("optimal" if is_other.any() else "impossible")
    if not target or is_positive[row_index]:
        reason = explainer.minimum_reason(row, solver=solver, **target)
        subsets = np.unique(differs, axis=0)
        is_sufficient = (differs[is_other] @ subsets.T).all(axis=0)
        assert (reason.status, reason.size) == ("optimal", subsets[is_sufficient].sum(axis=1).min())
        assert differs[is_other][:, get_mask(reason.features)].any(axis=1).all()


@pytest.mark.parametrize("name", cases.BINARY | cases.MULTICLASS)
def test_classifier_matches_brute_force(name):
    case = make_case(name)
    explainer = make_explainer(name)
    for row_index in 7, 200:
        assert_matches_brute_force(explainer, case.outputs, row_index)
    assert explainer.count(target=1, epsilon=0).value == (case.outputs == 1).sum()


@pytest.mark.parametrize("name", cases.BINARY)
def test_threshold_at_a_tie_matches_brute_force(name):
    case = make_case(name)
    if case.probabilities is None:
        with pytest.raises(sf.InputError, match="threshold applies to a probability"):
            sf.Explainer(case.model, ROWS, threshold=0.3)
        return
    # A matrix product rounds a row differently in a batch, so only trees are tested at a tie.
    values = np.unique(case.probabilities.clip(0, 1))
    uses_blas = hasattr(make_explainer(name).classifier.core, "layers") or "stacking" in name
    threshold = float(values[len(values) // 3]) + 1e-9 * uses_blas
    explainer, expected = (
        sf.Explainer(case.model, ROWS, threshold=threshold),
        case.probabilities >= threshold,
    )
    assert explainer.predict(ROWS.iloc[[100]]) == expected[100]
    assert_matches_brute_force(explainer, expected, 100)
    assert explainer.count(epsilon=0).value == expected.sum()


@pytest.mark.parametrize("name", cases.REGRESSORS)
def test_regressor_matches_brute_force(name):
    case = make_case(name)
    explainer, order = sf.Explainer(case.model, ROWS), np.argsort(case.outputs)
    padding = 1e-9 * hasattr(explainer.classifier.core, "layers")
    low, high = (float(case.outputs[order[rank]]) for rank in (200, 260))
    assert explainer.predict(ROWS.iloc[[0]]) == pytest.approx(case.outputs[0])
    for target in (low - padding, None), (low - padding, high + padding), (None, low + padding):
        expected = (case.outputs >= (target[0] or -np.inf)) & (
            case.outputs <= (target[1] or np.inf)
        )
        for rank in 3, 230, -3:
            assert_matches_brute_force(explainer, expected, order[rank], target=target)
        assert explainer.count(target=target, epsilon=0).value == expected.sum()


@pytest.mark.parametrize("solver", ["highs", "sat"])
@pytest.mark.parametrize("name", ["catboost", "fixed threshold", "sigmoid ensemble", "hard voting"])
def test_other_solvers_match_brute_force(name, solver):
    case = make_case(name)
    for row_index in 7, 333:
        assert_matches_brute_force(sf.Explainer(case.model, ROWS), case.outputs, row_index, solver)


@pytest.mark.parametrize(
    "name", ["fixed threshold", "first class threshold", "isotonic", "sigmoid ensemble", "catboost"]
)
@pytest.mark.parametrize("feature", ["a", "b"])
def test_properties_follow_the_decision_rule(name, feature):
    case = make_case(name)
    explainer = sf.Explainer(case.model, ROWS)
    steps = np.diff(case.outputs.reshape(5, 4, -1), axis="ab".index(feature))
    assert bool(explainer.check_monotone(feature)) == (steps >= 0).all()
    assert bool(explainer.check_monotone(feature, increasing=False)) == (steps <= 0).all()
    assert not explainer.check_equivalent(sf.Explainer(case.model, ROWS, threshold=0.97))


def test_regressor_queries_need_a_target():
    explainer, row = sf.Explainer(make_case("ridge").model, ROWS), ROWS.iloc[[0]]
    for query in explainer.minimum_change, explainer.minimal_reason:
        with pytest.raises(sf.InputError, match=r"target=\(low, high\)"):
            query(row)
    with pytest.raises(sf.InputError, match="target"):
        explainer.minimal_reason(row, target=(1e6, None))
    with pytest.raises(sf.InputError, match="regressor"):
        sf.Explainer(make_case("ridge").model, ROWS, threshold=0.3)
    with pytest.raises(sf.InputError, match="two classes"):
        sf.Explainer(make_case("multiclass voting").model, ROWS, threshold=0.3)


def test_output_range_uses_the_scores_of_the_model():
    booster = make_case("xgboost logitraw").model
    tree, poisson = make_case("tree").model, make_case("lightgbm poisson").model
    for model, scores in [
        (booster, booster.predict(ROWS, output_margin=True)),
        (tree, np.diff(tree.predict_proba(ROWS))),
        (poisson, poisson.predict(ROWS)),
    ]:
        result = sf.Explainer(model, ROWS).output_range()
        assert (*result.low, *result.high) == pytest.approx((scores.min(), scores.max()), abs=1e-3)


def test_equivalence_covers_values_that_the_other_model_does_not_list():
    table = pd.DataFrame({"x": [0, 1, 2, 3] * 5})
    encoder = OneHotEncoder(handle_unknown="ignore")
    other = cases.make_pipeline(encoder, DecisionTreeClassifier()).fit(table[:2], [False, True])
    same = DecisionTreeClassifier().fit(table, other.predict(table))
    different = DecisionTreeClassifier().fit(table, other.predict(table) ^ (table.x == 3))
    for model in other, sf.Explainer(other, table[:2]):
        assert sf.Explainer(same, table).check_equivalent(model)
        assert sf.Explainer(different, table).check_equivalent(model).counterexample == {"x": 3}
    with pytest.raises(sf.UnsupportedError, match="list its values"):
        sf.Explainer(same, table + 0.5).check_equivalent(other)


def test_catboost_category_combinations_and_unseen_categories():
    case = make_case("catboost")
    is_seen = (ROWS.c != "w") | (ROWS.e == "p")
    model = make_booster("catboost.CatBoostClassifier", iterations=25, max_ctr_complexity=3)
    model.set_params(one_hot_max_size=2, cat_features=["c", "d", "e"])
    model.fit(ROWS[is_seen & (ROWS.e != "r")], case.outputs[is_seen & (ROWS.e != "r")])
    model.set_probability_threshold(0.3)
    explainer, expected = sf.Explainer(model, ROWS), model.predict(ROWS)
    assert explainer.count(epsilon=0).value == expected.sum()
    assert sf.Explainer(case.model, ROWS).classifier.core.shares_nodes


@pytest.mark.parametrize(
    "name", ["catboost.CatBoostClassifier", "interpret.ExplainableBoostingClassifier"]
)
def test_missing_values(name):
    table = ROWS.assign(a=ROWS.a.where(ROWS.a != 2))
    model = make_booster(name).fit(table, make_case("tree").outputs | table.a.isna())
    count = sf.Explainer(model, table, domains={"a": [0, 1, 3, 4, np.nan]}).count(epsilon=0)
    assert count.value == model.predict(table).astype(int).sum()


def test_statsmodels_with_a_constant_column():
    import statsmodels.api as sm

    table, labels = ROWS[["a", "b", "d"]].drop_duplicates(), make_case("forest").outputs
    results = sm.Logit(labels, sm.add_constant(ROWS[["a", "b", "d"]])).fit(disp=0)
    expected = (results.predict(sm.add_constant(table)) > 0.5).sum()
    assert sf.Explainer(results, table).count(epsilon=0).value == expected


def test_ensembles_of_a_network_and_a_forest_on_real_features():
    table = ROWS.assign(a=ROWS.a + 0.5)
    forest = RandomForestClassifier(3, max_depth=3, random_state=0)
    model = cases.combine(
        cases.ensemble.VotingClassifier, LogisticRegression(), forest, voting="soft"
    )
    model.fit(table, make_case("forest").outputs)
    change = sf.Explainer(model, table).minimum_change(table.iloc[[7]])
    is_other = model.predict(table) != model.predict(table)[7]
    assert change.status == "optimal" and change.size <= DIFFERS[7][is_other].sum(axis=1).min()
    assert model.predict(change.instance) != model.predict(table.iloc[[7]])


class Scorecard:
    n_features_in_, classes_ = 2, np.array(["no", "yes"])

    def predict(self, rows):
        return self.classes_[1 * (np.asarray(rows) @ [2.0, -1.0] > 2.5)]


def create_scorecard_adapter(model):
    from sufficit.importers.estimators.network_lowering import NetworkAdapter, make_layer

    class ScorecardAdapter(NetworkAdapter):
        def read_layers(self):
            return [make_layer([[2.0], [-1.0]], -2.5)]

    return ScorecardAdapter(model)


def test_entry_point_adds_an_estimator(monkeypatch):
    from sufficit.importers.estimators.registry import ESTIMATORS

    key, rows = (
        f"{__name__.partition('.')[0]}.Scorecard",
        ROWS[["a", "b"]].drop_duplicates().to_numpy(),
    )
    entry = EntryPoint(key, f"{__name__}:create_scorecard_adapter", "sufficit.estimators")
    monkeypatch.setattr(ESTIMATORS, "_entry_points", {key: entry})
    count = sf.Explainer(Scorecard(), rows).count(target="yes", epsilon=0)
    assert count.value == (Scorecard().predict(rows) == "yes").sum()
    monkeypatch.setattr(ESTIMATORS, "_entry_points", {key: EntryPoint(key, "absent:name", "group")})
    with pytest.raises(sf.UnsupportedError, match="failed to load"):
        sf.Explainer(Scorecard(), rows)


@pytest.mark.parametrize("name", ["fixed threshold", "isotonic", "sigmoid ensemble", "soft voting"])
def test_margin_and_plausibility_match_brute_force(name):
    case, detector = make_case(name), make_case("isolation forest")
    explainer, boundary = sf.Explainer(case.model, ROWS), 0.2 if name == "fixed threshold" else 0.5
    row_index = int(np.flatnonzero(case.outputs == 0)[5])
    for options, is_valid in [
        ({"margin": 0.25}, case.probabilities >= boundary + 0.25),
        ({"plausible": detector.model}, (case.outputs == 1) & (detector.outputs == 1)),
    ]:
        change = explainer.minimum_change(ROWS.iloc[[row_index]], **options)
        assert (change.status, change.size) == (
            "optimal",
            DIFFERS[row_index][is_valid].sum(axis=1).min(),
        )
        assert is_valid[(ROWS.to_numpy() == change.instance.to_numpy()).all(axis=1)].all()


@pytest.mark.parametrize("name", ["lightgbm poisson", "log target"])
def test_regressor_properties_match_brute_force(name):
    case, other = make_case(name), make_case("tree regressor")
    explainer, levels = sf.Explainer(case.model, ROWS), np.unique(case.outputs)
    for target in (levels[1:3].mean(), levels[-3:-1].mean()), (None, 1e3):
        inside, other_inside = (
            (c.outputs >= (target[0] or 0)) & (c.outputs <= target[1]) for c in (case, other)
        )
        is_independent = not np.diff(inside.reshape(5, 4, -1), axis=1).any()
        assert bool(explainer.check_independent("b", target=target)) == is_independent
        assert (
            bool(explainer.check_equivalent(other.model, target=target))
            == (inside == other_inside).all()
        )
        assert explainer.check_equivalent(case.model, target=target)
    with pytest.raises(sf.UnsupportedError, match="target="):
        explainer.check_equivalent(other.model, tolerance=0.1)
