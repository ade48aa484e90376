"""Time calls, log each measurement for resuming, and compute speed-ups."""

import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..runtime.clock import Deadline
from ..runtime.json_lines import JsonLinesLog

type Measurement = dict[str, Any]

_LOG_NAME = "runs.jsonl"
_LIBRARIES = "sufficit numpy numba highspy python-sat pyapproxmc scikit-learn gurobipy omlt"


@dataclass
class BenchmarkSession:
    """The options of one `sufficit bench` call, and its measurements."""

    quick: bool = False
    data: Path | None = None
    seed: int = 0
    solvers: tuple[str, ...] = ()
    """Solvers to compare, besides the benchmark's own."""
    time_limit: float | None = None
    """Replaces the benchmark's own limit per run."""
    only: tuple[str, ...] = ()
    """If given, just the jobs whose name holds one of these."""
    peers: Mapping[str, str] = field(default_factory=dict)
    """Where peers outside this environment are: the path of a Python or of a checkout."""
    output: Path | None = None
    """A directory for figures and for `runs.jsonl`, from which a later call resumes."""
    export: Path | None = None
    """For `gap`: a directory to which the instances are written, instead of being timed."""
    records: list[Measurement] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._resumed: dict[str, Measurement] = {}
        if self.output is not None:
            self.output.mkdir(parents=True, exist_ok=True)
            with closing(JsonLinesLog(self.output / _LOG_NAME)) as log:
                self._resumed = {record["key"]: record for _, record in log.scan_records()}

    def is_selected(self, job: str) -> bool:
        return not self.only or any(part in job for part in self.only)

    def get_time_limit(self, full: float, quick: float) -> float:
        return self.time_limit or (quick if self.quick else full)

    def measure(
        self, job: str, case: str, tool: str, call: Callable[[], Measurement]
    ) -> Measurement:
        """Time `call`, unless the log already has this measurement.

        `call` returns `status`, `answer` and any other fields, and may override `seconds`. If it
        raises `ImportError`, the status is `missing`.
        """
        key = json.dumps([job, case, tool, self.seed, self.quick, self.time_limit])
        if (record := self._resumed.get(key)) is None:
            _reset_peak_memory()
            timer = Deadline()
            try:
                result = call()
            except ImportError as error:
                result = {"status": "missing", "note": str(error)}
            record = {"job": job, "case": case, "tool": tool, "seconds": timer.elapsed} | result
            record |= {
                "seed": self.seed,
                "peak_mb": _read_peak_memory_mb(),
                "key": key,
                **describe_environment(),
            }
            if self.output is not None and record["status"] != "missing":
                with closing(JsonLinesLog(self.output / _LOG_NAME)) as log:
                    log.append(record)
            progress = f"{record['status']} in {record['seconds']:.3g} s"
            print(f"{job} | {case} | {tool}: {progress}", file=sys.stderr)
        self.records.append(record)
        return record

    def get_measurements(self, job: str, tool: str) -> dict[str, Measurement]:
        """Return the measurements of `tool` in `job`, by case."""
        own_records = (r for r in self.records if r["job"] == job and r["tool"] == tool)
        return {record["case"]: record for record in own_records if record["status"] != "missing"}

    def compute_speedup(self, job: str, tool: str, peer: str, prefix: str = "") -> float | None:
        """Return the geometric mean of `peer`'s time over `tool`'s, on their common cases."""
        own_records, baseline = self.get_measurements(job, tool), self.get_measurements(job, peer)
        shared = [case for case in own_records if case in baseline and case.startswith(prefix)]
        ratios = [baseline[case]["seconds"] / own_records[case]["seconds"] for case in shared]
        return geometric_mean(ratios) if ratios else None


def print_results(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print a table of results. A figure of `None` is shown as missing."""
    table = Table(*header, title=title)
    for row in rows:
        cells = (f"{c:.3g}" if isinstance(c, float) else "missing" if c is None else c for c in row)
        table.add_row(*(Text(str(cell)) for cell in cells))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


@cache
def describe_environment() -> Measurement:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        for result in metadata.distributions(name=name):
            versions[name] = result.version
    machine = f"{platform.system()} {platform.machine()}, {os.process_cpu_count()} cores"
    return {"versions": versions, "machine": machine}


def _reset_peak_memory() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _read_peak_memory_mb() -> float | None:
    """Return the peak resident set size since the last reset, or `None` outside Linux."""
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return round(int(line.split()[1]) / 1024, 1)
    return None
