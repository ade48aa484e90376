"""Pipelines that skl2onnx and onnxmltools export, against brute force through the runtime."""

import sys
from itertools import product

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import sufficit as sf
from sufficit.importers.onnx.runtime import OnnxRuntime

skl2onnx = pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = pd.DataFrame(
    product([*range(6), np.nan], range(3), "uvw"), columns=["net income", "b", "c"]
)
TABLE = TABLE.astype({"net income": np.float32, "c": object})
NUMBERS = np.array(list(product(range(7), range(5))), np.float32)
SCORE = (TABLE["net income"].fillna(5) * (TABLE.c != "u") + 2 * TABLE.b).to_numpy()
ESTIMATORS = {
    "forest": (ensemble.RandomForestClassifier(4, max_depth=4), np.where(SCORE > 3, "yes", "no")),
    "multiclass forest": (ensemble.ExtraTreesClassifier(3, max_depth=3), SCORE.astype(int) // 4),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=8), (SCORE > 3) * 1),
    "regressor": (ensemble.GradientBoostingRegressor(n_estimators=8), SCORE),
    "logistic": (linear_model.LogisticRegression(), (SCORE > 3) * 1),
    "ridge": (linear_model.Ridge(), SCORE),
    "mlp": (MLPClassifier((4,), solver="lbfgs", max_iter=30), SCORE.astype(int) // 4),
}


@pytest.fixture(params=["installed", "reference"])
def explain(request, monkeypatch):
    """Build an Explainer, after the expected values have been computed."""

    def build_explainer(*arguments, **options):
        if request.param == "reference":
            monkeypatch.setitem(sys.modules, "onnxruntime", None)
        return sf.Explainer(*arguments, **options)

    return build_explainer


def run_first_output(proto, columns):
    feed = {info.name: column for info, column in zip(proto.graph.input, columns, strict=True)}
    return OnnxRuntime(proto.SerializeToString()).run([proto.graph.output[0].name], feed)[0].ravel()


def assert_matches_enumeration(explainer, rows, outputs):
    target = {"target": (np.median(outputs), None)} if outputs.dtype.kind == "f" else {}
    classes = outputs >= np.median(outputs) if target else outputs
    values = np.asarray(rows).astype(str)
    for index in range(0, len(rows), 11):
        row = rows.iloc[index] if hasattr(rows, "iloc") else rows[index]
        is_reached = classes if target else classes != classes[index]
        is_change = values != values[index]
        is_allowed = is_reached & ~(is_change & (values == "nan")).any(axis=1)
        assert explainer.minimum_change(row, **target).size == is_change[is_allowed].sum(1).min()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn_pipeline_matches_enumeration(name, explain, tmp_path):
    estimator, labels = ESTIMATORS[name]
    text_imputer = SimpleImputer(missing_values="", strategy="constant", fill_value="u")
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), ["net income"]),
        (preprocessing.OneHotEncoder(), ["b"]),
        (make_pipeline(text_imputer, preprocessing.OrdinalEncoder()), ["c"]),
    )
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    proto = skl2onnx.to_onnx(make_pipeline(columns, estimator).fit(TABLE, labels), TABLE[:1])
    outputs = run_first_output(proto, [TABLE[[column]].to_numpy() for column in TABLE])
    onnx.save(proto, path := tmp_path / "pipeline.onnx")
    assert_matches_enumeration(explain(path, TABLE), TABLE, outputs)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "categorical lightgbm", "poisson"])
def test_booster_matches_enumeration(name, explain):
    onnxmltools = pytest.importorskip("onnxmltools")
    from lightgbm import LGBMClassifier, LGBMRegressor
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    rows = np.repeat(NUMBERS, 4, axis=0)
    labels = (rows[:, 0] + 4 * (rows[:, 1] % 2) > 5) * 1
    options = {"n_estimators": 6, "verbose": -1, "min_child_samples": 2, "min_data_per_group": 2}
    convert = onnxmltools.convert_xgboost if name == "xgboost" else onnxmltools.convert_lightgbm
    model = {
        "xgboost": lambda: XGBClassifier(n_estimators=6).fit(rows, labels),
        "lightgbm": lambda: LGBMClassifier(**options).fit(rows, labels),
        "categorical lightgbm": lambda: LGBMClassifier(**options).fit(
            rows, labels, categorical_feature=[1]
        ),
        "poisson": lambda: LGBMRegressor(objective="poisson", **options).fit(rows, rows.sum(1)),
    }[name]()
    proto = convert(model, initial_types=[("x", FloatTensorType([None, 2]))])
    outputs = run_first_output(proto, [NUMBERS])
    explainer = explain(proto, domains={0: (0, 6), 1: (0, 4)})
    assert_matches_enumeration(explainer, NUMBERS, outputs)
    if name != "poisson":
        assert explainer.count().value == outputs.sum()
        expected = (model.predict_proba(NUMBERS)[:, 1] >= 0.41).sum()
        assert (
            explain(proto, domains={0: (0, 6), 1: (0, 4)}, threshold=0.41).count().value == expected
        )


def test_step_that_mixes_columns_is_refused_by_name():
    model = make_pipeline(preprocessing.Normalizer(), ensemble.RandomForestClassifier(2))
    proto = skl2onnx.to_onnx(model.fit(NUMBERS, NUMBERS[:, 0] > 3), NUMBERS[:1])
    with pytest.raises(sf.UnsupportedError, match=r"at node .*not supported before an estimator"):
        sf.Explainer(proto, NUMBERS)
