"""Minimum changes against the number of layers, and against the size of the change."""

from ...errors import InputError
from ...reductions.hardness import planted
from ..runner import BenchmarkSession, print_results
from .gap import instances
from .gap.figures import TIMEOUT_LEGEND, create_panels, draw_solvers, format_axes, save_figure
from .gap.scaling import (
    ScalingCase,
    ScalingSeries,
    compare_solvers,
    export_and_check_runs,
    list_series_solvers,
    prepare_session,
    run_series,
    summarise_series,
)
from .gap.table import SOLVERS

_NEURONS, _GATES = 48, 72
"""Shared out among the layers, so that a deeper network is not also a larger one."""


def list_series(quick: bool) -> list[ScalingSeries]:
    layers = [2, 3, 5, 7] if quick else [2, 3, 4, 5, 7, 9]
    return [
        ScalingSeries(
            "layers", "random majority circuits", layers, _make_circuit_case, "none", SOLVERS
        ),
        ScalingSeries(
            "k",
            "a random majority circuit",
            range(1, 21),
            _make_bounded_change_case,
            "exponential",
            SOLVERS,
        ),
        ScalingSeries("layers", "trained networks", layers, _make_trained_case, "none", SOLVERS),
        ScalingSeries(
            "k", "planted majority circuits", range(1, 20, 2), _make_planted_case, "power", SOLVERS
        ),
    ]


def run_suite(session: BenchmarkSession) -> None:
    session, time_limit = prepare_session(session, "depth"), session.get_time_limit(1.5, quick=0.3)
    all_series = list_series(session.quick)
    if not (selected := [series for series in all_series if session.is_selected(series.job)]):
        raise InputError(f"--only matches none of {[series.job for series in all_series]}")
    run_series(session, selected, time_limit)
    print_results(
        "Minimum change",
        ["job", "solver", "largest solved", "seconds", "fit", "first unsolved"],
        [
            [series.job, solver, *summarise_series(session, series, solver)]
            for series in selected
            for solver in list_series_solvers(session, [series])
        ],
    )
    compare_solvers(session, selected, time_limit)
    figure, grid = create_panels(2, 2, f"Seconds for a minimum change.    {TIMEOUT_LEGEND}")
    for ax, series in zip(grid.flat, all_series, strict=True):
        draw_solvers(ax, session, series)
        format_axes(ax, f"By {series.job}", series.panel, logarithmic=False)
    save_figure(figure, session, "depth.png")
    export_and_check_runs(session)


def _make_circuit_case(layers: int, seed: int) -> ScalingCase:
    return instances.make_minimum_weight_input(18, seed, layers)


def _make_bounded_change_case(k: int, seed: int) -> ScalingCase:
    return ScalingCase(
        instances.make_majority_network(80, 3, _GATES, seed), "has_change", ([0] * 80, k)
    )


def _make_trained_case(layers: int, seed: int) -> ScalingCase:
    hidden = (_NEURONS // (layers - 1),) * (layers - 1)
    return instances.make_query_case("MCR", *instances.fit_parity_model("MLP", 64, hidden, seed))


def _make_planted_case(k: int, seed: int) -> ScalingCase:
    problem = planted.majority_circuit(80, 3, k, _GATES // 2, seed).problem
    return ScalingCase(problem.model, "minimum_change", (problem.instance,), known=k)
