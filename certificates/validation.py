"""Type checks on the untrusted JSON values of a certificate."""

import math
from typing import Any

import numpy as np

from ..runtime.arrays import Floats, Ints


class InvalidProofError(Exception):
    """A step of a certificate is malformed, or does not follow from the model."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise InvalidProofError(message)


def parse_list(value: Any, name: str, length: int | None = None) -> list[Any]:
    require(type(value) is list, f"{name} must be a list")
    require(length in (None, len(value)), f"{name} has {len(value)} entries, expected {length}")
    return list(value)


def parse_index(value: Any, name: str, limit: int) -> int:
    require(type(value) is int and 0 <= value < limit, f"{name} must be an index below {limit}")
    return int(value)


def parse_indices(values: Any, name: str, limit: int) -> Ints:
    indices = [parse_index(value, name, limit) for value in parse_list(values, name)]
    require(len(set(indices)) == len(indices), f"{name} must not repeat")
    return np.array(indices, np.int64)


def parse_number(value: Any, name: str) -> float:
    require(type(value) in (int, float) and abs(value) < 1e308, f"{name} must be a finite number")
    return float(value)


def parse_numbers(values: Any, name: str, length: int, *, nullable: bool = False) -> Floats:
    """Parse `length` numbers. With `nullable`, `null` is read as NaN."""
    return np.array(
        [
            math.nan if nullable and value is None else parse_number(value, name)
            for value in parse_list(values, name, length)
        ]
    )
