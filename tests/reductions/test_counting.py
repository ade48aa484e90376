import json
import math
import random
from decimal import Decimal
from fractions import Fraction
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from helpers import brute_force as brute
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier
from pysat.solvers import Solver
from scipy import stats
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.encoder.cnf.formula import Cnf
from sufficit.models.classifier import Classifier
from sufficit.models.features import FeatureSpace, Region
from sufficit.models.native.mlp import classify_exactly
from sufficit.reductions.counting import search
from sufficit.reductions.counting.query import count_completions
from sufficit.reductions.hardness import cnf_network
from sufficit.runtime.clock import Deadline
from sufficit.solvers import registry
from sufficit.solvers.approxmc import ApproxMc
from sufficit.solvers.contract import Capability, ModelCount

needs_approxmc = pytest.mark.skipif(not find_spec("pyapproxmc"), reason="needs pyapproxmc")
ALL_SOLVERS = [
    *("auto", "direct", "direct:dp", "direct:mitm", "direct:fptas", "search", "sample", "sat"),
    pytest.param("approxmc", marks=needs_approxmc),
]


def count_by_brute_force(table, fixed, target=1):
    rows = [x for x in table if all(x[i] == value for i, value in fixed.items())]
    return sum(table[x] == target for x in rows), len(rows)


def assert_counts(spec, solver, seed):
    explainer, rng = sf.Explainer(spec.build(sf)), random.Random(seed)
    for fraction in (0, 0.4, 1):
        fixed = {i: rng.randint(0, 1) for i in range(spec.n) if rng.random() < fraction}
        target = rng.choice(explainer.classifier.classes)
        result = explainer.count(fixed, target=target, solver=solver)
        value, total = count_by_brute_force(spec.truth_table, fixed, target)
        assert (result.status, result.proof, result.total) == ("exact", "exact", total)
        assert result.value == result.lower == result.upper == value
        assert {type(result.value), type(result.lower), type(result.upper), type(total)} == {int}


@pytest.mark.parametrize("solver", ["auto", "search", "sat"])
@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_exact_solvers_equal_brute_force(solver, kind, seed):
    assert_counts(brute.generate_spec(seed, kind, 8), solver, seed)


@pytest.mark.parametrize("solver", ["direct", "direct:dp", "direct:mitm"])
@pytest.mark.parametrize("pool", brute.POOLS)
@pytest.mark.parametrize("seed", range(4))
def test_perceptron_algorithms_equal_brute_force(solver, pool, seed):
    if solver == "direct:dp" and pool not in ("small", "thirds"):
        pool, seed = "small", seed + len(pool) * 10
    assert_counts(brute.generate_spec(seed, "perceptron", 10, pool), solver, seed)


@needs_approxmc
@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_approxmc_is_exact_on_small_models(kind, seed):
    assert_counts(brute.generate_spec(seed, kind, 6), "approxmc", seed)


def run_count(classifier, region=None, **options):
    return count_completions(classifier, Deadline(60), region, **options)


def assert_weighted_counts(classifier, solver, seed):
    """Count every class on a mixed domain, with equal and then with stated probabilities."""
    rng, space = random.Random(seed), classifier.space
    fixed = np.array([rng.random() < 0.2 for _ in range(len(space))])
    region = space.domain.fix_features(fixed, rng.choice(enumerate_points(space.domain)))
    points = enumerate_points(region)
    classes, row_probabilities, declared = (
        classifier.reference_predict(points),
        [Fraction(1)] * len(points),
        {},
    )
    for feature in np.flatnonzero(region.free_mask).tolist():
        codes = np.nan_to_num(points[:, feature], nan=99)
        weights = {code: rng.choice([0, 1, 2, 10**9]) for code in np.unique(codes).tolist()}
        weights[codes[0]] += 1
        distribution = {code: Fraction(w, sum(weights.values())) for code, w in weights.items()}
        declared[feature] = {
            None if c == 99 else space.decode_value(feature, c): p for c, p in distribution.items()
        }
        row_probabilities = [
            compute_probability * distribution[code]
            for compute_probability, code in zip(row_probabilities, codes, strict=True)
        ]
    for label in classifier.classes[:3]:
        result = run_count(classifier, region, target=label, solver=solver)
        assert result.status == "exact"
        assert (result.value, result.total) == ((classes == label).sum(), len(points))
        if solver != "approxmc":
            result = run_count(
                classifier, region, target=label, solver=solver, probabilities=declared
            )
            expected = sum(np.array(row_probabilities)[classes == label])
            assert (result.status, Fraction(result.value, result.total)) == ("exact", expected)


