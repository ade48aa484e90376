import gzip
import pickle
import random
import sys
from fractions import Fraction
from itertools import product

import numpy as np
import onnx
import pandas as pd
import pytest
from helpers.agreement import assert_agrees
from helpers.enumeration_solver import EnumerationSolver
from helpers.onnx_graphs import make_dense_model, make_model, make_node, run_model

import sufficit as sf
from sufficit.importers.onnx.model import import_onnx

rng = np.random.default_rng(0)
INT64 = onnx.TensorProto.INT64


def sample_normal(*shape):
    return rng.normal(size=shape)


def to_int64(*values):
    return np.array(values, np.int64)


def make_single(kind, inputs, shape, opset=21, weights=(), **attributes):
    return make_model([make_node(kind, inputs, **attributes)], shape, opset, **dict(weights))


def make_convolution(shape, kernel, **attributes):
    return make_single(
        "Conv",
        "x k b",
        shape,
        weights={"k": sample_normal(*kernel), "b": sample_normal(kernel[0])},
        **attributes,
    )


def make_average_pool(shape, size, **attributes):
    return make_single("AveragePool", "x", shape, kernel_shape=size, **attributes)


GRAPHS = {
    "gemm transposed": make_single(
        "Gemm",
        "x b c",
        [3, 2],
        weights={"b": sample_normal(4, 3), "c": sample_normal(2, 1)},
        transA=1,
        transB=1,
        alpha=0.3,
        beta=-1.7,
    ),
    "gemm weights first": make_single(
        "Gemm", "a x", [1, 3], weights={"a": sample_normal(4, 3)}, transB=1
    ),
    "gemm skip": make_single("Gemm", "x b x", [1, 3], weights={"b": sample_normal(3, 3)}, beta=0.5),
    "matmul vector": make_single("MatMul", "x b", [3], weights={"b": sample_normal(3, 2)}),
    "matmul left": make_single("MatMul", "a x", [3], weights={"a": sample_normal(2, 3)}),
    "matmul left stack": make_single(
        "MatMul", "a x", [2, 3, 4], weights={"a": sample_normal(5, 3)}
    ),
    "matmul left vector": make_single("MatMul", "a x", [3, 2], weights={"a": sample_normal(3)}),
    "matmul by vector": make_single("MatMul", "x b", [2, 3], weights={"b": sample_normal(3)}),
    "matmul wrapped": make_single(
        "MatMul", "x b", [2, 3], weights={"b": sample_normal(1, 1, 3, 2)}
    ),
    "sub constant first": make_single("Sub", "c x", [1, 3], weights={"c": sample_normal(2, 1)}),
    "mul": make_single("Mul", "c x", [2, 3], weights={"c": sample_normal(3)}),
    "div": make_single("Div", "x c", [2, 3], weights={"c": sample_normal(3)}),
    "doubled": make_single("Add", "x x", [3]),
    "cancelled": make_single("Sub", "x x", [3]),
    "transpose": make_single("Transpose", "x", [2, 3, 2], perm=[1, 2, 0]),
    "batch norm": make_single(
        "BatchNormalization",
        "x s b m v",
        [1, 3, 2],
        weights={
            "s": sample_normal(3),
            "b": sample_normal(3),
            "m": sample_normal(3),
            "v": sample_normal(3) ** 2,
        },
        epsilon=0.1,
    ),
    "leaky": make_single("LeakyRelu", "x", [4]),
    "steep leaky": make_single("LeakyRelu", "x", [4], alpha=2.5),
    "prelu": make_single("PRelu", "x s", [2, 3], weights={"s": sample_normal(3)}),
    "abs": make_single("Abs", "x", [4]),
    "max": make_single("Max", "c x", [4], weights={"c": sample_normal(4)}),
    "min": make_single("Min", "x c", [4], weights={"c": sample_normal(4)}),
    "clip": make_single("Clip", "x a b", [4], weights={"a": -0.3, "b": 0.6}),
    "clip below": make_single("Clip", "x a", [4], weights={"a": 0.2}),
    "clip above": make_model([onnx.helper.make_node("Clip", ["x", "", "b"], ["y"])], [4], b=0.2),
    "clip crossed": make_single("Clip", "x a b", [4], weights={"a": 0.5, "b": -0.5}),
    "clip attributes": make_single("Clip", "x", [4], opset=10, min=0.0, max=0.5),
    "conv": make_convolution([1, 2, 5, 4], [3, 2, 3, 2], pads=[1, 0, 2, 1], strides=[2, 1]),
    "conv groups": make_convolution([2, 4, 6, 5], [6, 2, 2, 2], group=2, dilations=[2, 1]),
    "conv same upper": make_convolution(
        [1, 1, 5, 6], [2, 1, 2, 3], auto_pad="SAME_UPPER", strides=[1, 2]
    ),
    "conv same lower": make_convolution([1, 2, 5], [2, 2, 2], auto_pad="SAME_LOWER"),
    "pool": make_average_pool([1, 2, 5, 5], [3, 2], pads=[1, 1, 1, 0], strides=[2, 2]),
    "pool counting pads": make_average_pool(
        [1, 1, 5, 5], [3, 3], pads=[1, 1, 1, 1], count_include_pad=1
    ),
    "pool ceiling": make_average_pool([1, 1, 5, 6], [2, 3], strides=[2, 2], ceil_mode=1),
    "pool same": make_average_pool([1, 1, 5], [2], auto_pad="SAME_UPPER"),
    "max pool": make_single(
        "MaxPool", "x", [1, 2, 4, 5], kernel_shape=[3, 2], pads=[1, 1, 1, 0], strides=[2, 2]
    ),
    "computed shape": make_model(
        [
            make_node("Mod", "a b", "m"),
            make_node("ReduceProd", "b", "p"),
            make_node("Equal", "m p", "e"),
            make_node("Where", "e a m", "s"),
            make_node("Reshape", "x s"),
        ],
        [1, 6],
        a=to_int64(-1, 7),
        b=to_int64(4, 5),
    ),
    "global pool": make_single("GlobalAveragePool", "x", [1, 2, 3, 2]),
    "mean": make_single("ReduceMean", "x a", [2, 3, 2], weights={"a": to_int64(-1, 0)}, keepdims=0),
    "slice": make_single(
        "Slice",
        "x s e a t",
        [2, 5],
        weights={"s": to_int64(-1), "e": to_int64(-99), "a": to_int64(1), "t": to_int64(-2)},
    ),
    "pad": make_single("Pad", "x p v", [2, 2], weights={"p": to_int64(0, 1, 1, 2), "v": 0.5}),
    "concat": make_single("Concat", "x c x", [1, 2], weights={"c": sample_normal(1, 3)}, axis=-1),
    "repeated sources": make_model(
        [make_node("Concat", "x x", "c", axis=1), make_node("MatMul", "c a")],
        [1, 2],
        a=sample_normal(4, 3),
    ),
    "split": make_model(
        [make_node("Split", "x", "a b", axis=1, num_outputs=2), make_node("Max", "a b")], [1, 4]
    ),
    "skips": make_model(
        [
            make_node("MatMul", "x a", "p"),
            make_node("Relu", "p", "h"),
            make_node("MatMul", "h b", "q"),
            make_node("Add", "q p", "r"),
            make_node("Relu", "r", "g"),
            make_node("Sum", "g h x", "s"),
            make_node("LeakyRelu", "s", "t"),
            make_node("Sub", "t r"),
        ],
        ["batch", 3],
        a=sample_normal(3, 3),
        b=sample_normal(3, 3),
    ),
    "pytorch view": make_model(
        [
            make_node("Shape", "x", "s"),
            make_node("Constant", "", "i", value_int=0),
            make_node("Gather", "s i", "n"),
            make_node("Unsqueeze", "n zero", "u"),
            make_node("Concat", "u rest", "to", axis=0),
            make_node("Reshape", "x to", "f"),
            make_node("Transpose", "a", "t"),
            make_node("Dropout", "f", "d"),
            make_node("MatMul", "d t"),
        ],
        ["batch", 2, 3],
        zero=to_int64(0),
        rest=to_int64(-1),
        a=sample_normal(2, 6),
    ),
    "keras channels last": make_model(
        [
            make_node("Cast", "x", "c", to=1),
            make_node("Transpose", "c", "t", perm=[0, 3, 1, 2]),
            make_node("Conv", "t k", "v"),
            make_node("Relu", "v", "h"),
            make_node("Transpose", "h", "b", perm=[0, 2, 3, 1]),
            make_node("Reshape", "b to", "f"),
            make_node("Sqrt", "var", "sd"),
            make_node("Reciprocal", "sd", "r"),
            make_node("Mul", "f r", "n"),
            make_node("MatMul", "n a"),
        ],
        [None, 3, 3, 2],
        k=sample_normal(2, 2, 2, 2),
        to=to_int64(0, -1),
        var=sample_normal(8) ** 2,
        a=sample_normal(8, 2),
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_layers_match_the_runtime_within_the_error_bound(name):
    model = import_onnx(GRAPHS[name])
    rows = np.random.default_rng(1).uniform(-2, 2, (5, model.n_features))
    ends = np.full((model.n_features, 1), 2.0)
    intervals = model.rounding.propagate_intervals(-ends, ends)
    bound = model.rounding.bound_margin_errors(intervals, np.eye(model.graph.output_count))
    expected = np.array([run_model(GRAPHS[name], row) for row in rows])
    assert np.array_equal(model.scores(rows), expected)
    assert (np.abs(model.network.compute_scores(rows)[0] - expected) <= bound).all()
    assert bound.max() < 1e-3


@pytest.mark.parametrize(("transposed", "expected"), [(0, [3, 6]), (1, [3, 8])])
def test_gemm_attributes(transposed, expected):
    weights = {"b": [[1, 2], [3, 4]], "c": [2, 4]}
    model = import_onnx(
        make_single("Gemm", "x b c", [1, 2], 21, weights, alpha=2.0, beta=0.5, transB=transposed)
    )
    assert model.network.compute_exact_scores(np.array([1.0, 0.0])) == expected
    assert not model.lowering.bound_errors(np.ones(2)).any()


def test_folding_error_bound_covers_rounding():
    steps = [
        make_node("Div", "x c", "d"),
        make_node("MatMul", "d a", "p"),
        make_node("MatMul", "p b"),
    ]
    c, a, b = (
        array.astype(np.float32)
        for array in (sample_normal(3), sample_normal(3, 4), sample_normal(4, 1))
    )
    model = import_onnx(make_model(steps, [1, 3], c=c, a=a, b=b))
    exact = np.vectorize(lambda number: Fraction(float(number)), otypes=[object])
    expected = (1 / exact(c)) @ exact(a) @ exact(b)
    gap = abs(model.network.compute_exact_scores(np.ones(3))[0] - expected[0])
    assert 0 < gap <= model.lowering.bound_errors(np.ones(3))[0] < 1e-11


TAILS = {
    "logits": (3, None, None),
    "softmax": (3, make_node("Softmax", "z"), None),
    "log softmax": (3, make_node("LogSoftmax", "z"), None),
    "argmax": (3, make_node("ArgMax", "z", axis=1), INT64),
    "last argmax": (3, make_node("ArgMax", "z", axis=-1, keepdims=0, select_last_index=1), INT64),
    "logit": (1, None, None),
    "sigmoid": (1, make_node("Sigmoid", "z"), None),
    "sigmoids": (2, make_node("Sigmoid", "z"), None),
}


@pytest.mark.parametrize("step", [1.0, 0.1])
@pytest.mark.parametrize("tail", TAILS)
def test_explanations_match_the_runtime_at_ties(tail, step):
    outputs, last, kind = TAILS[tail]
    values = np.random.default_rng(len(tail))
    shapes = [(4, 3), (3, outputs), (3,), (outputs,)]
    a, b, c, d = (values.integers(-2, 3, shape) * step for shape in shapes)
    proto = make_dense_model([a, b], [c, d], last, output_type=kind)

    def get_class(y):
        if kind or outputs > 1:
            return int(y[0] if kind else y.argmax())
        return int(y[0] > 0.5 if last else y[0] >= 0)

    table = {x: get_class(run_model(proto, x)) for x in product((0, 1), repeat=4)}
    if tail != "sigmoids" or step == 1:
        for solver in (EnumerationSolver(), "auto"):
            assert_agrees(sf.Explainer(proto, solver=solver), table, (1, 0, 1, 1))
    assert (sf.Explainer(proto).classifier.rounding_tolerance == 0) == (
        tail == "sigmoids" or (step == 1 and tail != "last argmax")
    )


def test_runtime_confirms_changes_of_real_features():
    proto = make_dense_model(
        [sample_normal(3, 6), sample_normal(6, 3)],
        [sample_normal(6), sample_normal(3) / 9],
        make_node("Softmax", "z"),
    )
    explainer = sf.Explainer(proto, domains=dict.fromkeys(range(3), (-3.0, 3.0)), time_limit=10)
    for row in np.random.default_rng(2).uniform(-1, 1, (3, 3)):
        change = explainer.minimum_change(row)
        assert change.status == "optimal"
        assert run_model(proto, change.instance).argmax() != run_model(proto, row).argmax()


def make_skl2onnx_graph(scaler, fitted):
    """The graph that skl2onnx writes for a scaler and a classifier."""
    labels, ml = fitted.classes_.tolist(), {"domain": "ai.onnx.ml"}
    text, arrays = isinstance(labels[0], str), {}
    nodes = [make_node("Scaler", "x", "h0", offset=scaler.mean_, scale=1 / scaler.scale_, **ml)]
    if hasattr(fitted, "coef_"):
        weights, bias = fitted.coef_, fitted.intercept_
        if len(labels) == 2:
            weights, bias = np.r_[-weights, weights], np.r_[-bias, bias]
        settings = {"classlabels_strings" if text else "classlabels_ints": labels}
        settings |= {"post_transform": "LOGISTIC" if len(labels) == 2 else "SOFTMAX"}
        nodes.append(
            make_node(
                "LinearClassifier",
                "h0",
                "y q",
                coefficients=weights.ravel(),
                intercepts=bias,
                **settings,
                **ml,
            )
        )
        nodes.append(make_node("Normalizer", "q", "p", norm="L1", **ml))
    else:
        for i, (weights, bias) in enumerate(zip(fitted.coefs_, fitted.intercepts_, strict=True)):
            arrays |= {f"w{i}": weights, f"b{i}": bias[None]}
            nodes += [
                make_node("MatMul", f"h{i} w{i}", f"m{i}"),
                make_node("Add", f"m{i} b{i}", f"z{i}"),
            ]
            nodes.append(make_node("Relu", f"z{i}", f"h{i + 1}"))
        pair = [
            make_node("Sigmoid", "z1", "s"),
            make_node("Sub", "one s", "n"),
            make_node("Concat", "n s", "p", axis=1),
        ]
        nodes[-1:] = pair if len(labels) == 2 else [make_node("Softmax", "z1", "p")]
        nodes += [
            make_node("ArgMax", "p", "i", axis=1),
            make_node("ArrayFeatureExtractor", "classes i", "l", **ml),
        ]
        nodes.append(make_node("Reshape", "l flat"))
    keys = {"classlabels_strings" if text else "classlabels_int64s": labels}
    nodes.append(make_node("ZipMap", "p", "map", **keys, **ml))
    kind = onnx.TensorProto.STRING if text else INT64
    proto = make_model(nodes, [None, 3], output_type=kind, one=1, flat=to_int64(-1), **arrays)
    proto.graph.initializer.append(onnx.helper.make_tensor("classes", kind, [len(labels)], labels))
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info("map"))
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return proto


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("runtime", ["installed", "reference"])
@pytest.mark.parametrize("labels", [["no", "yes"], [7, 3, 5]])
@pytest.mark.parametrize("kind", ["mlp", "linear"])
def test_scikit_learn_exports(kind, labels, runtime, monkeypatch):
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if runtime == "reference":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    rows = np.random.default_rng(3).normal(5, 2, (60, 3)).astype(np.float32)
    targets = np.array(labels)[rows[:, : len(labels)].argmax(axis=1)]
    network = MLPClassifier((5,), solver="lbfgs", max_iter=20, random_state=0)
    fitted = make_pipeline(StandardScaler(), network if kind == "mlp" else LogisticRegression())
    model = import_onnx(make_skl2onnx_graph(*fitted.fit(rows, targets)))
    assert model.predict(rows) == fitted.predict(rows).tolist()
    assert np.allclose(model.scores(rows), fitted.predict_proba(rows), atol=1e-4)
    classifier = sf.Explainer(model, rows).classifier
    assert [model.classes[i] for i in classifier.classify(rows.astype(float))] == model.predict(
        rows
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [make_node("Sin", "x", "t", name="squash"), make_node("Relu", "t")],
            "Sin at node 'squash'",
        ),
        (
            [make_node("ArgMax", "x", "t", name="gate", axis=1), make_node("Relu", "t")],
            "Relu at node 1.*class label",
        ),
        ([make_node("Mod", "x x")], "Mod at node 0.*only on constants"),
        ([make_node("Relu", "x", alpha=0.5)], "attribute 'alpha' is not supported"),
        ([make_node("Cast", "x", to=INT64)], "cast to int64"),
        ([make_node("ArgMax", "x", axis=0)], "all the scores"),
        ([make_node("Relu", "x", domain="custom")], "custom.Relu"),
        ([make_node("Relu", "nowhere")], "nowhere"),
        ([make_node("MatMul", "x c")], "MatMul.*do not multiply"),
        ([make_node("Add", "x bad")], "NaN or infinite"),
        ([make_node("Expand", "x huge")], "limit"),
        ([make_node("ConstantOfShape", "huge")], "limit"),
    ],
)
def test_refusals_name_the_node(nodes, message):
    proto = make_model(nodes, [1, 2], c=[[1.0]], bad=[np.nan], huge=to_int64(10**6, 10**6, 2))
    with pytest.raises(sf.InputError, match=message):
        import_onnx(proto)


