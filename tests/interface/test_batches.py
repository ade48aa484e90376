import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from helpers.faulty_explainer import FaultyExplainer
from helpers.loans import fit_loan_model, fit_pipeline, make_loan_data
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.interface.batch import output as output_module

ROWS = np.column_stack([np.arange(12), np.arange(12) % 2])
PROGRAM = [sys.executable, "-m", "sufficit"]


def assert_equals_single_rows(frame, explainer, table, method="minimum_change", **options):
    assert frame.index.equals(table.index)
    for position in reversed(range(len(table))):
        single = getattr(explainer, method)(table.iloc[position], **options).to_dict()
        assert frame.text.iloc[position] == single["text"]
        assert frame.status.iloc[position] == single["status"]


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("minimum_change", {"frozen": ["age"]}),
        ("minimum_reason", {}),
        ("minimal_reason", {}),
        ("check_reason", {"features": ["age", "debt"]}),
        ("has_change", {"k": 1}),
        ("rank_features", {"k": 2}),
        ("check_robust", {"radius": 0.1}),
    ],
)
def test_a_batch_equals_single_rows(query, options):
    table, labels = make_loan_data()
    explainer = sf.Explainer(fit_loan_model(), table, time_limit=6000)  # no widening is cut short
    rows = table.assign(approved=labels).iloc[[5, 3, 3, 40], ::-1]
    frame = explainer.explain_all(rows, query, **options)
    assert_equals_single_rows(frame, explainer, rows, query, **options)


def test_sparse_explanations_equal_single_rows():
    table, options = make_loan_data()[0], {"k": 2, "samples": 100}
    frame = sf.Explainer(fit_loan_model(), table).explain_all(table[:2], "sparse", **options)
    for position in range(2):
        expected = sf.sparse_explanation(fit_loan_model(), table.iloc[position], table, **options)
        assert frame.terms[position] == expected.to_brief_dict()["terms"]


def test_two_jobs_equal_single_rows():
    table, labels = make_loan_data()
    model = fit_pipeline(DecisionTreeClassifier(random_state=0), table, labels)
    explainer = sf.Explainer(model, table)
    frame = explainer.explain_all(table, "change", n_jobs=2)
    assert_equals_single_rows(frame, explainer, table)


def test_dask(cli, files):
    table = make_loan_data()[0]
    explainer = sf.Explainer(fit_loan_model(), table)
    line = "change model.skops --data loans.csv --rows 0-9 --json"
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        address = cluster.scheduler_address
        frame = explainer.explain_all(table[:10], "change", scheduler=address)
        result = cli(f"{line} --scheduler {address}")
        assert 0 < cluster.scheduler.n_tasks <= 20
        (files / "kill once 3").touch()
        survived = FaultyExplainer(files, 12).explain_all(ROWS, scheduler=address)
    assert survived.status.tolist() == ["optimal"] * 12 and not (files / "kill once 3").exists()
    assert_equals_single_rows(frame, explainer, table[:10])
    assert result.records == cli(line).records, result.err


def test_result_frame_has_typed_columns():
    explainer = sf.Explainer(sf.Perceptron([1, 1], -2))
    frame = explainer.explain_all([[0, 0], [1, 7], [1, 1]], explainer.minimum_change)
    assert frame.status.tolist() == ["optimal", "error", "optimal"]
    assert frame["size"].tolist() == [2, pd.NA, 1] and frame.label.tolist() == [0, None, 1]
    assert frame.features[0] == (0, 1) and frame.instance[0] == [1, 1] and "7" in frame.error[1]
    assert explainer.explain_all(pd.DataFrame(columns=[0, 1])).empty


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"query": "count"}, "unknown query"),
        ({"query": "check"}, "features"),
        ({"frozen": [9]}, "9"),
        ({"solver": "nope"}, "nope"),
        ({"time_limit": -1}, "time_limit"),
        ({"n_jobs": 0}, "jobs"),
    ],
)
def test_bad_options_raise(options, cause):
    with pytest.raises(sf.InputError, match=cause):
        sf.Explainer(sf.Perceptron([1, 1], -2)).explain_all([[0, 0]], **options)