def mixed_network(seed):
    network, question, _ = make_random_question(seed, integer_weights=seed % 2)
    cells = network.cells
    ends = (
        np.fmin.reduceat(cells.low, cells.start[:-1]),
        np.fmax.reduceat(cells.high, cells.start[:-1]),
    )
    domain = Region(*ends, np.isnan(cells.low[cells.start[1:] - 1]))
    space = FeatureSpace(range(len(question.anchor)), domain, cells.integral)
    classes = tuple(range(max(2, network.n_outputs)))
    return Classifier(space, network, classes, partial(classify_exactly, network))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("solver", ["auto", "search"])
def test_mixed_domains_equal_brute_force(solver, seed):
    assert_weighted_counts(make_random_classifier(seed), solver, seed)
    assert_weighted_counts(mixed_network(seed), solver, seed)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("solver", ["sat", pytest.param("approxmc", marks=needs_approxmc)])
def test_formulas_count_mixed_domains(solver, seed):
    assert_weighted_counts(make_random_classifier(seed, max_features=3, max_values=4), solver, seed)


@pytest.mark.parametrize("pool", brute.POOLS)
@pytest.mark.parametrize("seed", range(6))
def test_search_with_pruning_equals_enumeration(pool, seed, monkeypatch):
    monkeypatch.setattr(
        search, "has_sparse_first_layer", lambda network: True
    )  # a table of 8 points
    assert_counts(brute.generate_spec(seed + 50, "mlp", 10, pool), "search", seed)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_ignored_features_and_constant_models(solver):
    for unused in (3, 60):
        explainer = sf.Explainer(sf.Perceptron([1, *[0] * unused, 1], -0.5), solver=solver)
        for fixed, expected in ({}, 3), ({0: 0}, 1), ({0: 0, unused + 1: 0}, 0), ({0: 1}, 2):
            result = explainer.count(fixed)
            assert result.lower <= expected << unused <= result.upper
            assert result.total == 4 << unused >> len(fixed)
            assert result.status == "exact" or (solver == "sample" and expected)
    for bias, expected in (-1, 0), (0, 2**70):
        result = sf.Explainer(sf.Perceptron([0] * 70, bias)).count(solver=solver)
        assert result.value == expected and result.status != "timeout"


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_one_accepted_input_among_two_to_the_sixty(solver):
    models = [sf.Perceptron([1] * 60, -60)]
    if not solver.startswith("direct"):
        models.append(cnf_network(60, [[v] for v in range(1, 61)]))
    for model in models:
        result = sf.Explainer(model).count(epsilon=0.2, solver=solver)
        assert (result.lower, result.value, result.upper, result.total) == (1, 1, 1, 2**60)


def test_a_formula_with_few_models_is_counted_exactly():
    rng = random.Random(3)
    clauses = [[v * rng.choice([1, -1]) for v in rng.sample(range(1, 46), 3)] for _ in range(185)]
    with Solver(name="glucose4", bootstrap_with=clauses) as solver:
        expected = sum(1 for _ in solver.enum_models())
    assert expected > 1
    for name in ("auto", "search", "sat"):
        result = sf.Explainer(cnf_network(45, clauses)).count(solver=name)
        assert (result.status, result.value) == ("exact", expected)


def test_a_long_diagram_gives_a_count_of_any_size():
    n = 30_000
    nodes = {i: (i, i + 1 if i + 1 < n else False, True) for i in range(n)}
    result = sf.Explainer(sf.DecisionDiagram(n, nodes, 0)).count(target=1)
    assert result.value == 2**n - 1 and result.probability == 1
    assert "7.941e+9030" in str(result)
    assert Decimal(json.loads(json.dumps(result.to_dict()))["total"]) == 2**n


