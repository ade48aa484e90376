"""Send a job to workers, each of which unpickles it once."""

import pickle
import threading
import uuid
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Self

import joblib
import numpy as np

from ...errors import InputError
from .job import BatchJob, RowResult, Task

type AttemptResults = Generator[tuple[int, RowResult], None, list[Task] | None]
type Attempt = Callable[[Iterable[Task]], AttemptResults]
"""Yields positions and results. If a worker dies, it stops and returns the lost tasks."""

PRELOADED_PAYLOADS: dict[str, Any] = {}
"""In a Dask worker, the payloads that were sent ahead of the tasks, by token."""
_thread_state = threading.local()


class SerializedJob(NamedTuple):
    token: str
    payload: Any = None
    """The pickled job, as an array so that joblib memory-maps a large one."""

    @classmethod
    def from_job(cls, job: BatchJob) -> Self:
        try:
            payload = pickle.dumps(joblib.wrap_non_picklable_objects(job, keep_wrapper=False))
        except Exception as error:
            raise InputError(
                f"the model or the solver cannot be sent to other processes ({error}); use one job"
            ) from error
        return cls(uuid.uuid4().hex, np.frombuffer(payload, np.uint8))


def run_tasks(token: str, payload: Any, *tasks: Task) -> list[tuple[int, RowResult]]:
    """Return the position and the result of each task. This runs in a worker."""
    if getattr(_thread_state, "token", None) != token:
        _thread_state.job = pickle.loads(PRELOADED_PAYLOADS.get(token, payload))
        _thread_state.token = token
    # Otherwise each `predict` of a pipeline would start parallel tasks of its own.
    with joblib.parallel_config("sequential"):
        return list(map(_thread_state.job.run_task, tasks))
