"""Writes the JSON files of native models. docs/models.md describes the format."""

import json
import os
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.files import write_atomically

FORMAT, VERSION = "sufficit-model", 1
_MAX_DECIMAL_BITS = 2000
"""Python limits the length of decimal conversions, so longer integers are hexadecimal."""


def write_model(fields: dict[str, Any], path: str | os.PathLike[str]) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **fields}, default=_serialize_name)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def serialize_numbers(numbers: Any) -> Any:
    if isinstance(numbers, list):
        return [serialize_numbers(number) for number in numbers]
    if isinstance(numbers, float):
        return int(numbers) if numbers.is_integer() and abs(numbers) < 2**53 else numbers
    numerator, denominator = numbers.as_integer_ratio()
    if max(abs(numerator), denominator).bit_length() > _MAX_DECIMAL_BITS:
        return f"{numerator:#x}/{denominator:#x}"
    return numerator if denominator == 1 else f"{numerator}/{denominator}"


def _serialize_name(name: Any) -> Any:
    if isinstance(name, np.generic):
        return name.item()
    raise InputError(f"cannot save the node name {name!r}; use strings, numbers or tuples of them")
