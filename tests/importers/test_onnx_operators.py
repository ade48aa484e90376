"""Each operator's graph against onnxruntime and against the evaluator that replaces it."""

import sys

import numpy as np
import onnx
import pytest
from helpers.onnx_graphs import make_model, make_node, make_vnnlib, run_model
from onnx import helper, numpy_helper

import sufficit as sf
from sufficit.importers.onnx.model import import_onnx
from sufficit.importers.onnx.runtime import OnnxRuntime

generator = np.random.default_rng(0)


def sample(*shape):
    return generator.normal(size=shape)


def to_int64(*numbers):
    return np.array(numbers, np.int64)


def make_single(kind, inputs, shape, opset=21, weights=(), **attributes):
    return make_model([make_node(kind, inputs, **attributes)], shape, opset, **dict(weights))


def make_resize(shape, scales=None, sizes=None, **attributes):
    inputs = ["x", "", "s"] if scales else ["x", "", "", "s"]
    resize = helper.make_node("Resize", inputs, ["y"], **attributes)
    return make_model([resize], shape, 19, s=scales or to_int64(*sizes))


def make_sparse_product():
    proto = make_single("MatMul", "x w", [1, 3])
    values = numpy_helper.from_array(np.float32([2, -3]), "w")
    indices = numpy_helper.from_array(to_int64(1, 4))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 2]))
    return proto


STATISTICS = {"s": sample(3), "b": sample(3), "m": sample(3), "v": sample(3) ** 2}
GRAPHS = {
    **{
        kind: make_single(kind, "x", [2, 3])
        for kind in ("Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Reciprocal", "ReduceMax")
    },
    **{
        f"{kind} {opset}": make_single(kind, "x", [2, 3, 2], opset, axis=1)
        for kind in ("Softmax", "LogSoftmax")
        for opset in (11, 13)
    },
    **{
        f"batch norm {opset}": make_single(
            "BatchNormalization", "x s b m v", [1, 3, 2], opset, STATISTICS
        )
        for opset in (7, 9, 15)
    },
    **{
        f"{kind} of variables": make_model(
            [make_node("Transpose", "x", "t"), make_node(kind, "x t")], [3, 3]
        )
        for kind in ("Mul", "Div", "Pow", "MatMul")
    },
    "wide softmax": make_single("Softmax", "x", [1, 200]),
    "wide log softmax": make_single("LogSoftmax", "x", [1, 200]),
    "powers": make_single("Pow", "x p", [2, 4], weights={"p": [3, 1, 0, -0.5]}),
    "exponential": make_single("Pow", "p x", [2], weights={"p": [2, 0.3]}),
    "stacked weights": make_single("MatMul", "x w", [2, 3], weights={"w": sample(4, 3, 2)}),
    "sparse weights": make_sparse_product(),
    "cropping pad": make_single("Pad", "x p", [3, 3], weights={"p": to_int64(-1, 1, 0, -2)}),
    "tile": make_single("Tile", "x r", [2, 2], weights={"r": to_int64(2, 3)}),
    "upsample": make_single("Upsample", "x s", [1, 1, 2, 3], 9, {"s": [1, 1, 2, 2]}),
    "linear upsample": make_single(
        "Upsample", "x", [1, 1, 2, 3], 7, scales=[1.0, 1.0, 2.0, 3.0], mode="linear"
    ),
    **{
        f"resize {mode} {coordinates} {rounding} {index}": make_resize(
            [1, 2, 4, 5],
            **target,
            mode=mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode=rounding,
        )
        for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        for mode, rounding in (
            ("linear", "floor"),
            ("nearest", "round_prefer_floor"),
            ("nearest", "ceil"),
        )
        for index, target in enumerate(({"scales": [1, 1, 2, 0.7]}, {"sizes": [1, 2, 7, 1]}))
    },
}


