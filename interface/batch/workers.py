"""Run tasks through joblib or Dask, and recover from the death of a worker."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, cast

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import LokyBackend, get_active_backend

from ...errors import SolverError, UnsupportedError
from ...runtime.garbage_collection import raise_gc_threshold
from .job import BatchJob, RowResult, Task, make_error_result
from .serialization import Attempt, AttemptResults, SerializedJob, run_tasks

type Results = Generator[tuple[int, RowResult]]

_IDLE_TIMEOUT = 30
"""Seconds for which workers, which hold a copy of the model, wait for another batch."""
_MAX_CONSECUTIVE_FAILURES = 3


def run_in_workers(
    job: BatchJob, tasks: Iterator[Task], n_jobs: int | None, scheduler: Any
) -> Results:
    """Yield the position and the result of each task, in completion order."""
    if scheduler is not None:
        try:
            from .cluster import open_cluster
        except ImportError:
            raise UnsupportedError("a scheduler needs Dask; install sufficit[dask]") from None
        with open_cluster(scheduler, SerializedJob.from_job(job)) as attempt:
            yield from _RetryingRunner(attempt).run(tasks)
    elif (worker_count := joblib.effective_n_jobs(n_jobs)) == 1:
        yield from map(job.run_task, tasks)
    else:
        options: dict[str, Any] = {"n_jobs": worker_count}
        if isinstance(get_active_backend()[0], LokyBackend):  # else the caller's `parallel_config`
            options["backend"] = LokyBackend(
                nesting_level=0,
                idle_worker_timeout=_IDLE_TIMEOUT,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
            )
        attempt = partial(_run_with_joblib, SerializedJob.from_job(job), options)
        yield from _RetryingRunner(attempt).run(tasks)


class _RetryingRunner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._failure_count = attempt, 0

    def _run_attempt(self, tasks: Iterable[Task]) -> AttemptResults:
        with closing(self._attempt(tasks)) as results:
            while True:
                try:
                    result = next(results)
                except StopIteration as stop:
                    return cast(list[Task] | None, stop.value)
                self._failure_count = 0
                yield result

    def run(self, tasks: Iterator[Task]) -> Results:
        while (lost_tasks := (yield from self._run_attempt(tasks))) is not None:
            yield from self._bisect_tasks(lost_tasks)

    def _bisect_tasks(self, tasks: list[Task]) -> Results:
        """Retry `tasks`, and halve the lost ones until the task that kills its worker is alone."""
        if not tasks or not (lost_tasks := (yield from self._run_attempt(tasks))):
            return
        if len(tasks) > 1:
            yield from self._bisect_tasks(lost_tasks[: len(lost_tasks) // 2])
            yield from self._bisect_tasks(lost_tasks[len(lost_tasks) // 2 :])
        else:
            self._failure_count += 1
            error = SolverError("the worker died, perhaps for lack of memory; try fewer jobs")
            if self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
                raise error
            yield tasks[0].position, make_error_result(tasks[0].number, error)


def _run_with_joblib(
    job: SerializedJob, options: dict[str, Any], tasks: Iterable[Task]
) -> AttemptResults:
    remaining, pending = iter(tasks), dict[int, Task]()
    lock, stopped = threading.Lock(), threading.Event()

    def dispatch_tasks() -> Iterator[Any]:
        """joblib advances this from its own threads."""
        while True:
            with lock:
                if stopped.is_set() or (task := next(remaining, None)) is None:
                    return
                pending[task.position] = task
            yield joblib.delayed(run_tasks)(*job, task)

    def stop_dispatch() -> list[Task]:
        with lock:
            stopped.set()
            return list(pending.values())

    try:
        results = joblib.Parallel(return_as="generator_unordered", **options)(dispatch_tasks())
        try:
            for [(position, result)] in results:
                del pending[position]
                yield position, result
        finally:
            with warnings.catch_warnings(action="ignore"), closing(results):
                stop_dispatch()  # joblib warns about the tasks that an interruption cancels
    except TerminatedWorkerError:
        return stop_dispatch()
    return None


def _initialize_worker(parent_pid: int) -> None:
    raise_gc_threshold()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends its workers
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid or os.name == "nt":
        time.sleep(0.2)
    os._exit(1)
