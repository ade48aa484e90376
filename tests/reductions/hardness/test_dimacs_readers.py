import pytest

import sufficit as sf
from sufficit.reductions.hardness import read_cnf, read_graph


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "problem").write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "p edge 3 2\ne 1 2\ne 2 3\n",
        "c a path\np col 3 4\ne 1 2\ne 2 1\nc between\ne 2 3\ne 3 2",
        "\ufeffC title\r\n\r\nP EDGE\t3  4 \r\nn 1 5\r\nE 2 1\r\n e 2\t3\r\n",
    ],
)
def test_graph_format_variants_are_parsed(saved, text):
    assert read_graph(saved(text)) == (3, [(0, 1), (1, 2)])


@pytest.mark.parametrize(
    "text",
    [
        "p cnf 3 2\n1 -2 0\n2 3 0\n",
        "c\np cnf 3  2 \n 1 -2 0\n2 3 0\n%\n0\n\n",
        "p cnf 3 2\r\n1\r\n-2 0 2\r\n3",
    ],
)
def test_formula_format_variants_are_parsed(saved, text):
    assert read_cnf(saved(text)) == (3, [[1, -2], [2, 3]])


@pytest.mark.parametrize(
    ("reader", "text", "cause"),
    [
        (read_graph, "", "problem line"),
        (read_graph, "p edge 3 3\ne 1 2\n", "cut short"),
        (read_graph, "p edge 3 1\ne 0 2\n", "line 2.*from 1 to 3"),
        (read_cnf, "p cnf 3 2\n1 0\n", "declares 2 clauses but has 1"),
        (read_cnf, "p cnf 3 1\n1 x 0\n", "line 2.*whole numbers"),
        (read_cnf, "p cnf 3 1\n4 0\n", "literal 4"),
    ],
)
def test_damaged_files(saved, reader, text, cause):
    with pytest.raises(sf.InputError, match=cause):
        reader(saved(text))
