"""Domains cover what the model knows, record their origin, and hide ignored columns."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.importers.dispatch import import_model
from sufficit.importers.tabular.rows import read_row
from sufficit.models.features import FULL_PRECISION, DomainOrigin

WINE, WINE_CLASSES = load_wine(return_X_y=True, as_frame=True)


def make_xgboost(**options):
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, n_jobs=1, **options)


def make_lightgbm(**options):
    lightgbm = pytest.importorskip("lightgbm")
    return lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1, **options)


def make_linear():
    return LogisticRegression(solver="newton-cholesky")


def make_scaled(scaler):
    return lambda: make_pipeline(scaler, LogisticRegression())


MODELS = {
    "forest": lambda: RandomForestClassifier(5, random_state=0),
    "scaled extra trees": lambda: make_pipeline(
        preprocessing.StandardScaler(), ExtraTreesClassifier(3, random_state=0)
    ),
    "xgboost": make_xgboost,
    "lightgbm": make_lightgbm,
    "min-max": make_scaled(preprocessing.MinMaxScaler(clip=True)),
    "standard": make_scaled(preprocessing.StandardScaler()),
    "bins": make_scaled(preprocessing.KBinsDiscretizer(3, strategy="uniform")),
}


@pytest.mark.parametrize("name", MODELS)
def test_few_rows_are_widened_and_training_data_is_not(name):
    model = MODELS[name]().fit(WINE, WINE_CLASSES)
    space = import_model(model, WINE).space
    assert np.array_equal([space.domain.low, space.domain.high], [WINE.min(), WINE.max()])
    assert space.describe_origins() == "from the data"
    explainer = sf.Explainer(model, WINE[:5])
    assert explainer.space.describe_origins() == "from the data and the fitted model"
    assert explainer.minimum_change(WINE[:1]).status == "optimal"
    if name in ("min-max", "bins"):
        assert explainer.space.domain.low == pytest.approx(WINE.min(), abs=0.01)


@pytest.mark.parametrize("is_member", [False, True])
def test_widened_domain_reaches_every_leaf(is_member):
    members = [("tree", DecisionTreeClassifier(random_state=0)), ("linear", make_linear())]
    vote = VotingClassifier(members, voting="soft").fit(WINE, WINE_CLASSES == 1)
    model = vote.estimators_[0]
    space = import_model(vote if is_member else model, WINE[:1], {"ash": (2.0, 3.0)}).space
    for feature, threshold in zip(model.tree_.feature, model.tree_.threshold, strict=True):
        if feature >= 0 and WINE.columns[feature] != "ash":
            low, high = np.float32(space.describe_domain(feature))
            assert low <= threshold < high
    assert space.describe_domain(2) == (2, 3)


@pytest.mark.parametrize(
    "make_model",
    [
        make_xgboost,
        make_lightgbm,
        lambda: make_pipeline(
            SimpleImputer(strategy="constant", fill_value=-999),
            preprocessing.MinMaxScaler(),
            DecisionTreeClassifier(),
        ),
    ],
)
def test_split_on_missing_does_not_widen_the_range(make_model):
    data = np.append(np.arange(10.0, 50), [np.nan] * 40)[:, None]
    model = make_model().fit(data, np.isnan(data[:, 0]))
    assert import_model(model, data).space.describe_domain(0) == (10, 49)


def test_split_on_a_sentinel_inside_the_range_does_not_widen_it():
    data = np.append(np.arange(-9.0, 10), [0] * 10).repeat(4)[:, None]
    model = make_xgboost(missing=0).fit(data, data[:, 0] == 0)
    assert import_model(model, data).space.describe_domain(0) == (-9, 9)


def test_boolean_default_is_known_only_if_declared_or_shown():
    real = DecisionTreeClassifier(max_depth=2).fit(WINE, WINE_CLASSES)
    with pytest.raises(sf.InputError, match=r"check_monotone needs.*'alcohol'.*data=.*domains="):
        import_model(real).space.check_domains_known("check_monotone")
    assert import_model(real, domains="boolean").space.get_origin(0) == DomainOrigin.DECLARED
    bits = WINE.median() < WINE
    for name in "forest", "xgboost", "lightgbm", "standard":
        space = import_model(MODELS[name]().fit(bits, WINE_CLASSES)).space
        assert space.is_boolean and space.describe_origins() == "from the fitted model"
    assert import_model(sf.Perceptron([1], 0)).space.describe_origins() == ""


@pytest.mark.parametrize("make_model", [DecisionTreeClassifier, make_xgboost, make_lightgbm])
@pytest.mark.parametrize("values", [np.linspace(0, 1, 11), [0, 0.5, 1]])
def test_thresholds_between_zero_and_one_do_not_show_boolean_features(make_model, values):
    data = np.repeat(list(product(values, repeat=2)), 30, axis=0)
    model = make_model().fit(data, (np.abs(data - 0.5) < 0.25).all(axis=1))
    with pytest.raises(sf.InputError, match="check_independent needs the domain"):
        sf.Explainer(model).check_independent([1])


def test_decimals_and_continuous_columns():
    data = pd.DataFrame(
        {
            "count": np.arange(100),
            "whole": np.arange(100.0),
            "cents": np.append(np.arange(99) / 10, 166344.07),
            "single": (np.arange(100) / 1000).astype(np.float32),
            "full": np.random.default_rng(0).random(100) * 1e5,
        }
    )
    space = import_model(sf.Perceptron([1] * 5, 0), data).space
    assert space.decimals.tolist() == [0, 0, 2, 3, FULL_PRECISION]
    assert space.continuous.integral.tolist() == [True, False, False, False, False]
    declared = import_model(sf.Perceptron([1] * 5, 0), data, {"whole": (0, 9)}).space
    assert declared.continuous is declared


@pytest.mark.parametrize(
    ("sentinel", "make_model"),
    [
        (-9999, lambda: make_xgboost(missing=-9999)),
        (0, lambda: make_lightgbm(zero_as_missing=True, min_child_samples=5)),
        (
            999,
            lambda: make_pipeline(
                SimpleImputer(missing_values=999, add_indicator=True), DecisionTreeClassifier()
            ),
        ),
    ],
)
@pytest.mark.parametrize("dtype", [int, float])
def test_sentinel_is_a_missing_value(sentinel, make_model, dtype):
    data = np.array([[sentinel], [300], [500], [700]] * 20, dtype)
    model = make_model().fit(data, data[:, 0] != sentinel)
    explainer = sf.Explainer(model, data)
    change = explainer.minimum_change(data[0])
    assert 300 <= change.instance[0] <= 700 and change.domains == {0: (300, 700)}
    assert explainer.count(target=False).total == 402
    row = read_row(explainer.space, data[1])
    assert row.restore(np.array([np.nan])).tolist() == [sentinel]


@pytest.mark.parametrize("step", [1, 0.25])
@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_xgboost(missing=-1),
        lambda: make_pipeline(
            SimpleImputer(missing_values=-1, add_indicator=True), LogisticRegression()
        ),
    ],
)
def test_change_avoids_a_sentinel_inside_the_range(make_model, step):
    data = np.append(np.arange(-20, 30, step), [-1] * 40).repeat(4)[:, None]
    model = make_model().fit(data, (data[:, 0] == -1) | (data[:, 0] > 20))
    explainer = sf.Explainer(model, data)
    change = explainer.minimum_change([2.0])
    assert change.status == "optimal" and change.instance[0] > 15
    assert explainer.minimum_change([2.0], decrease_only=[0]).status == "impossible"
    assert not explainer.check_reason([2.0], [], radius=4)


def test_change_domain_has_missing_values_only_if_declared():
    data = pd.DataFrame({"age": [1.5, np.nan, 3], "city": ["a", np.nan, "b"]})
    steps = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["city"]), remainder=SimpleImputer()
    )
    model = make_pipeline(steps, LogisticRegression()).fit(data, [0, 1, 0])
    declared = {"age": [(0.0, 5.0), np.nan], "city": ["a", "b", np.nan]}
    for domains, index, expected in (None, 0, False), (None, 1, True), (declared, 0, True):
        space = import_model(model, data, domains).space
        region = space.get_change_domain(read_row(space, data.iloc[index]).point)
        assert (region.missing[0], region.high[1]) == (expected, 1 + expected)


def test_ignored_columns_are_redacted():
    data = pd.DataFrame(
        {"name": ["Ann", "Bob", "Cem"], "phone": [5551, 5552, 5553], "x": [0, 1, 2]}
    )
    steps = make_column_transformer(("passthrough", ["x"]))
    space = import_model(
        make_pipeline(steps, LogisticRegression()).fit(data, [0, 0, 1]), data
    ).space
    assert space.reported_features.tolist() == [2]
    assert b"Ann" not in pickle.dumps(space.redacted) and space.redacted.domain.high[1] == 0
    assert space.to_row(space.domain.high) == {"name": "", "phone": 0, "x": 2}
    row = read_row(space, {"name": "Dee", "phone": None, "x": 0})
    assert row.space is space
    assert row.restore(space.domain.high) == {"name": "Dee", "phone": None, "x": 2}
