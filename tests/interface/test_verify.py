import json
import random
import re
import sys
from fractions import Fraction

import numpy as np
import onnx
import pytest
from helpers.onnx_graphs import make_dense_model, make_model, make_node, make_vnnlib, run_model
from hypothesis import given, settings
from hypothesis import strategies as st

import sufficit as sf
from sufficit.importers.vnnlib.declarations import check_variable_counts
from sufficit.importers.vnnlib.parser import VnnlibParser
from sufficit.interface.verification import format_competition_result
from sufficit.runtime.clock import Deadline


def parse_vnnlib(text, input_count, output_count):
    specification = VnnlibParser(Deadline()).parse(text)
    check_variable_counts(specification.declarations, input_count, output_count)
    return specification


RELU = make_dense_model([[[1]], [[1]]], [[0], [0]])
ABS = make_dense_model([[[1, -1]], [[1], [1]]], [[0, 0], [0]])
SUM = make_dense_model([[[1], [1], [1]], [[1]]], [[0], [0]])
BIG = make_dense_model([[[2e6, 1e6], [2e6, 2e6]], [[1], [-1]]], [[-1, -1], [0]])
SPIKE = make_dense_model([[[4096] * 3], [[1], [-2], [1]]], [[-1535, -1536, -1537], [0]])
SKIP = make_model(
    [make_node("Sub", "c x", "d"), make_node("Relu", "d", "r"), make_node("Add", "r x")], [1], c=[1]
)
SPLIT = "(or (and (>= X_0 -2) (<= X_0 -1) (<= Y_0 {0})) (and (>= X_0 1) (<= X_0 2) (<= Y_0 {0})))"
UNIT, NOT_SAT, NOT_UNSAT = [(-1, 1)], ("unsat", "unknown"), ("sat", "unknown")

CASES = [
    (BIG, [(0, 1)] * 2, "(<= Y_0 -0.5)", "unsat", None),
    (BIG, [(-1, 1)] * 2, "(<= Y_0 -0.5)", "sat", lambda x, y: y <= -0.5),
    (
        make_dense_model([[[1e6]], [[1]]], [[0], [0]]),
        [(0, 4e-6)],
        "(>= Y_0 3)",
        "sat",
        lambda x, y: y >= 3,
    ),
    (
        make_dense_model([[[1e-10]], [[1]]], [[0], [0]]),
        [(0, 1e10)],
        "(>= Y_0 0.5)",
        "sat",
        lambda x, y: y >= 0.5,
    ),
    (SPIKE, [(0, 1)], "(>= Y_0 0.5)", "sat", lambda x, y: y >= 0.5),
    (RELU, UNIT, "(<= Y_0 0)", "sat", lambda x, y: y <= 0),
    (RELU, UNIT, "(>= Y_0 1)", "sat", lambda x, y: x == [1]),
    (RELU, UNIT, "(< Y_0 0)", NOT_SAT, None),
    (RELU, UNIT, "(> Y_0 1)", NOT_SAT, None),
    (RELU, UNIT, "(and (< X_0 1) (>= Y_0 1))", NOT_SAT, None),
    (RELU, UNIT, "(= Y_0 0.25)", "sat", lambda x, y: x == [0.25]),
    (RELU, UNIT, "(and(<= Y_0 1e-1)(>= Y_0 -0.5))", "sat", lambda x, y: y <= 0.1),
    (RELU, UNIT, "(or (>= Y_0 0.3))", "sat", lambda x, y: y >= 0.3),
    (RELU, UNIT, "(> (- Y_0 X_0) 0.9)", "sat", lambda x, y: y - x[0] > 0.9),
    (RELU, UNIT, "(<= (* 0.1 Y_0) (/ (- X_0 0.01) 10))", "unsat", None),
    (RELU, [(0.5, 0.5)], "true", "sat", lambda x, y: x == [0.5]),
    (RELU, [(0.5, 0.5)], "(>= Y_0 0.51)", "unsat", None),
    (RELU, [(0, 0.1)], "(>= Y_0 0.0999999)", "sat", lambda x, y: y >= 0.0999999),
    (RELU, [(0, 0.1)], "(>= Y_0 0.1)", "unknown", None),
    (SUM, [(-1, 1), (0, 0.5), (2, 2)], "(>= Y_0 3.5)", "sat", lambda x, y: x == [1, 0.5, 2]),
    (ABS, UNIT, "(or (>= Y_0 2) (<= Y_0 -1))", "unsat", None),
    (ABS, UNIT, "(or (>= Y_0 2) (<= Y_0 0.25))", "sat", lambda x, y: y <= 0.25),
    (ABS, [None], SPLIT.format(0.5), "unsat", None),
    (ABS, [None], SPLIT.format(1.5), "sat", lambda x, y: 1 <= y <= 1.5),
    (SKIP, [(-2, 2)], "(<= Y_0 0.5)", "unsat", None),
    (SKIP, [(-2, 2)], "(>= Y_0 1.5)", "sat", lambda x, y: y >= 1.5),
]


