"""Seeded small models, each with the class of every row according to its own `predict`."""

import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib import import_module
from importlib.util import find_spec
from itertools import combinations, pairwise, product
from math import isnan, nan

import numpy as np
from onnx.reference import ReferenceEvaluator

import sufficit as sf
from helpers import brute_force as brute
from helpers.onnx_graphs import make_dense_model

DOMAINS = ([0, 1], [0, 1], [0, 1, 2], [-2, -1, 0, 1], [5], [1000, 1001, 1002])
ODD_DOMAINS = ([6, 12, 24], [0.1, 0.2, 0.3], [-1e9, 1e-9, 1.0], [2**24 - 1, 2**24, 2**24 + 1])
REAL_VALUES = (
    [0.1, 0.2, 0.3],
    [-1e9, 1e-9, 0.5],
    [-1e-40, 0.0, 1e-36],
    [1.0, 1 + 2**-23, 1 + 2**-22],
    [2**24 + 0.5, 2**24 + 2.0, 2**24 + 4.0],
)
HARSH_POOLS = (
    [2**53, 2**53 + 1, -(2**53), -(2**53) - 1, 1, -1, 0],
    [1.0, -1.0, 1 + 2**-52, -1 + 2**-53, 2**-52, -(2**-53), 0.0],
    [1e-200, -1e-200, 5e-324, -5e-324, 1.0, -1.0, 0.0],
    [1e25, -1e25, 1e-25, -1e-25, 1.0, -1.0],
    [1, -1, 0],
)
TIME_LIMIT = 10


@dataclass
class ReferenceModel:
    """An Explainer, and the class of every combination of its features' ascending `values`."""

    explainer: sf.Explainer
    values: list
    predict: Callable
    unordered: tuple = ()
    finite: bool = True
    """If false, `values` represent all the intervals that the model distinguishes."""
    compute_scores: Callable | None = None
    variant: tuple | None = None
    """A second model over the same features, and its `predict`."""

    def __post_init__(self):
        self.rows = list(product(*self.values))
        self.classes = np.array(self.predict(self.rows))
        self.grid = self.classes.reshape([*map(len, self.values)])
        self.codes = np.array(list(np.ndindex(self.grid.shape)))

    def predict_row(self, row):
        for value, values in zip(row, self.values, strict=True):
            if not self.finite and not isinstance(value, str):
                known = [v for v in values if not isnan(v)]
                assert isnan(values[-1]) if isnan(value) else known[0] <= value <= known[-1], row
            else:
                assert value in values, row
        return self.predict([tuple(row)])[0]


