"""Convert the raw cells of a column to the values and dtype that the model expects."""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError
from ...importers.tabular.knowledge import Categories
from ...importers.tabular.operations import MAX_VALUE
from ...importers.tabular.schema import Schema
from ...importers.tabular.values import (
    are_all_numbers,
    format_values,
    get_distinct,
    is_missing,
    is_number,
)
from .parsing import (
    BOOLEAN_VALUES,
    MISSING_MARKERS,
    AmbiguousNumberError,
    NameIndex,
    NumberParser,
    normalize_label,
    parse_date_candidates,
    parse_number_candidates,
)
from .readers import is_blank

type ParsedCells = tuple[Any, dict[int, InputError]]
"""An array of values, and the errors by row index."""


class ColumnParser:
    """Collects chunks of cells through `append`, and converts them in `finish`."""

    is_numeric = False
    """Whether the cells are used to infer the decimal mark."""

    def __init__(self) -> None:
        self._cells: list[Any] = []

    def append(self, cells: Sequence[Any]) -> None:
        self._cells += (sys.intern(cell) if type(cell) is str else cell for cell in cells)

    def finish(self) -> ParsedCells:
        return self._parse_cells(self._cells)

    def parse_cell(self, cell: Any) -> Any:
        return None if is_blank(cell) else cell

    def cast(self, values: Any) -> Any:
        """Choose the dtype for the values of the valid rows."""
        return values

    def _parse_cells(self, cells: Sequence[Any]) -> ParsedCells:
        values, errors, cache = np.full(len(cells), np.nan, object), {}, {}
        for index, cell in enumerate(cells):
            try:
                if (key := repr(cell)) not in cache:
                    cache[key] = self.parse_cell(cell)
                values[index] = cache[key]
            except InputError as error:
                errors[index] = error.with_traceback(None)
        return values, errors


class VerbatimParser(ColumnParser):
    """For copied columns. Text becomes numbers only if each one prints as the same text again."""

    def finish(self) -> ParsedCells:
        values, errors = super().finish()
        for convert in (int, float):
            try:
                numbers = [None if value is None else convert(value) for value in values]
            except ValueError, TypeError, OverflowError:
                continue
            if all(n is None or (str(n) == v and n - n == 0) for n, v in zip(numbers, values)):  # noqa: B905
                return np.array(numbers, object), errors
        return values, errors


class NumericParser(ColumnParser):
    is_numeric = True

    def __init__(self, numbers: NumberParser, dtype: Any = None) -> None:
        super().__init__()
        self._numbers, self._has_booleans = numbers, False
        self._float_dtype = dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else None
        self._chunks: list[Any] = []
        self._errors: dict[int, InputError] = {}

    def parse_cell(self, cell: Any) -> float:
        if (number := self._numbers.parse_number(cell)) is None:
            raise InputError(f"{str(cell)[:80]!r} is not a number; correct it")
        if abs(number) > MAX_VALUE:
            raise InputError(f"{cell!r} is beyond the limit of ±{MAX_VALUE:g}; correct it")
        self._has_booleans |= number in (0, 1) and normalize_label(cell) in BOOLEAN_VALUES
        return number

    def append(self, cells: Sequence[Any]) -> None:
        try:
            values = np.array(cells, np.float64)
            is_valid = values.ndim == 1 and not (np.abs(values) > MAX_VALUE).any()
        except ValueError, TypeError, OverflowError:
            is_valid = False
        if not is_valid or isinstance(cells[0], bool) or not self._numbers.agrees_with_float(cells):
            offset, (values, errors) = sum(map(len, self._chunks)), self._parse_cells(cells)
            self._errors |= {offset + index: error for index, error in errors.items()}
        self._chunks.append(values.astype(np.float64, copy=False))

    def finish(self) -> ParsedCells:
        values, self._chunks = np.concatenate(self._chunks), []
        return values, self._errors

    def cast(self, values: Any) -> Any:
        if values.dtype == object:
            return values
        is_integer = ((values == np.floor(values)) & (np.abs(values) <= 2**53)).all()
        if self._float_dtype is not None or not is_integer:
            return values.astype(self._float_dtype or np.float64, copy=False)
        is_boolean = self._has_booleans and np.isin(values, (0, 1)).all()
        return values.astype(bool if is_boolean else np.int64)


class UntypedParser(NumericParser):
    """For a column without a type in the schema: numbers if all cells are numeric, else text."""

    append = ColumnParser.append

    def __init__(self, numbers: NumberParser, dtype: Any, *, is_unused: bool) -> None:
        super().__init__(numbers, dtype)
        self.is_numeric = not is_unused

    def finish(self) -> ParsedCells:
        texts = [cell.strip() for cell in self._cells if isinstance(cell, str)]
        if not any(text[:1] == "0" and text[1:2].isdigit() for text in texts):  # as in `007`
            values, errors = self._parse_cells(self._cells)
            is_ambiguous = all(isinstance(error, AmbiguousNumberError) for error in errors.values())
            if not errors or (is_ambiguous and self.is_numeric):
                return values.astype(np.float64), errors
        cells = (math.nan if is_blank(cell) or is_missing(cell) else cell for cell in self._cells)
        return np.array([c if is_number(c) else str(c).strip() for c in cells], object), {}


