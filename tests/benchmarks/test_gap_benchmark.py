import csv
import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import sufficit as sf
from sufficit.benchmarks.registry import run_benchmark
from sufficit.benchmarks.runner import BenchmarkSession
from sufficit.benchmarks.suites import depth, gap
from sufficit.benchmarks.suites.gap import export, instances, table
from sufficit.benchmarks.suites.gap.scaling import (
    GrowthFit,
    ScalingCase,
    ScalingSeries,
    export_and_check_runs,
    run_series,
)


def truncate_series(monkeypatch, module, steps):
    """Keep the first steps of each series, which are solved long before the time limit."""
    original = module.list_series

    def list_series(quick):
        return [
            replace(series, steps=series.steps[:steps], solvers=series.solvers[:2])
            for series in original(quick)
        ]

    monkeypatch.setattr(module, "list_series", list_series)


def read_runs(directory):
    with (directory / "runs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_every_cell_is_measured_and_drawn(monkeypatch, tmp_path, capsys):
    truncate_series(monkeypatch, gap, 1)
    run_benchmark("gap", BenchmarkSession(quick=True, time_limit=60, output=tmp_path))
    runs = read_runs(tmp_path)
    assert not {"timeout", "error", "unsupported"} & {run["status"] for run in runs}
    assert all(run["seed"] == "0" and run["machine"] and run["numpy"] for run in runs)
    jobs = {run["job"] for run in runs}
    for query in table.CLASSES:
        for model in table.MODELS:
            cell_jobs = {
                job for job in jobs if job.startswith(table.format_cell_name(query, model))
            }
            assert (
                len(cell_jobs) > 1
                and f"{table.format_cell_name(query, model)}: trained" in cell_jobs
            )
    assert {path.stem for path in tmp_path.glob("*.png")} == {"gap", "cactus", "knapsack"}
    assert "All answers agree" in capsys.readouterr().out


@pytest.mark.skipif(not (shutil.which("clasp") and shutil.which("depqbf")), reason="needs solvers")
def test_exported_families_have_the_answers_that_programs_find(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "_QUICK_STEP_COUNT", 1)
    only = ("vertex cover", "MSR on MLPs", ": hitting set", "tautology", "parities")
    run_benchmark("gap", BenchmarkSession(quick=True, time_limit=60, only=only, export=tmp_path))
    with (tmp_path / "answers.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["file"].split(".")[1] for row in rows} == {"wcnf", "opb", "cnf", "qdimacs"}
    for row in rows:
        if row["file"].endswith(".qdimacs"):
            command, expected = ["depqbf"], {"TRUE": "\nSAT\n", "FALSE": "UNSAT"}[row["answer"]]
        elif row["family"].startswith("CC"):
            command, expected = ["clasp", "-q", "0"], f"Models         : {row['answer']}\n"
        else:
            command, expected = ["clasp"], f" {row['answer']}\n{'s OPT' * row['answer'].isdigit()}"
        process = subprocess.run(
            [*command, tmp_path / row["file"]], capture_output=True, text=True, check=False
        )
        lines = [
            line for line in process.stdout.splitlines() if not line.startswith(("v ", "c Answer"))
        ]
        assert expected in "\n".join(["", *lines, ""]), row


def test_no_growth_is_fitted_to_few_points():
    records = [{"size": n, "seconds": float(n), "status": "optimal"} for n in (1, 2, 4, 8)]
    assert GrowthFit.from_records(records[:3], "power") is None
    assert GrowthFit.from_records(records, "power").slope == pytest.approx(1)


def test_depth_resumes_and_takes_another_solver(monkeypatch, tmp_path):
    truncate_series(monkeypatch, depth, 3)
    options = {"time_limit": 60, "output": tmp_path, "only": ("planted",)}
    run_benchmark("depth", BenchmarkSession(**options))
    log = tmp_path / "runs.jsonl"
    first = log.read_text().splitlines(keepends=True)
    log.write_text("".join(first)[:-20])  # as an interruption leaves it
    run_benchmark("depth", BenchmarkSession(**options, solvers=("sat:glucose4",)))
    second = log.read_text().splitlines(keepends=True)
    assert second[:5] == first[:5] and len(second) == 9
    added = [run for run in map(json.loads, second) if run["tool"] == "sat:glucose4"]
    assert [run["answer"] for run in added] == [1, 3, 5]
    assert (tmp_path / "depth.png").exists()


def test_dimacs_files_are_solved_by_reduction(tmp_path, capsys):
    (tmp_path / "PATH.COL").write_text("p edge 3 2\ne 1 2\ne 2 3\n")
    (tmp_path / "two.cnf").write_text("p cnf 3 2\n1 -2 0\n2 3 0\n%\n0\n")
    (tmp_path / "answers.csv").write_text("file,answer\nPATH.COL,1\ntwo.cnf,4\n")
    options = {"data": tmp_path, "output": tmp_path, "only": ("public",)}
    run_benchmark("gap", BenchmarkSession(**options))
    assert [run["answer"] for run in read_runs(tmp_path)] == ["1", "1", "4"]
    assert "a ratio of" in capsys.readouterr().out
    (tmp_path / "answers.csv").write_text("PATH.COL,2\n")
    with pytest.raises(sf.SolverError, match="answers differ"):
        run_benchmark("gap", BenchmarkSession(**options))


def test_series_stops_at_the_first_timeout(tmp_path):
    session = BenchmarkSession(output=tmp_path)
    run_series(
        session,
        [ScalingSeries("MCR", "cover", [180, 190], instances.make_vertex_cover, "exponential")],
        time_limit=0,
    )
    assert [(run["size"], run["status"]) for run in session.records] == [(180, "timeout")]


def test_counting_solver_is_unsupported_for_other_queries():
    assert instances.make_vertex_cover(20, 0).time_query("sample", 60)["status"] == "unsupported"


def test_an_answer_other_than_the_planted_one_is_an_error(tmp_path):
    def make(step, seed):
        return ScalingCase(sf.Perceptron([1, 1], -2), "minimum_change", ([0, 0],), known=1)

    run_series(
        session := BenchmarkSession(output=tmp_path),
        [ScalingSeries("MCR", "and", [2], make, "none")],
        time_limit=60,
    )
    with pytest.raises(sf.SolverError, match="answers differ"):
        export_and_check_runs(session)


def test_fits_recover_the_growth_and_ignore_timeouts():
    def records(seconds):
        solved = [{"size": n, "seconds": seconds(n), "status": "optimal"} for n in (10, 20, 30, 40)]
        return [*solved, {"size": 50, "seconds": 1, "status": "timeout"}]

    assert str(GrowthFit.from_records(records(lambda n: n**1.5), "polynomial")) == "exponent 1.50"
    assert (
        str(GrowthFit.from_records(records(lambda n: 2 ** (n / 4)), "exponential"))
        == "doubles every 4"
    )
    assert GrowthFit.from_records(records(float)[2:], "power") is None


@pytest.mark.parametrize("seed", range(3))
def test_the_three_forms_are_one_function(seed):
    models = [instances.make_threshold_function("CC", kind, 6, seed).model for kind in table.MODELS]
    assert all(len({model.predict(x) for model in models}) == 1 for x in np.ndindex((2,) * 6))


@pytest.mark.parametrize("name", ["gap", "depth"])
def test_bad_options(tmp_path, name):
    with pytest.raises(sf.InputError, match="--only"):
        run_benchmark(name, BenchmarkSession(output=tmp_path, only=("nothing",)))
    with pytest.raises(sf.InputError, match="nobody"):
        run_benchmark(name, BenchmarkSession(output=tmp_path, solvers=("nobody",)))