def test_many_short_weights_are_counted_exactly():
    result = sf.Explainer(sf.Perceptron([3] * 150 + [-3] * 150, -30)).count()
    assert result.value == sum(math.comb(300, k) for k in range(160, 301))


@pytest.mark.parametrize("epsilon", [0.02, 0.3, 1])
@pytest.mark.parametrize("seed", range(6))
def test_fptas_bounds_contain_the_exact_count(epsilon, seed):
    rng = random.Random(seed)
    weights = [rng.choice([rng.gauss(0, 1), 0.1, -0.3, 1e-9]) for _ in range(24)]
    explainer = sf.Explainer(sf.Perceptron(weights, rng.choice([0, -4, 0.3])))
    options = {"target": seed % 2, "probabilities": {0: 0.25} if seed > 3 else None}
    exact = explainer.count(solver="direct:mitm", **options).value
    result = explainer.count(solver="direct:fptas", epsilon=epsilon, **options)
    assert result.lower <= exact <= result.upper <= result.lower * (1 + epsilon)
    assert (result.solver, result.proof, result.delta) == ("direct:fptas", "exact", 0)


def test_sampling_misses_no_more_often_than_delta_allows():
    explainer = sf.Explainer(sf.Perceptron([1] * 60, -34))
    exact = explainer.count().value
    runs = [explainer.count(solver="sample", epsilon=0.3, delta=0.1, seed=s) for s in range(200)]
    assert sum(not run.lower <= exact <= run.upper for run in runs) <= 20
    assert all(run.upper / 1.3001 <= run.value <= run.lower * 1.3001 for run in runs)
    assert {(run.status, run.proof, run.delta) for run in runs} == {
        ("approximate", "statistical", 0.1)
    }
    assert len({run.value for run in runs}) > 20
    assert explainer.count(solver="sample", epsilon=0.3, delta=0.1, seed=7).value == runs[7].value


def test_rare_class_of_large_perceptron_uses_importance_sampling():
    """Two weights that are not in any whole ratio leave a count with a closed form."""
    explainer = sf.Explainer(sf.Perceptron([1.0] * 400 + [-math.pi] * 400, 150.3))
    ones = others = [math.comb(400, k) for k in range(401)]
    exact = sum(
        n * sum(ones[max(0, math.ceil(math.pi * k - 150.3)) :]) for k, n in enumerate(others)
    )
    for seed in range(2):
        result = explainer.count(epsilon=0.1, delta=1e-4, seed=seed)
        assert (result.status, result.solver) == ("approximate", "sample")
        assert result.lower <= exact <= result.upper and result.probability < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_sampling_on_mixed_domains(seed):
    for classifier in make_random_classifier(seed), mixed_network(seed):
        exact, result = run_count(classifier), run_count(classifier, solver="sample", delta=1e-4)
        assert result.status != "timeout" and result.lower <= exact.value <= result.upper


@needs_approxmc
def test_approxmc_misses_no_more_often_than_delta_allows():
    """The library alone would lose a factor 2 for each of the variables that simplify away."""
    cnf, exact = Cnf(12, [[1, 2], [1, -2], [3, 4], [5, 6, 7]]), 3 * 7 * 2**6
    options = {"epsilon": 0.8, "delta": 0.2, "seconds": 60}
    runs = [ApproxMc().count_models(cnf, range(1, 13), seed=s, **options) for s in range(200)]
    assert not any(run.certain for run in runs)
    assert sum(not run.lower <= exact <= run.upper for run in runs) <= 40


@needs_approxmc
def test_approxmc_brackets_a_model_with_float_weights():
    rng = random.Random(0)
    explainer = sf.Explainer(sf.Perceptron([rng.gauss(0, 1) for _ in range(14)] + [0] * 30, 0.2))
    result = explainer.count(solver="approxmc", epsilon=0.8, delta=0.2)
    assert (result.status, result.proof, result.solver) == (
        "approximate",
        "statistical",
        "approxmc",
    )
    assert result.lower <= explainer.count().value <= result.upper


