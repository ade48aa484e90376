"""Constrained changes, distances, reason codes, probable reasons and an audit on a credit table.

All queries are on declined rows that the models were not fitted on. `--peer ocean=PYTHON` names a
Python that has OCEAN.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ...interface.audit import Audit
from ...interface.explainer import Explainer
from ...runtime.clock import Deadline
from ..baselines.external import make_table_baseline
from ..datasets.credit import make_credit_table
from ..runner import BenchmarkSession, Measurement, print_results

_TRAINING_ROW_COUNT = 10_000
_DERIVED = {"ltv": "loan / value"}
_CONSTRAINTS = [
    "age >= years_employed + 16",
    "late_accounts <= credit_lines",
    "balance <= credit_limit",
    "loan <= value",
    "delta(years_employed) <= delta(age)",
]
_STEPS = {"income": 500, "savings": 500, "debt": 500, "loan": 1000, "value": 1000, "balance": 100}
_HEADER = "model", "tool", "decided", "median s", "worst s", "total s", "over the first", "agrees"


class _RecourseCase(NamedTuple):
    name: str
    model: Any
    data: pd.DataFrame
    declined: pd.DataFrame

    def get_rows(self, count: int) -> list[dict[Any, Any]]:
        return self.declined[:count].to_dict("records")


def run_suite(session: BenchmarkSession) -> None:
    jobs = {
        "constrained": _measure_constraints,
        "rank": _measure_ranking,
        "probable": _measure_probable,
    }
    for job, measure in jobs.items():
        if session.is_selected(job):
            problems = _fit_problems(session.quick, session.seed)
            results = [row for problem in problems for row in measure(session, job, problem)]
            print_results(job, _HEADER, results)
    for job in filter(session.is_selected, ["distance", "plausible distance"]):
        print_results(job, _HEADER, _measure_distance(session, job))
    if session.is_selected("audit"):
        print_results("audit", _HEADER, _measure_audit(session))


@cache
def _fit_problems(quick: bool, seed: int) -> list[_RecourseCase]:
    table, labels = make_credit_table(_TRAINING_ROW_COUNT + 2000, seed)
    table = pd.get_dummies(table, dtype=int)
    data, unseen = table[:_TRAINING_ROW_COUNT], table[_TRAINING_ROW_COUNT:]
    tree_count = 50 if quick else 800
    models = {
        f"{tree_count} trees": HistGradientBoostingClassifier(
            max_iter=tree_count,
            max_depth=4,
            learning_rate=0.05,
            early_stopping=False,
            random_state=seed,
        ),
        "MLP (32, 16)": make_pipeline(
            StandardScaler(),
            MLPClassifier((32, 16), max_iter=10 if quick else 50, random_state=seed),
        ),
    }
    with warnings.catch_warnings(action="ignore"):
        for model in models.values():
            model.fit(data, labels[: len(data)])
    return [
        _RecourseCase(name, m, data, unseen[m.predict(unseen) == 0]) for name, m in models.items()
    ]


def _compare_tools(
    session: BenchmarkSession,
    job: str,
    name: str,
    row_count: int,
    tools: dict[str, Callable[[int], Measurement]],
    *,
    check_answers: bool = False,
) -> list[list[Any]]:
    """Run each tool on each row index, and compare its median and answers with the first tool's."""
    runs = {
        tool: [
            session.measure(job, f"{name} row {i}", tool, partial(call, i))
            for i in range(row_count)
        ]
        for tool, call in tools.items()
    }
    reference, results = next(iter(runs.values())), list[list[Any]]()
    for tool, records in runs.items():
        if any(record["status"] == "missing" for record in records):
            results.append([name, tool, None])
            continue
        seconds = [float(record["seconds"]) for record in records]
        agreements = [
            np.allclose(first["answer"], second["answer"], rtol=1e-3, atol=1e-5)
            for first, second in zip(reference, records, strict=True)
            if check_answers
            and first is not second
            and "timeout" not in (first["status"], second["status"])
        ]
        results.append([
            name, tool, f"{sum(record['status'] != 'timeout' for record in records)}/{row_count}",
            median(seconds), max(seconds), sum(seconds),
            median(seconds) / median(record["seconds"] for record in reference),
            f"{sum(agreements)}/{len(agreements)}" if agreements else "",
        ])  # fmt: skip
    return results


def _prepare_query(
    query: Callable[..., Any], rows: list[Any], get_answer: Callable[[Any], Any], **options: Any
) -> Callable[[int], Measurement]:
    """Warm up `query` on the last of `rows`, and return a function that times it on another."""
    query(rows[-1], **options)

    def run_query(index: int) -> Measurement:
        timer, result = Deadline(), query(rows[index], **options)
        return {"seconds": timer.elapsed, "status": result.status, "answer": get_answer(result)}

    return run_query


def _measure_constraints(
    session: BenchmarkSession, job: str, problem: _RecourseCase
) -> list[list[Any]]:
    row_count, time_limit = 5 if session.quick else 500, session.get_time_limit(10, quick=2)
    explainer = partial(Explainer, problem.model, problem.data, time_limit=time_limit)
    constrained = explainer(derived=_DERIVED, constraints=_CONSTRAINTS)
    prepare = partial(
        _prepare_query, rows=problem.get_rows(row_count + 1), get_answer=lambda r: r.size
    )
    tools = {
        "unconstrained": prepare(explainer(groups=None).minimum_change),
        "groups, ratio, steps, 5 constraints": prepare(constrained.minimum_change, steps=_STEPS),
    }
    return _compare_tools(session, job, problem.name, row_count, tools)


