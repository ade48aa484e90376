import json
import shlex
import subprocess
import sys
from pathlib import Path

import highspy
import numpy as np
import onnx
import pandas as pd
import pytest
import skops.io
from helpers.loans import fit_loan_model, make_loan_data
from helpers.onnx_graphs import make_dense_model, make_vnnlib
from pysat.formula import CNF
from pysat.solvers import Solver
from sklearn.linear_model import LinearRegression, LogisticRegression

import sufficit as sf

pytestmark = pytest.mark.usefixtures("files")
LOANS, BITS = "model.skops --data loans.csv", "bits.json --data bits.csv"
COMMANDS = [
    *("demo", "change", "reason", "check", "rank", "count", "sparse", "robust", "monotone"),
    *("independent", "equivalent", "audit", "verify", "export", "solvers", "bench"),
]


@pytest.mark.parametrize(
    ("command", "method", "options"),
    [
        ("change", "minimum_change", {}),
        (
            "change --frozen debt,AGE --increase-only net_income --target YES --cost housing=3",
            "minimum_change",
            {
                "frozen": ["debt", "age"],
                "increase_only": ["net income"],
                "target": "yes",
                "costs": {"housing": 3},
            },
        ),
        (
            "change --mutable age,debt --step age=5 --max-change debt=50%,age=30 --margin 0.1",
            "minimum_change",
            {
                "mutable": ["age", "debt"],
                "steps": {"age": 5},
                "max_change": {"debt": "50%", "age": 30},
                "margin": 0.1,
            },
        ),
        ("change --objective distance", "minimum_change", {"objective": "distance"}),
        ("rank -k 2 --frozen debt", "rank_features", {"k": 2, "frozen": ["debt"]}),
        ("robust --radius age=3,debt=0.1", "check_robust", {"radius": {"age": 3, "debt": 0.1}}),
        ("reason", "minimum_reason", {}),
        ("reason --minimal", "minimal_reason", {}),
        ("check --features age,debt", "check_reason", {"features": ["age", "debt"]}),
    ],
)
def test_json_is_the_librarys_result(cli, command, method, options):
    table = make_loan_data()[0]
    rows = [row for row in range(12) if fit_loan_model().predict(table[row : row + 1]) == "no"]
    result = cli(f"{command} {LOANS} --time-limit 6000 --json --rows", ",".join(map(str, rows)))
    run_query = getattr(sf.Explainer(fit_loan_model(), table, time_limit=6000), method)
    expected = [{"row": row, **run_query(table.iloc[row], **options).to_dict()} for row in rows]
    assert result.status == 0 and len(result.records) == len(rows) > 0
    for record, expected_record in zip(result.records, expected, strict=True):
        assert record == {
            key: expected_record[key] for key in expected_record.keys() - {"seconds", "history"}
        }


def test_table_goes_to_standard_output_and_progress_to_standard_error(cli):
    result = cli(f"change {BITS} --rows 2,0-0")
    header, first, second = result.out.splitlines()
    assert header.split() == ["row", "class", "status", "size", "seconds", "explanation"]
    assert first.split()[:4] == ["0", "1", "optimal", "1"] and "a: 1 -> 0" in first
    assert second.startswith("2") and "2 of 2 rows done" in result.err


def test_check_has_no_empty_columns(cli):
    header, row = cli(f"check {BITS} --rows 0 --features a,b").out.splitlines()
    assert header.split() == ["row", "status", "seconds", "explanation"] and "holds" in row


@pytest.mark.parametrize(
    ("line", "value", "total"),
    [
        ("bits.json", 8, 16),
        ("bits.json --fix 0=1", 7, 8),
        ("bits.json --fix 0=1 --fix 1=1", 3, 4),
        ("bits.json --fix x0=1 x1=1", 3, 4),
        ("bits.json --fix 0=1,1=1", 3, 4),
        (f"{BITS} --fix A=true --target 0", 1, 8),
    ],
)
def test_count(cli, line, value, total):
    (record,) = cli(f"count {line} --json").records
    assert (record["status"], record["value"], record["total"]) == ("exact", value, total)
    assert f"Exactly {value} of {total}" in cli(f"count {line}").out


