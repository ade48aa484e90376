import json
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from helpers import brute_force as brute
from helpers.enumeration_solver import EnumerationSolver
from helpers.onnx_graphs import make_dense_model, run_model
from helpers.random_forests import enumerate_points, make_random_classifier
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.models.product.forests import convert_to_network

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SOLVERS = ["auto", "search", "highs", "sat", EnumerationSolver()]


def list_differing_indices(a, b):
    return [i for i, (u, v) in enumerate(zip(a, b, strict=True)) if u != v]


def assert_dependence(explainer, table, ordered, read=tuple):
    """`table` maps each row to its class's rank; a missing value is `None`."""
    names = explainer.space.names
    steps = [
        (moved[0], a, b)
        for a, b in combinations(table, 2)
        if table[a] != table[b] and len(moved := list_differing_indices(a, b)) == 1
    ]
    for f, increasing in product(ordered, (True, False)):
        bad = {
            (low, high)
            for moved, a, b in steps
            if moved == f and None not in (a[f], b[f])
            for low, high in [sorted((a, b), key=lambda row: row[f])]
            if (table[low] > table[high]) == increasing
        }
        check = explainer.check_monotone(names[f], increasing)
        assert bool(check) == (not bad)
        assert check or tuple(map(read, check.counterexample)) in bad
    for features in [[f] for f in range(len(names))] + [[0, len(names) - 1], []]:
        bad = {frozenset((a, b)) for f, a, b in steps if f in features}
        check = explainer.check_independent([names[f] for f in features])
        assert bool(check) == (not bad)
        assert check or frozenset(map(read, check.counterexample)) in bad


def assert_equivalence(explainer, other, table, others, read=tuple):
    check = explainer.check_equivalent(other)
    assert bool(check) == (table == others)
    assert check or table[read(check.counterexample)] != others[read(check.counterexample)]


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: getattr(solver, "name", solver))
@pytest.mark.parametrize("kind", brute.KINDS)
def test_dependence_and_equivalence_of_boolean_models(kind, solver):
    specs = [brute.generate_spec(seed, k, 3) for seed in range(12) for k in brute.KINDS]
    for seed in range(4):
        spec = brute.generate_spec(seed, kind, 3 + seed % 2)
        explainer = sf.Explainer(spec.build(sf), solver=solver)
        assert_dependence(explainer, spec.truth_table, range(spec.n))
        for other in [spec, *[other for other in specs if other.n == spec.n][:3]]:
            assert_equivalence(explainer, other.build(sf), spec.truth_table, other.truth_table)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: getattr(solver, "name", solver))
@pytest.mark.parametrize("seed", range(3))
def test_properties_of_networks_on_integers(seed, solver):
    rng = np.random.default_rng(seed)
    shapes = (3, 4), (4, 3), (3, 1 + 2 * (seed % 2))
    weights, biases = ([rng.integers(-2, 3, s[i:]) for s in shapes] for i in (0, 1))
    model, domains = sf.MLP(weights, biases), {0: (-3, 3), 1: (0, 2), 2: [-2, 0, 3]}
    explainer = sf.Explainer(model, domains=domains, solver=solver)
    rows = list(product(range(-3, 4), range(3), domains[2]))
    table, x = dict(zip(rows, model.predict(rows), strict=True)), rows[25]
    assert_dependence(explainer, table, range(3))

    away = {z: np.abs(np.subtract(z, x)).max() for z in rows}
    nearest = min((away[z] for z in rows if table[z] != table[x]), default=np.inf)
    for radius in (0, 0.5, 1, 2.5, np.inf):
        check = explainer.check_robust(x, radius)
        assert bool(check) == (radius < nearest or nearest == np.inf)
        assert check or away[z := tuple(check.counterexample)] <= radius
        assert check or table[z] != table[x]
    result = explainer.safe_radius(x)
    assert result.status == ("optimal" if nearest < np.inf else "impossible")
    assert result.upper_bound == pytest.approx(nearest, rel=2e-3) == result.radius

    near = [z for z in rows if away[z] <= 1]
    for span, selected in ((explainer.output_range(), rows), (explainer.output_range(x, 1), near)):
        scores = model.network.compute_scores(np.array(selected, float))[0]
        assert span.status == "optimal"
        assert span.low == span.reached_low == tuple(scores.min(axis=0))
        assert span.high == span.reached_high == tuple(scores.max(axis=0))

    reasons = brute.enumerate_minimal_reasons({z: table[z] for z in near}, x)
    assert frozenset(explainer.minimal_reason(x, radius=1).features) in reasons
    assert explainer.minimum_reason(x, radius=1).size == min(map(len, reasons))


