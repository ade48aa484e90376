"""Reads the JSON files of native models. docs/models.md describes the format."""

import json
import os
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from ...errors import InputError
from .base import NativeModel
from .diagram import DecisionDiagram
from .mlp import MLP, Perceptron
from .storage import FORMAT, VERSION

_TYPES: dict[str, type[NativeModel]] = {
    "perceptron": Perceptron,
    "mlp": MLP,
    "diagram": DecisionDiagram,
}
_RATIONAL = re.compile(r"(-?(?:0x[0-9a-f]+|\d+))/(0x[0-9a-f]+|\d+)")


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{os.fspath(path)} is damaged or not JSON: {error}") from error


def deserialize_model(document: Any, path: str | os.PathLike[str]) -> NativeModel:
    """Build the model that a parsed file describes."""
    file_name = os.fspath(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'{file_name} is not a sufficit model file: it lacks "format": "{FORMAT}"')
    fields = {k: v for k, v in document.items() if k not in ("format", "version", "type")}
    version, kind = document.get("version"), document.get("type")
    if version != VERSION:
        raise InputError(
            f"{file_name} has format version {version!r}, but this release reads version {VERSION}"
        )
    if not isinstance(kind, str) or kind not in _TYPES:
        raise InputError(f"{file_name} has the unknown model type {kind!r}")
    try:
        if kind != "diagram":
            return _TYPES[kind](
                **{name: _parse_numbers(numbers) for name, numbers in fields.items()}
            )
        nodes = {name: rest for name, *rest in map(_to_hashable, fields["nodes"])}
        if len(nodes) < len(fields["nodes"]):
            raise InputError("two nodes have the same name")
        return DecisionDiagram(fields["n_features"], nodes, _to_hashable(fields["root"]))
    except KeyError as error:
        raise InputError(f"{file_name} is damaged: it has no field {error}") from error
    except (TypeError, ValueError, ZeroDivisionError, RecursionError) as error:
        raise InputError(f"{file_name} is damaged: {error}") from error


def _parse_numbers(numbers: Any) -> Any:
    if isinstance(numbers, list):
        return [_parse_numbers(number) for number in numbers]
    if isinstance(numbers, str) and (parts := _RATIONAL.fullmatch(numbers)):
        return Fraction(int(parts[1], 0), int(parts[2], 0))
    return numbers


def _to_hashable(value: Any) -> Any:
    return tuple(map(_to_hashable, value)) if isinstance(value, list) else value
