"""The competition's instances. Times include reading the files, but not starting Python."""

import csv
import statistics
import sys
from functools import partial
from pathlib import Path

from ....errors import InputError
from ....interface.verification import verify
from ...baselines.external import run_verifier
from ...runner import BenchmarkSession, Measurement, print_results
from .abcrown import run_abcrown

_TIME_LIMITS = {"acasxu": 116.0, "mnist_fc": 120.0, "test": 120.0}
_DEFAULT_TIME_LIMIT = 30.0
_MIN_COMPARED_SECONDS, _WARM_UP_SECONDS = 0.1, 1.0
_QUICK_INSTANCES = 2
_PEERS = "abcrown", "nnenum", "marabou"


def run_suites(session: BenchmarkSession) -> None:
    """A job is a suite and a tool, such as `acasxu nnenum`, so that `--only` can pick either."""
    if session.data is None:
        print("The VNN-LIB suites are left out, as --data is not given.", file=sys.stderr)
        return
    patterns = "verdicts.csv", "*/verdicts.csv", "vnnlib/*/verdicts.csv"
    if not (lists := sorted(path for pattern in patterns for path in session.data.glob(pattern))):
        raise InputError(f"{session.data} holds no suite: a directory with a verdicts.csv")
    table = [row for listing in lists for row in _run_instances(session, listing)]
    header = (
        "suite",
        "tool",
        "solved",
        "wrong",
        "crashed",
        "total s",
        "worst s",
        "total over auto's",
    )
    print_results("VNN-LIB: an unsolved instance counts at the time limit", header, table)
    _print_speedups(session, [listing.parent.resolve().name for listing in lists])
    print(f"Peak memory: {max((r['peak_mb'] or 0 for r in session.records), default=0):.0f} MB")


def _run_instances(session: BenchmarkSession, listing: Path) -> list[list[object]]:
    directory, suite = listing.parent, listing.parent.resolve().name
    with listing.open(encoding="utf-8-sig", newline="") as file:
        instances = list(csv.DictReader(file))
    if not instances or not {"onnx", "vnnlib"} <= instances[0].keys():
        raise InputError(f"{listing} needs the columns onnx and vnnlib, and at least one row")
    if session.quick:
        instances = instances[:: -(-len(instances) // _QUICK_INSTANCES)]
    time_limit, solvers = (
        session.get_time_limit(_TIME_LIMITS.get(suite, _DEFAULT_TIME_LIMIT), 3.0),
        ["auto", *session.solvers],
    )
    table: list[list[object]] = []
    for tool in [*solvers, *_PEERS]:
        if not session.is_selected(job := f"{suite} {tool}"):
            continue
        if tool in solvers:
            run_query = partial(_run_sufficit, session.peers.get("device", "cpu"), tool)
            # Start-up is excluded for every tool. Here it is loading the kernels and the runtime.
            for row in instances[0], instances[-1]:
                run_query(_WARM_UP_SECONDS, **_get_files(directory, row))
        elif tool == "abcrown":
            run_query = partial(run_abcrown, session, suite)
        else:
            run_query = partial(run_verifier, session, tool, tool)
        wrong = 0
        for row in instances:
            files = _get_files(directory, row)
            case = f"{row['onnx']} {row['vnnlib']}"
            record = session.measure(job, case, tool, partial(run_query, time_limit, **files))
            if record["status"] == "missing":
                break
            wrong += record["status"] == "solved" and row.get("verdict") in _get_opposite_answers(
                record["answer"]
            )
        table.append([suite, tool, *_summarise_suite(session, suite, tool, wrong)])
    return table


def _get_files(directory: Path, row: dict[str, str]) -> dict[str, str]:
    return {"network": str(directory / row["onnx"]), "property": str(directory / row["vnnlib"])}


def _print_speedups(session: BenchmarkSession, suites: list[str]) -> None:
    for peer in _PEERS:
        ratios = []
        for suite in suites:
            auto_measurements = session.get_measurements(f"{suite} auto", "auto")
            for case, peer_measurement in session.get_measurements(f"{suite} {peer}", peer).items():
                if (
                    peer_measurement["status"]
                    == "solved"
                    == auto_measurements.get(case, {}).get("status")
                ):
                    times = [
                        max(r["seconds"], _MIN_COMPARED_SECONDS)
                        for r in (peer_measurement, auto_measurements[case])
                    ]
                    ratios.append(times[0] / times[1])
        if ratios:
            print(
                f"{peer} takes {statistics.geometric_mean(ratios):.1f} times as long as auto on "
                f"the instances that both solve, {len(ratios)} in all (geometric mean; at least "
                f"{_MIN_COMPARED_SECONDS} s each)"
            )


def _get_opposite_answers(answer: str) -> set[str]:
    return {"sat", "unsat"} - {answer}


def _run_sufficit(
    device: str, solver: str, time_limit: float, *, network: str, property: str
) -> Measurement:
    result = verify(network, property, device=device, solver=solver, time_limit=time_limit)
    if result.status == "timeout":
        return {"status": "timeout", "answer": result.answer, "seconds": time_limit}
    return {"status": "solved", "answer": result.answer, "route": result.solver}


def _summarise_suite(session: BenchmarkSession, suite: str, tool: str, wrong: int) -> list[object]:
    if not (records := list(session.get_measurements(f"{suite} {tool}", tool).values())):
        return [None] * 6
    actual = sum(
        record["seconds"] for record in session.get_measurements(f"{suite} auto", "auto").values()
    )
    seconds = [float(record["seconds"]) for record in records]
    solved = sum(record["status"] == "solved" for record in records)
    crashed = sum(record["status"] == "error" for record in records)
    ratio = sum(seconds) / actual if actual else None
    return [f"{solved}/{len(records)}", wrong, crashed, sum(seconds), max(seconds), ratio]
