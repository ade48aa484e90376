"""The jobs of the benchmark, and their tables of results."""

import sys
import tracemalloc
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from statistics import fmean, median
from typing import Any

from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from ....interface.explainer import Explainer
from ....runtime.clock import Deadline
from ...baselines.external import make_table_baseline
from ...baselines.pipeline_big_m import run_gurobi_pipeline_change
from ...datasets.tables import ClassificationTable
from ...runner import BenchmarkSession, Measurement, print_results
from . import decision_rules

_LARGE_MODELS = "CatBoost", "EBM", "five calibrated boosters"
_COMPLETION_COUNT = 2000
_UNFINISHED = ("timeout", "none found")
_MAX_ROWS = {"OCEAN": 2}
"""For a peer that mostly uses up the time limit."""


def run_jobs(session: BenchmarkSession, tables: list[ClassificationTable]) -> None:
    compare = partial(_run_comparison, session, rows=2 if session.quick else 5)
    one_table = partial(
        _run_comparison, session, tables=tables[:1], rows=3 if session.quick else 20
    )
    forests = {"shallow forest": tables[:2]} | ({} if session.quick else {"forest": tables})
    for forest, used in forests.items():
        compare(f"change, {forest}", used, forest, "minimum_change", ["OCEAN", "DiCE"])
        compare(f"minimal reason, {forest}", used, forest, "minimal_reason", ["PyXAI"])
    compare(
        "minimal reason, XGBoost", tables, "XGBoost", "minimal_reason", ["PyXAI", "PyXAI, one pass"]
    )
    if not session.quick:
        compare("change, XGBoost", tables, "XGBoost", "minimum_change", [])
        compare("change, LightGBM", tables, "LightGBM", "minimum_change", [])
        compare("minimal reason, LightGBM", tables, "LightGBM", "minimal_reason", [])
    one_table("minimum reason, 25 trees", kind="25 trees", query="minimum_reason", peers=[])
    one_table("change, MLP", kind="MLP", query="minimum_change", peers=["Gurobi"])
    if session.is_selected(decision_rules.JOB):
        decision_rules.run_decision_rules(session, tables[:2])
    wide_tables = [] if session.quick else [ClassificationTable.generate(session.seed), *tables[:2]]
    for kind in _LARGE_MODELS if wide_tables else ():
        _run_comparison(
            session, f"change, {kind}", wide_tables, kind, "minimum_change", ["DiCE"], 20
        )
    if session.is_selected("import"):
        _measure_imports(session, max(tables[:2], key=lambda table: len(table.inputs)))


def _fit_model(
    table: ClassificationTable, kind: str, seed: int, trees: int = 100, **depth: int
) -> Any:
    """Fit a model of one kind, with its library's defaults. A shallow forest has depth 5."""
    if kind == "XGBoost":
        from xgboost import XGBClassifier

        return table.fit_pipeline(XGBClassifier(n_estimators=trees, random_state=seed, **depth))
    if kind == "LightGBM":
        from lightgbm import LGBMClassifier

        return table.fit_pipeline(LGBMClassifier(n_estimators=trees, random_state=seed, verbose=-1))
    if kind == "five calibrated boosters":
        from xgboost import XGBClassifier

        return table.fit_pipeline(CalibratedClassifierCV(XGBClassifier(random_state=seed)))
    if kind == "CatBoost":
        options = {"random_seed": seed, "verbose": 0, "allow_writing_files": False}
        model = import_module("catboost").CatBoostClassifier(
            cat_features=list(table.inputs.select_dtypes(exclude="number")), **options
        )
        return table.fit_estimator(model)
    if kind == "EBM":
        # Bagging averages the terms, so one bag gives a model of the same shape in less time.
        cls = import_module("interpret.glassbox").ExplainableBoostingClassifier
        return table.fit_estimator(cls(outer_bags=1, n_jobs=1, random_state=seed))
    if kind == "MLP":
        with warnings.catch_warnings(action="ignore"):
            return table.fit_pipeline(MLPClassifier((32, 16), random_state=seed), StandardScaler())
    depth = {"max_depth": 5} if kind == "shallow forest" else depth
    trees = 25 if kind == "25 trees" else trees
    return table.fit_pipeline(RandomForestClassifier(trees, random_state=seed, **depth))


