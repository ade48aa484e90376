"""What a claim covers: its domains, the features held fixed, and the model's rounding."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers.onnx_graphs import make_dense_model, run_model
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.reductions.verification import slopes
from sufficit.reductions.verification.dependence import PairSearch
from sufficit.solvers.contract import Outcome, Stop

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def build_housing_explainer():
    data = pd.DataFrame({"housing": ["own", "rent"] * 20, "income": np.arange(40) + 10.5})
    encoder = make_column_transformer((OneHotEncoder(), ["housing"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(data, data.housing == "own")
    return sf.Explainer(model, data), data.iloc[[1]]


def build_mlp(weights, biases, activation="relu"):
    rows = np.eye(2, len(weights[0]))
    model = MLPClassifier(len(biases[0]), activation=activation, max_iter=1).fit(rows, [0, 1])
    model.coefs_, model.intercepts_ = ([np.array(a, float) for a in p] for p in (weights, biases))
    return model


def test_universal_sentences_name_the_origin_of_the_domains():
    explainer, x = build_housing_explainer()
    for result in (
        explainer.minimum_change(x),
        explainer.minimum_change(x, frozen=["housing"]),
        explainer.minimum_reason(x),
        explainer.has_change(x, 0),
        explainer.check_reason(x, ["housing"]),
        explainer.safe_radius(x),
        explainer.output_range(),
        explainer.rank_features(x),
    ):
        assert "the domains from the data" in str(result)


def test_radius_queries_name_held_features_and_clipped_ranges():
    explainer, x = build_housing_explainer()
    assert "at every distance with housing held fixed" in str(explainer.safe_radius(x))
    for result in (
        explainer.check_robust(x, 5),
        explainer.check_reason(x, [], radius=5),
        explainer.minimal_reason(x, radius=5),
        explainer.has_reason(x, 0, radius=5),
        explainer.output_range(x, 5),
    ):
        assert "housing held fixed" in str(result) and str(result).endswith("close for income.")
    assert "income held fixed" in explainer.check_robust(x, {}).claim


def test_ball_on_a_float_column_of_whole_numbers_is_real():
    bump = sf.MLP([[[1, 1, 1]], [[1], [-2], [1]]], [[-5, -5.5, -6], [-0.25]])
    explainer = sf.Explainer(bump, np.array([[0.0], [5.0], [10.0]]))
    assert not explainer.check_robust([5.0], 1) and not explainer.check_reason([5.0], [], radius=1)
    assert explainer.safe_radius([5.0]).upper_bound == pytest.approx(0.25, rel=2e-3)


def test_guessed_domains_support_no_query_without_a_row():
    model = LogisticRegression().fit([[0, 1], [5, 2]], [0, 1])
    explainer = sf.Explainer(model)
    for call in (
        lambda: explainer.check_monotone(0),
        lambda: explainer.check_independent([0]),
        lambda: explainer.check_equivalent(model),
        lambda: explainer.check_robust([0, 1], 1),
        explainer.output_range,
    ):
        with pytest.raises(sf.InputError, match=r"data= or domains="):
            call()
    assert sf.Explainer(model, domains="boolean").check_monotone(0)


def test_sentences_state_the_finding():
    explainer = sf.Explainer(sf.Perceptron([1, 1], -1.5))
    expected = {
        "Fails: the features {x[0]} alone can change": explainer.check_independent([0]),
        "Fails: raising x[0] can raise the class.": explainer.check_monotone(0, False),
        "Fails: the features {x[0]} do not force class 1.": explainer.check_reason([1, 1], [0]),
        "Fails: there is no change of at most 1 feature.": explainer.has_change([0, 0], 1),
        "No change is needed": explainer.minimum_change([1, 1], target=1),
    }
    assert all(str(result).startswith(start) for start, result in expected.items())


def test_closest_change_with_costs_on_boolean_features():
    rows = list(product((0, 1), repeat=3))
    model = DecisionTreeClassifier(random_state=0).fit(rows, [a or (b and c) for a, b, c in rows])
    result = sf.Explainer(model, domains="boolean").minimum_change([0, 0, 0], costs=[2, 1, 1])
    assert result.closest and result.features == (0,)


def test_change_skips_a_cell_without_a_value_at_the_column_precision():
    tree = DecisionTreeClassifier().fit([[0.1], [0.14], [0.16], [0.5], [0.7]], [0, 1, 0, 0, 1])
    explainer = sf.Explainer(tree, np.array([[0.1], [0.7]]))
    assert explainer.minimum_change([0.1]).instance == [0.6]
    assert explainer.minimum_change([0.1], max_change={0: 0.2}).instance == [0.13]


@pytest.mark.parametrize("high", [39, 400])
def test_slopes_do_not_prove_independence_where_rounding_refutes_it(high):
    """The second feature cancels only in real arithmetic."""
    model = build_mlp([[[0.1, 0], [0.7, 0.7]], [[1], [-1]]], [[0, 0], [-0.3]], "identity")
    check = sf.Explainer(model, domains={0: (0, 99), 1: (0, high)}).check_independent([1])
    assert (
        check.status == "fails"
        and len({model.predict([r]).item() for r in check.counterexample}) == 2
    )


def test_monotonicity_under_rounding_needs_signs_or_a_large_increment():
    model = build_mlp([[[1, 1], [1, 1]], [[1], [-0.5]]], [[1, 1], [-500.3]])
    assert sf.Explainer(model, domains={0: (0, 999), 1: (0, 999)}).check_monotone(0)
    check = sf.Explainer(model, domains={0: (0.0, 999.0), 1: (0.0, 999.0)}).check_monotone(0)
    assert check.status != "holds" and (check.counterexample or "rounding" in check.note)
    rows = np.random.default_rng(0).normal(size=(50, 3))
    explainer = sf.Explainer(LogisticRegression().fit(rows, rows @ [1, -1, 1] > 0), rows)
    assert explainer.check_monotone(0) and explainer.check_monotone(1, increasing=False)


def test_equal_weights_in_other_floats_are_not_equivalent():
    weights, biases = [np.float32([[0.7]]), [[1.0]]], [[0.0], [-7.0]]
    single, double = (make_dense_model(weights, biases, dtype=t) for t in (np.float32, np.float64))
    explainer = sf.Explainer(single, domains={0: (0, 10)})
    assert explainer.check_equivalent(double).counterexample == [10]
    assert explainer.check_equivalent(pickle.loads(pickle.dumps(single)))


def test_exact_export_differs_on_a_row_or_only_rounding_is_undecided():
    weights, biases = (
        [np.float32([[0.3, -1], [0.9, 0.2]]), np.float32([[1], [-0.7]])],
        [[0, 1], [0]],
    )
    model, export = build_mlp(weights, biases), make_dense_model(weights, biases)
    explainer = sf.Explainer(model, domains={0: (-2.0, 2.0), 1: (-2.0, 2.0)})
    row = explainer.check_equivalent(export).counterexample
    assert model.predict([row]).item() != (run_model(export, row) >= 0).item()
    assert explainer.check_equivalent(export, tolerance=1e-3)
    with pytest.raises(sf.TimeLimitError, match=r"only rounding is undecided.*tolerance"):
        bool(explainer.check_equivalent(export, tolerance=0))


def test_neuron_limit_is_no_proof(monkeypatch):
    monkeypatch.setattr(slopes, "MAX_SPLIT_NEURONS", 0)
    monkeypatch.setattr(PairSearch, "_search_subqueries", lambda *_: Outcome(Stop.LIMIT))
    narrow_dip = sf.MLP([[[1, 1, 1]], [[1], [-2], [2]]], [[0, -0.301, -0.303], [-0.3]])
    assert sf.Explainer(narrow_dip, domains={0: (0.0, 1.0)}).check_monotone(0).status == "timeout"


@pytest.mark.parametrize("third_score", [-5, 5])
def test_only_a_tie_at_the_top_is_a_boundary(third_score, monkeypatch):
    """Class 1 briefly falls back to class 0, unless class 2 beats both everywhere."""
    monkeypatch.setattr(PairSearch, "_search_subqueries", lambda *_: Outcome(Stop.LIMIT))
    weights = [[[1, 1, 1]], [[0, 1, 0], [0, -2, 0], [0, 2, 0]]]
    model = sf.MLP(weights, [[0, -0.301, -0.303], [0, -0.3, third_score]])
    explainer = sf.Explainer(model, domains={0: (0.0, 1.0)})
    assert bool(explainer.check_monotone(0)) == (third_score > 0)
    ordered = sf.Explainer(sf.MLP([[[-1, 0, 1]]], [[0, 0.2, 0]]), domains={0: (-1.0, 1.0)})
    assert ordered.check_monotone(0) and not ordered.check_monotone(0, increasing=False)


def test_output_range_evaluates_its_start_once_for_all_classes(monkeypatch):
    rng = np.random.default_rng(0)
    explainer = sf.Explainer(sf.MLP([rng.normal(size=(20, 100))], [np.zeros(100)]))
    core_type, calls = type(explainer.classifier.core), []
    original = core_type.compute_exact_scores
    monkeypatch.setattr(
        core_type, "compute_exact_scores", lambda *a: calls.append(a) or original(*a)
    )
    result = explainer.output_range(time_limit=0)
    assert result.status == "timeout" and len(calls) == 1 and np.isfinite(result.low).all()


def test_regressor_results_report_predictions():
    rows = np.array(list(product(range(10), repeat=2)))
    explainer = sf.Explainer(LinearRegression().fit(rows, rows @ [10, 1] + 100), rows)
    change = explainer.minimum_change([2, 3], target=(150, None), margin=5)
    assert change.instance == [6, 3] and "moves the prediction from 123 to 163" in str(change)
    assert "force" in str(explainer.minimum_reason([2, 3], target=(None, 130)))
    span = explainer.output_range()
    assert (*span.low, *span.high) == pytest.approx((100, 199), rel=1e-3)
    with pytest.raises(sf.InputError, match="outside target"):
        explainer.minimum_reason([2, 3], target=(150, None))
