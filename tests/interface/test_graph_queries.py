"""Explainer queries on imported networks, checked against their runtimes."""

from itertools import product

import numpy as np
import onnx
import pytest
from helpers.onnx_graphs import make_dense_model, make_model, make_node, run_model
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

import sufficit as sf
from sufficit.bounds.batched.dense_form import DenseReducer
from sufficit.display.geometry import get_image
from sufficit.importers.onnx.model import import_onnx
from sufficit.models.question import Question
from sufficit.runtime.clock import Deadline
from sufficit.solvers.branch_and_bound.network_oracle import NetworkSearch

generator = np.random.default_rng(0)
AFFINE = make_model(
    [make_node("Mul", "x a", "p"), make_node("Add", "p b")], [1, 1], a=[0.7], b=[-70]
)
SMOOTH = make_model(
    [
        make_node("Conv", "x k", "c"),
        make_node("Tanh", "c", "t"),
        make_node("Flatten", "t", "f"),
        make_node("Gemm", "f w"),
    ],
    [1, 2, 2, 2],
    k=generator.normal(size=(2, 2, 1, 2)),
    w=generator.normal(size=(4, 3)),
)
IMAGES = generator.uniform(-1, 1, (40, 2, 2, 2)).astype(np.float32)


def classify(rows):
    model = import_onnx(SMOOTH)
    return model.scores(np.reshape(rows, (-1, 8))).argmax(axis=1)


@pytest.fixture(scope="module")
def explainer():
    return sf.Explainer(SMOOTH, IMAGES, time_limit=20)


@pytest.mark.parametrize("high", [100, 5000])
def test_claims_cover_rounding_on_large_integer_domains(high):
    explainer = sf.Explainer(AFFINE, domains={0: (0, high)})
    assert explainer.minimum_change([50]).instance == [100]
    assert explainer.check_robust([50], 50).status == "fails"
    assert explainer.count().value == high - 99


def test_claims_cover_rounding_on_real_domains():
    explainer = sf.Explainer(AFFINE, domains={0: (0.0, 100.0)})
    assert explainer.minimum_change([50.0]).status != "impossible"
    assert explainer.check_robust([50.0], 50).status != "holds"
    assert explainer.check_robust([50.0], 49.99).status == "holds"


def test_input_that_cancels_in_real_arithmetic_stays_relevant():
    nodes = [make_node("Add", "x a", "s"), make_node("Sub", "s x", "d"), make_node("Sub", "d a")]
    proto = make_model(nodes, [1, 1], a=[0.3])
    expected = [run_model(proto, [x])[0] >= 0 for x in range(9)]
    assert len(set(expected)) == 2
    for solver in ("auto", "search"):
        explainer = sf.Explainer(proto, domains={0: (0, 8)}, solver=solver)
        assert explainer.minimum_change([0]).status == "optimal"


def test_robustness_and_radius_of_smooth_network(explainer):
    x = IMAGES[0]
    radius = explainer.safe_radius(x, tolerance=0.01)
    assert radius.status == "optimal" and radius.counterexample.shape == x.shape
    assert classify(radius.counterexample) != classify(x)
    assert explainer.check_robust(x, radius.radius)
    low, high = IMAGES.min(axis=0), IMAGES.max(axis=0)
    corners = x + radius.radius * np.reshape(list(product((-1, 1), repeat=8)), (-1, 2, 2, 2))
    assert (classify(corners.clip(low, high)) == classify(x)).all()


def test_output_range_of_smooth_network(explainer):
    span = explainer.output_range(IMAGES[0], 0.1, tolerance=0.01)
    rows = (IMAGES[0] + generator.uniform(-0.1, 0.1, (50, 2, 2, 2))).clip(
        IMAGES.min(0), IMAGES.max(0)
    )
    scores = np.array([run_model(SMOOTH, row) for row in rows])
    assert span.status == "optimal"
    assert (scores >= span.low).all() and (scores <= span.high).all()


def test_reason_of_smooth_network_is_drawn_on_the_image(explainer):
    reason = explainer.minimal_reason(IMAGES[0], radius=0.8)
    assert reason.status == "minimal" and reason.size
    free = ~np.isin(np.arange(8), reason.features).reshape(2, 2, 2)
    rows = IMAGES[0] + free * generator.choice([-0.8, 0.8], (200, 2, 2, 2))
    assert (classify(rows.clip(IMAGES.min(0), IMAGES.max(0))) == classify(IMAGES[0])).all()
    image = get_image(reason.to_brief_dict())
    assert image.shape == (2, 2) and image.marked == sorted({i % 4 for i in reason.features})


def test_boolean_queries_on_smooth_network_match_enumeration():
    explainer, points = sf.Explainer(SMOOTH, domains="boolean"), list(product((0, 1), repeat=8))
    classes = classify(points)
    for index in (0, 77, 255):
        distances = np.abs(np.subtract(points, points[index])).sum(axis=1)
        change = explainer.minimum_change(points[index])
        assert (change.status, change.size) == (
            "optimal",
            distances[classes != classes[index]].min(),
        )
    assert explainer.count(target=1).value == (classes == 1).sum()
    reason = explainer.minimum_reason(points[77])
    is_fixed = (np.array(points) == points[77])[:, reason.features].all(axis=1)
    assert reason.status == "optimal" and (classes[is_fixed] == classes[77]).all()


