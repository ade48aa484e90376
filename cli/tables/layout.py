"""Locate the header of a table file, and map the model's features to its columns."""

import difflib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...importers.tabular.schema import Schema
from ...importers.tabular.values import format_values, is_number
from ...models.features import Name
from ..options import InputOptions, split_list
from .parsing import (
    BOOLEAN_VALUES,
    MISSING_MARKERS,
    NameIndex,
    normalize_label,
    normalize_name,
    parse_number_candidates,
)
from .readers import CellSource, Line, is_blank, open_sources

_HEAD_LINE_COUNT = 100
_NON_FEATURE_HEADING = re.compile(
    r"unnamed: 0|index|id|y|(target|label|outcome|prediction)s?|class"
)
_NUMBERED_HEADING = re.compile(r"(\D*)(\d{1,9})")


class Layout(NamedTuple):
    source: CellSource
    data_start: int
    """The number of non-empty lines before the first row."""
    headings: Sequence[Any]
    names: Sequence[Name]
    column_indices: Sequence[int | None]
    """The file column of each feature, or `None` for an unused feature that the file lacks."""
    notice: str = ""


def find_layout(path: Path, schema: Schema, options: InputOptions) -> Layout:
    """Choose the delimiter or sheet that matches `schema`, and return its layout."""
    columns = split_list(options.columns)
    if columns and schema.names is not None:
        raise InputError("this model knows its columns by name; leave out --columns")
    if columns and len(columns) != schema.n_features:
        raise InputError(
            f"the model takes {schema.n_features} columns, but --columns has {len(columns)}"
        )
    names = () if options.header is False else schema.names or columns
    matchers = [
        _NameMatcher(source, schema, names) if names else _PositionMatcher(source, schema, options)
        for source in open_sources(path, options.sheet, options.encoding)
    ]
    layouts = []
    for matcher in matchers:
        if matcher.source.sheet is not None:
            with suppress(InputError):
                layouts.append(matcher.build_layout())
    if len(layouts) > 1:
        sheets = format_values([layout.source.sheet for layout in layouts])
        raise InputError(f"in {path}, the sheets {sheets} all fit the model; choose with --sheet")
    if not any(matcher.head for matcher in matchers):
        raise InputError(f"{path} is empty; it needs a header and at least one row")
    try:
        return layouts[0] if layouts else max(matchers, key=lambda m: m.score).build_layout()
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def _read_head(source: CellSource) -> list[Line]:
    head: list[Line] = []
    try:
        head.extend(islice(source.read_lines(), _HEAD_LINE_COUNT))
    except InputError:
        if not head:  # otherwise the delimiter may be the cause; the full read reports the rest
            raise
    return head


def index_headings(headings: Sequence[Any]) -> NameIndex[int]:
    return NameIndex((heading, index) for index, heading in enumerate(headings))


class _NameMatcher:
    """The header is the first line with the most feature names."""

    def __init__(self, source: CellSource, schema: Schema, names: Sequence[str]) -> None:
        self.source, self.head = source, _read_head(source)
        self._schema, self._names, self._header_index = schema, names, 0
        self._required = [name for f, name in enumerate(names) if f not in schema.unused_columns]
        self.score: tuple[float, int] = -1, 0
        keys = set(map(normalize_name, self._required))
        for index, (_, cells) in enumerate(self.head):
            if (count := len(keys.intersection(map(normalize_name, cells)))) > self.score[0]:
                self.score, self._header_index = (count, len(cells)), index
            if count == len(keys):
                break

    def build_layout(self) -> Layout:
        number, headings = self.head[self._header_index] if self.head else (1, ())
        names, index = self._names, index_headings(headings)
        if absent := [name for name in self._required if not index.find(name)]:
            raise _make_missing_column_error(absent, headings, names)
        columns: dict[int, str] = {}
        for name in names:
            for column in index.find(name):
                if column in columns or len(index.find(name)) > 1:
                    raise InputError(
                        f"is ambiguous: on line {number}, it is not clear which column is "
                        f"{name!r}; give each its own name, spelled as the model's"
                    )
                columns[column] = str(headings[column]).strip()
        indices = [next(iter(index.find(name)), None) for name in names]
        if self._schema.replaces_spaces:
            spellings = {heading.replace(" ", "_"): heading for heading in columns.values()}
            names = [spellings.get(name, name) for name in names]
        return Layout(self.source, self._header_index + 1, headings, tuple(names), indices)


def _make_missing_column_error(
    absent: list[str], headings: Sequence[Any], names: Sequence[str]
) -> InputError:
    keys = set(map(normalize_name, names))
    others = [str(cell) for cell in headings if cell and normalize_name(cell) not in keys]
    if similar := difflib.get_close_matches(absent[0], others, n=1):
        advice = f"rename {similar[0]!r} if that is it"
    elif len(absent) == len(names):
        advice = "add a header, or pass --no-header if the columns are in the model's order"
    else:
        advice = "add it, or correct the header"
    return InputError(
        f"is missing the column {format_values(absent)}, which the model reads; {advice}"
    )


