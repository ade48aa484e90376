"""Certificates of true answers check, and those of false claims do not."""

import copy
import gzip
import hashlib
import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import reference_models
from helpers.onnx_graphs import make_dense_model, make_vnnlib
from helpers.query_checks import QueryCases
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import sufficit as sf
from sufficit.certificates import files
from sufficit.interface.certificates.properties import PROPERTY_CLAIMS

NETWORK = sf.MLP([[[1, -1], [1, 1], [-1, 2], [2, 1]], [[1], [-1]]], [[0, 0], [-1]])
ROW = [1, 1, 0, 1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "proof.json.gz"


def read_document(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def check_document(path, document, model):
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    return sf.check_certificate(path, model)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "family", ["boolean_model", "enumerated_model", "pipeline", "real_forest", "onnx_model"]
)
def test_each_query_writes_a_certificate_that_checks(family, seed):
    QueryCases(getattr(reference_models, f"build_{family}")(seed), seed).check_certificates("auto")


@pytest.fixture(scope="module")
def table():
    rows = product(range(5), range(1, 5), ["own", "rent", "other"], "xyz")
    table = pd.get_dummies(
        pd.DataFrame(rows, columns=["a", "b", "home", "kind"]), columns=["kind"], dtype=int
    )
    return table.assign(ratio=table.a / table.b, person=[f"person {i}" for i in table.index])


def fit_pipeline(estimator, table, labels):
    columns = make_column_transformer(
        (OneHotEncoder(), ["home"]), ("drop", ["person"]), remainder="passthrough"
    )
    return make_pipeline(columns, estimator).fit(table, labels)


@pytest.mark.parametrize("index", [7, 100])
@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RandomForestClassifier(5, random_state=0),
        MLPClassifier((4,), solver="lbfgs", max_iter=500, random_state=0),
    ],
    ids=type,
)
def test_thresholds_groups_and_constraints_are_certified(estimator, index, table, path):
    model = fit_pipeline(estimator, table, table.ratio + table.kind_y + (table.home == "own") > 2)
    explainer = sf.Explainer(
        model,
        table,
        threshold=0.3,
        derived={"ratio": "a / b"},
        constraints=["a <= b + 1 or home == 'own'"],
    )
    x = table.query("a <= b + 1").iloc[[index]]
    for query, options in [
        (
            explainer.minimum_change,
            {"frozen": iter(["home"]), "costs": {"a": 0.5}, "steps": {"b": 2}},
        ),
        (explainer.minimum_change, {"mutable": ["b"], "margin": 0.1, "max_change": {"b": "50%"}}),
        (explainer.minimum_reason, {}),
        (explainer.check_robust, {"radius": {"a": 1}}),
    ]:
        query(x, certificate=path, **options)
        assert (result := sf.check_certificate(path, model)), result
        assert "threshold=0.3" in result.claim and b"person 1" not in gzip.decompress(
            path.read_bytes()
        )


def test_regressor_is_certified(table, path):
    model = fit_pipeline(GradientBoostingRegressor(n_estimators=10), table, table.a + table.b)
    sf.Explainer(model, table).minimum_change(table.iloc[[0]], target=(5, None), certificate=path)
    assert sf.check_certificate(path, model)


def test_interval_categories_series_of_names_and_class_named_inf(table, path):
    table = table.assign(home=pd.cut(table.a, [-np.inf, 1, 2, np.inf]))
    labels = np.where((table.a > 1) & (table.b > 1), "inf", "sup")
    model = fit_pipeline(LogisticRegression(), table, labels)
    result = sf.Explainer(model, table).minimum_change(
        table.iloc[[0]], target="inf", frozen=pd.Series(["ratio"]), certificate=path
    )
    assert result.status == "optimal" and sf.check_certificate(path, model)


def test_result_shows_everything_that_restricts_the_claim(path):
    model, padding = sf.Perceptron([1, 1], -0.5), ["x0 + x1 >= 0" + " " * 200] * 60
    explainer = sf.Explainer(
        model, domains={"x0": (1, 1), "x1": (0, 1)}, constraints=[*padding, "x1 >= 1"]
    )
    assert explainer.minimum_change([1, 1], certificate=path).status == "impossible"
    result = sf.check_certificate(path, model)
    assert result and "x1 >= 1" in result.claim and "'x0' = 1 in (1, 1)" in str(result)
    result = check_document(path, read_document(path) | {"claim": "\ud800"}, model)
    assert not result and b"ud800" in str(result).encode()


def test_neuron_is_split_at_most_once_per_path(path):
    sf.Explainer(NETWORK).minimum_reason(ROW, certificate=path)
    document = read_document(path)
    document["proof"]["refutation"] = [["relu", 0]] * 3
    assert "step 1: the neuron is already split" in check_document(path, document, NETWORK).note


def test_row_weights_that_underflow_or_overflow_prove_nothing(path, tmp_path):
    model = make_dense_model([np.array([[0.25]])], [np.zeros(1)])
    text = make_vnnlib([(0, 1e27)], "(>= Y_0 1e26)")
    (tmp_path / "p.vnnlib").write_text(text)
    assert sf.verify(model, tmp_path / "p.vnnlib", certificate=path).answer == "sat"
    document = read_document(path) | {
        "answer": {"status": "holds"},
        "claim": PROPERTY_CLAIMS["holds"],
    }
    for weight in 0, 5e-324, 1, 9.9e307:
        document["proof"] = {"refutations": [[["bound", 0, [weight]]]]}
        assert "not negative" in check_document(path, document, model).note


