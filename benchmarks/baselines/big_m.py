"""The baseline that users write by hand: a plain big-M model of a ReLU network, on Gurobi."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime.arrays import Floats

MARGIN = 1e-4
"""Stands in for a strict inequality, as is usual in such models."""


def create_model() -> Any:
    import gurobipy

    return gurobipy.Model(env=gurobipy.Env(params={"OutputFlag": 0, "MIPGap": 0}))


def add_network(
    model: Any,
    inputs: Any,
    low: Floats,
    high: Floats,
    weights: Sequence[Floats],
    biases: Sequence[Floats],
) -> tuple[Any, Floats, Floats]:
    """Return the outputs for `inputs`, a vector between `low` and `high`, and their bounds."""
    values = inputs
    for depth, (w, b) in enumerate(zip(weights, biases, strict=True)):
        if depth:
            active = model.addMVar(len(low), vtype="B")
            activations = model.addMVar(len(low), ub=np.maximum(high, 0))
            model.addConstr(activations >= values)
            model.addConstr(activations <= values - low * (1 - active))
            model.addConstr(activations <= high * active)
            values, low, high = activations, np.maximum(low, 0), np.maximum(high, 0)
        up, down = np.maximum(w, 0), np.minimum(w, 0)
        values, low, high = values @ w + b, low @ up + high @ down + b, high @ up + low @ down + b
    return values, low, high


def require_other_class(
    model: Any, scores: Any, low: Floats, high: Floats, predicted_class: int
) -> None:
    if len(low) == 1:
        model.addConstr(scores[0] <= -MARGIN if predicted_class else scores[0] >= MARGIN)
        return
    other_classes = [
        other_class for other_class in range(len(low)) if other_class != predicted_class
    ]
    indicators = model.addMVar(len(other_classes), vtype="B")
    model.addConstr(indicators.sum() == 1)
    for selected, other_class in enumerate(other_classes):
        big_m = max(high[predicted_class] - low[other_class] + MARGIN, 0)
        model.addConstr(
            scores[other_class] - scores[predicted_class]
            >= MARGIN - big_m * (1 - indicators[selected])
        )
