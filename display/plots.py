"""Render a result record as a Matplotlib figure."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import pyplot, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from ..errors import InputError
from .geometry import PixelImage, get_bars, get_image, get_tracks
from .terminal import escape_controls
from .text import ResultRecord, format_headline

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9622b", "#d5d9df"
_MAX_ROWS = 40
_STYLE: Any = {"text.parse_math": False, "text.usetex": False}
"""Disables math parsing of dollar signs in feature names."""


def plot_record(
    record: ResultRecord,
    kind: str | None = None,
    ax: Axes | None = None,
    shape: tuple[int, int] | None = None,
) -> Figure:
    image = get_image(record, shape)
    kinds: dict[str, Callable[[Axes], float]] = {}
    if image is not None:
        kinds["mask"] = lambda ax: _draw_mask(ax, image)
    if get_bars(record):
        kinds["weights"] = lambda ax: _draw_weights(ax, record)
    elif "total" in record:
        kinds["share"] = lambda ax: _draw_fraction(ax, record)
    else:
        kinds["features"] = lambda ax: _draw_features(ax, record)
    if record.get("history"):
        kinds["bounds"] = lambda ax: _draw_bounds(ax, record)
    if kind is not None and kind not in kinds:
        advice = "pass shape=(height, width)" if kind == "mask" else f"use {' or '.join(kinds)}"
        raise InputError(f"this result has no plot of the kind {kind!r}; {advice}")
    with rc_context(_STYLE):
        axes = ax or pyplot.figure(layout="constrained").subplots()
        height = kinds[kind or next(iter(kinds))](axes)
        figure = axes.get_figure(root=True)
        assert figure is not None
        heading = textwrap.fill(_truncate_text(format_headline(record), 240), 50 if ax else 80)
        if ax is None:
            figure.suptitle(heading, fontsize=11)
            figure.set_size_inches(7.5, height + 0.25 * (heading.count("\n") + 2))
        else:
            axes.set_title(heading, fontsize=9)
    return figure


def _truncate_text(text: str, max_length: int = 48) -> str:
    text = escape_controls(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _label_rows(ax: Axes, labels: list[str], total: int) -> float:
    """Label the rows from top to bottom, and return the required height in inches."""
    rest = [f"and {total - len(labels)} more"] * (total > len(labels))
    ax.set_yticks(range(len(labels + rest)), map(_truncate_text, labels + rest), parse_math=False)
    ax.set_ylim(len(labels + rest) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "right", "top"]].set_visible(False)
    return 0.7 + 0.3 * len(labels + rest)


def _draw_features(ax: Axes, record: ResultRecord) -> float:
    if not (tracks := get_tracks(record)):
        ax.set_axis_off()
        return 0.1
    visible_tracks = tracks[:_MAX_ROWS]
    arrow = {"arrowstyle": "-|>", "color": _ORANGE, "shrinkA": 4, "shrinkB": 4, "linewidth": 1.5}
    for y, track in enumerate(visible_tracks):
        ax.plot([0, 1], [y, y], color=_GREY, linewidth=5, solid_capstyle="round")
        if track.span is not None:
            ax.plot(track.span, [y, y], color="#8fb4de", linewidth=5, solid_capstyle="round")
        if track.before is not None and track.after is not None:
            ax.annotate("", (track.after, y), (track.before, y), arrowprops=arrow)
        for x, colour in ((track.before, _BLUE), (track.after, _ORANGE)):
            if x is not None:
                ax.plot(x, y, "o", color=colour, markersize=7)
        ax.text(1.07, y, _truncate_text(track.text), va="center")
    ax.set_xlim(-0.04, 1.04)
    ax.set_xticks([0, 1], ["first or lowest", "last or highest"], fontsize=8)
    legend = "orange: changed to" if "moves" in record else "band: values allowed"
    ax.set_xlabel(f"place in the domain (blue: this row; {legend})", fontsize=8)
    ax.spines["bottom"].set_visible(False)
    return _label_rows(ax, [track.name for track in visible_tracks], len(tracks))


def _draw_weights(ax: Axes, record: ResultRecord) -> float:
    bars = get_bars(record)
    texts, weights = zip(*bars[:_MAX_ROWS], strict=True)
    colours = [_BLUE if weight > 0 else _ORANGE for weight in weights]
    ax.bar_label(ax.barh(range(len(texts)), weights, 0.65, color=colours), fmt="%+.3g", padding=3)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.18)
    if "scores" in record:
        ax.set_xlabel("share of the feature's single moves that reach the target")
    else:
        ax.set_xlabel(f"weight, added to the baseline {record['baseline']:.4g}")
    return _label_rows(ax, list(texts), len(bars))


def _draw_fraction(ax: Axes, record: ResultRecord) -> float:
    from decimal import Decimal

    low, high = (
        float(Decimal(record[end]) / Decimal(record["total"])) for end in ("lower", "upper")
    )
    ax.barh([0, 0, 0], [1, high, low], 0.6, color=[_GREY, "#8fb4de", _BLUE])
    ax.set_xlim(0, 1)
    ax.set_xlabel("share of the completions (dark: lower bound; light: upper bound)")
    return _label_rows(ax, [f"class {record['label']}"], 1) + 0.2


def _draw_mask(ax: Axes, image: PixelImage) -> float:
    height, width = image.shape
    panels = [image.before, image.after or image.before]
    step = width + max(1, width // 8)
    for index, shades in enumerate(panels):
        extent = (index * step, index * step + width, height, 0)
        ax.imshow(np.reshape(shades, image.shape), "gray_r", vmin=0, vmax=1.25, extent=extent)
        ax.add_patch(Rectangle((index * step, 0), width, height, fill=False, edgecolor="grey"))
    for pixel in image.marked:
        y, x = divmod(pixel, width)
        if image.after:
            for left in (x, x + step):
                ax.add_patch(Rectangle((left, y), 1, 1, fill=False, color=_ORANGE, linewidth=2))
        else:
            ax.add_patch(Rectangle((x + step, y), 1, 1, color=_ORANGE, alpha=0.55, linewidth=0))
    names = ["before", "after"] if image.after else ["this row", "the pixels that matter"]
    ax.set_xticks([width / 2, step + width / 2], names)
    ax.set(xlim=(-0.2, step + width + 0.2), ylim=(height + 0.2, -0.2), yticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return min(3.6 * height / width + 0.2, 8)


def _draw_bounds(ax: Axes, record: ResultRecord) -> float:
    history = np.array([*record["history"], record["history"][-1]], float)
    history[-1, 0] = max(record["seconds"], history[-1, 0])
    seconds, lower, upper = history.T
    ax.fill_between(seconds, lower, upper, step="post", color=_GREY, alpha=0.6)
    for values, colour, name in ((upper, _ORANGE, "best found"), (lower, _BLUE, "proved bound")):
        ax.step(seconds, values, "o-", where="post", color=colour, label=name, markersize=4)
    ax.set(
        xlabel="seconds", ylabel="size" if record.get("cost") in (None, record["size"]) else "cost"
    )
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["right", "top"]].set_visible(False)
    ax.legend(frameon=False)
    return 3.4