def test_a_rerun_answers_only_the_remaining_rows(tmp_path):
    explainer, output = FaultyExplainer(tmp_path, 12), tmp_path / "out.csv"
    output.write_text("original")
    (tmp_path / "interrupt 5").touch()
    with pytest.raises(KeyboardInterrupt):
        explainer.explain_all(ROWS, output=output)
    assert output.read_text() == "original" and explainer.pop_queried_rows() == [0, 1, 2, 3, 4, 5]
    (tmp_path / "interrupt 5").rename(tmp_path / "crash 7")
    with (tmp_path / "out.csv.partial.jsonl").open("a") as checkpoint:
        checkpoint.write('{"key": "cut sh')
    frame = explainer.explain_all(ROWS, output=output)
    assert explainer.pop_queried_rows() == list(range(5, 12)) and "crashed" in frame.error[7]
    (tmp_path / "crash 7").unlink()
    explainer.explain_all(ROWS, output=output)
    assert explainer.pop_queried_rows() == [7] and list(tmp_path.iterdir()) == [output]
    assert pd.read_csv(output).status.tolist() == ["optimal"] * 12


def test_a_rerun_of_another_query_reuses_nothing(tmp_path):
    explainer, output = FaultyExplainer(tmp_path, 12), tmp_path / "out.jsonl"
    (tmp_path / "crash 11").touch()
    explainer.explain_all(ROWS, output=output)
    for other, rows, options in [
        (explainer, ROWS, {"frozen": [1]}),
        (explainer, ROWS ^ [0, 1], {}),
        (FaultyExplainer(tmp_path, 13), ROWS, {}),
    ]:
        explainer.pop_queried_rows()
        other.explain_all(rows, output=output, **options)
        assert len((tmp_path / "log").read_text().split()) == 12


def test_a_slow_row_or_a_killed_worker_loses_nothing_else(tmp_path):
    for fault in ("wait 0", "kill once 6", "kill 11"):
        (tmp_path / fault).touch()
    frame = FaultyExplainer(tmp_path, 12).explain_all(ROWS, n_jobs=2)
    assert frame.status.tolist() == ["optimal"] * 11 + ["error"]
    assert frame.label[:11].tolist() == (ROWS[:11] @ [1, -9] >= 2).tolist()
    assert "worker died" in frame.error[11]


@pytest.fixture
def long_run(files):
    (files / "long.csv").write_text("a,b,c,d\n" + "1,0,1,0\n0,1,0,1\n" * 400)
    (files / "out.csv").write_text("original")
    return "change bits.json --data long.csv --json --output out.csv"


@pytest.mark.parametrize(("stop", "jobs"), [(signal.SIGINT, 2), (signal.SIGKILL, 2)])
def test_the_command_resumes(cli, files, long_run, stop, jobs):
    command = [*PROGRAM, *long_run.split(), f"--jobs={jobs}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = json.loads(process.stdout.readline())  # it cannot end while the pipe is full
        workers = psutil.Process(process.pid).children()
        process.send_signal(stop)
        errors = process.communicate()[1].decode()
    assert (files / "out.csv").read_text() == "original" and "Traceback" not in errors
    assert not [w for w in psutil.wait_procs(workers, 3)[1] if w.status() != psutil.STATUS_ZOMBIE]
    assert stop == signal.SIGKILL or (process.returncode == 130 and "rerun" in errors)
    result = cli(long_run)
    assert json.loads(result.out.partition("\n")[0]) == first and "reused" in result.err
    assert pd.read_csv("out.csv").row.tolist() == list(range(800))


def test_a_full_disk(cli, files, long_run):
    result = subprocess.run(
        [*PROGRAM, *long_run.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2 and "cannot write out.csv" in result.stderr
    assert (files / "out.csv").read_text() == "original"
    assert f"{len(result.stdout.splitlines())} reused" in cli(long_run).err


@pytest.mark.parametrize(
    "query", ["change", "reason", "check --features age", "sparse -k 2", "rank"]
)
def test_every_output_format_has_the_same_rows(cli, files, query):
    readers = {
        "csv": pd.read_csv,
        "tsv": lambda name: pd.read_csv(name, sep="\t"),
        "xlsx": pd.read_excel,
        "parquet": pd.read_parquet,
    }
    line = f"{query} model.skops --data loans.csv --rows 1-2 --time-limit 6000"
    statuses, texts = [record["status"] for record in cli(f"{line} --json").records], set()
    for suffix, read in readers.items():
        assert cli(f"{line} --output out.{suffix}").out == ""
        frame = read(f"out.{suffix}")
        assert frame.row.tolist() == [1, 2] and frame.status.tolist() == statuses
        texts.add(tuple(frame.explanation))
    assert len(texts) == 1


def test_a_run_on_fewer_rows_keeps_the_others_for_a_rerun(tmp_path):
    explainer, output = FaultyExplainer(tmp_path, 12), tmp_path / "out.csv"
    (tmp_path / "interrupt 5").touch()
    with pytest.raises(KeyboardInterrupt):
        explainer.explain_all(ROWS, output=output)
    (tmp_path / "interrupt 5").unlink()
    explainer.explain_all(ROWS[:1], output=output)
    explainer.pop_queried_rows()
    explainer.explain_all(ROWS, output=output)
    assert explainer.pop_queried_rows() == list(range(5, 12)) and list(tmp_path.iterdir()) == [
        output
    ]


@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS[:1], {"time_limit": 30}), (ROWS ^ [0, 1], {}), (ROWS, {"frozen": [1]})],
)
def test_another_run_to_the_same_output_keeps_the_finished_rows(tmp_path, capsys, rows, options):
    explainer, output = FaultyExplainer(tmp_path, 12), tmp_path / "out.csv"
    (tmp_path / "interrupt 5").touch()
    with pytest.raises(KeyboardInterrupt):
        explainer.explain_all(ROWS, output=output)
    (tmp_path / "interrupt 5").unlink()
    explainer.explain_all(rows, output=output, **options)
    assert "keeps 5 rows of an unfinished run" in capsys.readouterr().err
    explainer.pop_queried_rows()
    explainer.explain_all(ROWS, output=output)
    assert explainer.pop_queried_rows() == list(range(5, 12))
    assert bool(list(tmp_path.glob("*.partial.jsonl"))) == (not options)


