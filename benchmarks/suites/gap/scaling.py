"""Run each solver on instances of growing size until it times out, and fit the growth."""

import csv
import gc
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ....errors import InputError, SolverError
from ....interface.explainer import Explainer
from ....models.native.base import NativeModel
from ....reductions.hardness import Problem, planted
from ....runtime.clock import Deadline
from ....solvers.registry import find_solver
from ...runner import BenchmarkSession, Measurement, print_results

SOLVED_STATUSES = ("optimal", "impossible", "holds", "fails", "exact", "approximate")
POLYNOMIAL_TIME_LIMIT = 60.0
_MIN_FIT_SIZES = 4
"""A line through fewer distinct sizes says nothing about growth."""
_PRIME = 2**61 - 1
_SHORT_RUN_SECONDS = 0.05
"""A run shorter than this is mostly noise, so the best of three counts."""
_OVERHEAD_SECONDS = 0.003
"""Times below this say more about setting up than about growth."""

type Growth = Literal["polynomial", "power", "exponential", "none"]
"""What to fit. `polynomial` is a power law too, and proved, so it gets all the time it needs."""


@dataclass(frozen=True, eq=False)
class ScalingCase:
    """One call of an Explainer's method."""

    model: Any
    query: str
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    size: int | None = None
    """The plotted size, if it differs from the step of the series."""
    known: Any = None
    """The answer, if it was planted."""

    @classmethod
    def from_problem(cls, problem: Problem[Any], known: Any = None) -> ScalingCase:
        options = {"epsilon": 0} if problem.query == "count" else {}
        return cls(problem.model, problem.query, problem.arguments, options, known=known)

    def time_query(self, solver: str, time_limit: float) -> Measurement:
        """Time the query on a new Explainer, so that the encoding counts too."""
        timer = Deadline()
        try:
            domains = None if isinstance(self.model, NativeModel) else "boolean"
            explainer = Explainer(self.model, domains=domains, solver=solver, time_limit=time_limit)
            result = getattr(explainer, self.query)(*self.arguments, **self.options)
        except (InputError, SolverError) as error:  # some names exist only for counts
            status = "error" if isinstance(error, SolverError) else "unsupported"
            return {"status": status, "seconds": timer.elapsed, "note": str(error)}
        record = {"status": str(result.status), "seconds": timer.elapsed, "route": result.solver}
        if result.status == "exact":  # a count can have more digits than Python will print
            record["answer"] = _abbreviate_count(result.value)
        elif result.status in ("optimal", "impossible", "holds", "fails"):
            record["answer"] = getattr(result, "size", record["status"])
        return record


def _abbreviate_count(count: int) -> int | str:
    return count if count < 10**30 else f"{count.bit_length()} bits, {count % _PRIME} mod {_PRIME}"


@dataclass(frozen=True, eq=False)
class ScalingSeries:
    panel: str
    family: str
    steps: Sequence[int]
    make_case: Callable[[int, int], ScalingCase]
    """From a step and a seed."""
    growth: Growth
    solvers: tuple[str, ...] = ("auto",)

    @property
    def job(self) -> str:
        return f"{self.panel}: {self.family}"

    def get_records(self, session: BenchmarkSession, solver: str) -> list[Measurement]:
        return list(session.get_measurements(self.job, solver).values())


def prepare_session(session: BenchmarkSession, name: str) -> BenchmarkSession:
    """Validate the solver names, and set a default output directory."""
    for solver in session.solvers:
        find_solver(solver)
    session = session if session.output else replace(session, output=Path(f"sufficit-{name}"))
    print(f"Runs already in {session.output} are kept; delete it to start afresh.", file=sys.stderr)
    return session


def list_series_solvers(
    session: BenchmarkSession, series_list: Iterable[ScalingSeries]
) -> list[str]:
    series_solvers = [solver for series in series_list for solver in series.solvers]
    return list(dict.fromkeys([*series_solvers, *session.solvers]))


def run_series(
    session: BenchmarkSession, series_list: Sequence[ScalingSeries], time_limit: float
) -> None:
    for number, series in enumerate(series_list, start=1):
        print(f"[{number}/{len(series_list)}] {series.job}", file=sys.stderr)
        make = lru_cache(maxsize=1)(partial(_make_sized_case, series, session.seed))
        active_solvers, warm = list_series_solvers(session, [series]), set[str]()
        for step in series.steps:
            for solver in tuple(active_solvers):
                is_polynomial = series.growth == "polynomial" and solver in series.solvers
                seconds = max(time_limit, POLYNOMIAL_TIME_LIMIT) if is_polynomial else time_limit
                call = partial(_time_case, partial(make, step), solver, seconds, warm)
                status = session.measure(series.job, str(step), solver, call)["status"]
                if status not in SOLVED_STATUSES and (
                    series.growth != "none" or status != "timeout"
                ):
                    active_solvers.remove(solver)


def _make_sized_case(series: ScalingSeries, seed: int, step: int) -> ScalingCase:
    case = series.make_case(step, seed)
    return case if case.size is not None else replace(case, size=step)


@cache
def _warm_up_solver(solver: str) -> None:
    """Solve a trivial instance, so that starting the solver's worker is not timed."""
    ScalingCase.from_problem(planted.vertex_cover(3).problem).time_query(
        solver, POLYNOMIAL_TIME_LIMIT
    )


