"""Minimal and minimum reasons on the trained networks."""

from ..baselines.networks import run_gurobi_cegar, run_gurobi_deletion
from ..comparison import run_comparison
from ..datasets.networks import SHAPES
from ..runner import BenchmarkSession


def run_suite(session: BenchmarkSession) -> None:
    short, long = session.get_time_limit(10, quick=2), session.get_time_limit(60, quick=3)
    names = list(SHAPES)
    cancer, digits = names[:2], names[2 : 3 if session.quick else 5]
    deletion = {"Gurobi": (run_gurobi_deletion, short)}
    cegar = {"CEGAR": (run_gurobi_cegar, short)}
    run_comparison(session, "minimal 30", "minimal_reason", cancer, {"auto": short}, deletion)
    run_comparison(session, "minimal 64", "minimal_reason", digits, {"auto": short}, deletion)
    run_comparison(session, "minimum 30", "minimum_reason", cancer, {"auto": short}, cegar)
    run_comparison(session, "minimum 64", "minimum_reason", ["digits (16)"], {"auto": long}, {})
    if not session.quick:
        run_comparison(session, "minimal 784", "minimal_reason", ["MNIST (32)"], {"auto": long}, {})
