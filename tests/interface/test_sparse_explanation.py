import itertools
import json
import math
import pickle
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import sufficit as sf
from sufficit.importers.tabular.black_box import BlackBox
from sufficit.interface.sparse import SparseExplainer
from sufficit.reductions.sparse_regression.quality import compute_sample_bound, estimate_quality

pytestmark = pytest.mark.filterwarnings("error")

BITS = pd.DataFrame(list(itertools.product([0, 1], repeat=3)), columns=["a", "b", "c"])


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": np.arange(400) % 100 + 1,
            "net pay": rng.lognormal(10, 0.5, 400),
            "home": rng.choice(["own", "rent", "family"], 400),
            "grade": pd.Categorical(rng.choice(list("ABC"), 400)),
            "member": rng.random(400) < 0.5,
            "children": pd.array(rng.integers(0, 6, 400), "Int64"),
            "land": 7,
        }
    )


def score_rows(rows):
    return 1.0 * rows["age"].between(26, 50) + 0.4 * (rows["home"] == "own")


def test_unused_feature_gets_no_weight():
    for k, features in (1, ("a",)), (2, ("a", "b")), (3, ("a", "b")), (9, ("a", "b")):
        result = sf.sparse_explanation(lambda t: 4 * t.a + t.b, [1, 1, 1], BITS, k=k, sigma=0)
        assert (result.status, result.features) == ("optimal", features)
        assert result.baseline + result.weights.sum() == pytest.approx(5, abs=1e-9)
        if k > 1:
            assert result.weights == pytest.approx([2, 0.5, 0], abs=1e-9)
            assert result.fidelity < 1e-20 and result.fresh_fidelity < 1e-20


@pytest.mark.parametrize("method", ["search", "mip", "iht", "convex"])
def test_terms_use_column_names_and_bins(people, method):
    row = people.iloc[30].to_dict() | {"home": "own"}
    result = sf.sparse_explanation(score_rows, row, people, k=2, method=method)
    assert result.weights == pytest.approx([0.5, 0, 0.2, 0, 0, 0, 0], abs=1e-4)
    assert "25 < age <= 50: +0.50\n  home = own: +0.20" in str(result)
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert record["terms"][0] == pytest.approx(
        {"feature": "age", "text": "25 < age <= 50", "weight": 0.5}, abs=1e-4
    )


def test_samples_keep_the_row_or_leave_its_bin(people):
    batches = []
    sf.sparse_explanation(lambda t: batches.append(t) or score_rows(t), people.iloc[[30]], people)
    (rows,) = batches
    assert rows.dtypes.equals(people.dtypes)
    assert rows.iloc[0].equals(people.iloc[30])
    moved = rows["age"][rows["age"] != 31]
    assert not moved.between(26, 50).any()
    assert len(moved) / 1000 == pytest.approx(1 / (1 + math.e), abs=0.04)


def test_every_form_of_a_row_gives_the_same_answer(people):
    encode = make_column_transformer((OneHotEncoder(), ["home", "grade"]), remainder="passthrough")
    model = make_pipeline(encode, LinearRegression()).fit(people, score_rows(people))
    shuffled = people.iloc[:, ::-1].assign(target=1.0)
    row = shuffled.iloc[3]
    first = sf.sparse_explanation(model, people.iloc[3].tolist(), people)
    assert first.prediction == pytest.approx(model.predict(people.iloc[[3]])[0])
    explainer = SparseExplainer(model, shuffled)
    for form in row, row.to_dict(), row.tolist(), row.tolist()[:-1], shuffled.iloc[[3]]:
        assert explainer.explain(form).terms == first.terms
    assert explainer.explain(row, seed=1).terms != first.terms
    with pytest.raises(sf.InputError, match="missing the column 'age'"):
        explainer.explain(row.drop("age"))
    with pytest.raises(sf.InputError, match="column 'age'"):
        SparseExplainer(model, people.drop(columns="age"))


def test_new_process_gives_the_same_answer():
    code = (
        "import sufficit as sf; data = {'a': list('xyzxy'), 'b': [1, 5, 2, 8, 9]};"
        "found = sf.sparse_explanation(lambda t: t.b * (t.a == 'x'), ['x', 5], data)"
    )
    data = {"a": list("xyzxy"), "b": [1, 5, 2, 8, 9]}
    here = sf.sparse_explanation(lambda t: t.b * (t.a == "x"), ["x", 5], data)
    command = [sys.executable, "-c", f"{code}; print(found.weights.tolist())"]
    there = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(there) == here.weights.tolist()


