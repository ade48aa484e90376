"""Verification of a network against a VNN-LIB property."""

import os
from functools import partial
from typing import Any

from ..display.search_progress import show_search_progress
from ..errors import InputError, TimeLimitError
from ..importers.property_network import import_network
from ..importers.vnnlib.parser import VnnlibParser, read_vnnlib
from ..models.specification import Declarations
from ..reductions.verification.specification import Verdict, make_timeout_verdict, verify_property
from ..runtime.clock import Deadline, validate_time_limit
from ..runtime.tensors import Backend
from ..solvers.oracles.selection import SolverChoice


def verify(
    network: Any,
    property: str | os.PathLike[str],
    *,
    device: str = "cpu",
    certificate: str | os.PathLike[str] | None = None,
    solver: SolverChoice = "auto",
    time_limit: float = 60.0,
) -> Verdict:
    """Prove that no input meets all the assertions of a VNN-LIB file, or find one that does.

    `network` is a path, an ONNX model, a PyTorch module or an `MLP`. The result `holds` where the
    competition says `unsat`. It `fails` for `sat`, and `counterexample` is then the flat input.
    `device="cuda"` runs the batched bounds on a GPU. `certificate` is a path for the proof.
    """
    Backend.from_device(device)
    parser = VnnlibParser(deadline := Deadline(validate_time_limit(time_limit)))
    if not isinstance(property, str | os.PathLike):
        raise InputError(f"the property must be the path of a VNN-LIB file, not {property!r}")
    if certificate is not None:
        from .certificates.writing import certify_property

        solve = partial(
            verify, network, property, device=device, solver=solver, time_limit=time_limit
        )
        return certify_property(certificate, network, property, solve, deadline)
    try:
        specification = read_vnnlib(property, parser)
        model = import_network(network, specification.declarations)
        with show_search_progress():
            return verify_property(model, specification, solver, device, deadline)
    except TimeLimitError:
        return make_timeout_verdict(Declarations(parser.version, (), ()), solver, deadline)


def format_competition_result(verdict: Verdict) -> str:
    """Return the result file for the property's VNN-LIB version, without a final newline."""
    declarations = verdict.declarations
    if verdict.outputs is None:
        is_timed_out = verdict.answer == "timeout" and declarations.version == 2
        return "timed-out" if is_timed_out else verdict.answer
    if declarations.version == 1:
        sides = ("X", verdict.counterexample), ("Y", verdict.outputs)
        pairs = (f"({name}_{i} {value!r})" for name, row in sides for i, value in enumerate(row))
        return f"{verdict.answer}\n({'\n '.join(pairs)})"
    lines, values = [verdict.answer], iter([*verdict.counterexample, *verdict.outputs])
    for tensor in declarations.inputs + declarations.outputs:
        is_integer = tensor.dtype is not None and tensor.dtype.kind != "f"
        type_name = "real" if tensor.dtype is None else tensor.dtype.name
        lines.append(f"{tensor.name} {type_name} [{','.join(map(str, tensor.shape))}]")
        for _, value in zip(range(tensor.size), values, strict=False):
            lines.append(repr(int(value) if is_integer else value))
    return "\n".join(lines)
