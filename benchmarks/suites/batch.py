"""The time and memory overhead of batches and of the command line."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import skops.io

from ...interface.explainer import Explainer
from ...models.native.mlp import MLP
from ..datasets.synthetic import train_synthetic_model
from ..runner import BenchmarkSession, Measurement, print_results

_FEATURE_COUNT = 30
_PROGRAM = "-m", "sufficit"
_PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
"""A child inherits its parent's peak RSS, so a small intermediate process starts the command."""


def run_suite(session: BenchmarkSession) -> None:
    parts = {
        "overhead": _measure_overhead,
        "jobs": _measure_jobs,
        "memory": _measure_memory,
        "start": _measure_startup,
    }
    with TemporaryDirectory() as directory:
        for name, part in parts.items():
            if session.is_selected(name):
                part(session, Path(directory))


def _generate_rows(count: int, seed: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(seed).integers(0, 2, (count, _FEATURE_COUNT)))


def _time_python(*arguments: object, repeats: int = 1) -> Measurement:
    """Time a fresh process. Of several, the first fills the caches."""
    times = []
    for _ in range(repeats):
        start = perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)
        times.append(perf_counter() - start)
    return {"status": "done", "seconds": min(times)}


def _run_batch(explainer: Explainer, rows: pd.DataFrame, query: str, n_jobs: int) -> Measurement:
    frame = explainer.explain_all(rows, query, n_jobs, progress=False)
    return {"status": "done", "queries": float(frame["seconds"].sum())}


def _measure_overhead(session: BenchmarkSession, directory: Path) -> None:
    rows, lines = _generate_rows(100 if session.quick else 1000, session.seed), []
    rows.to_csv(table := directory / "rows.csv", index=False)
    for name in ["tree", "linear", "forest", "network"][: 1 if session.quick else None]:
        model = train_synthetic_model(name, _FEATURE_COUNT, session.seed).model
        skops.io.dump(model, path := directory / "model.skops")
        explainer = Explainer(model, rows)
        _run_batch(explainer, rows[:20], "change", 1)
        measure = partial(session.measure, "overhead", name)
        loop = measure("loop", partial(_run_loop, explainer, rows))["seconds"]
        batch = measure("batch", partial(_run_batch, explainer, rows, "change", 1))
        command = *_PROGRAM, "change", path, "--data", table, "--output", directory / "out.csv"
        single_row_seconds = measure("one row", partial(_time_python, *command, "--rows=0"))[
            "seconds"
        ]
        command_seconds = measure("command", partial(_time_python, *command))["seconds"]
        seconds = batch["seconds"]
        in_python = [name, batch["queries"], loop, seconds, seconds / loop]
        lines.append(
            [
                *in_python,
                single_row_seconds,
                command_seconds,
                command_seconds / (loop + single_row_seconds),
            ]
        )
    header = ["model", "solving s", "loop s", "batch s", "over loop", "start-up s", "command s"]
    print_results(
        f"Minimum changes for {len(rows):,} rows", [*header, "over loop + start-up"], lines
    )


def _run_loop(explainer: Explainer, rows: pd.DataFrame) -> Measurement:
    for _, row in rows.iterrows():
        explainer.minimum_change(row)
    return {"status": "done"}


def _measure_jobs(session: BenchmarkSession, _: Path) -> None:
    explainer = Explainer(train_synthetic_model("network", _FEATURE_COUNT, session.seed).model)
    rows = _generate_rows(4 if session.quick else 200, session.seed)
    explainer.minimum_reason(rows.iloc[0])
    seconds = {}
    for name, n_jobs in {"one": 1, "two": 2, "two, already started": 2}.items():
        call = partial(_run_batch, explainer, rows, "reason", n_jobs)
        seconds[name] = session.measure("jobs", "network", name, call)["seconds"]
    lines = [[name, elapsed, seconds["one"] / elapsed] for name, elapsed in seconds.items()]
    print_results(f"Minimum reasons for {len(rows)} rows", ["jobs", "seconds", "speed-up"], lines)


def _measure_memory(session: BenchmarkSession, directory: Path) -> None:
    weights = np.random.default_rng(session.seed).integers(-9, 10, (_FEATURE_COUNT, 1))
    MLP([weights], [[0]]).save(model := directory / "model.json")

    def measure_peak(count: int) -> Measurement:
        _generate_rows(count, session.seed).to_csv(table := directory / "rows.csv", index=False)
        command = *_PROGRAM, "change", model, "--data", table, "--output", directory / "out.csv"
        size = subprocess.check_output(
            [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command, "--quiet"]
        )
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return {"status": "done", "child_mb": int(size) / unit}

    counts = (100, 1000) if session.quick else (10_000, 100_000)
    runs = {
        n: session.measure("memory", f"{n} rows", "command", partial(measure_peak, n))
        for n in counts
    }
    lines = [[f"{n:,}", record["seconds"], record["child_mb"]] for n, record in runs.items()]
    print_results("The command's memory", ["rows", "seconds", "peak MB"], lines)


def _measure_startup(session: BenchmarkSession, directory: Path) -> None:
    def time_command(case: str, tool: str, *arguments: object) -> float:
        call = partial(_time_python, *arguments, repeats=1 if session.quick else 4)
        return float(session.measure("start", case, tool, call)["seconds"])

    _generate_rows(100, session.seed).to_csv(table := directory / "rows.csv", index=False)
    lines: list[list[Any]] = [
        ["--help", "", "", time_command("help", "command", *_PROGRAM, "-h"), ""]
    ]
    for path, library in _write_model_files(session, directory):
        import_seconds = time_command(path.name, "import", "-c", f"import {library}")
        single_row_seconds = time_command(
            path.name, "command", *_PROGRAM, "change", path, "--data", table, "--rows=0"
        )
        lines.append(
            [
                path.name,
                library,
                import_seconds,
                single_row_seconds,
                single_row_seconds - import_seconds,
            ]
        )
    print_results(
        "One row from the command line", ["file", "library", "import s", "total s", "more"], lines
    )


def _write_model_files(session: BenchmarkSession, directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield model files, each with the module that opens it."""
    network = train_synthetic_model("network", _FEATURE_COUNT, session.seed)
    MLP(network.model.coefs_, network.model.intercepts_).save(path := directory / "network.json")
    yield path, "numpy"
    if session.quick:
        return
    for name in ("linear", "forest", "network"):
        model = train_synthetic_model(name, _FEATURE_COUNT, session.seed).model
        skops.io.dump(model, path := directory / f"{name}.skops")
        yield path, "skops.io"
    labels = network.model.predict(network.rows)
    for library, kind in (("xgboost", "XGBClassifier"), ("lightgbm", "LGBMClassifier")):
        silent = 0 if library == "xgboost" else -1
        try:
            model = getattr(import_module(library), kind)(n_estimators=30, verbosity=silent)
        except ImportError:
            continue
        model.fit(network.rows, labels)
        path = directory / f"{library}.{'json' if library == 'xgboost' else 'txt'}"
        getattr(model, "booster_", model).save_model(path)
        yield path, library
