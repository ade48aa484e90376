"""The polynomial algorithms on large diagrams and perceptrons."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...interface.explainer import Explainer
from ...models.native.base import NativeModel
from ...models.native.diagram import DecisionDiagram
from ...models.native.mlp import Perceptron
from ..runner import BenchmarkSession, Measurement, print_results


def make_layered_diagram(size: int, width: int, rng: np.random.Generator) -> NativeModel:
    """Return an ordered diagram of about `size` nodes, whose arcs shift by one index per level."""
    depth = max(1, size // width)
    steps = rng.integers(0, 2, (depth, width)).tolist()

    def get_child(level: int, index: int) -> int | bool:
        index = min(max(index, 0), width - 1)
        return level * width + index if level < depth else index >= width // 2

    nodes = {
        level * width + index: (
            level,
            *(get_child(level + 1, index + d) for d in (1 - 2 * up, 2 * up - 1)),
        )
        for level, row in enumerate(steps)
        for index, up in enumerate(row)
    }
    return DecisionDiagram(depth, nodes, width // 2)


def make_random_perceptron(size: int, rng: np.random.Generator) -> NativeModel:
    return Perceptron(rng.normal(size=size), 0.0)


def run_suite(session: BenchmarkSession) -> None:
    size = 10_000 if session.quick else 100_000
    factories: dict[str, Callable[[np.random.Generator], NativeModel]] = {
        "wide diagram": partial(make_layered_diagram, size, 100),
        "deep diagram": partial(make_layered_diagram, size, 2),
        "perceptron": partial(make_random_perceptron, size),
    }
    table = []
    for name, make in factories.items():
        rng = np.random.default_rng(session.seed)
        model = make(rng)
        row = rng.integers(0, 2, model.n_features)
        queries = ["minimum_change", "check_reason", "minimal_reason"]
        for query in queries + ["minimum_reason"] * (name == "perceptron"):
            record = session.measure(
                query, name, "direct", partial(_run_cold_query, model, query, row)
            )
            table.append([name, query, record["status"], record["seconds"]])
    title = f"{size:,} nodes or features, with a new Explainer each time"
    print_results(title, ["model", "query", "status", "seconds"], table)


def _run_cold_query(model: NativeModel, query: str, row: Any) -> Measurement:
    half = [range(0, len(row), 2)] if query == "check_reason" else []
    result = getattr(Explainer(model, solver="direct"), query)(row, *half)
    return {"status": result.status, "answer": getattr(result, "size", None)}
