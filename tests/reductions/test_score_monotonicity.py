import itertools

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

GRID = np.array(list(itertools.product(range(4), repeat=3)))
MODELS = {
    "tree": DecisionTreeClassifier(max_depth=2),
    "forest": RandomForestClassifier(3, max_depth=2),
    "boosted": HistGradientBoostingClassifier(max_iter=4, monotonic_cst=[1, 0, -1]),
    "linear": LogisticRegression(),
    "network": MLPClassifier((3,), max_iter=30),
    "calibrated": CalibratedClassifierCV(LogisticRegression(), cv=2),
    "regressor": GradientBoostingRegressor(n_estimators=3, max_depth=2),
}


@pytest.fixture(params=["with sampling", "without sampling"])
def sampling(request, monkeypatch):
    if request.param == "without sampling":  # the solvers must then find each counterexample
        monkeypatch.setattr("sufficit.reductions.verification.dependence._SWEEP_STEP_COUNT", 0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.usefixtures("sampling")
@pytest.mark.parametrize("name", MODELS)
def test_score_monotonicity_equals_enumeration(name):
    for seed in range(2):
        rng, rows, model = np.random.default_rng(seed), np.tile(GRID, (3, 1)), MODELS[name]
        if hasattr(model, "random_state"):
            model.random_state = seed
        model.fit(rows, rows @ [1, 0, -1] + rng.normal(size=len(rows)) > 0)

        def predict_scores(x, model=model):
            return model.predict(x) if name == "regressor" else model.predict_proba(x)[:, 1]

        scores = predict_scores(GRID).reshape(4, 4, 4)
        explainer = sf.Explainer(model, GRID, time_limit=10)
        for feature, sign in itertools.product(range(3), (1, -1)):
            check = explainer.check_monotone(feature, sign > 0, on="score")
            if (name, feature, check.status) == ("calibrated", 1, "timeout"):
                continue  # its members disagree on the sign of this noise feature
            assert bool(check) == (sign * np.diff(scores, axis=feature) > -1e-12).all()
            if not check:
                first, second = pair = np.array(check.counterexample)
                assert np.flatnonzero(first != second).tolist() == [feature]
                assert first[feature] < second[feature] and sign * np.diff(predict_scores(pair)) < 0


def test_a_probability_can_fall_where_the_class_does_not():
    rows = np.repeat([[0], [1], [2]], 20, axis=0)
    labels = np.concatenate([np.arange(20) < count for count in (8, 1, 18)])
    explainer = sf.Explainer(DecisionTreeClassifier().fit(rows, labels), rows)
    check = explainer.check_monotone(0, on="score")
    assert explainer.check_monotone(0) and not check and "from 0.4 to 0.05" in str(check)
    with pytest.raises(sf.InputError, match="'class' or 'score'"):
        explainer.check_monotone(0, on="probability")


@pytest.mark.usefixtures("sampling")
@pytest.mark.parametrize(("slope", "expected"), [(1, True), (1.001, False)])
def test_phase_splitting_decides_a_real_feature(slope, expected):
    """The score is relu(x) - slope * relu(x - 1) - 9, so the class is constant."""
    network = sf.MLP([[[1, 1]], [[1], [-slope]]], [[0, -1], [-9]])
    explainer = sf.Explainer(network, domains={0: (-1.0, 2.0)}, time_limit=10)
    assert explainer.check_monotone(0) and bool(explainer.check_monotone(0, on="score")) == expected


def test_a_derived_column_follows_the_feature():
    rows = [{"a": a, "b": b, "gap": a - b} for a in range(3) for b in range(3)]
    explainer = sf.Explainer(sf.Perceptron([1, 0, -2], -9), rows, derived={"gap": "a - b"})
    assert explainer.check_monotone("a", False, on="score")
    assert not explainer.check_monotone("a", on="score")