ROWS = list(product(range(5), [0.0, 1.0, 2.0, None], "abc", (0, 1)))
FRAME = pd.DataFrame(ROWS, columns=["age", "debt", "town", "sex"])
ESTIMATORS = {
    "linear": LogisticRegression(),
    "network": MLPClassifier((4,), solver="lbfgs", max_iter=30, random_state=0),
    "tree": DecisionTreeClassifier(max_depth=3, random_state=0),
    "forest": RandomForestClassifier(4, max_depth=3, random_state=0),
    "boosted": HistGradientBoostingClassifier(max_iter=4, learning_rate=0.5, min_samples_leaf=5),
}


@cache
def fit_pipeline(name, classes):
    noise = np.random.default_rng(0).normal(size=len(FRAME))
    score = FRAME.age - FRAME.debt.fillna(3) + (FRAME.town == "b") + noise
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["town"]),
        (numbers if name != "boosted" else "passthrough", ["age", "debt", "sex"]),
    )
    model = make_pipeline(columns, clone(ESTIMATORS[name]))
    model.fit(FRAME, np.digitize(score, [0.5, 2][: classes - 1]))
    return model, dict(zip(ROWS, model.predict(FRAME).tolist(), strict=True))


def mapping_to_tuple(row):
    return tuple(None if pd.isna(row[name]) else row[name] for name in FRAME)


@pytest.mark.parametrize(
    "solver",
    ["auto", "highs", EnumerationSolver()],
    ids=lambda solver: getattr(solver, "name", solver),
)
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_pipelines_on_mixed_features(name, classes, solver):
    model, table = fit_pipeline(name, classes)
    explainer = sf.Explainer(model, FRAME, solver=solver)
    assert_dependence(explainer, table, [0, 1, 3], mapping_to_tuple)
    for other in {name, "linear", "forest"}:
        assert_equivalence(
            explainer,
            fit_pipeline(other, classes)[0],
            table,
            fit_pipeline(other, classes)[1],
            mapping_to_tuple,
        )
    for x in (ROWS[50], ROWS[66]):
        near = [z for z in ROWS if abs(z[0] - x[0]) <= 1 and z[2] == x[2]]
        near = [z for z in near if z[1] == x[1] or (None not in z + x and abs(z[1] - x[1]) <= 1)]
        check = explainer.check_robust(dict(zip(FRAME, x, strict=True)), 1)
        assert bool(check) == all(table[z] == table[x] for z in near)


def test_output_range_of_forest_is_exact():
    model, _ = fit_pipeline("boosted", 2)
    span, scores = sf.Explainer(model, FRAME).output_range(), model.decision_function(FRAME)
    assert (*span.low, *span.high) == pytest.approx((scores.min(), scores.max()), abs=1e-12)
    assert model.decision_function(pd.DataFrame(span.high_rows)) == scores.max()


def test_forest_converted_to_network_keeps_scores():
    for seed in range(20):
        forest = (model := make_random_classifier(seed)).core
        points = enumerate_points(model.space.domain)
        assert np.allclose(
            convert_to_network(forest).compute_scores(points)[0], forest.compute_scores(points)[0]
        )


def test_monotone_ensemble_is_proved_structurally():
    rows = np.random.default_rng(0).normal(size=(400, 6))
    model = HistGradientBoostingClassifier(monotonic_cst=[1, -1, 0, 0, 0, 0], max_iter=30)
    model.fit(rows, rows @ [1, -1, 1, 0, 0, 0] + rows[:, 3] * rows[:, 4] > 0)
    explainer = sf.Explainer(model, rows, time_limit=20)
    assert explainer.check_monotone(0) and explainer.check_monotone(1, increasing=False)
    assert explainer.check_equivalent(model) and explainer.check_equivalent(model, tolerance=0)
    low, high = explainer.check_monotone(3).counterexample
    assert list_differing_indices(low, high) == [3] and low[3] < high[3]
    assert model.predict([low, high]).tolist() == [True, False]


