"""Holds the array operations of an encoder to a deadline."""

from collections.abc import Callable

from ..models.classifier import Core
from ..models.forest import Forest
from ..runtime.clock import Deadline
from ..runtime.watchdog import call_with_deadline

_LARGE_NODE_COUNT = 100_000
_LARGE_WEIGHT_COUNT = 300_000
"""Past these sizes, one stage of an encoder can take more than a few tenths of a second."""


def run_stage[T](core: Core, stage: Callable[[], T], deadline: Deadline) -> T:
    """Return `stage()`, or raise `TimeLimitError`. The stage must not mutate reused state."""
    deadline.raise_if_expired()
    if isinstance(core, Forest):
        is_large = len(core.feature) > _LARGE_NODE_COUNT
    else:
        is_large = sum(layer.weights.size for layer in core.layers) > _LARGE_WEIGHT_COUNT
    return call_with_deadline(stage, deadline) if is_large else stage()