@pytest.mark.parametrize(("shape", "message"), [([1, "n"], "fixed shape"), ([1, 10**9], "limit")])
def test_refused_inputs(shape, message):
    with pytest.raises(sf.UnsupportedError, match=message):
        import_onnx(make_single("Relu", "x", shape))


def test_every_truncation_is_an_error(tmp_path):
    content, path = GRAPHS["gemm skip"].SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(sf.InputError, match=r"cut\.onnx.*truncated"):
            sf.load(path)


def test_damaged_files_never_crash(tmp_path):
    generator, path, refused_count = random.Random(0), tmp_path / "damaged.onnx", 0
    for proto in list(GRAPHS.values()) * 15:
        content = bytearray(proto.SerializeToString())
        content[generator.randrange(len(content))] = generator.choice([0, 1, 2, 3, 9, 127, 200])
        path.write_bytes(content)
        try:
            sf.load(path)
        except sf.InputError:
            refused_count += 1
    assert refused_count > 100


def test_external_weights_must_be_in_the_model_directory(tmp_path):
    proto, path = (
        make_dense_model([sample_normal(3, 2)], [sample_normal(2)]),
        tmp_path / "model" / "net.onnx",
    )
    expected = run_model(proto, [1, 2, 3])
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert np.array_equal(sf.load(path).scores([[1, 2, 3]])[0], expected)

    outside = (path.parent / "weights").rename(tmp_path / "weights")
    with pytest.raises(sf.InputError, match="cannot read the external weights 'weights'"):
        sf.load(path)
    (path.parent / "weights").symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    for location in ("weights", "../weights", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(sf.InputError, match="outside the model's directory"):
            sf.load(path)
    with pytest.raises(sf.InputError, match="not loaded"):
        import_onnx(proto)


def test_gzipped_files_and_pickling(tmp_path):
    path = tmp_path / "net.onnx.gz"
    path.write_bytes(gzip.compress(GRAPHS["skips"].SerializeToString()))
    explainer = sf.Explainer(path)
    label = explainer.predict([1, 0, 1])
    assert pickle.loads(pickle.dumps(explainer)).predict([1, 0, 1]) == label
    assert label == run_model(GRAPHS["skips"], [1, 0, 1]).argmax()


def make_labelled_model(nodes, **options):
    """A graph with a label `y` and scores `p`."""
    proto = make_model(nodes, [None, 2], output_type=INT64, **options)
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info("p"))
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return proto


