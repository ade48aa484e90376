"""On a small mixed domain, every answer equals brute force through the user's own predict."""

from itertools import product

import numpy as np
import pytest
from helpers import agreement
from sklearn import ensemble, linear_model, neural_network, tree
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import sufficit as sf

# The number -1 stands for a missing value in the last feature.
ROWS = list(product(["a", "b", "c"], [0, 1], range(4), [10, 20, 40], [-1, 0, 1]))
ESTIMATORS = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=5, random_state=0),
    "tied forest": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(3, max_depth=3, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5),
    "xgboost": lambda: pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1),
    "logistic": linear_model.LogisticRegression,
    "mlp": lambda: neural_network.MLPClassifier(4, solver="lbfgs", max_iter=20, random_state=0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("solver", ["auto", "search", "highs", "sat"])
@pytest.mark.parametrize(
    ("name", "classes"), list(zip(ESTIMATORS, [3, 2, 3, 2, 3, 3, 2], strict=True))
)
def test_pipelines_agree_with_brute_force(name, classes, solver):
    rng, data = np.random.default_rng(classes), np.array(ROWS, object)
    effects = [{value: rng.normal() for value in dict.fromkeys(column)} for column in data.T]
    score = np.array([sum(map(dict.get, effects, row, strict=True)) for row in ROWS]) + rng.normal(
        0, 0.3, len(ROWS)
    )
    steps = make_column_transformer(
        (pre.OneHotEncoder(drop="first", sparse_output=False), [0, 3]),
        (make_pipeline(SimpleImputer(missing_values=-1), pre.StandardScaler()), [2, 4]),
        remainder="passthrough",
    )
    model = make_pipeline(steps, ESTIMATORS[name]())
    model.fit(data, score.argsort().argsort() * classes // len(ROWS))
    table = dict(zip(ROWS, model.predict(data).tolist(), strict=True))
    explainer, x = (
        sf.Explainer(model, data, domains={4: [-1, 0, 1]}, solver=solver),
        ROWS[rng.integers(len(ROWS))],
    )
    agreement.assert_agrees(explainer, table, x, enumerate_all=solver == "auto")
    agreement.assert_constrained_changes_agree(explainer, table, x)


@pytest.mark.parametrize("solver", ["auto", "direct", "search", "highs"])
def test_linear_model_explains_a_row_with_a_missing_value(solver):
    data = np.array([[0, 0], [4, 1], [2, 1], [np.nan, 0]])
    model = make_pipeline(SimpleImputer(), linear_model.LogisticRegression()).fit(data, [0, 1] * 2)
    model[-1].coef_[:], model[-1].intercept_[:] = [1, 0.5], -3.25
    explainer, x = sf.Explainer(model, data, solver=solver), [np.nan, 0]
    assert explainer.minimum_change(x).instance == [4, 0]
    assert not explainer.has_change(x, 0)
    assert explainer.minimum_reason(x).features == (0,)
    assert explainer.check_robust(x, 1)


@pytest.mark.parametrize("solver", ["auto", "search", "highs", "sat"])
@pytest.mark.parametrize("estimator", [linear_model.Perceptron, tree.DecisionTreeClassifier])
def test_no_value_falls_between_the_cells_of_a_float32_feature(estimator, solver):
    data = np.array(list(product([0.25, 4.5], repeat=2)), np.float32)
    model = make_pipeline(pre.Binarizer(threshold=1), estimator()).fit(data, [0, 0, 0, 1])
    explainer, x = sf.Explainer(model, data, solver=solver), np.float32([0.5, 4.5])
    (condition,) = explainer.minimal_reason(x).conditions
    assert (condition.low, condition.high) == (0.25, 1)
    change, step = explainer.minimum_change(x), np.spacing(np.float32(1)).item()
    assert change.instance.tolist() == [np.float32(1.01), 4.5] and change.closest
    assert explainer.check_robust(x, 0.5 + 0.9 * step)
    assert explainer.check_robust(x, 0.5 + step).counterexample[0] == 1 + step
    result = explainer.safe_radius(x)
    assert result.radius < 0.5 + step <= result.upper_bound
