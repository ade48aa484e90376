import numpy as np
import pytest

import sufficit as sf
from sufficit.benchmarks.baselines import sparse_regression as peers
from sufficit.benchmarks.datasets import regression as data
from sufficit.benchmarks.runner import BenchmarkSession
from sufficit.benchmarks.suites.fidelity import fits
from sufficit.reductions.sparse_regression.samples import LabelledSamples


@pytest.mark.parametrize("separator", [",", ";"])
def test_data_directory_is_read(tmp_path, separator):
    lines = [["size", "kind", "price"], ["?", "?", "1"], ["3", "a", "?"]]
    lines += [[str(i), "abc"[i % 3], str(i * i)] for i in range(30)]
    (tmp_path / "shop.csv").write_text("\n".join(map(separator.join, lines)), encoding="utf-8-sig")
    table = data.load_tables(BenchmarkSession(quick=True, data=tmp_path))[-1]
    assert (table.name, table.rows.shape, table.categorical) == ("shop", (31, 2), [1])
    assert table.task.points.shape == (31, 8) and np.ptp(table.target) == 2
    (tmp_path / "shop.csv").write_text("size;price\n" + "1,5;2\n" * 30, encoding="utf-8")
    with pytest.raises(sf.InputError, match="'size' of shop"):
        data.load_tables(BenchmarkSession(quick=True, data=tmp_path))
    (tmp_path / "shop.csv").write_bytes(b"a,b\n\xff,1")
    with pytest.raises(sf.InputError, match="UTF-8"):
        data.load_tables(BenchmarkSession(quick=True, data=tmp_path))


def test_maple_recovers_a_sparse_linear_model():
    z = np.random.default_rng(0).choice([-1.0, 1.0], (200, 5))
    y = 0.1 + 0.5 * z[:, 3] - 0.3 * z[:, 1] + 0.01 * z[:, 0]
    assert peers.fit_maple(LabelledSamples(z, y, z[0], y[0]), 2)(z[:1]) == pytest.approx(
        y[0], abs=0.02
    )


def test_a_missing_peer_is_reported(monkeypatch, capsys):
    def raise_import_error(*_):
        raise ImportError("no gurobipy")

    monkeypatch.setattr(peers, "fit_gurobi", raise_import_error)
    monkeypatch.setattr(
        fits, "make_synthetic_task", lambda d, seed: data.make_synthetic_task(10, seed)
    )
    session = BenchmarkSession(quick=True)
    fits.measure_scaling(session)
    statuses = {record["tool"]: record["status"] for record in session.records}
    assert statuses == {"search": "optimal", "mip": "optimal", "gurobi": "missing"}
    assert "missing" in capsys.readouterr().out
