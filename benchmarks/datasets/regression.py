"""Regression tables, and the networks trained on them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from ...errors import InputError
from ...reductions.sparse_regression.quality import draw_flips
from ...reductions.sparse_regression.samples import LabelledSamples
from ...runtime.arrays import Floats
from ..runner import BenchmarkSession

K, SAMPLES, SIGMA = 7, 1000, 1.0


class FitCase(NamedTuple):
    name: str
    task: RegressionTask
    fitted: LabelledSamples
    fresh: LabelledSamples


@dataclass(frozen=True, eq=False)
class RegressionTask:
    """A network on ±1 features with outputs in [-1, 1], as in the paper. A fifth is held out."""

    name: str
    points: Floats
    target: Floats
    seed: int

    @cached_property
    def model(self) -> Callable[[Floats], Floats]:
        test_count = len(self.points) // 5
        network = fit_quietly(
            make_network(self.seed), self.points[test_count:], self.target[test_count:]
        )
        return lambda rows: np.clip(network.predict(rows), -1, 1)

    def generate_cases(self, count: int) -> Iterator[FitCase]:
        for row, x in enumerate(self.points[:count]):
            rng = np.random.default_rng([self.seed, row])
            fx = float(self.model(x[None])[0])
            draws = (draw_flips(rng, size, len(x), SIGMA) for size in (SAMPLES, 5 * SAMPLES))
            points = (np.where(flips, -x, x) for flips in draws)
            fitted, fresh = (LabelledSamples(z, self.model(z), x, fx) for z in points)
            yield FitCase(f"{self.name}/{row}", self, fitted, fresh)


@dataclass(frozen=True, eq=False)
class RegressionTable:
    """Shuffled rows, with categories as codes, gaps filled and the target scaled into [-1, 1]."""

    name: str
    rows: Floats
    categorical: list[int]
    target: Floats
    seed: int

    @classmethod
    def from_frame(cls, name: str, frame: pd.DataFrame, seed: int) -> RegressionTable:
        if frame.shape[1] < 2 or frame.dtypes.iloc[-1].kind not in "iuf":
            raise InputError(f"{name} needs features, and a numeric target in its last column")
        frame = frame.dropna(subset=frame.columns[-1]).sample(frac=1, random_state=seed)
        if len(frame) < 20:
            raise InputError(f"{name} needs at least 20 rows with a target")
        columns = [column for _, column in frame.items()]
        target = _scale_target(columns.pop().to_numpy(np.float64))
        categorical = [i for i, column in enumerate(columns) if column.dtype.kind not in "iuf"]
        for i in categorical:  # as categories, numbers such as 1,5 would change the task unseen
            if columns[i].astype(str).str.fullmatch(r"\s*[-+]?\d[\d.,\s]*").mean() > 0.5:
                raise InputError(
                    f"column {columns[i].name!r} of {name} has numbers that do not read as such; "
                    "write them as 1234.5, and a missing one as ?"
                )
        if frame.isin([np.inf, -np.inf]).to_numpy().any():
            raise InputError(f"{name} has an infinite value")
        filled = [
            pd.factorize(column, use_na_sentinel=False)[0]
            if i in categorical
            else column.fillna(column.median()).fillna(0)
            for i, column in enumerate(columns)
        ]
        return cls(name, np.column_stack(filled).astype(np.float64), categorical, target, seed)

    @cached_property
    def task(self) -> RegressionTask:
        """One ±1 feature per category or quartile, and just one for a column of two."""
        blocks = []
        for i, column in enumerate(self.rows.T):
            if i not in self.categorical and len(np.unique(column)) > 4:
                column = np.searchsorted(np.quantile(column, [0.25, 0.5, 0.75]), column)
            levels = np.unique(column)
            blocks.append(column[:, None] == (levels if len(levels) > 2 else levels[1:]))
        return RegressionTask(
            self.name, 2.0 * np.hstack(blocks).astype(np.float64) - 1.0, self.target, self.seed
        )


def load_tables(session: BenchmarkSession) -> list[RegressionTable]:
    frames = {"diabetes": datasets.load_diabetes(as_frame=True).frame}
    if not session.quick:  # these two are regressions on their last measurement
        frames["wine"] = datasets.load_wine(as_frame=True).data
        frames["cancer"] = datasets.load_breast_cancer(as_frame=True).data
    if session.data is not None:
        directory = (
            session.data / "regression" if (session.data / "regression").is_dir() else session.data
        )
        paths = sorted(directory.glob("*.csv"), key=lambda path: path.stat().st_size)
        if not paths:
            raise InputError(f"there is no CSV file in {directory}")
        frames |= {path.stem: _read_csv(path) for path in paths[: 2 if session.quick else None]}
    return [RegressionTable.from_frame(name, frame, session.seed) for name, frame in frames.items()]


def make_synthetic_task(d: int, seed: int) -> RegressionTask:
    """Return a task in which every feature matters, with interactions."""
    rng = np.random.default_rng([seed, d])
    points = rng.choice(np.array([-1.0, 1.0], np.float64), (1500, d))
    target = np.maximum(points @ rng.normal(size=(d, 16)), 0) @ rng.normal(size=16)
    return RegressionTask(f"d={d}", points, _scale_target(target), seed)


def make_network(seed: int) -> Any:
    return MLPRegressor(hidden_layer_sizes=(64,), max_iter=100, random_state=seed)


def fit_quietly(model: Any, rows: Floats, target: Floats) -> Any:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(rows, target)


def _scale_target(target: Floats) -> Floats:
    return 2 * (target - float(target.min())) / (float(np.ptp(target)) or 1.0) - 1


def _read_csv(path: Path) -> pd.DataFrame:
    """Read a UTF-8 table with commas or semicolons, in which `?` is a missing value."""
    try:
        header = path.read_text(encoding="utf-8-sig").partition("\n")[0]
        separator = max(",;", key=header.count)
        return pd.read_csv(path, sep=separator, na_values="?", encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as a UTF-8 table: {error}") from error
