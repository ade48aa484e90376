"""A table file as a DataFrame of the model's columns, with an error for each invalid row."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError, RowError
from ...importers.tabular.schema import Schema
from ...importers.tabular.values import format_values
from ..options import InputOptions
from .columns import CategoricalParser, VerbatimParser, make_column_parser
from .layout import find_layout, index_headings
from .parsing import AmbiguousNumberError, NumberParser
from .readers import CHUNK_CELLS, Line, is_blank

_TOTALS_LABEL = re.compile(r"\s*((grand\s+|sub-?)?totals?|sum)\s*:?\s*", re.IGNORECASE)


class TableFile:
    """Rows are numbered from 0, and an invalid row keeps its number."""

    frame: pd.DataFrame
    """The model's columns of the valid rows, indexed by row number."""

    def __init__(
        self, path: Path, schema: Schema, options: InputOptions, extra_names: Sequence[str] = ()
    ) -> None:
        """`extra_names` are the headings of the columns to copy to `extra_columns`."""
        self._path, self._layout = path, find_layout(path, schema, options)
        self.names, source = self._layout.names, self._layout.source
        default_mark = None if source.delimiter == ";" else "."
        numbers = NumberParser(options.decimal, self._read_numeric_cells, default_mark)
        dtypes: dict[int | None, Any] = dict(enumerate(source.dtypes or ()))
        self._parsers = [
            make_column_parser(schema, feature, numbers, dtypes.get(column))
            for feature, column in enumerate(self._layout.column_indices)
        ]
        self._line_numbers = array("q")
        self._errors: dict[int, str] = {}
        copies = {self._find_column(name): VerbatimParser() for name in extra_names}
        self._read_rows(copies)
        self.extra_columns = {
            str(self._layout.headings[column]).strip(): parser.finish()[0]
            for column, parser in copies.items()
        }
        self._set_frame(self._finish_columns(), np.arange(len(self)))

    def __len__(self) -> int:
        return len(self._line_numbers)

    def get_notices(self) -> Iterator[str]:
        if self._layout.notice:
            yield self._layout.notice
        for name, parser in zip(self.names, self._parsers, strict=True):
            if isinstance(parser, CategoricalParser) and parser.unseen_labels:
                labels = format_values(list(parser.unseen_labels))
                yield f"the model has not seen {labels} in column {name!r}"
        if self._errors:
            yield (
                f"{len(self._errors):,} of {len(self):,} rows cannot be used, and are left out of "
                f"the domains; the first is at {self._errors[min(self._errors)]}"
            )

    def iterate_rows(self, numbers: Iterable[int]) -> Iterator[Any]:
        """Yield the values of each of these rows, or a `RowError` if the row is invalid."""
        is_named = not isinstance(self.names, range)
        for chunk in batched(numbers, CHUNK_CELLS // len(self.names) + 1, strict=False):
            valid = self.frame.loc[[number for number in chunk if number not in self._errors]]
            rows = zip(*(column.tolist() for _, column in valid.items()), strict=True)
            for number in chunk:
                if number in self._errors:
                    yield RowError(self._errors[number])
                else:
                    values = next(rows)
                    yield dict(zip(self.names, values, strict=True)) if is_named else list(values)

    def build_from_frame[T](self, build: Callable[[pd.DataFrame], T]) -> T:
        """Return `build(frame)`. Rows with a missing value that it rejects become invalid."""
        try:
            return build(self.frame)
        except InputError:
            if not (incomplete := self.frame.columns[self.frame.isna().any()].tolist()):
                raise
        filled = self.frame.ffill().bfill()
        filled[[name for name in incomplete if filled[name].hasnans]] = 0
        build(filled)  # raises any error that missing values do not cause
        for name in incomplete:
            probe = filled.copy(deep=False)
            probe[name] = self.frame[name]
            try:
                build(probe)
            except InputError:
                message = "the value is missing, which the model refuses; fill it in"
                for number in self.frame.index[probe[name].isna()]:
                    self._add_error(number, message, name)
        columns = [np.asarray(column, None if column.dtype.kind in "fib" else object)
                   for _, column in self.frame.items()]  # fmt: skip
        self._set_frame(columns, self.frame.index.to_numpy())
        return build(self.frame)

    def _find_column(self, name: str) -> int:
        headings = self._layout.headings
        if len(matches := index_headings(headings).find(name)) != 1:
            raise InputError(
                f"{self._path} has {len(matches) or 'no'} columns named {name!r}; "
                f"its columns are {format_values(headings)}"
            )
        return matches[0]

    def _read_data_lines(self) -> Iterator[Line]:
        return islice(self._layout.source.read_lines(), self._layout.data_start, None)

    def _read_numeric_cells(self) -> Iterator[Any]:
        pairs = zip(self._layout.column_indices, self._parsers, strict=True)
        columns = {column for column, parser in pairs if parser.is_numeric}
        for _, cells in self._read_data_lines():
            yield from (cell for column, cell in enumerate(cells) if column in columns)

    def _read_rows(self, copies: dict[int, VerbatimParser]) -> None:
        width = len(self._layout.headings)
        parsers = list(zip(self._layout.column_indices, self._parsers, strict=True))
        lines = self._read_data_lines()
        chunk = list(islice(lines, chunk_size := max(CHUNK_CELLS // width, 256)))
        if not chunk:
            raise InputError(f"{self._path} has a header but no rows; add at least one")
        while chunk:
            next_chunk, rows = list(islice(lines, chunk_size)), list[Sequence[Any]]()
            for line_number, cells in chunk:
                self._line_numbers.append(line_number)
                is_last = not next_chunk and line_number == chunk[-1][0] and len(self) > 1
                if message := self._check_row(cells, rows if is_last else None):
                    self._add_error(len(self) - 1, message)
                rows.append(cells if len(cells) == width else [*cells, *[""] * width][:width])
            for column, parser in copies.items():
                parser.append([row[column] for row in rows])
            offset, blank_row = len(self) - len(rows), [""] * width
            valid = (blank_row if i in self._errors else row for i, row in enumerate(rows, offset))
            columns = list(zip(*valid, strict=True))
            for index, feature_parser in parsers:
                feature_parser.append([0] * len(rows) if index is None else columns[index])
            chunk = next_chunk

    def _check_row(self, cells: Sequence[Any], earlier: list[Sequence[Any]] | None) -> str | None:
        """Return why a line is not a data row. For the last line, `earlier` are those before it.

        A totals label counts in the first non-blank cell. In the last line it counts in any
        column that does not have it in `earlier` too.
        """
        layout, width = self._layout, len(self._layout.headings)
        if len(cells) != width and layout.source.sheet is None:  # a sheet's cells cannot shift
            unmatched = cells[width:] or layout.headings[len(cells) :]
            if not all(map(is_blank, unmatched)):
                return f"it has {len(cells)} cells in place of {width}; check its delimiters"
        for index in layout.column_indices:
            if index is not None and index < len(cells) and not is_blank(cells[index]):
                break
        else:
            return "it has no value in any of the model's columns; remove it"
        first = 0
        while is_blank(cells[first]):
            first += 1
        for column in [first] if earlier is None else range(first, min(len(cells), width)):
            if isinstance(label := cells[column], str) and _TOTALS_LABEL.fullmatch(label):
                parser = dict(zip(layout.column_indices, self._parsers, strict=True)).get(column)
                is_category = isinstance(parser, CategoricalParser) and parser.index.find(label)
                is_repeated = column > first and any(row[column] == label for row in earlier or ())
                if not (is_category or is_repeated):
                    return "it is a row of totals; remove it"
        return None

    def _add_error(self, number: int, message: str, name: Any = None) -> None:
        column = "" if name is None else f", column {name!r}"
        self._errors.setdefault(number, f"line {self._line_numbers[number]}{column}: {message}")

    def _finish_columns(self) -> list[Any]:
        columns = []
        for name, parser in zip(self.names, self._parsers, strict=True):
            values, errors = parser.finish()
            for number, error in errors.items():
                if isinstance(error, AmbiguousNumberError):
                    line = self._line_numbers[number]
                    raise InputError(f"{self._path}, line {line}, column {name!r}: {error}")
                self._add_error(number, str(error), name)
            columns.append(values)
        return columns

    def _set_frame(self, columns: list[Any], numbers: Any) -> None:
        """Drop the invalid rows from `columns`, in place, and cast the remaining values."""
        if not (is_valid := ~np.isin(numbers, list(self._errors))).any():
            first_error = self._errors[min(self._errors)]
            raise InputError(f"no row of {self._path} can be used; see {first_error}")
        for feature, parser in enumerate(self._parsers):
            values = columns[feature] = parser.cast(columns[feature][is_valid])
            if values.dtype == object:  # inference would turn None into NaN, another category
                series = pd.Series(values, dtype=object)
                columns[feature] = series if None in values.tolist() else series.infer_objects()
        frame = pd.DataFrame(dict(zip(self.names, columns, strict=True)), copy=False)
        self.frame = frame.set_axis(numbers[is_valid])
