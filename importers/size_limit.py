"""Reads a plain or gzipped file, up to a size limit."""

import gzip
import os
import zlib
from pathlib import Path

from ..errors import InputError

_CHUNK_BYTES = 2**22


def read_limited_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    name, chunks, size = os.fspath(path), list[bytes](), 0
    try:
        is_too_large = Path(name).stat().st_size > max_bytes
        with gzip.open(name) if name.lower().endswith(".gz") else Path(name).open("rb") as file:
            while not is_too_large and (chunk := file.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                size += len(chunk)
                is_too_large = size > max_bytes
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', '') or error}") from None
    if is_too_large:
        raise InputError(f"{name} is larger than the limit of {max_bytes >> 20} MB")
    return b"".join(chunks)
