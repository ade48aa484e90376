"""An S-expression reader for VNN-LIB files."""

import re
from collections.abc import Iterator

from ...errors import InputError
from ...runtime.clock import Deadline

MAX_DEPTH = 100
type Expression = str | tuple[Expression, ...]

_CHUNK_LENGTH = 2**18
_COMMENT = re.compile(r";[^\n]*")
_SPACED_INDEX = re.compile(r"\[[^][() ]* [^][()]*\]")
# An innermost list on one line is a single token, since most of a file consists of those.
_TOKEN = re.compile(r'\([^()"\n]*\)|[()\n]|"[^"\n]*"|[^\s()]+')


def parse_expressions(
    text: str, deadline: Deadline
) -> Iterator[tuple[int, tuple[Expression, ...]]]:
    """Yield each top-level list with the number of the line on which it starts."""
    stack: list[list[Expression]] = []
    line = start_line = 1
    for tokens in _tokenize_chunks(text):
        deadline.raise_if_expired()
        # Sharing repeated lists saves both splitting and memory.
        innermost_lists: dict[str, tuple[str, ...]] = {}
        for token in tokens:
            completed: tuple[Expression, ...]
            if token == "\n":
                line += 1
                continue
            if token[0] == "(":
                if not stack:
                    start_line = line
                elif len(stack) == MAX_DEPTH:
                    raise InputError(f"line {line}: brackets nest past the limit of {MAX_DEPTH}")
                if token == "(":
                    stack.append([])
                    continue
                if token not in innermost_lists:
                    innermost_lists[token] = tuple(token[1:-1].split())
                completed = innermost_lists[token]
            elif not stack:
                raise InputError(
                    f"line {line}: expected an opening bracket, not {format_expression(token)}"
                )
            elif token == ")":
                completed = tuple(stack.pop())
            else:
                stack[-1].append(token)
                continue
            if stack:
                stack[-1].append(completed)
            else:
                yield start_line, completed
    if stack:
        raise InputError(f"line {start_line}: a bracket opened here is never closed")


def format_expression(expression: Expression) -> str:
    """Quote the first 60 characters of `expression` for an error message."""
    text = _serialize_expression(expression)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _tokenize_chunks(text: str) -> Iterator[list[str]]:
    text = _COMMENT.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    start = 0
    while start < len(text):
        end = text.find(")", start + _CHUNK_LENGTH) + 1 or len(text)
        chunk = _SPACED_INDEX.sub(lambda match: match[0].replace(" ", ""), text[start:end])
        yield _TOKEN.findall(chunk)
        start = end


def _serialize_expression(expression: Expression) -> str:
    if isinstance(expression, str):
        return expression
    return f"({' '.join(map(_serialize_expression, expression[:30]))})"