def _measure_ranking(
    session: BenchmarkSession, job: str, problem: _RecourseCase
) -> list[list[Any]]:
    row_count = 3 if session.quick else 20
    rows, explainer = (
        problem.get_rows(row_count + 1),
        Explainer(problem.model, problem.data, derived=_DERIVED),
    )
    steps = _STEPS | {"credit_limit": 100}
    domains = {
        name: explainer.space.describe_domain(feature)
        for feature, name in enumerate(explainer.space.names)
        if name not in _DERIVED
    }

    def enumerate_moves(index: int) -> Measurement:
        """Send every single move through one call of `predict`, as reachml does."""
        timer, row, columns = Deadline(), rows[index], problem.data.columns.tolist()
        point, blocks = np.array(list(row.values()), float), []
        for name, domain in domains.items():
            if name in row:
                step, indices = steps.get(str(name), 1), [columns.index(str(name))]
                values = np.arange(math.ceil(domain[0] / step) * step, domain[1] + 1, step)[:, None]
            else:
                indices = [i for i, column in enumerate(columns) if column.startswith(f"{name}_")]
                values = np.eye(len(indices))
            values = values[(values != point[indices]).any(axis=1)]
            blocks.append(block := np.tile(point, (len(values), 1)))
            block[:, indices] = values
        moves = pd.DataFrame(np.vstack(blocks), columns=columns)
        moves["ltv"] = moves["loan"] / moves["value"]
        accepted = np.split(problem.model.predict(moves), np.cumsum(list(map(len, blocks)))[:-1])
        scores = sorted((float(block.mean()) for block in accepted), reverse=True)[:4]
        return {"seconds": timer.elapsed, "status": "exact", "answer": scores}

    enumerate_moves(row_count)
    tools = {
        "rank_features": _prepare_query(
            explainer.rank_features, rows, lambda r: r.scores, steps=steps
        ),
        "batched predict": enumerate_moves,
    }
    return _compare_tools(session, job, problem.name, row_count, tools, check_answers=True)


def _measure_probable(
    session: BenchmarkSession, job: str, problem: _RecourseCase
) -> list[list[Any]]:
    row_count = 2 if session.quick else 10
    explainer = Explainer(
        problem.model, problem.data, time_limit=session.get_time_limit(10, quick=2)
    )
    run_query = _prepare_query(
        lambda row: explainer.probable_reason(row, 0.95, background=problem.data),
        problem.get_rows(row_count + 1),
        lambda result: result.size,
    )
    tools = {f"probable_reason, {len(problem.data):,} background rows": run_query}
    return _compare_tools(session, job, problem.name, row_count, tools)


def _measure_distance(session: BenchmarkSession, job: str) -> list[list[Any]]:
    """Numeric columns are divided by their MAD, so that OCEAN's L1 norm is the same objective."""
    tree_count, row_count = (10, 2) if session.quick else (100, 5)
    table, labels = make_credit_table(_TRAINING_ROW_COUNT + 100, session.seed)
    numbers = table.select_dtypes("number")
    numbers += np.random.default_rng(session.seed).uniform(-0.01, 0.01, numbers.shape)
    table[numbers.columns] = numbers / (numbers - numbers.median()).abs().median()
    encoded = pd.get_dummies(table, dtype=int)
    training, unseen = encoded[:_TRAINING_ROW_COUNT], encoded[_TRAINING_ROW_COUNT:]
    forest = RandomForestClassifier(tree_count, max_depth=5, random_state=session.seed)
    forest.fit(training, labels[: len(training)])
    detector = None
    if job.startswith("plausible"):
        detector = IsolationForest(n_estimators=tree_count, random_state=session.seed).fit(training)
    rows = unseen[forest.predict(unseen) == 0][: row_count + 1]
    time_limit = session.get_time_limit(60, quick=10)
    tools = {
        "sufficit": _prepare_query(
            Explainer(forest, encoded, time_limit=time_limit).minimum_change,
            rows.to_dict("records"),
            lambda result: result.cost,
            objective="distance",
            plausible=False if detector is None else detector,
        ),
        "OCEAN": make_table_baseline(
            session, "OCEAN, distance", time_limit,
            forest=forest, detector=detector, inputs=table, rows=rows[:-1].to_numpy(float),
        ),
    }  # fmt: skip
    return _compare_tools(session, job, f"{tree_count} trees", row_count, tools, check_answers=True)


def _measure_audit(session: BenchmarkSession) -> list[list[Any]]:
    """Time the import, three properties, and a flip, robustness and recourse query for each row."""
    tree_count, row_count = (20, 20) if session.quick else (500, 1000)
    table, labels = make_credit_table(_TRAINING_ROW_COUNT + row_count, session.seed)
    table = pd.get_dummies(table, dtype=int)
    model = HistGradientBoostingClassifier(max_iter=tree_count, max_depth=4, early_stopping=False)
    model.fit(table[row_count:], labels[row_count:])

    def run_audit(_: int) -> Measurement:
        explainer = Explainer(model, table, time_limit=session.get_time_limit(10, quick=10))
        audit = Audit(explainer, table[:row_count], progress=False)
        audit.run(
            protected={"region": None},
            increasing=["income"],
            decreasing=["debt"],
            on="score",
            radius={"income": 500, "savings": 500},
            change_options={"target": 1, "frozen": []},
        )
        return {"status": "timeout" if audit.status_counts["timeout"] else "done"}

    tools: dict[str, Callable[[int], Measurement]] = {f"audit of {row_count:,} rows": run_audit}
    return _compare_tools(session, "audit", f"{tree_count} trees", 1, tools)
