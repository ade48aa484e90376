"""Parsers for the output conventions of the SAT, MaxSAT, PB, QBF and model counting competitions.

They raise `SolverError` with a clause that follows the solver's name.
"""

import re
from decimal import Decimal
from enum import Enum

import numpy as np

from ...errors import SolverError
from ...runtime.arrays import Floats
from ...runtime.process import format_exit_status


class ProgramStatus(Enum):
    """The value lists the exit statuses that agree with the verdict. Many programs always use 0."""

    SATISFIABLE = (0, 10, 11, 30)
    OPTIMAL = (0, 10, 30)
    UNSATISFIABLE = (0, 20)
    UNKNOWN = (0, 1)


_VERDICTS = {
    b"SATISFIABLE": ProgramStatus.SATISFIABLE,
    b"OPTIMUM FOUND": ProgramStatus.OPTIMAL,
    b"UNSATISFIABLE": ProgramStatus.UNSATISFIABLE,
    b"UNKNOWN": ProgramStatus.UNKNOWN,
    b"cnf 1": ProgramStatus.SATISFIABLE,
    b"cnf 0": ProgramStatus.UNSATISFIABLE,
    b"cnf -1": ProgramStatus.UNKNOWN,
    b"SAT": ProgramStatus.SATISFIABLE,
    b"UNSAT": ProgramStatus.UNSATISFIABLE,
}
_STATUS_LINE = re.compile(
    rb"\n(?:s +(SATISFIABLE|OPTIMUM FOUND|UNSATISFIABLE|UNKNOWN)"
    rb"|s +(cnf (?:1|0|-1))(?: +\d+)*|(SAT|UNSAT))[ \r]*(?=\n)"
)
_COUNT_LINE = re.compile(rb"\n(?:c s exact arb int|s p?mc) +(\d+)[ \r]*(?=\n)")


def parse_verdict(output: bytes, exit_status: int = 0) -> ProgramStatus:
    verdicts = [_VERDICTS[b"".join(match)] for match in _STATUS_LINE.findall(b"\n%b\n" % output)]
    if not verdicts:
        raise SolverError(f"printed no valid 's' line ({format_exit_status(exit_status)})")
    if ProgramStatus.UNSATISFIABLE in verdicts and len(set(verdicts)) > 1:
        raise SolverError("printed contradictory 's' lines")
    _check_exit_status(verdicts[-1], exit_status)
    return verdicts[-1]


def parse_assignment(output: bytes, variable_count: int) -> Floats | None:
    """Return 1 or 0 per variable from the `v` lines, or `None` if there are none.

    They hold DIMACS literals, OPB literals or one bit per variable. An omitted variable is false,
    and a later value replaces an earlier one.
    """
    lines = [line[2:].strip() for line in output.split(b"\n") if line[:2] in (b"v ", b"V ")]
    if not lines:
        return None
    assignment = np.zeros(variable_count + 1)
    if all(re.fullmatch(rb"[01]+", line) and len(line) >= variable_count for line in lines):
        assignment[1:] = np.frombuffer(lines[-1][:variable_count], np.uint8) - ord("0")
        return assignment[1:]
    try:
        literals = np.fromstring(b" ".join(lines).replace(b"x", b""), np.int64, sep=" ")
    except ValueError:
        raise SolverError("printed a 'v' line that is not a list of literals") from None
    literals = literals[(-variable_count <= literals) & (literals <= variable_count)]
    assignment[np.abs(literals)] = literals > 0
    return assignment[1:]


def parse_objective(output: bytes) -> int | None:
    """Return the value on the last `o` line."""
    values = re.findall(rb"\no +(-?\d{1,30})[ \r]*(?=\n)", b"\n%b\n" % output)
    return int(values[-1]) if values else None


def parse_count(output: bytes, exit_status: int = 0) -> int | None:
    """Return the exact model count, or `None` if the program gave up."""
    output = b"\n%b\n" % output
    if b"\nc s approx " in output:
        raise SolverError("printed an approximate count, whose epsilon and delta are unknown")
    counts = {int(Decimal(digits.decode())) for digits in _COUNT_LINE.findall(output)}
    if not counts or _STATUS_LINE.search(output):
        verdict = parse_verdict(output, exit_status)
        if verdict is ProgramStatus.UNKNOWN:
            return None
        if verdict is ProgramStatus.UNSATISFIABLE:
            counts.add(0)
        elif not any(counts):
            raise SolverError("printed SATISFIABLE without a positive 'c s exact arb int' count")
    if len(counts) > 1:
        raise SolverError("printed contradictory counts")
    count = counts.pop()
    _check_exit_status(
        ProgramStatus.SATISFIABLE if count else ProgramStatus.UNSATISFIABLE, exit_status
    )
    return count


def _check_exit_status(verdict: ProgramStatus, exit_status: int) -> None:
    if exit_status not in verdict.value:
        status = format_exit_status(exit_status)
        raise SolverError(f"printed {verdict.name} but ended with {status}")
