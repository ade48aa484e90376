"""Render results as self-contained HTML: a notebook card, a batch report and an audit."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from statistics import median
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from .geometry import PixelImage, get_bars, get_image, get_tracks
from .terminal import escape_controls
from .text import (
    ResultRecord,
    format_count,
    format_explanation,
    format_feature,
    format_headline,
    format_row_name,
    format_value,
    get_record_features,
)

_GREY_LEVEL_COUNT = 8


def render_card(record: ResultRecord) -> str:
    return _get_environment().get_template("card.jinja").render(record=record)


def render_report(heading: str, records: Callable[[], Iterator[ResultRecord]]) -> Iterator[str]:
    """Yield the page in chunks. `records` is called twice, so that no record stays in memory."""
    statuses: Counter[str] = Counter()
    features: Counter[str] = Counter()
    sizes: Counter[int] = Counter()
    seconds = 0.0
    no_recourse: list[str] = []
    undecided: list[str] = []
    for record in records():
        seconds += record.get("seconds", 0)
        if record.get("alternative", 1) > 1:
            continue
        statuses[record["status"]] += 1
        if record["type"] == "change" and record.get("size") is None:
            rows = no_recourse if record["status"] == "impossible" else undecided
            rows.append(format_row_name(record))
        features.update(map(format_feature, get_record_features(record)))
        if record.get("size") is not None:
            sizes[record["size"]] += 1
    return (
        _get_environment()
        .get_template("report.jinja")
        .generate(
            heading=heading,
            statuses=statuses,
            features=features.most_common(),
            median=median(sizes.elements()) if sizes else None,
            seconds=seconds,
            no_recourse=no_recourse,
            undecided=undecided,
            records=records(),
        )
    )


def render_audit(record: ResultRecord) -> str:
    heading = "Audit of {} on {}".format(*(file["name"] for file in record["files"]))
    return _get_environment().get_template("audit.jinja").render(record, heading=heading)


def _format_option(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name} = {_format_option(item)}" for name, item in value.items())
    return ", ".join(map(format_value, value)) if isinstance(value, list) else format_value(value)


def _build_shade_paths(image: PixelImage, shades: list[float]) -> Iterator[tuple[float, str]]:
    """Yield an opacity and an SVG path for each shade of grey."""
    levels = sorted((round(shade * _GREY_LEVEL_COUNT), pixel) for pixel, shade in enumerate(shades))
    for level, group in groupby(levels, lambda pair: pair[0]):
        if level:
            yield (
                0.8 * level / _GREY_LEVEL_COUNT,
                _build_pixel_path(image, [pixel for _, pixel in group]),
            )


def _build_pixel_path(image: PixelImage, pixels: list[int]) -> str:
    return "".join("M{1} {0}h1v1h-1z".format(*divmod(pixel, image.shape[1])) for pixel in pixels)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0], ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (
        get_bars,
        format_count,
        format_headline,
        format_row_name,
        get_image,
        format_explanation,
        format_feature,
        format_value,
        _format_option,
        get_tracks,
        _build_pixel_path,
        _build_shade_paths,
    )
    environment.globals |= {helper.__name__.lstrip("_"): helper for helper in helpers}
    environment.filters |= {"text": escape_controls, "percent": lambda fraction: f"{fraction:.1%}"}
    return environment
