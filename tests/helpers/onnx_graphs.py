"""Small ONNX models and VNN-LIB files for tests."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def make_node(kind, inputs, output="y", **attributes):
    return helper.make_node(kind, inputs.split(), output.split(), **attributes)


def make_model(nodes, shape, opset=21, dtype=np.float32, output_type=None, **weights):
    """A model from `x` to `y`. Weights take the input's type, unless they are NumPy integers."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {
        name: w if getattr(w, "dtype", None) == np.int64 else np.asarray(w, dtype)
        for name, w in weights.items()
    }
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", code, shape)],
        [helper.make_tensor_value_info("y", output_type or code, None)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def make_dense_model(weights, biases, tail=None, **options):
    """Gemm layers with ReLUs between, and then the node `tail`, which reads `z`."""
    nodes, arrays, source = [], {}, "x"
    for i, (w, b) in enumerate(zip(weights, biases, strict=True)):
        arrays |= {f"w{i}": np.asarray(w, float), f"b{i}": np.asarray(b, float)}
        last = i == len(weights) - 1
        nodes.append(make_node("Gemm", f"{source} w{i} b{i}", "z" if last else f"a{i}"))
        nodes.append(
            tail or make_node("Identity", "z") if last else make_node("Relu", f"a{i}", f"h{i}")
        )
        source = f"h{i}"
    return make_model(nodes, ["batch", len(weights[0])], **options, **arrays)


def run_model(model, row):
    """Return the flat first output by onnxruntime, or by the reference evaluator without it."""
    info = model.graph.input[0]
    shape = [d.dim_value or 1 for d in info.type.tensor_type.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    try:
        from onnxruntime import InferenceSession

        session = InferenceSession(model.SerializeToString())
    except ImportError:
        session = ReferenceEvaluator(model)
    return np.ravel(session.run(None, {info.name: np.asarray(row, dtype).reshape(shape)})[0])


def make_vnnlib(box, *assertions, outputs=1):
    """An interval of `None` declares the input and leaves its bounds to the assertions."""
    lines = [f"(declare-const X_{i} Real)" for i in range(len(box))]
    lines += [f"(declare-const Y_{i} Real)" for i in range(outputs)]
    for i, ends in enumerate(box):
        if ends:
            lines += [f"(assert (>= X_{i} {ends[0]}))", f"(assert (<= X_{i} {ends[1]}))"]
    return "\n".join(lines + [f"(assert {text})" for text in assertions]) + "\n"
