"""Minimum changes under thresholds, calibrators and targets, relative to the plain classifier."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.preprocessing import PowerTransformer

from ....interface.explainer import Explainer
from ....runtime.clock import Deadline
from ...datasets.tables import ClassificationTable
from ...runner import BenchmarkSession, Measurement, print_results

JOB, _BASELINE = "decision rules", "plain classifier"


def run_decision_rules(session: BenchmarkSession, tables: list[ClassificationTable]) -> None:
    results = []
    for table in tables:
        rows = table.get_test_rows(4 if session.quick else 31)
        for variant, create_explainer in _list_variants(table, session).items():
            explainer, import_seconds = create_explainer()
            query = partial(_find_change, explainer, rows, session.get_time_limit(10, quick=3))
            query(len(rows) - 1)  # loads the kernels, on a row that is not measured
            records = [
                session.measure(JOB, f"{table.name} row {row}", variant, partial(query, row))
                for row in range(len(rows) - 1)
            ]
            proved = sum(record["status"] != "timeout" for record in records)
            seconds = float(median(record["seconds"] for record in records))
            ratio = session.compute_speedup(JOB, _BASELINE, variant, table.name)
            results.append(
                [table.name, variant, f"{proved}/{len(records)}", seconds, ratio, import_seconds]
            )
    print_results(
        JOB, ["table", "model", "proved", "median s", "time over plain", "import s"], results
    )


def _list_variants(
    table: ClassificationTable, session: BenchmarkSession
) -> dict[str, Callable[[], tuple[Explainer, float]]]:
    options = {"max_iter": 10 if session.quick else 100, "random_state": session.seed}
    booster = HistGradientBoostingClassifier(**options)

    def build_explainer(
        estimator: Any, scaler: Any = None, **keywords: Any
    ) -> tuple[Explainer, float]:
        pipeline, timer = table.fit_pipeline(clone(estimator), scaler), Deadline()
        return Explainer(pipeline, table.inputs, **keywords), timer.elapsed

    calibrate = partial(CalibratedClassifierCV, booster, ensemble=False, cv=3)
    return {
        _BASELINE: partial(build_explainer, booster),
        "threshold 0.2": partial(build_explainer, booster, threshold=0.2),
        "sigmoid calibrator": partial(build_explainer, calibrate(method="sigmoid")),
        "isotonic calibrator": partial(build_explainer, calibrate(method="isotonic")),
        "power transformer": partial(build_explainer, booster, PowerTransformer()),
        "regressor": partial(build_explainer, HistGradientBoostingRegressor(**options)),
    }


def _find_change(explainer: Explainer, rows: Any, time_limit: float, row: int) -> Measurement:
    """The regressor is fitted on the class, and its prediction has to cross 0.5."""
    x, target = rows.iloc[[row]], None
    if explainer.classifier.is_regressor:
        target = (0.5, np.inf) if explainer.predict(x) < 0.5 else (-np.inf, 0.5)
    timer = Deadline()
    result = explainer.minimum_change(x, target=target, time_limit=time_limit)
    return {"seconds": timer.elapsed, "status": result.status, "answer": result.size}
