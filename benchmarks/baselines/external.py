"""Run baselines that need a Python environment of their own, each in a subprocess."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ...runtime.json_lines import JsonLinesLog
from ..runner import BenchmarkSession, Measurement

_TABLE_SETUP_SECONDS = 180
_VERIFIER_GRACE_SECONDS = 10
"""Verifiers overrun their time limit, and are killed this long after it. α,β-CROWN also
takes long to start."""


class ScriptResult(NamedTuple):
    records: list[Measurement]
    last_error_line: str
    timed_out: bool = False


def run_script(
    python: str,
    script: str,
    task: str,
    job: Any,
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> ScriptResult:
    """Run `python SCRIPT TASK JOB.pickle RESULTS.jsonl`, and return the lines that it wrote."""
    with TemporaryDirectory() as directory:
        job_path, results_path = Path(directory, "job.pickle"), Path(directory, "results.jsonl")
        job_path.write_bytes(pickle.dumps(job))
        arguments = Path(__file__).with_name(script), task, job_path, results_path
        with Path(directory, "stderr").open("w+", errors="replace") as stderr:
            try:
                process = subprocess.Popen(
                    [python, "-P", *map(str, arguments)],
                    env={**os.environ, **(environment or {})},
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise ImportError(f"cannot run {python}: {error.strerror}") from error
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
                timed_out = process.returncode is None
            finally:
                with suppress(ProcessLookupError):  # the process group includes its workers
                    os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                process.wait()
            stderr.seek(0)
            last_error_line = stderr.read().strip().rpartition("\n")[2]
        with closing(JsonLinesLog(results_path)) as log:
            return ScriptResult(
                [record for _, record in log.scan_records()], last_error_line, timed_out
            )


def run_verifier(
    session: BenchmarkSession, tool: str, task: str, time_limit: float, **arguments: Any
) -> Measurement:
    """Run `task` of `verifier_script.py` on all cores. An undecided run counts as `time_limit`."""
    is_checkout = tool in ("nnenum", "abcrown")
    python = session.peers.get(f"{tool}-python" if is_checkout else tool, sys.executable)
    thread_count = str(os.process_cpu_count() if tool == "abcrown" else 1)  # the others fork
    environment = {"OPENBLAS_NUM_THREADS": thread_count, "OMP_NUM_THREADS": thread_count}
    if tool == "nnenum" and tool in session.peers:
        environment["PYTHONPATH"] = str(Path(session.peers[tool], "src").resolve())
    job = arguments | {"limit": time_limit, "cores": os.process_cpu_count()}
    timeout = time_limit + _VERIFIER_GRACE_SECONDS * (4 if tool == "abcrown" else 1)
    result = run_script(python, "verifier_script.py", task, job, timeout, environment)
    record: Measurement = result.records[-1] if result.records else {"note": result.last_error_line}
    if record.get("status") == "missing":
        raise ImportError(record["note"])
    if record.get("status") == "solved" and record["seconds"] <= time_limit:
        return record
    status = (
        "timeout" if result.timed_out or record.get("seconds", 0) >= 0.9 * time_limit else "error"
    )
    return record | {"status": status, "answer": None, "seconds": time_limit}


def make_table_baseline(
    session: BenchmarkSession, tool: str, time_limit: float, **job: Any
) -> Callable[[int], Measurement]:
    """Return a function from a row index to its measurement. The first call runs `job["rows"]`."""
    pythons = {name.lower(): path for name, path in session.peers.items()}
    python = pythons.get(tool.partition(",")[0].lower(), sys.executable)

    @cache
    def run_all_rows() -> ScriptResult:
        timeout = _TABLE_SETUP_SECONDS + 2 * len(job["rows"]) * time_limit
        result = run_script(
            python, "table_script.py", tool, job | {"time_limit": time_limit}, timeout
        )
        if len(result.records) < len(job["rows"]):
            print(f"{tool} is missing or failed: {result.last_error_line}", file=sys.stderr)
        return result

    def get_measurement(row: int) -> Measurement:
        records, note, _ = run_all_rows()
        return records[row] if row < len(records) else {"status": "missing", "note": note}

    return get_measurement
