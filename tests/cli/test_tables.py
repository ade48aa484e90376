import re

import joblib
import pandas as pd
import pytest
import skops.io
from helpers.loans import fit_pipeline, make_loan_data
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf
from sufficit.cli.tables import table as reader

pytestmark = pytest.mark.usefixtures("files")
CHANGE = "change model.skops --rows 0-7 --json --data"


def format_csv(table, **options):
    return table.to_csv(**{"index": False} | options)


def vary_spelling(table):
    table = table.assign(housing=table.housing.map(lambda label: f" {label.upper()}  "))
    return table.rename(columns=lambda name: f" {name.title()} ")


TEXTS = {
    "tabs": lambda t: format_csv(t, sep="\t"),
    "decimal commas": lambda t: format_csv(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: format_csv(t, decimal=","),
    "thousands": lambda t: format_csv(
        t.assign(**{"net income": t["net income"].map("{:,}".format)})
    ),
    "mark and CRLF": lambda t: "\ufeff" + format_csv(t, lineterminator="\r\n"),
    "empty rows": lambda t: "\n" + format_csv(t).replace("\n", "\n\n,,,\n"),
    "title": lambda t: "Loans, by age; 2026\n\n" + format_csv(t),
    "other order": lambda t: format_csv(t.iloc[:, ::-1]),
    "index": lambda t: format_csv(t, index=True),
    "case and spaces": lambda t: format_csv(vary_spelling(t)),
    "all at once": lambda t: (
        "\ufeffLoans\r\n;;;\r\n"
        + format_csv(vary_spelling(t).iloc[:, ::-1], sep=";", decimal=",", lineterminator="\r\n")
    ),
}


@pytest.mark.parametrize("variant", TEXTS)
def test_text_variants_give_the_same_results(cli, files, variant):
    (files / "other.csv").write_bytes(TEXTS[variant](make_loan_data()[0]).encode())
    result = cli(CHANGE, "other.csv")
    assert result.status == 0 and result.records == cli(CHANGE, "loans.csv").records


@pytest.mark.parametrize(
    "edit", [lambda t: t, lambda t: vary_spelling(t).iloc[:, ::-1].astype(str)]
)
def test_excel_and_parquet(cli, edit):
    table, clean = edit(make_loan_data()[0]), cli(CHANGE, "loans.csv").records
    table.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about")
        table.to_excel(book, sheet_name="loans", startrow=2, startcol=1, index=False)
        book.sheets["loans"]["A1"] = "Loans"
    assert cli(CHANGE, "t.parquet").records == cli(CHANGE, "t.xlsx").records == clean


def test_categories_are_not_parsed_as_numbers_or_missing(cli):
    records = cli("reason model.skops --data loans.csv --json").records
    assert [record["input"]["housing"] for record in records] == make_loan_data()[
        0
    ].housing.tolist()


def test_domains_span_every_chunk(cli, monkeypatch):
    table = make_loan_data()[0]
    pd.concat([table[:1]] * 600 + [table]).to_csv("long.csv", index=False)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 1)
    (record,) = cli("change model.skops --data long.csv --rows 603 --json").records
    assert record | {"row": 3} == cli(CHANGE, "loans.csv").records[3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("age,net income,housing,debt\n", "no rows"),
        ("age,net incom,housing,debt\n30,1,own,0\n", "rename 'net incom'"),
        ("Age,AGE,net income,housing,debt\n30,31,1,own,0\n", "which column is 'age'"),
        ("age;net income;housing;debt\n30;1,500;own;0\n", "1.5 or 1500; pass --decimal"),
        ("age,net income,housing,debt\n30,1,7,0\n", "may be the category '007'"),
        ('age,net income,housing,debt\n30,1,own,0\n30,1,"own,0\n', "quote is never closed"),
        ("age,net income,housing,debt,é\n30,1,own,0,1\n", "--encoding"),
    ],
)
def test_an_ambiguous_or_invalid_file_is_reported(cli, files, text, cause):
    (files / "t.csv").write_bytes(text.encode("cp1252"))
    result = cli("change model.skops --data t.csv")
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("old,1000,own,0.5,no", "'old' is not a number"),
        ("30,1000,boat,0.5,no", "unknown category"),
        ("30,,own,0.5,no", "missing"),
        ("30,1000,5,own,0.5,no", "6 cells"),
        ("30,inf,own,0.5,no", "inf"),
    ],
)
def test_a_bad_row_keeps_its_number_and_does_not_affect_others(cli, files, row, cause):
    with (files / "loans.csv").open("a") as file:
        file.write(f"{row}\n30,1000,own,0.5,no\n")
    result = cli("change model.skops --data loans.csv --rows 59- --json")
    assert result.status == 2 and "line 62" in result.err and cause in result.records[1]["error"]
    assert [record["status"] for record in result.records] == ["optimal", "error", "optimal"]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("1,0,1,0", ""),
        ("1,0,1,0,1", "--ignore 4"),
        ("0,1,2,3\n1,0,1,0", ""),
        (",0,1,2,3,target\n0,1,0,1,0,1", ""),
        ("won,x4,x3,x2,x1\n1,0,1,0,1", ""),
        ("bit3,bit2,bit1,bit0,won\n0,1,0,1,1", ""),
        ("label,a,b,c,d\n1,1,0,1,0", ""),
        ("name,a,b,c,d,won\nAnn,1,0,1,0,yes", ""),
        ("a;b;c;d\nTRUE;False;true;FALSE", ""),
        ("a,b,c,d,won\n1,0,1,0,1", "--ignore won"),
        ("won,d,c,b,a\n1,0,1,0,1", "--columns a,b,c,d"),
    ],
)
def test_a_model_without_names(cli, files, text, flags):
    (files / "t.csv").write_text(text)
    (record,) = cli(f"reason bits.json --data t.csv --json {flags}").records
    row = record["input"]
    assert list(row.values() if isinstance(row, dict) else row) == [1, 0, 1, 0]
    assert record["size"] == sf.Explainer(sf.load("bits.json")).minimum_reason([1, 0, 1, 0]).size