def make_native_spec(seed, kind, max_features):
    pool = HARSH_POOLS[seed // 3 % len(HARSH_POOLS)] if seed % 3 == 1 else None
    return brute.generate_spec(seed, kind, max_features, pool)


def make_exact_predictor(spec):
    return lambda rows: [spec.evaluate([*map(Fraction, row)]) for row in rows]


def describe_native_model(spec, seed):
    """Return the exact scores of a network, and a copy with one output bias shifted."""
    if spec.constructor == "DecisionDiagram":
        return {"variant": (spec.build(sf), make_truth_function(spec))}
    weights, biases = spec.arguments
    shift = random.Random(seed).choice([0, Fraction(1, 1000), 1, -2])
    if spec.constructor == "Perceptron":
        shifted = Fraction(biases) + shift
    else:
        shifted = [*biases[:-1], [Fraction(biases[-1][0]) + shift, *biases[-1][1:]]]
    variant = replace(spec, arguments=(weights, shifted))
    return {
        "compute_scores": lambda rows: [spec.compute_scores(map(Fraction, row)) for row in rows],
        "variant": (variant.build(sf), make_exact_predictor(variant)),
    }


def make_truth_function(spec):
    return lambda rows: [*map(spec.evaluate, rows)]


def build_boolean_model(seed):
    spec = make_native_spec(seed, brute.KINDS[min(seed % 5, 2)], 8 if seed % 7 else 12)
    explainer = sf.Explainer(spec.build(sf), time_limit=TIME_LIMIT)
    return ReferenceModel(
        explainer, [[0, 1]] * spec.n, make_truth_function(spec), **describe_native_model(spec, seed)
    )


def build_enumerated_model(seed):
    rng, spec = random.Random(seed), make_native_spec(seed, brute.KINDS[min(1 + seed % 4, 2)], 5)
    values = [rng.choice(DOMAINS + ODD_DOMAINS) for _ in range(spec.n)]
    domains = {i: v if v in ODD_DOMAINS else (v[0], v[-1]) for i, v in enumerate(values)}
    explainer = sf.Explainer(spec.build(sf), domains=domains, time_limit=TIME_LIMIT)
    return ReferenceModel(
        explainer, values, make_exact_predictor(spec), **describe_native_model(spec, seed)
    )


def make_labels(rng, rows, n_classes):
    effects = [
        {value: rng.randint(-2, 2) for value in column} for column in zip(*rows, strict=True)
    ]
    scores = [sum(map(dict.get, effects, row, strict=True)) + rng.gauss(0, 0.5) for row in rows]
    return np.argsort(np.argsort(scores)) * n_classes // len(rows)


def make_ensembles(rng, seed):
    """Return estimators that accept missing values, and split only at or midway between values."""
    from lightgbm import LGBMClassifier
    from sklearn import ensemble, tree
    from xgboost import XGBClassifier

    size = rng.randint(2, 4)
    return [
        tree.DecisionTreeClassifier(max_depth=4, random_state=seed),
        ensemble.RandomForestClassifier(size, random_state=seed),
        ensemble.HistGradientBoostingClassifier(max_iter=size, min_samples_leaf=1, max_depth=3),
        XGBClassifier(n_estimators=size, max_depth=3, min_child_weight=0, n_jobs=1),
        LGBMClassifier(
            n_estimators=size,
            num_leaves=5,
            min_child_samples=1,
            min_data_in_bin=1,
            n_jobs=1,
            verbose=-1,
        ),
    ]


def build_real_forest(seed):
    rng = random.Random(seed)
    observed = [rng.choice(REAL_VALUES) + [nan] * (i and rng.random() < 0.4) for i in range(3)]
    rows = list(product(*observed))
    model = rng.choice(make_ensembles(rng, seed))
    model.fit(np.array(rows), make_labels(rng, rows, rng.choice([2, 2, 3])))
    values = []
    for column in observed:
        ends = column[:3]
        cuts = np.array([*ends, *(a / 2 + b / 2 for a, b in combinations(ends, 2)), 0])
        neighbours = [
            np.nextafter(cuts.astype(dtype), dtype(direction)).astype(float)
            for dtype, direction in product((np.float32, np.float64), (-np.inf, np.inf))
        ]
        values.append(
            np.unique(np.clip([cuts, *neighbours], ends[0], ends[-1])).tolist() + column[3:]
        )

    def predict(rows):
        return model.predict(np.array(rows)).tolist()

    explainer = sf.Explainer(model, np.array(rows), time_limit=TIME_LIMIT)
    unordered = tuple(i for i, column in enumerate(observed) if isnan(column[-1]))
    return ReferenceModel(explainer, values, predict, unordered, finite=False)


def build_pipeline(seed):
    from sklearn import ensemble, linear_model, neural_network, preprocessing, svm
    from sklearn.base import clone
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    rng = random.Random(seed)
    numbers = [rng.choice([*DOMAINS, ODD_DOMAINS[-1]]) for _ in range(rng.randint(1, 3))]
    values = [["a", "b", "c"], [0, 1], *numbers]
    rows = list(product(*values))
    data, labels = np.array(rows, object), make_labels(rng, rows, rng.choice([2, 2, 3]))
    estimator = rng.choice(
        [
            *make_ensembles(rng, seed),
            ensemble.ExtraTreesClassifier(3, max_depth=3, random_state=seed),
            ensemble.GradientBoostingClassifier(n_estimators=3, max_depth=2, random_state=seed),
            linear_model.LogisticRegression(),
            linear_model.Perceptron(random_state=seed),
            linear_model.RidgeClassifier(),
            svm.LinearSVC(random_state=seed),
            neural_network.MLPClassifier((4,), solver="lbfgs", max_iter=15, random_state=seed),
            neural_network.MLPClassifier((3, 3), solver="lbfgs", max_iter=15, random_state=seed),
        ]
    )
    scaler = rng.choice(
        ["passthrough", preprocessing.StandardScaler(), preprocessing.MinMaxScaler()]
    )
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    model = make_pipeline(make_column_transformer((encoder, [0]), remainder=scaler), estimator)
    with warnings.catch_warnings(action="ignore"):
        model.fit(data, labels)
        variant = clone(model).fit(data, np.roll(labels, seed % 2))

    def wrap_method(method):
        return lambda rows: method(np.array(rows, object))

    has_scores = hasattr(model, "decision_function") and not hasattr(estimator, "booster_")
    return ReferenceModel(
        sf.Explainer(model, data, time_limit=TIME_LIMIT),
        values,
        wrap_method(model.predict),
        unordered=(0,),
        compute_scores=wrap_method(model.decision_function) if has_scores else None,
        variant=(variant, wrap_method(variant.predict)),
    )


def build_rounding_model(seed):
    """A model whose rounding error is so large that `predict` contradicts its exact scores."""
    from sklearn.ensemble import RandomForestClassifier

    rng = random.Random(seed)
    if seed % 3 == 2:
        values = [[0, 1, 2]] * 3
        rows = list(product(*values))
        model = RandomForestClassifier(3, max_depth=3, random_state=seed)
        explainer = sf.Explainer(model.fit(rows, make_labels(rng, rows, 2 + seed % 2)), rows)
    else:
        spec = brute.generate_spec(seed, brute.KINDS[1 + seed % 3], 4, "small")
        explainer, values = sf.Explainer(spec.build(sf)), [[0, 1]] * spec.n
    core, points = explainer.classifier.core, np.array(list(product(*values)), float)
    tolerance = float(np.abs(core.compute_scores(points)[0]).max()) + 0.5

    def reference_predict(rows):
        scores = core.compute_scores(np.array(rows, float))[0].round(6) + 0.0
        for row in scores:
            noise = random.Random(str(row))
            row += [noise.uniform(-0.49, 0.49) * tolerance for _ in row]
        return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)

    explainer.classifier = explainer.session.classifier = replace(
        explainer.classifier,
        reference_predict=reference_predict,
        rounding_tolerance=tolerance,
    )
    return ReferenceModel(explainer, values, reference_predict)


