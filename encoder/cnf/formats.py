"""Writers for the competition formats: DIMACS CNF, WCNF, OPB and QDIMACS.

Each yields chunks of bytes, so that the caller can check a deadline between them. Clauses are
formatted by lookup in a table of tokens, which is several times faster than `str.join`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ...runtime.arrays import Ints
from .formula import Cnf, LinearConstraint, Qbf, Terms

_CLAUSES_PER_CHUNK = 50_000

type _TokenTable = NDArray[np.uint8]
"""One token per row. Zero bytes are padding."""


def format_cnf(
    cnf: Cnf, comments: Iterable[str] = (), projection: Sequence[int] | None = None
) -> Iterator[bytes]:
    """With a `projection`, write the format of the model counting competition."""
    lines = [*(f"c {text}" for text in comments), f"p cnf {cnf.n_variables} {len(cnf.clauses)}"]
    if projection:
        variables = _join_numbers(projection)
        lines += "c t pmc", f"c p show {variables}", f"c ind {variables}"
    elif projection is not None:
        lines.append("c t mc")
    yield _join_lines(lines)
    yield from _format_dimacs_clauses(cnf)


def format_wcnf(cnf: Cnf, objective: Terms, comments: Iterable[str] = ()) -> Iterator[bytes]:
    """Write weighted partial MaxSAT with a `p wcnf` line. Each term becomes a soft unit clause."""
    hard_weight = sum(weight for _, weight in objective) + 1
    header = f"p wcnf {cnf.n_variables} {len(cnf.clauses) + len(objective)} {hard_weight}"
    yield _join_lines([*(f"c {text}" for text in comments), header])
    for chunk in _format_dimacs_clauses(cnf):
        yield (b"\n" + chunk[:-1]).replace(b"\n", b"\n%d " % hard_weight)[1:] + b"\n"
    yield _join_lines(f"{weight} {-literal} 0" for literal, weight in objective)


def format_opb(
    cnf: Cnf,
    constraints: Sequence[LinearConstraint],
    objective: Terms,
    comments: Iterable[str] = (),
) -> Iterator[bytes]:
    """Write linear OPB, which has no negated literals and no constant in its objective.

    So a negative literal in `objective` is replaced by a new variable, equal to it.
    """
    if not (cnf.clauses or constraints):
        cnf = _add_dummy_clause(cnf)
    definitions, positive_objective, variable_count = [], [], cnf.n_variables
    for literal, weight in objective:
        if literal < 0:
            variable_count += 1
            definitions.append(LinearConstraint(((-literal, 1), (variable_count, 1)), 1, True))
        positive_objective.append(f"+{weight} x{literal if literal > 0 else variable_count}")
    row_count = len(cnf.clauses) + len(constraints) + len(definitions)
    lines = [f"* #variable= {variable_count} #constraint= {row_count}"]
    lines += (f"* {text}" for text in comments)
    yield _join_lines([*lines, *([f"min: {' '.join(positive_objective)} ;"] if objective else [])])
    for terms, bound, is_equality in chain(constraints, definitions):
        left = " ".join([f"+{w} x{v}" if v > 0 else f"-{w} x{-v}" for v, w in terms])
        right = bound - sum(weight for literal, weight in terms if literal < 0)
        yield f"{left} {'=' if is_equality else '>='} {right} ;\n".encode()
    # A clause with k negative literals has the right-hand side 1 - k.
    max_length = max(map(len, cnf.clauses), default=0)
    endings = [b">= %d ;\n" % (1 - k) for k in range(max_length + 1)]
    table = _build_token_table(cnf.n_variables, b"+1 x", b"-1 x", endings)
    for literals, ends in _flatten_clauses(cnf):
        negative_counts = np.diff(np.append(0, np.cumsum(literals < 0))[ends], prepend=0)
        yield _look_up_tokens(table, cnf, literals, ends, negative_counts)


def format_qdimacs(qbf: Qbf, comments: Iterable[str] = ()) -> Iterator[bytes]:
    """QDIMACS allows no empty matrix or block, and quantifies only variables that occur."""
    cnf = qbf.cnf if qbf.cnf.clauses else _add_dummy_clause(qbf.cnf)
    occurs = np.zeros(cnf.n_variables + 1, bool)
    for literals, _ in _flatten_clauses(cnf):
        occurs[np.abs(literals)] = True
    outer, universal = ([v for v in block if occurs[v]] for block in (qbf.outer, qbf.universal))
    occurs[outer + universal] = False
    inner = np.flatnonzero(occurs).tolist()
    blocks = [("e", outer), ("a", universal), ("e", inner)] if universal else [("e", outer + inner)]
    lines = [*(f"c {text}" for text in comments), f"p cnf {cnf.n_variables} {len(cnf.clauses)}"]
    yield _join_lines(lines + [f"{kind} {_join_numbers(block)}" for kind, block in blocks if block])
    yield from _format_dimacs_clauses(cnf)


def _add_dummy_clause(cnf: Cnf) -> Cnf:
    return Cnf(cnf.n_variables + 1, [*cnf.clauses, [cnf.n_variables + 1]])


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("ascii")


def _join_numbers(numbers: Iterable[int]) -> str:
    return " ".join(map(str, [*numbers, 0]))


def _format_dimacs_clauses(cnf: Cnf) -> Iterator[bytes]:
    table = _build_token_table(cnf.n_variables, b"", b"-", [b"0\n"])
    for literals, ends in _flatten_clauses(cnf):
        yield _look_up_tokens(table, cnf, literals, ends, 0)


def _flatten_clauses(cnf: Cnf) -> Iterator[tuple[Ints, Ints]]:
    """Yield, per chunk, the concatenated literals and the end index of each clause."""
    for start in range(0, len(cnf.clauses), _CLAUSES_PER_CHUNK):
        clauses = cnf.clauses[start : start + _CLAUSES_PER_CHUNK]
        ends = np.cumsum(np.fromiter(map(len, clauses), np.int64, len(clauses)))
        yield np.fromiter(chain.from_iterable(clauses), np.int64, ends[-1]), ends


def _build_token_table(
    variable_count: int, positive_prefix: bytes, negative_prefix: bytes, endings: list[bytes]
) -> _TokenTable:
    """Row `variable_count + literal` is that literal's token. The rows of `endings` follow."""
    prefix_width, digit_count = len(negative_prefix), len(str(variable_count))
    width = max(prefix_width + digit_count + 1, *map(len, endings))
    table = np.zeros((2 * variable_count + 1 + len(endings), width), np.uint8)
    positive = table[variable_count : 2 * variable_count + 1]
    quotients = np.arange(variable_count + 1, dtype=np.uint32)
    for column in range(prefix_width + digit_count - 1, prefix_width - 1, -1):
        positive[:, column] = (quotients % 10 + ord("0")) * (quotients > 0)
        quotients //= 10
    positive[:, -1] = ord(" ")
    table[:variable_count] = positive[:0:-1]
    table[:variable_count, :prefix_width] = list(negative_prefix)
    positive[:, : len(positive_prefix)] = list(positive_prefix)
    table[-len(endings) :] = np.array(endings, f"S{width}").view(np.uint8).reshape(-1, width)
    return table


def _look_up_tokens(
    table: _TokenTable, cnf: Cnf, literals: Ints, ends: Ints, ending_indices: Ints | int
) -> bytes:
    rows = np.insert(literals, ends, cnf.n_variables + 1 + ending_indices) + cnf.n_variables
    return table.take(rows, axis=0).tobytes().translate(None, b"\0")