def test_excel_output_continues_long_text_in_further_columns(tmp_path):
    names = [f"feature number {i} 💶" for i in range(1500)]
    table = pd.DataFrame(np.eye(2, 1500, dtype=int), columns=names)
    explainer = sf.Explainer(sf.Perceptron([1] * 1500, -2), table)
    expected = explainer.explain_all(table, output=tmp_path / "out.xlsx").instance.tolist()
    parts = pd.read_excel(tmp_path / "out.xlsx").filter(regex=r"^instance(_\d+)?$")
    assert [json.loads("".join(row)) for row in parts.to_numpy()] == expected
    assert all(len(part.encode("utf-16-le")) <= 2 * 32_767 for part in parts.to_numpy().ravel())


def test_excel_output_continues_on_further_sheets(tmp_path, monkeypatch):
    explainer = sf.Explainer(sf.Perceptron([1, 1], -2))
    explainer.explain_all([[0, 0], [0, 1]], output=tmp_path / "whole.xlsx")
    monkeypatch.setattr(output_module, "_EXCEL_MAX_COLUMNS", 8)
    explainer.explain_all([[0, 0], [0, 1]], output=tmp_path / "split.xlsx")
    sheets = pd.read_excel(tmp_path / "split.xlsx", sheet_name=None, index_col="row").values()
    joined = pd.concat(sheets, axis=1).drop(columns="seconds")
    expected = pd.read_excel(tmp_path / "whole.xlsx", index_col="row").drop(columns="seconds")
    assert len(sheets) > 1 and joined.equals(expected)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_lost_scheduler_is_reported_and_finished_rows_are_kept(tmp_path):
    explainer, output = FaultyExplainer(tmp_path, 12), tmp_path / "out.csv"
    (tmp_path / "block 5").touch()
    with ExitStack() as stack:

        def start_dask(role, flag):
            command = [sys.executable, "-m", "dask", role, flag, "--host=127.0.0.1"]
            command += [
                "--no-dashboard",
                "--dashboard-address=127.0.0.1:0",
                "--scheduler-file=s.json",
            ]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=environment))
            stack.callback(process.kill)
            return process

        def kill_scheduler():
            wait_until((tmp_path / "blocked").exists)
            wait_until((tmp_path / "out.csv.partial.jsonl").read_text)
            scheduler.kill()

        scheduler = start_dask("scheduler", "--port=0")
        start_dask("worker", "--no-nanny")
        wait_until((tmp_path / "s.json").exists)
        client = Client(scheduler_file=tmp_path / "s.json", timeout=1, set_as_default=False)
        stack.callback(client.close)
        threading.Thread(target=kill_scheduler, daemon=True).start()
        with pytest.raises(sf.SolverError, match="lost the connection to the Dask scheduler"):
            explainer.explain_all(ROWS, scheduler=client, output=output)
    assert (tmp_path / "out.csv.partial.jsonl").read_text()