def test_auto_answers_without_approxmc(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: name != "pyapproxmc")
    explainer = sf.Explainer(cnf_network(60, [[v] for v in range(1, 41)] + [[41, 42]]))
    assert explainer.count(epsilon=0.1).value == 3 << 18
    with pytest.raises(sf.UnsupportedError, match="pyapproxmc"):
        explainer.count(solver="approxmc")


def test_a_counter_plugs_in():
    class Listing:
        name, capabilities = "listing", frozenset({Capability.COUNT})

        def count_models(self, cnf, projection, **options):
            with Solver(name="glucose4", bootstrap_with=cnf.clauses) as solver:
                signs = product((1, -1), repeat=len(projection))
                n = sum(solver.solve(np.multiply(projection, s).tolist()) for s in signs)
            return ModelCount(n, n, n, certain=True)

    result = sf.Explainer(sf.Perceptron([3, -2, 2, 1, 0], -3)).count(solver=Listing())
    assert (result.value, result.solver) == (14, "listing")


@pytest.mark.parametrize("solver", ["auto", "search", "sat"])
def test_timeout_keeps_deterministic_bounds(solver):
    rng = np.random.default_rng(0)
    model = sf.MLP([rng.normal(size=(44, 6)), rng.normal(size=(6, 1))], [np.zeros(6), [0]])
    explainer = sf.Explainer(model)
    likely = explainer.count(epsilon=0.05, delta=1e-6)
    result = explainer.count(epsilon=0, solver=solver, time_limit=0.4)
    assert (result.status, result.proof) == ("timeout", "exact") and result.seconds < 2
    assert result.lower <= likely.upper and likely.lower <= result.upper and result.value > 0
    assert str(result).startswith("Undecided")
    assert explainer.count(solver=solver, time_limit=0).status == "timeout"


def test_real_features_give_a_probability():
    from scipy import stats
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    data = np.array([[0.0, 0.5], [1.0, 0.5], [3.0, 1.5], [4.0, 1.5]] * 5)
    labels = np.where(data[:, 0] > 2, "yes", "no")
    forest = RandomForestClassifier(3, bootstrap=False, max_features=None, random_state=0)
    for model in DecisionTreeClassifier(), forest:
        explainer = sf.Explainer(model.fit(data[:, :1], labels), domains={0: (0.0, 10.0)})
        result = explainer.count()
        assert (result.status, result.label) == ("exact", "yes") and "uniform" in str(result)
        assert result.probability == pytest.approx(0.8)
        result = explainer.count(probabilities={0: stats.expon()}, target="no")
        assert result.probability == pytest.approx(stats.expon.cdf(2) / stats.expon.cdf(10))
    triangle = sf.Explainer(sf.Perceptron([1, 1], -3), domains={0: (0.0, 2.0), 1: (0.0, 2.0)})
    for solver, proof in ("search", "exact"), ("sample", "statistical"):
        result = triangle.count(solver=solver, epsilon=0.05, delta=1e-4)
        assert (result.status, result.proof) == ("approximate", proof)
        assert result.lower <= result.total / 8 <= result.upper


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_reference_predict_decides_ties(solver):
    from sklearn.linear_model import LogisticRegression

    rows = np.array(list(product((0, 1), repeat=6)))
    model = LogisticRegression().fit(rows, rows[:, 0])
    model.coef_, model.intercept_ = np.array([[0.1, 0.2, 0.3, -0.3, -0.1, 0.4]]), np.array([-0.3])
    if solver == "direct:dp":
        model.coef_, model.intercept_ = np.round(model.coef_ * 10), np.array([-3.0])
    result = sf.Explainer(model, domains="boolean").count(solver=solver, delta=1e-4)
    assert result.status != "timeout"
    assert result.lower <= sum(model.predict([row])[0] for row in rows) <= result.upper


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": -0.1}, "epsilon"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"epsilon": 2}, "epsilon"),
        ({"delta": 0}, "delta"),
        ({"delta": 1}, "delta"),
        ({"seed": 0.5}, "seed"),
        ({"partial": {7: 1}}, "unknown feature"),
        ({"target": 5}, "unknown class"),
        ({"solver": "highs"}, "auto, direct.*sample, sat"),
        ({"solver": "direct"}, "auto, search"),
        ({"solver": "sample", "epsilon": 0}, "exact count"),
        ({"probabilities": {0: 1.5}}, "from 0 to 1"),
        ({"probabilities": {0: {0: 0.5, 1: 0.4}}}, "add up"),
        ({"probabilities": {0: {2: 1}}}, "not a value"),
        ({"probabilities": [0.5]}, "one for each"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.Explainer(cnf_network(3, [[1, 2]])).count(**options)


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_probable_reasons_reach_the_threshold_and_are_minimal(kind, seed):
    spec, threshold = brute.generate_spec(seed, kind, 8), [0.6, 0.875, 1][seed % 3]
    x = brute.generate_row(seed, spec.n)
    reason = sf.Explainer(spec.build(sf)).probable_reason(x, threshold)

    def compute_probability(features):
        return Fraction(
            *count_by_brute_force(
                spec.truth_table, {i: x[i] for i in features}, spec.truth_table[x]
            )
        )

    assert (reason.status, reason.proof) == ("minimal", "exact")
    assert threshold <= reason.probability == float(compute_probability(reason.features))
    assert all(compute_probability(set(reason.features) - {i}) < threshold for i in reason.features)


def test_sampled_probable_reason_is_smaller_than_sufficient_reason():
    explainer, x = sf.Explainer(sf.Perceptron([1] * 60, -30)), [1] * 60
    reason = explainer.probable_reason(x, 0.9, solver="sample")
    assert (reason.status, reason.proof) == ("approximate", "statistical") and reason.size < 12
    assert (
        explainer.count(dict.fromkeys(reason.features, 1)).probability >= reason.probability >= 0.9
    )
    assert explainer.probable_reason(x, 0.9, probabilities=[0.9] * 60).size == 0
    with pytest.raises(sf.InputError, match="threshold"):
        explainer.probable_reason(x, 95)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("low", "high"), [(8.0, 9.0), (20.0, 22.0), (0.0, 24.0)])
