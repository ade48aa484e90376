"""Chooses the importer for a user's model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..models.classifier import ModelSource
from ..models.native.base import NativeModel
from ..models.traced import TracedModel, UnknownInputSizeError
from .files import load
from .frameworks import Framework, detect_framework, import_vector_model
from .grouped_source import GroupedSource, supports_groups
from .input_names import match_input_names
from .tabular.data import select_columns, to_table
from .tabular.domains import infer_feature_names, infer_space
from .tabular.group_detection import GroupOption, group_columns, split_domains
from .tabular.knowledge import ModelKnowledge
from .tabular.table_space import TableSpace
from .vector_model import VectorSource


def import_model(
    model: Any,
    data: Any = None,
    domains: Mapping[Any, Any] | str | None = None,
    groups: GroupOption = None,
) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if hasattr(data, "new_tensor"):
        data = data.detach().cpu().numpy()
    row_shape = None
    if (
        getattr(data, "ndim", 0) > 2
        and len(data)
        and detect_framework(model) is not Framework.ESTIMATOR
    ):
        data, row_shape = data.reshape(len(data), -1), data.shape[1:]
    table = None if data is None else to_table(data)
    column_domains, group_domains = split_domains(domains, groups, table)
    source: ModelSource
    if detect_framework(model) is Framework.ESTIMATOR:
        from .estimators.source import EstimatorSource

        source = EstimatorSource(model, table, column_domains)
    else:
        source = _import_vector_source(model, table, column_domains, row_shape)
    columns = TableSpace.from_space(source.space)
    names = columns.names if columns.has_names else None
    selected = None if table is None else select_columns(table, names, len(columns))
    space = group_columns(columns, selected, groups, group_domains)
    is_inferred = space is not columns and isinstance(groups, str) and not group_domains
    if is_inferred and not supports_groups(source.lower(space.ungrouped).core):
        space = columns
    return GroupedSource(source, space)


def _import_vector_source(
    model: Any, table: Any, domains: Any, row_shape: tuple[int, ...] | None
) -> VectorSource:
    if table is not None:
        model = import_vector_model(model, row_shape or table.shape[1])
    else:
        model = _import_without_data(model, domains)
    tensor_shape = _get_tensor_shape(model, row_shape)
    available = getattr(table, "columns", domains if isinstance(domains, Mapping) else ())
    names = match_input_names(available, model.input_names) if model.input_names else None
    data = None if table is None else select_columns(table, names, model.n_features)
    names = data.names if data else infer_feature_names(names, model.n_features, domains)
    is_native = isinstance(model, NativeModel)
    space = infer_space(names, data, domains, ModelKnowledge(), is_native=is_native)
    return VectorSource(model, replace(space, tensor_shape=tensor_shape) if tensor_shape else space)


def _import_without_data(model: Any, domains: Any) -> Any:
    """A PyTorch module that accepts several input sizes takes the size of `domains`."""
    try:
        return import_vector_model(model)
    except UnknownInputSizeError:
        if not isinstance(domains, Mapping) or not domains:
            raise
    return import_vector_model(model, len(domains))


def _get_tensor_shape(model: Any, row_shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the shape of the model's input or else of the data, if it has several long axes."""
    is_one_tensor = isinstance(model, TracedModel) and len(model.inputs) == 1
    model_shape = tuple(n for n in model.inputs[0].shape if n != 1) if is_one_tensor else ()
    data_shape = tuple(n for n in row_shape or () if n != 1)
    if len(model_shape) < 2:
        return data_shape if len(data_shape) > 1 else ()
    if len(data_shape) > 1 and data_shape != model_shape:
        raise InputError(
            f"the network's input has the shape {model.inputs[0].shape}, but each row of data has "
            f"{row_shape}; transpose data to that layout"
        )
    return model_shape