def test_missing_values_and_rows_outside_the_table(people):
    people = people.mask(np.random.default_rng(1).random(people.shape) < 0.1)
    people["empty"] = np.nan
    seen = []

    def model(rows):
        seen.append(rows)
        return 1.0 * (rows["age"] > 100) + rows["net pay"].isna() + (rows["grade"] == "Z")

    row = dict(zip(people, [250, None, None, "Z", True, 2.5, 7, 1], strict=True))
    result = sf.sparse_explanation(model, row, people)
    assert result.prediction == 3
    assert result.features == ("age", "net pay", "grade")
    assert {"net pay is missing", "grade = Z"} < {term.text for term in result.terms}
    assert not seen[0]["age"].isna().any() and seen[0]["children"][0] == 2.5


def test_constant_models_and_tables():
    flat = sf.sparse_explanation(lambda t: np.full(len(t), 12.5), [1, 0, 1], BITS)
    assert (flat.status, flat.features, flat.baseline, flat.fidelity) == ("optimal", (), 12.5, 0)
    assert flat.precision_error == 0 and flat.path[0].fidelity == 0
    assert sf.sparse_explanation(lambda t: t.a + 1, [0, 0, 0], BITS[:1]).features == ()


@pytest.mark.parametrize("size", [1e-7, 1.0, 1e7])
def test_without_a_table_the_weights_reproduce_the_output(size):
    x = np.array([1, -1, 1, -1, -1.0])
    result = sf.sparse_explanation(
        lambda z: size * np.tanh(z @ [1, 2, 0, -1, 0.3]), x, k=3, samples=20_000
    )
    assert result.weights @ x == pytest.approx(size * math.tanh(-0.3), rel=1e-9)
    assert result.baseline == 0 and len(result.features) == 3
    assert result.fresh_fidelity == pytest.approx(result.fidelity, rel=0.08)
    assert result.precision_error <= result.precision_bound


def test_baseline_can_be_chosen():
    result = sf.sparse_explanation(lambda z: 10 + z[:, 1], [1, -1, 1], baseline=True)
    assert [result.baseline, *result.weights] == pytest.approx([10, 0, 1, 0])
    result = sf.sparse_explanation(lambda t: 10 + t.b, [1, 1, 1], BITS, baseline=False)
    assert (result.baseline, result.weights.sum()) == pytest.approx((0, 11))


def test_column_types_reach_the_model_unchanged():
    data = pd.DataFrame(
        {
            "day": pd.to_datetime(["2020-01-01", "2020-01-02", None] * 4),
            "small": np.linspace(0.1, 1.2, 12, dtype=np.float32),
            "large": 2**60 + np.arange(12),
            "flag": pd.array([True, False, None] * 4),
            "mixed": np.array([1, "a", 2.5] * 4, object),
        }
    )
    for row in range(3):
        seen = []
        sf.sparse_explanation(lambda t, s=seen: s.append(t) or t.small, data[row : row + 1], data)
        pd.testing.assert_frame_equal(seen[0][:1], data[row : row + 1].reset_index(drop=True))
    rows = np.array([[1, "a"], [2, "b"], [3, "a"]], object)
    result = sf.sparse_explanation(lambda t: t[:, 1] == "c", [2, "c"], rows)
    assert [term.text for term in result.terms] == ["x[1] = c"]


def test_path_is_monotone_and_picklable(people):
    result = sf.sparse_explanation(lambda t: t["age"] * t["net pay"], people.iloc[0], people, k=3)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.to_dict() == result.to_dict()
    assert [point.k for point in copy.path] == list(range(1, 11))
    assert copy.path[2].fidelity == result.fidelity
    assert all(b.fidelity <= a.fidelity * (1 + 1e-9) for a, b in itertools.pairwise(copy.path))


def test_only_the_valid_bound_on_precision_holds():
    fractions = np.array([1, 2, 4, 8, 0, 0, 0]) / 15

    def label(flips, _):
        return np.where(flips[:, :4].any(axis=1) | ~flips.any(axis=1), 1 - 2 * flips @ fractions, 0)

    quality = estimate_quality(label, fractions, 1.0, 0.0, 50_000, np.random.default_rng(0))
    assert quality == pytest.approx((7 / 128, 7 / 8, 0.935), rel=0.04)
    assert math.sqrt(quality.fresh_fidelity) < quality.precision_error


def test_precision_counts_flips_that_cancel():
    fractions, rng = np.array([0.5, -0.5]), np.random.default_rng(0)
    quality = estimate_quality(lambda flips, _: 1.0 * flips[:, 0], fractions, 0.0, 0.0, 20_000, rng)
    assert quality.precision_error == pytest.approx(0.5, abs=0.02)


def test_sample_bound():
    assert compute_sample_bound(50, 7, 0.1) == pytest.approx(1.1e8, rel=0.05)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("library", ["sklearn", "xgboost", "lightgbm"])
