"""Every method on the same samples of a network over ±1 features."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean

import numpy as np

from ....interface.sparse import sparse_fit
from ....reductions.sparse_regression.methods import FitMethod
from ....reductions.sparse_regression.neighbourhood import Neighbourhood
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ...baselines import sparse_regression as peers
from ...datasets.regression import FitCase, K, RegressionTable, make_synthetic_task
from ...runner import BenchmarkSession, Measurement, print_results

_METHODS = "search", "mip", "iht", "convex"
_TOOLS = *_METHODS, "with baseline", "gurobi", "lime", "maple"


def warm_up() -> None:
    """Load the kernels and start the solvers before any measurement."""
    rng = np.random.default_rng(0)
    z, y = np.sign(rng.normal(size=(99, 20))), rng.uniform(-1, 1, 99)
    for method in _METHODS:
        sparse_fit(z, y, z[0], y[0], 3, method=method)
    with suppress(ImportError):
        peers.get_gurobi_environment()
    with suppress(ImportError):
        peers.fit_lime(peers.make_lime_explainer(z, range(20), 0), lambda rows: rows[:, 0], z[0], 3)


def measure_paper_table(session: BenchmarkSession, tables: Sequence[RegressionTable]) -> None:
    tools = _list_tools(session, _TOOLS)
    for table in tables:
        for case in table.task.generate_cases(1 if session.quick else 5):
            _measure_case(session, "table", case, K, tools)
    names = [table.name for table in tables]
    _print_summary(session, "table", "fidelity", "Error on the fitted samples, k = 7", names, tools)
    _print_summary(session, "table", "fresh", "Error on fresh samples, k = 7", names, tools)
    _print_summary(session, "table", "seconds", "Seconds", names, tools)
    _compare_exact(session, "table", names)


def measure_error_curve(session: BenchmarkSession, tables: Sequence[RegressionTable]) -> None:
    tools, sizes = _list_tools(session, _TOOLS), (1, 4, 10) if session.quick else range(1, 11)
    for table in tables[:1] if session.quick else tables:
        case = next(table.task.generate_cases(1))
        for k in sizes:
            _measure_case(session, "curve", case._replace(name=f"k={k}/{case.name}"), k, tools)
    tools.remove("gurobi")  # it does not take every table, so its mean would not compare
    names = [f"k={k}" for k in sizes]
    _print_summary(session, "curve", "fidelity", "Error by k, over all tables", names, tools)
    _compare_exact(session, "curve", names)
    if session.output is not None:
        from matplotlib.figure import Figure

        metric = Figure(layout="constrained")
        axes = metric.add_subplot(xlabel="k", ylabel="mean squared error", yscale="log")
        for tool in (tool for tool in tools if session.get_measurements("curve", tool)):
            errors = [
                compute_mean(get_group_records(session, "curve", tool, name), "fidelity")
                for name in names
            ]
            axes.plot(sizes, np.array(errors, float), marker="o", label=tool)
        axes.legend()
        metric.savefig(session.output / "fidelity-curve.svg")


def measure_scaling(session: BenchmarkSession) -> None:
    sizes = [(20, K), (40, K), (60, K), (90, K), (130, K), (130, 10), (500, K)]
    names = []
    for d, k in sizes[2::4] if session.quick else sizes:
        names.append(f"d={d}, k={k}")
        tools = (
            _list_tools(session, ["search", "mip", "gurobi"]) if d <= 130 and k == K else ["search"]
        )
        for row, case in enumerate(
            make_synthetic_task(d, session.seed).generate_cases(1 if session.quick else 5)
        ):
            _measure_case(session, "scale", case._replace(name=f"{names[-1]}/{row}"), k, tools)
    _compare_exact(session, "scale", names)


def _list_tools(session: BenchmarkSession, builtin_tools: Iterable[str]) -> list[str]:
    return [*builtin_tools, *(f"mip on {solver}" for solver in session.solvers)]


def _measure_case(
    session: BenchmarkSession, job: str, case: FitCase, k: int, tools: Iterable[str]
) -> None:
    for tool in tools:
        if tool != "gurobi" or len(case.fitted.x) <= peers.GUROBI_MAX_FEATURES:
            session.measure(
                job,
                case.name,
                tool,
                partial(_fit_surrogate, tool, case, k, session.get_time_limit(60, 10)),
            )


def _fit_surrogate(tool: str, case: FitCase, k: int, time_limit: float) -> Measurement:
    samples, timer = case.fitted, Deadline()
    record: Measurement = {"status": "feasible", "d": len(samples.x)}
    surrogate: peers.Surrogate
    if tool == "lime":
        explainer = peers.make_lime_explainer(
            case.task.points, range(len(samples.x)), case.task.seed
        )
        surrogate = peers.fit_lime(explainer, case.task.model, samples.x, k)
    elif tool == "maple":
        surrogate = peers.fit_maple(samples, k)
    elif tool == "with baseline":  # LIME and MAPLE have an intercept; the paper's problem has none
        neighbourhood = Neighbourhood(
            samples.z != samples.x, samples.y, samples.fx, has_baseline=True
        )
        shifted, baseline, _ = neighbourhood.fit(k, FitMethod("search"), Deadline(time_limit))
        record["status"] = shifted.status.value
        surrogate = partial(_evaluate_affine, shifted.weights * samples.x, baseline)
    elif tool == "gurobi":
        weights, optimal = peers.fit_gurobi(samples, k, time_limit)
        record["status"] = "optimal" if optimal else "timeout"
        if weights is None:
            return record | {"answer": None}
        surrogate = partial(np.inner, weights)
    else:
        method, _, solver = tool.partition(" on ")
        result = sparse_fit(
            samples.z, samples.y, samples.x, samples.fx, k,
            method=method, solver=solver or "auto", time_limit=time_limit,
        )  # fmt: skip
        gap = 1 - result.lower_bound / result.fidelity if result.fidelity else 0.0
        record |= {"status": result.status.value, "gap": gap, "sparse": result.is_sparse}
        surrogate = partial(np.inner, result.weights)
    record["seconds"] = timer.elapsed
    fitted, fresh = (float(np.mean((surrogate(s.z) - s.y) ** 2)) for s in (samples, case.fresh))
    return record | {"answer": fitted, "fidelity": fitted, "fresh": fresh}


def _evaluate_affine(weights: Floats, baseline: float, rows: Floats) -> Floats:
    return rows @ weights + baseline


def get_group_records(
    session: BenchmarkSession, job: str, tool: str, name: str
) -> list[Measurement]:
    return [
        r for case, r in session.get_measurements(job, tool).items() if case.startswith(f"{name}/")
    ]


def compute_mean(records: Iterable[Measurement], metric: str) -> float | None:
    values = [record[metric] for record in records if metric in record]
    return fmean(values) if values else None


def _print_summary(
    session: BenchmarkSession,
    job: str,
    metric: str,
    title: str,
    names: Iterable[str],
    tools: Sequence[str],
) -> None:
    rows = [
        [name, *(compute_mean(get_group_records(session, job, t, name), metric) for t in tools)]
        for name in names
    ]
    print_results(
        title, ["", *("convex (not k-sparse)" if t == "convex" else t for t in tools)], rows
    )


def _compare_exact(session: BenchmarkSession, job: str, names: Iterable[str]) -> None:
    """Print each exact method's proved count and time, and whether the optima agree."""
    rows = []
    for name in names:
        actual, mips = (
            get_group_records(session, job, "search", name),
            get_group_records(session, job, "mip", name),
        )
        optimum = {r["case"]: r["answer"] for r in actual if r["status"] == "optimal"}
        others = [
            record
            for tool in _list_tools(session, ["mip", "gurobi"])
            for record in get_group_records(session, job, tool, name)
            if record["status"] == "optimal" and record["case"] in optimum
        ]
        agree = sum(np.isclose(r["answer"], optimum[r["case"]], 1e-4, 1e-9) for r in others)
        rows.append([
            name, max(r["d"] for r in actual), _format_proved_count(actual),
            max(r["seconds"] for r in actual),
            session.compute_speedup(job, "search", "gurobi", f"{name}/"),
            _format_proved_count(mips),
            *(max((r[metric] for r in mips), default=None) for metric in ("seconds", "gap")),
            f"{agree}/{len(others)}", f"{max(r['peak_mb'] or 0 for r in actual):.0f}",
        ])  # fmt: skip
    header = [
        "", "d", "search proved", "slowest, s", "Gurobi / search", "mip proved", "slowest, s",
        "largest gap", "same optimum", "process MB",
    ]  # fmt: skip
    print_results(
        f"Exact methods ({job}); Gurobi runs up to d = {peers.GUROBI_MAX_FEATURES}", header, rows
    )


def _format_proved_count(records: Sequence[Measurement]) -> str:
    return f"{sum(record['status'] == 'optimal' for record in records)}/{len(records)}"
