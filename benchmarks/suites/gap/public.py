"""Public DIMACS graphs and CNFs, answered through their networks."""

import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ....encoder.milp.program import Milp
from ....errors import InputError, TimeLimitError
from ....reductions import hardness
from ....solvers.contract import Stop
from ....solvers.highs_adapter import Highs
from ...runner import BenchmarkSession, Measurement, print_results

COVER_JOB, COUNT_JOB, PLAIN_MILP_TOOL = "public graphs", "public CNFs", "plain MILP"


def run_public(session: BenchmarkSession, directory: Path) -> None:
    """Solve every graph and CNF under `directory`, and compare with an adjacent `answers.csv`."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    graphs = [path for path in files if path.suffix.lower() in (".col", ".clq")]
    formulas = [path for path in files if path.suffix.lower() == ".cnf"]
    if not graphs and not formulas:
        raise InputError(f"{directory} holds no .col, .clq or .cnf file")
    time_limit, solvers = (
        session.get_time_limit(60, 2),
        list(dict.fromkeys(["auto", *session.solvers])),
    )
    cover = partial(_solve_by_reduction, hardness.vertex_cover, time_limit)
    count = partial(_solve_by_reduction, hardness.count_models, time_limit)
    if graphs and session.is_selected(COVER_JOB):
        tools = {name: partial(cover, name) for name in solvers}
        tools[PLAIN_MILP_TOOL] = partial(_solve_cover_milp, time_limit)
        _run_comparison(session, COVER_JOB, directory, graphs, hardness.read_graph, tools)
        actual, peer = (
            session.get_measurements(COVER_JOB, "auto"),
            session.get_measurements(COVER_JOB, PLAIN_MILP_TOOL),
        )
        if solved := [case for case, record in peer.items() if record["status"] == "optimal"]:
            total, baseline = (
                sum(runs[case]["seconds"] for case in solved) for runs in (actual, peer)
            )
            print(
                f"On the graphs that HiGHS solves as a plain MILP ({len(solved)}), auto takes "
                f"{total:.3g} s and HiGHS {baseline:.3g} s: a ratio of {total / baseline:.2f}."
            )
    if formulas and session.is_selected(COUNT_JOB):
        tools = {name: partial(count, name) for name in solvers}
        _run_comparison(session, COUNT_JOB, directory, formulas, hardness.read_cnf, tools)


def _run_comparison(
    session: BenchmarkSession,
    job: str,
    directory: Path,
    files: list[Path],
    read: Callable[[Path], tuple[int, Any]],
    tools: dict[str, partial[Measurement]],
) -> None:
    for tool in tools.values():  # loads the kernels, and starts the worker
        tool(20, [(1 + v, 1 + (v + 1) % 19) for v in range(19)])
    table = []
    for path in files:
        source, known = read(path), _read_known_answer(path)
        case = f"./{path.relative_to(directory).as_posix()}"  # never a spreadsheet formula
        row: list[Any] = [case, "" if known is None else known]
        for name, tool in tools.items():
            record = session.measure(job, case, name, partial(tool, *source))
            record["known"] = known  # not from the log, as the answers may have been corrected
            row += [record.get("answer", record["status"]), record["seconds"]]
        table.append(row)
    print_results(
        job, ["file", "known", *(word for name in tools for word in (name, "seconds"))], table
    )


def _read_known_answer(path: Path) -> int | None:
    if not (answers := path.with_name("answers.csv")).exists():
        return None
    for row in csv.reader(answers.read_text(encoding="utf-8-sig", errors="replace").splitlines()):
        if row and row[0] == path.name:
            if len(row) < 2 or not row[1].strip().isdecimal():
                raise InputError(f"{answers}: expected '{path.name},ANSWER', not {','.join(row)!r}")
            return int(row[1])
    return None


def _solve_by_reduction(
    reduction: Callable[..., hardness.Problem[Any]], time_limit: float, solver: str, *source: Any
) -> Measurement:
    try:
        answer = reduction(*source).solve(solver, time_limit)
    except TimeLimitError:
        return {"status": "timeout"}
    except InputError as error:  # the solver cannot do the query, or the network is too large
        return {"status": "unsupported", "note": str(error)}
    if isinstance(answer, set):
        return {"status": "optimal", "answer": len(answer)}
    return {"status": "exact", "answer": answer}


def _solve_cover_milp(time_limit: float, n: int, edges: list[tuple[int, int]]) -> Measurement:
    m = len(edges)
    indices = np.repeat(np.arange(m), 2), np.array(edges, np.int64).ravel()
    milp = Milp(
        cost=np.ones(n),
        low=np.zeros(n),
        high=np.ones(n),
        integral=np.ones(n, bool),
        matrix=sparse.csr_array((np.ones(2 * m), indices), shape=(m, n)),
        row_low=np.ones(m),
        row_high=np.full(m, np.inf),
    )
    outcome = Highs().solve_milp(milp, seconds=time_limit)
    if outcome.stop is not Stop.SOLVED or outcome.point is None:
        return {"status": "timeout"}
    return {"status": "optimal", "answer": round(outcome.point.sum())}