def build_real_explainer(weights, biases, solver="auto", build=sf.MLP):
    domains = dict.fromkeys(range(len(weights[0])), (-2.0, 2.0))
    return sf.Explainer(build(weights, biases), domains=domains, solver=solver, time_limit=20)


@pytest.mark.parametrize("build", [sf.MLP, make_dense_model])
@pytest.mark.parametrize("solver", ["auto", "search", "highs"])
def test_real_features_despite_ties_on_the_boundary(solver, build):
    linear = build_real_explainer([[[0.3], [-0.7], [0]]], [[0.1]], solver, build)
    assert linear.check_monotone(0) and linear.check_monotone(1, False)
    assert linear.check_independent([2]) and not linear.check_monotone(1)
    doubled = sf.MLP([2 * np.float32([[0.3], [-0.7], [0]])], [2 * np.float32([0.1])])
    is_exact = build is sf.MLP
    doubled = sf.MLP([[[0.6], [-1.4], [0]]], [[0.2]]) if is_exact else doubled
    assert (
        linear.check_equivalent(doubled, time_limit=20 if is_exact else 1).status == "holds"
    ) == is_exact

    def make_kinked_network(slope, shift):
        """The score rises with x0 up to 1, and has `slope` from there on."""
        weights = [[[1, 1, 0], [0, 0, 1]], [[1], [slope - 1], [0.25]]]
        return build_real_explainer(weights, [[2, -1, 2], [shift]], solver, build)

    # The slope is a difference of two terms, which float32 rounds separately.
    assert (
        make_kinked_network(0.5, -3.4).check_monotone(0, time_limit=20 if is_exact else 1).status
        == "holds"
    ) == is_exact
    assert make_kinked_network(-0.5, -1.5).check_monotone(
        0
    )  # it falls, but nowhere near the boundary
    falling = make_kinked_network(-0.001, -3.4)
    low, high = falling.check_monotone(0).counterexample
    assert low[0] < high[0] and low[1] == high[1]
    assert (falling.predict(low), falling.predict(high)) == (1, 0)

    # x1 counts only where x0 is above 1, and the boundary is at x0 = 0.
    gated = build_real_explainer([[[1, 4], [0, 1]], [[1], [1]]], [[2, -6], [-2]], solver, build)
    assert gated.check_independent([1]) and not gated.check_independent([0])


def test_equivalence_of_real_networks():
    rng = np.random.default_rng(0)
    a, b, c, order = (
        rng.normal(size=(3, 8)),
        rng.normal(size=(8, 3)),
        rng.normal(size=8),
        rng.permutation(8),
    )
    explainer, shift = build_real_explainer([a, b], [c, [0, 0, 0]]), -np.maximum(c, 0) @ b
    assert explainer.check_equivalent(sf.MLP([a[:, order], 2 * b[order]], [c[order], [0, 0, 0]]))
    perturbed = sf.MLP([a + 0.01, b], [c, [0, 0, 0]])
    assert explainer.check_equivalent(perturbed, tolerance=0.5)
    assert not explainer.check_equivalent(sf.Explainer(perturbed), tolerance=0.001)
    shifted = sf.MLP([a, b], [c, shift])
    row = explainer.check_equivalent(shifted).counterexample
    assert explainer.predict(row) != shifted.predict(row)


@pytest.mark.parametrize("solver", ["auto", "highs"])
def test_radius_and_range_on_real_features(solver):
    weights, biases = [[[1, -1, 0, 0], [0, 0, 1, -1]], [[-1]] * 4], [[0] * 4, [1]]
    explainer, x = (
        build_real_explainer(weights, biases, solver, make_dense_model),
        [0.25, 0.0],
    )  # 1 - |x0| - |x1|
    found = explainer.safe_radius(x)
    assert found.status == "optimal" and 0.374 < found.radius <= 0.375 < found.upper_bound < 0.376
    assert run_model(make_dense_model(weights, biases), found.counterexample) < 0
    assert explainer.check_robust(x, 0.3749) and not explainer.check_robust(x, 0.3751)
    span = explainer.output_range(x, 0.5, tolerance=1e-6)
    assert span.status == "optimal"
    rounding_error = 1e-4  # of float32
    assert (
        -0.25 - rounding_error <= span.low[0] <= -0.25 and 1 <= span.high[0] <= 1 + rounding_error
    )
    assert (*span.reached_low, *span.reached_high) == pytest.approx((-0.25, 1), abs=1e-6)
    assert explainer.minimal_reason(x, radius=0.5).size == 1
    assert explainer.minimum_reason(x, radius=0.8).size == 2
    for result in (found, span, explainer.check_monotone(0)):
        assert json.loads(json.dumps(result.to_dict()))["text"] == str(result)


