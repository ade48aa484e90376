"""The complexity table, measured: four queries on three model types, at growing sizes."""

from collections.abc import Sequence

from ....errors import InputError
from ...runner import BenchmarkSession, Measurement, print_results
from .export import export_families
from .figures import draw_cactus, draw_knapsack, draw_table
from .public import run_public
from .scaling import (
    GrowthFit,
    ScalingSeries,
    compare_solvers,
    export_and_check_runs,
    list_series_solvers,
    prepare_session,
    run_series,
    summarise_series,
)
from .table import DEPQBF, SAME_FUNCTION, list_series


def run_suite(session: BenchmarkSession) -> None:
    if session.export is not None:
        export_families(session, session.export, session.get_time_limit(2, quick=1))
        return
    session, time_limit = prepare_session(session, "gap"), session.get_time_limit(2, quick=0.3)
    if session.data is not None:
        run_public(session, session.data)
    selected = [series for series in list_series(session.quick) if session.is_selected(series.job)]
    if not selected and not session.records:
        raise InputError("--only matches no job; they are named like 'MCR on MLPs: vertex cover'")
    if selected:
        run_series(session, selected, time_limit)
        _report_growth(session, selected)
        compare_solvers(session, selected, time_limit)
        for draw in (draw_table, draw_cactus, draw_knapsack):
            draw(session, selected)
    export_and_check_runs(session, _get_answer_group)


def _get_answer_group(record: Measurement) -> str:
    job: str = record["job"]
    return job.partition(":")[0] if SAME_FUNCTION in job else job


def _report_growth(session: BenchmarkSession, selected: Sequence[ScalingSeries]) -> None:
    print_results(
        "Growth, by nodes or features",
        ["job", "solver", "largest solved", "seconds", "fit", "stopped by"],
        [
            [series.job, solver, *summarise_series(session, series, solver)]
            for series in sorted(selected, key=lambda series: series.panel)
            for solver in list_series_solvers(session, [series])
            if solver in ("auto", DEPQBF, *session.solvers) or "auto" not in series.solvers
        ],
    )
    fits = {
        series.job: fit
        for series in selected
        if series.growth == "polynomial"
        and (fit := GrowthFit.from_records(series.get_records(session, "auto"), series.growth))
    }
    if fits:
        job, fit = max(fits.items(), key=lambda entry: entry[1].slope)
        print(f"The steepest polynomial cell is {job}, with {fit} up to {fit.span[1]:,.0f}.")