@pytest.fixture
def verify(tmp_path):
    def call(model, *spec, outputs=1, **options):
        (path := tmp_path / "property.vnnlib").write_text(make_vnnlib(*spec, outputs=outputs))
        return sf.verify(model, path, **{"time_limit": 20} | options)

    return call


@pytest.mark.parametrize("solver", ["auto", "search", "highs"])
@pytest.mark.parametrize(("model", "box", "unsafe", "expected", "check"), CASES)
def test_verdicts_and_witnesses(verify, model, box, unsafe, expected, check, solver):
    result = verify(model, box, unsafe, solver=solver)
    assert result.answer in ([expected] if isinstance(expected, str) else expected)
    assert result.status == {"sat": "fails", "unsat": "holds"}.get(result.answer, "timeout")
    if check:
        x = result.counterexample
        assert np.float32(x).tolist() == x
        assert all(not ends or ends[0] <= v <= ends[1] for v, ends in zip(x, box, strict=True))
        assert check(x, float(run_model(model, x)[0]))


def test_decimals_are_proved_at_their_exact_value(verify):
    tenfold = sf.MLP([[[10]]], [[0]])
    assert Fraction(0.3) * 10 < 3
    assert verify(tenfold, [(0, 0.3)], "(>= Y_0 3)").answer in NOT_UNSAT
    assert verify(sf.MLP([[[1]]], [[0]]), [(0, 0.1)], "(>= Y_0 0.1)").counterexample == [0.1]


def test_overflowing_outputs_are_refused(verify):
    for model in (sf.MLP([[[1e200]]], [[0]]), sf.Perceptron([1e200], 0)):
        with pytest.raises(sf.UnsupportedError, match="limit"):
            verify(model, UNIT, "(>= Y_0 5)")
    assert verify(sf.Perceptron([Fraction(1, 3)], 1), [(0, 3)], "(>= Y_0 2)").counterexample == [3]


def test_empty_regions_and_intervals_without_a_float(verify):
    for empty in ([(2, 1)], "true"), ([(1, 1)], "(< X_0 1)"), ([None], "false"):
        result = verify(RELU, *empty)
        assert result.status == "holds" and "empty" in result.note
    result = verify(RELU, [(0.1, 0.1)], "(>= Y_0 0.05)")
    assert result.counterexample == [0.1] and "No float32" in result.note


TWO = [[[1, -1]]], [[0, 0]]
THREE = [[[1, -1, 0]]], [[0, 0, 0.5]]
ARGMAX = make_dense_model(
    *THREE, make_node("ArgMax", "z", axis=1), output_type=onnx.TensorProto.INT64
)


@pytest.mark.parametrize(
    ("model", "high", "unsafe", "answer"),
    [
        (make_dense_model([[[1]]], [[0]], make_node("Sigmoid", "z")), 1, "(>= Y_0 0.73)", "sat"),
        (make_dense_model([[[1]]], [[0]], make_node("Sigmoid", "z")), 1, "(>= Y_0 0.74)", "unsat"),
        (make_dense_model([[[1]]], [[0]], make_node("Sigmoid", "z")), 1, "(<= Y_0 0.49)", "unsat"),
        (
            make_dense_model([[[1]]], [[0]], make_node("Sigmoid", "z")),
            1,
            "(or (<= Y_0 0) (>= Y_0 1))",
            "unsat",
        ),
        (make_dense_model(*TWO, make_node("Softmax", "z")), 1, "(<= Y_1 0.12)", "sat"),
        (make_dense_model(*TWO, make_node("Softmax", "z")), 1, "(<= Y_1 0.11)", "unsat"),
        (make_dense_model(*THREE, make_node("Softmax", "z")), 1, "(>= Y_0 Y_2)", "sat"),
        (make_dense_model(*THREE, make_node("Softmax", "z")), 0.4, "(>= Y_0 Y_2)", "unsat"),
        (ARGMAX, 0.5, "(<= Y_0 0)", "sat"),
        (ARGMAX, 0.4, "(<= Y_0 1.5)", "unsat"),
    ],
)
def test_properties_after_an_output_activation(verify, model, high, unsafe, answer):
    outputs = len(run_model(model, [0]))
    assert verify(model, [(0, high)], unsafe, outputs=outputs).answer == answer


