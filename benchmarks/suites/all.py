"""Every query on every model type, with every solver and through every interface.

The baseline is Gurobi for networks, and otherwise the faster of the MILP and SAT solvers.
Baselines get at most 30 times the time of `auto`, so their ratios are lower bounds.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import skops.io

from ...errors import UnsupportedError
from ...interface.explainer import Explainer
from ...runtime.arrays import Ints
from ..baselines.networks import run_gurobi_cegar, run_gurobi_change, run_gurobi_deletion
from ..comparison import Baseline
from ..datasets.networks import TrainedModel
from ..datasets.synthetic import ESTIMATORS, train_synthetic_model
from ..runner import BenchmarkSession, Measurement, print_results

_SIZES = {"small": 12, "large": 30, "tenfold": 300}
_QUERIES: dict[str, tuple[Baseline | None, list[str]]] = {
    "minimum_change": (run_gurobi_change, ["change"]),
    "check_reason": (None, ["check", "--features", "0,1,2"]),
    "minimal_reason": (run_gurobi_deletion, ["reason", "--minimal"]),
    "minimum_reason": (run_gurobi_cegar, ["reason"]),
    "count": (None, ["count"]),
}
"""Each query's peer on networks, and its command."""
_INTERFACE_MODELS = "tree", "linear", "forest", "network"
_ROW_COUNT = 5


def run_suite(session: BenchmarkSession) -> None:
    solver_rows, interfaces = [], []
    for name in list(ESTIMATORS)[: 5 if session.quick else None]:
        for size, n_features in list(_SIZES.items())[: 1 if session.quick else None]:
            if not session.is_selected(case := f"{name}, {size}"):
                continue
            trained = train_synthetic_model(name, n_features, session.seed)
            explainer = Explainer(trained.model, domains="boolean")
            for query in _QUERIES:
                solver_rows.append(_compare_solvers(session, query, case, explainer, trained))
                if name in _INTERFACE_MODELS and solver_rows[-1][2] != "timeout":
                    interfaces.append(_compare_interfaces(session, query, case, explainer, trained))
    header = ["model", "query", "status", "auto s", "peak MB", "best route", "auto over it"]
    print_results(
        "One row through Python", [*header, "baseline", "baseline over auto"], solver_rows
    )
    header = ["model", "query", "Python s", "batch s", "command s"]
    print_results(f"{_ROW_COUNT} rows through each interface", header, interfaces)
    if solved := [row for row in solver_rows if row[2] != "timeout"]:
        ratios = [row[8] for row in solved if row[8]]
        print(
            f"auto answered {len(solved)} of {len(solver_rows)} in time. It was within 2x of the "
            f"best solver on {sum((row[6] or 0) <= 2 for row in solver_rows)} of all, and 2x ahead "
            f"of the baseline on {sum(ratio >= 2 for ratio in ratios)} of {len(ratios)} "
            f"(geometric mean {geometric_mean(ratios or [1]):.3g}x)."
        )


def _time_query(
    explainer: Explainer, query: str, row: Ints, solver: str, time_limit: float
) -> Measurement:
    arguments: dict[str, list[Any]] = {"count": [], "check_reason": [row, [0, 1, 2]]}
    options = {"epsilon": 0.1} if query == "count" else {}
    call = partial(getattr(explainer, query), *arguments.get(query, [row]), **options)
    try:
        result = call(solver=solver, time_limit=time_limit)
        # The minimum of several runs, since the first call also opens the oracle.
        for _ in range(3 if result.seconds < time_limit / 4 else 0):
            result = min(
                result, call(solver=solver, time_limit=time_limit), key=lambda r: r.seconds
            )
    except UnsupportedError:
        return {"status": "refused"}
    seconds = time_limit if result.status == "timeout" else result.seconds
    return {"status": result.status, "answer": getattr(result, "size", None), "seconds": seconds}


def _compare_solvers(
    session: BenchmarkSession, query: str, case: str, explainer: Explainer, trained: TrainedModel
) -> list[Any]:
    def measure(tool: str, call: Callable[[], Measurement]) -> Measurement:
        return session.measure(query, case, tool, call)

    row, time_limit = trained.rows[0], session.get_time_limit(3, quick=1)
    auto = measure("auto", partial(_time_query, explainer, query, row, "auto", time_limit))
    time_limit = min(max(30 * auto["seconds"], 0.3), time_limit / 2)
    generic = ["approxmc"] if query == "count" else ["highs", "sat"]
    names = ["direct", "search", *["sample"] * (query == "count"), *generic, *session.solvers]
    records = [
        measure(name, partial(_time_query, explainer, query, row, name, time_limit))
        for name in names
    ]
    records = [record for record in records if record["status"] != "refused"]
    baselines = [record for record in records if record["tool"] in generic]
    if (peer := _QUERIES[query][0]) and hasattr(trained.model, "coefs_"):
        baselines.append(measure("Gurobi", partial(peer, trained.model, row, time_limit)))
    optima = {r["answer"] for r in [auto, *records] if r["status"] == "optimal"}
    if len(optima) > 1:
        print(f"The solvers' optima differ on {case}, {query}: {optima}")

    def find_fastest(candidates: list[Measurement]) -> Measurement | None:
        return min(candidates, key=lambda record: record["seconds"], default=None)

    best = find_fastest([record for record in records if record["status"] != "timeout"])
    baseline = find_fastest([record for record in baselines if record["status"] != "missing"])
    if auto["status"] == "timeout":
        baseline = None
    return [
        *(case, query, auto["status"], auto["seconds"], auto["peak_mb"]),
        *((best["tool"], auto["seconds"] / best["seconds"]) if best else ("none", "")),
        *((baseline["tool"], baseline["seconds"] / auto["seconds"]) if baseline else ("", "")),
    ]


def _compare_interfaces(
    session: BenchmarkSession, query: str, case: str, explainer: Explainer, trained: TrainedModel
) -> list[Any]:
    rows, time_limit = trained.rows[: 1 if query == "count" else _ROW_COUNT], 1.0
    options: dict[str, Any] = {"features": [0, 1, 2]} if query == "check_reason" else {}

    def run_loop() -> Measurement:
        for row in rows:
            getattr(explainer, query)(*[row] * (query != "count"), **options, time_limit=time_limit)
        return {"status": "done"}

    def run_batch() -> Measurement:
        explainer.explain_all(pd.DataFrame(rows), query, **options, time_limit=time_limit)
        return {"status": "done"}

    with TemporaryDirectory() as directory:
        skops.io.dump(trained.model, model := Path(directory, "model.skops"))
        pd.DataFrame(trained.rows).to_csv(table := Path(directory, "rows.csv"), index=False)
        verb, *flags = _QUERIES[query][1]
        flags += ["--rows", f"0-{_ROW_COUNT - 1}"] * (query != "count")
        command = [sys.executable, "-m", "sufficit", verb, str(model), "--data", str(table), *flags]

        def run_command() -> Measurement:
            done = subprocess.run(
                [*command, f"--time-limit={time_limit}"], capture_output=True, check=False
            )
            return {"status": "done" if done.returncode in (0, 3) else f"exit {done.returncode}"}

        interfaces = {"Python": run_loop, "batch": run_batch, "command": run_command}
        if query == "count":
            del interfaces["batch"]
        records = {
            interface: session.measure(
                f"{query} interfaces", case, interface, interfaces[interface]
            )
            for interface in interfaces
        }
    cells = {
        interface: r["seconds"] if r["status"] == "done" else r["status"]
        for interface, r in records.items()
    }
    return [
        case,
        query,
        *(cells.get(interface, "") for interface in ("Python", "batch", "command")),
    ]
