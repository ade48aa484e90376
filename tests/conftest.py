import json
import signal
import sys
from typing import NamedTuple

import matplotlib
import pytest
import skops.io
from helpers.loans import fit_loan_model, make_loan_data

import sufficit as sf
from sufficit.benchmarks.command import run_bench
from sufficit.cli import app
from sufficit.runtime.tensors import Backend

matplotlib.use("Agg")


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        """The JSON lines, without what differs from run to run."""
        records = map(json.loads, self.out.splitlines())
        return [{k: v for k, v in r.items() if k not in ("seconds", "history")} for r in records]


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the program in this process: words of `line`, then arguments that hold spaces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SUFFICIT_TRACEBACK", "")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line, *more):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sufficit", *line.split(), *more])
        with pytest.raises(SystemExit) as stop:
            app.run_app(run_bench)
        result = CommandResult(stop.value.code, *capsys.readouterr())
        assert "unexpected " not in result.err, result.err
        return result

    return run


@pytest.fixture(scope="session")
def saved_model():
    return skops.io.dumps(fit_loan_model())


@pytest.fixture
def files(tmp_path, saved_model):
    """model.skops with loans.csv, and the nameless bits.json with bits.csv."""
    table, labels = make_loan_data()
    (tmp_path / "model.skops").write_bytes(saved_model)
    table.assign(approved=labels).to_csv(tmp_path / "loans.csv", index=False)
    sf.Perceptron([3, -2, 1, 1], -2).save(tmp_path / "bits.json")
    (tmp_path / "bits.csv").write_text("a,b,c,d\n1,0,1,0\n0,1,0,1\n0,0,1,1\n")
    return tmp_path


# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", params=["numpy", "torch"])
def backend(request):
    """As on a GPU, PyTorch's CPU tensors refuse to be converted to NumPy arrays implicitly."""
    if request.param == "numpy":
        yield Backend()
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.importorskip("torch").Tensor, "__array__", None)
        yield Backend("cpu")
