"""The fewest features to change in an MLP pipeline, by a plain big-M model on Gurobi."""

from typing import Any

import numpy as np

from ...runtime.clock import Deadline
from ..datasets.tables import ClassificationTable
from ..runner import Measurement
from .big_m import add_network, create_model, require_other_class


def run_gurobi_pipeline_change(
    table: ClassificationTable, pipeline: Any, row: Any, time_limit: float
) -> Measurement:
    model, predicted_class = create_model(), int(pipeline.predict(row)[0])
    timer, network = Deadline(), pipeline[-1]
    scaler, encoder = pipeline[0]["numbers"], pipeline[0]["categories"]
    n_numbers, n_columns = len(table.numeric), len(network.coefs_[0])
    columns = model.addMVar(n_columns, vtype=["C"] * n_numbers + ["B"] * (n_columns - n_numbers))
    low, high, changes = np.zeros(n_columns), np.ones(n_columns), []
    for column, name in enumerate(table.numeric):
        value, min_value, max_value = (
            row[name].iloc[0],
            table.inputs[name].min(),
            table.inputs[name].max(),
        )
        kind = "I" if table.inputs[name].dtype.kind == "i" else "C"
        number, is_changed = model.addVar(min_value, max_value, vtype=kind), model.addVar(vtype="B")
        model.addConstr(number <= value + (max_value - value) * is_changed)
        model.addConstr(number >= value + (min_value - value) * is_changed)
        mean, scale = scaler.mean_[column], scaler.scale_[column]
        model.addConstr(columns[column] * scale == number - mean)
        low[column], high[column] = (min_value - mean) / scale, (max_value - mean) / scale
        changes.append(is_changed)
    columns.LB, start_index = low, n_numbers
    for name, values in zip(table.categorical, encoder.categories_, strict=True):
        indicators = columns.tolist()[start_index : start_index + len(values) - (len(values) == 2)]
        start_index += len(indicators)
        if len(values) == 2:
            indicators = [1 - indicators[0], indicators[0]]
        else:
            model.addConstr(sum(indicators) == 1)
        changes.append(1 - indicators[list(values).index(row[name].iloc[0])])
    scores = add_network(model, columns, low, high, network.coefs_, network.intercepts_)
    require_other_class(model, *scores, predicted_class)
    model.setObjective(sum(changes))
    model.Params.TimeLimit = time_limit
    model.optimize()
    status = {2: "optimal", 3: "impossible"}.get(model.Status, "timeout")
    answer = round(model.ObjVal) if model.SolCount else None
    return {"status": status, "answer": answer, "seconds": min(timer.elapsed, time_limit)}
