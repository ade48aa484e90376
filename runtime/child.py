"""Worker processes for solvers that cannot be interrupted, or that may crash.

A worker is a fresh interpreter that exchanges pickles over pipes. Unlike `multiprocessing`, it
never runs the user's script again, so scripts need no `__main__` guard.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

from ..errors import SolverError, SufficitError, TimeLimitError
from .clock import Deadline
from .process import ProcessGroup, format_exit_status

GRACE_SECONDS = 0.4
"""Seconds past its time limit in which a solver may still return its incumbent."""

_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import _serve_requests; _serve_requests()"
)
_workers: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
_idle_workers: list[WorkerProcess] = []
_parent_pipe: IO[bytes] | None = None


def run_in_child[T](
    name: str,
    function: Callable[..., T],
    *arguments: Any,
    seconds: float,
    imports: Sequence[str] = (),
    on_report: Callable[[Any], None] | None = None,
) -> T:
    """Make one `Child.call` in an idle worker from the pool."""
    try:
        worker = _idle_workers.pop()
    except IndexError:
        worker = WorkerProcess()
    try:
        return worker.call(
            name, function, *arguments, seconds=seconds, imports=imports, on_report=on_report
        )
    finally:
        _idle_workers.append(worker)


def report(value: Any) -> None:
    """In a worker, send a partial result to the caller's `on_report`, in case of a kill."""
    if _parent_pipe is not None:
        _send_message(_parent_pipe, ("report", value))


class WorkerProcess:
    """One worker, started on first use and again after a kill. One thread uses it at a time."""

    def __init__(self) -> None:
        self._group: ProcessGroup | None = None
        _workers.add(self)

    @property
    def is_alive(self) -> bool:
        """Whether the process, and so the state of earlier calls, still exists."""
        return self._group is not None and self._group.process.poll() is None

    def call[T](
        self,
        name: str,
        function: Callable[..., T],
        *arguments: Any,
        seconds: float,
        imports: Sequence[str] = (),
        on_report: Callable[[Any], None] | None = None,
    ) -> T:
        """Return `function(*arguments)`, for a function at the top of an importable module.

        After `seconds`, or on Ctrl-C, the worker is killed; the former raises `TimeLimitError`.
        A crash or a foreign exception becomes a `SolverError` about the solver `name`.
        A worker that is still loading that module or `imports` is not killed at the time limit, so
        that repeated calls with short limits make progress.
        """
        deadline, reply = Deadline(seconds), None
        try:
            if not self.is_alive:
                self._start_process()
            for module in sorted({function.__module__, *imports} - self._imported_modules):
                self._send_request(_import_module, (module,))
                self._imported_modules.add(module)
                self._pending_import_count += 1
            while self._pending_import_count and self._wait_for_reply(name, deadline):
                self._pending_import_count -= 1
            if not self._pending_import_count:
                self._send_request(function, arguments)
                if not (reply := self._wait_for_reply(name, deadline, on_report)):
                    self.close()
        except BaseException:
            self.close()
            raise
        if reply is None:
            raise TimeLimitError(f"solver {name!r} was stopped at the time limit")
        kind, value = reply
        if kind == "return":
            return cast(T, value)
        if isinstance(value, SufficitError):
            raise value
        raise SolverError(f"solver {name!r} failed: {value}")

    def close(self) -> None:
        """Kill the worker, and any program that it started."""
        if (group := self._group) is not None:
            self._group = None
            group.kill()

    def _send_request(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        assert self._group and self._group.process.stdin
        with suppress(BrokenPipeError):  # `_wait_for_reply` reports the crash
            _send_message(self._group.process.stdin, (function, arguments))

    def _wait_for_reply(
        self, name: str, deadline: Deadline, on_report: Callable[[Any], None] | None = None
    ) -> tuple[str, Any] | None:
        """Wait for the reply to the oldest request, or return `None` at the deadline."""
        assert self._group
        while True:
            with suppress(Empty):
                if (
                    message := self._replies.get(timeout=min(deadline.remaining_seconds, 0.2))
                ) is None:
                    status = format_exit_status(self._group.process.wait())
                    raise SolverError(f"solver {name!r} crashed ({status})")
                kind, value = pickle.loads(message)
                if kind != "report":
                    return kind, value
                if on_report:
                    on_report(value)
            if deadline.expired:
                return None

    def _start_process(self) -> None:
        self.close()
        self._imported_modules: set[str] = set()
        self._pending_import_count = 0
        self._group = ProcessGroup(
            [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._replies = _start_reader_thread(self._group.process.stdout)

    def _detach_process(self) -> None:
        if self._group is not None:
            self._group.detach()
            self._group = None


def _send_message(pipe: IO[bytes], message: object) -> None:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    unsent = memoryview(len(body).to_bytes(8) + body)
    while unsent:
        unsent = unsent[pipe.write(unsent) :]


def _start_reader_thread(
    pipe: IO[bytes] | None, on_eof: Callable[[], None] = lambda: None
) -> SimpleQueue[bytes | None]:
    """Return a queue of the pipe's messages, which ends with `None`."""
    assert pipe is not None
    messages: SimpleQueue[bytes | None] = SimpleQueue()

    def read(size: int) -> bytes:
        chunks = []
        while size:
            chunks.append(pipe.read(min(size, 1 << 16)))
            if not chunks[-1]:
                raise EOFError
            size -= len(chunks[-1])
        return b"".join(chunks)

    def read_messages() -> None:
        with pipe, suppress(EOFError):
            while True:
                messages.put(read(int.from_bytes(read(8))))
        messages.put(None)
        on_eof()

    threading.Thread(target=read_messages, daemon=True, name="sufficit-pipe").start()
    return messages


def _import_module(module: str) -> None:
    import_module(module)


def _serve_requests() -> None:
    global _parent_pipe
    requests, _parent_pipe = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    null_fd = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_fd, 0)
    os.dup2(null_fd, 1)  # keeps a solver's output out of the pipe
    for request in iter(_start_reader_thread(requests, lambda: os._exit(0)).get, None):
        try:
            function, arguments = pickle.loads(request)
            _send_message(_parent_pipe, ("return", function(*arguments)))
        except SufficitError as error:
            _send_message(_parent_pipe, ("raise", error))
        except Exception as error:  # noqa: BLE001 - the parent raises it
            _send_message(_parent_pipe, ("raise", f"{type(error).__name__}: {error}"))


@atexit.register
def close_workers() -> None:
    """Kill every worker. They start again when needed."""
    for worker in list(_workers):
        worker.close()


def _detach_workers() -> None:
    for worker in list(_workers):
        worker._detach_process()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_detach_workers)
