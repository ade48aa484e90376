"""Enforces a deadline on a call that cannot check it, by running the call in a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from .clock import Deadline


def call_with_deadline[T](call: Callable[[], T], deadline: Deadline) -> T:
    """Return `call()`, or abandon its thread and raise `TimeLimitError` at the deadline."""
    future: Future[T] = Future()

    def run_call() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - the waiting thread raises it
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True, name="sufficit-watchdog").start()
    while not wait([future], min(deadline.remaining_seconds, 0.2)).done:
        deadline.raise_if_expired()
    return future.result()
