"""Register the commands, and map exceptions to messages and exit statuses."""

import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ..display.terminal import print_notice
from ..errors import InputError, SufficitError, TimeLimitError
from . import properties, queries
from .certificates import run_check_certificate
from .demo import run_demo
from .options import ExitStatus
from .tools import run_solvers, run_verify

_HELP = """Proved explanations, counts and verification for trained models.

\b
Examples:
  sufficit demo
  sufficit change model.skops --data rows.csv --rows 0-9
  sufficit reason model.skops --data rows.csv --jobs 2 --report reasons.html

Exit status: 0 answered, 1 a solver failed, 2 bad input, 3 some query timed out.
"""
_COMMANDS: list[Callable[..., None]] = [
    run_demo,
    queries.run_change,
    queries.run_reason,
    queries.run_check,
    queries.run_rank,
    queries.run_count,
    queries.run_sparse,
    properties.run_robust,
    properties.run_monotone,
    properties.run_independent,
    properties.run_equivalent,
    properties.run_audit,
    run_verify,
    run_check_certificate,
    queries.run_export,
    run_solvers,
]
"""`run_NAME` is the command NAME."""


def run_app(*extra_commands: Callable[..., None]) -> None:
    app = typer.Typer(
        help=_HELP,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_declare_global_options)
    for command in *_COMMANDS, *extra_commands:
        app.command(command.__name__.removeprefix("run_").replace("_", "-"))(command)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="sufficit")
    except Exception as error:
        if os.environ.get("SUFFICIT_TRACEBACK"):
            raise
        print_notice(f"error: {_format_error(error)}")
        statuses = {InputError: ExitStatus.BAD_INPUT, TimeLimitError: ExitStatus.TIMEOUT}
        sys.exit(
            next(
                (statuses[kind] for kind in statuses if isinstance(error, kind)), ExitStatus.FAILED
            )
        )


def _format_error(error: Exception) -> str:
    if isinstance(error, SufficitError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; try fewer --jobs or a smaller model"
    return (
        f"unexpected {type(error).__name__}: {error}; "
        "please report it, with the output of a rerun under SUFFICIT_TRACEBACK=1"
    )


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from ..runtime.version import get_version

        print(f"sufficit {get_version()}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass
