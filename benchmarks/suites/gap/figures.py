"""The figures. Colours are Okabe and Ito's, and each line has a marker of its own as well."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from ....solvers.contract import Capability
from ....solvers.registry import find_solver
from ...runner import BenchmarkSession, Measurement
from .scaling import SOLVED_STATUSES, Growth, GrowthFit, ScalingSeries, list_series_solvers
from .table import BITS, CLASSES, FPTAS, MODELS, SAME_FUNCTION, format_cell_name

_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_MARKERS = "os^DvP*<>h"
TIMEOUT_LEGEND = "× out of time (the dotted line is the limit)"


def draw_table(session: BenchmarkSession, series_list: Sequence[ScalingSeries]) -> None:
    figure, grid = create_panels(
        4, 4, f"Seconds for auto, by size.    {TIMEOUT_LEGEND}    Dashes: fitted growth"
    )
    for axes, (query, classes) in zip(grid, CLASSES.items(), strict=True):
        for ax, model, complexity in zip(axes, MODELS, classes, strict=False):
            name = format_cell_name(query, model)
            _draw_families(ax, session, [series for series in series_list if series.panel == name])
            format_axes(ax, f"{name}: {complexity}", "nodes" if model == "diagram" else "features")
            ax.set_facecolor("white" if complexity == "P" else "#E3EBF3")
        name = f"{query}, {SAME_FUNCTION}"
        same = [series for series in series_list if series.panel == name]
        for style, series in enumerate(same):
            draw_line(
                axes[3], series.get_records(session, "auto"), f"as {series.family}", style, "none"
            )
        format_axes(axes[3], f"{query}: {SAME_FUNCTION}, three forms", "features")
    for ax in grid.flat:
        _fit_time_axis(ax)
    save_figure(figure, session, "gap.png")


def _draw_families(ax: Axes, session: BenchmarkSession, series_list: list[ScalingSeries]) -> None:
    for index, series in enumerate(series_list):
        style = 3 if series.family == "trained" else index
        records = series.get_records(session, "auto")
        qbf_solvers = [
            solver
            for solver in list_series_solvers(session, [series])
            if series.panel == format_cell_name("MSR", "MLP")
            and series.growth == "exponential"
            and Capability.QBF in find_solver(solver).capabilities
        ]
        label = f"{series.family}, CEGAR" if qbf_solvers else series.family
        draw_line(ax, records, label, style, series.growth)
        for number, solver in enumerate(qbf_solvers):
            label = f"{series.family}, QBF" + (f" ({solver})" if len(qbf_solvers) > 1 else "")
            draw_line(ax, series.get_records(session, solver), label, 4 + number, series.growth)


def _fit_time_axis(ax: Axes) -> None:
    """Span the plotted times, plus the height that the legend takes above them."""
    if not ax.lines:
        return
    times = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    low, high = times[times > 0].min() / 1.5, times.max() * 1.5
    legend_fraction = min(0.03 + 0.08 * len(ax.get_legend_handles_labels()[0]), 0.5)
    ax.set_ylim(low, low * max(high / low, 10) ** (1 / (1 - legend_fraction)))


def draw_cactus(session: BenchmarkSession, series_list: Sequence[ScalingSeries]) -> None:
    """For each hard cell: how many of its instances each solver finishes within a given time."""
    compared_series = [
        series for series in series_list if {"auto", "search"} <= set(series.solvers)
    ]
    names = list(dict.fromkeys(series.panel for series in compared_series))
    if not names:
        return
    figure, grid = create_panels(2, 3, "Seconds per instance of the hard families, fastest first")
    for ax, name in zip(grid.flat, names, strict=False):
        panel_series = [series for series in compared_series if series.panel == name]
        for style, solver in enumerate(list_series_solvers(session, compared_series)):
            records = [
                record for series in panel_series for record in series.get_records(session, solver)
            ]
            if any(record["status"] != "unsupported" for record in records):
                times = sorted(r["seconds"] for r in records if r["status"] in SOLVED_STATUSES)
                label = f"{solver}: {len(times)}"
                ax.plot(range(1, len(times) + 1), times, label=label, **_get_line_style(style))
        format_axes(ax, name, "instances solved", logarithmic=False, legend="lower right")
    for ax in grid.flat[len(names) :]:
        ax.set_axis_off()
    save_figure(figure, session, "cactus.png")


def draw_knapsack(session: BenchmarkSession, series_list: Sequence[ScalingSeries]) -> None:
    labels = {BITS: "bits per weight", FPTAS: "1/ε"}
    if not (panel_series := [series for series in series_list if series.panel in labels]):
        return
    figure, grid = create_panels(
        1, len(panel_series), f"Seconds to count a perceptron.  {TIMEOUT_LEGEND}"
    )
    for ax, series in zip(grid.flat, panel_series, strict=True):
        draw_solvers(ax, session, series)
        format_axes(ax, series.job, labels[series.panel], logarithmic=series.growth == "power")
    save_figure(figure, session, "knapsack.png")


def draw_solvers(ax: Axes, session: BenchmarkSession, series: ScalingSeries) -> None:
    for style, solver in enumerate(list_series_solvers(session, [series])):
        draw_line(ax, series.get_records(session, solver), solver, style, series.growth)
    _fit_time_axis(ax)


def draw_line(ax: Axes, records: list[Measurement], label: str, style: int, growth: Growth) -> None:
    timed = [record for record in records if record["status"] in (*SOLVED_STATUSES, "timeout")]
    if not timed:
        return
    line_style = _get_line_style(style)
    if fit := GrowthFit.from_records(timed, growth):
        ax.plot(*fit.sample_curve(), "--", color="black", linewidth=0.8, zorder=3)
    sizes = [record["size"] for record in timed]
    solved = [record["status"] in SOLVED_STATUSES for record in timed]
    seconds = [r["seconds" if done else "limit"] for r, done in zip(timed, solved, strict=True)]
    ax.plot(
        sizes, seconds, markevery=solved, label=f"{label}: {fit}" if fit else label, **line_style
    )
    for record in timed:
        if record["status"] == "timeout":
            ax.axhline(record["limit"], color="#777777", linestyle=":", linewidth=0.8)
            ax.plot(record["size"], record["limit"], "x", color=line_style["color"], ms=9, mew=2.2)


def create_panels(rows: int, columns: int, title: str) -> tuple[Figure, Any]:
    size = max(7, (3.5 if columns > 2 else 4.6) * columns), 2.9 * rows + 0.5
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11)
    grid = figure.subplots(rows, columns, squeeze=False, subplot_kw={"yscale": "log"})
    for ax in grid[:, 0]:
        ax.set_ylabel("seconds")
    return figure, grid


def format_axes(
    ax: Axes, title: str, x_label: str, *, logarithmic: bool = True, legend: Any = "upper left"
) -> None:
    ax.set_title(title, fontsize=11, fontweight="bold")
    ax.set_xlabel(x_label)
    ax.grid(color="#CCCCCC", linewidth=0.6)
    if not ax.lines:
        return
    if logarithmic:
        ax.set_xscale("log")
        low, high = ax.get_xlim()
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 300 * low else (1,)))
        ax.xaxis.set_major_formatter(FuncFormatter(_format_tick))
        ax.xaxis.set_minor_formatter(NullFormatter())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(fontsize=8.5, loc=legend, labelspacing=0.2, borderpad=0.3, handlelength=1.4)


def save_figure(figure: Figure, session: BenchmarkSession, name: str) -> None:
    assert session.output is not None
    figure.savefig(buffer := BytesIO(), dpi=100, format="png")
    # A palette makes the file half as large.
    picture = Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
    picture.save(session.output / name, optimize=True)


def _format_tick(value: float, _: Any) -> str:
    return (
        f"{value / 1e6:g}M"
        if value >= 1e6
        else f"{value / 1e3:g}k"
        if value >= 1e3
        else f"{value:g}"
    )


def _get_line_style(number: int) -> dict[str, Any]:
    colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.3}
