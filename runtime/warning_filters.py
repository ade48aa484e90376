"""Silences a library's warnings without losing the user's filters."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """The lock keeps one thread from permanently restoring another's "ignore" filter."""
    with _lock, warnings.catch_warnings(action="ignore"):
        yield
