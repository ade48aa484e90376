import csv
import io
from html.parser import HTMLParser

import highspy
import numpy as np
import openpyxl
import pandas as pd
import pytest
import skops.io
from helpers.loans import fit_loan_model, fit_pipeline, make_loan_data
from matplotlib import pyplot
from sklearn.tree import DecisionTreeClassifier

import sufficit as sf

NAMES = ["=1+1", "<script>alert(1)</script>", "[red]$\\x{$\x1b[2J\nEnd", "\"'><img src=x>"]
VALUES = ["=HYPERLINK(1)", "<b onclick=x>"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data

    @property
    def is_inert(self):
        active = {"script", "img", "link", "src", "href", "onclick"}
        return not active & (self.tags | self.attributes)


def draw_axes(result, *arguments, **options):
    figure = result.plot(*arguments, **options)
    figure.savefig(io.BytesIO(), dpi=30)
    pyplot.close(figure)
    return figure.axes[0]


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


QUERIES = {
    "ranking": lambda explainer, row: explainer.rank_features(row),
    "change": lambda ex, x: ex.minimum_change(x),
    "impossible": lambda ex, x: ex.minimum_change(x, frozen=list(x.index)),
    "timeout": lambda ex, x: ex.minimum_change(x, solver="highs", time_limit=0),
    "reason": lambda ex, x: ex.minimum_reason(x),
    "probable": lambda ex, x: ex.probable_reason(x, 0.8),
    "holds": lambda ex, x: ex.has_reason(x, 4),
    "fails": lambda ex, x: ex.check_reason(x, []),
    "pair": lambda ex, x: ex.check_independent(["debt"]),
    "radius": lambda ex, x: ex.safe_radius(x),
    "range": lambda ex, x: ex.output_range(),
    "count": lambda ex, x: ex.count(x.drop(["debt", "net income"]).to_dict() | {"debt": 0.5}),
    "sparse": lambda ex, x: sf.sparse_explanation(
        fit_loan_model(), x, make_loan_data()[0], k=2, samples=50
    ),
    "fit": lambda ex, x: sf.sparse_fit([[1, -1], [1, 1]], [0, 0], [1, 1], 0, 1),
}


@pytest.mark.parametrize("name", QUERIES)
def test_every_result_has_a_plot_and_a_card(name):
    table = make_loan_data()[0]
    result = QUERIES[name](sf.Explainer(fit_loan_model(), table), table.iloc[0])
    heading = draw_axes(result).figure.get_suptitle()
    assert heading.split()[:3] == str(result).split()[:3]
    assert result.status in Page(result._repr_html_()).text


def test_plots_show_the_results_own_numbers():
    explainer = sf.Explainer(sf.Perceptron([3, 1, 1], -3))
    assert get_tick_labels(draw_axes(explainer.minimum_change([0, 1, 1]))) == ["x[0]"]
    assert [bar.get_width() for bar in draw_axes(explainer.count()).patches] == [1, 0.5, 0.5]
    sparse = sf.sparse_explanation(lambda z: z @ [0.5, -0.25, 0], [1, 1, 1], k=2)
    assert [bar.get_width() for bar in draw_axes(sparse).patches] == pytest.approx([0.5, -0.25])
    reason = explainer.minimum_reason([1, 1, 1], solver="highs")
    assert [line.get_ydata()[-1] for line in draw_axes(reason, "bounds").lines] == [1, 1]
    with pytest.raises(sf.InputError, match="features"):
        reason.plot("weights")


def test_an_image_gets_a_mask():
    reason = sf.Explainer(sf.Perceptron(np.eye(64)[19], -1)).minimum_reason(np.ones(64))
    assert draw_axes(reason).patches[-1].get_xy() == (3 + 9, 2)
    assert draw_axes(reason, shape=(4, 16)).patches[-1].get_xy() == (3 + 18, 1)
    assert "svg" in Page(reason._repr_html_()).tags
    with pytest.raises(sf.InputError, match="64 numbers"):
        reason.plot(shape=(3, 3))


def test_the_report_counts_features(cli, files):
    records = cli("reason model.skops --data loans.csv --json --report r.html").records
    page = Page((files / "r.html").read_text(encoding="utf-8"))
    assert page.is_inert and all(f"Row {row} " in page.text for row in range(60))
    assert f"debt{sum('debt' in record['features'] for record in records)} rows" in page.text


@pytest.fixture
def hostile(cli):
    """A model whose class is 1 only if every feature is, so that a reason names them all."""
    bits = np.array([[row >> bit & 1 for bit in range(4)] for row in range(15, -1, -1)])
    table = pd.DataFrame(bits, columns=NAMES)
    table[NAMES[1]] = table[NAMES[1]].map(dict(enumerate(VALUES)))
    model = fit_pipeline(DecisionTreeClassifier(), table, np.array(VALUES)[bits.all(axis=1) * 1])
    skops.io.dump(model, "m.skops")
    table.to_csv("t.csv", index=False)
    return sf.Explainer(model, table).minimum_reason(table.iloc[0])


def test_hostile_names_stay_text_in_pictures_and_terminals(cli, tmp_path, hostile):
    result = cli("reason m.skops --data t.csv --report r.html")
    assert "\x1b" not in result.out + result.err and "[red]$\\x{$\\x1b[2J\\nEnd" in result.out
    for html in ((tmp_path / "r.html").read_text(encoding="utf-8"), hostile._repr_html_()):
        page = Page(html)
        assert page.is_inert and all(text in page.text for text in (NAMES[1], NAMES[3], VALUES[1]))
    assert get_tick_labels(draw_axes(hostile))[:2] == NAMES[:2]


def test_hostile_names_stay_text_in_files(cli, tmp_path, hostile):
    for name in ("out.csv", "out.xlsx"):
        assert cli(f"reason m.skops --data t.csv --output {name}").status == 0
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text(encoding="utf-8"))))
    assert len(rows) == 17 and not any(cell.startswith("=") for row in rows for cell in row)
    cells = [cell for row in openpyxl.load_workbook("out.xlsx").active for cell in row]
    assert {cell.data_type for cell in cells if cell.value == VALUES[0]} == {"s"}
    cli("export m.skops --data t.csv --output p.lp")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel("p.lp")
    highs.run()
    assert highs.getObjectiveValue() == 1
    assert (tmp_path / "p.lp").read_text().lower().splitlines().count("end") == 1
