"""Edge cases of each library's decision rule: thresholds, ties and missing values."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers.estimators import set_categorical_features
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DIGITS = pd.DataFrame(product(range(10), repeat=2), columns=["a", "b"])
LAST_BELOW = 0.2999999970197677


def make_column(values, repeats=1):
    return np.repeat(np.array(values, float), repeats)[:, None]


def make_linear_model(weights, bias, data=None, steps=(), labels=(0, 1)):
    """A linear classifier with its weights set by hand."""
    data = np.eye(max(2, len(weights)), len(weights)) if data is None else data
    model = make_pipeline(*steps, LogisticRegression()).fit(data, np.resize(labels, len(data)))
    model[-1].coef_, model[-1].intercept_ = np.array(weights, float, ndmin=2), np.atleast_1d(bias)
    return model


def xgboost(**options):
    return pytest.importorskip("xgboost").XGBClassifier(n_jobs=1, **options)


def lightgbm(**options):
    return pytest.importorskip("lightgbm").LGBMClassifier(n_jobs=1, verbose=-1, **options)


def get_changed_value(model, data, value):
    (result,) = sf.Explainer(model, data).minimum_change([value]).instance
    assert model.predict(make_column([result])) != model.predict(make_column([value]))
    return result


def get_last_value_below_threshold(model, data):
    return sf.Explainer(model, data).classifier.core.cells.high[0]


def assert_classes(model, data, values, expected=None):
    """The core's scores, without `reference_predict`, must give these classes."""
    values = make_column(values)
    classifier = sf.Explainer(model, np.vstack([data, values])).classifier
    result = (classifier.core.compute_scores(values)[0][:, 0] > 0).tolist()
    assert result == model.predict(values).tolist() == (expected or result)


def test_tree_compares_in_float32():
    data = make_column([0.2, 0.4])
    model = DecisionTreeClassifier().fit(data, [0, 1])
    assert sf.Explainer(model, data).predict([0.3]) == 1
    assert get_last_value_below_threshold(model, data) == LAST_BELOW
    data = make_column([1700000000, 1700000256])
    assert get_changed_value(model.fit(data, [0, 1]), data, 1700000000) == 1700000192
    data = make_column([0.1, 0.2])
    assert get_last_value_below_threshold(model.fit(data, [0, 1]), data) == 0.14999999850988385


def test_boundary_point_goes_to_the_first_class():
    explainer = sf.Explainer(make_linear_model([1, 1], -7, DIGITS), DIGITS)
    assert explainer.classifier.rounding_tolerance == 0
    assert sorted(explainer.minimum_change([3, 3]).instance) == [3, 5]
    assert sorted(explainer.minimum_change([4, 4]).instance) == [3, 4]


def test_xgboost_threshold_goes_right():
    data = make_column([0.2, 0.3], 20)
    model = xgboost(n_estimators=1).fit(data, np.repeat([0, 1], 20))
    assert get_last_value_below_threshold(model, data) == LAST_BELOW
    assert_classes(model, data, [0.29999999, 0.299999998, 0.3, np.nan], [0, 1, 1, 1])


def test_splits_finer_than_any_tolerance():
    data = make_column([0, 1], 20)
    model = lightgbm().fit(data, np.repeat([0, 1], 20))
    assert get_changed_value(model, data, 0.0) == 1
    explainer = sf.Explainer(model, domains={0: (0.0, 1.0)})
    assert 1e-35 < explainer.classifier.core.cells.low[1] < 1.1e-35
    assert model.predict([explainer.minimum_change([0.0]).instance]) == 1
    data = make_column([0, 2e-6, 4e-6])
    assert (
        0.999e-6
        < get_last_value_below_threshold(DecisionTreeClassifier().fit(data, [0, 1, 0]), data)
        < 1.001e-6
    )


@pytest.mark.parametrize(
    ("shares", "reachable"),
    [
        ([0.6, 0.6, 0.1], False),
        ([0.4, 0.4, 0.9], True),
        ([0.75, 0.25], False),
        ([0.3, 0.4, 0.8], True),
    ],
)
def test_forest_averages_probabilities(shares, reachable):
    model = RandomForestClassifier(len(shares), bootstrap=False).fit([[0], [1]], [0, 1])
    for stump, fraction in zip(model.estimators_, shares, strict=True):
        stump.tree_.value[2, 0] = 1 - fraction, fraction
    assert model.predict([[1]]) == reachable
    assert sf.Explainer(model).minimum_change([0]).status == ("impossible", "optimal")[reachable]


def test_booster_starts_from_its_base_score():
    data = make_column([0, 1], [30, 10])
    explainer = sf.Explainer(xgboost(n_estimators=1).fit(data, data[:, 0]), data)
    assert explainer.minimum_change([0]).status == "impossible"
    assert explainer.minimum_reason([1]).features == ()


