"""Format a result record as text."""

from collections.abc import Hashable, Mapping
from typing import Any

from .terminal import escape_controls

type ResultRecord = Mapping[str, Any]
"""A result's `to_dict()`. In a batch it also has `row`, and may be just an `error`."""


def format_feature(feature: Hashable) -> str:
    return f"x[{feature}]" if isinstance(feature, int) else str(feature)


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_value(value: Any) -> str:
    """Format `value` without rounding, which could move it across a threshold."""
    return "missing" if value is None else str(value)


def get_record_features(record: ResultRecord) -> list[Any]:
    """Return the features that a result names."""
    return list(record.get("features") or (move["feature"] for move in record.get("moves", ())))


def format_feature_phrases(record: ResultRecord) -> list[str]:
    """Return one phrase for each feature that `record` names."""
    if "terms" in record:
        return [f"{term['text']}: {term['weight']:+.3g}" for term in record["terms"]]
    if "scores" in record:
        pairs = zip(record["features"], record["scores"], strict=True)
        return [f"{format_feature(feature)} {score:.1%}" for feature, score in pairs]
    if "conditions" in record:
        return [condition["text"] for condition in record["conditions"]]
    return [
        f"{format_feature(move['feature'])}: "
        f"{format_value(move['before'])} -> {format_value(move['after'])}"
        for move in record.get("moves", ())
    ]


def format_row_name(record: ResultRecord) -> str:
    """Return the row number of a batch record, with the values of its copied columns."""
    kept = record.get("keep_columns", {})
    values = ", ".join(f"{name} {format_value(value)}" for name, value in kept.items())
    return f"Row {record['row']}" + (values and f" ({values})")


def format_headline(record: ResultRecord) -> str:
    """Return the result's sentence, without the list of features that ends it."""
    if "error" in record:
        return str(record["error"])
    text: str = record["text"]
    if "terms" in record:
        return text.partition("\n")[0]
    parts = format_feature_phrases(record)
    if not parts or (start := text.find(escape_controls(parts[0]))) < 0:
        return text
    return text[:start].rstrip(":( ")


def format_explanation(record: ResultRecord) -> str:
    """Return the text of the `explanation` column."""
    if not (parts := format_feature_phrases(record)):
        return format_headline(record)
    text = (" and " if "conditions" in record else ", ").join(parts)
    return text if "features" in record else f"{format_headline(record)} {text}"
