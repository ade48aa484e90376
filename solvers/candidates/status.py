"""The result of one step of a candidate search, by the status of its kernel."""

from ...runtime.jit.status import KernelStatus
from ..contract import Stop

STOPS = {
    KernelStatus.PAUSED: Stop.LIMIT,
    KernelStatus.FOUND: Stop.SOLVED,
    KernelStatus.EXHAUSTED: Stop.INFEASIBLE,
}
