"""Subprocesses that never outlive their caller, and one run of an external program."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SolverError
from .clock import Deadline

MAX_OUTPUT_BYTES = 1 << 28
_POLL_SECONDS = 0.02


class ProcessGroup:
    """A subprocess and its descendants, killed by `kill`, on garbage collection, or on exit."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        watched_fd, self._parent_alive_fd = os.pipe()
        try:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                pass_fds=[watched_fd] if sys.platform == "linux" else [],
                start_new_session=True,  # Ctrl-C goes to the parent, which kills the whole group
                **options,
            )
        except BaseException:
            os.close(watched_fd)
            os.close(self._parent_alive_fd)
            raise
        self.kill = weakref.finalize(self, _kill_process, self.process, self._parent_alive_fd)
        if sys.platform == "linux":
            # The kernel kills the group when the write end closes, even if the parent is killed.
            import fcntl

            fcntl.fcntl(watched_fd, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(watched_fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched_fd, fcntl.F_SETFL, os.O_ASYNC)
        os.close(watched_fd)

    def detach(self) -> None:
        """In a fork of the parent, release a process that belongs to the original."""
        self.kill.detach()
        os.close(self._parent_alive_fd)
        if self.process.stdin:
            self.process.stdin.close()
        self.process.poll()  # finds no such child, which suppresses the ResourceWarning


class ProgramRun(NamedTuple):
    exit_status: int | None
    """`None` if the program was stopped at the deadline."""
    stdout: bytes
    stderr: bytes


def run_program(
    command: Sequence[str], directory: Path, deadline: Deadline, grace_seconds: float = 0.0
) -> ProgramRun:
    """Run `command` without a shell, with its output and its `TMPDIR` in `directory`.

    At the deadline it gets SIGTERM and `grace_seconds` to print an incumbent, and is then killed.
    """
    paths = directory / "stdout", directory / "stderr"
    # Files, unlike pipes, cannot block on a descendant that outlives the program.
    with paths[0].open("wb") as stdout, paths[1].open("wb") as stderr:
        environment = os.environ | {"TMPDIR": str(directory)}
        group = ProcessGroup(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment
        )
    try:
        if (exit_status := _wait_for_exit(group.process, paths, deadline)) is None:
            group.process.terminate()
            _wait_for_exit(group.process, paths, Deadline(grace_seconds))
    finally:
        _kill_group(group.process.pid)
        group.kill()
    return ProgramRun(exit_status, *(path.read_bytes() for path in paths))


def format_exit_status(status: int) -> str:
    return (signal.strsignal(-status) or "killed") if status < 0 else f"exit status {status}"


def _wait_for_exit(
    process: subprocess.Popen[bytes], output_paths: Sequence[Path], deadline: Deadline
) -> int | None:
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(min(deadline.remaining_seconds, _POLL_SECONDS))
        if sum(path.stat().st_size for path in output_paths) > MAX_OUTPUT_BYTES:
            raise SolverError(f"printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        if process.returncode is not None or deadline.expired:
            return process.returncode


def _kill_group(group_id: int) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal.SIGKILL)


def _kill_process(process: subprocess.Popen[bytes], parent_alive_fd: int) -> None:
    if process.returncode is None:  # otherwise the id may have been reused since
        _kill_group(process.pid)
    process.kill()
    process.wait()
    os.close(parent_alive_fd)
    if process.stdin:
        process.stdin.close()
