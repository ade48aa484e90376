"""What cannot be encoded exactly is refused by name, and never approximated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    AdaBoostRegressor,
    BaggingClassifier,
    GradientBoostingClassifier,
    StackingClassifier,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
)
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = np.random.default_rng(0).normal(size=(60, 2))
LABELS = (ROWS > 0).sum(axis=1)


class NegatedInputTree(DecisionTreeClassifier):
    def predict(self, X):
        return super().predict(-X)


class NegatedDecisionFunction(LogisticRegression):
    def decision_function(self, X):
        return -super().decision_function(X)


class InvertedForwardPass(MLPClassifier):
    def _forward_pass_fast(self, X, check_input=True):
        return 1 - super()._forward_pass_fast(X, check_input)


class BiasedPredictPipeline(Pipeline):
    def predict(self, X):
        return (self.predict_proba(X) + np.array([1e-4, 0, 0])).argmax(axis=1)


class DoublingPipeline(Pipeline):
    def transform(self, X):
        return super().transform(X) * 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            VotingRegressor(
                [("a", MLPRegressor(hidden_layer_sizes=2, activation="tanh", max_iter=1))]
            ),
            "tanh.*relu",
        ),
        (SVC(), "rbf.*LinearSVC"),
        (SVC(kernel="linear"), "one-against-one"),
        (AdaBoostRegressor(n_estimators=2), "sklearn.AdaBoostRegressor is not supported.*forests"),
        (CalibratedClassifierCV(LogisticRegression(), cv=2), "more than two classes"),
        (VotingClassifier([("a", LogisticRegression())]), "more than two classes"),
        (VotingClassifier([("a", NegatedInputTree())], voting="soft"), "its own predict"),
        (BaggingClassifier(NegatedInputTree(), 2), "its own predict"),
        (StackingClassifier([("a", SVC(kernel="poly"))], cv=2), "poly"),
        (TransformedTargetRegressor(func=np.sqrt, inverse_func=np.square), "inverse_func=square"),
        (GaussianNB(), "sklearn.GaussianNB is not supported"),
        (KMeans(2), "KMeans is not supported"),
        (GradientBoostingClassifier(n_estimators=1, init=LogisticRegression()), "init="),
        (make_pipeline(FunctionTransformer(np.tanh), SVC(kernel="poly")), "poly"),
        (
            make_pipeline(FunctionTransformer(np.sin), LogisticRegression()),
            r"FunctionTransformer\(sin\)",
        ),
        (make_pipeline(Normalizer(), LogisticRegression()), "Normalizer"),
        (make_pipeline(PCA(), DecisionTreeClassifier()), "DecisionTreeClassifier after PCA"),
        (make_pipeline(PCA(), Binarizer(), LogisticRegression()), "Binarizer after PCA"),
        (NegatedInputTree(), "NegatedInputTree is not supported"),
        (NegatedDecisionFunction(), "its own decision_function"),
        (InvertedForwardPass(2, max_iter=1), "does not predict as its parameters say"),
        (
            BiasedPredictPipeline([("last", LogisticRegression())]),
            "BiasedPredictPipeline.*its own predict",
        ),
        (
            make_pipeline(DoublingPipeline([("scale", StandardScaler())]), LogisticRegression()),
            "Doubling",
        ),
    ],
)
def test_inexact_models(model, message):
    with pytest.raises(sf.UnsupportedError, match=message):
        sf.Explainer(model.fit(ROWS, LABELS), ROWS)


@pytest.mark.parametrize(
    "model", [DecisionTreeClassifier(), RidgeClassifier(), MLPClassifier(2, max_iter=1)]
)
def test_several_targets(model):
    with pytest.raises(sf.UnsupportedError, match="several targets"):
        sf.Explainer(model.fit(ROWS, 1 * (ROWS > 0)), ROWS)


def test_inexact_boosters():
    xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
    small = {"n_estimators": 1, "n_jobs": 1}
    quiet = small | {"verbose": -1}
    for model, message in [
        (xgboost.XGBClassifier(booster="gblinear", **small), "gblinear"),
        (xgboost.XGBClassifier(multi_strategy="multi_output_tree", **small), "multi_output_tree"),
        (lightgbm.LGBMClassifier(pred_early_stop=True, **quiet), "pred_early_stop"),
        (lightgbm.LGBMClassifier(linear_tree=True, **quiet), "linear_tree"),
        (lightgbm.LGBMClassifier(objective="multiclassova", **quiet), "multiclassova"),
    ]:
        with pytest.raises(sf.InputError, match="not fitted"):
            sf.Explainer(model, ROWS)
        with pytest.raises(sf.UnsupportedError, match=message):
            sf.Explainer(model.fit(ROWS, LABELS), ROWS)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        make_pipeline(StandardScaler(), DecisionTreeClassifier()),
        make_pipeline(StandardScaler(), DecisionTreeClassifier().fit(ROWS, LABELS)),
        GridSearchCV(LogisticRegression(), {"C": [1]}),
    ],
)
def test_unfitted_models(model):
    with pytest.raises(sf.InputError, match="not fitted"):
        sf.Explainer(model, ROWS)


def test_non_models_are_rejected():
    with pytest.raises(sf.UnsupportedError, match="cannot import a function"):
        sf.Explainer(lambda row: 0)
    model = LogisticRegression().fit(ROWS, LABELS)
    model.coef_[0, 0] = np.nan
    with pytest.raises(sf.InputError, match="NaN or infinite weights"):
        sf.Explainer(model, ROWS)


def test_values_rejected_by_predict_are_named():
    explainer = sf.Explainer(LogisticRegression().fit(ROWS, LABELS), ROWS)
    with pytest.raises(sf.InputError, match="feature 1 has missing values"):
        explainer.predict([0, np.nan])
    data = pd.DataFrame({"c": list("abab")})
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(data, [0, 1, 0, 1])
    explainer = sf.Explainer(model, pd.DataFrame({"c": list("az")}))
    assert explainer.space.describe_domain(0) == ["a", "b"]
    with pytest.raises(sf.InputError, match="'c' has the unknown category 'z'"):
        explainer.predict(["z"])
    with pytest.raises(sf.InputError, match="'c' has missing values"):
        explainer.predict([None])


@pytest.mark.parametrize("label", [0, 1, "only"])
@pytest.mark.parametrize("model", [DecisionTreeClassifier(), MLPClassifier(2, max_iter=1)])
def test_single_class_model_is_constant(model, label):
    change = sf.Explainer(model.fit(ROWS, [label] * len(ROWS)), ROWS).minimum_change(ROWS[0])
    assert (change.status, change.label) == ("impossible", label)


@pytest.mark.parametrize("name", ["xgboost.XGBClassifier", "lightgbm.LGBMClassifier"])
def test_booster_subclass_with_own_predict_is_rejected(name):
    library, kind = name.split(".")

    class LowThreshold(getattr(pytest.importorskip(library), kind)):
        def predict(self, X):
            return 1 * (self.predict_proba(X)[:, 1] > 0.499)

    with pytest.raises(sf.UnsupportedError, match="its own predict"):
        sf.Explainer(LowThreshold(n_estimators=2).fit(ROWS, 1 * (LABELS > 0)), ROWS)


def test_subclass_that_overrides_only_training_is_accepted():
    class Reweighted(DecisionTreeClassifier):
        def fit(self, X, y):
            return super().fit(X, y, sample_weight=1 + y)

    model = Reweighted().fit(ROWS, LABELS)
    assert sf.Explainer(model, ROWS).predict(ROWS[0]) == model.predict(ROWS[:1])[0]


def test_import_compares_probabilities_with_the_model(monkeypatch):
    model, predict_proba = (
        LogisticRegression().fit(ROWS, LABELS > 0),
        LogisticRegression.predict_proba,
    )
    monkeypatch.setattr(LogisticRegression, "predict_proba", lambda *a: predict_proba(*a) + 1e-6)
    with pytest.raises(sf.UnsupportedError, match="does not predict as its parameters say"):
        sf.Explainer(model, ROWS)


def test_import_compares_classes_near_the_boundary(monkeypatch):
    model = RidgeClassifier().fit(ROWS, LABELS > 0)
    monkeypatch.setattr(
        RidgeClassifier, "predict", lambda self, X: self.decision_function(X) > 0.01
    )
    with pytest.raises(sf.UnsupportedError, match="does not predict as its parameters say"):
        sf.Explainer(model, ROWS)
