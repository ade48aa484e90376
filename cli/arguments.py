"""Parse the text of options into feature names, values, classes and row numbers."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..errors import InputError
from ..importers.tabular.schema import Schema
from ..importers.tabular.values import format_values
from ..models.classifier import Classifier
from ..models.features import Name
from .options import split_list
from .tables.parsing import NameIndex, NumberParser, normalize_label, parse_number_candidates


class FeatureParser:
    """Resolves names as table headings are resolved. An unknown name is left to the Explainer."""

    def __init__(
        self, schema: Schema, columns: Sequence[Name], others: Iterable[Name] = ()
    ) -> None:
        """`columns` are the model's inputs, and `others` the features that are no column."""
        self._schema, self._columns = schema, columns
        self._index = NameIndex((name, name) for name in dict.fromkeys([*columns, *others]))

    def parse_name(self, text: str) -> Name:
        if len(matches := self._index.find(text)) > 1:
            raise InputError(f"{text!r} could be any of {format_values(matches)}; spell it exactly")
        if matches:
            return matches[0]
        number = re.fullmatch(r"x?(\d{1,9})|x\[(\d{1,9})\]", text.strip())
        is_positional = isinstance(self._columns, range) or text.isdigit()
        if number and is_positional and self._schema.names is None:
            index = int(number[1] or number[2])
            return self._columns[index] if index < len(self._columns) else text
        return text

    def is_known(self, name: Name) -> bool:
        return bool(self._index.find(name))

    def parse_names(self, texts: Sequence[str] | None) -> list[Name]:
        literals = {text for text in texts or () if self._index.find(text)}
        return list(map(self.parse_name, split_list(texts, literals)))

    def parse_assignments(self, texts: Iterable[str] | None, flag: str) -> dict[Name, str]:
        """Parse each `name=value`, where either side may contain an equals sign too."""
        values: dict[Name, str] = {}
        for text in chain.from_iterable(map(self._split_assignments, texts or ())):
            if not (splits := [index for index, character in enumerate(text) if character == "="]):
                raise InputError(f"{flag} takes name=value, not {text!r}")
            split = next((i for i in reversed(splits) if self._index.find(text[:i])), splits[0])
            name, value = self.parse_name(text[:split]), text[split + 1 :]
            if values.setdefault(name, value) != value:
                raise InputError(f"{flag} has two values for {name!r}; give one")
        return values

    def _split_assignments(self, text: str) -> list[str]:
        """Split `a=1,b=0`, but not `a=1,5` or `a=own,rent`."""
        parts, is_name = text.split(","), self._index.find(text.rpartition("=")[0])
        return parts if all("=" in part for part in parts) and not is_name else [text]

    def parse_numbers(
        self, texts: Iterable[str] | None, flag: str, convert: Callable[[str], Any] = float
    ) -> dict[Name, Any] | None:
        assignments = self.parse_assignments(texts, flag)
        try:
            return {name: convert(text) for name, text in assignments.items()} or None
        except ValueError as error:
            raise InputError(f"{flag} takes name=number: {error}") from None

    def parse_value(self, name: Name, text: str) -> Any:
        """Parse `text` as a cell of the column `name`. A number without a point is an int."""
        from .tables.columns import make_column_parser

        if name not in self._columns:
            return text
        parser = make_column_parser(self._schema, self._columns.index(name), NumberParser())
        parser.append([text])
        values, errors = parser.finish()
        if errors:
            raise InputError(f"feature {name!r}: {errors[0]}")
        value = values.tolist()[0]
        is_integer = isinstance(value, float) and value.is_integer() and "." not in text
        return int(value) if is_integer else math.nan if value is None else value

    def parse_radius(self, texts: Sequence[str] | None) -> float | dict[Name, Any] | None:
        if not texts or any("=" in text for text in texts):
            return self.parse_numbers(texts, "--radius")
        try:
            return float(texts[-1])
        except ValueError:
            raise InputError(f"--radius takes a number or name=number, not {texts[-1]!r}") from None

    def parse_groups(self, texts: Sequence[str] | None) -> str | dict[Name, list[Name]] | None:
        if (keyword := normalize_label(" ".join(texts or ["auto"]))) in ("auto", "none"):
            return "auto" if keyword == "auto" else None
        assignments = self.parse_assignments(texts, "--group")
        return {name: self.parse_names([members]) for name, members in assignments.items()}

    def parse_domains(self, texts: Sequence[str] | None) -> str | dict[Name, Any]:
        if texts == ["boolean"]:
            return "boolean"
        return {
            name: parse_range(text) or [self.parse_value(name, part) for part in split_list([text])]
            for name, text in self.parse_assignments(texts, "--domain").items()
        }


def parse_range(text: str) -> tuple[float | None, ...] | None:
    """Parse `LOW..HIGH`, where either end may be empty. Return `None` for any other text."""
    low, separator, high = text.partition("..")
    bounds: list[float | None] = []
    for end in low.strip(), high.strip():
        number = parse_number_candidates(end.lower()).get(".")
        if not separator or (end and number is None):
            return None
        is_integer = number is not None and number.is_integer() and "." not in end
        bounds.append(int(number or 0) if is_integer else number)
    return tuple(bounds)


def parse_class(classes: Sequence[Any], text: str) -> Any:
    if not classes:
        raise InputError(f"the model is a regressor, so it has no class {text!r}")
    matches = NameIndex(((label, label) for label in classes), normalize_label).find(text)
    matches = matches or [label for label in classes if label == NumberParser().parse_number(text)]
    if len(matches) != 1:
        raise InputError(f"unknown class {text!r}; the classes are {format_values(classes)}")
    return matches[0]


def parse_target(classifier: Classifier, text: str | None) -> Any:
    """Parse a class, or an interval `LOW..HIGH` for a model that predicts a number."""
    if text is None:
        return None
    if classifier.prediction is not None and (interval := parse_range(text)):
        return interval
    if classifier.is_regressor:
        raise InputError(f"for a regressor, --target is LOW..HIGH, LOW.. or ..HIGH, not {text!r}")
    return parse_class(classifier.classes, text)


def parse_row_numbers(text: str | None, row_count: int) -> Sequence[int]:
    """Return the distinct numbers in a list such as `0,5,10-20`, in ascending order."""
    if text is None:
        return range(row_count)
    mask = np.zeros(row_count, bool)
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,18})\s*(?:(-)\s*(\d{1,18})?\s*)?", part)):
            raise InputError(f"--rows takes a list such as 0,5,10-20, and {part!r} is not one")
        first = int(match[1])
        last = int(match[3] or max(row_count - 1, first)) if match[2] else first
        if last < first:
            raise InputError(f"--rows {part} runs backwards; write {last}-{first}")
        if last >= row_count:
            raise InputError(f"there is no row {last}; choose from 0 to {row_count - 1}")
        mask[first : last + 1] = True
    numbers: list[int] = np.flatnonzero(mask).tolist()
    return numbers
