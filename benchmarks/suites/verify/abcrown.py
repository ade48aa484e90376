"""Runs α,β-CROWN from the user's checkout, with its own configuration for each family."""

import gzip
from pathlib import Path
from tempfile import TemporaryDirectory

from ...baselines.external import run_verifier
from ...runner import BenchmarkSession, Measurement

_CONFIGURATIONS = {
    "acasxu": "21/acasxu",
    "cersyve": "25/cersyve",
    "cgan": "23/cgan",
    "cifar100": "24/cifar100",
    "cifar10_resnet": "21/cifar10-resnet",
    "collins_rul_cnn": "22/collins-rul-cnn",
    "cora": "24/cora",
    "dist_shift": "23/dist-shift",
    "eran ffnnSIGMOID": "21/eran_sigmoid",
    "eran": "21/eran_mlp",
    "linearizenn": "24/linearizenn",
    "mnist_fc": "22/mnistfc_small",
    "mnist_fc_deep": "22/mnistfc",
    "nn4sys": "23/nn4sys",
    "oval21": "21/oval21",
    "rl cartpole": "22/cartpole",
    "rl": "22/lunarlander",
    "safenlp": "24/safenlp",
    "sat_relu": "25/sat_relu",
    "sri_resnet_a": "22/resnet_A",
    "test": "21/test",
    "tllverifybench": "23/tllVerifyBench",
    "verivital": "21/verivital",
}
"""By suite, and optionally the start of a network's file name: the year and name of a file."""
_MIN_TUNING_SECONDS = 1.0


def run_abcrown(
    session: BenchmarkSession, suite: str, time_limit: float, *, network: str, property: str
) -> Measurement:
    """Return the better of its competition settings and, on a CPU, of lighter ones."""
    if "abcrown" not in session.peers:
        raise ImportError("pass --peer abcrown=CHECKOUT --peer abcrown-python=PYTHON")
    settings = {
        "checkout": str(Path(session.peers["abcrown"]).resolve()),
        "config": _find_configuration(session, suite, Path(network).name),
        "device": session.peers.get("device", "cpu"),
    }
    with TemporaryDirectory() as directory:
        # It writes caches beside its inputs, which would speed up only its later runs.
        files = {
            role: str(_copy_uncompressed(Path(path), Path(directory)))
            for role, path in (("network", network), ("property", property))
        }
        records: list[Measurement] = []
        for is_tuned in (False, True) if settings["device"] == "cpu" else (False,):
            if not records or records[0]["seconds"] > _MIN_TUNING_SECONDS:
                job = settings | files | {"is_tuned_for_cpu": is_tuned}
                records.append(run_verifier(session, "abcrown", "abcrown", time_limit, **job))
    return min(records, key=lambda record: (record["status"] != "solved", record["seconds"]))


def _find_configuration(session: BenchmarkSession, suite: str, network_name: str) -> str:
    """Return the user's file for `suite`, or a path within the checkout, or "" for the defaults."""
    if path := session.peers.get(f"abcrown-{suite}"):
        return str(Path(path).resolve())
    for key, name in _CONFIGURATIONS.items():
        family, _, prefix = key.partition(" ")
        if family == suite and network_name.startswith(prefix):
            return f"exp_configs/vnncomp{name}.yaml"
    return ""


def _copy_uncompressed(path: Path, directory: Path) -> Path:
    content, copy = path.read_bytes(), directory / path.name.removesuffix(".gz")
    copy.write_bytes(gzip.decompress(content) if path.suffix == ".gz" else content)
    return copy
