"""Writes the hard families and their answers in competition formats, for solver authors."""

import csv
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import InputError
from ....interface.explainer import Explainer
from ....reductions.context import ExplainedInstance
from ....reductions.export import QueryExport
from ....reductions.hardness import planted
from ....runtime.files import write_atomically
from ...runner import BenchmarkSession
from .scaling import ScalingCase, ScalingSeries
from .table import format_cell_name, list_hard_series

_QUICK_STEP_COUNT = 2
_PLANTED_FAMILIES: list[tuple[str, str, str, range, Callable[[int, int], planted.Planted]]] = [
    ("MSR", "MLP", "core", range(2, 14), lambda k, seed: planted.implicant_core(k, 2, 2 * k, seed)),
    ("CSR", "MLP", "tautology", range(20, 400, 40), lambda n, s: planted.tautology(n, True, s)),
    ("CC", "MLP", "parities", range(16, 120, 12), lambda n, s: planted.count_models(n, n // 2, s)),
    (
        "CC",
        "perceptron",
        "knapsack",
        range(12, 64, 8),
        lambda n, s: planted.count_knapsack(n, n, s),
    ),
]
"""For the cells that the benchmark measures only on random instances."""


def export_families(session: BenchmarkSession, directory: Path, time_limit: float) -> None:
    """A family without planted answers ends at the first size that `auto` cannot solve in time."""
    families = [s for s in (*list_hard_series(), *_list_planted()) if session.is_selected(s.job)]
    if not families:
        raise InputError("--only matches no hard family, such as 'MCR on MLPs: vertex cover'")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {directory}: {error.strerror}") from error
    rows = []
    for series in families:
        print(series.job, file=sys.stderr)
        for step in series.steps[: _QUICK_STEP_COUNT if session.quick else None]:
            case = series.make_case(step, session.seed)
            answer = _solve_case(case, time_limit) if case.known is None else case.known
            if answer is None:
                break
            stem = directory / re.sub(r"\W+", "-", f"{series.job} {step}").lower()
            source = "solved" if case.known is None else "planted"
            rows += [[*file, series.job, source] for file in _write_case(case, answer, stem)]
    with (
        write_atomically(directory / "answers.csv") as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerows([["file", "answer", "family", "source"], *rows])
    print(f"Wrote {len(rows)} files and answers.csv to {directory}")


def _list_planted() -> Iterator[ScalingSeries]:
    for query, model, family, steps, generate in _PLANTED_FAMILIES:

        def make_case(step: int, seed: int, generate: Any = generate) -> ScalingCase:
            instance = generate(step, seed)
            return ScalingCase.from_problem(instance.problem, instance.answer)

        panel = format_cell_name(query, model)
        yield ScalingSeries(panel, f"planted {family}", steps, make_case, "none")


def _solve_case(case: ScalingCase, time_limit: float) -> int | bool | None:
    """Return the optimum, the count or the verdict, or `None` if none was proved."""
    explainer = Explainer(case.model, time_limit=time_limit)
    result = getattr(explainer, case.query)(*case.arguments, **case.options)
    if result.status in ("optimal", "exact"):
        return int(result.value if case.query == "count" else result.size)
    return bool(result) if result.status in ("holds", "fails") else None


def _write_case(case: ScalingCase, answer: int | bool, stem: Path) -> Iterator[Sequence[Any]]:
    """Write the case in each format that fits its query, and yield each name and answer."""
    explainer = Explainer(case.model)
    if case.query == "count":
        explainer.export_count(path := stem.with_suffix(".cnf"))
        yield path.name, answer
        return
    point = np.array(case.arguments[0], np.float64)
    instance = ExplainedInstance.from_point(explainer.classifier, point)
    files: list[tuple[str, str, int | None, int | str]]
    match case.query:
        case "minimum_change":
            files = [(suffix, "change", None, answer) for suffix in (".wcnf", ".opb")]
        case "check_reason":  # of no features, so any change refutes it
            files = [(".cnf", "change", None, "UNSATISFIABLE" if answer else "SATISFIABLE")]
        case _:
            if isinstance(answer, bool):
                verdicts = {case.arguments[1]: answer}
            else:
                verdicts = {k: k == answer for k in range(max(answer - 1, 0), answer + 1)}
            files = [(f"-k{k}.qdimacs", "reason", k, str(v).upper()) for k, v in verdicts.items()]
    for ending, query, k, file_answer in files:
        path = stem.with_name(stem.name + ending)
        QueryExport(instance, path, query, k=k).write()
        yield path.name, file_answer