BINARY_EXPORTS = {
    "float64 logistic regression": make_labelled_model(
        [
            make_node("MatMul", "x w", "m"),
            make_node("Add", "m b", "z"),
            make_node("ArgMax", "z", axis=1),
            make_node("Sigmoid", "z", "s"),
            make_node("Abs", "s", "a"),
            make_node("ReduceSum", "a axis", "n"),
            make_node("Div", "s n", "p"),
        ],
        dtype=np.float64,
        w=[[-1, 1], [-1, 1]],
        b=[7, -7],
        axis=to_int64(1),
    ),
    "linear support vector machine": make_labelled_model(
        [
            make_node(
                "LinearClassifier",
                "x",
                "y q",
                coefficients=[-1.0, -1.0, 1.0, 1.0],
                intercepts=[7.0, -7.0],
                classlabels_ints=[0, 1],
                domain="ai.onnx.ml",
            ),
            make_node("ArrayFeatureExtractor", "q second", "p", domain="ai.onnx.ml"),
        ],
        second=to_int64(1),
    ),
}


@pytest.mark.parametrize("name", BINARY_EXPORTS)
def test_binary_linear_exports_give_a_tie_to_the_first_class(name):
    explainer = sf.Explainer(BINARY_EXPORTS[name], domains={0: (0, 9), 1: (0, 9)})
    assert explainer.minimum_change([3, 3], frozen=[0]).instance == [3, 5]
    assert explainer.count().value == 64


