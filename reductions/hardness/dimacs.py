"""Readers for DIMACS graphs and CNFs as they are found in public collections."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...errors import InputError
from .checks import MAX_ITEMS

type _Line = tuple[str, list[str]]
"""The location for error messages, and the tokens."""


def read_graph(path: str | os.PathLike[str]) -> tuple[int, list[tuple[int, int]]]:
    """Return the number of vertices, and the distinct edges with vertices counted from 0."""
    lines = _read_lines(path)
    n, declared = _parse_header(lines, path, ("edge", "edges", "col", "clq"))
    edges = []
    for location, tokens in lines:
        if tokens[0] == "n":  # a vertex's weight
            continue
        endpoints = _parse_integers(tokens[1:3], location) if tokens[0] == "e" else []
        if len(endpoints) != 2:
            raise InputError(f"{location}: expected 'e VERTEX VERTEX', not {' '.join(tokens)!r}")
        if not 1 <= min(endpoints) <= max(endpoints) <= n:
            raise InputError(f"{location}: vertices must be from 1 to {n}, not {endpoints}")
        edges.append((min(endpoints) - 1, max(endpoints) - 1))
    if len(edges) < declared != 2 * len(edges):  # some collections count both directions
        raise InputError(f"{path} declares {declared} edges but has {len(edges)}; is it cut short?")
    return n, list(dict.fromkeys(edges))


def read_cnf(path: str | os.PathLike[str]) -> tuple[int, list[list[int]]]:
    """Return the number of variables and the clauses."""
    lines = _read_lines(path)
    n, declared = _parse_header(lines, path, ("cnf",))
    clauses: list[list[int]] = [[]]
    for location, tokens in lines:
        for literal in _parse_integers(tokens, location):
            if abs(literal) > n:
                raise InputError(
                    f"{location}: literal {literal} is past the {n} declared variables"
                )
            if literal:
                clauses[-1].append(literal)
            else:
                clauses.append([])
    if not clauses[-1]:  # otherwise the last clause just lacks its 0
        clauses.pop()
    if len(clauses) != declared:
        raise InputError(f"{path} declares {declared} clauses but has {len(clauses)}")
    return n, clauses


def _read_lines(path: str | os.PathLike[str]) -> Iterator[_Line]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    for number, line in enumerate(text.lower().split("\n"), start=1):
        if (tokens := line.split()) and not tokens[0].startswith("c"):
            if tokens[0] == "%":  # SATLIB ends its files with this line and a 0
                return
            yield f"{path}, line {number}", tokens


def _parse_header(
    lines: Iterator[_Line], path: str | os.PathLike[str], formats: tuple[str, ...]
) -> tuple[int, int]:
    location, tokens = next(lines, (os.fspath(path), []))
    if len(tokens) != 4 or tokens[0] != "p" or tokens[1] not in formats:
        raise InputError(
            f"{location}: expected the problem line 'p {formats[0]} N M', "
            f"not {' '.join(tokens)!r:.60}; comments start with 'c'"
        )
    n, m = _parse_integers(tokens[2:], location)
    if not 0 <= n <= MAX_ITEMS or m < 0:
        raise InputError(f"{location}: the sizes must be from 0 to the limit of {MAX_ITEMS:,}")
    return n, m


def _parse_integers(tokens: list[str], location: str) -> list[int]:
    try:
        return list(map(int, tokens))
    except ValueError:
        raise InputError(
            f"{location}: expected whole numbers, not {' '.join(tokens)!r:.60}"
        ) from None