def test_queries_that_require_dense_layers_report_it(explainer):
    with pytest.raises(sf.UnsupportedError, match="'highs' needs dense ReLU layers"):
        explainer.check_robust(IMAGES[0], 0.1, solver="highs")
    for query in (
        lambda: explainer.check_monotone(0),
        lambda: explainer.check_independent([0]),
        lambda: explainer.check_equivalent(SMOOTH),
    ):
        try:
            assert query().status in ("fails", "holds")
        except sf.UnsupportedError as error:
            assert "needs dense ReLU layers" in str(error)


def test_data_in_another_layout_is_refused():
    proto = make_model([make_node("Flatten", "x")], [1, 3, 2, 2])
    with pytest.raises(sf.InputError, match="transpose data"):
        sf.Explainer(proto, np.zeros((4, 2, 2, 3)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("activation", ["tanh", "logistic"])
def test_smooth_perceptrons_match_enumeration(activation):
    rows = np.array(list(product(range(4), repeat=3)))
    options = {"activation": activation, "solver": "lbfgs", "max_iter": 40, "random_state": 0}
    model = MLPClassifier((4, 3), **options).fit(rows, rows.sum(axis=1) > 4)
    explainer, classes = sf.Explainer(model, rows), model.predict(rows)
    for index in (0, 21, 63):
        expected = (rows != rows[index]).sum(axis=1)[classes != classes[index]].min()
        assert explainer.minimum_change(rows[index]).size == expected
    regressor = MLPRegressor(hidden_layer_sizes=(4,), **options).fit(rows, rows.sum(axis=1))
    change = sf.Explainer(regressor, rows).minimum_change(rows[0], target=(4.5, None))
    assert change.size == (rows > 0).sum(axis=1)[regressor.predict(rows) >= 4.5].min()


def test_linear_regressor_is_a_regressor():
    attributes = {"coefficients": [10.0, -3.0], "intercepts": [-42.0], "domain": "ai.onnx.ml"}
    proto = make_model([make_node("LinearRegressor", "x", **attributes)], [None, 2])
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    explainer = sf.Explainer(proto, domains={0: (0, 9), 1: (0, 9)})
    assert explainer.predict([0, 0]) == -42
    with pytest.raises(sf.InputError, match="regressor"):
        explainer.minimum_change([0, 0])
    assert explainer.minimum_change([0, 0], target=(8, 20)).instance == [5, 0]
    expected = sum(8 <= 10 * a - 3 * b - 42 <= 20 for a in range(10) for b in range(10))
    assert explainer.count(target=(8, 20)).value == expected


@pytest.mark.parametrize("tail", ["Sigmoid", "Softmax"])
def test_threshold_follows_the_runtime_probability(tail):
    weights = [[0.3], [-0.2]] if tail == "Sigmoid" else [[0.1, 0.4], [0.1, -0.1]]
    proto = make_dense_model([weights], [np.zeros(len(weights[0]))], make_node(tail, "z"))
    expected = sum(run_model(proto, x)[-1] >= 0.7 for x in product(range(10), repeat=2))
    assert (
        sf.Explainer(proto, domains={0: (0, 9), 1: (0, 9)}, threshold=0.7).count().value == expected
    )


def test_monotonicity_from_signs_covers_a_scaled_input():
    nodes = [make_node("Mul", "x s", "h"), make_node("Gemm", "h w b")]
    proto = make_model(nodes, [1, 2], s=[0.3, 0.7], w=[[0.9], [-0.4]], b=[0.1])
    explainer = sf.Explainer(proto, domains={0: (-1.0, 1.0), 1: (-1.0, 1.0)})
    assert explainer.check_monotone(0).status == "holds"
    assert explainer.check_monotone(1).status == "fails"


@pytest.mark.parametrize("solver", ["auto", "search", "sat", "highs"])
def test_feature_whose_columns_cancel_in_a_pipeline_stays_relevant(solver):
    rows = np.array(list(product(range(2), range(9))))
    # Which column order leaves a rounding error depends on the BLAS library's summation order.
    for order in [1, 0, 1], [0, 1, 1], [1, 1, 0]:
        columns = make_column_transformer(*(("passthrough", [index]) for index in order))
        model = make_pipeline(columns, LogisticRegression()).fit(rows, rows[:, 0])
        model[-1].coef_[:] = np.insert([1.0, -1.0], order.index(0), 0.3)
        model[-1].intercept_[:] = -0.3
        if len({model.predict([[1, value]]).item() for value in range(9)}) == 2:
            break
    else:
        pytest.fail("no column order makes the class depend on rounding")
    explainer = sf.Explainer(model, rows, solver=solver)
    for value in range(3):
        assert explainer.check_reason([1, value], [0]).status == "fails"
    assert sf.Explainer(model, rows).count().value == sum(
        model.predict([row]).item() for row in rows
    )


def test_dense_form_keeps_an_input_that_cancels():
    nodes = [make_node("Add", "x a", "s"), make_node("Sub", "s x", "d"), make_node("Sub", "d a")]
    proto = make_model(nodes, [1, 1], a=[0.3])
    classes = [run_model(proto, [x])[0] >= 0 for x in range(9)]
    classifier = sf.Explainer(proto, domains={0: (0, 8)}).classifier
    goal = classifier.get_flip_goal(int(classes[0]))
    question = Question(classifier.space.domain, goal, np.zeros(1))
    network, question = DenseReducer(classifier.core, "test").reduce_question(question, Deadline())
    assert NetworkSearch(network).find(question, Deadline(20)).point is not None
