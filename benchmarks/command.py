"""The `sufficit bench` command."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError


def run_bench(
    name: Annotated[str | None, typer.Argument(help="The benchmark; omit it for a list.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="A directory of data sets.", exists=True)
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few and small cases.")] = False,
    solver: Annotated[list[str] | None, typer.Option(help="Also run this solver.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Only jobs with this in their name.")
    ] = None,
    peer: Annotated[
        list[str] | None, typer.Option(help="NAME=PATH of a peer's Python or checkout.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the models and rows.")] = 0,
    time_limit: Annotated[float | None, typer.Option(help="Seconds per run.", min=0)] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="A directory for records and figures; a rerun resumes there."),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            help="For gap: write the hard families and their answers here.", metavar="DIR"
        ),
    ] = None,
) -> None:
    """Measure sufficit beside its peers.

    \b
    Example:
      sufficit bench change --quick
    """
    from .registry import BENCHMARKS, run_benchmark
    from .runner import BenchmarkSession, print_results

    if export is not None and name != "gap":
        raise InputError("--export applies only to the benchmark gap")
    if name is None:
        print_results("Benchmarks", ["name", "what it measures"], BENCHMARKS.items())
        return
    options = BenchmarkSession(
        quick=quick,
        data=data,
        seed=seed,
        solvers=tuple(solver or ()),
        time_limit=time_limit,
        only=tuple(only or ()),
        peers=dict(entry.partition("=")[::2] for entry in peer or ()),
        output=output,
        export=export,
    )
    run_benchmark(name, options)
