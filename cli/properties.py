"""The commands that check properties of a model, one at a time or as an audit."""

import json
import platform
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from ..display.terminal import escape_controls, print_notice, print_result
from ..errors import InputError
from .options import (
    ActionOptions,
    BatchOptions,
    Data,
    ExitStatus,
    ExplainerOptions,
    InputOptions,
    Jobs,
    Json,
    OptionalData,
    Quiet,
    Radius,
    Rows,
    Solver,
    Target,
    TimeLimit,
    define_command,
    make_names_option,
    split_list,
)
from .queries import print_and_exit

_LIBRARIES = "numpy pandas numba sklearn xgboost lightgbm catboost torch onnx onnxruntime"
"""The modules whose versions an audit records, if they were imported."""
_Increasing = Annotated[
    list[str] | None, make_names_option("Features whose rise must never lower the output.")
]
_Decreasing = Annotated[
    list[str] | None, make_names_option("Features whose rise must never raise the output.")
]
_Output = Annotated[Literal["class", "score"], Option(help="The output that must be monotone.")]


@define_command
def run_robust(
    files: InputOptions,
    *,
    radius: Radius = None,
    target: Target = None,
    explainer_options: ExplainerOptions,
    batch: BatchOptions,
) -> None:
    """Check that each row keeps its class within --radius, or else find its largest safe radius.

    \b
    Examples:
      sufficit robust model.skops --data loans.csv --radius income=500,age=2
      sufficit robust net.onnx --data digits.parquet --rows 0-9
    """
    from .run_queries import BatchCommand

    command = BatchCommand(files, batch)
    explainer = command.build_explainer(explainer_options)
    options = command.inputs.parse_neighbourhood(explainer, radius, target)
    if options["radius"] is not None:
        command.run_query(explainer, "check_robust", "Robustness", options)
    del options["radius"]
    command.run_query(explainer, "safe_radius", "Safe radii", options)


@define_command
def run_monotone(
    files: InputOptions,
    *,
    data: OptionalData = None,
    increasing: Annotated[
        list[str] | None,
        make_names_option(
            "Features whose rise must never lower the output.", "--increasing", "--feature"
        ),
    ] = None,
    decreasing: _Decreasing = None,
    on: _Output = "class",
    explainer_options: ExplainerOptions,
    solver: Solver = "auto",
    time_limit: TimeLimit = 60.0,
    as_json: Json = False,
) -> None:
    """Prove that the class or the score is monotone in some features, or refute it.

    \b
    Example:
      sufficit monotone model.skops --data loans.csv --increasing income --on score
    """
    from .inputs import CommandInputs

    if not (split_list(increasing) or split_list(decreasing)):
        raise InputError("name a feature with --increasing or --decreasing")
    inputs = CommandInputs(files, data)
    explainer = inputs.build_explainer(explainer_options, solver=solver, time_limit=time_limit)
    results = (
        explainer.check_monotone(name, is_increasing, on=on)
        for is_increasing, names in ((True, increasing), (False, decreasing))
        for name in inputs.features.parse_names(names)
    )
    print_and_exit(results, as_json=as_json)


@define_command
def run_independent(
    files: InputOptions,
    *,
    features: Annotated[list[str], make_names_option("The features that must not matter.")],
    data: OptionalData = None,
    explainer_options: ExplainerOptions,
    solver: Solver = "auto",
    time_limit: TimeLimit = 60.0,
    as_json: Json = False,
) -> None:
    """Prove that some features alone never change the class, or refute it.

    \b
    Example:
      sufficit independent model.skops --data loans.csv --features sex,nationality
    """
    from .inputs import CommandInputs

    inputs = CommandInputs(files, data)
    explainer = inputs.build_explainer(explainer_options, solver=solver, time_limit=time_limit)
    result = explainer.check_independent(inputs.features.parse_names(features))
    print_and_exit([result], as_json=as_json)


