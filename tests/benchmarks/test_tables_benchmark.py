import numpy as np
import pandas as pd
import pytest

import sufficit as sf
from sufficit.benchmarks.registry import run_benchmark
from sufficit.benchmarks.runner import BenchmarkSession


@pytest.fixture
def directory(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "housing": rng.choice(["own", "rent", "free"], 120),
            "age": rng.integers(18, 70, 120),
            "phone": rng.choice(["no", "yes"], 120),
        }
    )
    frame["class"] = (frame["age"] > 40) | (frame["housing"] == "own")
    frame.to_csv(tmp_path / "german_credit.csv", index=False)
    return tmp_path


def test_answers_are_checked_and_an_absent_peer_is_missing(directory):
    peers = dict.fromkeys(["ocean", "dice", "pyxai"], str(directory / "no-python"))
    session = BenchmarkSession(quick=True, data=directory, peers=peers, only=("forest",))
    run_benchmark("tables", session)
    actual = [record for record in session.records if record["tool"] == "auto"]
    assert len(actual) == 4 and all(record["refuted"] is False for record in actual)
    assert {r["status"] for r in session.records if r["tool"] != "auto"} == {"missing"}


def test_gurobi_finds_the_same_sizes(directory):
    pytest.importorskip("gurobipy")
    session = BenchmarkSession(quick=True, data=directory, only=("MLP",))
    run_benchmark("tables", session)
    actual, expected = (
        session.get_measurements("change, MLP", tool).values() for tool in ("auto", "Gurobi")
    )
    assert [r["answer"] for r in actual] == [r["answer"] for r in expected] != []


def test_decision_rules_are_timed_against_the_plain_classifier(directory):
    session = BenchmarkSession(quick=True, data=directory, only=("decision rules",))
    run_benchmark("tables", session)
    assert len({record["tool"] for record in session.records}) == 6
    assert {record["status"] for record in session.records} <= {"optimal", "impossible"}


def test_data_directory_is_required(tmp_path):
    with pytest.raises(sf.SufficitError, match="--data"):
        run_benchmark("tables", BenchmarkSession(data=tmp_path))