@pytest.mark.parametrize(("level", "answer"), [(0.57, "sat"), (0.58, "unsat")])
def test_level_of_wide_softmax_is_decided_on_the_graph(verify, level, answer):
    model = make_dense_model(*THREE, make_node("Softmax", "z"))
    assert verify(model, UNIT, f"(>= Y_0 {level})", outputs=3).answer == answer


@pytest.mark.parametrize("seed", range(6))
def test_solvers_agree_with_a_dense_grid(verify, seed):
    rng = np.random.default_rng(seed)
    shapes = (2, 8), (8, 8), (8, 2)
    model = make_dense_model(
        [rng.normal(size=s) for s in shapes], [rng.normal(size=s[1]) for s in shapes]
    )
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 201)] * 2), -1).reshape(-1, 2)
    gaps = sf.Explainer(model).classifier.core.compute_scores(grid)[0] @ [1, -1]
    for solver in ("search", "highs"):
        for level, answer in ((gaps.max() - 1e-3, "sat"), (gaps.max() + 0.3, "unsat")):
            unsafe = f"(>= Y_0 (+ Y_1 {level}))"
            assert verify(model, UNIT * 2, unsafe, outputs=2, solver=solver).answer == answer


def test_result_text_and_the_reference_evaluator(verify, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    onnx.save(RELU, path := tmp_path / "relu.onnx")
    result = verify(path, UNIT, "(>= Y_0 1)")
    assert format_competition_result(result) == "sat\n((X_0 1.0)\n (Y_0 1.0))"
    assert json.loads(json.dumps(result.to_dict()))["counterexample"] == [1.0]
    assert format_competition_result(verify(path, UNIT, "(>= Y_0 2)")) == "unsat"
    assert format_competition_result(verify(path, UNIT, "(>= Y_0 2)", time_limit=0)) == "timeout"


BOTH = "(or (<= Y_0 0) (>= Y_0 1))"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_vnnlib(UNIT, "(<= Y_3 0)"), "line 5: 'Y_3' is neither"),
        (make_vnnlib(UNIT, outputs=4), "Y_1 is declared, but the network has only 1 output"),
        (make_vnnlib(UNIT * 2), "X_1 is declared"),
        ("", "declares 0 input"),
        (make_vnnlib([None], "(>= X_0 0)", "(>= Y_0 1e6)"), "X_0 is unbounded: it has no upper"),
        (make_vnnlib([(0, "1e999")]), "X_0 is unbounded"),
        (make_vnnlib(UNIT, "(<= Y_0 0"), "line 5: a bracket opened here is never closed"),
        (make_vnnlib(UNIT, "(<= Y_0 0))"), "line 5: expected an opening bracket"),
        (make_vnnlib(UNIT, "(<= Y_0 0,5)"), "'0,5'"),
        (make_vnnlib(UNIT, "(<= Y_0 nan)"), "'nan'"),
        (make_vnnlib(UNIT, "(<= Y_0 1e999999999)"), "1e999999999"),
        (make_vnnlib(UNIT, "(<= (* Y_0 X_0) 0)"), "not linear"),
        (make_vnnlib(UNIT, "(<= (/ Y_0 0) 0)"), "divides by 0"),
        (make_vnnlib(UNIT, "(xor true true)"), "xor"),
        (make_vnnlib(UNIT) + "(push 1)", "push"),
        (make_vnnlib(UNIT, "(not " * 10**5 + "true" + ")" * 10**5), "limit of 100"),
        (make_vnnlib(UNIT, *[BOTH] * 60), "alternatives"),
        (make_vnnlib(UNIT, *[BOTH] * 16, *["(<= Y_0 5)"] * 100), "expands past"),
    ],
    ids=lambda value: value[-25:],
)
def test_bad_properties(text, message):
    with pytest.raises(sf.InputError, match=re.escape(message)):
        parse_vnnlib(text, 1, 1)


