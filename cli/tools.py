"""The commands that need no table: `verify` and `solvers`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..display.search_progress import show_search_progress
from ..display.terminal import escape_controls, print_notice, print_result, print_table
from .options import Device, ExitStatus, Json, Solver, TimeLimit, define_command


@define_command
def run_verify(
    network: Annotated[Path, typer.Argument(help="An ONNX file, or an MLP in our JSON.")],
    property: Annotated[Path, typer.Argument(help="A VNN-LIB file: the unsafe region.")],
    solver: Solver = "auto",
    device: Device = "cpu",
    time_limit: TimeLimit = 60.0,
    as_json: Json = False,
    output: Annotated[Path | None, typer.Option(help="Also write the answer to this file.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="Also write the proof here.")] = None,
) -> None:
    """Prove a VNN-LIB property of a network, or refute it.

    The answer is in the format of the verification competition: unsat if the property holds, or
    sat and a counterexample.

    \b
    Example:
      sufficit verify acas.onnx prop_2.vnnlib --time-limit 116
    """
    from ..interface import verification
    from ..runtime.files import check_destination, write_atomically

    if output is not None:
        check_destination(output, network, property)
    with show_search_progress(log=True):
        verdict = verification.verify(
            network,
            property,
            device=device,
            certificate=certificate,
            solver=solver,
            time_limit=time_limit,
        )
    text = (
        json.dumps(verdict.to_dict())
        if as_json
        else verification.format_competition_result(verdict)
    )
    print_result(text)
    print_notice(f"{escape_controls(verdict)} ({verdict.solver}, {verdict.seconds:.3g} s)")
    if output is not None:
        with write_atomically(output) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    raise typer.Exit(ExitStatus.TIMEOUT if verdict.status == "timeout" else ExitStatus.ANSWERED)


def run_solvers(as_json: Json = False) -> None:
    """List the solvers, and say which can be used here.

    \b
    Example:
      sufficit solvers --json
    """
    from ..solvers.registry import list_solvers

    rows = [
        (info.name, info.origin, "no" if info.problem else "yes", info.problem or info.description)
        for info in list_solvers()
    ]
    if not as_json:
        print_table([("solver", "from", "available", "notes"), *rows])
        return
    for name, origin, usable, note in rows:
        record = {"name": name, "origin": origin, "available": usable == "yes", "note": note}
        print(json.dumps(record))
