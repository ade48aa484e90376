"""The status codes of all search kernels."""

from enum import IntEnum


class KernelStatus(IntEnum):
    """Why a kernel returned, or what it established about one node."""

    PAUSED = 0
    """The work limit was reached. Another call resumes the search."""
    EXHAUSTED = 1
    """No open node is left."""
    FOUND = 2
    """The state holds a solution."""
    CANDIDATE = 3
    """The state holds a point that the caller must check in exact arithmetic."""
    NEAR_TIE = 4
    """As `CANDIDATE`, and no point of the node has a margin above the rounding tolerance."""
    STACK_FULL = 5
    """The caller must enlarge the node stack before it resumes the search."""
    PRUNED = 6
    """The node contains no solution."""
    OPEN = 7
    """The node is undecided."""
    BRANCHED = 8
    """The node was split."""
    OPTIMAL = 9
    """The node's relaxation is solved to optimality."""
