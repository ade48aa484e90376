import random
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers.random_forests import enumerate_points, make_random_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.models.features import get_changed_mask
from sufficit.reductions.context import ExplainedInstance, SolveContext
from sufficit.reductions.counterfactuals import minimum_change as change
from sufficit.reductions.counterfactuals.options import ChangeOptions
from sufficit.reductions.counterfactuals.query import CounterfactualQuery
from sufficit.reductions.spatial_search import RELATIVE_TOLERANCE
from sufficit.reductions.sufficient_reasons import queries as reason
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound.forest.oracle import ForestSearch
from sufficit.solvers.branch_and_bound.network_oracle import NetworkSearch
from sufficit.solvers.distance import compute_distance


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_the_move_is_the_smallest_among_the_cheapest_changes(seed, native):
    classifier, rng = (
        make_random_classifier(seed, max_features=3, max_values=7),
        random.Random(seed),
    )
    space, oracle = classifier.space, ForestSearch(classifier.core)
    if not native:
        oracle.closest = lambda *_: None
    points = enumerate_points(space.domain)
    classes = classifier.reference_predict(points)
    weights = np.array([-1.0 if space.get_kind(f) == "categorical" else 1.0 for f in space.names])
    for _ in range(6):
        instance = ExplainedInstance.from_point(classifier, rng.choice(points), lambda point: point)
        costs = rng.choice([np.ones(len(space), int), np.array(rng.choices([1, 2], k=len(space)))])
        query = CounterfactualQuery.from_options(instance, ChangeOptions(costs=costs.tolist()))
        result = change.find_minimum_change(
            SolveContext(oracle, Deadline(), classifier.core), instance, query
        )

        def rank(point, instance=instance, costs=costs):
            return costs[get_changed_mask(point, instance.point)].sum(), compute_distance(
                point, instance.point, weights
            )

        is_blanked = (np.isnan(points) & ~np.isnan(instance.point)).any(axis=1)
        others = points[(classes != instance.predicted_class) & ~is_blanked]
        if len(others):
            assert result.closest and rank(result.instance) == min(map(rank, others))


@pytest.mark.parametrize("seed", range(60))
def test_conditions_force_the_class_and_none_can_be_widened(seed):
    classifier, rng = (
        make_random_classifier(seed, max_features=3, max_values=8),
        random.Random(seed),
    )
    space = classifier.space
    instance = ExplainedInstance.from_point(classifier, rng.choice(enumerate_points(space.domain)))
    result = reason.find_minimal_reason(
        SolveContext(ForestSearch(classifier.core), Deadline()), instance
    )
    box = space.domain.fix_features(space.get_mask(result.features), instance.point)
    for feature, _, low, high, _ in result.conditions:
        code = space.labels[feature].index if feature in space.labels else float
        box.low[feature], box.high[feature] = code(low), code(high)

    def forces_class(region):
        return (
            classifier.reference_predict(enumerate_points(region)) == instance.predicted_class
        ).all()

    assert box.contains(instance.point) and forces_class(box)
    for feature in result.features:
        step = np.arange(len(space)) == feature
        if space.get_kind(feature) != "categorical":
            if box.low[feature] > 0:
                assert not forces_class(replace(box, low=box.low - step))
            if box.high[feature] < space.domain.high[feature]:
                assert not forces_class(replace(box, high=box.high + step))


SOLVERS = ["auto", "search", "highs", "sat"]


def build_column(*values):
    return np.array(values, float)[:, None]


def build_linear_classifier(weights, intercepts, classes=(0, 1)):
    model = LogisticRegression()
    model.coef_, model.intercept_ = np.array(weights, float), np.array(intercepts, float)
    model.classes_, model.n_features_in_ = np.array(classes), len(weights[0])
    return model


def build_digit_rows(n):
    return np.array([[0] * n, [9] * n])


def get_changed_value(model, rows, start, solver):
    result = sf.Explainer(model, rows, solver=solver).minimum_change([start])
    end = result.instance[0]
    assert result.closest and model.predict(build_column(end)) != model.predict(build_column(start))
    return end


@pytest.mark.parametrize("solver", [*SOLVERS, "direct"])
def test_tree_change_is_first_value_at_column_precision(solver):
    rows = build_column(0.2, 0.4)
    tree = DecisionTreeClassifier().fit(rows, [0, 1])
    assert get_changed_value(tree, rows, 0.4, solver) == 0.2  # float32(0.3) exceeds the threshold
    rows = build_column(0, 2e-6, 4e-6)
    tree = DecisionTreeClassifier().fit(rows, [0, 1, 0])
    assert get_changed_value(tree, rows, 0.0, solver) == 2e-6
    rows = build_column(1 / 3, 4 / 3)
    tree = DecisionTreeClassifier().fit(rows, [0, 1])
    assert get_changed_value(tree, rows, 1 / 3, solver) == 0.833334
    rows = np.array([[1700000000], [1700000256]])
    tree = DecisionTreeClassifier().fit(rows, [0, 1])
    result = sf.Explainer(tree, rows, solver=solver).minimum_change(rows[0])
    assert list(result.instance) == [1700000192]