def test_a_model_without_names_does_not_guess_the_target(cli, files):
    (files / "t.csv").write_text("a,b,c,d,won\n1,0,1,0,1\n")
    result = cli("reason bits.json --data t.csv")
    assert result.status == 2 and "--ignore" in result.err


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_missing_values_booleans_and_numbered_categories(cli, suffix):
    table, labels = make_loan_data()
    table = table.assign(
        debt=table.debt.mask(table.age > 70),
        owner=table.housing == "own",
        housing=pd.Categorical(table.age % 3 * 10),
    )
    model = fit_pipeline(DecisionTreeClassifier(max_depth=4, random_state=0), table, labels)
    skops.io.dump(model, "tree.skops")
    getattr(table, f"to_{suffix.replace('xlsx', 'excel')}")(f"t.{suffix}", index=False)
    records = cli(f"change tree.skops --data t.{suffix} --json").records
    expected = sf.Explainer(model, table).explain_all(table, progress=False)
    assert [record["instance"] for record in records] == expected.instance.tolist()


def test_a_model_fitted_on_an_array(cli):
    table, labels = make_loan_data()
    numbers = table.drop(columns="housing")
    model = LogisticRegression().fit(numbers.to_numpy(), labels)
    skops.io.dump(model, "array.skops")
    numbers.assign(approved=labels).to_csv("t.csv", index=False)
    records = cli("change array.skops --data t.csv --json").records
    changed = [list(record["instance"].values()) for record in records]
    assert (model.predict(changed) != model.predict(numbers.to_numpy())).all()


def test_a_few_binary_rows_leave_a_native_model_on_the_full_boolean_domain():
    explainer = sf.Explainer(sf.Perceptron([1, 1], -2), [[1, 1]])
    assert explainer.minimum_reason([1, 1]).size == 2 and explainer.count().total == 4


