"""One-hot columns are one categorical feature, as brute force over the valid rows confirms."""

import pickle
import random
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers.reference_models import make_labels
from helpers.transformer_models import ESTIMATORS
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sufficit as sf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROWS = list(product(["basic", "pro", "pro_plus"], range(4), ["n", "s", "w"]))
SOURCE = pd.DataFrame(ROWS, columns=["plan", "tenure", "home_region"])
TABLE = pd.get_dummies(SOURCE)
STEPS = {
    "plain": list,
    "scaled": lambda: [StandardScaler()],
    "encoded": lambda: [OneHotEncoder(sparse_output=False)],
    "one dropped": lambda: [
        make_column_transformer(("drop", ["plan_pro"]), remainder="passthrough")
    ],
}


def fit_model(table, estimator="linear", steps="plain", seed=0):
    model = make_pipeline(*STEPS[steps](), ESTIMATORS[estimator](seed))
    return model.fit(table, make_labels(random.Random(seed), ROWS, 2))


@pytest.mark.parametrize("options", [{}, {"drop_first": True, "dtype": np.float32}])
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_match_brute_force(estimator, steps, options):
    table = pd.get_dummies(SOURCE, **options)
    model = fit_model(table, estimator, steps, seed=len(steps))
    explainer, classes = sf.Explainer(model, table), model.predict(table)
    assert explainer.space.names == ("tenure", "plan", "home_region")
    count = explainer.count({"plan_pro": 1}, epsilon=0)
    assert (count.value, count.total) == (classes[SOURCE.plan == "pro"].sum(), 12)
    for index in 0, 17, 35:
        sizes = SOURCE.ne(SOURCE.iloc[index]).sum(axis=1)[classes != classes[index]]
        change = explainer.minimum_change(table.iloc[[index]])
        assert change.size == sizes.min() and model.predict(change.instance) != classes[index]
        assert len(change.instance.merge(table)) == 1 and change.instance.dtypes.equals(
            table.dtypes
        )
        features = list(explainer.minimal_reason(table.iloc[index]).features)
        assert np.ptp(classes[SOURCE[features].eq(SOURCE.iloc[index][features]).all(axis=1)]) == 0


def test_groups_of_a_smooth_network():
    model = fit_model(TABLE, "mlp").set_params(mlpclassifier__activation="tanh")
    classes = model.fit(TABLE, SOURCE.tenure + 3 * (SOURCE.plan == "pro") > 3).predict(TABLE)
    explainer = sf.Explainer(model, TABLE)
    sizes = SOURCE.ne(SOURCE.iloc[0]).sum(axis=1)[classes != classes[0]]
    change = explainer.minimum_change(TABLE[:1])
    assert change.size == sizes.min() and len(change.instance.merge(TABLE)) == 1


def test_labels_members_and_domains():
    model = fit_model(TABLE)
    explainer = sf.Explainer(model, TABLE, domains={"plan": ["pro", "basic"], "home_region_w": [0]})
    change = explainer.minimum_change(TABLE.iloc[0], frozen=["plan_pro"])
    assert "plan" not in change.features
    assert change.domains == {"tenure": (0, 3), "plan": ["basic", "pro"], "home_region": ["n", "s"]}
    assert pickle.loads(pickle.dumps(explainer)).count({"plan": "pro"}).total == 8
    assert explainer.count({"plan_basic": 0}).total == 8
    assert sf.Explainer(model, TABLE, groups=None).space.names == tuple(TABLE)
    assert sf.Explainer(model, TABLE[:1]).space.describe_domain(1) == ["basic", "pro", "pro_plus"]


def test_row_without_a_set_column_widens_its_group():
    change = sf.Explainer(fit_model(TABLE), TABLE).minimum_change(
        TABLE[:1].assign(plan_basic=False)
    )
    assert change.domains["plan"] == ["basic", "pro", "pro_plus", "(none)"]


def test_columns_that_are_set_together_are_no_group():
    table = pd.DataFrame(product([0, 1], repeat=2), columns=["has_car", "has_job"])
    assert sf.Explainer(sf.Perceptron([1, 1], -2), table).space.names == ("has_car", "has_job")


def test_declared_group_of_a_native_model():
    explainer = sf.Explainer(sf.Perceptron([1, 2, 3, 1], -4), groups={"colour": [0, 1, 2]})
    assert explainer.minimum_change([1, 0, 0, 1]).instance == [0, 0, 1, 1]
    assert (explainer.count().value, explainer.count().total) == (1, 6)


def test_queries_without_a_row_return_the_models_columns():
    model, other = fit_model(TABLE), fit_model(TABLE, "forest", seed=1)
    explainer = sf.Explainer(model, TABLE)
    pair = pd.DataFrame(explainer.check_independent("plan").counterexample)
    assert np.ptp(model.predict(pair)) == 1
    row = pd.DataFrame([explainer.check_equivalent(other).counterexample])
    assert (
        model.predict(row) != other.predict(row) and row.filter(like="plan_").to_numpy().sum() == 1
    )
    assert explainer.explain_all(TABLE[:2], n_jobs=1, progress=False).status.eq("optimal").all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "yes"}, "groups must be"),
        ({"groups": {"g": ["plan_pro", "home_region_n"]}}, "not one-hot: 4 rows"),
        ({"groups": {"g": ["plan_pro", "tenure"]}}, "'tenure'.*other than 0 and 1"),
        ({"groups": {"g": ["plan_pro"], "h": ["plan_pro"]}}, "more than one"),
        ({"groups": {"tenure": ["plan_pro"]}}, "a name that no column has"),
        ({"domains": {"plan": ["gold"]}}, "must list some of 'basic'"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(fit_model(TABLE), TABLE, **options)


def test_invalid_rows_are_named():
    explainer = sf.Explainer(fit_model(TABLE), TABLE)
    with pytest.raises(
        sf.InputError, match=r"'plan' needs at most one 1.*'plan_basic', 'plan_pro'"
    ):
        explainer.predict(TABLE[:1].assign(plan_pro=True))
    with pytest.raises(sf.InputError, match="zeros leave"):
        explainer.count({"plan_basic": 0})
