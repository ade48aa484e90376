"""The geometry of a result's diagram, shared by the plots and the HTML."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .text import (
    ResultRecord,
    format_feature,
    format_feature_phrases,
    format_value,
    get_record_features,
)

_MAX_CHANNELS = 4
_MIN_IMAGE_SIDE = 8
_PIXEL_NAME = re.compile(r"(?i)[ _.]*(?:pixel|pix|px|p|x)?[\d _.x]+")


class FeatureTrack(NamedTuple):
    """A feature's domain mapped to [0, 1]. A missing value has the position `None`."""

    name: str
    text: str
    """What happens to the feature, without its name."""
    before: float | None
    after: float | None = None
    span: tuple[float, float] | None = None
    """The values that a reason allows."""


class WeightBar(NamedTuple):
    text: str
    weight: float


class PixelImage(NamedTuple):
    """Grey levels in [0, 1], in row-major order."""

    shape: tuple[int, int]
    before: list[float]
    after: list[float] | None
    marked: list[int]


def get_tracks(record: ResultRecord) -> list[FeatureTrack]:
    tracks = []
    for item, part in zip(
        record.get("conditions", record.get("moves", ())),
        format_feature_phrases(record),
        strict=False,
    ):
        name = format_feature(item["feature"])
        domain = record["domains"].get(str(item["feature"]), (0, 1))
        is_enumerated = str(item["feature"]) in record.get("listed", ())
        if "before" in item:
            ends = [
                _get_relative_position(item[end], domain, is_enumerated)
                for end in ("before", "after")
            ]
            text = f"{format_value(item['before'])} → {format_value(item['after'])}"
            tracks.append(FeatureTrack(name, text, ends[0], ends[1]))
        else:
            position, low, high = (
                _get_relative_position(item[end], domain, is_enumerated)
                for end in ("value", "low", "high")
            )
            span = None if position is None else (low or 0.0, 1.0 if high is None else high)
            tracks.append(FeatureTrack(name, part.removeprefix(f"{name} "), position, span=span))
    return tracks


def _get_relative_position(value: Any, domain: Any, is_enumerated: bool) -> float | None:
    if is_enumerated:
        return domain.index(value) / max(len(domain) - 1, 1) if value in domain else None
    if not all(isinstance(number, int | float) for number in (value, *domain)):
        return None
    low, high = domain
    return min(max((value - low) / (high - low), 0.0), 1.0) if high > low else 0.5


def get_bars(record: ResultRecord) -> list[WeightBar]:
    if "scores" in record:
        return list(
            map(WeightBar, map(format_feature, record["features"]), record["scores"], strict=True)
        )
    return [WeightBar(term["text"], term["weight"]) for term in record.get("terms", ())]


def get_image(record: ResultRecord, shape: tuple[int, int] | None = None) -> PixelImage | None:
    """Return the row as an image: of `shape`, of the input's, or square if it looks like pixels.

    Channels are averaged, and a pixel is marked if any of its channels is.
    """
    row = record.get("input") or ()
    names = list(row) if isinstance(row, dict) else list(map(str, range(len(row))))
    values = list(row.values() if isinstance(row, dict) else row)
    numeric = bool(values) and all(isinstance(value, int | float) for value in values)
    pixels = np.arange(len(values))[None]
    if len(tensor_shape := record.get("input_shape", ())) in (2, 3) and numeric:
        # The channels come first, unless only the last axis is short enough to hold them.
        if len(tensor_shape) == 3 and tensor_shape[0] > _MAX_CHANNELS >= tensor_shape[2]:
            pixels, tensor_shape = pixels.reshape(-1, tensor_shape[2]).T, tensor_shape[:2]
        elif len(tensor_shape) == 3:
            pixels = pixels.reshape(tensor_shape[0], -1)
        shape = shape or (tensor_shape[-2], tensor_shape[-1])
    if shape is None:
        side = math.isqrt(len(values))
        square = side >= _MIN_IMAGE_SIDE and side**2 == len(values)
        if not (numeric and square and all(map(_PIXEL_NAME.fullmatch, names))):
            return None
        shape = side, side
    elif not numeric or len(shape) != 2 or min(shape) < 1 or math.prod(shape) != pixels.shape[1]:
        raise InputError(
            f"an image of shape {shape} needs as many numbers, but this result has "
            f"{len(values)} {'numbers' if numeric else 'values'}; pass (height, width)"
        )
    position = {name: index for index, name in enumerate(names)}
    after = values.copy()
    for move in record.get("moves", ()):
        after[position[str(move["feature"])]] = move["after"] or 0
    low, high = min(*values, *after, 0), max(*values, *after)
    shades = (
        (np.array([values, after])[:, pixels].mean(axis=1) - low) / (high - low or 1)
    ).tolist()
    indices = [position[str(feature)] for feature in get_record_features(record)]
    marked = np.flatnonzero(np.isin(pixels, indices).any(axis=0)).tolist()
    return PixelImage(shape, shades[0], shades[1] if record.get("moves") else None, marked)