def test_boosted_trees(people, library, named):
    data = people[["net pay", "age"]].astype(float)
    arguments, target = data if named else data.to_numpy(), data["age"] > 50
    if library == "sklearn":
        models = [HistGradientBoostingRegressor(max_iter=5).fit(arguments, target)]
    elif library == "xgboost":
        model = pytest.importorskip(library).XGBRegressor(n_estimators=5).fit(arguments, target)
        models = [model, model.get_booster()]
    else:
        model = pytest.importorskip(library).LGBMRegressor(n_estimators=5, verbose=-1)
        models = [model.fit(arguments, target), model.booster_]
    for model in models:
        result = sf.sparse_explanation(model, data.iloc[90], data, k=1)
        assert result.terms[0].text == "age > 75" and result.terms[0].weight > 0


def test_onnx_file(tmp_path):
    pytest.importorskip("onnxruntime")
    from onnx import TensorProto, helper, numpy_helper, save

    weights = numpy_helper.from_array(np.array([[4], [1], [0]], np.float32), "w")
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width])
        for name, width in (("x", 3), ("y", 1))
    )
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "linear", [x], [y], [weights])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    save(model, tmp_path / "linear.onnx")
    result = sf.sparse_explanation(tmp_path / "linear.onnx", [1, 1, 1], BITS)
    assert result.weights == pytest.approx([2, 0.5, 0])


def test_classifier_is_explained_by_its_probability():
    model = LogisticRegression().fit(BITS, np.where(BITS.b, "yes", "no"))
    result = sf.sparse_explanation(model, [0, 0, 1], BITS, k=1)
    assert result.features == ("b",) and "class no probability" in str(result)
    assert result.prediction == pytest.approx(model.predict_proba(BITS)[1, 0])


def test_explained_class_follows_the_decision_threshold():
    model = LogisticRegression().fit(BITS, np.where(BITS.b, "yes", "no"))
    wrapped = FixedThresholdClassifier(model, threshold=0.1).fit(BITS, model.predict(BITS))
    for estimator, options in (model, {"threshold": 0.1}), (wrapped, {}):
        result = sf.sparse_explanation(estimator, [0, 0, 1], BITS, k=1, **options)
        assert result.output == "class yes probability" and 0.1 < result.prediction < 0.5
    with pytest.raises(sf.InputError, match="threshold needs a classifier"):
        sf.sparse_explanation(lambda rows: rows.a, [0, 0, 1], BITS, threshold=0.1)


def test_sampling_stops_at_the_deadline():
    def predict_slowly(z):
        time.sleep(0.05)
        return z[:, 0]

    result = sf.sparse_explanation(predict_slowly, [1, 1], samples=10**6, time_limit=0.1)
    assert result.status == "timeout" and result.samples < 10**5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda t: t.a / t.a}, "NaN"),
        ({"model": lambda t: t}, "one number per row"),
        ({"model": lambda t: 1.0}, "one number per row"),
        ({"model": lambda t: ["x"] * len(t)}, "real numbers"),
        ({"model": lambda t: t["z"]}, "model failed.*KeyError"),
        ({"model": LinearRegression()}, "not fitted"),
        ({"model": 3}, "no predict method"),
        ({"x": [1, 1]}, "one row of 3"),
        ({"x": [1, "two", 1]}, "b holds numbers"),
        ({"x": BITS}, "one row"),
        ({"x": [0, 1, 1], "data": None}, "-1 and \\+1"),
        ({"data": BITS[:0]}, "at least one row"),
        ({"data": BITS.set_axis(list("aab"), axis=1)}, "more than one column 'a'"),
        ({"sigma": -1}, "sigma"),
        ({"samples": 0}, "samples"),
        ({"samples": 10**12}, "at most"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_input_raises_input_error(change, message):
    with pytest.raises(sf.InputError, match=message):
        sf.sparse_explanation(**{"model": lambda t: t.a, "x": [1, 1, 1], "data": BITS} | change)


@pytest.mark.parametrize("name", ["size", "not an identifier"])
def test_row_from_itertuples_is_not_shifted_by_its_index(name):
    from sklearn.linear_model import LinearRegression

    data = pd.DataFrame({name: [1.0, 2.0, 3.0], "b": [5.0, 9.0, 6.0], "y": [1.0, 2.0, 3.0]})
    inputs = data.drop(columns="y")
    result = sf.sparse_explanation(
        LinearRegression().fit(inputs, data.y), next(inputs.itertuples()), data
    )
    assert result.prediction == pytest.approx(1)


def test_raw_booster_keeps_all_its_trees():
    xgboost = pytest.importorskip("xgboost")
    table = xgboost.DMatrix(rows := np.eye(4), label=np.arange(4))
    booster = xgboost.train({"min_child_weight": 0}, table, 5)
    booster.set_attr(best_iteration="0")
    assert BlackBox(booster)(rows).ravel().tolist() == booster.predict(table).tolist()