def _time_case(
    make: Callable[[], ScalingCase], solver: str, time_limit: float, warm: set[str]
) -> Measurement:
    case = make()
    if solver not in warm:  # loads the libraries and kernels
        warm.add(solver)
        _warm_up_solver(solver)
        case.time_query(solver, min(time_limit, 1))
    gc.freeze()  # keeps a full collection of earlier runs' objects out of the timed run
    try:
        runs = [case.time_query(solver, time_limit)]
        if runs[0]["seconds"] < _SHORT_RUN_SECONDS:
            runs += [case.time_query(solver, time_limit) for _ in range(2)]
    finally:
        gc.unfreeze()
    best = min(runs, key=lambda record: record["seconds"])
    return best | {"size": case.size, "known": case.known, "limit": time_limit}


@dataclass(frozen=True)
class GrowthFit:
    """A least-squares line of log time against size (exponential) or log size (power law)."""

    exponential: bool
    slope: float
    intercept: float
    span: tuple[float, float]

    @classmethod
    def from_records(cls, records: Iterable[Measurement], growth: Growth) -> GrowthFit | None:
        solved = [(r["size"], r["seconds"]) for r in records if r["status"] in SOLVED_STATUSES]
        if growth == "none" or not solved:
            return None
        sizes, seconds = np.array(solved).T
        used = (
            sizes >= sizes.max() / 100 if growth == "polynomial" else seconds >= _OVERHEAD_SECONDS
        )
        sizes, exponential = sizes[used], growth == "exponential"
        if len(set(sizes)) < _MIN_FIT_SIZES:
            return None
        line = np.polyfit(sizes if exponential else np.log2(sizes), np.log2(seconds[used]), 1)
        return cls(exponential, float(line[0]), float(line[1]), (sizes.min(), sizes.max()))

    def sample_curve(self) -> tuple[Any, Any]:
        sizes = np.linspace(*self.span)
        indices = sizes if self.exponential else np.log2(sizes)
        return sizes, np.exp2(self.slope * indices + self.intercept)

    def __str__(self) -> str:
        if not self.exponential:
            return f"exponent {self.slope:.2f}"
        return f"doubles every {float(f'{1 / self.slope:.2g}'):g}" if self.slope > 0 else "flat"


def summarise_series(session: BenchmarkSession, series: ScalingSeries, solver: str) -> list[Any]:
    """Return the largest size solved, its seconds, the fit, and the first unsolved size."""
    records = series.get_records(session, solver)
    last = next((r for r in reversed(records) if r["status"] in SOLVED_STATUSES), None)
    stopped = next((r for r in records if r["status"] not in SOLVED_STATUSES), None)
    return [
        *((f"{last['size']:,}", last["seconds"]) if last else ("", "")),
        GrowthFit.from_records(records, series.growth) or "",
        f"{stopped['status']} at {stopped['size']:,}" if stopped else "",
    ]


def compare_solvers(
    session: BenchmarkSession, series_list: Sequence[ScalingSeries], time_limit: float
) -> None:
    """Print each solver's total time on the steps that any solved, and `auto` over the best."""
    compared_series = [
        series for series in series_list if "auto" in series.solvers and len(series.solvers) > 1
    ]
    solvers, table, ratios = list_series_solvers(session, compared_series), [], {}
    for series in compared_series:
        totals, row = _sum_seconds(session, series, time_limit), [series.job]
        for name in solvers:
            seconds, unsolved = totals.get(name, (0, 0))
            row.append(f"{seconds:.3g}{'+' * bool(unsolved)}" if seconds else "")
        if best := min((totals[name][0] for name in totals.keys() - {"auto"}), default=0):
            ratios[series.job] = totals["auto"][0] / best
            table.append([*row, ratios[series.job]])
    if table:
        title = (
            f"Total seconds on the sizes that any solver finished (+: {time_limit:g} s timeouts)"
        )
        print_results(title, ["job", *solvers, "auto over the best other"], table)
        job, ratio = max(ratios.items(), key=lambda entry: entry[1])
        print(f"At worst, auto takes {ratio:.2f} times as long as the best other solver, on {job}.")


def _sum_seconds(
    session: BenchmarkSession, series: ScalingSeries, time_limit: float
) -> dict[str, tuple[float, int]]:
    """Return each solver's total seconds, and how many steps count as `time_limit` in them."""
    solved = {
        solver: {r["case"]: r["seconds"] for r in records if r["status"] in SOLVED_STATUSES}
        for solver in list_series_solvers(session, [series])
        if (records := series.get_records(session, solver))
        and records[0]["status"] != "unsupported"
    }
    steps = {step for times in solved.values() for step in times}
    return {
        name: (sum(times.get(step, time_limit) for step in steps), len(steps) - len(times))
        for name, times in solved.items()
    }


def export_and_check_runs(
    session: BenchmarkSession,
    get_group: Callable[[Measurement], Any] = lambda record: record["job"],
) -> None:
    """Write `runs.csv`, and check that runs with the same `get_group` and case agree."""
    assert session.output is not None
    rows = [
        {key: value for key, value in record.items() if key not in ("key", "versions")}
        | record["versions"]
        for record in session.records
    ]
    with (session.output / "runs.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    answers: dict[tuple[Any, str], set[Any]] = {}
    for record in session.records:
        if "answer" in record:
            distinct_answers = answers.setdefault((get_group(record), record["case"]), set())
            distinct_answers |= {record["answer"]} | ({record.get("known")} - {None})
    if differing := {
        case: distinct_answers
        for case, distinct_answers in answers.items()
        if len(distinct_answers) > 1
    }:
        raise SolverError(f"answers differ between solvers, or from the known ones: {differing}")
    print(f"All answers agree, on {len(answers)} instances. Runs and figures: {session.output}")