def assert_runtimes_agree(proto, monkeypatch):
    model = import_onnx(proto)
    rows = np.random.default_rng(1).uniform(0.2, 2, (2, model.n_features))
    expected = model.output_graph.compute_scores(rows)
    np.testing.assert_allclose(model.scores(rows), expected, 1e-4, 1e-5, strict=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        np.testing.assert_allclose(import_onnx(proto).scores(rows), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", GRAPHS)
def test_operator_matches_both_runtimes(name, monkeypatch):
    assert_runtimes_agree(GRAPHS[name], monkeypatch)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows_match_both_runtimes_or_are_refused(kind, monkeypatch):
    random, accepted_count = np.random.default_rng(0), 0
    for _ in range(60):
        size, strides = random.integers(1, 4, (2, 2)).tolist()
        attributes = {"strides": strides, "dilations": random.choice([1, 1, 1, 2], 2).tolist()}
        if mode := random.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"]):
            attributes["auto_pad"] = str(mode)
        else:
            attributes["pads"] = random.integers(0, size * 2).tolist()
        if kind.startswith("Conv"):
            inputs, weights = "x w", {"w": sample(2, 1, *size)}
            attributes["group"] = 2
            if kind == "ConvTranspose":
                attributes["output_padding"] = random.integers(0, strides).tolist()
        else:
            inputs, weights = "x", {}
            attributes |= {"kernel_shape": size, "ceil_mode": int(random.integers(2))}
            if kind == "AveragePool":
                attributes["count_include_pad"] = int(random.integers(2))
        shape = [1, 2, *random.integers(5, 8, 2).tolist()]
        proto = make_single(kind, inputs, shape, 22, weights, **attributes)
        try:
            assert_runtimes_agree(proto, monkeypatch)
            accepted_count += 1
        except sf.UnsupportedError:
            assert mode, attributes
    assert accepted_count > 30


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_same_padding_with_dilations_is_refused(kind):
    proto = make_single(
        kind, "x", [1, 1, 6], kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"
    )
    with pytest.raises(sf.UnsupportedError, match="disagree on auto_pad"):
        import_onnx(proto)


def test_gemm_swaps_only_the_last_two_axes():
    weights, x = sample(3, 2).astype(np.float32), sample(2, 3, 2)
    model = import_onnx(make_single("Gemm", "x w", [2, 3, 2], 29, {"w": weights}, transA=1))
    scores = model.graph.compute_scores(x.reshape(1, -1))
    np.testing.assert_allclose(scores[0], (x.mT @ weights).ravel())
    with pytest.raises(sf.InputError, match="at opset 21"):
        import_onnx(make_single("Gemm", "x w", [2, 3, 2], 21, {"w": weights}, transA=1))


@pytest.mark.parametrize(
    ("operator", "dtype"),
    [
        (make_node("Sub", "x c"), np.uint8),
        (make_node("ReduceMean", "x"), np.int64),
        (make_node("Div", "x c"), np.int32),
        (make_node("Mul", "x x"), np.int64),
    ],
)
def test_truncating_or_wrapping_integer_arithmetic_is_refused(operator, dtype):
    with pytest.raises(sf.UnsupportedError, match="truncates or wraps"):
        import_onnx(make_model([operator], [1, 2], dtype=dtype, c=[3, 3]))


def test_signed_integer_arithmetic_is_exact_until_it_overflows():
    nodes = [make_node("Mul", "x c", "p"), make_node("Sub", "p d")]
    proto = make_model(nodes, [1, 1], dtype=np.int32, c=[1000], d=[7000])
    assert sf.Explainer(proto, domains={0: (0, 199)}).count().value == 193
    with pytest.raises(sf.UnsupportedError, match="overflow past 2147483647"):
        sf.Explainer(proto, domains={0: (0, 10**7)})


def test_domain_outside_the_input_type_is_refused():
    cast = make_node("Cast", "x", to=onnx.TensorProto.FLOAT)
    proto = make_model([cast], [1, 1], dtype=np.uint8, output_type=onnx.TensorProto.FLOAT)
    with pytest.raises(sf.InputError, match="uint8, from 0 to 255"):
        sf.Explainer(proto, domains={0: (0, 300)})


def test_unknown_opset_and_overriding_function_are_refused():
    with pytest.raises(sf.UnsupportedError, match="opset 99"):
        import_onnx(make_single("Relu", "x", [2], 99))
    proto = make_single("Relu", "x", [2])
    proto.functions.append(
        helper.make_function("", "Relu", ["x"], ["y"], [make_node("Neg", "x")], proto.opset_import)
    )
    with pytest.raises(sf.UnsupportedError, match="overrides the operator Relu"):
        import_onnx(proto)


def test_runtime_that_disagrees_with_the_graph_is_refused(monkeypatch, tmp_path):
    proto, run = make_single("Relu", "x", [2]), OnnxRuntime.run
    monkeypatch.setattr(OnnxRuntime, "run", lambda *arguments: [run(*arguments)[0] * 1.001])
    with pytest.raises(sf.UnsupportedError, match="the runtime gives"):
        sf.Explainer(proto, domains={0: (0.0, 1.0), 1: (0.0, 1.0)})
    (path := tmp_path / "p.vnnlib").write_text(make_vnnlib([(0, 1)] * 2, "(>= Y_0 5)", outputs=2))
    with pytest.raises(sf.UnsupportedError, match="the runtime gives"):
        sf.verify(proto, path)


def test_runtime_that_breaks_ties_differently_is_refused(monkeypatch):
    def make_argmax(last):
        argmax = make_node("ArgMax", "x", axis=1, select_last_index=last)
        return make_model([argmax], [1, 2], output_type=onnx.TensorProto.INT64)

    monkeypatch.setattr(
        OnnxRuntime, "run", lambda _, names, feed: [run_model(make_argmax(1), feed["x"])]
    )
    with pytest.raises(sf.UnsupportedError, match="the runtime gives 1"):
        sf.Explainer(make_argmax(0), domains="boolean")