def test_xgboost_reads_sparse_zeros_as_missing():
    data = pd.DataFrame({"letter": list("abc") * 30})
    model = make_pipeline(OneHotEncoder(), xgboost(n_estimators=10)).fit(data, data.letter == "b")
    explainer = sf.Explainer(model, data)
    assert explainer.minimum_change({"letter": "a"}).instance == {"letter": "b"}
    count = explainer.count()
    assert (count.value, count.total) == (1, 3)


def test_one_hot_columns_are_one_feature():
    data = pd.DataFrame({"n": [10] * 5 + [20] * 5 + [30, 40]})

    def explainer(weights, bias):
        steps = [OneHotEncoder(drop="first", min_frequency=2)]
        return sf.Explainer(make_linear_model(weights, bias, data, steps), data)

    assert explainer([1, 1], -1.5).minimum_change([10]).status == "impossible"
    (value,) = explainer([-2, -2], 1).minimum_change([30]).instance
    assert (value, type(value)) == (10, int)
    rare = explainer([0, 2], -1)
    assert rare.minimum_change([10]).instance in ([30], [40])
    assert (rare.count().value, rare.count().total) == (2, 4)


def test_columns_are_matched_by_name():
    data = DIGITS.assign(text="note")
    model = make_linear_model(
        [1, 0], -4.5, data, [ColumnTransformer([("keep", "passthrough", ["b", "a"])])]
    )
    explainer, row = sf.Explainer(model, data), pd.DataFrame({"text": ["new"], "b": [1], "a": [8]})
    pd.testing.assert_frame_equal(explainer.minimum_change(row).instance, row.assign(b=5))
    assert explainer.minimum_reason(row).features == ("b",)
    with pytest.raises(sf.InputError, match="missing the column 'a'"):
        explainer.predict(row.drop(columns="a"))


def test_domains_and_frozen_features_restrict_changes():
    model, row = make_linear_model([1, 1], -7, DIGITS), {"a": 3, "b": 3}

    def change(frozen=(), **domains):
        return sf.Explainer(model, DIGITS, domains=domains).minimum_change(row, frozen=frozen)

    assert change(["a"]).instance == {"a": 3, "b": 5}
    assert change(a=(0, 4), b=(0, 4)).instance == {"a": 4, "b": 4}
    assert change(b=(0, 4)).instance == {"a": 5, "b": 3}
    assert change(["a"], b=(0, 4)).status == "impossible"
    with pytest.raises(sf.InputError, match=r"'b' is 3, outside .* \(6, 9\)"):
        change(b=(6, 9))
    with pytest.raises(sf.InputError, match="unknown feature 'c'"):
        change(c=(0, 1))


def test_targets_are_labels():
    data = make_column(range(10))
    model = make_linear_model([[0], [1], [2]], [0, -2.5, -8], data, labels=["low", "mid", "top"])
    explainer = sf.Explainer(model, data)
    assert explainer.minimum_change([0], target="top").instance == [6]
    changes = [explainer.minimum_change([value]) for value in (0, 9)]
    assert [(c.instance, c.new_label) for c in changes] == [([3], "mid"), ([5], "mid")]


def test_row_outside_the_data_widens_the_domains():
    explainer = sf.Explainer(make_linear_model([1, -1], -5.5, DIGITS), DIGITS)
    change = explainer.minimum_change([12, 3], frozen=["a"])
    assert (change.instance, change.domains) == ([12, 7], {"a": (0, 12), "b": (0, 9)})
    assert explainer.minimum_change([9, 3]).domains["a"] == (0, 9)


def test_reasons_are_proved_and_not_sampled():
    assert sf.Explainer(make_linear_model([1] * 12, -0.5)).minimum_reason([1] * 12).size == 1
    explainer = sf.Explainer(make_linear_model([3, 1, 1, 1], -2.5))
    assert {reason.features for reason in explainer.reasons([1] * 4)} == {(0,), (1, 2, 3)}
    assert explainer.minimum_reason([1] * 4).features == (0,)


def test_counts_keep_free_features():
    explainer = sf.Explainer(make_linear_model([1, 0, 0, 0, 1], -0.5), domains="boolean")
    counts = [explainer.count(fixed) for fixed in (None, {0: 0}, [0, None, None, None, 0])]
    assert [(count.value, count.total) for count in counts] == [(24, 32), (8, 16), (0, 8)]
    assert (
        sf.Explainer(make_linear_model([1, *[0] * 60, 1], -0.5), domains="boolean").count().value
        == 3 * 2**60
    )


def test_results_are_deterministic():
    model = make_linear_model([1, 1], -7, DIGITS)
    explainers = [sf.Explainer(model, DIGITS)] * 2 + [sf.Explainer(model, DIGITS[::-1])]
    assert len({tuple(e.minimum_change([3, 3]).instance) for e in explainers}) == 1


