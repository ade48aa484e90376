"""Fitted estimators of every supported kind on a small finite table, with all of its rows.

`make_estimator_case(name, seed)` returns the model and its own predictions, as a brute-force
reference. `NAMES` lists the kinds.
"""

import warnings
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, naive_bayes, preprocessing, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

ROWS = pd.DataFrame(
    list(product(range(5), range(4), "uvw", range(2), "pqr")), columns=["a", "b", "c", "d", "e"]
)
CATEGORICAL = ["c", "e"]


class EstimatorCase(NamedTuple):
    model: Any
    rows: pd.DataFrame
    """Every row of the domain."""
    outputs: np.ndarray
    """The class, or a regressor's prediction, of each row."""
    probabilities: np.ndarray | None
    """Of the second of two classes."""


def encode(estimator, encoder=preprocessing.OneHotEncoder):
    step = make_column_transformer((encoder(), CATEGORICAL), remainder="passthrough")
    return make_pipeline(step, estimator)


def make_booster(name, **options):
    library, class_name = name.split(".")
    defaults = {
        "xgboost": {"n_estimators": 5, "max_depth": 3, "n_jobs": 1},
        "lightgbm": {"n_estimators": 5, "num_leaves": 6, "n_jobs": 1, "verbose": -1},
        "catboost": {"iterations": 12, "depth": 3, "learning_rate": 0.4, "thread_count": 1}
        | {"verbose": 0, "allow_writing_files": False, "cat_features": CATEGORICAL},
        "interpret": {"outer_bags": 1, "max_rounds": 40, "interactions": 2, "n_jobs": 1}
        | {"learning_rate": 0.2, "smoothing_rounds": 0, "interaction_smoothing_rounds": 0},
    }
    module = pytest.importorskip(library + ".glassbox" * (library == "interpret"))
    return getattr(module, class_name)(**defaults[library] | options)


def set_categorical_features(model, features):
    if "categorical_features" not in model.get_params():
        pytest.skip("this scikit-learn release has no categorical splits in this estimator")
    return model.set_params(categorical_features=features)


def make_forest(**options):
    return ensemble.RandomForestClassifier(5, random_state=0, **options)


def make_boosting(**options):
    return ensemble.GradientBoostingClassifier(n_estimators=6, learning_rate=0.5, **options)


def make_mlp(cls=MLPClassifier, **options):
    return cls(hidden_layer_sizes=(4,), solver="lbfgs", max_iter=40, random_state=1, **options)


def calibrate(estimator, method, has_ensemble):
    return CalibratedClassifierCV(encode(estimator), method=method, cv=3, ensemble=has_ensemble)


def combine(cls, *members, **options):
    return encode(cls([(f"m{index}", member) for index, member in enumerate(members)], **options))


def transform_target(regressor, **options):
    return TransformedTargetRegressor(encode(regressor), **options)


class StatsmodelsEstimator:
    """Gives statsmodels' constructors the `fit(table, y)` signature."""

    def __init__(self, name, formula=None, family=None):
        self.name, self.formula, self.family = name, formula, family

    def fit(self, table, y):
        api = pytest.importorskip("statsmodels.api")
        options = {"family": getattr(api.families, self.family)()} if self.family else {}
        cls = getattr(api, self.name)
        return cls.from_formula(self.formula, table.assign(y=y), **options).fit(disp=0)