def test_sparse_takes_a_class_filter(cli):
    records = cli(f"sparse {LOANS} --rows 0-5 -k 1 --samples 50 --only-class no --json").records
    expected = np.flatnonzero(fit_loan_model().predict(make_loan_data()[0][:6]) == "no")
    assert [record["row"] for record in records] == expected.tolist() != []


def test_sparse_follows_the_threshold(cli):
    probabilities = fit_loan_model().predict_proba(make_loan_data()[0][:12])[:, 0]
    expected = np.flatnonzero(probabilities > 0.05)
    options = "--rows 0-11 -k 1 --samples 50 --threshold 0.95 --only-class no --json"
    records = cli(f"sparse {LOANS} {options}").records
    assert [record["row"] for record in records] == expected.tolist()
    assert [record["prediction"] for record in records] == pytest.approx(probabilities[expected])
    assert probabilities[expected].min() < 0.5


def test_table_of_a_regressor_shows_its_prediction(cli):
    table = pd.DataFrame({"a": range(4)})
    skops.io.dump(LinearRegression().fit(table, table.a / 3), "line.skops")
    table.to_csv("line.csv", index=False)
    lines = cli("rank line.skops --data line.csv --rows 1 --target 0.9..").out.splitlines()
    assert [line.split()[1] for line in lines] == ["prediction", "0.333333"]


def test_sparse_weights_add_up_to_the_prediction(cli):
    (record,) = cli(f"sparse {LOANS} --rows 3 -k 2 --samples 200 --json").records
    total = record["baseline"] + sum(term["weight"] for term in record["terms"])
    assert total == pytest.approx(fit_loan_model().predict_proba(make_loan_data()[0][3:4]).max())
    assert record["row"] == 3 and len(record["features"]) <= 2
    assert "baseline" in cli(f"sparse {BITS} --rows 0 -k 2 --report r.html").out


@pytest.mark.parametrize(("bound", "answer"), [(0.5, "sat"), (1.5, "unsat")])
def test_verify(cli, files, bound, answer):
    onnx.save(make_dense_model([[[1]], [[1]]], [[0], [0]]), files / "n.onnx")
    (files / "p.vnnlib").write_text(make_vnnlib([(-1, 1)], f"(>= Y_0 {bound})"))
    result = cli("verify n.onnx p.vnnlib")
    assert (result.status, result.out.split()[0]) == (0, answer)
    assert cli("verify n.onnx p.vnnlib --json").records[0]["answer"] == answer


@pytest.mark.parametrize("name", ["problem.lp", "problem.mps"])
def test_exported_optimum_is_the_minimum_change(cli, name):
    assert cli(f"export {BITS} --rows 1 --query change --output {name}").status == 0
    assert solve_exported_program(name) == cli(f"change {BITS} --rows 1 --json").records[0]["size"]


