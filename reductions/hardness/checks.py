"""Validation of the arguments of the reductions."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from ...errors import InputError

MAX_ITEMS = 10**7


def validate_integer(
    value: Any, description: str, minimum: int | None = 0, maximum: int | None = None
) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if (minimum is None or number >= minimum) and (maximum is None or number <= maximum):
            return number
    lowest = "" if minimum is None else f" from {minimum}"
    highest = "" if maximum is None else f" to {maximum:,}"
    raise InputError(f"{description} must be a whole number{lowest}{highest}, not {value!r}")


def validate_size(n: Any) -> int:
    return validate_integer(n, "n", maximum=MAX_ITEMS)


def validate_collection(values: Any, description: str) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise InputError(f"{description} must be a collection, not {values!r}")
    return list(values)


def validate_integer_lists(
    values: Any, description: str, minimum: int, maximum: int
) -> list[list[int]]:
    """Return lists of integers in a range. `description` names one of the lists."""
    return [
        [
            validate_integer(v, f"each member of {description} {i}", minimum, maximum)
            for v in validate_collection(group, f"{description} {i}")
        ]
        for i, group in enumerate(validate_collection(values, f"the {description}s"))
    ]


def validate_pairs(values: Any, description: str, n: int) -> list[tuple[int, int]]:
    lists = validate_integer_lists(values, description, 0, n - 1)
    if (invalid := next((pair for pair in lists if len(pair) != 2), None)) is not None:
        raise InputError(f"each {description} must join two vertices, but one is {invalid}")
    return [(u, v) for u, v in lists]


def validate_literals(values: Any, description: str, n: int) -> list[list[int]]:
    lists = validate_integer_lists(values, description, -n, n)
    if any(0 in group for group in lists):
        raise InputError(f"a {description} holds the literal 0; variables count from 1")
    return lists
