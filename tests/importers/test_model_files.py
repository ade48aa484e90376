import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import skops.io
import xgboost
from helpers.estimators import make_booster, make_estimator_case
from helpers.loans import fit_loan_model, fit_pipeline, make_loan_data
from helpers.onnx_graphs import make_dense_model
from sklearn import ensemble
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.importers.frameworks import get_schema


@pytest.fixture(autouse=True)
def working_directory(files, monkeypatch):
    monkeypatch.chdir(files)


def assert_changes_replay(cli, name, model, table):
    done = cli(f"change {name} --data loans.csv --rows 0-4 --json")
    assert done.status == 0, done.err
    changed = pd.DataFrame([record["instance"] for record in done.records]).astype(table.dtypes)
    assert (model.predict(changed) != model.predict(table[:5])).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [2, 3]}, cv=2),
        ensemble.RandomForestClassifier(3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=3, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        MLPClassifier((3,), learning_rate_init=0.1, max_iter=30, random_state=0),
        xgboost.XGBClassifier(n_estimators=3),
        lightgbm.LGBMClassifier(n_estimators=3, verbose=-1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_skops_needs_no_trust_for_ordinary_models(cli, estimator):
    table, labels = make_loan_data()
    skops.io.dump(model := fit_pipeline(estimator, table, labels == "yes"), "m.skops")
    assert_changes_replay(cli, "m.skops", model, table)


@pytest.mark.parametrize("name", ["m.json", "m.ubj", "m.txt"])
@pytest.mark.parametrize("categorical", [False, True])
def test_native_booster_files(cli, name, categorical):
    table, labels = make_loan_data()
    table = table.astype({"housing": "category"}) if categorical else table.drop(columns="housing")
    if name == "m.txt":
        model = lightgbm.LGBMClassifier(n_estimators=4, min_child_samples=3, verbose=-1)
        model.fit(table, labels == "yes").booster_.save_model(name)
    else:
        model = xgboost.XGBClassifier(n_estimators=4, enable_categorical=True)
        model.fit(table, labels == "yes").save_model(name)
    assert_changes_replay(cli, name, model, table)
    assert cli(f"sparse {name} --data loans.csv --rows 0 -k 2 --samples 50").status == 0
    Path(name).write_bytes(Path(name).read_bytes()[:900])
    with pytest.raises(sf.InputError, match=name):
        sf.load(name)


def test_xgboost_file_keeps_best_iteration(tmp_path):
    rng = np.random.default_rng(0)
    rows, labels = rng.random((200, 3)), rng.integers(0, 2, 200)
    model = xgboost.XGBClassifier(early_stopping_rounds=10)
    model.fit(rows[:100], labels[:100], eval_set=[(rows[100:], labels[100:])], verbose=False)
    model.save_model(path := tmp_path / "m.json")
    explainer = sf.Explainer(path, rows)
    assert list(map(explainer.predict, rows)) == model.predict(rows).tolist()


@pytest.mark.parametrize("name", ["n.onnx", "n.json"])
def test_networks(cli, name):
    layers = [[[3], [-2], [1], [1]], [[1]]], [[0], [-1.5]]
    onnx.save(make_dense_model(*layers), "n.onnx")
    sf.MLP(*layers).save("n.json")
    records = cli(f"change {name} --data bits.csv --json").records
    assert [(record["label"], record["size"]) for record in records] == [(1, 1), (0, 1), (1, 1)]
    assert cli(f"sparse {name} --data bits.csv --rows 0 -k 2 --samples 50").status == 0


class SideEffectPickle:
    def __reduce__(self):
        return Path("side_effect").touch, ()


@pytest.mark.parametrize("name", ["m.pkl", "m.joblib", "m.json", "m.onnx", "m.skops", "m"])
def test_pickle_requires_trust(cli, name):
    Path(name).write_bytes(pickle.dumps(SideEffectPickle()))
    assert cli(f"change {name} --data loans.csv").status == 2
    with pytest.raises(sf.InputError):
        sf.Explainer(name)
    assert not Path("side_effect").exists()


@pytest.mark.parametrize("compress", [0, 3])
def test_trusted_pickle_loads(cli, compress):
    joblib.dump(fit_loan_model(), "m.joblib", compress)
    assert "--trust-pickle" in cli("change m.joblib --data loans.csv").err
    assert_changes_replay(cli, "m.joblib --trust-pickle", fit_loan_model(), make_loan_data()[0])


def test_skops_rejects_untrusted_types_and_invalid_trees(tmp_path):
    skops.io.dump(FunctionTransformer(print), tmp_path / "m.skops")
    with pytest.raises(sf.InputError, match="could run code"):
        sf.load(tmp_path / "m.skops")
    tree = DecisionTreeClassifier().fit([[0], [1]], [0, 1])
    tree.tree_.children_left[0] = 99
    skops.io.dump(tree, tmp_path / "m.skops")
    with pytest.raises(sf.InputError, match="damaged"):
        sf.load(tmp_path / "m.skops")


@pytest.mark.parametrize("kind", [DecisionTreeClassifier, xgboost.XGBClassifier])
def test_lightgbm_default_names_are_kept_for_other_libraries(kind):
    table = pd.DataFrame([[0, 1], [1, 0]], columns=["Column_0", "Column_1"])
    model = kind().fit(table, [0, 1])
    model = model.get_booster() if hasattr(model, "get_booster") else model
    assert list(get_schema(model).names) == ["Column_0", "Column_1"]


@pytest.fixture
def lightgbm_text():
    table, labels = make_loan_data()
    model = lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=3, verbose=-1)
    return model.fit(table.drop(columns="housing"), labels == "yes").booster_.model_to_string()


def test_lightgbm_file_truncated_after_the_trees_is_rejected(lightgbm_text):
    start, end = (lightgbm_text.index(text) for text in ("end of trees", "\npandas_categorical"))
    for length in [*range(start, end - 2, 97), end + 6, len(lightgbm_text) - 3]:
        Path("m.txt").write_text(lightgbm_text[:length])
        with pytest.raises(sf.InputError, match="damaged"):
            sf.load("m.txt")


def test_lightgbm_warnings_do_not_reach_standard_output(lightgbm_text):
    Path("m.txt").write_text(lightgbm_text.replace("[boosting:", "[removed_option: 1]\n[boosting:"))
    command = [sys.executable, "-c", "import sufficit; sufficit.load('m.txt')"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout == "" and "removed_option" in process.stderr


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])
def test_text_model_files_load_with_byte_order_mark(library, lightgbm_text):
    table, labels = make_loan_data()
    table, path = table.drop(columns="housing"), Path("m.json")
    if library == "lightgbm":
        path.write_text(lightgbm_text)
    elif library == "xgboost":
        make_booster("xgboost.XGBClassifier").fit(table, labels == "yes").save_model(path)
    else:
        model = make_booster("catboost.CatBoostClassifier", cat_features=None)
        model.fit(table, labels).save_model(str(path), format="json")
    expected = sf.load(path).predict(table)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (sf.load(path).predict(table) == expected).all()


@pytest.mark.parametrize(
    "name", ["tuned threshold", "sigmoid", "isotonic ensemble", "soft voting", "bagged trees"]
)
def test_skops_needs_no_trust_for_meta_estimators(name):
    case = make_estimator_case(name)
    skops.io.dump(case.model, "m.skops")
    assert (sf.load("m.skops").predict(case.rows) == case.outputs).all()


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_catboost_files(cli, file_format):
    table, labels = make_loan_data()
    table = table.assign(housing=table.housing.replace({"NA": "free", "None": "other"}))
    table.to_csv("loans.csv", index=False)
    model = make_booster("catboost.CatBoostClassifier", cat_features=["age", "housing"]).fit(
        table, labels
    )
    model.save_model(name := f"m.{file_format}", format=file_format)
    assert_changes_replay(cli, name, model, table)
    Path(name).write_bytes(Path(name).read_bytes()[:900])
    with pytest.raises(sf.InputError, match=name):
        sf.load(name)
