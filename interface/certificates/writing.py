"""Runs a query, proves its answer again in the certificate format, and writes the file."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...certificates.files import hash_model, write_certificate
from ...errors import SolverError, TimeLimitError
from ...importers.size_limit import read_limited_bytes
from ...importers.tabular.rows import read_row
from ...importers.vnnlib.parser import MAX_BYTES
from ...models.features import Point
from ...reductions.results import Result, Status
from ...reductions.verification.specification import Verdict
from ...runtime.arrays import Bools
from ...runtime.clock import Deadline, clock
from ...runtime.files import check_destination
from ...solvers.certifying.claims import prove_claim
from ...solvers.certifying.search import find_refutation
from ...solvers.contract import Stop
from ..session import Session, is_interval
from .domains import encode_domain, encode_value
from .properties import PROPERTY_CLAIMS, PropertyStatement
from .row_queries import RowStatement, decode_arguments, encode_arguments

type Path = str | os.PathLike[str]


def certify_row_query[R: Result](
    session: Session,
    path: Path,
    method: Callable[..., R],
    x: Any,
    arguments: Mapping[str, Any],
    solver: Any,
    time_limit: float | None,
) -> R:
    """Call the Explainer's `method`, and write a certificate unless the result is undecided."""
    check_destination(path)
    costs: Any = arguments.get("costs")
    if (
        hasattr(costs, "__len__")
        and not hasattr(costs, "items")
        and len(costs) == len(session.space)
    ):
        arguments = {**arguments, "costs": dict(zip(session.space.names, costs, strict=True))}
    encoded = encode_arguments(arguments)
    arguments = decode_arguments(encoded)  # iterators among the originals are now exhausted
    interval = arguments["target"] if is_interval(arguments.get("target")) else None
    context, instance = session.read_instance(
        x, solver, time_limit, arguments.get("radius"), interval
    )
    space, compiler = instance.classifier.space, session.compiler
    settings = {
        "threshold": session.threshold,
        "derived": compiler.derived,
        "constraints": compiler.constraints,
    }
    document = {
        "query": method.__name__,
        "arguments": encoded | encode_arguments(settings),
        "domain": encode_domain(space, instance.point),
    }
    with clock.paused():  # like the first import
        statement = RowStatement.from_document(document, session.model)
    result: Any = method(
        x, **arguments, solver=solver, time_limit=context.deadline.remaining_seconds
    )
    if result.status is Status.TIMEOUT:
        return result  # type: ignore[no-any-return]
    visible_mask = ~np.isin(np.arange(len(space)), list(space.hidden))

    def convert_point(point: Point) -> Point:
        return np.where(visible_mask, point, statement.question.anchor)

    def find_witness(fixed_mask: Bools) -> Point:
        outcome = context.find(instance.build_question().fix_features(fixed_mask))
        if outcome.stop is Stop.INFEASIBLE:
            raise SolverError("the solver contradicts its own proof of minimality")
        if outcome.point is None:
            raise TimeLimitError("the time limit was reached")
        return convert_point(outcome.point)

    rows = [getattr(result, name, None) for name in ("instance", "witness", "counterexample")]
    points = [convert_point(read_row(space, row).point) for row in rows if row is not None]
    answer: dict[str, Any] = {"status": result.status.value}
    if hasattr(result, "conditions"):
        answer["features"] = [*map(encode_value, result.features)]
    elif result.status is Status.OPTIMAL:
        answer["cost_units"] = statement.question.compute_cost(points[0])
    claim, text = statement.build_claim(answer)
    with _explain_timeout(result, path):
        proof = prove_claim(claim, points[0] if points else None, find_witness, context.deadline)
    summary = {"claim": text, "model_sha256": hash_model(statement.core), "answer": answer}
    write_certificate(path, summary | document | {"proof": proof})
    return result  # type: ignore[no-any-return]


def certify_property(
    path: Path, network: Any, property_path: Path, solve: Callable[[], Verdict], deadline: Deadline
) -> Verdict:
    check_destination(
        path, property_path, *([network] if isinstance(network, str | os.PathLike) else [])
    )
    text = read_limited_bytes(property_path, MAX_BYTES).decode("utf-8-sig", errors="replace")
    with clock.paused():
        statement = PropertyStatement(text, network, Deadline())
    if (result := solve()).status is Status.TIMEOUT:
        return result
    proof: dict[str, Any] = {"witness": result.counterexample}
    if result.status is Status.HOLDS:
        with _explain_timeout(result, path):
            proof = {
                "refutations": [find_refutation(p, deadline) for p in statement.iterate_problems()]
            }
    summary = {"claim": PROPERTY_CLAIMS[result.status], "model_sha256": hash_model(statement.core)}
    document = {"answer": {"status": result.status.value}, "query": "verify", "property": text}
    write_certificate(path, summary | document | {"proof": proof})
    return result


@contextmanager
def _explain_timeout(result: Result, path: Path) -> Iterator[None]:
    try:
        yield
    except TimeLimitError as error:
        raise TimeLimitError(
            f"the query was answered, but {os.fspath(path)} was not written: {error}. {result}"
        ) from error