@define_command
def run_equivalent(
    files: InputOptions,
    *,
    other: Annotated[Path | None, typer.Argument(help="The second model.")] = None,
    other_option: Annotated[Path | None, Option("--other", hidden=True)] = None,
    data: OptionalData = None,
    tolerance: Annotated[
        float | None, Option(help="Compare the scores, to within this.", min=0, metavar="T")
    ] = None,
    explainer_options: ExplainerOptions,
    solver: Solver = "auto",
    time_limit: TimeLimit = 60.0,
    as_json: Json = False,
) -> None:
    """Prove that two models give every row the same class, or find a row where they differ.

    \b
    Example:
      sufficit equivalent old.skops new.skops --data loans.csv
    """
    from .inputs import CommandInputs, load_model

    if (path := other or other_option) is None:
        raise InputError("name the second model: sufficit equivalent MODEL OTHER")
    inputs = CommandInputs(files, data)
    other_model = load_model(path, trust_pickle=files.trust_pickle)
    explainer = inputs.build_explainer(explainer_options, solver=solver, time_limit=time_limit)
    print_and_exit([explainer.check_equivalent(other_model, tolerance=tolerance)], as_json=as_json)


@define_command
def run_audit(
    files: InputOptions,
    *,
    data: Data,
    report: Annotated[Path, Option(help="The HTML page to write.", metavar="FILE")],
    protected: Annotated[
        list[str] | None, make_names_option("Columns that define groups, and must not matter.")
    ] = None,
    increasing: _Increasing = None,
    decreasing: _Decreasing = None,
    on: _Output = "score",
    radius: Radius = None,
    actions: ActionOptions,
    explainer_options: ExplainerOptions,
    rows: Rows = None,
    solver: Solver = "auto",
    time_limit: TimeLimit = 10.0,
    jobs: Jobs = 1,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write one HTML page on a model's properties, and on acceptance and recourse by group.

    \b
    Example:
      sufficit audit model.skops --data loans.csv --protected sex --increasing age --report a.html
    """
    from ..display.page import render_audit
    from ..interface.audit import Audit
    from ..reductions.results import to_json_value
    from ..runtime.files import check_destination, write_atomically
    from ..runtime.version import get_version
    from .arguments import parse_row_numbers
    from .inputs import CommandInputs
    from .run_queries import hash_file

    check_destination(report, files.model, data)
    inputs = CommandInputs(files, data)
    explainer = inputs.build_explainer(explainer_options, solver=solver, time_limit=time_limit)
    features, table = inputs.features, inputs.table
    frame = table.frame[table.frame.index.isin(parse_row_numbers(rows, len(table)))]
    names = features.parse_names(protected)
    group_columns: dict[Any, Any] = dict.fromkeys(names)
    if other_names := [str(name) for name in names if not features.is_known(name)]:
        columns = inputs.read_table(data, other_names).extra_columns.values()
        for name, values in zip(other_names, columns, strict=False):
            group_columns[name] = values[frame.index]
    notices, classes = list(table.get_notices()), explainer.classifier.classes
    if actions.target is None and classes and list(classes) != [0, 1]:
        notices.append(f"class {classes[-1]} counts as accepted; name another with --target")
        print_notice(notices[-1])
    audit = Audit(explainer, frame, n_jobs=jobs, progress=not quiet)
    record = audit.run(
        protected=group_columns,
        increasing=features.parse_names(increasing),
        decreasing=features.parse_names(decreasing),
        on=on,
        radius=features.parse_radius(radius),
        change_options=inputs.parse_actions(explainer, actions),
    )
    versions = {"sufficit": get_version(), "python": platform.python_version()}
    versions |= {
        name: sys.modules[name].__version__ for name in _LIBRARIES.split() if name in sys.modules
    }
    record["files"] = [
        {"role": role, "name": path.name, "sha256": hash_file(path)}
        for role, path in (("model", files.model), ("data", data))
    ]
    record["definitions"] = to_json_value(inputs.definitions)
    record |= {"notices": notices, "versions": versions}
    with write_atomically(report) as path:
        path.write_text(render_audit(record), encoding="utf-8")
    for line in [json.dumps(record)] if as_json else (r["text"] for r in record["properties"]):
        print_result(escape_controls(line))
    print_notice(f"wrote {report}")
    statuses = audit.status_counts
    if statuses["error"]:
        print_notice(f"error: {statuses['error']} queries were not answered; see the page")
        raise typer.Exit(ExitStatus.BAD_INPUT)
    raise typer.Exit(ExitStatus.TIMEOUT if statuses["timeout"] else ExitStatus.ANSWERED)
