"""Run tasks as futures on a Dask cluster."""

from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin, as_completed

from ...errors import InputError, SolverError
from .job import RowResult, Task
from .serialization import PRELOADED_PAYLOADS, Attempt, AttemptResults, SerializedJob, run_tasks

_CONNECT_TIMEOUT = 10
_CHUNK_SECONDS = 0.2
"""The target duration of one future, which amortizes the scheduler's overhead."""


class _JobPlugin(WorkerPlugin):  # type: ignore[misc]
    """Unlike scattered data, a plug-in also reaches the workers that replace dead ones."""

    def __init__(self, job: SerializedJob) -> None:
        self.name, self._payload = job

    def setup(self, worker: Any) -> None:
        PRELOADED_PAYLOADS[self.name] = self._payload

    def teardown(self, worker: Any) -> None:
        PRELOADED_PAYLOADS.pop(self.name, None)


@contextmanager
def open_cluster(scheduler: Any, job: SerializedJob) -> Iterator[Attempt]:
    """Send `job` to every worker of `scheduler`, which is an address or a client."""
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, Client):
            client = stack.enter_context(_connect_client(scheduler))
        with _report_lost_scheduler(client):
            client.register_plugin(_JobPlugin(job))
        try:
            yield partial(_submit_tasks, client, job.token)
        finally:
            if client.status == "running":
                with suppress(OSError):
                    client.unregister_worker_plugin(job.token)


def _connect_client(address: Any) -> Client:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address} ({error}); check the address"
        ) from error


@contextmanager
def _report_lost_scheduler(client: Client) -> Iterator[None]:
    address = getattr(client.scheduler, "address", "its address")
    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, OSError | CancelledError):
            raise
        raise SolverError(
            f"lost the connection to the Dask scheduler at {address}; restart it, and rerun"
        ) from error


def _submit_tasks(client: Client, token: str, tasks: Iterable[Task]) -> AttemptResults:
    """Keep two futures in flight for each worker thread."""
    remaining, chunk_size = iter(tasks), 1
    chunks: dict[Any, list[Task]] = {}
    lost_tasks: list[Task] = []
    with _report_lost_scheduler(client):
        max_futures = 2 * max(sum(client.nthreads().values()), 1)
        completed = as_completed(loop=client.loop)
        while True:
            while len(chunks) < max_futures and not lost_tasks:
                if not (chunk := list(islice(remaining, chunk_size))):
                    break
                future = client.submit(partial(_run_chunk, token, chunk), pure=False)
                chunks[future] = chunk
                completed.add(future)
            if not chunks:
                return lost_tasks or None
            chunk = chunks.pop(future := next(completed))
            try:
                results, seconds = future.result()
            except KilledWorker:
                lost_tasks += chunk
                continue
            chunk_size = max(1, min(2 * chunk_size, int(_CHUNK_SECONDS * len(chunk) / seconds)))
            yield from results


def _run_chunk(token: str, tasks: list[Task]) -> tuple[list[tuple[int, RowResult]], float]:
    start = perf_counter()
    return run_tasks(token, None, *tasks), perf_counter() - start