def test_a_table_of_invalid_rows_gets_error_records():
    frame = sf.Explainer(sf.Perceptron([1, 1], -2)).explain_all([[7, 0]] * 12)
    assert frame.status.tolist() == ["error"] * 12


def test_kept_columns_and_class_filter(tmp_path):
    table = (
        make_loan_data()[0]
        .assign(id=[f"{i:03}" for i in range(60)], status="open")
        .rename(lambda i: -i)
    )
    explainer = sf.Explainer(fit_loan_model(), table)
    declined = table[fit_loan_model().predict(table) == "no"]
    options = {"keep_columns": ["id", "status"], "only_class": "no", "report": tmp_path / "r.html"}
    for suffix in ("jsonl", "csv", "parquet", "xlsx"):
        frame = explainer.explain_all(table, output=tmp_path / f"out.{suffix}", **options)
    assert frame.index.equals(declined.index) and set(frame.label) == {"no"}
    for actual in [
        frame,
        pd.read_json(tmp_path / "out.jsonl", lines=True, dtype={"id": str}),
        pd.read_csv(tmp_path / "out.csv", dtype={"id": str}),
        pd.read_parquet(tmp_path / "out.parquet"),
        pd.read_excel(tmp_path / "out.xlsx", dtype={"id": str}),
    ]:
        assert actual.id.tolist() == declined.id.tolist()
        assert set(actual.input_status) == {"open"} and set(actual.status) == {"optimal"}
    assert f"id {declined.id.iloc[-1]}" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_old_and_new_columns_give_rows_of_the_other_class(tmp_path, suffix):
    table, path = make_loan_data()[0], tmp_path / f"out.{suffix}"
    sf.Explainer(fit_loan_model(), table).explain_all(table, output=path)
    text_options = {"keep_default_na": False, "na_values": [""], "dtype": {"housing_new": str}}
    read = {"csv": pd.read_csv, "xlsx": pd.read_excel}.get(suffix)
    sheet, changed = read(path, **text_options) if read else pd.read_parquet(path), table.copy()
    for name in (name for name in table if f"{name}_new" in sheet):
        mask = sheet[f"{name}_new"].notna()
        assert (
            name == "housing" or sheet[f"{name}_old"][mask].tolist() == table[name][mask].tolist()
        )
        changed[name] = sheet[f"{name}_new"].where(mask, table[name])
    assert (fit_loan_model().predict(changed) != fit_loan_model().predict(table)).all()


def test_alternatives_are_the_cheapest_minimal_changes():
    model, rows = sf.Perceptron([3, 2, 1, 1], -3), list(itertools.product([0, 1], repeat=4))
    frame = sf.Explainer(model).explain_all(rows, alternatives=2)
    for number, row in enumerate(rows):
        flips = [
            {feature for feature in range(4) if other[feature] != row[feature]}
            for other in rows
            if model.predict(other) != model.predict(row)
        ]
        minimal = [flip for flip in flips if not any(other < flip for other in flips)]
        actual = frame.loc[[number]]
        assert actual["size"].tolist() == sorted(map(len, minimal))[:2]
        assert actual.alternative.tolist() == [1, 2][: len(minimal)] and actual.features.is_unique
        assert all(set(features) in minimal for features in actual.features)


def test_the_report_lists_the_rows_without_recourse(tmp_path):
    table = pd.DataFrame({"a": [0, 1, 0], "b": [0, 0, 0], "id": ["<Ann>", "Bo", "Cy"]})
    explainer = sf.Explainer(sf.Perceptron([1, 1], -2), table[["a", "b"]])
    explainer.explain_all(table, frozen=["a"], keep_columns="id", report=tmp_path / "r.html")
    section = (tmp_path / "r.html").read_text().partition("No recourse")[2].partition("<h2>")[0]
    assert "2 of 3" in section and "&lt;Ann&gt;" in section and "Cy" in section
    assert "Bo" not in section


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_arrow_tables_give_the_results_of_pandas(library):
    table = make_loan_data()[0].assign(id=[f"A{number}" for number in range(60)])
    module = pytest.importorskip(library)
    native = module.from_pandas(table) if library == "polars" else module.table(table)
    options = {"keep_columns": ["id"], "only_class": "no", "reason_codes": 2, "progress": False}
    actual, expected = (
        sf.Explainer(fit_loan_model(), data)
        .explain_all(data[:8], **options)
        .drop(columns="seconds")
        for data in (native, table)
    )
    assert len(expected) > 0
    pd.testing.assert_frame_equal(actual, expected)
