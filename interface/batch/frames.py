"""`explain_all`: read the rows of a table in memory, and return the results as a DataFrame."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError
from ...importers.tabular.data import select_columns, to_table
from ...importers.tabular.table_space import TableSpace
from ...importers.tabular.values import format_values, is_sparse_matrix
from ..session import Session
from .job import KEPT_COLUMNS, BatchJob, Record, describe_session
from .run import BatchPlan, BatchRows, run_batch, select_class
from .sheet import rename_kept_columns

_SHORT_NAMES = {
    "change": "minimum_change",
    "reason": "minimum_reason",
    "check": "check_reason",
    "rank": "rank_features",
    "robust": "check_robust",
    "sparse": "sparse_explanation",
}
_QUERIES = (
    *_SHORT_NAMES.values(), "minimal_reason", "probable_reason", "has_change", "has_reason",
    "safe_radius",
)  # fmt: skip
_OMITTED_FIELDS = {"type", "domains", "listed", "history", "input", KEPT_COLUMNS}
_CHUNK_SIZE = 1024


def explain_rows(
    explainer: Any,
    data: Any,
    query: str | Callable[..., Any],
    options: dict[str, Any],
    *,
    n_jobs: int | None,
    scheduler: Any,
    output: str | os.PathLike[str] | None,
    report: str | os.PathLike[str] | None,
    progress: bool,
    keep_columns: Iterable[Any] | str,
    only_class: Any,
    alternatives: int | None,
    reason_codes: int | None,
) -> pd.DataFrame:
    session: Session = explainer.session
    name = str(getattr(query, "__name__", query))
    if (method := _SHORT_NAMES.get(name, name)) not in _QUERIES:
        known_names = ", ".join([*_SHORT_NAMES, *_QUERIES])
        raise InputError(f"unknown query {name!r}; choose from {known_names}")
    plan = BatchPlan(
        n_jobs=n_jobs,
        scheduler=scheduler,
        output=None if output is None else Path(output),
        report=None if report is None else Path(report),
        progress=progress,
    )
    plan.validate_paths()
    table = data if isinstance(data, pd.DataFrame) else to_table(data)
    kept_names = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
    space, kept = (
        TableSpace.from_space(session.space.ungrouped),
        _get_kept_columns(table, kept_names),
    )
    features = _select_features(space, table, kept_names)
    title, sources = method.replace("_", " ").capitalize(), tuple[Any, ...]()
    if method == "sparse_explanation":
        from ..sparse import SparseExplainer

        reference = features if session.data is None else session.data
        explainer = SparseExplainer(session.model, reference, threshold=session.threshold)
        method, options = "explain", {"time_limit": session.time_limit} | options
        sources = describe_session(session), reference
    job = BatchJob(explainer, method, options, alternatives=alternatives, reason_codes=reason_codes)
    numbers: Sequence[int] = range(table.shape[0])
    if only_class is not None:
        numbers = select_class(
            session, only_class, numbers, _iterate_rows(space, features, numbers)
        )
    kept_values = {str(name): column.tolist() for name, column in kept.items()}
    rows = BatchRows(numbers, _iterate_rows(space, features, numbers), kept_values)
    with run_batch(job, rows, plan, title=title, sources=sources) as results:
        frame = _build_frame(results.read_records())
    row_numbers = frame.pop("row").to_numpy(int)
    for index, (name, new_name) in enumerate(
        zip(kept, rename_kept_columns(kept_values, frame.columns).values(), strict=True)
    ):
        frame.insert(index, new_name, kept[name].array.take(row_numbers))
    index_labels = table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(table.shape[0])
    return frame.set_axis(index_labels.take(row_numbers))


def _get_kept_columns(table: Any, names: list[Any]) -> dict[Any, pd.Series]:
    """Return the columns or index levels of `table` that have these names."""
    if names and not isinstance(table, pd.DataFrame):
        raise InputError(f"keep_columns needs a DataFrame, not a {type(table).__name__}")
    columns = {}
    for name in names:
        if (count := list(table).count(name)) == 1:
            columns[name] = table[name]
        elif not count and name in table.index.names:
            columns[name] = table.index.get_level_values(name).to_series()
        else:
            raise InputError(
                f"keep_columns names {name!r}, but data has {count or 'no'} such columns; "
                f"its columns are {format_values(list(table))}"
            )
    return columns


def _select_features(space: TableSpace, table: Any, kept_names: list[Any]) -> Any:
    """Return the model's columns of `table`, in the model's order."""
    is_frame = isinstance(table, pd.DataFrame)
    if is_frame and not space.has_names and table.shape[1] > len(space):
        table = table.drop(columns=kept_names, errors="ignore")
    has_names = is_frame and list(table) != list(range(table.shape[1]))
    if not (has_names or space.accepts_positional_rows):
        raise InputError(
            "the data and the model order their columns differently, so rows without names "
            "are ambiguous; pass a DataFrame"
        )
    return select_columns(table, space.names if space.has_names else None, len(space)).table


def _iterate_rows(space: TableSpace, table: Any, numbers: Sequence[int]) -> Iterator[Any]:
    """Yield these rows of `table` in the form that `read_row` reads fastest."""
    if not isinstance(table, pd.DataFrame):
        yield from (table[[number] if is_sparse_matrix(table) else number] for number in numbers)
        return
    for start in range(0, len(numbers), _CHUNK_SIZE):
        chunk, columns = table.take(list(numbers[start : start + _CHUNK_SIZE])), []
        for width, (_, column) in zip(space.float_width, chunk.items(), strict=True):
            # NumPy scalars keep their precision, which determines how the model rounds.
            dtype = np.dtype(getattr(column.dtype, "numpy_dtype", None) or column.to_numpy().dtype)
            is_narrow = dtype.kind == "f" and min(dtype.itemsize, width) < 8
            columns.append(
                column.to_numpy(dtype, na_value=np.nan) if is_narrow else column.tolist()
            )
        for values in zip(*columns, strict=True):
            yield dict(zip(space.names, values, strict=True)) if space.has_names else list(values)


def _build_frame(records: Iterable[Record]) -> pd.DataFrame:
    rows = [
        {
            name: tuple(value) if name in ("features", "scores", "gains") else value
            for name, value in record.items()
            if name not in _OMITTED_FIELDS
        }
        for record in records
    ]
    names = dict.fromkeys(name for row in rows if row["status"] != "error" for name in row)
    frame = pd.DataFrame(rows, columns=list(names | dict.fromkeys(["row", "status", "error"])))
    for name in {"size", "alternative"} & set(frame):
        frame[name] = frame[name].astype("Int64")
    for name in {"label", "new_label"} & set(frame):  # a missing value would make classes floats
        labels = [row.get(name) for row in rows]
        frame[name] = pd.Series(labels, dtype=object if None in labels else None)
    return frame