logistic = linear_model.LogisticRegression
BINARY = {
    "logistic": lambda: encode(logistic()),
    "tree": lambda: encode(tree.DecisionTreeClassifier(max_depth=4, random_state=0)),
    "forest": lambda: encode(make_forest()),
    "mlp": lambda: encode(make_mlp()),
    "exponential loss": lambda: encode(make_boosting(loss="exponential")),
    "modified huber": lambda: encode(linear_model.SGDClassifier("modified_huber", alpha=0.1)),
    "xgboost": lambda: encode(make_booster("xgboost.XGBClassifier")),
    "xgboost logitraw": lambda: encode(
        make_booster("xgboost.XGBClassifier", objective="binary:logitraw")
    ),
    "lightgbm": lambda: encode(make_booster("lightgbm.LGBMClassifier", sigmoid=2.0)),
    "fixed threshold": lambda: FixedThresholdClassifier(encode(make_forest()), threshold=0.2),
    "first class threshold": lambda: FixedThresholdClassifier(
        encode(logistic()), threshold=0.3, pos_label=0
    ),
    "decision threshold": lambda: encode(FixedThresholdClassifier(svm.LinearSVC(), threshold=0.4)),
    "tuned threshold": lambda: TunedThresholdClassifierCV(encode(make_boosting()), cv=2),
    "sigmoid": lambda: calibrate(make_forest(), "sigmoid", False),
    "isotonic": lambda: calibrate(make_boosting(), "isotonic", False),
    "temperature": lambda: calibrate(svm.LinearSVC(), "temperature", False),
    "sigmoid ensemble": lambda: calibrate(make_booster("xgboost.XGBClassifier"), "sigmoid", True),
    "linear sigmoid ensemble": lambda: calibrate(svm.LinearSVC(), "sigmoid", True),
    "isotonic ensemble": lambda: calibrate(make_forest(), "isotonic", True),
    "temperature ensemble": lambda: calibrate(make_forest(), "temperature", True),
    "soft voting": lambda: combine(
        ensemble.VotingClassifier,
        *(logistic(), make_forest(), make_boosting()),
        voting="soft",
        weights=[1, 2, 1],
    ),
    "soft voting mlp": lambda: combine(
        ensemble.VotingClassifier, make_mlp(), make_forest(max_depth=2), voting="soft"
    ),
    "hard voting": lambda: combine(
        ensemble.VotingClassifier, logistic(), make_forest(), make_boosting(), svm.LinearSVC()
    ),
    "bagged trees": lambda: encode(
        ensemble.BaggingClassifier(n_estimators=4, max_features=0.8, bootstrap_features=True)
    ),
    "bagged logistic": lambda: encode(ensemble.BaggingClassifier(logistic(), 3, max_features=0.8)),
    "adaboost": lambda: encode(ensemble.AdaBoostClassifier(n_estimators=8)),
    "stacking": lambda: combine(
        ensemble.StackingClassifier, svm.LinearSVC(), make_boosting(), cv=2, passthrough=True
    ),
    "multinomial bayes": lambda: encode(naive_bayes.MultinomialNB()),
    "complement bayes": lambda: encode(naive_bayes.ComplementNB()),
    "bernoulli bayes": lambda: encode(naive_bayes.BernoulliNB(binarize=0.5)),
    "categorical bayes": lambda: encode(naive_bayes.CategoricalNB(), preprocessing.OrdinalEncoder),
    "isolation forest": lambda: encode(
        ensemble.IsolationForest(n_estimators=5, contamination=0.3, max_features=0.8)
    ),
    "catboost": lambda: make_booster("catboost.CatBoostClassifier", max_ctr_complexity=3),
    "catboost depthwise": lambda: make_booster(
        "catboost.CatBoostClassifier", grow_policy="Depthwise", one_hot_max_size=3
    ),
    "ebm": lambda: make_booster("interpret.ExplainableBoostingClassifier"),
    "statsmodels logit": lambda: StatsmodelsEstimator("Logit", "y ~ a + C(b) + c + d + e"),
}
MULTICLASS = {
    "multiclass temperature": lambda: calibrate(logistic(), "temperature", False),
    "multiclass voting": lambda: combine(
        ensemble.VotingClassifier, make_forest(), make_forest(max_depth=2), voting="soft"
    ),
    "multiclass stacking": lambda: combine(ensemble.StackingClassifier, make_forest(), cv=2),
    "multiclass adaboost": BINARY["adaboost"],
    "multiclass bayes": BINARY["categorical bayes"],
    "multiclass catboost": BINARY["catboost"],
    "multiclass ebm": lambda: make_booster(
        "interpret.ExplainableBoostingClassifier", interactions=0
    ),
}
REGRESSORS = {
    "ridge": lambda: encode(linear_model.Ridge()),
    "poisson": lambda: encode(linear_model.PoissonRegressor(alpha=0.01)),
    "linear svr": lambda: encode(svm.SVR(kernel="linear")),
    "mlp regressor": lambda: encode(make_mlp(MLPRegressor)),
    "tree regressor": lambda: encode(tree.DecisionTreeRegressor(max_depth=4)),
    "forest regressor": lambda: encode(ensemble.RandomForestRegressor(4, max_depth=4)),
    "boosting regressor": lambda: encode(ensemble.GradientBoostingRegressor(n_estimators=5)),
    "histogram gamma": lambda: encode(
        ensemble.HistGradientBoostingRegressor(loss="gamma", max_iter=5)
    ),
    "xgboost regressor": lambda: encode(make_booster("xgboost.XGBRegressor")),
    "xgboost tweedie": lambda: encode(
        make_booster("xgboost.XGBRegressor", objective="reg:tweedie")
    ),
    "lightgbm poisson": lambda: encode(make_booster("lightgbm.LGBMRegressor", objective="poisson")),
    "lightgbm sqrt": lambda: encode(make_booster("lightgbm.LGBMRegressor", reg_sqrt=True)),
    "catboost poisson": lambda: make_booster(
        "catboost.CatBoostRegressor", loss_function="Poisson", learning_rate=0.1
    ),
    "ebm regressor": lambda: make_booster("interpret.ExplainableBoostingRegressor"),
    "log target": lambda: transform_target(
        linear_model.Ridge(), func=np.log1p, inverse_func=np.expm1
    ),
    "scaled target": lambda: transform_target(
        tree.DecisionTreeRegressor(max_depth=4), transformer=preprocessing.StandardScaler()
    ),
    "power target": lambda: transform_target(
        linear_model.Ridge(), transformer=preprocessing.PowerTransformer()
    ),
    "quantile target": lambda: transform_target(
        linear_model.Ridge(),
        transformer=preprocessing.QuantileTransformer(n_quantiles=20, output_distribution="normal"),
    ),
    "voting regressor": lambda: combine(
        ensemble.VotingRegressor, linear_model.Ridge(), tree.DecisionTreeRegressor(max_depth=3)
    ),
    "stacking regressor": lambda: combine(
        ensemble.StackingRegressor, linear_model.PoissonRegressor(), make_mlp(MLPRegressor), cv=2
    ),
    "statsmodels poisson": lambda: StatsmodelsEstimator("GLM", "y ~ a + b + c + d + e", "Poisson"),
}
FACTORIES = BINARY | MULTICLASS | REGRESSORS
NAMES = [name for name in FACTORIES if "catboost" not in name or find_spec("catboost")]
"""CatBoost has no build for every supported Python."""


def make_estimator_case(name, seed=0):
    rng = np.random.default_rng(seed)
    table = ROWS.iloc[rng.integers(len(ROWS), size=400)].reset_index(drop=True)
    signal = 0.6 * table.a - 0.5 * table.b + table.d + 1.5 * ((table.c == "u") ^ (table.e == "q"))
    y = (signal + rng.normal(0, 0.7, len(table))).to_numpy()
    if name in REGRESSORS:
        y = np.exp(y / 3)
    else:
        y = np.digitize(y, np.quantile(y, [0.6] if name in BINARY else [0.33, 0.66]))
    np.random.seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = FACTORIES[name]().fit(table, y)
        outputs, probabilities = np.ravel(model.predict(ROWS)), None
        if name == "statsmodels logit":
            outputs, probabilities = (outputs > 0.5) * 1, outputs
        elif name in BINARY and hasattr(model, "predict_proba"):
            probabilities = model.predict_proba(ROWS)[:, 1]
    return EstimatorCase(model, ROWS, outputs, probabilities)