def _run_comparison(
    session: BenchmarkSession,
    job: str,
    tables: list[ClassificationTable],
    kind: str,
    query: str,
    peers: list[str],
    rows: int,
) -> None:
    if not session.is_selected(job):
        return
    time_limit, solvers = session.get_time_limit(10, quick=3), ["auto", *session.solvers]
    for table in tables:
        try:
            pipeline = _fit_model(table, kind, session.seed)
        except ImportError as error:
            print(f"{job} is left out, as {kind} is missing: {error}", file=sys.stderr)
            return
        timer = Deadline()
        explainer, selected = Explainer(pipeline, table.inputs), table.get_test_rows(rows + 1)
        if kind in _LARGE_MODELS:
            print(f"Importing {kind} on {table.name} took {timer.elapsed:.2f} s.")
        run_query, count = getattr(explainer, query), len(selected) - 1
        calls: dict[str, Callable[[int], Measurement]] = {}
        for solver in solvers:  # loads the kernels or the library, on a row that is not measured
            run_query(selected.iloc[[count]], solver=solver, time_limit=1)
            calls[solver] = partial(
                _run_sufficit, run_query, pipeline, selected, solver, time_limit
            )
        counts = {tool: min(count, _MAX_ROWS.get(tool, count)) for tool in solvers + peers}
        for peer in peers:
            if peer == "Gurobi":
                calls[peer] = partial(_run_gurobi, table, pipeline, selected, time_limit)
            else:
                calls[peer] = make_table_baseline(
                    session, peer, time_limit, pipeline=pipeline, inputs=table.inputs,
                    labels=table.labels, rows=table.get_test_rows(counts[peer]),
                )  # fmt: skip
        for tool, call in calls.items():
            for row in range(counts[tool]):
                checked = partial(
                    _run_and_validate, call, explainer, table, pipeline, selected, row
                )
                session.measure(job, f"{table.name} row {row}", tool, checked)
    _print_comparison(session, job, [table.name for table in tables], solvers, peers)


def _run_sufficit(
    run_query: Callable[..., Any],
    pipeline: Any,
    rows: Any,
    solver: str,
    time_limit: float,
    row: int,
) -> Measurement:
    query, timer = rows.iloc[[row]], Deadline()
    result = run_query(query, solver=solver, time_limit=time_limit)
    record = {"seconds": timer.elapsed, "status": result.status, "answer": result.size}
    if hasattr(result, "conditions"):
        return record | {"features": list(result.features)}
    if result.instance is None:
        return record
    refuted = pipeline.predict(result.instance)[0] == pipeline.predict(query)[0]
    return record | {"refuted": bool(refuted), "closest": result.closest}


def _run_gurobi(
    table: ClassificationTable, pipeline: Any, rows: Any, time_limit: float, row: int
) -> Measurement:
    return run_gurobi_pipeline_change(table, pipeline, rows.iloc[[row]], time_limit)


def _run_and_validate(
    call: Callable[[int], Measurement],
    explainer: Explainer,
    table: ClassificationTable,
    pipeline: Any,
    rows: Any,
    row: int,
) -> Measurement:
    """Test a reason against `predict`, on sampled completions and with `check_reason`."""
    record = call(row)
    if (features := record.get("features")) is None:
        return record
    query = rows.iloc[[row]]
    others = table.inputs.head(_COMPLETION_COUNT).assign(**query[features].iloc[0].to_dict())
    sampled = (pipeline.predict(others) != pipeline.predict(query)[0]).any()
    searched = explainer.check_reason(query, features).status == "fails"
    return record | {"refuted": bool(sampled or searched)}


def _print_comparison(
    session: BenchmarkSession, job: str, names: list[str], solvers: list[str], peers: list[str]
) -> None:
    def summarise_tool(name: str, tool: str) -> Iterable[Any]:
        result = {
            case: r
            for case, r in session.get_measurements(job, tool).items()
            if case.startswith(name)
        }
        if not result:
            return [name or "all", tool, None]
        seconds, actual = (
            [r["seconds"] for r in result.values()],
            session.get_measurements(job, "auto"),
        )
        sizes = {case: r["answer"] for case, r in result.items() if r.get("answer") is not None}
        valid = [case for case in sizes if not result[case].get("refuted")]
        return [
            name or "all",
            tool,
            f"{sum(r['status'] not in _UNFINISHED for r in result.values())}/{len(result)}",
            float(median(seconds)),
            float(max(seconds)),
            fmean(sizes.values()) if sizes else "",
            len(sizes) - len(valid),
            sum(sizes[case] < (actual[case]["answer"] or 0) for case in valid),
            "" if tool == "auto" else session.compute_speedup(job, "auto", tool, name),
        ]

    header = "table|tool|finished|median s|worst s|mean size|refuted|below auto|auto's speed-up"
    table_names = [*names, ""] if len(names) > 1 else names
    print_results(
        job,
        header.split("|"),
        [summarise_tool(n, tool) for n in table_names for tool in solvers + peers],
    )


def _measure_imports(session: BenchmarkSession, table: ClassificationTable) -> None:
    """Measure the import of 500 trees of depth 8, up to the end of a first query."""

    def measure(kind: str, solver: str) -> Measurement:
        if kind not in fitted:
            fitted[kind] = _fit_model(
                table, kind, session.seed, 50 if session.quick else 500, max_depth=8
            )
        row = table.get_test_rows(1)

        def load() -> None:
            Explainer(fitted[kind], table.inputs).has_change(row, 0, solver=solver)

        tracemalloc.start()
        load()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        timer = Deadline()
        load()
        return {"status": "done", "seconds": timer.elapsed, "answer": peak}

    fitted: dict[str, Any] = {}
    results = []
    for kind in ("forest", "XGBoost"):
        for solver in ("auto", *session.solvers):
            case = f"{table.name} {kind}"
            record = session.measure("import", case, solver, partial(measure, kind, solver))
            seconds = None if record["status"] == "missing" else record["seconds"]
            results.append([case, solver, seconds, record.get("answer")])
    title = f"import of {50 if session.quick else 500} trees of depth 8"
    print_results(title, ["model", "solver", "seconds", "peak MB allocated"], results)
