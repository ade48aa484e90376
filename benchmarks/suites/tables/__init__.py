"""Pipelines, forests and boosted trees on mixed tables.

`--peer ocean=PYTHON`, `dice=PYTHON` and `pyxai=PYTHON` name a Python that has the peer, and the
versions of scikit-learn, pandas and XGBoost that can read our fitted pipelines.
"""

from ....errors import InputError
from ...runner import BenchmarkSession


def run_suite(session: BenchmarkSession) -> None:
    from ...datasets.tables import TABLE_NAMES, ClassificationTable
    from .jobs import run_jobs

    paths = [session.data / f"{name}.csv" for name in TABLE_NAMES] if session.data else []
    paths = [path for path in paths if path.is_file()]
    if not paths:
        files = ", ".join(f"{name}.csv" for name in TABLE_NAMES)
        raise InputError(f"--data must name a directory with at least one of {files}")
    run_jobs(
        session,
        [
            ClassificationTable.from_csv(path, session.seed)
            for path in paths[: 1 if session.quick else None]
        ],
    )