def solve_exported_program(path):
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(path)
    highs.run()
    is_optimal = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(highs.getObjectiveValue()) if is_optimal else None


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LinearRegression(), "--target 14.5.."),
        (LinearRegression(), "--target 7.5..8.5 --step a=2 --step b=2 --step c=2"),
        (LinearRegression(), "--target 7.5.. --frozen a --margin 2"),
        (LinearRegression(), "--target 8.5.. --max-change a=1,b=1"),
        (LinearRegression(), "--target 8.5.. --constraint 'delta(a)<=1'"),
        (LogisticRegression(), "--target 0"),
        (LogisticRegression(), "--target 1"),
        (LogisticRegression(), "--target 2"),
        (LogisticRegression(), "--target 2 --mutable c"),
    ],
)
def test_exported_change_has_the_target_and_the_allowed_moves(cli, model, options):
    table = pd.DataFrame(list(np.ndindex(4, 4, 4)), columns=list("abc"))
    score = table @ [3, 2, 1]
    labels = score if isinstance(model, LinearRegression) else np.digitize(score, [5.5, 12.5])
    skops.io.dump(model.fit(table, labels), "grid.skops")
    table.to_csv("grid.csv", index=False)
    arguments = ["grid.skops --data grid.csv --rows 0", *shlex.split(options)]

    def run_command(command):
        return cli(f"{command} {arguments[0]}", *arguments[1:])

    size = run_command("change --json").records[0]["size"]
    assert run_command("export --output problem.lp").status == 0
    assert solve_exported_program("problem.lp") == size
    for k in range(4):
        assert run_command(f"export -k {k} --output problem.cnf").status == 0
        with Solver(bootstrap_with=CNF(from_file="problem.cnf")) as solver:
            assert solver.solve() == (size is not None and size <= k)
            assignment = solver.get_model()
    if size is not None:
        Path("answer.txt").write_text(f"s SATISFIABLE\nv {' '.join(map(str, assignment))} 0\n")
        decoded = run_command("export -k 3 --output problem.cnf --answer answer.txt")
        assert decoded.status == 0 and "becomes" in decoded.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plausible", "--plausible cannot"),
        ("--query check --features a --frozen b", "apply to --query change"),
        ("--query check --features a --target 1", "own class"),
    ],
)
def test_export_refuses_options_that_it_cannot_write(cli, options, message):
    result = cli(f"export {BITS} --output problem.cnf {options}")
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize(("features", "solvable"), [("a,b", False), ("b", True)])
def test_exported_check(cli, features, solvable):
    cli(f"export {BITS} --rows 0 --query check --features {features} --output problem.cnf")
    with Solver(bootstrap_with=CNF(from_file="problem.cnf")) as solver:
        assert solver.solve() == solvable


def test_solvers_and_benchmarks_are_listed(cli):
    assert {"auto", "highs", "sat"} <= {r["name"] for r in cli("solvers --json").records}
    assert "highs" in cli("solvers").out and "batch" in cli("bench").out


def test_demo(cli):
    result = cli("demo")
    assert result.status == 0 and result.out.count("proved optimal") == 2