@pytest.mark.parametrize("solver", SOLVERS)
def test_booster_change_is_first_value_at_column_precision(solver):
    labels, rows = np.repeat([0, 1], 20), build_column(*np.repeat([0.21, 0.3], 20))
    stump = pytest.importorskip("xgboost").XGBClassifier(n_estimators=1, n_jobs=1).fit(rows, labels)
    assert get_changed_value(stump, rows, 0.3, solver) == 0.29
    rows = build_column(*np.repeat([0.0, 1.5], 20))
    booster = pytest.importorskip("lightgbm").LGBMClassifier(verbose=-1, n_jobs=1).fit(rows, labels)
    assert get_changed_value(booster, rows, 0.0, solver) == 0.1


@pytest.mark.parametrize("solver", SOLVERS)
def test_linear_scores_move_by_whole_steps_within_the_limits(solver):
    def find_changed_row(model, row, domains=None, **options):
        explainer = sf.Explainer(model, build_digit_rows(len(row)), domains=domains, solver=solver)
        result = explainer.minimum_change(row, **options)
        assert result.closest
        return tuple(result.instance)

    total = build_linear_classifier([[1, 1]], [-7])
    assert find_changed_row(total, [3, 3]) in [(5, 3), (3, 5)]
    assert find_changed_row(total, [4, 4]) in [(4, 3), (3, 4)]
    assert find_changed_row(total, [3, 3], frozen=[0]) == (3, 5)
    assert find_changed_row(total, [3, 3], {0: (0, 4), 1: (0, 4)}) == (4, 4)
    assert find_changed_row(build_linear_classifier([[1, -1]], [-5.5]), [12, 3], frozen=[0]) == (
        12,
        7,
    )
    levels = build_linear_classifier([[0], [1], [2]], [0, -2.5, -8], ["low", "mid", "top"])
    assert [
        find_changed_row(levels, [0], target="top"),
        find_changed_row(levels, [0]),
        find_changed_row(levels, [9]),
    ] == [
        (6,),
        (3,),
        (5,),
    ]


@pytest.mark.parametrize("native", [True, False])
def test_real_inputs_of_a_network_come_within_the_tolerance(native, monkeypatch):
    if not native:
        monkeypatch.setattr(NetworkSearch, "closest", lambda *_: None)
    rows = np.array([[0.0, 0.0, 0.0], [1.5, 1.5, 1.5], [1 / 3] * 3])
    explainer = sf.Explainer(build_linear_classifier([[2, 3, 1]], [-5.5]), rows, solver="search")
    result = explainer.minimum_change(rows[0])
    assert result.closest and result.features == (0, 1)
    assert 2 < sum(result.instance) <= 2 * (1 + 2 * RELATIVE_TOLERANCE)


@pytest.mark.parametrize("seed", range(8))
def test_find_alone_moves_as_little_as_the_search_on_real_features(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(200, 4))
    model = RandomForestClassifier(5, max_depth=3, random_state=0)
    model.fit(rows, (rows > -0.3).sum(axis=1) == 4)
    explainer = sf.Explainer(model, rows, solver="search")
    native = explainer.minimum_change(rows[0])
    monkeypatch.setattr(ForestSearch, "closest", lambda *_: None)
    generic = explainer.minimum_change(rows[0])
    moves = [np.abs(result.instance - rows[0]).sum() for result in (native, generic)]
    assert native.closest and generic.closest and moves[0] == pytest.approx(moves[1], rel=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_conditions_read_as_intervals(solver):
    sizes = ["small", "medium", "large"]
    values = [[6, 24, 25, 72], [10, 17, 18, 30, 31, 80], [0.5, 1.5, 2.5], ["own", "rent"], sizes]
    frame = pd.DataFrame(product(*values), columns=["duration", "age", "rate", "housing", "size"])
    frame["size"] = pd.Categorical(frame["size"], sizes, ordered=True)
    good = frame.eval("duration <= 24 and 18 <= age <= 30 and rate > 1 and housing == 'own'")
    encoders = (OneHotEncoder(), ["housing"]), (OrdinalEncoder(categories=[sizes]), ["size"])
    columns = make_column_transformer(*encoders, remainder="passthrough")
    good &= frame["size"] != "large"
    model = make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(frame, good)
    result = sf.Explainer(model, frame, solver=solver).minimal_reason(frame[good].iloc[0])
    assert [condition.text for condition in result.conditions] == [
        "duration <= 24",
        "18 <= age <= 30",
        "rate >= 1.0001",
        "housing is own",
        "size <= medium",
    ]


def test_conditions_on_missing_values():
    frame = pd.DataFrame({"income": [1.5, 2.5, np.nan, np.nan]})
    explainer = sf.Explainer(DecisionTreeClassifier().fit(frame, [0, 0, 1, 1]), frame)
    texts = [explainer.minimal_reason(frame.iloc[row]).conditions[0].text for row in (0, 2)]
    assert texts == ["income is not missing", "income is missing"]


@pytest.mark.parametrize("solver", ["auto", "search", "highs"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_real_bound_on_a_slope_is_near_the_boundary_and_inside_it(solver, sign):
    explainer = sf.Explainer(
        build_linear_classifier([[3 * sign]], [-1]), build_column(-2.5, 2.5), solver=solver
    )
    (condition,) = explainer.minimal_reason([-sign * 1.0]).conditions
    _, relation, written = condition.text.split()
    proved = condition.high if sign > 0 else condition.low
    assert relation == ("<=" if sign > 0 else ">=") and len(written) <= 7
    assert 0.33 <= sign * float(written) <= sign * proved <= 1 / 3
