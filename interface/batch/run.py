"""Run a batch: resume from its checkpoint, answer the remaining rows, and write the files."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from ...display.progress import ProgressReporter
from ...display.text import format_count
from ...errors import InputError
from ...reductions.results import to_json_value
from ...runtime.files import check_destination, write_atomically
from ..session import Session
from .checkpoint import CheckpointLog, get_checkpoint_path
from .job import KEPT_COLUMNS, BatchJob, Record, RowResult, Task
from .output import get_writer

_MAX_LEADING_REJECTIONS = 10


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """Where a batch runs, and where its results go."""

    n_jobs: int | None = 1
    scheduler: Any = None
    output: Path | None = None
    json_lines: bool = False
    """Whether an `output` without a spreadsheet suffix is written as JSON Lines."""
    report: Path | None = None
    progress: bool = True

    def validate_paths(self, *input_paths: str | os.PathLike[str]) -> None:
        n_jobs = self.n_jobs
        if n_jobs is not None and not (isinstance(n_jobs, Integral) and n_jobs):
            raise InputError(f"the number of jobs must be 1 or more, or -1 for all, not {n_jobs!r}")
        if self.output is not None:
            get_writer(self.output, json_lines=self.json_lines)
            check_destination(self.output, *input_paths)
        if self.report is not None:
            check_destination(self.report, *input_paths, *filter(None, [self.output]))


@dataclass(frozen=True, eq=False)
class BatchRows:
    numbers: Sequence[int]
    values: Iterable[Any]
    """For each of `numbers`, the row or the `RowError` that replaces it."""
    kept_columns: Mapping[str, Any] = field(default_factory=dict)
    """The columns to copy to the output, each indexed by row number."""


@dataclass(frozen=True, eq=False)
class BatchResults:
    checkpoint: CheckpointLog
    kept_columns: Mapping[str, Any]
    status_counts: Counter[str]

    def read_row(self, position: int) -> list[Record]:
        records = self.checkpoint.read_records(position)
        for record in records if self.kept_columns else ():
            values = {name: column[record["row"]] for name, column in self.kept_columns.items()}
            record[KEPT_COLUMNS] = to_json_value(values)
        return records

    def read_records(self) -> Iterator[Record]:
        for position in range(len(self.checkpoint)):
            yield from self.read_row(position)


@contextmanager
def run_batch(
    job: BatchJob,
    rows: BatchRows,
    plan: BatchPlan,
    *,
    title: str,
    sources: Sequence[Any] = (),
    emit: Callable[[Record], None] | None = None,
) -> Iterator[BatchResults]:
    """Answer `rows` and write the files of `plan`.

    `emit` receives each record in input order, as soon as it is available. A rerun reuses rows
    only if `job` and `sources` hash to the same value.
    """
    destination = plan.output or plan.report
    path = None if destination is None else get_checkpoint_path(destination)
    fingerprint = job.compute_fingerprint(*sources) if path else ""
    with closing(CheckpointLog(len(rows.numbers), path, fingerprint)) as checkpoint:
        results = BatchResults(checkpoint, rows.kept_columns, Counter())
        with closing(ProgressReporter(len(rows.numbers), enabled=plan.progress)) as progress:
            try:
                _answer_rows(job, rows, plan, results, progress, emit)
            except KeyboardInterrupt:
                progress.note = f"they are kept in {path}; rerun to do the rest" if path else ""
                raise
            if count := len(checkpoint.unused_rows):
                progress.note = f"{path} keeps {format_count(count, 'row')} of an unfinished run"
        results.status_counts.update(progress.get_status_counts())
        _write_files(results, plan, title)
        yield results
        if not results.status_counts["failed"]:  # otherwise a rerun retries only the failed rows
            checkpoint.remove_own_rows()


def _answer_rows(
    job: BatchJob,
    rows: BatchRows,
    plan: BatchPlan,
    results: BatchResults,
    progress: ProgressReporter,
    emit: Callable[[Record], None] | None,
) -> None:
    checkpoint, keys = results.checkpoint, dict[int, str]()

    def generate_tasks() -> Iterator[Task]:
        for position, (number, row) in enumerate(zip(rows.numbers, rows.values, strict=True)):
            key = checkpoint.compute_key(number, row)
            if status := checkpoint.reuse_row(position, key):
                progress.reused_counts[status] += 1
            else:
                keys[position] = key
                yield Task(position, number, row)

    def emit_finished(position: int) -> int:
        while emit is not None and checkpoint.is_finished(position):
            progress.clear_for_output()
            for record in results.read_row(position):
                emit(record)
            position += 1
        return position

    if plan.n_jobs == 1 and plan.scheduler is None:  # avoids importing joblib
        finished = (job.run_task(task) for task in generate_tasks())
    else:
        from .workers import run_in_workers

        finished = run_in_workers(job, generate_tasks(), plan.n_jobs, plan.scheduler)
    next_position = 0
    with closing(finished):
        for position, result in _raise_option_errors(finished, progress.reused_counts):
            checkpoint.add_row(position, keys.pop(position), result)
            next_position = emit_finished(next_position)
            progress.record_row(result.status)
    emit_finished(next_position)


def _raise_option_errors(
    finished: Iterator[tuple[int, RowResult]], reused_counts: Counter[str]
) -> Iterator[tuple[int, RowResult]]:
    """Raise an `InputError` that is no `RowError`, unless the query accepts some other row."""
    rejected: list[tuple[int, RowResult]] = []
    errors: list[InputError] = []
    for position, result in finished:
        if result.input_error is not None:
            rejected.append((position, result))
            errors.append(result.input_error)
            if len(errors) >= _MAX_LEADING_REJECTIONS and not reused_counts:
                raise errors[0]
            continue
        yield position, result
        if result.status not in ("error", "failed"):
            break
    else:
        if errors and not reused_counts:
            raise errors[0]
    yield from rejected
    yield from finished


def _write_files(results: BatchResults, plan: BatchPlan, title: str) -> None:
    if plan.output is not None:
        with write_atomically(plan.output) as path:
            get_writer(plan.output, json_lines=plan.json_lines)(results.read_records, path)
    if plan.report is not None:
        from ...display.page import render_report

        with write_atomically(plan.report) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(render_report(title, results.read_records))


def select_class(
    session: Session, label: Any, numbers: Iterable[int], rows: Iterable[Any]
) -> list[int]:
    """Return the numbers of the rows of class `label`, and of the invalid rows."""
    class_index = session.classifier.get_class_index(label)

    def is_selected(values: Any) -> bool:
        try:
            row, classifier, _ = session.read_row(values)
            return classifier.classify_point(row.point) == class_index
        except InputError:  # the query reports it
            return True

    return [number for number, values in zip(numbers, rows, strict=True) if is_selected(values)]
