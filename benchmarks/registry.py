"""The benchmarks that `sufficit bench` knows."""

from importlib import import_module

from ..errors import InputError
from .runner import BenchmarkSession

BENCHMARKS = {
    "all": "every query on many kinds of model, with every solver and interface",
    "change": "minimum changes on trained networks",
    "reason": "minimal and minimum reasons on trained networks",
    "direct": "the polynomial algorithms on large diagrams and perceptrons",
    "count": "exact and approximate counts",
    "fidelity": "sparse linear explanations",
    "gap": "the complexity table, measured",
    "depth": "minimum change against depth and size of the change",
    "tables": "pipelines, forests and boosted trees on mixed tables",
    "recourse": "constrained changes, distances, reason codes and probable reasons",
    "batch": "what batches and the command line add to the queries",
    "verify": "VNN-LIB properties",
}
"""Each names a module or package in `suites`, which has a function `run_suite(session)`."""


def run_benchmark(name: str, session: BenchmarkSession) -> None:
    if name not in BENCHMARKS:
        raise InputError(f"unknown benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    import_module(f".suites.{name}", __package__).run_suite(session)
