"""Atomic file writes, and the validation of output paths."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, with the same suffix. On success it replaces `path`."""
    check_destination(path)
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        try:
            yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:  # not a file error: TimeLimitError is an OSError too
            raise
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from error


def check_destination(path: str | os.PathLike[str], *sources: str | os.PathLike[str]) -> None:
    """Refuse, before any work is done, a path that cannot be written or is one of the inputs."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        problem = "it is not a regular file"
    elif target.exists() and not os.access(target, os.W_OK):
        problem = "it is read-only"
    elif not target.parent.is_dir():
        problem = "its directory does not exist"
    elif not os.access(target.parent, os.W_OK):
        problem = "its directory is read-only"
    elif any(target == Path(source).resolve() for source in sources):
        problem = "this command already uses that file"
    else:
        return
    raise InputError(f"cannot write {os.fspath(path)}: {problem}; choose another path")
