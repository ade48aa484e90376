from sufficit.benchmarks.registry import run_benchmark
from sufficit.benchmarks.runner import BenchmarkSession


def test_start_up_is_measured():
    run_benchmark("batch", session := BenchmarkSession(quick=True, only=("start",)))
    assert [record["tool"] for record in session.records] == ["command", "import", "command"]
    assert all(record["seconds"] > 0 for record in session.records)
