"""Matches the input names of an exported model to the user's column names."""

import re
from collections.abc import Iterable, Sequence

from ..errors import InputError
from ..models.features import Name
from .tabular.values import format_values


def match_input_names(
    available_names: Iterable[Name], inputs: Sequence[str]
) -> Sequence[Name] | None:
    """Return a graph's input names as the user spells them, or None if the user has none of them.

    Exporters replace spaces and punctuation in a column's name.
    """

    def normalize_name(name: Name) -> str:
        return re.sub(r"[\W_]", "", str(name)).casefold()

    spellings: dict[str, list[Name]] = {}
    for name in dict.fromkeys(available_names):
        spellings.setdefault(normalize_name(name), []).append(name)
    matches = [spellings.get(normalize_name(name), []) for name in inputs]
    if not any(matches):
        return None
    names: list[Name] = []
    for name, candidates in zip(inputs, matches, strict=True):
        if name not in candidates and len(candidates) > 1:
            raise InputError(
                f"the model's input {name!r} could be any of {format_values(candidates)}"
            )
        names.append(candidates[0] if len(candidates) == 1 else name)
    # Two inputs that differ only in case or punctuation cannot share a column.
    return tuple(names) if len(set(names)) == len(names) else inputs