class CategoricalParser(ColumnParser):
    """Matches cells to the model's categories by spelling, then as numbers, then as dates."""

    def __init__(self, numbers: NumberParser, categories: Categories, dtype: Any = None) -> None:
        super().__init__()
        self._numbers, self._categories = numbers, categories
        self._dtype: Any = dtype if hasattr(dtype, "categories") else None
        sentinels = categories.missing_sentinels
        labels = get_distinct([*categories.known, *sentinels])
        self._missing_value = next(filter(is_missing, [*sentinels, *labels]), math.nan)
        self._labels = [label for label in labels if not is_missing(label)]
        self.index = NameIndex(((label, label) for label in self._labels), normalize_label)
        self.is_numeric = are_all_numbers(
            v for v in self._labels if v not in categories.fill_values
        )
        self._by_number: dict[float | None, list[Any]] = {}
        for label in self._labels:
            text = repr(float(label)) if is_number(label) else normalize_label(label)
            if (number := parse_number_candidates(text).get(".")) is not None:
                self._by_number.setdefault(number, []).append(label)
        self.unseen_labels: dict[Any, None] = {}
        """The accepted values that are none of the model's categories."""

    def parse_cell(self, cell: Any) -> Any:
        cell = "" if is_missing(cell) else cell
        matches = [] if self.is_numeric and "." in str(cell) else self.index.find(cell)
        if not matches and normalize_label(cell) in MISSING_MARKERS:
            return self._missing_value
        number = None if matches else self._numbers.parse_number(cell)
        if number in self._by_number:
            matches = self._by_number[number]
            if isinstance(cell, str) and isinstance(matches[0], str):
                raise InputError(
                    f"{cell!r} may be the category {matches[0]!r} or a new one; spell it exactly"
                )
        if len(matches := matches or self._match_date(cell)) > 1:
            raise InputError(
                f"{cell!r} could be any of the categories {format_values(matches)}; "
                "spell it exactly"
            )
        if matches:
            return matches[0]
        if self._categories.rejects_unknown or (self.is_numeric and number is None):
            known = format_values(self._categories.known)
            raise InputError(f"{str(cell)[:80]!r} is an unknown category; use one of {known}")
        label: Any = str(cell).strip()
        if self.is_numeric and number is not None:
            label = int(number) if number.is_integer() else number
        elif self._by_date and not any(isinstance(known, str) for known in self._labels):
            label = next(iter(self._parse_dates(cell, self._cell_orders)), label)
        self.unseen_labels[label] = None
        return label

    def _match_date(self, cell: Any) -> list[Any]:
        if not self._by_date:
            return []
        dates = self._parse_dates(cell, self._cell_orders)
        matches = list(dict.fromkeys(v for date in dates for v in self._by_date.get(date, ())))
        if matches and len(dates) > 1:
            first, second = (f"{date:%Y-%m-%d}" for date in sorted(dates))
            raise InputError(f"{cell!r} could be {first} or {second}; write dates as YYYY-MM-DD")
        if len(matches) == 1 and len(self._parse_dates(matches[0], self._label_orders)) > 1:
            raise InputError(
                f"{str(cell)!r} may be the category {matches[0]!r}, whose day and month could be "
                "in either order; store it as text, spelled exactly"
            )
        if not dates and not self.is_numeric and self._numbers.parse_number(cell) is not None:
            labels = (label for label in self._labels if label not in self._categories.fill_values)
            if all(map(parse_date_candidates, labels)):  # such as an Excel serial number
                raise InputError(f"{cell!r} is a number, but the categories are dates")
        return matches

    @cached_property
    def _by_date(self) -> dict[Any, list[Any]]:
        index: dict[Any, list[Any]] = {}
        for label in self._labels:
            for date in self._parse_dates(label, self._label_orders):
                index.setdefault(date, []).append(label)
        return index

    @cached_property
    def _label_orders(self) -> set[str]:
        return _infer_date_orders(self._labels)

    @cached_property
    def _cell_orders(self) -> set[str]:
        return _infer_date_orders(list({cell for cell in self._cells if isinstance(cell, str)}))

    @staticmethod
    def _parse_dates(cell: Any, orders: set[str]) -> set[Any]:
        candidates = parse_date_candidates(cell)
        return {candidates[order] for order in orders & candidates.keys() or candidates}

    def cast(self, values: Any) -> Any:
        if self._dtype is None and not self._categories.as_category:
            return values
        is_ordered = self._dtype is not None and self._dtype.ordered
        known = self._dtype.categories if is_ordered else self._categories.known
        labels = [label for label in get_distinct([*known, *values]) if not is_missing(label)]
        return pd.Categorical(values, labels, is_ordered)


def _infer_date_orders(cells: Sequence[Any]) -> set[str]:
    """Return the field orders under which every date among `cells` is valid."""
    orders = [set(candidates) for candidates in map(parse_date_candidates, cells) if candidates]
    return set.intersection(*orders) if orders else set()


def make_column_parser(
    schema: Schema, feature: int, numbers: NumberParser, dtype: Any = None
) -> ColumnParser:
    categories = schema.categories.get(feature)
    if (categories is None or not categories.known) and hasattr(dtype, "categories"):
        categories = Categories(get_distinct(dtype.categories))
    if categories is not None and categories.known:
        return CategoricalParser(numbers, categories, dtype)
    if feature in schema.unused_columns or feature in schema.opaque_columns:
        return UntypedParser(numbers, dtype, is_unused=feature in schema.unused_columns)
    return NumericParser(numbers, dtype)
