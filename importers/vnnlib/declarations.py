"""The variables of a VNN-LIB file, and their check against a network's inputs and outputs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError, UnsupportedError
from ...models.specification import Declarations, TensorSpec
from .expressions import Expression, format_expression

type Variable = tuple[int, np.dtype[Any] | None]
"""An index, numbered as in `OutputConstraint`, and an element type."""

_FLAT_NAME = re.compile(r"([XY])_(\d{1,9})", re.ASCII)
_INDICES = re.compile(r"\[(\d{1,9}(,\d{1,9}){0,15})?\]", re.ASCII)
_ELEMENT_TYPES: dict[str, np.dtype[Any] | None] = {"real": None} | {
    name: np.dtype(name)
    for name in ["float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}


class SymbolTable:
    def __init__(self) -> None:
        self._variables: dict[str, Variable] = {}
        self._inputs: list[TensorSpec] = []
        self._outputs: list[TensorSpec] = []
        self._tensors: dict[str, tuple[TensorSpec, int, bool]] = {}
        """By name: the tensor, the flat index of its first element, and whether it is an input."""

    def declare_scalar(self, name: str) -> None:
        if self._tensors or not (match := _FLAT_NAME.fullmatch(name)):
            raise InputError(
                f"variables are called X_0, Y_0 and so on, or come from one declare-network, "
                f"not {format_expression(name)}"
            )
        self._variables[name] = ~int(match[2]) if match[1] == "X" else int(match[2]), None

    def declare_network(self, tensors: Sequence[Expression]) -> None:
        if self._variables or self._tensors:
            raise UnsupportedError("a property may declare only one network, and nothing before it")
        for expression in tensors:
            match expression:
                case ["declare-input" | "declare-output" as kind, *fields] if 3 <= len(
                    fields
                ) <= 4 and all(isinstance(field, str) for field in fields):
                    tensor = _parse_tensor(*map(str, fields))
                case _:
                    raise UnsupportedError(
                        f"{format_expression(expression)} is not an input or an output"
                    )
            if tensor.name in self._tensors:
                raise InputError(f"the tensor {tensor.name!r} is declared twice")
            siblings = self._inputs if kind == "declare-input" else self._outputs
            offset = sum(sibling.size for sibling in siblings)
            self._tensors[tensor.name] = tensor, offset, kind == "declare-input"
            siblings.append(tensor)

    def find_variable(self, symbol: str) -> Variable | None:
        if (variable := self._variables.get(symbol)) or not self._tensors:
            return variable
        name, bracket, rest = symbol.partition("[")
        if name not in self._tensors:
            return None
        tensor, offset, is_input = self._tensors[name]
        indices = _parse_indices(bracket + rest) if bracket else ()
        if len(indices) != len(tensor.shape) or any(
            map(int.__ge__, indices, tensor.shape, strict=False)
        ):
            raise InputError(f"{symbol} is not an element of the shape {list(tensor.shape)}")
        flat_index = 0
        for index, length in zip(indices, tensor.shape, strict=True):
            flat_index = flat_index * length + index
        flat_index += offset
        self._variables[symbol] = ~flat_index if is_input else flat_index, tensor.dtype
        return self._variables[symbol]

    def get_declarations(self) -> Declarations:
        if self._tensors:
            return Declarations(2, tuple(self._inputs), tuple(self._outputs))
        indices = {index for index, _ in self._variables.values()}
        input_count, output_count = -min([0, *indices]), max([-1, *indices]) + 1
        for index in range(-input_count, output_count):
            if index not in indices:
                name = f"Y_{index}" if index >= 0 else f"X_{~index}"
                raise InputError(f"{name} is not declared, although a higher index is")
        return Declarations(
            1, (TensorSpec("X", (input_count,)),), (TensorSpec("Y", (output_count,)),)
        )


def check_variable_counts(declarations: Declarations, input_count: int, output_count: int) -> None:
    """A property that constrains no output may declare none."""
    declared = declarations.input_count, declarations.output_count
    if declared[0] == input_count and declared[1] in (0, output_count):
        return
    sides = ("X", "input", input_count), ("Y", "output", output_count)
    for (prefix, noun, count), declared_count in zip(sides, declared, strict=True):
        if declarations.version == 1 and declared_count > count:
            raise InputError(
                f"{prefix}_{count} is declared, "
                f"but the network has only {count} {noun}{'s' * (count != 1)}"
            )
    raise InputError(
        f"the property declares {declared[0]} input and {declared[1]} output variables, "
        f"but the network has {input_count} and {output_count}"
    )


def bind_tensors(declared: Sequence[TensorSpec], names: Sequence[str], role: str) -> list[str]:
    """Return the graph's tensor for each version-2 declaration: by ONNX name, or else by order."""
    if len(declared) > len(names) or (role == "input" and len(declared) < len(names)):
        raise InputError(
            f"the property declares {len(declared)} {role} tensors, "
            f"but the network has {len(names)}: {list(names)}"
        )
    bound_names = [tensor.onnx_name or name for tensor, name in zip(declared, names, strict=False)]
    for tensor, name in zip(declared, bound_names, strict=True):
        if name not in names or bound_names.count(name) > 1:
            raise InputError(
                f"the {role} {tensor.name} is bound to {name!r}, "
                f"but each must be bound to a different one of the network's {role}s {list(names)}"
            )
        if not tensor.onnx_name and tensor.name != name and tensor.name in names:
            raise InputError(
                f"the {role} {tensor.name} is declared at the position of the network's {name!r}; "
                f"declare the {role}s in the network's order, {list(names)}"
            )
    return bound_names


def check_tensors(declared: Sequence[TensorSpec], actual: Sequence[TensorSpec], role: str) -> None:
    """Compare version-2 declarations with the tensors bound to them, ignoring axes of length 1."""
    for declaration, tensor in zip(declared, actual, strict=False):
        shapes = [[n for n in spec.shape if n != 1] for spec in (declaration, tensor)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"the {role} {declaration.name} is declared with the shape "
                f"{list(declaration.shape)}, but the network's {role} {tensor.name!r} has "
                f"{list(tensor.shape)}; tensors are matched in the order of declaration"
            )
        has_types = declaration.dtype is not None and tensor.dtype is not None
        if has_types and declaration.dtype != tensor.dtype:
            raise InputError(
                f"the {role} {declaration.name} is declared as {declaration.dtype}, "
                f"but the network's {role} {tensor.name!r} is {tensor.dtype}"
            )


def _parse_tensor(name: str, element_type: str, shape: str, onnx_name: str = "") -> TensorSpec:
    if element_type.lower() not in _ELEMENT_TYPES:
        raise UnsupportedError(
            f"{name} has the element type {element_type!r}; "
            f"the supported ones are {', '.join(_ELEMENT_TYPES)}"
        )
    dtype = _ELEMENT_TYPES[element_type.lower()]
    return TensorSpec(name, _parse_indices(shape), dtype, onnx_name.strip('"') or None)


def _parse_indices(text: str) -> tuple[int, ...]:
    if not _INDICES.fullmatch(text):
        raise InputError(f"{format_expression(text)} is not a shape or a list of indices")
    return tuple(map(int, filter(None, text[1:-1].split(","))))