@pytest.mark.parametrize(
    ("index", "position", "label"),
    [(False, 60, "Total"), (False, 20, " Subtotal: "), (True, 60, "GRAND TOTAL")],
)
def test_a_totals_row_with_its_label_in_a_dropped_column_is_rejected(cli, index, position, label):
    table, labels = make_loan_data()
    table = pd.concat([pd.Series([f"A{i}" for i in table.index], name="id"), table], axis=1)
    prepare = make_column_transformer((StandardScaler(), ["age", "net income", "debt"]))
    skops.io.dump(make_pipeline(prepare, LogisticRegression()).fit(table, labels), "id.skops")
    totals = pd.DataFrame([{"id": label, **table.sum(numeric_only=True)}])
    table.to_csv("clean.csv", index=index)
    pd.concat([table[:position], totals, table[position:]]).to_csv("totals.csv", index=index)
    line = "change id.skops --rows 0-7 --json --data"
    result = cli(line, "totals.csv")
    assert "row of totals" in result.err and result.records == cli(line, "clean.csv").records


def test_a_column_of_the_word_total_is_data(cli):
    make_loan_data()[0].assign(loss=["partial", "total"] * 30).to_csv("t.csv", index=False)
    assert "cannot be used" not in cli(CHANGE, "t.csv").err


def save_date_model(labels):
    """Fit a tree whose class is decided by which of three dates a row has."""
    table = pd.DataFrame({"day": list(labels) * 4, "size": range(12)})
    prepare = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["day"]))
    model = make_pipeline(prepare, DecisionTreeClassifier()).fit(table, [0, 1, 2] * 4)
    joblib.dump(model, "dates.joblib")


DATES = pd.to_datetime(["2024-01-02", "2024-02-01", "2024-03-15"])
DATE_CHANGE = "change dates.joblib --trust-pickle --json --data"


@pytest.mark.parametrize(
    "labels",
    [DATES.strftime("%Y-%m-%d"), DATES.strftime("%d/%m/%Y"), DATES, DATES.date],
    ids=["ISO text", "day-first text", "datetime64", "date"],
)
def test_dates_match_categories_in_any_spelling(cli, labels):
    save_date_model(labels)
    table = pd.DataFrame({"day": DATES, "size": 1})
    table.to_excel("t.xlsx", index=False)
    table.to_parquet("t.parquet")
    table.assign(day=DATES.date).to_parquet("date.parquet")
    formats = ["%Y-%m-%d %H:%M:%S", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y"]
    for number, date_format in enumerate(formats):
        table.to_csv(f"{number}.csv", index=False, date_format=date_format)
    for name in ["t.xlsx", "t.parquet", "date.parquet", *(f"{n}.csv" for n in range(6))]:
        result = cli(DATE_CHANGE, name)
        assert [record.get("label") for record in result.records] == [0, 1, 2], (name, result.err)
        assert "not seen" not in result.err and len(result.records[0]["domains"]["day"]) == 3


@pytest.mark.parametrize(
    ("labels", "cell", "cause"),
    [
        (DATES.strftime("%Y-%m-%d"), "01/02/2024", "could be 2024-01-02 or 2024-02-01"),
        (DATES.strftime("%Y-%m-%d"), "45293", "the categories are dates"),
        (["01/02/2024", "03/04/2024", "05/06/2024"], "2024-01-02", "either order"),
    ],
)
def test_an_ambiguous_date_is_reported(cli, files, labels, cell, cause):
    save_date_model(labels)
    (files / "t.csv").write_text(f"day,size\n{cell},1\n")
    result = cli(DATE_CHANGE, "t.csv")
    assert result.status == 2 and cause in result.err


def test_output_holds_no_other_rows_of_a_dropped_column(cli, files):
    table, labels = make_loan_data()
    table = table.assign(name=[f"person-{i:02}" for i in table.index])
    prepare = make_column_transformer((StandardScaler(), ["age", "debt"]))
    skops.io.dump(make_pipeline(prepare, LogisticRegression()).fit(table, labels), "named.skops")
    table.to_csv("t.csv", index=False)
    cli("change named.skops --data t.csv --output out.jsonl")
    for row, line in enumerate((files / "out.jsonl").read_text().splitlines()):
        assert set(re.findall(r"person-\d+", line)) == {f"person-{row:02}"}
