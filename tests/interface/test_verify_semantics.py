"""Rounding, the types and shapes of VNN-LIB 2, several outputs, formulas and deadlines."""

import time
from itertools import product

import numpy as np
import onnx
import pytest
from helpers.onnx_graphs import make_dense_model, make_model, make_node, make_vnnlib, run_model

import sufficit as sf
from sufficit.display.search_progress import show_search_progress
from sufficit.interface.verification import format_competition_result
from sufficit.runtime import progress

RELU = make_model([make_node("Relu", "x")], [1])
OFFSET = make_model([make_node("Mul", "x a", "p"), make_node("Add", "p b")], [1], a=[0.1], b=[1000])


@pytest.fixture
def verify(tmp_path):
    def verify_text(model, text, **options):
        (path := tmp_path / "property.vnnlib").write_text(text)
        return sf.verify(model, path, **{"time_limit": 20} | options)

    return verify_text


def make_typed(*assertions, inputs=("X float32 [1]",), outputs=("Y float32 [1]",)):
    tensors = [f"(declare-input {text})" for text in inputs]
    tensors += [f"(declare-output {text})" for text in outputs]
    lines = ["(vnnlib-version <2.0>)", f"(declare-network f {' '.join(tensors)})"]
    return "\n".join(lines + [f"(assert {text})" for text in assertions])


def test_point_that_is_unsafe_only_by_rounding_is_sat(verify):
    result = verify(OFFSET, make_vnnlib([(0, 2)], "(>= Y_0 1000.20001)"))
    assert (
        result.answer == "sat" and float(run_model(OFFSET, result.counterexample)[0]) >= 1000.20001
    )
    assert verify(OFFSET, make_vnnlib([(0, 2)], "(>= Y_0 1000.20002)")).answer == "unsat"


def test_saturated_sigmoid_reaches_one(verify):
    model = make_dense_model([[[1]]], [[0]], make_node("Sigmoid", "z"))
    assert verify(model, make_vnnlib([(0, 30)], "(>= Y_0 1)")).answer == "sat"


@pytest.mark.parametrize(
    ("model", "high", "unsafe", "answer"),
    [
        (RELU, 0.1, "(>= Y[0] 0.100000001)", "sat"),
        (RELU, 0.1, "(> Y[0] 0.100000001)", "unsat"),
        (RELU, 1, "(== (+ Y[0] 100000000) 100000000)", "sat"),
        (RELU, 2, "(and (>= X[0] 1) (<= (+ X[0] 100000000) 100000000))", "sat"),
        (OFFSET, 2, "(>= Y[0] 1000.2)", "sat"),
        (OFFSET, 2, "(>= Y[0] 1000.21)", "unsat"),
    ],
)
def test_float32_properties_round_constants_and_arithmetic(verify, model, high, unsafe, answer):
    text = make_typed("(>= X[0] 0)", f"(<= X[0] {high})", unsafe)
    assert verify(model, text).answer == answer


def test_real_properties_of_version_2_keep_exact_constants(verify):
    real = {"inputs": ["X real [1]"], "outputs": ["Y real [1]"]}
    text = make_typed("(>= X[0] 0)", "(<= X[0] 0.1)", "(>= Y[0] 0.100000001)", **real)
    assert verify(RELU, text).answer == "unsat"


def make_two_inputs():
    """`y = x - sum(other)`, with `x` of shape [1, 1] and `other` of shape [1, 2]."""
    proto = make_model([make_node("ReduceSum", "other", "s"), make_node("Sub", "x s")], [1, 1])
    proto.graph.input.append(onnx.helper.make_tensor_value_info("other", 1, [1, 2]))
    return proto


TWO_BOUNDS = "(== A[0,0] 5)", "(== B[0,0] 1)", "(== B[0,1] 2)", "(>= Y[0] 2)"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["B float32 [1,2]", "A float32 [1,1]"], r"shape \[1, 2\].*'x' has \[1, 1\]"),
        (["A float64 [1,1]", "B float64 [1,2]"], "declared as float64"),
        (['A float32 [1,1] "absent"', "B float32 [1,2]"], "bound to 'absent'"),
        (["A float32 [1,1]", "B float32 [1,2]", "C float32 [0]"], "declares 3 input tensors"),
    ],
)
def test_declarations_must_match_the_model(verify, inputs, message):
    with pytest.raises(sf.InputError, match=message):
        verify(make_two_inputs(), make_typed(*TWO_BOUNDS, inputs=inputs))


