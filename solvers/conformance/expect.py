"""Assertions and timeouts shared by the checks."""

from collections.abc import Callable
from functools import partial

from ...errors import SolverError
from ...runtime.clock import Deadline
from ..contract import Solver
from ..guard import call_guarded

LONG_TIMEOUT = 30.0
"""Seconds for a problem that any solver answers at once."""
_SHORT_TIMEOUT = 0.3


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise SolverError(problem)


def call_with_long_timeout[T](solver: Solver, call: Callable[..., T]) -> T:
    return call_guarded(solver, partial(call, seconds=LONG_TIMEOUT), LONG_TIMEOUT)


def call_with_short_timeout[T](solver: Solver, call: Callable[..., T]) -> T:
    """Call with `_SHORT_TIMEOUT`, and expect a return within a second of it."""
    timer = Deadline()
    result = call_guarded(solver, partial(call, seconds=_SHORT_TIMEOUT), _SHORT_TIMEOUT + 1)
    expect(
        timer.elapsed < _SHORT_TIMEOUT + 1,
        f"took {timer.elapsed:.1f} s on a limit of {_SHORT_TIMEOUT} s",
    )
    return result
