"""Reads an ONNX file together with its external weights."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ...errors import InputError, SufficitError
from ..size_limit import read_limited_bytes
from .node import MALFORMED_ERRORS

MAX_BYTES = 2**30 - 2**20
"""For the file and for its external weights each, since protobuf holds at most 2 GB."""


def read_onnx(path: str | os.PathLike[str]) -> tuple[onnx.ModelProto, bytes]:
    """Return the model, and its serialization with all weights included."""
    name, content = os.fspath(path), read_limited_bytes(path, MAX_BYTES)
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        raise InputError(f"{name} is truncated, damaged or not an ONNX file") from None
    if not find_external_tensors(proto):
        return proto, content
    _load_external_tensors(proto, name)
    return proto, proto.SerializeToString()


def find_external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    attributes = [attribute for node in proto.graph.node for attribute in node.attribute]
    tensors = [*proto.graph.initializer, *(attribute.t for attribute in attributes)]
    for sparse in *proto.graph.sparse_initializer, *(a.sparse_tensor for a in attributes):
        tensors += sparse.values, sparse.indices
    return list(filter(external_data_helper.uses_external_data, tensors))


def _load_external_tensors(proto: onnx.ModelProto, name: str) -> None:
    directory, total_bytes = Path(name).parent.resolve(), 0
    for tensor in find_external_tensors(proto):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"the external weights {entries.get('location')!r} of tensor {tensor.name!r}"
        try:
            file = (directory / entries.get("location", "")).resolve()
            if not file.is_relative_to(directory):
                raise InputError(f"{name}: {subject} lie outside the model's directory")
            total_bytes += int(entries.get("length") or file.stat().st_size)
            if total_bytes > MAX_BYTES:
                raise InputError(f"{name}: {subject} exceed the limit of {MAX_BYTES >> 20} MB")
            external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        except SufficitError:
            raise
        except (OSError, onnx.checker.ValidationError, *MALFORMED_ERRORS) as error:
            raise InputError(f"{name}: cannot read {subject}: {error}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        tensor.ClearField("external_data")
