import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from helpers.loans import fit_pipeline
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

pytestmark = pytest.mark.usefixtures("files")
BITS = "bits.json --data bits.csv"


@pytest.mark.parametrize(
    ("line", "statuses"),
    [
        ("monotone bits.json --increasing 0,1 --decreasing 1", ["holds", "fails", "holds"]),
        (f"monotone {BITS} --increasing b --decreasing B --on score", ["fails", "holds"]),
        ("monotone model.skops --data loans.csv --increasing net_income --on score", ["holds"]),
        (f"independent {BITS} --features a,b", ["fails"]),
        (f"equivalent bits.json {BITS}", ["holds"]),
        ("equivalent bits.json other.json", ["fails"]),
        ("equivalent bits.json other.json --tolerance 1", ["holds"]),
        (f"robust {BITS} --radius 0.5", ["holds"] * 3),
        (f"robust {BITS} --radius c=1,d=1", ["holds", "holds", "fails"]),
        (f"robust {BITS} --rows 0", ["optimal"]),
    ],
)
def test_property_commands(cli, line, statuses):
    sf.Perceptron([3, -2, 1, 1], -3).save("other.json")
    result = cli(f"{line} --json")
    assert (result.status, [record["status"] for record in result.records]) == (0, statuses)
    assert len(cli(line).out.splitlines()) == len(statuses) + line.startswith("robust")


@pytest.fixture
def audited():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m", "<b>x"], 80),
            "income": rng.integers(0, 30, 80),
            "debt": rng.integers(0, 4, 80),
        }
    )
    labels = table.income + 8 * (table.sex == "m") - 5 * table.debt > 12
    model = fit_pipeline(DecisionTreeClassifier(max_depth=4, random_state=0), table, labels)
    skops.io.dump(model, "tree.skops")
    table.assign(town=rng.choice(["east", "west"], 80)).to_csv("t.csv", index=False)
    return model, table


def test_audit_figures_equal_enumeration_through_predict(cli, files, audited):
    model, table = audited
    result = cli(
        "audit tree.skops --data t.csv --protected sex,town,income --decreasing debt "
        "--radius debt=1 --report audit.html --json"
    )
    audit, accepted = json.loads(result.out), model.predict(table)
    flips = np.any([model.predict(table.assign(sex=v)) != accepted for v in set(table.sex)], 0)
    reachable = np.any([model.predict(table.assign(debt=v)) for v in range(4)], 0)
    neighbours = (table.assign(debt=(table.debt + step).clip(0, 3)) for step in (-1, 1))
    fragile = np.any([model.predict(rows) != accepted for rows in neighbours], 0)
    sex, town, income = audit["protected"]
    assert result.status == 0 and audit["robustness"]["flip_count"] == fragile.sum()
    assert sex["flips"]["flip_count"] == flips.sum() > 0 and town["flips"] is None
    for group in sex["groups"]:
        mask = (table.sex == group["group"]).to_numpy()
        assert group["accepted_count"] == accepted[mask].sum()
        assert group["flip_count"] == flips[mask].sum()
        assert group["recourse_count"] == (reachable & ~accepted)[mask].sum()
        assert group["no_recourse_count"] == (~reachable)[mask].sum()
    assert [sum(g["row_count"] for g in c["groups"]) for c in (sex, town, income)] == [80] * 3
    assert len(income["groups"]) == 4 and audit["properties"][1]["status"] == "fails"
    page = (files / "audit.html").read_text(encoding="utf-8")
    assert hashlib.sha256((files / "tree.skops").read_bytes()).hexdigest() in page
    assert "&lt;b&gt;x" in page and not any(
        tag in page for tag in ("<b>x", "<script", "href", "src=")
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"monotone {BITS}", "--increasing"),
        (f"equivalent {BITS}", "second model"),
        (f"robust {BITS} --radius wide", "--radius"),
        (f"audit {BITS} --protected nobody --report a.html", "nobody"),
        (f"audit {BITS} --report bits.csv", "already uses"),
    ],
)
def test_invalid_property_options_are_reported(cli, line, cause):
    result = cli(line)
    assert (result.status, result.out) == (2, "") and cause in result.err
