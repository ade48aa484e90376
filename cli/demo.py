"""The `sufficit demo` command."""

from typing import Annotated, Any

import typer

from .options import ExitStatus, Solver, TimeLimit


def run_demo(
    row: Annotated[int, typer.Option(help="The tumour to explain.", min=0, max=568)] = 9,
    solver: Solver = "auto",
    time_limit: TimeLimit = 60.0,
) -> None:
    """Train a network on breast-cancer data and explain one row.

    \b
    Example:
      sufficit demo --row 3 --solver highs
    """
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    from ..interface.explainer import Explainer

    cancer = load_breast_cancer(as_frame=True)
    table = (cancer.data > cancer.data.median()).astype(int)
    labels = cancer.target_names[cancer.target]
    train, test, train_labels, test_labels = train_test_split(table, labels, random_state=0)
    model = MLPClassifier((16,), learning_rate_init=0.01, max_iter=1000, random_state=0)
    accuracy = model.fit(train, train_labels).score(test, test_labels)
    print(f"Trained a 30-16-1 ReLU network on breast-cancer data ({accuracy:.0%} test accuracy).")

    explainer = Explainer(model, table, solver=solver, time_limit=time_limit)
    x = table.iloc[row]
    print(f"Each feature is high or low for its median. Row {row} is {explainer.predict(x)}.")
    level = "low", "high"
    # The first queries also load the solver, which should not count in the reported times.
    explainer.minimum_change(table.iloc[row - 1], time_limit=min(time_limit, 1))
    explainer.minimum_reason(table.iloc[row - 1], time_limit=min(time_limit, 1))
    change = explainer.minimum_change(x)
    if change.size is None:
        print(f"\n{change}")
    else:
        _print_summary("change", change, f"make it {change.new_label}")
    for feature, before, after in change.moves:
        print(f"  {feature}: {level[before]} -> {level[after]}")
    reason = explainer.minimum_reason(x)
    _print_summary("reason", reason, f"force {reason.label}")
    for value, name in enumerate(level):
        _print_names(name, [str(c.feature) for c in reason.conditions if c.value == value])
    if "timeout" in (change.status, reason.status):
        raise typer.Exit(ExitStatus.TIMEOUT)


def _print_summary(query: str, result: Any, effect: str) -> None:
    claim = "proved optimal" if result.status == "optimal" else "best found"
    seconds = result.seconds
    took = f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"
    print(f"\nMinimum {query}: {result.size} of 30 features {effect} ({claim} in {took})")


def _print_names(level: str, names: list[str]) -> None:
    for start in range(0, len(names), 4):
        head = "" if start else f"{level}:"
        print(f"  {head:6}{', '.join(names[start : start + 4])}{',' * (start + 4 < len(names))}")
