"""The imported model is the user's model: on the data, at random, and beside every threshold."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.estimators import set_categorical_features
from scipy.sparse import csr_matrix
from sklearn import decomposition, ensemble, linear_model, svm, tree
from sklearn import feature_selection as fs
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer as columns
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline as chain
from sklearn.pipeline import make_union

import sufficit as sf
from sufficit.models.forest import Forest

pytestmark = pytest.mark.filterwarnings("ignore")
NUMBERS, TEXT = ["real", "tiny", "count", "flag"], ["colour", "grade"]


def make_xgboost(**options):
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=6, n_jobs=1, **options)


def make_lightgbm(**options):
    small = {"min_child_samples": 3, "min_data_per_group": 3, "num_leaves": 8, "verbose": -1}
    module = pytest.importorskip("lightgbm")
    return module.LGBMClassifier(n_estimators=6, n_jobs=1, **small, **options)


def make_table(classes=2, gaps=False, dtype=np.float64):
    rng, n = np.random.default_rng(classes), 160
    frame = pd.DataFrame(
        {
            "real": rng.normal(100, 30, n).astype(dtype),
            "colour": rng.choice(["red", "green", "blue", "rosé"], n, p=[0.4, 0.3, 0.27, 0.03]),
            "tiny": (rng.normal(0, 1e-3, n) * (rng.random(n) < 0.7)).astype(dtype),
            "count": rng.integers(-3, 9, n).astype(np.int64 if dtype == np.float64 else np.int8),
            "grade": rng.choice([10, 20, 30, 40], n),
            "flag": rng.integers(0, 2, n).astype(np.uint8),
        }
    )
    score = frame.real / 30 + 900 * frame.tiny + (frame["count"] % 3) + 2 * (frame.tiny == 0)
    score += 1.5 * (frame.colour == "red") - 2 * frame.grade.isin([10, 30]) + frame.flag
    labels = pd.qcut(score + rng.normal(0, 0.5, n), classes, labels=False).to_numpy()
    for name in ("real", "count", "colour") if gaps else ():
        frame[name] = frame[name].mask(rng.random(n) < 0.1 + 0.1 * labels)
    return frame, labels


def assert_same_model(model, data, predict=None):
    explainer = sf.Explainer(model, data)
    classifier, space, rng = explainer.classifier, explainer.space, np.random.default_rng(1)
    cells = classifier.core.cells
    feasible_mask, low, high = cells.clip(space.domain)
    axes = []
    for feature in range(len(space)):
        feature_mask = feasible_mask & (cells.feature == feature)
        inside = low[feature_mask] + rng.random(feature_mask.sum()) * (
            high[feature_mask] - low[feature_mask]
        )
        axes.append(
            np.r_[
                low[feature_mask],
                high[feature_mask],
                inside.round() if space.integral[feature] else inside,
            ]
        )
    points = space.round_to_dtype(np.column_stack([rng.choice(axis, 1500) for axis in axes]))
    rows = [space.decode_values(point) for point in points]
    if isinstance(data, pd.DataFrame):
        rows = pd.DataFrame(rows, columns=space.names).astype(data.dtypes[list(space.names)])
    else:
        rows = np.array(rows, data.dtype)
        rows = rows if isinstance(data, np.ndarray) else csr_matrix(rows)
    expected = np.array([classifier.classes.index(c) for c in (predict or model.predict)(rows)])
    scores, tolerance = classifier.core.compute_scores(points)[0], classifier.rounding_tolerance
    indices, margin = classifier.rule.decide(scores, np.zeros_like(scores))
    is_decisive = margin > tolerance if tolerance else margin >= 0
    assert is_decisive.mean() > 0.7 and tolerance < 0.01
    assert len(set(expected)) > 1
    assert (indices == expected)[is_decisive].all()
    assert (classifier.reference_predict(points[is_decisive]) == expected[is_decisive]).all()
    if not isinstance(classifier.core, Forest) and hasattr(model, "decision_function"):
        reference_scores = model.decision_function(rows).reshape(len(points), -1)
        assert np.abs(reference_scores - scores).max() <= tolerance
    return explainer


def make_one_hot_step(numbers, **options):
    return columns((numbers, NUMBERS), (pre.OneHotEncoder(**options), TEXT))


TREES = {
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "extra tree": lambda: tree.ExtraTreeClassifier(max_depth=6, random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(6, random_state=0),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(5, max_depth=4, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=6, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, min_samples_leaf=4),
    "xgboost": make_xgboost,
    "lightgbm": make_lightgbm,
}
NETWORKS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(random_state=0),
    "perceptron": linear_model.Perceptron,
    "linear svc": svm.LinearSVC,
    "one against rest": lambda: OneVsRestClassifier(linear_model.LogisticRegression()),
    "discriminant": LinearDiscriminantAnalysis,
    "mlp": lambda: MLPClassifier((6, 4), solver="lbfgs", max_iter=20, random_state=1),
    "linear mlp": lambda: MLPClassifier(3, "identity", solver="lbfgs", max_iter=20, random_state=0),
}
STEPS = {
    "standard": lambda: make_one_hot_step(pre.StandardScaler(), drop="first", min_frequency=10),
    "clipped": lambda: make_one_hot_step(pre.MinMaxScaler((-1, 2), clip=True), drop="if_binary"),
    "two scalers": lambda: make_one_hot_step(
        chain(pre.RobustScaler(), pre.MaxAbsScaler(clip=True))
    ),
    "bins": lambda: make_one_hot_step(pre.KBinsDiscretizer(4), max_categories=3),
    "bins again": lambda: make_one_hot_step(
        chain(pre.KBinsDiscretizer(4, encode="ordinal"), pre.OneHotEncoder(handle_unknown="ignore"))
    ),
    "binarizer": lambda: make_one_hot_step(
        chain(pre.StandardScaler(), pre.Binarizer(threshold=0.1))
    ),
    "placeholder": lambda: make_one_hot_step(
        chain(SimpleImputer(missing_values=0, add_indicator=True), pre.StandardScaler())
    ),
    "union": lambda: make_one_hot_step(
        make_union(pre.StandardScaler(), pre.Binarizer(threshold=3))
    ),
    "weighted": lambda: make_one_hot_step("passthrough").set_params(
        transformer_weights={"passthrough": 0.3, "onehotencoder": 2}
    ),
    "ordinal": lambda: chain(
        columns((pre.OrdinalEncoder(), ["colour"]), remainder="passthrough"),
        pre.StandardScaler(),
        fs.SelectKBest(k=4),
    ),
    "target": lambda: columns((pre.TargetEncoder(), TEXT), (pre.MaxAbsScaler(), [3, 0])),
    "sparse": lambda: chain(
        make_one_hot_step("passthrough").set_params(sparse_threshold=1),
        fs.VarianceThreshold(),
        pre.StandardScaler(with_mean=False),
    ),
    "pandas out": lambda: chain(
        make_one_hot_step("passthrough", sparse_output=False), pre.MinMaxScaler()
    ).set_output(transform="pandas"),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", TREES | NETWORKS)
def test_each_estimator(name, classes):
    frame, labels = make_table(classes)
    labels = labels if name == "xgboost" else np.array(["no", "yes", "maybe"])[labels]
    assert_same_model(
        chain(STEPS["standard"](), (TREES | NETWORKS)[name]()).fit(frame, labels), frame
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("tree", np.float64),
        ("xgboost", np.float32),
        ("lightgbm", np.float32),
        ("logistic", np.float64),
        ("ridge", np.float32),
    ],
)
@pytest.mark.parametrize("step", STEPS)
def test_each_step(step, name, dtype):
    frame, labels = make_table(dtype=dtype)
    model = chain(STEPS[step](), (TREES | NETWORKS)[name]()).fit(frame[:110], labels[:110])
    assert_same_model(model, frame)


@pytest.mark.parametrize("name", ["forest", "histogram", "xgboost", "logistic", "mlp"])
def test_imputed_values(name):
    frame, labels = make_table(gaps=True)
    numbers = chain(SimpleImputer(strategy="median", add_indicator=True), pre.StandardScaler())
    text = chain(SimpleImputer(strategy="constant", fill_value="?"), pre.OneHotEncoder())
    steps = columns((numbers, NUMBERS), (text, ["colour"]), (MissingIndicator(), ["real"]))
    space = assert_same_model(
        chain(steps, (TREES | NETWORKS)[name]()).fit(frame, labels), frame
    ).space
    assert (
        "?" not in space.describe_domain(1)
        and space.get_kind(3) == "integer"
        and space.domain.missing[3]
    )


NATIVE = {
    "tree": lambda: set_categorical_features(TREES["tree"](), TEXT),
    "forest": lambda: set_categorical_features(
        ensemble.RandomForestClassifier(5, random_state=0), TEXT
    ),
    "extra": lambda: set_categorical_features(
        ensemble.ExtraTreesClassifier(5, random_state=0), TEXT
    ),
    "histogram": TREES["histogram"],
    "xgboost": lambda: make_xgboost(enable_categorical=True, max_cat_to_onehot=1),
    "xgboost zero": lambda: make_xgboost(enable_categorical=True, missing=0),
    "lightgbm": lambda: make_lightgbm(cat_smooth=1),
    "lightgbm zero": lambda: make_lightgbm(zero_as_missing=True),
}


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("name", NATIVE)
def test_native_categories_and_missing_values(name, gaps):
    kinds = {"colour": "category", "grade": "category"}
    frame, labels = make_table(gaps=gaps)
    model = NATIVE[name]().fit(frame.astype(kinds), labels)
    assert_same_model(model, make_table(gaps=True)[0].astype(kinds))


@pytest.mark.parametrize("form", [np.float32, np.int64, csr_matrix])
@pytest.mark.parametrize("name", [*TREES, "logistic", "mlp"])
def test_bare_arrays(name, form):
    frame, labels = make_table()
    rows = (frame[NUMBERS] - [100, 0, 0, 0]).to_numpy() * [0.1, 1000, 1, 1]
    rows = rows * [2**25, 1, 1, 1] if form is np.int64 and name in TREES else rows
    data = rows if name == "histogram" and form is csr_matrix else form(rows)
    assert_same_model((TREES | NETWORKS)[name]().fit(data, labels), data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(
            make_one_hot_step(chain(pre.StandardScaler(), decomposition.PCA(3, whiten=True))),
            svm.SVC(kernel="linear"),
        ),
        lambda: chain(
            STEPS["bins"](),
            decomposition.TruncatedSVD(5),
            pre.StandardScaler(),
            decomposition.PCA(3),
            svm.LinearSVC(),
        ),
        lambda: GridSearchCV(
            chain(STEPS["standard"](), svm.LinearSVC()), {"linearsvc__C": [1]}, cv=2
        ),
        lambda: chain(STEPS["standard"](), "passthrough", fs.RFE(TREES["tree"](), step=3)),
        lambda: chain(STEPS["standard"](), make_xgboost(booster="dart", rate_drop=0.5)),
        lambda: chain(
            STEPS["standard"](),
            make_xgboost(num_parallel_tree=2, objective="binary:logitraw", base_score=0.3),
        ),
        lambda: chain(STEPS["standard"](), make_xgboost(objective="binary:hinge")),
        lambda: chain(
            STEPS["standard"](), make_xgboost(gamma=3, tree_method="exact", scale_pos_weight=2)
        ),
        lambda: chain(
            STEPS["standard"](), make_lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1)
        ),
        lambda: chain(STEPS["standard"](), TREES["boosting"]().set_params(loss="exponential")),
    ],
)
def test_projections_wrappers_and_options(make):
    frame, labels = make_table()
    explainer = assert_same_model(FrozenEstimator(make().fit(frame, labels)), frame)
    copy = pickle.loads(pickle.dumps(explainer.classifier))
    assert copy.classify_point(explainer.space.domain.low) in (0, 1)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_raw_boosters(name, classes):
    frame, labels = make_table(classes, gaps=True)
    frame = frame.astype({"colour": "category"}).rename(columns={"real": "a real"})
    model = NATIVE[name]().fit(frame, labels)
    booster = model.get_booster() if name == "xgboost" else model.booster_
    assert assert_same_model(booster, frame, model.predict).space.names[0] == "a real"


def test_early_stopping_uses_the_best_iteration():
    frame, labels = make_table()
    rows, flipped = frame[NUMBERS], np.r_[labels[:110], 1 - labels[110:]]
    model = make_xgboost(early_stopping_rounds=3, learning_rate=1)
    model.fit(rows[:110], labels[:110], eval_set=[(rows[90:], flipped[90:])], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    assert_same_model(model, rows)
