"""Show the state of a long branch-and-bound search on standard error."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from ..runtime.progress import SearchStatus, listen_to_progress
from .terminal import print_notice

_LOG_SECONDS = 10.0


def format_search_status(status: SearchStatus) -> str:
    parts = [f"{status.open_node_count:,} open nodes"]
    if math.isfinite(status.margin_bound):
        parts.append(f"margin at most {status.margin_bound:.3g} (proved below 0)")
    if math.isfinite(status.remaining_seconds):
        parts.append(f"{status.remaining_seconds:.0f} s left")
    return ", ".join(parts)


@contextmanager
def show_search_progress(*, log: bool = False) -> Iterator[None]:
    """Redraw one line in a terminal or notebook. With `log`, write lines to any other stream."""
    is_live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if not is_live and not log:
        yield
        return
    line_length, last_log_time = 0, -math.inf

    def show_status(status: SearchStatus) -> None:
        nonlocal line_length, last_log_time
        text = format_search_status(status)
        if is_live:
            print(f"\r{text:{line_length}}", end="", file=sys.stderr, flush=True)
            line_length = max(line_length, len(text))
        elif monotonic() - last_log_time > _LOG_SECONDS:
            last_log_time = monotonic()
            print_notice(text)

    try:
        with listen_to_progress(show_status):
            yield
    finally:
        if line_length:
            print(f"\r{'':{line_length}}\r", end="", file=sys.stderr, flush=True)
