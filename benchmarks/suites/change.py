"""Minimum changes on the seven trained networks."""

from ..baselines.networks import run_gurobi_change, run_omlt_change
from ..comparison import run_comparison
from ..datasets.networks import SHAPES
from ..runner import BenchmarkSession


def run_suite(session: BenchmarkSession) -> None:
    time_limit = session.get_time_limit(10, quick=2)
    run_comparison(
        session,
        "minimum change",
        "minimum_change",
        list(SHAPES)[:3] if session.quick else SHAPES,
        {"auto": time_limit, "highs": time_limit},
        {"Gurobi": (run_gurobi_change, time_limit), "OMLT": (run_omlt_change, time_limit)},
    )
