"""Parse names, numbers and dates in their common spellings."""

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ...errors import InputError
from ...importers.tabular.values import is_number

MISSING_MARKERS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?"})
"""Spellings of a missing value, unless the model has them as categories."""
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group}' ’]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_DECIMAL_SAMPLE_SIZE = 200
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?((?:\d\d){1,2}\b.*)")
_DATE_WITH_YEAR = re.compile(r"(?=.*(?:\d{4}|\d\W[a-z]{3}\W\d))(?!\d{1,7}$).{6,40}")


def normalize_label(text: Any) -> str:
    """Apply NFKC and case folding, and collapse whitespace."""
    folded = unicodedata.normalize("NFKC", str(text)).casefold()
    return " ".join(folded.replace("\ufeff", "").replace("\u200b", "").split())


def normalize_name(text: Any) -> str:
    return normalize_label(str(text).replace("_", " "))


class NameIndex[T]:
    """Looks up values by exact name, then by stripped name, then by normalized name."""

    def __init__(
        self, items: Iterable[tuple[Any, T]], normalize: Callable[[Any], str] = normalize_name
    ) -> None:
        self._levels: dict[Callable[[str], str], dict[str, list[T]]] = {
            make_key: {} for make_key in (str, str.strip, normalize)
        }
        for name, value in items:
            for make_key, values in self._levels.items():
                values.setdefault(make_key(str(name)), []).append(value)

    def find(self, name: Any) -> list[T]:
        """Return the matches of the strictest level that has any. Several mean ambiguity."""
        for make_key, values in self._levels.items():
            if matches := values.get(make_key(str(name))):
                return matches
        return []


class AmbiguousNumberError(InputError):
    """The decimal mark is unknown. This affects the whole table, not only one row."""


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the value of normalized `text` under each decimal mark for which it is a number."""
    text = text.replace("−", "-")
    return {
        mark: float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def parse_date_candidates(cell: Any) -> dict[str, Any]:
    """Return the timestamp of `cell` under each field order for which it is a date."""
    import pandas as pd

    spellings = dict.fromkeys(("day first", "month first"), cell)
    if not isinstance(cell, datetime.date | np.datetime64):
        if match := _DAY_AND_MONTH.fullmatch(text := normalize_label(cell)):
            first, _, second, rest = match.groups()
            orders = ("day first", second, first), ("month first", first, second)
            spellings = {name: f"{m}/{d}/{rest}" for name, m, d in orders if int(m) <= 12}
        elif _DATE_WITH_YEAR.fullmatch(text):
            spellings = dict.fromkeys(spellings, text.upper())
        else:
            return {}
    candidates = {}
    for order, spelling in spellings.items():
        with suppress(ValueError, OverflowError):
            timestamp: Any = pd.Timestamp(spelling)
            candidates[order] = timestamp.tz_convert(None) if timestamp.tz else timestamp
    return candidates


class NumberParser:
    """Parses numbers. An ambiguous one such as `1,500` takes the table's usual decimal mark."""

    def __init__(
        self,
        decimal_mark: str | None = ".",
        read_cells: Callable[[], Iterable[Any]] = tuple,
        default_mark: str | None = ".",
    ) -> None:
        """`default_mark` applies to `1.500` if neither `decimal_mark` nor `read_cells` decides."""
        self._explicit_mark, self._read_cells = decimal_mark, read_cells
        self._default_mark = default_mark

    @cached_property
    def _mark(self) -> str | None:
        if self._explicit_mark:
            return self._explicit_mark
        texts = (c for c in self._read_cells() if isinstance(c, str) and ("." in c or "," in c))
        candidates = (parse_number_candidates(normalize_label(text)) for text in texts)
        decimal_marks = (mark for values in candidates if len(values) == 1 for mark in values)
        counts = Counter(islice(decimal_marks, _DECIMAL_SAMPLE_SIZE))
        return next((mark for mark in counts if counts[mark] > 0.8 * counts.total()), None)

    def agrees_with_float(self, cells: Iterable[Any]) -> bool:
        """Whether `float` parses correctly each of `cells` that it accepts."""
        try:
            text = "".join(cells)
        except TypeError:
            text = "".join(cell for cell in cells if isinstance(cell, str))
        return "_" not in text and ("." not in text or (self._mark or self._default_mark) == ".")

    def parse_number(self, cell: Any) -> float | None:
        """Return the number in `cell`, NaN if it is missing, or `None` if it is not numeric."""
        if is_number(cell):
            return float(cell)
        text = normalize_label("" if cell is None else cell)
        if text in MISSING_MARKERS:
            return math.nan
        candidates = parse_number_candidates(text)
        if self._explicit_mark:
            return candidates.get(self._explicit_mark, BOOLEAN_VALUES.get(text))
        if not _AMBIGUOUS_NUMBER.fullmatch(text):
            return next(iter(candidates.values()), BOOLEAN_VALUES.get(text))
        if (mark := self._mark or (self._default_mark if "." in text else None)) is None:
            smaller, larger = sorted(candidates.values(), key=abs)
            raise AmbiguousNumberError(
                f"{cell!r} could be {smaller:g} or {larger:g}; pass --decimal . or --decimal ,"
            )
        return candidates[mark]