def test_zero_time_limit_gives_timeout():
    rng = np.random.default_rng(0)
    explainer = build_real_explainer(
        [rng.normal(size=(4, 30)), rng.normal(size=(30, 2))], [np.ones(30), [0, 0]]
    )
    for result in (
        explainer.check_monotone(0, time_limit=0),
        explainer.check_independent([0, 1], time_limit=0),
        explainer.safe_radius([0, 0, 0, 0], time_limit=0),
        explainer.output_range(time_limit=0),
    ):
        assert result.status == "timeout"


def test_bad_arguments():
    explainer = sf.Explainer(fit_pipeline("tree", 2)[0], FRAME)
    for call, message in [
        (lambda: explainer.check_monotone("town"), "categorical"),
        (lambda: explainer.check_independent(["gender"]), "gender"),
        (lambda: explainer.check_robust(FRAME[:1], -1), "radius"),
        (lambda: explainer.check_robust(FRAME[:1], float("nan")), "radius"),
        (lambda: explainer.output_range(radius=1), "both"),
        (lambda: explainer.check_equivalent(sf.Perceptron([1], 0)), "other model"),
    ]:
        with pytest.raises(sf.InputError, match=message):
            call()


def test_bisection_closes_when_proofs_are_slow():
    from sufficit.reductions.verification.bisection import BisectionInterval
    from sufficit.runtime.clock import Deadline
    from sufficit.solvers.contract import Outcome, Stop

    def solve_level(level, deadline):
        if level > 0:
            return Outcome(Stop.SOLVED, np.array([level * 0.99]))
        return Outcome(
            Stop.INFEASIBLE if level < -5 or deadline.remaining_seconds > 600 else Stop.LIMIT
        )

    interval = BisectionInterval(
        solve_level, np.sum, lambda _: 1e-3, upper=3.0, point=np.array([3.0])
    )
    interval.tighten(Deadline(1000))
    assert interval.is_closed


@pytest.mark.parametrize("increasing", [True, False])
def test_sweep_finds_counterexample_without_pair_search(increasing, monkeypatch):
    from sufficit.reductions.verification.dependence import PairSearch
    from sufficit.solvers.contract import Outcome, Stop

    monkeypatch.setattr(PairSearch, "_search_subqueries", lambda *_: Outcome(Stop.LIMIT))
    model = sf.MLP([[[1, -1], [1, -1]], [[1], [1]]], [[0, 0], [-0.5]])
    explainer = sf.Explainer(model, domains={0: (-1.0, 1.0), 1: (-1.0, 1.0)})
    low, high = explainer.check_monotone(0, increasing).counterexample
    assert low[0] < high[0] and low[1] == high[1]
    assert model.predict([low, high]) == ([1, 0] if increasing else [0, 1])


def test_phase_splitting_finds_narrow_violation(monkeypatch):
    from sufficit.reductions.verification.dependence import PairSearch
    from sufficit.solvers.contract import Outcome, Stop

    monkeypatch.setattr(PairSearch, "_search_subqueries", lambda *_: Outcome(Stop.LIMIT))
    model = sf.MLP([[[1, 1, 1]], [[1], [-2], [2]]], [[0, -0.301, -0.303], [-0.3]])
    pair = sf.Explainer(model, domains={0: (0.0, 1.0)}).check_monotone(0).counterexample
    assert pair[0] < pair[1] and model.predict(pair) == [1, 0]


def test_check_robust_names_clipped_features():
    domains = {"whole": (0, 9), "narrow": (0.0, 1.0), "wide": (-9.0, 9.0)}
    explainer = sf.Explainer(sf.Perceptron([1, 1, 1], -99), domains=domains)
    x = {"whole": 4, "narrow": 0.9, "wide": 0.0}
    assert explainer.check_robust(x, 0.5).note.endswith("for whole, narrow.")
    assert explainer.check_robust(x, 1).note.endswith("for narrow.")
    assert (
        str(explainer.check_robust(x, 0))
        == "Holds: the class is 0 within distance 0 in the declared domains."
    )
    assert str(explainer.safe_radius(x)) == "The class is 0 throughout the declared domains."
