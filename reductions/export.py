"""The export of a query to a file for an external solver, and the decoding of its answer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..bounds.batched.dense_form import DenseReducer
from ..encoder.cnf.dimacs import ExportedFormula, check_exportable
from ..encoder.milp.encoding import ObjectiveKind
from ..errors import InputError, SolverError, UnsupportedError
from ..models.graph.network import GraphNetwork
from ..models.question import Question
from ..runtime.arrays import Bools
from ..runtime.clock import Deadline
from ..runtime.files import write_atomically
from ..solvers.highs_adapter import write_model
from ..solvers.oracles.milp import make_encoder_factory
from ..solvers.programs.output import ProgramStatus, parse_assignment, parse_verdict
from .context import ExplainedInstance
from .counterfactuals.minimum_change import validate_size
from .counterfactuals.query import CounterfactualQuery

_MILP_COMMENT_PREFIXES = {".lp": "\\", ".mps": "*"}
_SOLUTION_SUFFIXES = (*_MILP_COMMENT_PREFIXES, ".cnf", ".wcnf", ".opb")
_SUFFIXES = {"change": _SOLUTION_SUFFIXES, "check": _SOLUTION_SUFFIXES, "reason": (".qdimacs",)}
_MAX_COMMENT_LENGTH = 200
"""Some LP and MPS readers parse the rest of a longer comment as a line of its own."""
_MILP_CLAIM = (
    "the cost is the number of changed features; near-ties are let in, so infeasible is a "
    "proof and the optimum a lower bound, which is reached if its solution reaches the target"
)


@dataclass(frozen=True, eq=False)
class QueryExport:
    """A query on one row, in the format that the suffix of `path` names.

    The solutions of a `change` or `check` are the changes of at most `k` features that leave
    `fixed_mask` alone. So the optimum is the minimum change, and there is no solution exactly if
    `fixed_mask` is a sufficient reason. A `reason` is true if one of at most `k` features exists.
    """

    instance: ExplainedInstance
    path: str | os.PathLike[str]
    query: str = "change"
    fixed_mask: Bools | None = None
    k: int | None = None
    counterfactual: CounterfactualQuery | None = None
    """The target and the allowed moves of a `change`; by default any move to another class."""

    def __post_init__(self) -> None:
        if (suffixes := _SUFFIXES.get(self.query)) is None:
            raise InputError(f"cannot export the query {self.query!r}: use {', '.join(_SUFFIXES)}")
        if self._suffix not in suffixes:
            raise InputError(
                f"cannot export the query {self.query!r} to {os.fspath(self.path)!r}: "
                f"use {', '.join(suffixes)}"
            )
        if self.query == "check" and self.fixed_mask is None:
            raise InputError("exporting a check needs the features of the reason")
        if self.query == "reason" and (self.k is None or self.fixed_mask is not None):
            raise InputError("exporting a reason needs k, its maximum size, and takes no features")

    def write(self) -> str:
        """Write the file, and return a sentence on how exact it is."""
        if self._suffix in _MILP_COMMENT_PREFIXES:
            return self._write_milp()
        formula = self._encode_formula()
        formula.write(self.path, self.instance.classifier.space.names)
        return formula.claim

    def decode(self, output: bytes) -> str:
        """Translate what a solver program printed for the file. A change is replayed."""
        if self._suffix in _MILP_COMMENT_PREFIXES:
            raise InputError("only answers to .cnf, .wcnf, .opb and .qdimacs files can be decoded")
        formula, question = self._encode_formula(), self._build_question()
        try:
            verdict = parse_verdict(output)
            assignment = parse_assignment(output, formula.encoding.circuit.cnf.n_variables)
        except SolverError as error:
            raise InputError(f"cannot decode the answer: the solver {error}") from None
        space, noun = self.instance.classifier.space, "reason" if formula.reason else "change"
        if verdict is ProgramStatus.UNSATISFIABLE:
            return f"The solver reports that no such {noun} exists."
        if verdict is ProgramStatus.UNKNOWN or assignment is None:
            return f"The solver reports {verdict.name.lower()}, without an assignment."
        if formula.reason:
            names = ", ".join(map(repr, space.get_names(formula.reason.decode(assignment))))
            return f"The solver reports the reason {{{names}}}."
        point = formula.encoding.inputs.decode(assignment, question.region, question.anchor)
        if question.constraints is not None:
            point = question.constraints.recompute_derived(point)
        if not (question.is_feasible(point) and question.goal.accepts(point)):
            raise InputError(
                f"the model refutes the solver's assignment (the file is: {formula.claim})"
            )
        if self.counterfactual is None:
            label = self.instance.replay_witness(point)
        else:
            label = self.counterfactual.replay_witness(self.instance, point)
        features = question.get_changed_mask(point)
        values = zip(
            space.get_names(features),
            space.decode_values(point, features.nonzero()[0]),
            strict=True,
        )
        moves = ", ".join(f"{name!r} = {value!r}" for name, value in values) or "no change"
        output_name = "class" if self.instance.classifier.target is None else "prediction"
        return f"The {output_name} becomes {label} with {moves}."

    @property
    def _suffix(self) -> str:
        return Path(self.path).suffix.lower()

    @property
    def _max_size(self) -> int | None:
        return None if self.k is None else min(validate_size(self.k), len(self.instance.point))

    def _build_question(self) -> Question:
        question = self.instance.build_question()
        if self.counterfactual is not None:
            question = self.counterfactual.question
        elif self.query == "change":
            region = self.instance.classifier.space.get_change_domain(question.anchor)
            question = replace(question, region=region)
        if self.fixed_mask is not None:
            question = question.fix_features(self.fixed_mask)
        if question.constraints is not None:
            costs = np.ones(len(question.anchor), np.int64)
            costs[question.derived_features] = 0
            region = question.constraints.tighten(question.region) or question.region
            question = replace(question, region=region, costs=costs)
        return question if self.query == "reason" else replace(question, budget=self._max_size)

    def _encode_formula(self) -> ExportedFormula:
        core, question = self.instance.classifier.core, self._build_question()
        return ExportedFormula(core, question, self._suffix, max_reason_size=self._max_size or 0)

    def _write_milp(self) -> str:
        classifier = self.instance.classifier
        core, question = classifier.core, self._build_question()
        if isinstance(core, GraphNetwork):
            core, question = DenseReducer(core, "export").reduce_question(question, Deadline())
        check_exportable(question)
        encoder = make_encoder_factory(core)(question)
        encoding = encoder.encode(encoder.get_open_disjuncts(), ObjectiveKind.COST)
        legend = list(encoding.describe_variables(classifier.space))
        if (rows := encoding.constraint_rows) is not None:
            if names := classifier.space.get_names(np.array(sorted(rows.approximated), np.int64)):
                raise UnsupportedError(
                    f"a {self._suffix} file cannot express the constraints on "
                    f"{', '.join(map(repr, names))}: they are nonlinear, or a value can be missing"
                )
            legend += rows.describe_variables(classifier.space)
        # Readers reject a program without variables, and disagree on an objective constant.
        constant = encoding.builder.add_variables(1)
        encoding.builder.add_entries(encoding.builder.add_rows(1, 1, 1), constant, 1)
        milp = encoding.build_program(ObjectiveKind.COST)
        milp.cost[constant] = milp.offset
        lines = _MILP_CLAIM, *(f"v{index}: {text}" for index, text in legend)
        prefix = _MILP_COMMENT_PREFIXES[self._suffix]
        comments = "".join(f"{prefix} {s[:_MAX_COMMENT_LENGTH]}\n" for s in lines)
        with write_atomically(self.path) as temporary_path, TemporaryDirectory() as directory:
            write_model(replace(milp, offset=0.0), body := Path(directory, f"model{self._suffix}"))
            temporary_path.write_bytes(comments.encode("ascii") + body.read_bytes())
        return _MILP_CLAIM
