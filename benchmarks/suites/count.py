"""Exact and approximate counts, beside ApproxMC and a plain enumeration."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ...encoder.cnf.dimacs import compact_variables
from ...encoder.cnf.encoding import ModelCnf
from ...interface.explainer import Explainer
from ...models.native.mlp import Perceptron
from ...models.question import Question
from ...runtime.clock import Deadline
from ...solvers.approxmc import ApproxMc
from ..datasets.networks import SHAPES, get_trained_network
from ..runner import BenchmarkSession, Measurement, print_results

EPSILON, DELTA = 0.1, 0.05
_PEER_BITS = 6
"""ApproxMC counts one outer approximation of the network at this precision: an upper bound."""
_SLICE_BITS, _BATCH_BITS = 23, 12


def run_suite(session: BenchmarkSession) -> None:
    for job, measure in (
        ("approximate", _measure_approximate),
        ("exact", _measure_exact),
        ("perceptron", _measure_perceptrons),
    ):
        if session.is_selected(job):
            measure(session, job)


def _measure_approximate(session: BenchmarkSession, job: str) -> None:
    time_limit = session.get_time_limit(30, 3)
    table: list[list[Any]] = []
    for name in ["cancer (16)", "digits (16)"] if session.quick else SHAPES:
        try:
            model = get_trained_network(name, session.seed).model
        except ImportError:
            table.append([name, *[None] * 6])
            continue
        target, explainer = (
            _find_rarest_class(model, session.seed),
            Explainer(model, domains="boolean"),
        )
        options = {"target": target, "epsilon": EPSILON, "delta": DELTA, "seed": session.seed}
        call = partial(_run_count, explainer, time_limit=time_limit, **options)
        peer = session.measure(
            job,
            name,
            "ApproxMC",
            partial(_run_approxmc, explainer, target, session.seed, time_limit),
        )
        for solver in ("auto", *session.solvers):
            actual = session.measure(job, name, solver, partial(call, solver=solver))
            answers = [actual["answer"], peer.get("answer", peer["status"])]
            speedup = session.compute_speedup(job, solver, "ApproxMC", name)
            table.append([name, solver, actual["status"], *answers, actual["seconds"], speedup])
    table.append(
        ["geometric mean", "auto", "", "", "", "", session.compute_speedup(job, "auto", "ApproxMC")]
    )
    print_results(
        f"Rarest class above 1 %; ε = {EPSILON}, δ = {DELTA}; a timeout is {time_limit:g} s",
        ["network", "solver", "status", "probability", "ApproxMC bound", "seconds", "speed-up"],
        table,
    )


def _measure_exact(session: BenchmarkSession, job: str) -> None:
    model = get_trained_network("cancer (16)", session.seed).model
    explainer, free = Explainer(model, domains="boolean"), 26 if session.quick else 30
    name = f"cancer (16), {free} free"
    options: dict[str, Any] = {"epsilon": 0, "time_limit": session.get_time_limit(60, 20)}
    # This also loads the kernel, as the enumeration's libraries are loaded.
    sliced = explainer.count(dict.fromkeys(range(_SLICE_BITS, 30), 0), **options)
    call = partial(_run_count, explainer, dict.fromkeys(range(free, 30), 0), **options)
    peer, table = session.measure(job, name, "NumPy", partial(_run_enumeration, model, free)), []
    for solver in ("auto", *session.solvers):
        actual = session.measure(job, name, solver, partial(call, solver=solver))
        times = actual["seconds"], peer["seconds"], session.compute_speedup(job, solver, "NumPy")
        table.append([name, solver, actual["status"], *times, peer["slice"] == sliced.value])
    print_results(
        f"Exact counts; NumPy is timed on 2^{_SLICE_BITS} rows and scaled",
        ["network", "solver", "status", "seconds", "NumPy", "speed-up", "equal on those rows"],
        table,
    )


def _measure_perceptrons(session: BenchmarkSession, job: str) -> None:
    rng, table = np.random.default_rng(session.seed), []
    cases = {
        "200 weights of 10 bits": (rng.integers(-1023, 1024, 200), 0),
        "40 float weights": (rng.normal(size=40), 0),
        "100 float weights": (rng.normal(size=100), EPSILON),
    }
    for name, (weights, epsilon) in cases.items():
        explainer = Explainer(Perceptron(weights, -weights.sum() / 2 + 0.25))  # the hardest bias
        for solver in ("auto", *session.solvers):
            call = partial(_run_count, explainer, epsilon=epsilon, solver=solver)
            result = session.measure(
                job, name, solver, partial(call, time_limit=session.get_time_limit(60, 10))
            )
            table.append(
                [name, epsilon, solver, result["status"], result["proof"], result["seconds"]]
            )
    print_results("Perceptrons", ["model", "ε", "solver", "status", "proof", "seconds"], table)


def _run_count(explainer: Explainer, fixed: Any = None, **options: Any) -> Measurement:
    result = explainer.count(fixed, **options)
    return {"status": result.status, "answer": result.probability, "proof": result.proof}


def _find_rarest_class(model: Any, seed: int) -> Any:
    rows = np.random.default_rng(seed).integers(0, 2, (20_000, model.n_features_in_))
    labels, counts = np.unique(model.predict(rows), return_counts=True)
    return labels[np.where(counts > len(rows) / 100, counts, np.inf).argmin()].item()


def _run_approxmc(explainer: Explainer, target: Any, seed: int, time_limit: float) -> Measurement:
    """ApproxMC on an adder CNF. The time to write that is not counted."""
    import_module("pyapproxmc")
    classifier, n = explainer.classifier, len(explainer.space)
    goal = classifier.get_target_goal(classifier.get_class_index(target))
    question = Question(classifier.space.domain, goal, np.zeros(n))
    encoding = ModelCnf(classifier.core, question, Deadline(), _PEER_BITS, every_value=True)
    encoding.circuit.assert_literal(encoding.encode_goal(goal))
    cnf, timer = compact_variables(encoding.circuit.cnf, n, Deadline()), Deadline()
    result = ApproxMc().count_models(
        cnf, range(1, n + 1), epsilon=EPSILON, delta=DELTA, seed=seed, seconds=time_limit
    )
    if result is None:
        return {"status": "timeout", "seconds": time_limit}
    return {"status": "approximate", "answer": result.value / 2**n, "seconds": timer.elapsed}


def _run_enumeration(model: Any, free: int) -> Measurement:
    """Evaluate the network on consecutive rows, in batches that fit the cache."""
    (first, second), (first_bias, second_bias) = model.coefs_, model.intercepts_
    timer, accepted = Deadline(), 0
    for start in range(0, 1 << _SLICE_BITS, 1 << _BATCH_BITS):
        numbers = np.arange(start, start + (1 << _BATCH_BITS), dtype="<u4").view(np.uint8)
        rows = np.unpackbits(numbers.reshape(-1, 4), axis=1, count=len(first), bitorder="little")
        hidden = np.maximum(rows.astype(np.float64) @ first + first_bias, 0)
        accepted += int(np.count_nonzero(hidden @ second + second_bias > 0))
    seconds = timer.elapsed * 2 ** (free - _SLICE_BITS)
    return {"status": "scaled", "answer": None, "slice": accepted, "seconds": seconds}
