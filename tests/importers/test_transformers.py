"""Each transformer agrees with brute force through the Pipeline's own `predict`, or is refused."""

import numpy as np
import pandas as pd
import pytest
from helpers.transformer_models import STEPS, fit_transformer_model
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.importers.tabular.probes import ColumnReader
from sufficit.importers.transformers.tracer import TRANSFORMERS

pytestmark = pytest.mark.filterwarnings("ignore")
INCOMES = np.random.default_rng(0).lognormal(3, 1, (300, 2))
APPROVED = np.log(INCOMES).sum(axis=1) + np.random.default_rng(1).normal(0, 0.5, 300) > 6
CONTINUOUS_STEPS = {
    "log1p": lambda: pre.FunctionTransformer(np.log1p),
    "reciprocal": lambda: pre.FunctionTransformer(lambda x: 5 / x),
    "even": lambda: pre.FunctionTransformer(lambda x: np.abs(x - 20)),
    "yeo-johnson": pre.PowerTransformer,
    "quantile": lambda: pre.QuantileTransformer(n_quantiles=50),
    "normal quantile": lambda: pre.QuantileTransformer(
        n_quantiles=50, output_distribution="normal"
    ),
    "spline": lambda: pre.SplineTransformer(3, knots="quantile"),
    "linear spline": lambda: pre.SplineTransformer(
        2, 2, knots=[[10, 10], [50, 50]], extrapolation="linear"
    ),
}


def assert_matches_brute_force(model, data):
    """`data` must have every row of the domain."""
    explainer, classes = sf.Explainer(model, data), model.predict(data)
    count = explainer.count(epsilon=0)
    assert (count.value, count.total) == (classes.sum(), len(data))
    for index in 5, len(data) - 7:
        sizes = (data != data.iloc[index]).sum(axis=1)[classes != classes[index]]
        change = explainer.minimum_change(data.iloc[[index]])
        assert change.size == (sizes.min() if len(sizes) else None)
        assert not len(sizes) or model.predict(change.instance) != classes[index]


@pytest.mark.parametrize("estimator", ["forest", "linear"])
@pytest.mark.parametrize("step", STEPS)
def test_finite_domain_matches_brute_force(step, estimator):
    assert_matches_brute_force(*fit_transformer_model(step, estimator, seed=3))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("step", CONTINUOUS_STEPS)