def generate_float32_layers(seed):
    """Return integer domains of over 100 values, and layers whose decimal weights tie often."""
    rng = random.Random(seed)
    values = [[*range(rng.randint(101, 140))], [0, 1, 2], [0, 1]][: rng.randint(1, 3)]
    widths = [len(values), *[rng.randint(2, 3)] * (seed % 3), rng.choice([1, 1, 2, 3])]
    activations, layers = np.array([rng.choice(column) for column in values], float), []
    for input_size, output_size in pairwise(widths):
        tenths = rng.choices([-7, -3, -1, 1, 2, 3, 7], k=input_size * output_size)
        weights = np.reshape(tenths, (input_size, output_size)) / 10
        # In decimal arithmetic, the outputs tie at one row; in float32, rounding decides.
        is_output = len(layers) == len(widths) - 2
        offsets = np.array([0 if is_output else rng.randint(-1, 3) for _ in range(output_size)])
        layers.append((weights, (offsets - activations @ weights).round(6)))
        activations = np.maximum(offsets, 0)
    return values, layers


def build_traced_model(seed, create_runtime):
    values, layers = generate_float32_layers(seed)
    weights, biases = layers[-1]
    shifted = biases + np.eye(len(biases))[0] * random.Random(seed).choice([0, 1e-6, 0.5])
    model, run = create_runtime(layers)
    variant, run_variant = create_runtime([*layers[:-1], (weights, shifted)])

    def make_predictor(run):
        def predict(rows):
            scores = np.array([*map(run, rows)])
            return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] >= 0).astype(int)

        return predict

    domains = {index: (column[0], column[-1]) for index, column in enumerate(values)}
    return ReferenceModel(
        sf.Explainer(model, domains=domains, time_limit=TIME_LIMIT),
        values,
        make_predictor(run),
        compute_scores=lambda rows: [*map(run, rows)],
        variant=(variant, make_predictor(run_variant)),
    )


def build_onnx_model(seed):
    def create_runtime(layers):
        model = make_dense_model(*zip(*layers, strict=True))
        if find_spec("onnxruntime"):
            session = import_module("onnxruntime").InferenceSession(model.SerializeToString())
        else:
            session = ReferenceEvaluator(model)
        return model, lambda row: session.run(None, {"x": np.float32([row])})[0][0]

    return build_traced_model(seed, create_runtime)


def build_torch_model(seed):
    import torch

    def create_runtime(layers):
        modules = []
        for weights, biases in layers:
            linear = torch.nn.Linear(*weights.shape).requires_grad_(False)
            linear.weight[:], linear.bias[:] = torch.tensor(weights.T), torch.tensor(biases)
            modules += [linear, torch.nn.ReLU()]
        model = torch.nn.Sequential(*modules[:-1])
        return model, lambda row: model(torch.tensor([row], dtype=torch.float32))[0].numpy()

    return build_traced_model(seed + 1000, create_runtime)