def test_missing_values_in_a_tree():
    data = make_column([0, 1, np.nan, np.nan])
    model = DecisionTreeClassifier().fit(data, [0, 0, 1, 1])
    assert sf.Explainer(model, data).minimum_change([1]).status == "impossible"
    explainer = sf.Explainer(model, data, domains={0: [0, 1, np.nan]})
    assert np.isnan(explainer.minimum_change([1]).instance[0])
    for labels, side in [([0, 0, 0, 1, 1], 0), ([0, 0, 1, 1], 1)]:
        data = make_column(range(len(labels)))
        assert_classes(model.fit(data, labels), data, [np.nan], [side])


@pytest.mark.parametrize(
    "model", [DecisionTreeClassifier(), HistGradientBoostingClassifier(max_iter=3)]
)
def test_unseen_category_is_treated_as_missing(model):
    model = set_categorical_features(model, [0])
    data = make_column([10, 20, 30, 40], 30)
    explainer = sf.Explainer(model.fit(data, np.repeat([1, 0, 1, 0], 30)), data)
    for value in (10, 20, 25, np.nan):
        change = explainer.minimum_change([value])
        assert model.predict([[value], change.instance]).tolist() == [
            change.label,
            change.new_label,
        ]


def test_ties_follow_each_library():
    data = make_column([-1, 0, 1])
    assert sf.Explainer(SVC(kernel="linear").fit([[-1], [1]], [0, 1]), data).minimum_change(
        [-1]
    ).instance == [0]
    boosting = GradientBoostingClassifier(n_estimators=1).fit([[-1], [1]], [0, 1])
    boosting.estimators_[0, 0].tree_.value[2] = 0
    assert get_changed_value(boosting, data, -1) == 1
    mlp = MLPClassifier(1, max_iter=1).fit(data, [0, 0, 1])
    mlp.intercepts_ = [np.zeros(1), np.zeros(1)]
    for weight, status in [(1, "optimal"), (1e-16, "impossible"), (1e-15, "optimal")]:
        mlp.coefs_ = [np.ones((1, 1)), np.full((1, 1), float(weight))]
        assert sf.Explainer(mlp, data).minimum_change([0]).status == status


def test_histogram_boosting_compares_in_float64():
    data = make_column([0.2, 0.4], 30)
    model = HistGradientBoostingClassifier(max_iter=2).fit(data, np.repeat([0, 1], 30))
    assert get_last_value_below_threshold(model, data) == 0.30000000000000004


def test_lightgbm_around_zero():
    labels, tiny = np.repeat([0, 1], 20), 1.0000000180025095e-35
    probes = [-2e-35, -tiny, -1e-36, 0, 1e-36, tiny, 1e-34, np.nan, 1.5000000000000002, 1.6]
    for values in ([-1, 0], [-2, -1], [1, 2]):
        data = make_column(values, 20)
        assert_classes(lightgbm(n_estimators=2).fit(data, labels), data, probes)
    data = make_column([1, 2, 0], [40, 20, 20])
    model = lightgbm(n_estimators=2, zero_as_missing=True).fit(data, np.repeat([0, 1], 40))
    assert_classes(model, data, [0, 1e-36, np.nan, 1e-34], [1, 1, 1, 0])


def test_lightgbm_truncates_categories():
    data = make_column(range(4), 30)
    model = lightgbm(n_estimators=2, min_data_per_group=1, max_cat_to_onehot=1)
    model.fit(data, np.repeat([1, 0, 1, 0], 30), categorical_feature=[0])
    values = make_column([2.9, -0.5, 1.9, 9, -1, np.nan])
    classifier = sf.Explainer(model, np.vstack([data, values])).classifier
    labels = classifier.space.labels[0]
    result = classifier.core.compute_scores(make_column(range(len(labels))))[0][:, 0] > 0
    assert len(labels) == 10 and result.tolist() == model.predict(make_column(labels)).tolist()


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    ("handling", "label"), [("ignore", 0), ("infrequent_if_exist", 1), ("warn", 1)]
)
def test_unknown_categories_as_the_encoder_takes_them(handling, label):
    data = pd.DataFrame({"c": list("aaaaabbbbbcd")})
    model = make_linear_model(
        [0, 0, 2], -1, data, [OneHotEncoder(handle_unknown=handling, min_frequency=2)]
    )
    change = sf.Explainer(model, data).minimum_change(["z"])
    assert (change.label, change.domains) == (label, {"c": list("abcdz")})
    assert model.predict(pd.DataFrame({"c": change.instance})) != label


@pytest.mark.parametrize("fitted", [np.float32, np.float64])
@pytest.mark.parametrize("held", [np.float32, np.float64])
@pytest.mark.parametrize("last", [DecisionTreeClassifier(random_state=0), LogisticRegression()])
def test_change_flips_in_the_dtype_of_the_row(last, held, fitted):
    data = np.random.default_rng(0).normal(5, 1, (60, 2)).astype(fitted)
    model = make_pipeline(StandardScaler(), last).fit(data, data.sum(axis=1) > 10)
    explainer = sf.Explainer(model, data)
    for row in data[:6].astype(held):
        instance = explainer.minimum_change(row).instance
        assert instance.dtype == held
        assert model.predict(instance[None]) != model.predict(row[None])