def test_thresholds_are_translated_to_the_last_float(step, dtype):
    data = INCOMES.astype(dtype)
    tree = DecisionTreeClassifier(max_depth=4, random_state=0)
    model = make_pipeline(CONTINUOUS_STEPS[step](), tree).fit(data, APPROVED)
    classifier = sf.Explainer(model, data).classifier
    cells, domain = classifier.core.cells, classifier.space.domain
    feasible, low, high = cells.clip(domain)
    bounds = [
        np.append(low[mask], high[mask])
        for f in (0, 1)
        for mask in [feasible & (cells.feature == f)]
    ]
    points = np.vstack([data, np.reshape(np.meshgrid(*bounds), (2, -1)).T])
    actual = classifier.core.compute_scores(points)[0][:, 0] > 0
    assert np.array_equal(actual, model.predict(points.astype(dtype)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("step", CONTINUOUS_STEPS)
def test_linearization_error_is_within_the_tolerance(step, dtype):
    data = (INCOMES * 10 + 1).astype(dtype)
    model = make_pipeline(CONTINUOUS_STEPS[step](), LogisticRegression()).fit(data, APPROVED)
    if (step, dtype) == ("normal quantile", np.float32):
        with pytest.raises(sf.UnsupportedError, match="as float64"):
            sf.Explainer(model, data)
        return
    explainer = sf.Explainer(model, data)
    samples = np.random.default_rng(0).uniform(data.min(0), data.max(0), (2000, 2)).astype(dtype)
    rows, classifier = np.vstack([data, samples]), explainer.classifier
    expected = model.decision_function(rows)
    error = np.abs(classifier.core.compute_scores(rows.astype(float))[0][:, 0] - expected)
    assert error.max() <= classifier.rounding_tolerance < 1e-3 * np.ptp(expected)
    change = explainer.minimum_change(data[0])
    assert change.status == "optimal" and model.predict(change.instance[None]) != model.predict(
        data[:1]
    )


def test_mlp_after_log_has_the_minimum_change_of_a_dense_grid():
    mlp = MLPClassifier((6,), solver="lbfgs", max_iter=40, random_state=0)
    model = make_pipeline(pre.FunctionTransformer(np.log), pre.StandardScaler(), mlp)
    explainer = sf.Explainer(model.fit(INCOMES, APPROVED), INCOMES)
    grid = np.geomspace(INCOMES.min(0), INCOMES.max(0), 500)
    for row in INCOMES[:5]:
        moved = np.vstack([np.where(mask, grid, row) for mask in np.eye(2, dtype=bool)])
        expected_size = 1 if (model.predict(moved) != model.predict([row])).any() else 2
        change = explainer.minimum_change(row)
        assert (change.status, change.size) == ("optimal", expected_size)


def test_imbalanced_learn_samplers_are_skipped():
    pipeline = pytest.importorskip("imblearn.pipeline")
    from imblearn.over_sampling import RandomOverSampler

    base, data = fit_transformer_model("log1p", "forest", seed=3)
    model = pipeline.make_pipeline(RandomOverSampler(random_state=0), base[0], base[1])
    assert_matches_brute_force(model.fit(data, base.predict(data)), data)


class ShiftingSelector(SelectKBest):
    def transform(self, X):
        return super().transform(X) + 1e-9


class NegatingSelector(SelectKBest):
    def _transform(self, X):
        return -super()._transform(X)


class Capper(pre.FunctionTransformer):
    def transform(self, X):
        return np.minimum(X, 30.0)


@pytest.mark.parametrize(
    ("make_steps", "message"),
    [
        (lambda: [ShiftingSelector(k=1)], "ShiftingSelector.*its own transform"),
        (lambda: [NegatingSelector(k=1)], "its own _transform"),
        (lambda: [pre.Normalizer()], "sklearn.Normalizer.*no rule"),
        (lambda: [pre.FunctionTransformer(np.sin)], r"FunctionTransformer\(sin\).*finite domain"),
        (lambda: [pre.FunctionTransformer(lambda x: x[:, :1] / x[:, 1:])], "several features"),
        (lambda: [pre.FunctionTransformer(np.log), pre.PowerTransformer()], "two nonlinear"),
    ],
)
def test_unsupported_step_is_refused(make_steps, message):
    model = make_pipeline(*make_steps(), LogisticRegression()).fit(INCOMES, APPROVED)
    with pytest.raises(sf.UnsupportedError, match=message):
        sf.Explainer(model, INCOMES)


def test_function_of_other_rows_is_refused():
    data = np.arange(20)[:, None]
    model = make_pipeline(pre.FunctionTransformer(lambda x: x - x.mean()), LogisticRegression())
    with pytest.raises(sf.UnsupportedError, match="depends on other rows"):
        sf.Explainer(model.fit(data, data[:, 0] > 9), data)


def test_instance_override_is_refused():
    model = make_pipeline(pre.StandardScaler(), LogisticRegression()).fit(INCOMES, APPROVED)
    model[0].transform = lambda table: pre.StandardScaler.transform(model[0], table)
    with pytest.raises(sf.UnsupportedError, match="its own transform"):
        sf.Explainer(model, INCOMES)


def test_value_outside_the_domain_of_a_function_is_named():
    model = make_pipeline(pre.FunctionTransformer(np.log1p), DecisionTreeClassifier(max_depth=2))
    explainer = sf.Explainer(model.fit(INCOMES, APPROVED), INCOMES)
    assert explainer.minimum_change([-0.5, 20.0]).status == "optimal"
    with pytest.raises(sf.InputError, match=r"log1p.*undefined where feature 0 is -2"):
        explainer.minimum_change([-2.0, 20.0])


def test_registered_rule_is_used_and_checked(monkeypatch):
    monkeypatch.setattr(TRANSFORMERS, "_handlers", dict(TRANSFORMERS._handlers))
    model = make_pipeline(Capper(), LogisticRegression()).fit(INCOMES, APPROVED)
    TRANSFORMERS.register(Capper, lambda context: [c.clip(None, 30) for c in context.columns])
    assert sf.Explainer(model, INCOMES).minimum_change([100.0, 100.0]).status == "optimal"
    TRANSFORMERS.register(Capper, lambda context: context.columns)
    with pytest.raises(sf.UnsupportedError, match="differs from"):
        sf.Explainer(model, INCOMES)


@pytest.mark.parametrize("estimator", [LogisticRegression(), DecisionTreeClassifier(max_depth=20)])
def test_sparse_one_hot_columns_are_never_densified(estimator, monkeypatch):
    monkeypatch.delattr(ColumnReader, "get_column")
    data = pd.DataFrame({"code": [f"c{index}" for index in range(500)]})
    model = make_pipeline(make_column_transformer((pre.OneHotEncoder(), ["code"])), estimator)
    classes = model.fit(data, data.index % 3 == 0).predict(data)
    classifier = sf.Explainer(model, data).classifier
    codes = np.argsort(np.argsort(data.code.to_numpy()))[:, None].astype(float)
    assert np.array_equal(classifier.core.compute_scores(codes)[0][:, 0] > 0, classes)