class _PositionMatcher:
    """The rows start at the first line that mostly holds numbers or the model's categories."""

    def __init__(self, source: CellSource, schema: Schema, options: InputOptions) -> None:
        self.source, self.head, self._schema = source, _read_head(source), schema
        self._has_header, self._ignored = options.header, split_list(options.ignore)
        self._first_index: int | None = None
        self.score: tuple[float, int] = -1, max((len(line[1]) for line in self.head), default=0)
        n = schema.n_features
        words = {normalize_label(v) for hint in schema.categories.values() for v in hint.known}
        words |= MISSING_MARKERS | BOOLEAN_VALUES.keys()
        for index, (_, cells) in enumerate(self.head):
            texts = [normalize_label(cell) for cell in cells if not is_blank(cell)]
            count = sum(text in words or bool(parse_number_candidates(text)) for text in texts)
            is_wide = len(cells) >= n or any(map(is_number, cells))
            if is_wide and count and 2 * count >= min(n, len(texts)) > (n > 2):
                above = self.head[index - 1][1] if index and self._is_header(index - 1) else cells
                self._first_index, self.score = index, (count / len(texts), len(above))
                break

    def _is_header(self, index: int) -> bool:
        min_count = min(self._schema.n_features, len(self.head[index + 1][1]))
        return sum(not is_blank(cell) for cell in self.head[index][1]) >= min_count

    def _locate_data(self) -> tuple[int, bool]:
        """Return the index of the first row, and whether the line before it is a header."""
        index, n = self._first_index, self._schema.n_features
        if self.source.dtypes is not None:
            return 1, self._has_header is not False
        if index is None:
            raise InputError(f"has no row of {n} values, which the model takes")
        if self._has_header is False or (index and self._is_header(index - 1)):
            return index, self._has_header is not False
        number, cells = self.head[index]
        texts = [str(cell).strip() for cell in cells if not is_blank(cell)]
        is_range_header = texts[:n] == list(map(str, range(n)))  # as pandas writes an array
        if is_range_header and self._has_header is None and len(texts) == n < 3:
            raise InputError(
                f"is ambiguous: line {number} could be a header or a row; "
                "pass --header or --no-header"
            )
        return (index + 1, True) if is_range_header or self._has_header else (index, False)

    def build_layout(self) -> Layout:
        (start, has_header), schema = self._locate_data(), self._schema
        n, rows = schema.n_features, [cells for _, cells in self.head[start:]]

        def get_texts(column: int) -> set[str]:
            cells = (row[column] for row in rows if column < len(row))
            return {normalize_label(cell) for cell in cells if not is_blank(cell)}

        def is_text(column: int) -> bool:
            texts = get_texts(column) - MISSING_MARKERS
            is_numeric = any(t in BOOLEAN_VALUES or parse_number_candidates(t) for t in texts)
            return bool(texts) and not (is_numeric or schema.accepts_text)

        if not has_header:
            used = [i for i in range(len(rows[0]) if rows else n) if i < n or get_texts(i)]
            columns = [column for column in used if str(column) not in self._ignored]
            _check_column_count(n, columns, "--ignore and their numbers from 0")
            headings = list(map(str, range(used[-1] + 1)))
            return Layout(self.source, start, headings, schema.names or range(n), columns)
        headings = ["" if is_blank(cell) else str(cell).strip() for cell in self.head[start - 1][1]]
        index = index_headings(headings)
        if unknown := [name for name in self._ignored if not index.find(name)]:
            available = format_values(headings)
            raise InputError(
                f"has no column {format_values(unknown)} to ignore; it has {available}"
            )
        if any(matches := list(map(index.find, optional_names := schema.optional_names))):
            if unclear := [name for name in optional_names if len(index.find(name)) != 1]:
                raise _make_missing_column_error(unclear, headings, optional_names)
            return Layout(self.source, start, headings, optional_names, [m[0] for m in matches])
        ignored = {column for name in self._ignored for column in index.find(name)}
        columns, notice = [i for i in range(len(headings)) if i not in ignored], ""
        if numbered := _find_numbered_series({i: headings[i] for i in columns}, n):
            columns = numbered
        else:
            exclusions: list[Callable[[int], object]] = [
                lambda column: not headings[column],
                lambda column: _NON_FEATURE_HEADING.fullmatch(normalize_label(headings[column])),
                is_text,
            ]
            for is_excluded in exclusions:
                if len(remaining := [i for i in columns if not is_excluded(i)]) >= n:
                    columns = remaining
            _check_column_count(n, columns, "--ignore, or the inputs with --columns")
            order = format_values([headings[column] for column in columns])
            notice = (
                f"the model has no column names, so its inputs are taken in this order: {order}"
            )
        names = tuple(headings[column] for column in columns)
        if len(set(names)) < n or "" in names:
            raise InputError("has columns without a name of their own; give each one")
        is_range = names == tuple(map(str, range(n)))
        return Layout(
            self.source, start, headings, range(n) if is_range else names, columns, notice
        )


def _find_numbered_series(headings: dict[int, str], n: int) -> list[int] | None:
    """Return the columns of the only series such as x0, x1, ... that has `n` members."""
    series: dict[str, list[tuple[int, int]]] = {}
    for column, heading in headings.items():
        if match := _NUMBERED_HEADING.fullmatch(normalize_name(heading)):
            series.setdefault(match[1], []).append((int(match[2]), column))
    complete = [
        [column for _, column in members]
        for members in map(sorted, series.values())
        if [number for number, _ in members] in (list(range(n)), list(range(1, n + 1)))
    ]
    return complete[0] if len(complete) == 1 else None


def _check_column_count(n: int, columns: list[int], flags: str) -> None:
    if len(columns) != n:
        advice = f"name the others with {flags}" if len(columns) > n else "add the others"
        raise InputError(
            f"has {len(columns)} columns, but the model takes {n} and has no names to match them "
            f"by; {advice}"
        )