def test_onnx_names_bind_inputs_and_reports_use_version_2(verify):
    text = make_typed(*TWO_BOUNDS, inputs=['B float32 [1,2] "other"', 'A float32 [1,1] "x"'])
    expected = "sat\nB float32 [1,2]\n1.0\n2.0\nA float32 [1,1]\n5.0\nY float32 [1]\n2.0"
    assert format_competition_result(verify(make_two_inputs(), text)) == expected
    assert format_competition_result(verify(make_two_inputs(), text, time_limit=0)) == "timed-out"


def test_property_reads_some_of_several_outputs(verify):
    nodes = [make_node("Relu", "x"), make_node("Neg", "x", "n"), make_node("Sin", "x", "s")]
    proto = make_model(nodes, [1])
    proto.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in "ns")
    assert verify(proto, make_vnnlib([(0, 1)], "(>= Y_0 2)")).answer == "unsat"
    assert verify(proto, make_vnnlib([(0, 1)], "(<= Y_1 -1)", outputs=2)).outputs == [1, -1]
    text = make_typed("(>= X[0] 0)", "(<= X[0] 1)", "(<= Y[0] -1)", outputs=['Y float32 [1] "n"'])
    assert verify(proto, text).outputs == [-1]
    with pytest.raises(sf.UnsupportedError, match="Sin at node"):
        verify(proto, make_vnnlib([(0, 1)], outputs=3))


@pytest.mark.parametrize("seed", range(6))
def test_formula_as_network_agrees_with_enumeration(verify, seed):
    """Output 0 is 1 iff no clause is violated, and output 1 is 0 iff the inputs are Boolean."""
    generator, count = np.random.default_rng(seed), 8
    signs = np.zeros((count, 38))
    for clause in signs.T:
        clause[generator.choice(count, 3, replace=False)] = generator.choice([-1, 1], 3)
    biases = np.r_[1 - (signs < 0).sum(0), np.zeros(count), -np.ones(count)]
    sums = np.repeat([[-1, 0], [0, 1], [0, -1]], [38, count, count], axis=0)
    model = make_dense_model(
        [np.c_[-signs, np.eye(count), 2 * np.eye(count)], sums], [biases, [1, 0]]
    )
    points = np.array(list(product((0, 1), repeat=count)))
    is_satisfiable = (biases[:38] - points @ signs <= 0).all(axis=1).any()
    text = make_vnnlib([(0, 1)] * count, "(>= Y_0 1)", "(<= Y_1 0)", outputs=2)
    bounds = [f"(<= 0 X[{i}] 1)" for i in range(count)]
    tensors = {"inputs": [f"X float32 [{count}]"], "outputs": ["Y float32 [2]"]}
    typed = make_typed(*bounds, "(>= Y[0] 1)", "(<= Y[1] 0)", **tensors)
    for solver, content in product(("auto", "sat"), (text, typed)):
        assert verify(model, content, solver=solver).answer == (
            "sat" if is_satisfiable else "unsat"
        )


def test_many_regions_are_decided_together(verify):
    model = make_model([make_node("Tanh", "x")], [1])
    for level, answer in ((0.99, "sat"), (0.9999, "unsat")):
        boxes = (f"(and (>= X_0 {i / 10}) (<= X_0 {i / 10 + 0.05}))" for i in range(30))
        text = make_vnnlib([None], f"(or {' '.join(boxes)})", f"(>= Y_0 {level})")
        assert verify(model, text).answer == answer


@pytest.mark.parametrize(
    "make_assertions",
    [
        lambda: [f"(<= X_0 {2 + i / 7})" for i in range(300_000)],
        lambda: [f"(or {' '.join(f'(>= Y_0 {2 + i / 7})' for i in range(90_000))})"],
        lambda: [f"(or {' '.join(f'({r} Y_0 {i + 2})' for i in range(300))})" for r in (">=", "<")],
    ],
    ids=["long file", "long disjunction", "product of disjunctions"],
)
def test_deadline_holds_on_large_properties(verify, make_assertions):
    verify(RELU, make_vnnlib([(0, 1)], "(>= Y_0 2)"))
    text, start = make_vnnlib([(0, 1)], *make_assertions()), time.process_time()
    assert verify(RELU, text, time_limit=0.3).answer in ("timeout", "unsat", "sat")
    assert time.process_time() - start < 1.3


def test_unavailable_device_is_an_error(verify):
    with pytest.raises(sf.InputError, match="device"):
        verify(RELU, make_vnnlib([(0, 1)]), device="cuda:99")


def test_progress_names_nodes_bound_and_time(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_REPORT_SECONDS", 0)
    with show_search_progress(log=True):
        progress.report_progress(lambda: progress.SearchStatus(1200, 0.25, 17.2))
    assert (
        "1,200 open nodes, margin at most 0.25 (proved below 0), 17 s left"
        in capsys.readouterr().err
    )
