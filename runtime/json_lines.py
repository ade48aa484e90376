"""An append-only JSON Lines file, from which an interrupted run resumes."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import write_atomically


class JsonLinesLog:
    """Records are addressed by byte offset. Without `path`, the file is temporary."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        with self._translate_errors():
            self._file = tempfile.TemporaryFile() if path is None else path.open("a+b")  # noqa: SIM115

    def scan_records(self) -> Iterator[tuple[int, Any]]:
        """Yield each offset and record, and truncate a last line that an interruption cut."""
        offset = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.truncate(offset)
                return
            with suppress(ValueError):
                yield offset, json.loads(line)
            offset += len(line)

    def append(self, record: Any) -> int:
        """Write and flush `record`, and return its offset."""
        with self._translate_errors():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(f"{json.dumps(record, default=str)}\n".encode())
            self._file.flush()
        return offset

    def read(self, offset: int) -> Any:
        return json.loads(self._read_line(offset))

    def retain_records(self, offsets: Iterable[int]) -> None:
        """Replace the file by the records at `offsets`, and close it."""
        if self.path is not None:
            with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(map(self._read_line, offsets))
                self._file.close()
        self.close()

    def close(self) -> None:
        """Close the file, and delete it if it is empty."""
        with suppress(OSError):  # `append` has already reported a full disk
            self._file.close()
        if self.path is not None and self.path.exists() and not self.path.stat().st_size:
            self.path.unlink()

    def _read_line(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = self.path or f"a temporary file in {tempfile.gettempdir()}"
            raise InputError(
                f"cannot write {name}: {error.strerror}; correct that, and rerun"
            ) from error
