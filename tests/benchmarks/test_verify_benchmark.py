import gzip
import sys

import pytest
from helpers.onnx_graphs import make_dense_model, make_vnnlib

from sufficit.benchmarks.runner import BenchmarkSession
from sufficit.benchmarks.suites.verify.suites import run_suites

FAKE_VERIFIER = """
import sys, yaml
options = dict(argument[2:].split("=") for argument in sys.argv[1:])
config = yaml.safe_load(open(options["config"]))
assert "csv_name" not in config["general"] and "Y_0" in open(options["vnnlib_path"]).read()
print("Result: unsat\\nTime:", 0.7 if config["solver"]["batch_size"] == 64 else 1.5)
"""


def test_peer_runs_from_a_checkout_with_its_better_settings(tmp_path, capsys):
    pytest.importorskip("yaml")
    (suite := tmp_path / "oval21").mkdir()
    (suite / "n.onnx").write_bytes(make_dense_model([[[1]]], [[0]]).SerializeToString())
    (suite / "p.vnnlib.gz").write_bytes(gzip.compress(make_vnnlib([(0, 1)], "(>= Y_0 2)").encode()))
    (suite / "verdicts.csv").write_text("onnx,vnnlib,verdict\nn.onnx,p.vnnlib.gz,unsat\n")
    (configs := tmp_path / "peer/complete_verifier/exp_configs/vnncomp21").mkdir(parents=True)
    (configs / "oval21.yaml").write_text("general: {csv_name: x}\nsolver: {batch_size: 2000}")
    (configs.parents[1] / "abcrown.py").write_text(FAKE_VERIFIER)
    peers = {"abcrown": str(tmp_path / "peer"), "abcrown-python": sys.executable}
    session = BenchmarkSession(data=tmp_path, peers=peers)
    run_suites(session)
    (record,) = session.get_measurements("oval21 abcrown", "abcrown").values()
    assert (record["answer"], record["seconds"]) == ("unsat", 0.7)
    assert "that both solve, 1 in all" in capsys.readouterr().out