@pytest.mark.parametrize("solver", ["auto", "sample"])
def test_truncated_distribution_is_accurate_in_both_tails(sign, low, high, solver):
    threshold = low + (0.125 if low else 12)
    rows = sign * np.array([[threshold - 0.125], [threshold + 0.125]])
    tree = DecisionTreeClassifier().fit(rows, [0, 1])
    explainer = sf.Explainer(tree, domains={0: tuple(sorted([sign * low, sign * high]))})
    result = explainer.count(probabilities={0: stats.norm()}, solver=solver, delta=1e-6)
    expected = stats.truncnorm(low, high).sf(threshold)
    tolerance = 1e-4 if result.status == "exact" else 0.1
    assert result.probability == pytest.approx(expected, rel=tolerance, abs=0)


def test_small_interval_of_a_uniform_feature_keeps_relative_accuracy():
    tree = DecisionTreeClassifier().fit([[0.0], [2.0**-18]], [1, 0])
    result = sf.Explainer(tree, domains={0: (0.0, 1e12)}).count()
    assert result.probability == pytest.approx(2.0**-19 / 1e12, rel=1e-6, abs=0)


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_probable_reason_at_threshold_1_is_minimal_under_the_probabilities(kind, seed):
    spec, rng = brute.generate_spec(seed, kind, 6), random.Random(seed)
    x, explainer = brute.generate_row(seed, spec.n), sf.Explainer(spec.build(sf))
    probabilities = [rng.choice([0.0, 0.5, 1.0]) for _ in x]
    reason = explainer.probable_reason(x, 1.0, probabilities=probabilities)

    def is_certain(features):
        return all(
            label == spec.truth_table[x]
            for row, label in spec.truth_table.items()
            if all(
                value == x[i] if i in features else probabilities[i] != 1 - value
                for i, value in enumerate(row)
            )
        )

    assert reason.status == "minimal" and is_certain(reason.features)
    assert not any(is_certain(set(reason.features) - {i}) for i in reason.features)
