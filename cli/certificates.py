"""The `check-certificate` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..display.terminal import escape_controls, print_result
from .options import ExitStatus, Json, define_command


@define_command
def run_check_certificate(
    file: Annotated[Path, typer.Argument(help="A certificate.")],
    model: Annotated[Path, typer.Argument(help="The model that it is about.")],
    trust_pickle: Annotated[
        bool, typer.Option("--trust-pickle", help="Load a pickled model, which runs its code.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check that a certificate proves its claim about a model. The exit status is 1 if not.

    \b
    Example:
      sufficit check-certificate proof.json.gz model.skops
    """
    from ..importers.files import load
    from ..interface.certificates.checking import check_certificate

    result = check_certificate(file, load(model, trust_pickle=True) if trust_pickle else model)
    print_result(json.dumps(result.to_dict()) if as_json else escape_controls(result))
    raise typer.Exit(ExitStatus.ANSWERED if result else ExitStatus.FAILED)
