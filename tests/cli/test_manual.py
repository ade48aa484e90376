import re
import shlex
from pathlib import Path

import pandas as pd

import sufficit as sf
from sufficit.reductions import hardness

DOCS = Path(__file__).parents[2] / "docs"


def find_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def test_shell_examples_run(cli):
    page = (DOCS / "cli.md").read_text(encoding="utf-8")
    exec("".join(find_blocks(page, "python")), {})  # noqa: S102
    for line in "".join(find_blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        result = cli("", *arguments)
        assert (program, result.status) == ("sufficit", 0), (line, result.err)


def test_the_reference_has_every_public_name():
    quoted = " ".join(re.findall("`[^`]+`", (DOCS / "api.md").read_text(encoding="utf-8")))
    methods = [name for name in dir(sf.Explainer) if not name.startswith("_")]
    assert {*sf.__all__, *hardness.__all__, *methods} - set(re.findall(r"\w+", quoted)) == set()


def test_the_recourse_guide_gives_valid_changes_for_every_declined_row(cli):
    page, names = (DOCS / "recourse.md").read_text(encoding="utf-8"), {}
    exec(find_blocks(page, "python")[0], names)  # noqa: S102
    Path("recourse.toml").write_text(find_blocks(page, "toml")[0])
    result = cli(find_blocks(page, "sh")[0].removeprefix("sufficit"))
    assert result.status == 0, result.err
    model, table, sheet = names["model"], names["table"], pd.read_excel("recourse.xlsx")
    first = sheet[sheet.alternative == 1]
    assert first.id.tolist() == table.id[model.predict(table) == "decline"].tolist()
    ranks = cli("rank credit.skops --config recourse.toml --json").records
    codes = [row.dropna().tolist() for _, row in first.filter(like="reason_").iterrows()]
    assert [record["features"] for record in ranks] == codes
    sheet = sheet[sheet.status != "impossible"].reset_index(drop=True)
    old = table.set_index("id").loc[sheet.id].reset_index()
    new = old.assign(**{n: sheet[f"{n}_new"].fillna(old[n]) for n in old if f"{n}_new" in sheet})
    assert (model.predict(new.assign(ltv=new.loan / new.value)) == "accept").all()
    assert ((new.income == old.income) | (new.income % 500 == 0)).all()
    assert (new.income <= 1.2 * old.income + 1e-6).all() and (sheet.alternative == 2).any()
    assert (new.years_employed - old.years_employed <= new.age - old.age).all()
    assert "No recourse" in Path("recourse.html").read_text(encoding="utf-8")
