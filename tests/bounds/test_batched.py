"""Each operator's bounds, and the propagation over whole graphs, against evaluation."""

import numpy as np
import pytest
from helpers.operator_graphs import build_nonlinear_graph, build_residual_cnn, sample_box
from hypothesis import given, settings
from hypothesis import strategies as st

from sufficit.bounds.batched import reduction as reduction_module
from sufficit.bounds.batched.device_graph import DeviceGraph
from sufficit.bounds.batched.propagation import GraphBounds
from sufficit.bounds.batched.reduction import Reduction
from sufficit.errors import InputError, SolverError, UnsupportedError
from sufficit.models.graph.builder import GraphBuilder, SymbolicTensor
from sufficit.models.graph.nonlinearities import Maximum, Product, Relu
from sufficit.models.graph.smooth import Exp, Log, Power, Sigmoid, Tanh
from sufficit.runtime.clock import Deadline
from sufficit.runtime.tensors import Backend, to_numpy

SEEDS = st.integers(0, 2**32)
TOTAL_FUNCTIONS = [Relu(), Product(), Maximum(2), Maximum(5), Sigmoid(), Tanh(), Exp()]
TOTAL_FUNCTIONS += [Power(2), Power(3), Power(4)]
POSITIVE_FUNCTIONS = [Log(), Power(0.5), Power(1.5), Power(-1), Power(-2), Power(-0.5)]
GRAPH_BUILDERS = {
    "relu": build_residual_cnn,
    "max_pool": lambda rng: build_residual_cnn(rng, has_max_pool=True),
    "sigmoid": lambda rng: build_residual_cnn(rng, activation=Sigmoid()),
    "nonlinear": lambda rng: build_nonlinear_graph(rng, 3),
}


@pytest.mark.parametrize(
    ("function", "sign"),
    [(f, 0) for f in TOTAL_FUNCTIONS]
    + [(f, 1) for f in POSITIVE_FUNCTIONS]
    + [(Power(-1), -1), (Power(-2), -1)],
    ids=str,
)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=SEEDS, scale=st.sampled_from([1e-6, 0.1, 1.0, 5.0, 40.0]))
def test_relaxation_encloses_function(function, sign, seed, scale):
    rng = np.random.default_rng(seed)
    ends = rng.normal(size=(2, function.arity, 50, 1)) * scale
    ends[1, :, :5] = ends[0, :, :5]
    ends[0, :, 5:10] = 0
    lower, upper = np.sort(sign * (abs(ends) + scale / 100) if sign else ends, axis=0)
    positions = np.concatenate(
        [rng.random((*lower.shape[:2], 60)), rng.random((*lower.shape[:2], 20)).round()], 2
    )
    arguments = np.clip(lower + positions * (upper - lower), lower, upper)
    values = function.evaluate(arguments)
    least, greatest = function.bound_interval(lower, upper)
    tolerance = 1e-12 * (1 + np.maximum(-least, greatest))
    assert (least - tolerance <= values).all()
    assert (values <= greatest + tolerance).all()
    relaxation = function.relax(lower, upper)
    for alpha in (0 * least, 0 * least + 1, rng.random(least.shape), relaxation.parallel_alpha):
        for side in (1, -1):
            slopes, intercept = relaxation.select_bound(np.full(least.shape, side > 0), alpha)
            gaps = side * (values - (slopes * arguments).sum(0) - intercept)
            assert (gaps >= -tolerance - 1e-12 * abs(intercept)).all()


def test_interval_around_pole_is_unbounded():
    assert np.isnan(Power(-1).bound_interval(np.full((1, 1, 1), -1.0), np.ones((1, 1, 1)))).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=SEEDS, rank=st.integers(1, 3), transposed=st.booleans(), group_count=st.integers(1, 2))
def test_convolution_matches_pytorch(seed, rank, transposed, group_count):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    strides, dilations, kernel_shape = rng.integers(1, 3, (3, rank)).tolist()
    padding = rng.integers(0, 2, rank).tolist()
    image = rng.normal(size=(1, 2 * group_count, *rng.integers(4, 6, rank)))
    channels = (2 * group_count, 3) if transposed else (3 * group_count, 2)
    kernel, bias = rng.normal(size=(*channels, *kernel_shape)), rng.normal(size=3 * group_count)
    convolve = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{rank}d")
    options = {"stride": strides, "padding": padding, "dilation": dilations, "groups": group_count}
    expected = convolve(*map(torch.tensor, (image, kernel, bias)), **options).numpy()
    builder = GraphBuilder(image.size)
    output = builder.add_convolution(
        SymbolicTensor(builder.inputs.ids.reshape(image.shape)),
        kernel,
        bias,
        output_shape=expected.shape[2:],
        strides=strides,
        dilations=dilations,
        padding=padding,
        group_count=group_count,
        transposed=transposed,
    )
    graph = builder.build(output)
    assert np.allclose(graph.compute_scores(image.reshape(1, -1))[0], expected.ravel())
    (linear_map,) = graph.linear_maps
    matrix, identity = linear_map.to_matrix().toarray(), np.eye(expected.size)
    assert np.allclose(matrix, linear_map.apply(np.eye(image.size)))
    assert np.allclose(matrix.T, linear_map.apply_transpose(identity))
    if group_count == 1:
        columns, row_mask = rng.permutation(image.size)[:5], rng.random(expected.size) < 0.7
        rows, block = linear_map.extract_columns(columns, row_mask)
        assert np.allclose(identity[:, rows] @ block, matrix[:, columns] * row_mask[:, None])


