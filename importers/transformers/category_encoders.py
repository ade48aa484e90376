"""The rule for the encoders of the category_encoders package."""

from typing import Any

from ...errors import UnsupportedError
from ..tabular.knowledge import Categories
from ..tabular.values import get_distinct, is_missing
from .tracer import Columns, TransformContext


def trace_encoder(context: TransformContext) -> Columns:
    """An encoded column `c` becomes columns named `c` or `c_*`; the others pass through."""
    step = context.step
    encoder = getattr(step, "encoder_list", [step])[0]
    is_hashing = hasattr(step, "hash_method")
    if getattr(step, "composite_members_", None) or (is_hashing and len(step.cols) > 1):
        raise UnsupportedError(
            f"category_encoders.{context.name} combines several columns here, and cannot be "
            "encoded exactly; give each column an encoder of its own"
        )
    inputs = dict(zip(encoder.feature_names_in_, context.columns, strict=True))
    context.read_columns = [inputs[name] for name in step.cols]
    rejects_unknown = getattr(step, "handle_unknown", None) == "error" and not is_hashing
    encoded = {
        str(name): context.encode(
            inputs[name], Categories(_get_known(encoder, name), rejects_unknown)
        )
        for name in step.cols
    }
    outputs = []
    for output in step.get_feature_names_out().tolist():
        if output in inputs:
            outputs.append(encoded.get(str(output), inputs[output]))
        else:
            prefixes = [name for name in encoded if str(output).startswith(f"{name}_")]
            # Hash buckets and intercepts have no prefix, and depend on at most one column.
            outputs.append(encoded[max(prefixes, key=len, default=next(iter(encoded)))])
    return outputs


def _get_known(encoder: Any, name: Any) -> tuple[Any, ...]:
    """Return the fitted categories of a column. Each encoder lists NaN, seen or not."""
    mapping = getattr(getattr(encoder, "ordinal_encoder", None) or encoder, "mapping", None)
    if isinstance(mapping, list):
        mapping = {item["col"]: item.get("mapping") for item in mapping}
    table = (mapping or {}).get(name)
    labels = table if isinstance(table, dict) else getattr(table, "index", ())
    lumped = getattr(encoder, "min_group_lumping_", {}).get(name, {})
    originals = [label for label in labels if label not in set(dict(lumped).values())]
    return get_distinct(label for label in [*originals, *dict(lumped)] if not is_missing(label))
