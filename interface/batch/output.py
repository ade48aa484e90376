"""Write result records as CSV, TSV, Excel, Parquet or JSON."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from ...display.terminal import escape_controls
from ...errors import InputError
from .job import Record
from .sheet import Sheet, format_json_line

type RecordReader = Callable[[], Iterator[Record]]
type Writer = Callable[[RecordReader, Path], None]

_FORMULA_PREFIXES = "=", "+", "-", "@"
_EXCEL_MAX_ROWS, _EXCEL_MAX_COLUMNS, _EXCEL_MAX_CELL_LENGTH = 2**20, 2**14, 32_767
_EXCEL_MAX_INTEGER = 10**15
_PARQUET_BATCH_SIZE = 2000


def get_writer(path: Path, *, json_lines: bool) -> Writer:
    writers: dict[str, Writer] = {
        ".csv": partial(_write_delimited, ","),
        ".tsv": partial(_write_delimited, "\t"),
        ".xlsx": _write_excel,
        ".parquet": _write_parquet,
        ".jsonl": _write_json_lines,
        ".ndjson": _write_json_lines,
    }
    if not json_lines:
        writers[".json"] = _write_json_array
    if path.suffix.lower() not in writers and not json_lines:
        raise InputError(f"cannot tell the format of {path}; end its name in {', '.join(writers)}")
    return writers.get(path.suffix.lower(), _write_json_lines)


def _write_json_lines(read_records: RecordReader, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{format_json_line(record)}\n" for record in read_records())


def _write_json_array(read_records: RecordReader, path: Path) -> None:
    lines = map(format_json_line, read_records())
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        file.writelines(f"{',' * bool(index)}\n{line}" for index, line in enumerate(lines))
        file.write("\n]\n")


def _format_cell(value: Any) -> Any:
    value = "; ".join(value) if isinstance(value, list) else value
    return escape_controls(value) if isinstance(value, str) else value


def _write_delimited(delimiter: str, read_records: RecordReader, path: Path) -> None:
    def escape_text(value: str | list[str]) -> str:
        text: str = _format_cell(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text

    sheet = Sheet(read_records)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for rows in [sheet.types], sheet.iterate_rows():
            writer.writerows(
                [escape_text(v) if type(v) in (str, list) else v for v in row] for row in rows
            )


def _split_cell(value: Any) -> list[Any]:
    """Split text at Excel's cell limit, which counts UTF-16 code units."""
    if not isinstance(value, str) or len(value) <= _EXCEL_MAX_CELL_LENGTH // 2:
        return [value]
    length = _EXCEL_MAX_CELL_LENGTH // (2 if max(value) > "\uffff" else 1)
    return [value[start : start + length] for start in range(0, len(value), length)]


def _write_excel(read_records: RecordReader, path: Path) -> None:
    """Long text continues in columns `NAME_2`, `NAME_3`, ...; too many cells, on further sheets."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    sheet, workbook = Sheet(read_records), Workbook(write_only=True)
    spans = [1] * len(sheet.types)
    for row in sheet.iterate_rows():
        counts = (len(_split_cell(_format_cell(value))) for value in row)
        spans = list(map(max, spans, counts, strict=True))
    header = [
        _format_cell(f"{name}_{part + 1}" if part else name)
        for name, span in zip(sheet.types, spans, strict=True)
        for part in range(span)
    ]

    def append_row(worksheets: list[Any], values: list[Any]) -> None:
        groups = batched(values[1:], _EXCEL_MAX_COLUMNS - 1, strict=False)
        for worksheet, group in zip(worksheets, groups, strict=True):
            worksheet.append([make_cell(worksheet, value) for value in (values[0], *group)])

    def make_cell(worksheet: Any, value: Any) -> Any:
        if type(value) is float:  # openpyxl would round it to 16 digits
            data_type = "n"
        elif isinstance(value, str) or (type(value) is int and abs(value) >= _EXCEL_MAX_INTEGER):
            data_type = "s"  # also where a leading = would make it a formula
        else:
            return value
        cell = WriteOnlyCell(worksheet, str(value))
        cell.data_type = data_type
        return cell

    def add_worksheets() -> list[Any]:
        worksheets = []
        for names in batched(header[1:], _EXCEL_MAX_COLUMNS - 1, strict=False):
            worksheets.append(worksheet := workbook.create_sheet("results"))
            worksheet.freeze_panes = "B2"
            for column, name in enumerate(names, 2):
                width = 48 if name in ("features", "explanation", "error") else len(name) + 2
                worksheet.column_dimensions[get_column_letter(column)].width = min(
                    max(width, 12), 48
                )
        append_row(worksheets, header)
        return worksheets

    worksheets = add_worksheets()
    for index, row in enumerate(sheet.iterate_rows()):
        if index and not index % (_EXCEL_MAX_ROWS - 1):
            worksheets = add_worksheets()
        values: list[Any] = []
        for value, span in zip(row, spans, strict=True):
            parts = _split_cell(_format_cell(value))
            values += parts + [None] * (span - len(parts))
        append_row(worksheets, values)
    workbook.save(path)


def _write_parquet(read_records: RecordReader, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    sheet = Sheet(read_records)
    schema = pa.schema(
        (name, pa.list_(pa.string()) if kind == "list" else pa.type_for_alias(kind))
        for name, kind in sheet.types.items()
    )
    converters = [{"string": str, "double": float}.get(kind) for kind in sheet.types.values()]
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in batched(sheet.iterate_rows(), _PARQUET_BATCH_SIZE, strict=False):
            columns = [
                [convert(value) if convert and value is not None else value for value in values]
                for convert, values in zip(converters, zip(*rows, strict=True), strict=True)
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))
