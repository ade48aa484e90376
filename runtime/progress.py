"""Progress reports from a long search, for whichever listener the caller has installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .clock import Deadline

_FIRST_REPORT_SECONDS, _REPORT_INTERVAL_SECONDS = 2.0, 0.5


class SearchStatus(NamedTuple):
    open_node_count: int
    margin_bound: float
    """An upper bound on a counterexample's margin. The proof is complete when it is negative."""
    remaining_seconds: float


type ProgressListener = Callable[[SearchStatus], None]


class _Subscription:
    def __init__(self, listener: ProgressListener) -> None:
        self.listener, self.next_report = listener, Deadline(_FIRST_REPORT_SECONDS)


_subscription: ContextVar[_Subscription | None] = ContextVar("progress", default=None)


@contextmanager
def listen_to_progress(listener: ProgressListener) -> Iterator[None]:
    """Call `listener` twice a second from the searches in this block, once it has run for 2 s."""
    token = _subscription.set(_Subscription(listener))
    try:
        yield
    finally:
        _subscription.reset(token)


def report_progress(get_status: Callable[[], SearchStatus]) -> None:
    if (subscription := _subscription.get()) and subscription.next_report.expired:
        subscription.next_report = Deadline(_REPORT_INTERVAL_SECONDS)
        subscription.listener(get_status())
