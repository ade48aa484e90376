"""The export of a question as a DIMACS CNF, WCNF, OPB or QDIMACS file, with its legend."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched, chain

import numpy as np

from ...errors import UnsupportedError
from ...models.classifier import Core
from ...models.features import Name
from ...models.question import Question
from ...runtime.clock import Deadline
from ...runtime.files import write_atomically
from .encoding import INITIAL_BITS, ModelCnf
from .formats import format_cnf, format_opb, format_qdimacs, format_wcnf
from .formula import Cnf
from .gates import FALSE, ClauseLimitError
from .reason import ReasonQbf

_PRECISIONS = (1 << 16, 2 * INITIAL_BITS, INITIAL_BITS)


class ExportedFormula:
    """A question encoded at the highest precision that fits the clause limit.

    For `.qdimacs` it asks for a sufficient reason of at most `max_reason_size` features. For
    `.cnf`, `.wcnf` and `.opb` its models are the solutions; the last two also minimise the cost.
    With `every_value` there is exactly one model per solution, as a model counter requires.
    """

    def __init__(
        self,
        core: Core,
        question: Question,
        suffix: str = ".cnf",
        *,
        every_value: bool = False,
        max_reason_size: int = 0,
    ) -> None:
        check_exportable(question)
        self._question, self._suffix = question, suffix
        self.reason: ReasonQbf | None = None

        def encode(bits: int) -> None:
            options = {"every_value": every_value, "pseudo_boolean": suffix == ".opb"}
            self.encoding = encoding = ModelCnf(core, question, Deadline(), bits, **options)
            if suffix == ".qdimacs":
                self.reason = ReasonQbf(encoding, question)
                self._qbf = self.reason.build(max_reason_size)
                return
            encoding.circuit.assert_literal(encoding.encode_solutions(question))
            self._objective = () if suffix == ".cnf" else encoding.encode_cost(question)
            encoding.circuit.emit_definitions(literal for literal, _ in self._objective)

        for bits in _PRECISIONS[:-1]:
            with suppress(ClauseLimitError):
                encode(bits)
                return
        encode(_PRECISIONS[-1])

    @property
    def claim(self) -> str:
        """The word `exact`, or a description of how the formula is relaxed."""
        verdict = "false" if self.reason else "unsatisfiable"
        caveat = f"{verdict} is a proof, but a solution must be checked on the model"
        if self.encoding.is_rounded:
            return f"weights rounded outward to {self.encoding.bits} bits: {caveat}"
        if tolerance := self._question.goal.rounding_tolerance:
            return f"margins within {tolerance:.3g} of a tie are let in: {caveat}"
        if self._question.constraints is not None and self.encoding.constraints.has_tolerance:
            return f"constraints are met up to their rounding error: {caveat}"
        return "exact"

    def write(self, path: str | os.PathLike[str], names: Sequence[Name] | None = None) -> None:
        if self._question.constraints and (features := self.encoding.constraints.approximated):
            listed = ", ".join(repr(f if names is None else names[f]) for f in sorted(features))
            raise UnsupportedError(
                f"a {self._suffix} file cannot express the constraints on {listed}, which are real "
                "features or have too many values for a nonlinear expression; use .lp or .mps"
            )
        circuit, input_count = self.encoding.circuit, self.encoding.inputs.n_variables
        comments = [self.claim, *self._describe_variables(names)]
        match self._suffix:
            case ".wcnf":
                chunks = format_wcnf(circuit.cnf, self._objective, comments)
            case ".opb":
                constraints = circuit.linear_constraints
                chunks = format_opb(circuit.cnf, constraints, self._objective, comments)
            case ".qdimacs":
                chunks = format_qdimacs(self._qbf, comments)
            case _:
                cnf = compact_variables(circuit.cnf, input_count, Deadline())
                chunks = format_cnf(cnf, comments, range(1, input_count + 1))
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(chunks)

    def _describe_variables(self, names: Sequence[Name] | None) -> Iterator[str]:
        """`!a` escapes line breaks, so that a feature name cannot end its comment."""
        inputs = self.encoding.inputs
        for feature, variables in enumerate(inputs.variables):
            if not variables:
                continue
            start, end = inputs.cells.start[feature : feature + 2]
            choices = [
                _describe_cell(inputs.low[cell], inputs.high[cell], inputs.is_value_encoded[cell])
                for cell in start + np.flatnonzero(inputs.feasible_cell_mask[start:end])
            ]
            is_binary = inputs.is_binary_encoded[feature]
            code = "as binary digits, lowest first" if is_binary else "counted if true"
            selector = FALSE if self.reason is None else self.reason.selectors[feature]
            yield (
                f"feature {feature if names is None else names[feature]!a}: "
                + ("" if selector == FALSE else f"variable {selector} puts it in the reason; ")
                + f"variables {variables[0]}..{variables[-1]}, {code}, "
                f"give the position from 0 in [{', '.join(choices)}]"
            )


def check_exportable(question: Question) -> None:
    if question.goal.nonlinear is not None:
        raise UnsupportedError(
            "cannot export this model: its class depends on a nonlinear function of its scores"
        )


def write_dimacs(
    core: Core,
    question: Question,
    path: str | os.PathLike[str],
    *,
    names: Sequence[Name] | None = None,
    every_value: bool = False,
) -> str:
    """Write the CNF of `question`, and return its `ExportedFormula.claim`."""
    formula = ExportedFormula(core, question, every_value=every_value)
    formula.write(path, names)
    return formula.claim


def compact_variables(cnf: Cnf, input_count: int, deadline: Deadline) -> Cnf:
    """Renumber the variables after the first `input_count`, dropping those in no clause."""
    used = {*range(1, input_count + 1)}
    for batch in batched(cnf.clauses, 50_000, strict=False):
        deadline.raise_if_expired()
        used.update(map(abs, chain.from_iterable(batch)))
    new = {sign * old: sign * i for i, old in enumerate(sorted(used), 1) for sign in (1, -1)}
    clauses: list[list[int]] = []
    for batch in batched(cnf.clauses, 50_000, strict=False):
        deadline.raise_if_expired()
        clauses += [[new[literal] for literal in clause] for clause in batch]
    return Cnf(len(used), clauses)


def _describe_cell(low: float, high: float, is_value_encoded: bool) -> str:
    if not low < high:
        return "missing" if low != low else f"{low:.17g}"
    return f"{'each' if is_value_encoded else 'any'} of {low:.17g}..{high:.17g}"
