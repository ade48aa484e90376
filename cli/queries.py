"""The commands that explain rows, count inputs and export a query."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from ..display.terminal import escape_controls, print_notice, print_result
from ..errors import InputError, RowError
from .options import (
    ActionOptions,
    BatchOptions,
    Data,
    ExitStatus,
    ExplainerOptions,
    InputOptions,
    Json,
    OptionalData,
    Radius,
    Seed,
    Solver,
    Target,
    Threshold,
    TimeLimit,
    define_command,
    make_names_option,
)

_Background = Annotated[
    Path | None, Option(help="Draw the free features from this table's rows.", metavar="TABLE")
]


@define_command
def run_change(
    files: InputOptions,
    actions: ActionOptions,
    *,
    cost: Annotated[
        list[str] | None,
        Option(
            "--cost", "--costs", help="The cost of changing a feature; else 1.", metavar="NAME=C"
        ),
    ] = None,
    objective: Annotated[
        Literal["size", "distance", "percentile"], Option(help="What the change minimises.")
    ] = "size",
    reason_codes: Annotated[
        int | None, Option(help="Also give each row this many reason codes.", min=1, metavar="K")
    ] = None,
    alternatives: Annotated[
        int | None, Option(help="Give up to this many changes for each row.", min=1, metavar="N")
    ] = None,
    explainer_options: ExplainerOptions,
    batch: BatchOptions,
) -> None:
    """Find the fewest features to change for another class.

    \b
    Examples:
      sufficit change model.skops --data loans.csv --rows 0,5,10-20
      sufficit change model.skops --data loans.csv --frozen age --jobs 4 --output changes.xlsx
    """
    from .run_queries import BatchCommand

    command = BatchCommand(files, batch)
    explainer = command.build_explainer(explainer_options)
    options = command.inputs.parse_actions(explainer, actions)
    options["costs"] = command.inputs.features.parse_numbers(cost, "--cost")
    options["objective"] = objective
    command.run_query(
        explainer,
        "minimum_change",
        "Minimum changes",
        options,
        alternatives=alternatives,
        reason_codes=reason_codes,
    )


@define_command
def run_rank(
    files: InputOptions,
    actions: ActionOptions,
    *,
    k: Annotated[int, Option("-k", "--k", help="The number of codes.", min=1, metavar="K")] = 4,
    explainer_options: ExplainerOptions,
    batch: BatchOptions,
) -> None:
    """Give reason codes: the features whose single moves most often reach the target.

    \b
    Example:
      sufficit rank model.skops --data loans.csv --only-class no --keep-columns id --output k.csv
    """
    from .run_queries import BatchCommand

    command = BatchCommand(files, batch)
    explainer = command.build_explainer(explainer_options)
    options = command.inputs.parse_actions(explainer, actions) | {"k": k}
    command.run_query(explainer, "rank_features", "Reason codes", options)


@define_command
def run_reason(
    files: InputOptions,
    *,
    minimal: Annotated[
        bool, Option("--minimal", help="Quicker: no feature can be dropped, but fewer may do.")
    ] = False,
    probability: Annotated[
        float | None, Option(help="Keep the class with only this probability.", metavar="P")
    ] = None,
    background: _Background = None,
    radius: Radius = None,
    target: Target = None,
    explainer_options: ExplainerOptions,
    batch: BatchOptions,
) -> None:
    """Find the fewest features that force a row's class.

    \b
    Examples:
      sufficit reason model.skops --data loans.csv --rows 0
      sufficit reason net.onnx --data digits.parquet --minimal --report reasons.html
    """
    from .run_queries import BatchCommand

    if probability is None and background is not None:
        raise InputError("--background needs --probability")
    if probability is not None and radius:
        raise InputError("--radius does not apply with --probability")
    command, kind = BatchCommand(files, batch), "minimal" if minimal else "minimum"
    explainer = command.build_explainer(explainer_options)
    options = command.inputs.parse_neighbourhood(explainer, radius, target)
    if probability is not None:
        del options["radius"]
        kind, options["threshold"] = "probable", probability
        options["background"] = command.inputs.read_background(background)
    command.run_query(explainer, f"{kind}_reason", f"{kind.capitalize()} reasons", options)


@define_command
def run_check(
    files: InputOptions,
    *,
    features: Annotated[list[str], make_names_option("The features to hold.")],
    radius: Radius = None,
    target: Target = None,
    explainer_options: ExplainerOptions,
    batch: BatchOptions,
) -> None:
    """Check whether some features force a row's class.

    \b
    Example:
      sufficit check model.skops --data loans.csv --rows 0-9 --features income,housing
    """
    from .run_queries import BatchCommand

    command = BatchCommand(files, batch)
    explainer = command.build_explainer(explainer_options)
    options = command.inputs.parse_neighbourhood(explainer, radius, target)
    options["features"] = command.inputs.features.parse_names(features)
    command.run_query(explainer, "check_reason", "Checked reasons", options)


@define_command
def run_sparse(
    files: InputOptions,
    *,
    k: Annotated[int, Option("-k", "--k", help="The most weights.", min=1, metavar="K")] = 7,
    samples: Annotated[int, Option(help="Rows drawn around each row.", min=1, metavar="N")] = 1000,
    sigma: Annotated[float, Option(help="Larger keeps them closer.", min=0, metavar="S")] = 1.0,
    method: Annotated[
        Literal["auto", "search", "mip", "iht", "convex"], Option(help="How to fit the weights.")
    ] = "auto",
    seed: Seed = 0,
    threshold: Threshold = None,
    batch: BatchOptions,
) -> None:
    """Explain any model's output by a few weighted conditions.

    \b
    Example:
      sufficit sparse regressor.skops --data houses.csv --rows 0-4 -k 5
    """
    from ..importers.tabular.black_box import BlackBox
    from ..interface.sparse import SparseExplainer
    from .arguments import parse_class
    from .run_queries import BatchCommand

    command = BatchCommand(files, batch)
    inputs, table = command.inputs, command.inputs.table
    model = BlackBox(inputs.model, threshold)

    def convert_rows(rows: Any) -> Any:
        return rows.to_numpy() if model.expects_array else rows

    table.build_from_frame(lambda rows: model(convert_rows(rows)))
    inputs.print_table_notices()
    if batch.only_class is not None:
        if model.classes is None:
            raise InputError("--only-class needs a classifier with predict_proba")
        label = parse_class(list(model.classes), batch.only_class)
        rows = convert_rows(table.frame)
        if threshold is None:
            labels = inputs.model.predict(rows).ravel()
        else:
            labels = model.classes[(model(rows)[:, 1] >= threshold).astype(int)]
        skipped = set(table.frame.index[labels != label])
        command.set_class_rows([number for number in command.numbers if number not in skipped])
    options = {"k": k, "samples": samples, "sigma": sigma, "method": method, "seed": seed}
    explainer = SparseExplainer(inputs.model, table.frame, threshold=threshold)
    options |= command.defaults
    command.run_query(explainer, "explain", "Sparse explanations", options, sources=[threshold])


@define_command
def run_count(
    files: InputOptions,
    *,
    more: Annotated[
        list[str] | None, typer.Argument(help="More values for --fix.", metavar="[NAME=VALUE]...")
    ] = None,
    data: OptionalData = None,
    fix: Annotated[list[str] | None, Option(help="Hold a feature.", metavar="NAME=VALUE")] = None,
    target: Target = None,
    epsilon: Annotated[
        float | None, Option(help="The relative error; 0 for an exact count.", metavar="E")
    ] = None,
    delta: Annotated[
        float | None, Option(help="The probability of a larger error.", metavar="D")
    ] = None,
    seed: Seed = 0,
    background: _Background = None,
    explainer_options: ExplainerOptions,
    solver: Solver = "auto",
    time_limit: TimeLimit = 60.0,
    as_json: Json = False,
) -> None:
    """Count the inputs that get class 1, or --target.

    \b
    Examples:
      sufficit count model.json --fix 0=1 3=0
      sufficit count model.skops --data loans.csv --fix housing=rent --target yes
    """
    from .arguments import parse_target
    from .inputs import CommandInputs

    inputs = CommandInputs(files, data)
    explainer = inputs.build_explainer(explainer_options, solver=solver, time_limit=time_limit)
    fixed = inputs.features.parse_assignments([*(fix or ()), *(more or ())], "--fix")
    result = explainer.count(
        {name: inputs.features.parse_value(name, text) for name, text in fixed.items()},
        target=parse_target(explainer.classifier, target),
        epsilon=epsilon,
        delta=delta,
        seed=seed,
        background=inputs.read_background(background),
    )
    print_and_exit([result], as_json=as_json)


def print_and_exit(results: Iterable[Any], *, as_json: bool) -> None:
    """Print the results of queries that take no row."""
    has_timeout = False
    for result in results:
        has_timeout |= result.status == "timeout"
        print_result(
            json.dumps({"row": None, **result.to_dict()}) if as_json else escape_controls(result)
        )
    raise typer.Exit(ExitStatus.TIMEOUT if has_timeout else ExitStatus.ANSWERED)


@define_command
def run_export(
    files: InputOptions,
    actions: ActionOptions,
    *,
    data: Data,
    output: Annotated[
        Path, Option(help="An .lp, .mps, .cnf, .wcnf, .opb or .qdimacs file.", metavar="FILE")
    ],
    rows: Annotated[str, Option(help="The one row, counting from 0.", metavar="ROW")] = "0",
    query: Annotated[
        Literal["change", "check", "reason", "count"], Option(help="What to ask.")
    ] = "change",
    features: Annotated[list[str] | None, make_names_option("The features to hold.")] = None,
    k: Annotated[
        int | None,
        Option("-k", "--k", help="The maximum size of a change or reason.", min=0, metavar="K"),
    ] = None,
    answer: Annotated[
        Path | None,
        Option(
            help="Decode this output of a solver, and write nothing.",
            metavar="FILE",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    explainer_options: ExplainerOptions,
) -> None:
    """Write one row's query as a file for another solver.

    \b
    Examples:
      sufficit export model.skops --data loans.csv --rows 0 --query change --output problem.lp
      sufficit export model.json --data bits.csv --query check --features a,b --output check.cnf
      sufficit export model.json --data bits.csv --query reason -k 3 --output reason.qdimacs
    """
    from ..interface.session import is_interval
    from ..reductions.counterfactuals.options import ChangeOptions
    from ..reductions.export import QueryExport
    from ..runtime.files import check_destination
    from .arguments import parse_row_numbers
    from .inputs import CommandInputs

    check_destination(output, files.model, data)
    inputs = CommandInputs(files, data)
    explainer = inputs.build_explainer(explainer_options)
    if len(numbers := parse_row_numbers(rows, len(inputs.table))) != 1:
        raise InputError("a file holds the query of one row; name one, such as --rows 0")
    if isinstance(values := next(inputs.table.iterate_rows(numbers)), RowError):
        raise values
    session, options = explainer.session, ChangeOptions(**inputs.parse_actions(explainer, actions))
    if options.plausible:
        raise InputError("--plausible cannot be exported: a file holds only one model")
    if query != "change" and options.is_restrictive:
        raise InputError(f"the options that limit moves apply to --query change, not {query}")
    counterfactual = None
    if query == "change":
        instance, counterfactual = session.start_change_query(values, options, None, None)[1:3]
    elif query == "count":
        instance = session.read_instance(values, None, None, needs_class=False)[1]
    elif options.target is None or is_interval(options.target):
        instance = session.start_query(values, None, None, None, options.target)[1]
    else:
        raise InputError(f"--query {query} is about the row's own class; leave out --target")
    space = instance.classifier.space
    fixed_mask = None if features is None else space.get_mask(inputs.features.parse_names(features))
    if query == "count":
        if output.suffix.lower() != ".cnf" or k is not None or answer is not None:
            raise InputError("--query count writes a .cnf file, and takes neither -k nor --answer")
        row_values = dict(zip(space.names, space.decode_values(instance.point), strict=True))
        names = () if fixed_mask is None else space.get_names(fixed_mask)
        claim = explainer.export_count(
            output, {name: row_values[name] for name in names}, target=options.target
        )
        print_notice(f"wrote {output}: {claim}")
        return
    export = QueryExport(instance, output, query, fixed_mask, k, counterfactual)
    if answer is None:
        print_notice(f"wrote {output}: {export.write()}")
    else:
        print_result(escape_controls(export.decode(answer.read_bytes())))
