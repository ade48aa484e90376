"""Reads and writes certificate files. docs/certificates.md describes the format."""

import gzip
import hashlib
import json
import os
import zlib
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from ..models.forest import Forest
from ..models.network import Network
from ..runtime.files import write_atomically

FORMAT_NAME, FORMAT_VERSION = "sufficit-certificate", 1
MAX_BYTES = 64 << 20
"""The limit on the decompressed JSON."""


def write_certificate(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    document = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **fields}
    content = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
    if len(content) > MAX_BYTES:
        raise UnsupportedError(f"the certificate would exceed the limit of {MAX_BYTES >> 20} MB")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(gzip.compress(content, 6, mtime=0))


def read_certificate(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        with gzip.open(name) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it expands past the limit of {MAX_BYTES >> 20} MB")
        # An empty list takes 3 bytes of JSON and 64 of memory. No real step takes fewer than 6.
        if content.count(b"[") + content.count(b"{") > MAX_BYTES // 6:
            raise ValueError(f"it has more than {MAX_BYTES // 6:,} lists and objects")
        document = json.loads(content)
    except RecursionError:
        raise InputError(f"cannot read the certificate {name}: it is nested too deeply") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", "") or error
        raise InputError(f"cannot read the certificate {name}: {cause}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise InputError(f"{name} is not a certificate: its format is not {FORMAT_NAME!r}")
    if document.get("version") != FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {document.get('version')!r:.20}, "
            f"but this release reads version {FORMAT_VERSION}"
        )
    return document


def hash_model(core: Network | Forest) -> str:
    """Return the SHA-256 of the imported model's arrays, as little-endian float64."""
    arrays: list[Any] = [core.cells.start, core.cells.low, core.cells.high]
    if isinstance(core, Forest):
        arrays += [core.roots, core.feature, core.edge_start, core.edges, core.children]
        arrays += [core.leaf_values, core.base]
    else:
        arrays += [core.flag_column, core.value_column]
        arrays += [a for layer in core.layers for a in (layer.weights, layer.bias, layer.relu_mask)]
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(
            np.append(array.size, np.where(array == array, array, np.nan)).astype("<f8").tobytes()
        )
    return digest.hexdigest()
