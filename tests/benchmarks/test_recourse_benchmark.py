from sufficit.benchmarks.registry import run_benchmark
from sufficit.benchmarks.runner import BenchmarkSession
from sufficit.benchmarks.suites import recourse


def test_reason_codes_equal_the_baseline_and_every_job_is_decided(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(recourse, "_TRAINING_ROW_COUNT", 300)
    peers = {"ocean": str(tmp_path / "no-python")}
    run_benchmark("recourse", session := BenchmarkSession(quick=True, peers=peers, time_limit=30))
    statuses = {record["status"] for record in session.records if record["tool"] != "OCEAN"}
    assert not statuses & {"timeout", "missing"} and len({r["job"] for r in session.records}) == 6
    tools = "rank_features", "batched predict"
    actual, expected = (session.get_measurements("rank", tool).values() for tool in tools)
    assert [list(r["answer"]) for r in actual] == [r["answer"] for r in expected] != []
