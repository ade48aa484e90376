"""The options and exit statuses that commands share."""

import csv
import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, is_dataclass
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..display.terminal import reserve_stdout
from .config import load_config


class ExitStatus(IntEnum):
    ANSWERED = 0
    FAILED = 1
    BAD_INPUT = 2
    TIMEOUT = 3


def _complete_solver_names() -> list[str]:
    from ..solvers.registry import list_solver_prefixes

    return list_solver_prefixes()


def make_names_option(help: str, *flags: str) -> Any:
    return Option(*flags, help=help, metavar="A,B")


Solver = Annotated[
    str,
    Option(help="See `sufficit solvers`.", metavar="NAME", autocompletion=_complete_solver_names),
]
Device = Annotated[
    str, Option(help="cuda runs the batched bounds on a GPU, through PyTorch.", metavar="cpu|cuda")
]
TimeLimit = Annotated[float, Option(help="Seconds for each query.", min=0, metavar="T")]
Json = Annotated[bool, Option("--json", help="Print JSON, one line for each result.")]
Data = Annotated[Path, Option(help="A CSV, TSV, Excel or Parquet table of rows.", metavar="TABLE")]
OptionalData = Annotated[
    Path | None, Option(help="A table that gives the domains.", metavar="TABLE")
]
Rows = Annotated[
    str | None, Option(help="Rows from 0, such as 0,5,10-20; by default all.", metavar="LIST")
]
Jobs = Annotated[
    int, Option("--jobs", "--n-jobs", help="Processes to use; -1 for all cores.", metavar="N")
]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Target = Annotated[
    str | None,
    Option(help="The class in question, or a regressor's interval.", metavar="CLASS|LOW..HIGH"),
]
Threshold = Annotated[
    float | None, Option(help="The probability from which the second class wins.", metavar="P")
]
Seed = Annotated[int, Option(help="Seed of the random numbers.", min=0, metavar="N")]
Radius = Annotated[
    list[str] | None,
    Option(help="The largest move: one for all, or income=500,age=2.", metavar="R|NAME=R"),
]
_Config = Annotated[
    Path | None,
    Option(
        help="A TOML file of defaults for these options.",
        metavar="FILE",
        callback=load_config,
        is_eager=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The model file, and the format of its table."""

    model: Annotated[
        Path,
        typer.Argument(help="Our JSON, ONNX, skops, XGBoost or LightGBM; or a trusted pickle."),
    ]
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Load a pickle or joblib file, which runs its code.")
    ] = False
    sheet: Annotated[str | None, Option(help="The Excel sheet.", metavar="NAME")] = None
    encoding: Annotated[
        str | None, Option(help="Of a table that is not UTF-8, such as cp1252.", metavar="NAME")
    ] = None
    decimal: Annotated[
        str | None, Option(help="The decimal mark, where 1,500 is ambiguous.", metavar=".|,")
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the table has a header.")
    ] = None
    columns: Annotated[
        list[str] | None, make_names_option("For a model without names: its inputs, in order.")
    ] = None
    ignore: Annotated[
        list[str] | None, make_names_option("For a model without names: the other columns.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExplainerOptions:
    """The arguments of `Explainer` that define the valid rows and the decision."""

    domain: Annotated[
        list[str] | None,
        Option(
            "--domain",
            "--domains",
            help="A feature's values: age=18..90 or housing=own,rent.",
            metavar="NAME=VALUES",
        ),
    ] = None
    threshold: Threshold = None
    group: Annotated[
        list[str] | None,
        Option(
            "--group",
            "--groups",
            help="The one-hot columns of a feature; or auto (the default) or none.",
            metavar="NAME=A,B",
        ),
    ] = None
    derived: Annotated[
        list[str] | None,
        Option(help="A computed column: 'ltv=loan / value'.", metavar="NAME=EXPRESSION"),
    ] = None
    constraint: Annotated[
        list[str] | None,
        Option(
            "--constraint", "--constraints", help="Such as 'age >= tenure + 16'.", metavar="TEXT"
        ),
    ] = None
    device: Device = "cpu"


@dataclass(frozen=True, kw_only=True)
class ActionOptions:
    """The changes that are allowed."""

    target: Target = None
    frozen: Annotated[list[str] | None, make_names_option("Features that must stay.")] = None
    increase_only: Annotated[
        list[str] | None, make_names_option("Features that may only rise.")
    ] = None
    decrease_only: Annotated[
        list[str] | None, make_names_option("Features that may only fall.")
    ] = None
    mutable: Annotated[
        list[str] | None, make_names_option("The only features that may change.")
    ] = None
    step: Annotated[
        list[str] | None,
        Option("--step", "--steps", help="New values are multiples of S.", metavar="NAME=S"),
    ] = None
    max_change: Annotated[
        list[str] | None, Option(help="The largest move: age=5 or income=20%.", metavar="NAME=D")
    ] = None
    margin: Annotated[
        float | None, Option(help="Pass the decision boundary by this much.", min=0, metavar="M")
    ] = None
    plausible: Annotated[
        bool, Option("--plausible", help="An isolation forest must accept the changed row.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Which rows to answer, how, and where the results go."""

    data: Data
    rows: Rows = None
    only_class: Annotated[
        str | None, Option(help="Skip the rows that get another class.", metavar="CLASS")
    ] = None
    keep_columns: Annotated[
        list[str] | None, make_names_option("Columns to copy to the results, such as an ID.")
    ] = None
    solver: Solver = "auto"
    time_limit: TimeLimit = 60.0
    jobs: Jobs = 1
    scheduler: Annotated[
        str | None, Option(help="Run on this Dask cluster.", metavar="ADDRESS")
    ] = None
    as_json: Json = False
    output: Annotated[
        Path | None,
        Option(
            help="Write .csv, .tsv, .xlsx, .parquet or .jsonl; a rerun resumes.", metavar="FILE"
        ),
    ] = None
    report: Annotated[Path | None, Option(help="Write an HTML page.", metavar="FILE")] = None
    quiet: Quiet = False


def define_command(command: Callable[..., None]) -> Callable[..., None]:
    """Expand dataclass parameters into Typer options, add `--config`, and reserve stdout.

    The command prints its results with `print_result`; all other output goes to stderr.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    fields = [
        field.replace(kind=keyword_only)
        for name, parameter in parameters.items()
        for field in groups.get(name, {name: parameter}).values()
    ]
    format_names = inspect.signature(InputOptions).parameters.keys() - {"model"}
    fields.sort(key=lambda field: (field.default is not field.empty, field.name in format_names))
    fields.append(inspect.Parameter("config", keyword_only, default=None, annotation=_Config))

    @wraps(command)
    def run_command(config: None, **arguments: Any) -> None:
        for name, group in groups.items():
            values = {field: arguments.pop(field) for field in group}
            arguments[name] = parameters[name].annotation(**values)
        with reserve_stdout():
            command(**arguments)

    run_command.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    run_command.__annotations__ = {field.name: field.annotation for field in fields}
    return run_command


def split_list(texts: Iterable[str] | None, literals: Container[str] = ()) -> list[str]:
    """Split repeated options at commas, except inside quotes and in any of `literals`."""
    parts: list[str] = []
    for text in texts or ():
        reader = csv.reader(text.splitlines(), skipinitialspace=True)
        parts += [text] if text in literals else [part for row in reader for part in row if part]
    return parts
