"""Every error that sufficit raises on purpose."""


class SufficitError(Exception):
    """The base of all of sufficit's errors."""


class InputError(SufficitError, ValueError):
    """A model, row, file or argument is not valid."""


class RowError(InputError):
    """One row is not valid. Other rows may be, with the same arguments."""


class UnsupportedError(InputError):
    """The input is valid, but this solver, or sufficit as a whole, cannot treat it exactly."""


class SolverError(SufficitError):
    """A solver crashed, or returned something that does not check."""


class TimeLimitError(SufficitError, TimeoutError):
    """Time ran out where the caller needs an answer and cannot take a `timeout` status."""
