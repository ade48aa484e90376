"""Report the progress of a batch on standard error."""

import sys
from collections import Counter
from datetime import timedelta
from time import monotonic

from .terminal import get_result_stream, print_notice
from .text import format_count

_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 10.0
"""Seconds between two updates of a live line, and between two lines of a log."""
_BAR_WIDTH = 24


class ProgressReporter:
    def __init__(self, total: int, *, enabled: bool = True) -> None:
        self.reused_counts: Counter[str] = Counter()
        """The statuses of the rows that an earlier run answered."""
        self.note = ""
        """Appended to the closing line."""
        self._new_counts: Counter[str] = Counter()
        self._total, self._is_enabled = total, enabled and sys.stderr is not None
        self._is_interactive = self._is_enabled and (
            sys.stderr.isatty() or "ipykernel" in sys.modules
        )
        self._shares_terminal = self._is_interactive and get_result_stream().isatty()
        self._start = self._last_update = monotonic()
        self._line_length = 0
        if self._is_interactive and total > 1:
            self._redraw_line()

    def get_status_counts(self) -> Counter[str]:
        return self._new_counts + self.reused_counts.copy()

    def record_row(self, status: str) -> None:
        self._new_counts[status] += 1
        is_cleared = self._is_interactive and not self._line_length
        if is_cleared or (
            self._is_enabled
            and monotonic() - self._last_update
            > (_REDRAW_SECONDS if self._is_interactive else _LOG_SECONDS)
        ):
            self._redraw_line()

    def clear_for_output(self) -> None:
        """Call this before printing to standard output."""
        if self._shares_terminal:
            self._clear_line()

    def close(self) -> None:
        self._clear_line()
        statuses = self.get_status_counts()
        if not self._is_enabled or not (statuses or self.note):
            return
        done = f"{statuses.total()} of {format_count(self._total, 'row')} done"
        status_summary = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        reused = (
            f"{self.reused_counts.total()} reused from an earlier run" if self.reused_counts else ""
        )
        head = f"{done} in {monotonic() - self._start:.1f} s" + (
            status_summary and f" ({status_summary})"
        )
        print_notice("; ".join(filter(None, [head, reused, self.note])))

    def _redraw_line(self) -> None:
        self._last_update, new_count = monotonic(), self._new_counts.total()
        done = new_count + self.reused_counts.copy().total()
        text = f"{done}/{self._total} rows"
        if new_count:
            remaining_seconds = (self._last_update - self._start) / new_count * (self._total - done)
            text += f", about {timedelta(seconds=round(remaining_seconds))} left"
        if not self._is_interactive:
            print_notice(text)
            return
        line = f"[{'#' * (_BAR_WIDTH * done // self._total):-<{_BAR_WIDTH}}] {text}".ljust(
            self._line_length
        )
        self._line_length = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def _clear_line(self) -> None:
        if self._line_length:
            print(f"\r{' ' * self._line_length}\r", end="", file=sys.stderr, flush=True)
            self._line_length = 0
