"""Features are inferred from tables, and rows come back as they were given."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.importers.dispatch import import_model
from sufficit.importers.tabular.rows import read_partial, read_row
from sufficit.models.features import FeatureSpace

SIZES = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)
FRAME = pd.DataFrame(
    {
        "flag": [True, False, True, False],
        "city": ["Oslo", "Lima", np.nan, "Oslo"],
        "size": pd.Categorical(["large", "small", "medium", "small"], dtype=SIZES),
        "age": np.array([20, 35, 50, 41], np.int8),
        "whole": [1.0, 4.0, np.nan, 2.0],
        "rate": np.array([0.5, 0.25, 1.75, 0.1], np.float32),
        "nullable": pd.array([3, 5, 7, 9], "Int64"),
        "same": 7,
    }
)
MODEL = make_pipeline(
    make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city", "size"]), remainder=SimpleImputer()
    ),
    LogisticRegression(),
).fit(FRAME, [0, 1, 1, 0])
SOURCE = import_model(MODEL, FRAME.assign(target=[0, 1, 1, 0]))


def get_kinds(space):
    return [space.get_kind(feature) for feature in range(len(space))]


def test_kinds_and_ranges_come_from_the_data():
    space = SOURCE.space
    assert list(space.names) == list(FRAME)
    assert get_kinds(space)[:6] == [
        "boolean",
        "categorical",
        "ordinal",
        "integer",
        "integer",
        "real",
    ]
    assert space.describe_domain(1) == ["Lima", "Oslo", np.nan]
    assert [space.describe_domain(f) for f in (2, 3, 4, 7)] == [
        list(SIZES.categories),
        (20, 50),
        (1, 4),
        (7, 7),
    ]
    assert space.get_names(space.domain.missing) == ("whole",)


def test_domains_override_the_data():
    domains = {
        "city": ["Oslo", "Rome"],
        "size": {"large", "small"},
        "age": (18.0, 1e3),
        "whole": (0.0, 9.0),
        "rate": (None, 3),
        "nullable": [9, 3, 100],
        "same": range(5, 9),
    }
    space = import_model(MODEL, FRAME, domains).space
    assert get_kinds(space)[1:] == [
        "categorical",
        "ordinal",
        "integer",
        "real",
        "real",
        "ordinal",
        "integer",
    ]
    assert [space.describe_domain(f) for f in (1, 2, 3, 6, 7)] == [
        ["Oslo", "Rome"],
        ["small", "large"],
        (18, 1000),
        [3, 9, 100],
        (5, 8),
    ]
    assert space.describe_domain(5) == (float(np.float32(0.1)), 3.0)


def test_without_data_features_are_boolean_or_the_encoders_categories():
    space = import_model(MODEL, domains={"age": (0, 99), "rate": (0.0, 1.0)}).space
    assert get_kinds(space)[:6] == [
        "boolean",
        "categorical",
        "categorical",
        "integer",
        "boolean",
        "real",
    ]
    named = import_model(sf.Perceptron([1, 1], -1), domains={"u": [0, 1], "v": (0, 5)}).space
    assert (named.names, get_kinds(named)) == (("u", "v"), ["boolean", "integer"])


def test_lists_and_object_arrays_keep_their_numbers():
    rows = [["a", 1], ["b", 5], ["a", 2]]
    steps = make_column_transformer((OneHotEncoder(), [0]), remainder="passthrough")
    model = make_pipeline(steps, DecisionTreeClassifier()).fit(np.array(rows, object), [0, 1, 0])
    for data in (rows, np.array(rows, object), pd.DataFrame(rows)):
        explainer = sf.Explainer(model, data)
        assert get_kinds(explainer.space) == ["categorical", "integer"]
        assert [explainer.predict(row) for row in rows] == [0, 1, 0]


def test_row_is_restored_in_its_type():
    frame = FRAME.assign(note="keep").iloc[[0], ::-1]
    expected = FRAME.assign(note="keep").iloc[[1], ::-1].set_axis([0])
    target = read_row(SOURCE.space, expected).point
    pd.testing.assert_frame_equal(read_row(SOURCE.space, frame).restore(target), expected)
    pd.testing.assert_series_equal(
        read_row(SOURCE.space, frame.iloc[0]).restore(target), expected.iloc[0]
    )
    record = namedtuple("Record", frame.columns)
    for form in (
        lambda one: one.to_dict("records")[0],
        lambda one: record(*one.iloc[0]),
        lambda one: one[FRAME.columns].iloc[0].tolist(),
        lambda one: tuple(one[FRAME.columns].iloc[0]),
        lambda one: one[FRAME.columns].to_numpy(),
    ):
        row = read_row(SOURCE.space, form(frame))
        assert row.space is SOURCE.space
        assert repr(row.restore(target)) == repr(form(expected))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, np.float64])
def test_boolean_arrays_keep_their_dtype(dtype):
    row = read_row(FeatureSpace.create_boolean(range(3)), np.array([1, 0, 1], dtype))
    restored = row.restore(1 - row.point)
    assert (restored.dtype, restored.tolist()) == (dtype, [0, 1, 0])


def test_dtype_too_narrow_for_the_change_is_widened():
    space = import_model(sf.Perceptron([1, 1], 0), domains={0: (0, 999), 1: (0.0, 1.0)}).space
    array = np.zeros(2, np.int8)
    for row in (array, pd.Series(array), pd.DataFrame([array]), list(array)):
        assert np.ravel(read_row(space, row).restore(np.array([300, 0.5]))).tolist() == [300, 0.5]
    assert read_row(space, csr_matrix(array)).restore(np.array([3.0, 0])).toarray().tolist() == [
        [3, 0]
    ]


def test_native_model_is_evaluated_in_the_dtype_of_the_row():
    model = sf.Perceptron([1], -0.7)  # float32 rounds 0.7 down
    change = sf.Explainer(model, domains={0: (0.0, 1.0)}).minimum_change(np.zeros(1, np.float32))
    assert change.instance.dtype == np.float32 and model.predict(change.instance) == 1


def test_rows_widen_inferred_domains_and_ranges_keep_the_core():
    first, base = SOURCE.lower(SOURCE.space), FRAME.iloc[0].to_dict()
    older = read_row(SOURCE.space, base | {"age": 99})
    assert (
        older.space.describe_domain(3) == (20, 99) and SOURCE.lower(older.space).core is first.core
    )
    for edit in (
        {"age": 1000},
        {"age": 20.5},
        {"age": None},
        {"city": "Rome"},
        {"city": None},
        {"size": "huge"},
    ):
        row = read_row(SOURCE.space, base | edit)
        assert row.space.domain.contains(row.point)
        frame = pd.DataFrame([base | edit]).replace({None: np.nan}).astype({"city": object})
        actual = SOURCE.lower(row.space).core.compute_scores(row.point[None])[0]
        assert actual[0] == pytest.approx(MODEL.decision_function(frame))


def test_partial_rows():
    space = import_model(
        sf.Perceptron([1, 1, 1], 0), pd.DataFrame({"a": [0, 5], "b": [0, 1], "c": [1, 2]})
    ).space
    for arguments in ({"a": 7, "c": 2}, [7, None, 2], pd.Series({"c": 2, "a": 7})):
        wider, point, fixed = read_partial(space, arguments)
        assert (wider.describe_domain(0), point[fixed].tolist(), fixed.tolist()) == (
            (0, 7),
            [7, 2],
            [1, 0, 1],
        )
    assert read_partial(space, None).space is space
    with pytest.raises(sf.InputError, match="unknown feature 'd'"):
        read_partial(space, {"d": 1})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 1, 0], r"takes 2 features.*\(3,\)"),
        (np.zeros((2, 2)), r"\(2, 2\)"),
        ([[0, 1], [1, 0]], r"\(2, 2\)"),
        (pd.DataFrame(np.zeros((2, 2))), "one row"),
        ([0, 2], "feature 1 is 2, but it is Boolean"),
        (np.array([0.5, 0]), "feature 0 is 0.5, but it is Boolean"),
        ([0, np.nan], "NaN"),
        ([0, np.inf], "inf"),
        ([0, "1"], "0 or 1.*not '1'"),
        ([0, 10**400], "too large"),
        ({0: 1}, "missing the column 1"),
        ("01", "not a str"),
    ],
)
def test_bad_rows_raise_input_error(row, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(sf.Perceptron([1, 1], -1)).predict(row)


@pytest.mark.parametrize(
    ("data", "domains", "message"),
    [
        (FRAME.drop(columns="age"), None, "missing the column 'age'"),
        (FRAME[:0], None, "at least one row"),
        (pd.concat([FRAME, FRAME.age], axis=1), None, "more than one column 'age'"),
        (np.zeros((3, 2)), None, "8 features, but data has 2"),
        (FRAME.assign(rate=1e31), None, "'rate' has values beyond the limit"),
        (FRAME, {"age": (5, 1)}, "'age' is empty"),
        (FRAME, {"age": (0, np.inf)}, "finite"),
        (FRAME, {"age": []}, "'age' is empty"),
        (FRAME, {"age": 3}, "pair or a list"),
        (FRAME, {"city": (0, 1)}, "must be a list"),
        (FRAME, {"Age": (0, 1)}, "did you mean 'age'"),
        (FRAME, [(0, 1)], "must map features"),
    ],
)
def test_bad_data_and_domains_raise_input_error(data, domains, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(MODEL, data, domains=domains)


def test_positional_row_is_refused_when_its_order_is_ambiguous():
    explainer = sf.Explainer(MODEL, FRAME.iloc[:, ::-1])
    assert explainer.predict(FRAME.iloc[1]) == MODEL.predict(FRAME)[1]
    with pytest.raises(sf.InputError, match="ambiguous"):
        explainer.predict(FRAME.iloc[1].tolist())


def test_arrays_need_neither_pandas_nor_scikit_learn():
    script = (
        "import sys, sufficit as sf\n"
        "sf.Explainer(sf.Perceptron([1, 1], -1), [[0, 0], [2, 3]]).predict({0: 1, 1: 2})\n"
        "assert not {'pandas', 'sklearn', 'xgboost', 'lightgbm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_imputer_sentinel_is_not_an_unknown_category():
    data = pd.DataFrame({"job": ["a", "?", "b", "b"]})
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    model = make_pipeline(imputer, OneHotEncoder(), DecisionTreeClassifier()).fit(
        data, [0, 1, 1, 1]
    )
    change = sf.Explainer(model, data).minimum_change(["?"])
    assert (change.instance, change.domains) == (["a"], {"job": ["a", "b", "?"]})


def test_float32_row_at_the_end_of_a_declared_range():
    explainer = sf.Explainer(sf.Perceptron([1], -0.03), domains={0: (0.0, 0.1)})
    change = explainer.minimum_change(np.float32([0.1]))
    assert change.moves[0].after == float(change.instance[0]) < 0.03


def test_partial_row_may_be_a_frame_and_none_names_no_feature():
    explainer = sf.Explainer(sf.Perceptron([1, 1], -1), pd.DataFrame({"a": [0, 1], "b": [0, 1]}))
    assert explainer.count(pd.DataFrame({"b": [0]})).value == 1
    assert explainer.minimum_change([0, 0], frozen=None).size == 1


def test_count_reads_an_unnamed_series_by_position():
    explainer = sf.Explainer(sf.Perceptron([2, 1], -2), domains={"a": (0, 1), "b": (0, 1)})
    assert explainer.count(pd.Series([1, None], dtype=object)).value == 2