def test_equivalent_syntax_gives_the_same_result(tmp_path):
    standard = make_vnnlib(UNIT, "(>= Y_0 1)")
    tensors = """(vnnlib-version <2.0>)
        (declare-network f (declare-input X float32 [1, 1]) (declare-output Y float32 [1]))
        (assert (<= -1.0 X[0, 0] 1.0)) (assert (>= Y[0] 1.0))"""
    terse = "(declare-fun X_0()Real)(declare-const Y_0 Real); (\n"
    terse += "(assert(and(<=(- 1)X_0)(not(> X_0 +1.))(<= .1E1 Y_0)))"
    for text in (
        "\ufeff" + standard.replace("\n", " ; é\r\n"),
        standard.replace("\n", ";\r"),
        tensors,
        terse,
    ):
        (path := tmp_path / "p.vnnlib").write_bytes(text.encode())
        assert sf.verify(RELU, path).counterexample == [1]
    path.write_text(standard, "utf-16")
    with pytest.raises(sf.InputError, match="UTF-8"):
        sf.verify(RELU, path)
    with pytest.raises(sf.InputError, match="cannot read"):
        sf.verify(RELU, tmp_path / "absent.vnnlib")


NAMES = ["X_0", "X_1", "Y_0", "Y_1"]
numbers = st.sampled_from(["-2", "-1", "0", "0.5", "1", "2e0"])
terms = st.recursive(
    st.sampled_from(NAMES) | numbers,
    lambda inner: (
        st.tuples(st.sampled_from("+-"), inner, inner) | st.tuples(st.just("*"), numbers, inner)
    ),
    max_leaves=3,
)
formulas = st.recursive(
    st.tuples(st.sampled_from(["<=", "<", ">=", ">", "="]), terms, terms),
    lambda inner: (
        st.tuples(st.sampled_from(["and", "or", "=>"]), inner, inner)
        | st.tuples(st.just("not"), inner)
    ),
    max_leaves=6,
)
PYTHON = {"=": "==", "=>": "<="}


def format_tree(tree, format_node):
    return (
        tree
        if isinstance(tree, str)
        else format_node(tree[0], [format_tree(t, format_node) for t in tree[1:]])
    )


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(formulas)
def test_parser_preserves_semantics(formula):
    text = format_tree(formula, lambda head, parts: f"({head} {' '.join(parts)})")
    code = format_tree(
        formula, lambda head, p: f"({p[0] * (len(p) - 1)} {PYTHON.get(head, head)} {p[-1]})"
    )
    boxes = parse_vnnlib(make_vnnlib([(-2, 2)] * 2, text, outputs=2), 2, 2).unsafe_regions
    for values in np.random.default_rng(0).choice([-2, -1, 0, 0.5, 1, 2], (25, 4)).tolist():
        x, y = values[:2], values[2:]
        result = any(
            (box.low <= x).all()
            and (x <= box.high).all()
            and all(r.is_satisfied_by(x, y) for r in rows)
            for box in boxes
            for rows in box.disjuncts
        )
        assert result == eval(code, dict(zip(NAMES, values, strict=True)))


def test_damaged_properties_never_crash():
    generator, refused_count = random.Random(0), 0
    text = make_vnnlib(UNIT, SPLIT.format("(/ (* 2 X_0) (- 3))"), "(=> (not true) (= Y_0 1 X_0))")
    tokens = re.findall(r"[()]|[^\s()]+", text)
    replacements = [
        *tokens,
        "()",
        "",
        "1e400",
        "٣",
        "\0",
        "[",
        "declare-network",
        "X_99999999999",
        "0",
    ]
    for _ in range(2000):
        damaged = tokens.copy()
        for _ in range(generator.randint(1, 2)):
            damaged[generator.randrange(len(damaged))] = generator.choice(replacements)
        try:
            parse_vnnlib(" ".join(damaged), 1, 1)
        except sf.InputError:
            refused_count += 1
    assert 1000 < refused_count < 2000
