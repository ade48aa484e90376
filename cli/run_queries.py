"""Run a command's batch, and print its results."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from ..display.terminal import ColumnLayout, print_notice, print_result
from ..display.text import ResultRecord, format_explanation, format_feature
from ..interface.batch.job import KEPT_COLUMNS, BatchJob, Record
from ..interface.batch.run import BatchPlan, BatchRows, run_batch, select_class
from ..interface.batch.sheet import format_json_line
from ..interface.explainer import Explainer
from .arguments import parse_class, parse_row_numbers
from .inputs import CommandInputs
from .options import BatchOptions, ExitStatus, ExplainerOptions, InputOptions, split_list

_EXIT_STATUSES = {
    "error": ExitStatus.BAD_INPUT,
    "failed": ExitStatus.FAILED,
    "timeout": ExitStatus.TIMEOUT,
}
_COLUMN_WIDTHS = {
    "alternative": 0,
    "class": 0,
    "prediction": 10,
    "status": 10,
    "size": 4,
    "seconds": 7,
}
_TABLE_COLUMNS = {
    "check_reason": ("status", "seconds"),
    "check_robust": ("status", "seconds"),
    "safe_radius": ("class", "status", "seconds"),
    "rank_features": ("class", "status", "seconds"),
    "explain": ("prediction", "status", "size", "seconds"),
}
_MAX_COLUMN_WIDTH = 20


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class BatchCommand:
    """Validates the destinations before it loads the model and the table."""

    def __init__(self, files: InputOptions, batch: BatchOptions) -> None:
        self._files, self._batch = files, batch
        self._plan = BatchPlan(
            n_jobs=batch.jobs,
            scheduler=batch.scheduler,
            output=batch.output,
            json_lines=batch.as_json,
            report=batch.report,
            progress=not batch.quiet,
        )
        self._plan.validate_paths(files.model, batch.data)
        self.inputs = CommandInputs(files, batch.data, split_list(batch.keep_columns))
        self.numbers = parse_row_numbers(batch.rows, len(self.inputs.table))
        self.defaults: dict[str, Any] = {"solver": batch.solver, "time_limit": batch.time_limit}

    def build_explainer(self, options: ExplainerOptions) -> Explainer:
        """Return the Explainer, and narrow `numbers` to `--only-class`."""
        explainer = self.inputs.build_explainer(options, **self.defaults)
        if self._batch.only_class is not None:
            label = parse_class(explainer.classifier.classes, self._batch.only_class)
            rows = self.inputs.table.iterate_rows(self.numbers)
            self.set_class_rows(select_class(explainer.session, label, self.numbers, rows))
        return explainer

    def set_class_rows(self, numbers: Sequence[int]) -> None:
        skipped_count, self.numbers = len(self.numbers) - len(numbers), numbers
        print_notice(f"--only-class leaves {len(numbers):,} rows, and skips {skipped_count:,}")

    def run_query(
        self,
        explainer: Any,
        method: str,
        title: str,
        options: dict[str, Any],
        sources: Sequence[Any] = (),
        **job_options: Any,
    ) -> None:
        """`sources` are what the results depend on, besides the files, a session and `options`."""
        batch, table = self._batch, self.inputs.table
        writes_json = batch.output is not None and "json" in batch.output.suffix.lower()
        job = BatchJob(explainer, method, options, full=batch.as_json or writes_json, **job_options)
        rows = BatchRows(self.numbers, table.iterate_rows(self.numbers), table.extra_columns)
        has_checkpoint = batch.output or batch.report
        names = list(_TABLE_COLUMNS.get(method, ("class", "status", "size", "seconds")))
        names = ["alternative"] * bool(job_options.get("alternatives")) + names
        printer = None if batch.output else _TablePrinter(explainer, names, len(table), rows)
        with run_batch(
            job,
            rows,
            self._plan,
            title=f"{title}: {self._files.model.name} on {batch.data.name}",
            sources=(hash_file(self._files.model), table.frame, *sources) if has_checkpoint else (),
            emit=(lambda record: print_result(format_json_line(record)))
            if batch.as_json
            else printer,
        ) as results:
            counts = results.status_counts
            if counts["error"] or counts["failed"]:
                first = next(r for r in results.read_records() if r["status"] == "error")
                print_notice(f"error: row {first['row']} was not answered: {first['error']}")
        for path in filter(None, [batch.output, batch.report]):
            print_notice(f"wrote {path}")
        exit_statuses = (code for status, code in _EXIT_STATUSES.items() if counts[status])
        raise typer.Exit(next(exit_statuses, ExitStatus.ANSWERED))


class _TablePrinter:
    """Prints each record as it arrives, so the column widths are fixed in advance."""

    def __init__(self, explainer: Any, names: list[str], row_count: int, rows: BatchRows) -> None:
        def measure_width(values: Any) -> int:
            return min(max((len(str(value)) for value in values), default=0), _MAX_COLUMN_WIDTH)

        classes = explainer.classifier.classes if isinstance(explainer, Explainer) else ()
        field_widths = _COLUMN_WIDTHS | {"class": measure_width(classes) if classes else 10}
        if isinstance(explainer, Explainer) and explainer.classifier.is_regressor:
            names = ["prediction" if name == "class" else name for name in names]
        self._names, self._header = names, ["row", *rows.kept_columns, *names]
        widths = [len(str(row_count)), *map(measure_width, rows.kept_columns.values())]
        widths += map(field_widths.__getitem__, names)
        self._layout = ColumnLayout(list(map(max, widths, map(len, self._header), strict=True)))

    def __call__(self, record: Record) -> None:
        if self._header:
            print_result(self._layout.format_row(self._header, ["explanation"]))
            self._header = []
        fields = record | {"class": record.get("label")}
        if "terms" in record:
            fields |= {"size": len(record["terms"]), "prediction": f"{record['prediction']:.5g}"}
        elif "prediction" in self._names and "label" in record:
            fields["prediction"] = f"{record['label']:.6g}"
        if "seconds" in record:
            fields["seconds"] = f"{record['seconds']:.3f}"
        values = (
            record["row"],
            *record.get(KEPT_COLUMNS, {}).values(),
            *map(fields.get, self._names),
        )
        cells = ("" if value is None else value for value in values)
        explanation = format_explanation(record) + _format_remarks(record)
        print_result(self._layout.format_row(cells, [explanation]))


def _format_remarks(record: ResultRecord) -> str:
    remarks = []
    if record.get("new_label") is not None:
        remarks.append(f"gives {record['new_label']}")
    if record["status"] == "timeout" and record.get("features") and "lower_bound" in record:
        remarks.append(f"lower bound {record['lower_bound']:g}")
    if "reason_codes" in record:
        names = map(format_feature, record["reason_codes"].get("features", ()))
        remarks.append(f"reason codes {', '.join(names)}")
    if "terms" in record:
        remarks.append(
            f"baseline {record['baseline']:.4g}; mean squared error {record['fidelity']:.3g}"
        )
    return f" ({'; '.join(remarks)})" if remarks else ""