def list_mutations(document):
    """Yield copies of a minimum-reason certificate that each prove or claim something else."""

    def mutate(*keys, value):
        mutant = target = copy.deepcopy(document)
        for key in keys[:-1]:
            target = target[key]
        target[keys[-1]] = value
        return mutant

    proof, features = document["proof"], document["answer"]["features"]
    for index, step in enumerate(proof["refutation"]):
        yield mutate(
            "proof",
            "refutation",
            value=proof["refutation"][:index] + proof["refutation"][index + 1 :],
        )
        if step[0] == "bound":
            yield mutate("proof", "refutation", index, value=[*step[:3], [0], [1e6]])
    for index in range(len(proof["witnesses"])):
        yield mutate("proof", "witnesses", index, value=[])
    yield mutate("proof", "hitting_sets", value=[["disjoint", []]])
    yield mutate("claim", value="everything is fine")
    for index in set(range(len(ROW))) - set(features):
        yield mutate(
            "domain",
            "columns",
            index,
            value={**document["domain"]["columns"][index], "low": -50, "high": 50},
        )
    for other in features[1:], [*range(len(ROW))]:
        mutant = mutate("answer", "features", value=other)
        yield mutant | {"claim": document["claim"].replace(str(features), str(other))}
    for key in "query", "arguments", "domain", "answer", "proof", "model_sha256":
        for value in None, 7, [], {"x": [[]]}:
            yield mutate(key, value=value)


def test_mutated_certificates_are_rejected(path):
    sf.Explainer(NETWORK).minimum_reason(ROW, certificate=path)
    document = read_document(path)
    assert check_document(path, document, NETWORK)
    for mutant in list_mutations(document):
        result = check_document(path, mutant, NETWORK)
        assert result.status == "fails" and result.note, mutant


def test_stronger_change_claims_and_other_models_are_rejected(path):
    model = sf.Perceptron([1, 1, 1, 1], -1)
    assert sf.Explainer(model).minimum_change(ROW, certificate=path).size == 3
    document = read_document(path)
    for cost in 2, 4:
        mutant = document | {"answer": {"status": "optimal", "cost_units": cost}}
        mutant["claim"] = document["claim"].replace("is 3", f"is {cost}")
        assert "step" in (note := check_document(path, mutant, model).note) or "Witness" in note
    other = sf.Perceptron([5, 1, 1, 1], -3)
    assert "another model" in check_document(path, document, other).note
    document["model_sha256"] = files.hash_model(sf.Explainer(other).classifier.core)
    assert "step" in check_document(path, document, other).note
    assert not check_document(path, document, sf.Perceptron([1], 0))


@pytest.mark.parametrize("input_count", [2, 12])
def test_property_certificates(input_count, path, tmp_path, cli):
    rng = np.random.default_rng(input_count)
    weights = [rng.normal(size=shape) for shape in [(input_count, 6), (6, 5), (5, 1)]]
    model = make_dense_model(weights, [rng.normal(size=size) for size in (6, 5, 1)])
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    domains = dict.fromkeys(range(input_count), (-1.0, 1.0))
    maximum = sf.Explainer(model, domains=domains).output_range().high[0]
    for offset, expected in (-0.1, "fails"), (0.05, "holds"):
        text = make_vnnlib([(-1, 1)] * input_count, f"(>= Y_0 {maximum + offset})")
        (tmp_path / "p.vnnlib").write_text(text)
        assert cli(f"verify net.onnx p.vnnlib --certificate {path.name}").status == 0
        assert cli(f"check-certificate {path.name} net.onnx").status == 0
        document = read_document(path)
        assert document["answer"]["status"] == expected
        digest = hashlib.sha256((tmp_path / "p.vnnlib").read_bytes()).hexdigest()
        assert digest in sf.check_certificate(path, model).note
        document["property"] = text.replace(str(maximum + offset), str(maximum - offset))
        assert not check_document(path, document, model)
        assert cli(f"check-certificate {path.name} net.onnx").status == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b'{"format": "sufficit-certificate"}' * 99)[:-20], "cannot read"),
        (gzip.compress(b"[" * 170_000), "nested"),
        (gzip.compress(b"[" + b"[]," * 200_000 + b"0]"), "lists"),
        (gzip.compress(b" " * (2 << 20)), "limit"),
        (gzip.compress(b"[]"), "not a certificate"),
        (gzip.compress(b'{"format": "sufficit-certificate", "version": 2}'), "version 2"),
        (b"{}", "gzip"),
    ],
    ids=["truncated", "nested", "many_lists", "large", "foreign", "version", "plain"],
)
def test_unreadable_file_is_an_input_error(content, message, path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    path.write_bytes(content)
    with pytest.raises(sf.InputError, match=message):
        sf.check_certificate(path, NETWORK)


def test_uncertifiable_query_raises_before_it_solves(table, path):
    explainer = sf.Explainer(fit_pipeline(LogisticRegression(), table, table.a > 2), table)
    with pytest.raises(sf.UnsupportedError, match="certificates cover"):
        explainer.minimum_change(
            table.iloc[[0]], objective="distance", certificate=path, solver="none"
        )
    with pytest.raises(sf.TimeLimitError, match=r"answered, but .* was not written"):
        explainer.minimum_reason(table.iloc[[0]], certificate=path, time_limit=0)
    assert not path.exists()
