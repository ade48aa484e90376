"""ONNX convolutions, pooling and resizing."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.graph import operations, windows
from ...models.graph.operations import check_tensor_size, require_constant
from ...models.graph.windows import Window
from ...runtime.arrays import Floats
from .node import OnnxNode, Value
from .shape_operators import Translation


def _read_window(node: OnnxNode, size: list[int]) -> tuple[Window, str]:
    """Return the window with the explicit padding, and `auto_pad`."""
    rank, mode = (
        len(size),
        node.get_choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    strides, dilations = (node.get_attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.get_attribute("pads", [0] * 2 * rank)
    if list(node.get_attribute("kernel_shape", size)) != size or min(pads) < 0:
        raise InputError(f"kernel_shape or pads does not fit a kernel of shape {size}")
    if mode != "NOTSET" and any(pads):
        raise UnsupportedError(f"auto_pad={mode!r} conflicts with pads={pads}")
    return Window(size, strides, dilations, pads[:rank], pads[rank:]), mode


def _read_forward_window(node: OnnxNode, size: list[int], *, is_pooling: bool) -> Window:
    window, mode = _read_window(node, size)
    if is_pooling and node.get_attribute("ceil_mode"):
        if mode == "VALID":
            raise UnsupportedError(
                "runtimes disagree on ceil_mode=1 with auto_pad; set pads instead"
            )
        window = replace(window, ceil_mode=True)
    if not mode.startswith("SAME"):
        return window
    lengths = np.array(node.get_tensor().shape[2:])
    total = (lengths - 1) // window.strides * window.strides + window.spans - lengths
    if max(window.dilations) > 1 or total.min() < -1 or (total.min() < 0 and is_pooling):
        raise UnsupportedError(
            f"onnxruntime and the ONNX standard disagree on auto_pad={mode!r} with dilations, or "
            "with strides longer than the kernel; set pads instead"
        )
    total = total.clip(0)
    before = (total + (mode == "SAME_LOWER")) // 2
    return replace(window, padding_before=before.tolist(), padding_after=(total - before).tolist())


def _translate_convolution(node: OnnxNode, *, transposed: bool = False) -> Value:
    kernel = require_constant(node.inputs[1], "the kernel")
    size = list(kernel.shape[2:])
    if transposed:
        window = _read_transposed_window(node, size)
    else:
        window = _read_forward_window(node, size, is_pooling=False)
    parameters, group_count = (kernel, node.get_constant(2, "bias")), node.get_attribute("group", 1)
    return windows.apply_convolution(
        node.tracer, node.get_symbolic(), parameters, window, group_count, transposed=transposed
    )


def _read_transposed_window(node: OnnxNode, size: list[int]) -> Window:
    window, mode = _read_window(node, size)
    lengths, extra = np.array(node.get_tensor().shape[2:]), node.get_attribute("output_padding", 0)
    before, after = np.array(window.padding_before), np.array(window.padding_after)
    output_shape = node.get_attribute("output_shape")
    if output_shape or mode.startswith("SAME"):
        target = output_shape[-len(size) :] if output_shape else lengths * window.strides
        total = (lengths - 1) * window.strides + window.spans + extra - target
        if total.min() < 0 and not output_shape:
            raise UnsupportedError(
                f"runtimes disagree on auto_pad={mode!r} with strides longer than the kernel"
            )
        before = (total.clip(0) + (mode != "SAME_UPPER")) // 2
        after = total - before
    return replace(window, padding_before=before.tolist(), padding_after=(after - extra).tolist())


def _translate_average_pool(node: OnnxNode) -> Value:
    window = _read_forward_window(node, node.get_required("kernel_shape"), is_pooling=True)
    count_padding = bool(node.get_attribute("count_include_pad"))
    return windows.apply_average_pool(
        node.tracer, node.get_symbolic(), window, count_padding=count_padding
    )


def _translate_max_pool(node: OnnxNode) -> Value:
    """The indices, a second output, are left undefined."""
    node.ignore_attributes("storage_order")
    window = _read_forward_window(node, node.get_required("kernel_shape"), is_pooling=True)
    return windows.apply_max_pool(node.tracer, node.get_symbolic(), window)


def _translate_resize(node: OnnxNode, *, is_upsample: bool = False) -> Value:
    x, mode = node.get_symbolic(), node.get_choice("mode", "nearest", "linear")
    is_legacy = is_upsample or node.opset < 11
    node.ignore_attributes("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    node.get_choice("antialias", 0)
    node.get_choice("keep_aspect_ratio_policy", "stretch")
    axes = node.get_attribute("axes", range(x.ids.ndim))
    lengths = np.array(x.shape, np.float32)[list(axes)]
    if sizes := node.get_integers(3, "sizes"):
        scales = np.array(sizes, np.float32) / lengths
    else:
        scales = np.array(node.get_constant(1 if is_legacy else 2, "scales"), np.float32)
        sizes = (scales * lengths).astype(np.int64).tolist()
    for axis, scale, size in zip(axes, scales, sizes or (), strict=True):
        length = x.shape[axis]
        check_tensor_size(size * length)
        coordinates = _compute_coordinates(node, length, size, scale, is_legacy=is_legacy)
        if scale == 1:
            continue
        coordinates = coordinates.clip(0, length - 1)
        rounding = node.get_choice("nearest_mode", *_ROUNDINGS)
        if mode == "nearest":
            legacy_rounding = "ceil" if scale < 1 else "floor"
            coordinates = _ROUNDINGS[legacy_rounding if is_legacy else rounding](coordinates)
        matrix = (1 - np.abs(coordinates[:, None] - np.arange(length))).clip(0)
        x = operations.resample_axis(node.tracer, x, axis, matrix)
    node.ignore_attributes("nearest_mode")
    return x


def _compute_coordinates(
    node: OnnxNode, length: int, size: int, scale: np.float32, *, is_legacy: bool
) -> Floats:
    """Return the source coordinate of each output index, computed in float32 as runtimes do."""
    indices = np.arange(size, dtype=np.float32)
    half_pixel = (indices + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": half_pixel,
        "pytorch_half_pixel": half_pixel * (size > 1),
        "align_corners": indices * (length - 1) / max(size - 1, 1),
        "asymmetric": indices / scale,
    }
    name = node.get_choice("coordinate_transformation_mode", *coordinates)
    return np.asarray(coordinates["asymmetric" if is_legacy else name], np.float64)


_ROUNDINGS = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": lambda x: np.floor(x),
    "ceil": lambda x: np.ceil(x),
}

SPATIAL_OPERATORS: dict[str, Translation] = {
    "AveragePool": _translate_average_pool,
    "Conv": _translate_convolution,
    "ConvTranspose": partial(_translate_convolution, transposed=True),
    "MaxPool": _translate_max_pool,
    "Resize": _translate_resize,
    "Upsample": partial(_translate_resize, is_upsample=True),
}
