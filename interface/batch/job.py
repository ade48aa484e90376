"""A query with its model and options, which answers one row at a time in any process."""

import inspect
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any, NamedTuple

from ...errors import InputError, RowError, SufficitError, TimeLimitError
from ..session import Session

type Record = dict[str, Any]
"""A result's `to_dict()` with the number of its `row`, or an error record."""

KEPT_COLUMNS = "keep_columns"
"""The key under which a record holds the values of the copied input columns."""
_CHANGE_ONLY_OPTIONS = "costs", "objective", "certificate"
_RANKING_FIELDS = "status", "features", "scores"


class Task(NamedTuple):
    position: int
    """The index of the row in this run."""
    number: int
    """The index of the row in the table."""
    row: Any


class RowResult(NamedTuple):
    status: str
    """A result's status; `error` for invalid input; `failed` for a solver or worker failure."""
    records: list[Record]
    input_error: InputError | None = None
    """An error that the options may have caused, unlike a `RowError`."""


def make_error_result(number: int, error: Exception) -> RowResult:
    message = str(error) if isinstance(error, SufficitError) else f"{type(error).__name__}: {error}"
    records = [{"row": number, "type": "error", "status": "error", "error": message}]
    if not isinstance(error, InputError):
        return RowResult("failed", records)
    return RowResult("error", records, None if isinstance(error, RowError) else error)


class BatchJob:
    def __init__(
        self,
        explainer: Any,
        method: str,
        options: Mapping[str, Any],
        *,
        alternatives: int | None = None,
        reason_codes: int | None = None,
        full: bool = True,
    ) -> None:
        """Unless `full`, records omit the fields that need further solving."""
        self._explainer, self._method, self._full = copy(explainer), method, full
        self._options = {
            name: tuple(value) if isinstance(value, Iterator) else value
            for name, value in options.items()
        }
        try:
            inspect.signature(getattr(explainer, method)).bind(None, **self._options)
        except TypeError as error:
            raise InputError(f"wrong options for {method}: {error}") from None
        self._alternatives = self._validate_count("alternatives", alternatives)
        self._reason_codes = self._validate_count("reason_codes", reason_codes)

    def _validate_count(self, name: str, count: Any) -> int | None:
        if count is None:
            return None
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            raise InputError(f"{name} must be an integer, at least 1, not {count!r}")
        if self._method != "minimum_change":
            raise InputError(f"{name} applies to minimum_change, not to {self._method}")
        return int(count)

    @property
    def _session(self) -> Session | None:
        return getattr(self._explainer, "session", None)

    def run_task(self, task: Task) -> tuple[int, RowResult]:
        """Return the position and the result of `task`. An exception becomes an error result."""
        if isinstance(task.row, RowError):
            return task.position, make_error_result(task.number, task.row)
        try:
            records: list[Record] = [
                {"row": task.number} | record for record in self._run_query(task.row)
            ]
        except Exception as error:  # noqa: BLE001
            return task.position, make_error_result(task.number, error)
        finally:
            if self._session is not None:  # learned clauses would affect the next row's ties
                self._session.clear_solver_history()
        rankings = [record["reason_codes"] for record in records if "reason_codes" in record]
        statuses = [record["status"] for record in records + rankings]
        return task.position, RowResult(
            "timeout" if "timeout" in statuses else statuses[0], records
        )

    def _run_query(self, row: Any) -> list[Record]:
        result = getattr(self._explainer, self._method)(row, **self._options)
        records = [result.to_dict() if self._full else result.to_brief_dict()]
        if self._reason_codes is not None:
            options = {n: v for n, v in self._options.items() if n not in _CHANGE_ONLY_OPTIONS}
            ranking = self._explainer.rank_features(row, k=self._reason_codes, **options).to_dict()
            records[0]["reason_codes"] = {name: ranking[name] for name in _RANKING_FIELDS}
        if self._alternatives is None:
            return records
        if self._alternatives > 1 and result.size and result.status != "timeout":
            records += self._find_other_changes(row, result, self._alternatives - 1)
        return [{"alternative": rank} | record for rank, record in enumerate(records, 1)]

    def _find_other_changes(self, row: Any, first: Any, count: int) -> Iterator[Record]:
        """Yield up to `count` minimal changes, cheapest first, that do not include `first`."""
        try:
            for change in self._explainer.changes(row, **self._options):
                if not set(first.features) <= set(change.features):
                    yield change.to_dict()
                    if not (count := count - 1):
                        return
        except TimeLimitError:
            text = "Undecided: no further change was found within time_limit."
            yield {"type": "change", "text": text, "status": "timeout"}

    def compute_fingerprint(self, *sources: Any) -> str:
        """Hash everything that the results depend on, other than the rows."""
        import joblib

        from ...runtime.version import get_version

        model = self._session and describe_session(self._session)
        query = self._method, self._options, self._alternatives, self._reason_codes, self._full
        return str(joblib.hash(_strip_caches((get_version(), query, model, sources)), "sha1"))


def describe_session(session: Session) -> tuple[Any, ...]:
    """Return everything in `session` on which a result can depend."""
    classifier, compiler = session.classifier, session.compiler
    rule = classifier.classes, classifier.rule, classifier.rounding_tolerance
    model = classifier.core, classifier.space, rule, session.data
    return model, compiler.constraints, compiler.derived, session.solver, session.time_limit


def _strip_caches(value: Any) -> Any:
    """Return `value` without cached properties and solver state, which differ between runs."""
    if is_dataclass(value) and not isinstance(value, type):
        return [_strip_caches(getattr(value, field.name)) for field in fields(value) if field.init]
    if isinstance(value, list | tuple):
        return list(map(_strip_caches, value))
    if isinstance(value, Mapping):
        return [(repr(key), _strip_caches(value[key])) for key in sorted(value, key=repr)]
    if hasattr(value, "capabilities"):
        return type(value).__qualname__, value.name
    return value
