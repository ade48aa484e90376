"""Terminal output, with control characters in user text escaped."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_RESULT_STREAM: ContextVar[TextIO] = ContextVar("result_stream")


def escape_controls(text: object) -> str:
    """Replace control characters, including line breaks, by their escape sequences."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    )


def print_notice(message: str) -> None:
    print(f"sufficit: {escape_controls(message)}", file=sys.stderr, flush=True)


def get_result_stream() -> TextIO:
    return _RESULT_STREAM.get(sys.stdout)


def print_result(text: str) -> None:
    print(text, file=get_result_stream(), flush=True)


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """Send all output except that of `print_result` to stderr, including native libraries'.

    File descriptor 1 stays redirected afterwards, since C buffers are flushed at exit.
    """
    with ExitStack() as stack:
        stream = sys.stdout
        if stream is sys.__stdout__ and stream is not None and sys.stderr is not None:
            file = open(os.dup(1), "w", encoding=stream.encoding, errors="backslashreplace")  # noqa: SIM115
            stream = stack.enter_context(file)
            os.dup2(2, 1)
        with _RESULT_STREAM.set(stream), redirect_stdout(sys.stderr):
            yield


class ColumnLayout:
    """Formats a table one row at a time. On a terminal, the last column wraps."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        indent = sum(widths) + 2 * len(widths)
        self._line_break = "\n" + " " * indent
        remaining_width = shutil.get_terminal_size().columns - indent
        self._wrap_width = max(remaining_width, 20) if get_result_stream().isatty() else None

    def format_row(self, cells: Iterable[object], last: Iterable[str]) -> str:
        """Return one row, whose last cell may have several lines."""
        padded = (
            f"{escape_controls(c):{width}}  " for c, width in zip(cells, self._widths, strict=True)
        )
        lines = list(map(escape_controls, last))
        if self._wrap_width:
            lines = [part for line in lines for part in textwrap.wrap(line, self._wrap_width)]
        return ("".join(padded) + self._line_break.join(lines)).rstrip()


def print_table(rows: Sequence[Sequence[str]]) -> None:
    columns = ColumnLayout([max(map(len, column)) for column in zip(*rows, strict=True)][:-1])
    for *cells, last in rows:
        print(columns.format_row(cells, [last]))