def test_one_input_per_column_is_matched_by_name():
    import pandas as pd

    proto = make_model([make_node("Sub", "x other")], [None, 1])
    proto.graph.input.append(proto.graph.input[0])
    proto.graph.input[1].name = "other"
    data = pd.DataFrame({"target": [0, 1], "other": [0, 9], "x": [0, 9]})
    change = sf.Explainer(proto, data).minimum_change({"other": 5, "x": 1}, frozen=["other"])
    assert change.instance == {"other": 5, "x": 5}


@pytest.mark.parametrize("bias", [0, 20])
def test_argmax_of_sigmoids_matches_the_runtime(bias):
    nodes = [
        make_node("Gemm", "x w b", "z"),
        make_node("Sigmoid", "z", "s"),
        make_node("ArgMax", "s", axis=1),
    ]
    weights = np.array([[0.0, 10.0], [-30.0, -20.0]])
    proto = make_model(nodes, [1, 2], output_type=INT64, w=weights, b=np.array([5.0, 0.0]) + bias)
    table = {x: int(run_model(proto, x)[0]) for x in product((0, 1), repeat=2)}
    assert_agrees(sf.Explainer(proto), table, (0, 0))


def test_inputs_are_matched_to_columns_as_exporters_spell_them():
    proto = make_model([make_node("Sub", "x net_income")], [1, 1])
    proto.graph.input.append(proto.graph.input[0])
    proto.graph.input[1].name = "net_income"
    table = pd.DataFrame({"Net Income": [1.0, 9.0], "x": [8.0, 2.0]})
    assert [sf.Explainer(proto, table).predict(table.loc[i]) for i in (0, 1)] == [1, 0]
    with pytest.raises(sf.InputError, match="missing the column 'net_income'"):
        sf.Explainer(proto, table.rename(columns={"Net Income": "salary"}))
    with pytest.raises(sf.InputError, match="could be any of"):
        sf.Explainer(proto, table.assign(netincome=0.0))
