"""Imports the network that a VNN-LIB property is about, and checks it against the declarations."""

import os
import sys
from typing import Any

from ..errors import UnsupportedError
from ..models.native.mlp import MLP
from ..models.specification import Declarations
from ..models.traced import TracedModel
from .files import load
from .vnnlib.declarations import check_tensors, check_variable_counts


def import_network(network: Any, declarations: Declarations) -> MLP | TracedModel:
    model = _convert_network(network, declarations)
    _check_declarations(declarations, model)
    return model


def _convert_network(network: Any, declarations: Declarations) -> MLP | TracedModel:
    is_path = isinstance(network, str | os.PathLike)
    if is_path and not os.fspath(network).lower().endswith((".onnx", ".onnx.gz")):
        network, is_path = load(network), False
    if is_path or ((onnx := sys.modules.get("onnx")) and isinstance(network, onnx.ModelProto)):
        from .onnx.model import import_onnx

        return import_onnx(network, declarations)
    if isinstance(network, TracedModel):
        return network.select_tensors(declarations)
    if isinstance(network, MLP):
        return network
    if (torch := sys.modules.get("torch")) and isinstance(network, torch.nn.Module):
        from .torch.model import import_torch

        shape = declarations.inputs[0].shape if len(declarations.inputs) == 1 else ()
        has_batch_axis = len(shape) > 1 and shape[0] == 1
        row_shape = shape[has_batch_axis:] if len(shape) > 1 else declarations.input_count
        return import_torch(network, row_shape, declarations.output_count)
    raise UnsupportedError(
        "verify takes an ONNX network, a PyTorch module or an MLP, "
        f"not a {type(network).__name__}; an Explainer checks properties of other models"
    )


def _check_declarations(declarations: Declarations, model: MLP | TracedModel) -> None:
    if isinstance(model, MLP):
        check_variable_counts(declarations, model.n_features, model.network.n_outputs)
        return
    if declarations.version == 2:
        check_tensors(declarations.inputs, model.inputs, "input")
        check_tensors(declarations.outputs, model.outputs, "output")
    output_count = sum(tensor.size for tensor in model.outputs)
    check_variable_counts(declarations, model.n_features, output_count)
