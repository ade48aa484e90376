"""Store finished rows on disk in completion order, and read them back in input order."""

import hashlib
import pickle
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...runtime.json_lines import JsonLinesLog
from .job import Record, RowResult

_UNFINISHED = -1
_PREFIX_LENGTH = 8


def get_checkpoint_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial.jsonl")


class CheckpointLog:
    """Each line is a row's first record, with a `key`: a hash of the job, the row and its number.

    A rerun reuses a line exactly if it would run the same query on the same row. A `position` is
    a row's index in this run.
    """

    def __init__(self, row_count: int, path: Path | None, fingerprint: str) -> None:
        self._log, self._fingerprint = JsonLinesLog(path), fingerprint
        self._offsets = array("q", [_UNFINISHED]) * row_count
        self.unused_rows: dict[str, tuple[int, str]] = {}
        """The offset and status, by key, of each earlier row that this run has not reused."""
        for offset, line in self._log.scan_records():
            with suppress(LookupError, TypeError):
                if line["status"] != "error":
                    self.unused_rows[line["key"]] = offset, line["status"]

    def __len__(self) -> int:
        return len(self._offsets)

    def compute_key(self, number: int, row: Any) -> str:
        if self._log.path is None:
            return ""
        content = pickle.dumps((self._fingerprint, number, row))
        digest = hashlib.blake2b(content, digest_size=12).hexdigest()
        return self._fingerprint[:_PREFIX_LENGTH] + digest

    def reuse_row(self, position: int, key: str) -> str | None:
        """Fill `position` from an earlier run and return the status, or `None` without a match."""
        self._offsets[position], status = self.unused_rows.pop(key, (_UNFINISHED, None))
        return status

    def add_row(self, position: int, key: str, result: RowResult) -> None:
        first, *others = result.records
        line = {"key": key} | first | ({"other_records": others} if others else {})
        self._offsets[position] = self._log.append(line)

    def is_finished(self, position: int) -> bool:
        return position < len(self) and self._offsets[position] != _UNFINISHED

    def read_records(self, position: int) -> list[Record]:
        line = self._log.read(self._offsets[position])
        del line["key"]
        return [line, *line.pop("other_records", ())]

    def remove_own_rows(self) -> None:
        """Keep only the rows of other jobs, unless a larger run of this job is unfinished."""
        prefix = self._fingerprint[:_PREFIX_LENGTH]
        if not any(key.startswith(prefix) for key in self.unused_rows):
            self._log.retain_records(offset for offset, _ in self.unused_rows.values())

    def close(self) -> None:
        self._log.close()
