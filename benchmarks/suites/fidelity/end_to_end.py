"""`sparse_explanation` beside LIME, from a table and a model to an explanation."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ....interface.sparse import sparse_explanation
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ...baselines import sparse_regression as peers
from ...datasets.regression import SAMPLES, SIGMA, K, RegressionTable, fit_quietly, make_network
from ...runner import BenchmarkSession, Measurement, print_results
from .fits import compute_mean, get_group_records

_explain = partial(sparse_explanation, k=K, samples=SAMPLES, sigma=SIGMA)


def compare_with_lime(session: BenchmarkSession, tables: Sequence[RegressionTable]) -> None:
    summary = []
    for table in tables:
        data = table.rows[len(table.rows) // 5 :]
        for kind, model in _make_models(table).items():
            fit_quietly(model, data, table.target[-len(data) :])
            name = f"{table.name}, {kind}"
            with suppress(ImportError):  # a first call of each, not timed
                _run_sufficit(table, data, model, data[0])
                _run_lime(table, data, model, data[0])
            for row, x in enumerate(table.rows[: 2 if session.quick else 10]):
                for tool, explain in ("sufficit", _run_sufficit), ("lime", _run_lime):
                    call = partial(explain, table, data, model, x)
                    session.measure("explain", f"{name}/{row}", tool, call)
            both = [
                get_group_records(session, "explain", tool, name) for tool in ("sufficit", "lime")
            ]
            means = (
                compute_mean(runs, figure) for figure in ("seconds", "answer") for runs in both
            )
            ratio = session.compute_speedup("explain", "sufficit", "lime", f"{name}/")
            summary.append([name, ratio, *means, compute_mean(both[1], "miss")])
    header = [
        "", "LIME / ours", "ours, s", "LIME, s", "our fresh error", "LIME's", "LIME misses f(x) by",
    ]  # fmt: skip
    print_results(
        "End to end, with binning; errors on the same fresh samples at σ = 1", header, summary
    )


def _make_models(table: RegressionTable) -> dict[str, Any]:
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False), table.categorical
    encode = make_column_transformer(categories, remainder=StandardScaler())
    return {
        "network": make_pipeline(encode, make_network(table.seed)),
        "forest": RandomForestRegressor(50, min_samples_leaf=3, random_state=table.seed),
    }


def _mark_categories(table: RegressionTable, data: Floats) -> Any:
    """Mark the categories, as LIME's `categorical_features` does."""
    kinds = dict.fromkeys(table.categorical, "category")
    return pd.DataFrame(data).astype(kinds) if kinds else data


def _run_sufficit(table: RegressionTable, data: Floats, model: Any, x: Floats) -> Measurement:
    typed_data, timer = _mark_categories(table, data), Deadline()
    result = _explain(model, x, typed_data, seed=table.seed)
    return {
        "seconds": timer.elapsed,
        "status": result.status.value,
        "answer": result.fresh_fidelity,
    }


def _run_lime(table: RegressionTable, data: Floats, model: Any, x: Floats) -> Measurement:
    timer = Deadline()
    explainer = peers.make_lime_explainer(data, table.categorical, table.seed)
    set_up = timer.elapsed
    surrogate = peers.fit_lime(explainer, model.predict, x, K)
    record = {"seconds": timer.elapsed, "set_up_seconds": set_up, "status": "feasible"}
    fresh = _get_validation_rows(table, data, model, x)
    error = float(np.mean((surrogate(fresh) - model.predict(fresh)) ** 2))
    return record | {"answer": error, "miss": abs(surrogate(x[None]) - model.predict([x])).item()}


def _get_validation_rows(table: RegressionTable, data: Floats, model: Any, x: Floats) -> Floats:
    """Return the rows on which our own `fresh_fidelity` is measured: the model's second batch."""
    batches = []

    def record_batch(rows: Any) -> Any:
        batches.append(np.asarray(rows, np.float64))
        return model.predict(batches[-1])

    _explain(record_batch, x, _mark_categories(table, data), seed=table.seed).compute_quality()
    return batches[1]
