"""Stream the raw cells of a table file through `csv`, openpyxl or pyarrow."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, SufficitError
from ...runtime.warning_filters import suppress_warnings

type Line = tuple[int, Sequence[Any]]
"""A 1-based line number, and the cells of that line."""

CHUNK_CELLS = 100_000
"""The number of raw cells that are converted at a time."""
_DELIMITERS = "\t;,|"
_MAX_CELL_LENGTH = 2**24


class CellSource(NamedTuple):
    """A text file under one delimiter, one sheet of a workbook, or a Parquet file."""

    read_all_lines: Callable[[], Iterator[Line]]
    delimiter: str | None = None
    sheet: str | None = None
    dtypes: Sequence[Any] | None = None
    """The pandas dtypes of a Parquet file, whose first line is always the header."""

    def read_lines(self) -> Iterator[Line]:
        """Yield the lines that have a non-blank cell."""
        return (line for line in self.read_all_lines() if not all(map(is_blank, line[1])))


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def open_sources(path: Path, sheet: str | None, encoding: str | None) -> list[CellSource]:
    """Return one source for each candidate delimiter or sheet."""
    with _translate_errors(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file; save the table to one first")
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1" or path.suffix.lower() == ".parquet":
            return [_open_parquet(path)]
        if magic == b"PK\x03\x04" or path.suffix.lower() == ".xlsx":
            with _open_workbook(path, data_only=False) as workbook:
                names = [worksheet.title for worksheet in workbook.worksheets]
            if sheet is not None and sheet not in names:
                raise InputError(f"{path} has no sheet {sheet!r}; choose from {', '.join(names)}")
            names = names if sheet is None else [sheet]
            return [CellSource(partial(_read_sheet, path, name), sheet=name) for name in names]
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is in Excel's old format, or encrypted; save it as .xlsx or CSV")
    read_text = partial(_read_text, path, encoding or "utf-8-sig")
    return [CellSource(partial(read_text, delimiter), delimiter) for delimiter in _DELIMITERS]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except SufficitError, MemoryError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path} is not in the expected text encoding ({error}); save it as CSV UTF-8, or "
            "name its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from error
    except Exception as error:  # each library raises its own types for a corrupt file
        cause = getattr(error, "strerror", None) or f"{error}; save it as CSV, .xlsx or Parquet"
        raise InputError(f"cannot read {path}: {cause}") from error


def _read_text(path: Path, encoding: str, delimiter: str) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    with _translate_errors(path), path.open(encoding=encoding, newline="") as file:
        # The appended empty line parses as an empty row, unless a quote is still open.
        reader = csv.reader(chain(file, [""]), delimiter=delimiter, skipinitialspace=True)
        line, next_number = (1, next(reader)), reader.line_num + 1
        for cells in reader:
            yield line
            line, next_number = (next_number, cells), reader.line_num + 1
        if line[1]:
            raise InputError(f"{path}, line {line[0]}: a quote is never closed; close or double it")


@contextmanager
def _open_workbook(path: Path, *, data_only: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as file:
        with suppress_warnings():  # about styles
            workbook = load_workbook(file, read_only=True, data_only=data_only)
        with closing(workbook):
            yield workbook


def _read_sheet(path: Path, sheet: str) -> Iterator[Line]:
    """A formula yields its cached value, or else its text, since pandas saves `=a` as a formula."""

    def read_rows(*, data_only: bool) -> Iterator[Line]:
        with _translate_errors(path), _open_workbook(path, data_only=data_only) as workbook:
            workbook[sheet].reset_dimensions()  # some writers store wrong dimensions
            yield from enumerate(workbook[sheet].iter_rows(values_only=True), 1)

    cached_rows = read_rows(data_only=True)
    for number, cells in read_rows(data_only=False):
        if any(
            cell[:1] == "=" if isinstance(cell, str) else hasattr(cell, "ref") for cell in cells
        ):
            cached = next(row for cached_number, row in cached_rows if cached_number == number)
            cells = [old if new is None else new for old, new in zip(cells, cached, strict=True)]
        yield number, cells


def _open_parquet(path: Path) -> CellSource:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in file.schema_arrow.names if name not in index or name[:2] != "__"]
        head = next(file.iter_batches(1, columns=names), None)

    def read_all_lines() -> Iterator[Line]:
        with _translate_errors(path), parquet.ParquetFile(path) as file:
            batches = file.iter_batches(CHUNK_CELLS // len(names) + 1, columns=names)
            columns = ([column.to_pylist() for column in batch.columns] for batch in batches)
            rows = chain.from_iterable(zip(*batch, strict=True) for batch in columns)
            yield from enumerate(chain([names], rows), 1)

    dtypes = [] if head is None else head.to_pandas(ignore_metadata=True).dtypes.tolist()
    return CellSource(read_all_lines, dtypes=dtypes)