def test_timeout_has_status_3(cli):
    sf.MLP([[[1, -1], [1, -1], [-1, 2], [2, -1]], [[1], [-2]]], [[0, 1], [-1]]).save("net.json")
    result = cli("reason net.json --data bits.csv --time-limit 0 --json")
    assert result.status == 3 and "timeout" in [record["status"] for record in result.records]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("change nothing.json --data bits.csv", "cannot read nothing.json"),
        ("change bits.json --data nothing.csv", "cannot read nothing.csv"),
        ("change bits.csv --data bits.csv", "not a model file"),
        ("change model.skops --data bits.csv", "missing the column 'age'"),
        ("change bits.json", "--data"),
        (f"change {BITS} --rows 3", "no row 3"),
        (f"change {BITS} --rows 2-1", "backwards"),
        (f"change {BITS} --rows first", "0,5,10-20"),
        (f"change {BITS} --jobs 0", "number of jobs"),
        (f"change {BITS} --solver nope", "highs"),
        (f"change {BITS} --solver nope --jobs 2", "highs"),
        (f"change {BITS} --time-limit -1", "--time-limit"),
        (f"change {BITS} --output bits.csv", "already uses"),
        (f"change {BITS} --output no/out.csv", "directory does not exist"),
        (f"change {BITS} --output out.doc", "cannot tell the format"),
        (f"change {BITS} --cost a=dear", "--cost"),
        (f"change {LOANS} --target maybe", "'no', 'yes'"),
        (f"check {LOANS} --features dept", "debt"),
        (f"count {LOANS} --fix housing=boat", "unknown category"),
        ("count bits.json --fix 0", "name=value"),
        ("count bits.json --fix 0=2", "2"),
        (f"export {BITS} --rows 0-1 --output p.lp", "one row"),
        (f"export {BITS} --output p.txt", ".lp"),
        ("verify bits.json nothing.vnnlib", "nothing.vnnlib"),
        ("bench nope", "unknown benchmark"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(cli, line, cause):
    result = cli(line)
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_a_constant_feature_needs_a_domain(cli, files):
    sf.Perceptron([1], -2).save("one.json")
    (files / "one.csv").write_text("debt\n0.5\n")
    assert "--domain" in cli("change one.json --data one.csv").err
    (record,) = cli("change one.json --data one.csv --domain debt=-5..5.0 --json").records
    assert record["status"] == "optimal" and record["domains"]["debt"] == [-5, 5]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(cli, command):
    result = cli(f"{command} --help")
    assert result.status == 0 and f"  sufficit {command}" in result.out.partition("Example")[2]


def test_completion(cli, monkeypatch):
    monkeypatch.setenv("_SUFFICIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "sufficit change model.skops --solver hi")
    monkeypatch.setenv("COMP_CWORD", "4")
    assert cli("").out.split() == ["highs"]


@pytest.mark.parametrize(
    ("line", "heavy_modules"),
    [("--help", {"numpy", "rich"}), (f"change {BITS}", {"sklearn", "joblib", "matplotlib"})],
)
def test_start_loads_no_unused_library(files, line, heavy_modules):
    command = [sys.executable, "-X", "importtime", "-m", "sufficit", *line.split()]
    result = subprocess.run(command, cwd=files, capture_output=True, text=True, check=True)
    assert not heavy_modules & {
        entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()
    }


def test_json_output_file_equals_standard_output(cli, files):
    result = cli(f"reason {BITS} --json --output out.json")
    assert (files / "out.json").read_text() == result.out
    cli(f"reason {BITS} --output out.json")
    assert [record["row"] for record in json.loads((files / "out.json").read_text())] == [0, 1, 2]


def test_library_output_goes_to_standard_error(files):
    (files / "noisy.py").write_text(
        "import os\n"
        "from sklearn.linear_model import LinearRegression\n"
        "class Noisy(LinearRegression):\n"
        "    def predict(self, X):\n"
        "        print('from Python'); os.write(1, b'from C\\n')\n"
        "        return super().predict(X)\n"
    )
    script = (
        "import joblib, noisy, numpy, sufficit.__main__ as program\n"
        "joblib.dump(noisy.Noisy().fit(numpy.eye(4), range(4)), 'noisy.joblib'); program.main()"
    )
    line = "sparse noisy.joblib --trust-pickle --data bits.csv --json -k 1 --method iht"
    command = [sys.executable, "-c", script, *line.split()]
    result = subprocess.run(command, cwd=files, capture_output=True, text=True, check=True)
    assert [json.loads(line)["row"] for line in result.stdout.splitlines()] == [0, 1, 2]
    assert "from Python" in result.stderr and "from C" in result.stderr


def test_keep_columns_copies_cells_verbatim(cli):
    ids = [f"{i:03}" for i in range(60)]
    make_loan_data()[0].assign(**{"Case ID": ids, "branch": range(60)}).to_csv("t.csv", index=False)
    line = "change model.skops --data t.csv --keep-columns case_id,branch --only-class NO"
    expected = np.flatnonzero(fit_loan_model().predict(make_loan_data()[0]) == "no").tolist()
    actual = [(r["row"], r["Case ID"], r["branch"]) for r in cli(f"{line} --json").records]
    assert actual == [(row, ids[row], row) for row in expected]
    assert cli(line).out.splitlines()[1].split()[:2] == [str(expected[0]), ids[expected[0]]]


def test_config_equals_flags_and_flags_override_it(cli, files):
    (files / "settings").mkdir()
    (files / "settings" / "c.toml").write_text(
        '\ufeffmodel = "../model.skops"\ndata = "../loans.csv"\nrows = "0-3"\njson = true\n'
        'frozen = ["debt"]\nincrease-only = "net income"\nminimal = true\n'
        '[costs]\nhousing = 3\n[domains]\nage = "18..90"\n'
        'housing = ["own", "007", "rent", "NA", "None"]\n'
        "[change]\ntime_limit = 6000\n",
        encoding="utf-8",
    )
    flags = (
        f"change {LOANS} --json --frozen debt --increase-only net_income --cost housing=3 "
        "--domain age=18..90 --domain housing=own,007,rent,NA,None --time-limit 6000 --rows"
    )
    assert cli("change --config settings/c.toml").records == cli(flags, "0-3").records != []
    assert cli("change --config settings/c.toml --rows 5").records == cli(flags, "5").records
    assert cli("reason --config settings/c.toml").records[0]["status"] == "minimal"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("frozn = []", "did you mean 'frozen'"),
        ("[change]\nminimal = true", "unknown option 'minimal'"),
        ("frozen = [", "TOML"),
        ("jobs = 'many'", "option 'jobs'"),
        ("jobs = [1]", "single value"),
        ("[costs]\na.b = 1", "quote"),
    ],
)
def test_an_invalid_config_is_reported(cli, files, text, cause):
    (files / "c.toml").write_text(text)
    result = cli(f"change {BITS} --config c.toml")
    assert result.status == 2 and cause in result.err and "c.toml" in result.err


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--threshold", "0.8"], {"threshold": 0.8}),
        (["--groups", "none"], {"groups": None}),
        (["--group", "kind=plan_a,PLAN_B"], {"groups": {"kind": ["plan_a", "plan_b"]}}),
        (["--derived", "Total=x + y"], {"derived": {"total": "x + y"}}),
        (["--constraint", "delta(x) == 0", "--plausible"], {"constraints": ["delta(x) == 0"]}),
    ],
)
def test_explainer_flags_equal_the_python_options(cli, flags, options):
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 5, (40, 2)), columns=["x", "y"])
    table = table.assign(
        total=table.x + table.y, plan_a=table.index % 2, plan_b=1 - table.index % 2
    )
    model = LogisticRegression().fit(table, table.total + 3 * table.plan_a > 5)
    skops.io.dump(model, "m.skops")
    table.to_csv("t.csv", index=False)
    expected = sf.Explainer(model, table, **options).explain_all(
        table[:4], plausible="--plausible" in flags
    )
    result = cli("change m.skops --data t.csv --rows 0-3 --json", *flags)
    assert [record["text"] for record in result.records] == expected.text.tolist()


def test_a_regressor_takes_an_interval(cli):
    table = pd.read_csv("bits.csv")
    skops.io.dump(model := LinearRegression().fit(table, [0, 10, 20]), "m.skops")
    (record,) = cli("change m.skops --data bits.csv --rows 0 --target 15.. --json").records
    assert model.predict(pd.DataFrame([record["instance"]])) >= 15
    assert "optimal" in cli("reason m.skops --data bits.csv --rows 0 --target ..5").out
    assert "LOW..HIGH" in cli("change m.skops --data bits.csv --target 15").err


def test_background_rows_define_the_distribution(cli):
    table = make_loan_data()[0]
    expected = np.mean(fit_loan_model().predict(table.assign(age=30)) == "yes")
    (count,) = cli(f"count {LOANS} --fix age=30 --background loans.csv --json").records
    assert count["probability"] == pytest.approx(expected)
    line = f"reason {LOANS} --rows 0 --probability 0.9 --background loans.csv"
    (reason,) = cli(f"{line} --json").records
    completions = table.assign(**table.iloc[0][reason["features"]].to_dict())
    assert np.mean(fit_loan_model().predict(completions) == reason["label"]) >= 0.9
    assert cli(f"{line} --report r.html").status == 0
