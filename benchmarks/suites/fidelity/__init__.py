"""Sparse linear explanations: the paper's table and curve, large problems, and LIME end to end."""

from ...datasets.regression import load_tables
from ...runner import BenchmarkSession
from . import end_to_end, fits


def run_suite(session: BenchmarkSession) -> None:
    result = load_tables(session)
    fits.warm_up()
    if session.is_selected("table"):
        fits.measure_paper_table(session, result)
    if session.is_selected("curve"):
        fits.measure_error_curve(session, result)
    if session.is_selected("scale"):
        fits.measure_scaling(session)
    if session.is_selected("explain"):
        end_to_end.compare_with_lime(session, result)
