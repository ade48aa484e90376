"""Deterministic parallel search: all workers run one slice, and then synchronise."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


class LockstepPool(ThreadPoolExecutor):
    """Up to `thread_count` threads, of which the caller's is one. The others start on demand."""

    def __init__(self, thread_count: int) -> None:
        super().__init__(max(thread_count - 1, 1))

    def run_slices[W, A, R](
        self, function: Callable[[W, A], R], workers: Sequence[W], argument: A
    ) -> list[R]:
        """Call `function(worker, argument)` for all `workers` in parallel, and wait for them."""
        futures = [self.submit(function, worker, argument) for worker in workers[1:]]
        return [function(workers[0], argument), *(future.result() for future in futures)]
