"""Compare solvers and baselines on one query, over rows of the trained networks."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import median
from typing import Any

from ..interface.explainer import Explainer
from ..runtime.arrays import Ints
from .datasets.networks import get_trained_network
from .runner import BenchmarkSession, Measurement, print_results

type Baseline = Callable[[Any, Ints, float], Measurement]

PROVED_STATUSES = ("optimal", "minimal", "impossible")


def run_comparison(
    session: BenchmarkSession,
    job: str,
    query: str,
    networks: Iterable[str],
    solvers: Mapping[str, float],
    peers: Mapping[str, tuple[Baseline, float]],
) -> None:
    """Run and tabulate `job`. `solvers` and `peers` include the time limit of each."""
    if not session.is_selected(job):
        return
    solvers = {**solvers, **dict.fromkeys(session.solvers, max(solvers.values()))}
    done = []
    for name in networks:
        try:
            network = get_trained_network(name, session.seed)
        except ImportError as error:
            print(f"{name} is left out, as its data is missing: {error}", file=sys.stderr)
            continue
        done.append(name)
        run_query = getattr(Explainer(network.model), query)
        for solver in solvers:  # loads the kernels or the library, on a row that is not measured
            run_query(network.rows[-1], solver=solver, time_limit=0.5)
        for number, row in enumerate(network.rows[: 2 if session.quick else 10]):
            case = f"{name} row {number}"
            for solver, time_limit in solvers.items():
                session.measure(
                    job, case, solver, partial(_run_sufficit, run_query, row, solver, time_limit)
                )
            for tool, (peer, time_limit) in peers.items():
                session.measure(job, case, tool, partial(peer, network.model, row, time_limit))
    _print_comparison(session, job, done, list(solvers), list(peers))


def _run_sufficit(
    run_query: Callable[..., Any], row: Ints, solver: str, time_limit: float
) -> Measurement:
    result = run_query(row, solver=solver, time_limit=time_limit)
    return {"status": result.status, "answer": result.size, "lower_bound": result.lower_bound}


def _print_comparison(
    session: BenchmarkSession, job: str, networks: list[str], solvers: list[str], peers: list[str]
) -> None:
    def summarise_tool(tool: str, prefix: str) -> str | None:
        records = [
            r for case, r in session.get_measurements(job, tool).items() if case.startswith(prefix)
        ]
        if not records:
            return None
        seconds = [record["seconds"] for record in records]
        proved = sum(record["status"] in PROVED_STATUSES for record in records)
        return f"{proved}/{len(records)} {median(seconds):.2g} {max(seconds):.2g}"

    pairs = [(solver, peer) for solver in solvers for peer in peers]
    print_results(
        f"{job}: rows proved, median and worst seconds; geometric mean speed-ups",
        ["network", *solvers, *peers, *(f"{solver} vs {peer}" for solver, peer in pairs)],
        [
            [name or "all", *(summarise_tool(tool, name) for tool in solvers + peers)]
            + [session.compute_speedup(job, solver, peer, name) for solver, peer in pairs]
            for name in [*networks, ""]
        ],
    )
    optima: dict[str, dict[str, Any]] = {}
    for record in session.records:
        if record["job"] == job and record["status"] == "optimal":
            optima.setdefault(record["case"], {})[record["tool"]] = record["answer"]
    differing = {case: sizes for case, sizes in optima.items() if len(set(sizes.values())) > 1}
    if optima:
        print(f"Optimal sizes differ on {len(differing)} of {len(optima)} rows. {differing or ''}")
    print(f"Peak memory, peers included: {max(r['peak_mb'] or 0 for r in session.records):.0f} MB")
