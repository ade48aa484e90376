"""Deadlines. Their clock is paused while a kernel is compiled or loaded."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from time import perf_counter

from ..errors import InputError, TimeLimitError


class _QueryClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pauses = 0
        # One tuple, so that readers need no lock: (seconds spent paused, reading while paused).
        self._state: tuple[float, float | None] = (0.0, None)

    def now(self) -> float:
        paused_seconds, frozen_time = self._state
        return perf_counter() - paused_seconds if frozen_time is None else frozen_time

    def pause(self) -> None:
        with self._lock:
            self._pauses += 1
            self._state = (self._state[0], self.now())

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            if not self._pauses:
                self._state = (perf_counter() - self.now(), None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()


clock = _QueryClock()


def validate_time_limit(seconds: object) -> float:
    """Return a user's time limit as a float; infinity means none."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise InputError(f"time_limit must be a number of seconds, at least 0, not {seconds!r}")
    return float(seconds)


class Deadline:
    """A time limit that starts on construction."""

    __slots__ = ("_end", "_start")

    def __init__(self, seconds: float = math.inf) -> None:
        self._start = clock.now()
        self._end = self._start + seconds

    @property
    def elapsed(self) -> float:
        return clock.now() - self._start

    @property
    def remaining_seconds(self) -> float:
        return max(0.0, self._end - clock.now())

    @property
    def expired(self) -> bool:
        return clock.now() >= self._end

    def limit_to(self, seconds: float) -> Deadline:
        """Return a deadline `seconds` from now, but no later than this one."""
        return Deadline(min(seconds, self.remaining_seconds))

    def restart(self) -> Deadline:
        """Return a deadline of the same length that starts now."""
        return Deadline(self._end - self._start)

    def raise_if_expired(self) -> None:
        """Raise `TimeLimitError` if expired. For work that has no partial result."""
        if self.expired:
            raise TimeLimitError("the time limit was reached; pass a larger time_limit")
