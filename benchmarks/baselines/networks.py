"""Gurobi and OMLT baselines for changes and reasons on networks. Model building is not timed."""

from time import perf_counter
from typing import Any

import numpy as np

from ...runtime.arrays import Bools, Ints
from ..runner import Measurement
from . import big_m


def _build_counterexample_model(network: Any, row: Ints) -> tuple[Any, Any]:
    """Return a model whose solutions are the inputs of another class, and those inputs."""
    model, n = big_m.create_model(), len(row)
    inputs = model.addMVar(n, vtype="B")
    outputs = big_m.add_network(
        model, inputs, np.zeros(n), np.ones(n), network.coefs_, network.intercepts_
    )
    big_m.require_other_class(model, *outputs, int(network.predict([row])[0]))
    model.update()
    return model, inputs


def _optimise_model(model: Any, deadline: float) -> str:
    from gurobipy import GRB

    model.Params.TimeLimit = max(0.0, deadline - perf_counter())
    model.optimize()
    known = {GRB.OPTIMAL: "optimal", GRB.INFEASIBLE: "impossible", GRB.INF_OR_UNBD: "impossible"}
    return known.get(model.Status, "timeout")


def _make_measurement(
    status: str, answer: float | None, start: float, time_limit: float
) -> Measurement:
    seconds = time_limit if status == "timeout" else perf_counter() - start
    return {"status": status, "answer": answer and round(answer), "seconds": seconds}


def run_gurobi_change(network: Any, row: Ints, time_limit: float) -> Measurement:
    model, inputs = _build_counterexample_model(network, row)
    model.setObjective((1 - 2 * row) @ inputs + row.sum())
    start = perf_counter()
    status = _optimise_model(model, start + time_limit)
    return _make_measurement(status, model.ObjVal if model.SolCount else None, start, time_limit)


def run_omlt_change(network: Any, row: Ints, time_limit: float) -> Measurement:
    import pyomo.environ as pyo
    from omlt import OmltBlock
    from omlt.neuralnet import NetworkDefinition, ReluBigMFormulation
    from omlt.neuralnet.layer import DenseLayer, InputLayer

    n = len(row)
    definition = NetworkDefinition(scaled_input_bounds=dict.fromkeys(range(n), (0, 1)))
    definition.add_layer(previous := InputLayer([n]))
    for w, b in zip(network.coefs_, network.intercepts_, strict=True):
        activation = "linear" if w is network.coefs_[-1] else "relu"
        definition.add_layer(layer := DenseLayer([len(w)], [len(b)], w, b, activation=activation))
        definition.add_edge(previous, layer)
        previous = layer
    model = pyo.ConcreteModel()
    model.network = OmltBlock()
    model.network.build_formulation(ReluBigMFormulation(definition))
    inputs, scores = model.network.inputs, model.network.outputs
    for variable in inputs.values():
        variable.domain = pyo.Binary
    predicted_class = int(network.predict([row])[0])
    model.other_class = pyo.ConstraintList()
    if len(scores) == 1:
        model.other_class.add((1 - 2 * predicted_class) * scores[0] >= big_m.MARGIN)
    else:
        bounds = model.network.layer[id(previous)].zhat
        other_classes = [
            other_class for other_class in range(len(scores)) if other_class != predicted_class
        ]
        model.wins = pyo.Var(other_classes, domain=pyo.Binary)
        model.other_class.add(sum(model.wins.values()) == 1)
        for other_class in other_classes:
            slack = max(bounds[predicted_class].ub - bounds[other_class].lb + big_m.MARGIN, 0)
            margin = scores[other_class] - scores[predicted_class]
            model.other_class.add(margin >= big_m.MARGIN - slack * (1 - model.wins[other_class]))
    flips = (1 - inputs[i] if value else inputs[i] for i, value in enumerate(row.tolist()))
    model.size = pyo.Objective(expr=sum(flips))
    solver = pyo.SolverFactory("appsi_highs")
    solver.set_instance(model)
    start = perf_counter()
    result = solver.solve(model, timelimit=time_limit, load_solutions=False)
    solved = result.solver.termination_condition == pyo.TerminationCondition.optimal
    size = result.problem.upper_bound if solved else None
    return _make_measurement("optimal" if solved else "timeout", size, start, time_limit)


def _fix_inputs(inputs: Any, row: Ints, fixed: Bools) -> None:
    inputs.LB, inputs.UB = np.where(fixed, row, 0), np.where(fixed, row, 1)


def run_gurobi_deletion(network: Any, row: Ints, time_limit: float) -> Measurement:
    """Solve one feasibility problem for each feature, in order of increasing sensitivity."""
    model, inputs = _build_counterexample_model(network, row)
    predicted_class = int(network.predict([row])[0])
    kept = network.predict_proba(np.abs(row - np.eye(len(row))))[:, predicted_class]
    fixed, start = np.ones(len(row), bool), perf_counter()
    for feature in np.argsort(-kept, kind="stable"):
        fixed[feature] = False
        _fix_inputs(inputs, row, fixed)
        if (status := _optimise_model(model, start + time_limit)) == "timeout":
            return _make_measurement(status, None, start, time_limit)
        fixed[feature] = status == "optimal"
    return _make_measurement("minimal", int(fixed.sum()), start, time_limit)


def run_gurobi_cegar(network: Any, row: Ints, time_limit: float) -> Measurement:
    """Implicit hitting set algorithm: alternate minimum hitting sets and minimum changes."""
    oracle, inputs = _build_counterexample_model(network, row)
    oracle.setObjective((1 - 2 * row) @ inputs)
    hitting_set_model = big_m.create_model()
    selected = hitting_set_model.addMVar(len(row), vtype="B", obj=1)
    start = perf_counter()
    while _optimise_model(hitting_set_model, start + time_limit) == "optimal":
        fixed = selected.X > 0.5
        _fix_inputs(inputs, row, fixed)
        if (status := _optimise_model(oracle, start + time_limit)) == "impossible":
            return _make_measurement("optimal", int(fixed.sum()), start, time_limit)
        if status == "timeout":
            break
        hitting_set_model.addConstr(selected[np.flatnonzero(np.round(inputs.X) != row)].sum() >= 1)
    return _make_measurement("timeout", None, start, time_limit)