@pytest.mark.parametrize("kind", GRAPH_BUILDERS)
def test_gradient_matches_finite_differences(kind):
    rng = np.random.default_rng(0)
    graph = GRAPH_BUILDERS[kind](rng)
    point, direction = rng.normal(size=(2, graph.input_count, 1))
    gradient = graph.compute_gradient(graph.evaluate_nodes(point), np.ones((3, 1)))
    ahead, behind = (graph.evaluate_nodes(point + h * direction)[-1].sum() for h in (1e-6, -1e-6))
    assert (gradient * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def draw_box(rng, graph, radius):
    center = rng.normal(size=graph.input_count)
    radii = radius * (rng.random(graph.input_count) < 0.8)
    return center - radii, center + radii


def assert_contains_nodes(bounds, values):
    for lower, upper, value in zip(bounds.lower, bounds.upper, values, strict=True):
        assert (to_numpy(lower) <= value).all()
        assert (value <= to_numpy(upper)).all()


@pytest.mark.parametrize("kind", GRAPH_BUILDERS)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=SEEDS, radius=st.sampled_from([0.0, 1e-3, 0.3]), generator_count=st.integers(0, 3))
def test_graph_bounds_contain_samples(backend, kind, seed, radius, generator_count):
    rng = np.random.default_rng(seed)
    graph = DeviceGraph(GRAPH_BUILDERS[kind](rng), backend)
    low, high = draw_box(rng, graph.host, radius)
    with backend.guard_computation():
        box = (backend.convert(ends[:, None]) for ends in (low, high))
        bounds = GraphBounds(graph, *box, generator_count)
        bounds.propagate_all(1000, None, Deadline())
    assert_contains_nodes(bounds, graph.host.evaluate_nodes(sample_box(rng, low, high).T))


@pytest.mark.parametrize("kind", GRAPH_BUILDERS)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=SEEDS, radius=st.sampled_from([1e-3, 0.05, 0.3]), row_limit=st.sampled_from([9, 999]))
def test_reduction_bounds_contain_samples(backend, kind, seed, radius, row_limit):
    rng = np.random.default_rng(seed)
    graph = DeviceGraph(GRAPH_BUILDERS[kind](rng), backend)
    low, high = draw_box(rng, graph.host, radius)
    values = graph.host.evaluate_nodes(sample_box(rng, low, high).T)
    with pytest.MonkeyPatch.context() as patch, backend.guard_computation():
        patch.setattr(reduction_module, "_MIN_FILTER_ROWS", 1)
        patch.setattr(reduction_module, "MAX_PROGRAM_ROWS", row_limit)
        first = Reduction(graph, low, high, Deadline())
        second = Reduction(graph, low, high, Deadline(), 2, first)
    assert_contains_nodes(first.bounds, values)
    assert_contains_nodes(second.bounds, values)
    assert second.program.row_count <= row_limit


@pytest.mark.parametrize("kind", GRAPH_BUILDERS)
def test_bounds_cover_float32_evaluation(kind):
    rng = np.random.default_rng(1)
    source = GRAPH_BUILDERS[kind](rng)
    point = rng.normal(size=source.input_count)
    single = Backend().single_precision
    outputs = source.convert(single).evaluate_nodes(single.convert(point[:, None]))[-1]
    errors = {}
    for roundoff in (0.0, 2.0**-24):
        reduction = Reduction(DeviceGraph(source, Backend(), roundoff), point, point, Deadline())
        rows, _ = reduction.reduce_outputs(np.eye(3), np.zeros(3))
        errors[roundoff] = rows.error
    assert (abs(outputs - rows.bias) > errors[0.0]).any()
    assert (abs(outputs - rows.bias) <= errors[2.0**-24]).all()
    assert errors[2.0**-24].max() < 1e-3


def test_device_names_are_checked():
    assert Backend.from_device("cpu") == Backend()
    with pytest.raises(InputError, match="device must be"):
        Backend.from_device("gpu")
    with pytest.raises(UnsupportedError, match="cuda:999"):
        Backend.from_device("cuda:999")


def test_exhausted_gpu_memory_raises_solver_error():
    torch = pytest.importorskip("torch")
    with pytest.raises(SolverError, match="out of memory"), Backend("cpu").guard_computation():
        raise torch.OutOfMemoryError
