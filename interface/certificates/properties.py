"""The statement of a VNN-LIB property: one refutation problem per input region."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...certificates.refutation import RefutationProblem
from ...certificates.validation import parse_numbers, require
from ...errors import UnsupportedError
from ...importers.property_network import import_network
from ...importers.vnnlib.parser import VnnlibParser
from ...models.native.mlp import MLP
from ...models.network import Network
from ...models.question import Question
from ...reductions.verification.property_goals import GoalCompiler
from ...reductions.verification.witness_replay import WitnessReplay
from ...runtime.clock import Deadline
from .row_queries import CERTIFIABLE

PROPERTY_CLAIMS = {
    "holds": "no real input satisfies the assertions of the property",
    "fails": "the witness satisfies the assertions of the property",
}


class PropertyStatement:
    def __init__(self, text: str, network: Any, deadline: Deadline) -> None:
        self._specification, self._deadline = VnnlibParser(deadline).parse(text), deadline
        declarations = self._specification.declarations
        self._model = model = import_network(network, declarations)
        self._inputs = declarations.inputs if isinstance(model, MLP) else model.inputs
        if declarations.has_float_semantics or any(
            np.dtype(t.dtype).kind != "f" for t in self._inputs
        ):
            raise UnsupportedError(f"the property must be over the real numbers; {CERTIFIABLE}")
        integer_mask = np.zeros(model.n_features, bool)
        try:
            self._compiler = GoalCompiler(
                model, self._specification, integer_mask, accepts_graphs=False
            )
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}; {CERTIFIABLE}") from error
        if not isinstance(core := self._compiler.core, Network):
            raise UnsupportedError(f"the property is not linear in the logits; {CERTIFIABLE}")
        self.core = core

    def iterate_problems(self) -> Iterator[RefutationProblem]:
        """Leave out the regions whose output conditions are constant and false."""
        for unsafe in self._specification.unsafe_regions:
            goal = self._compiler.compile_goal(unsafe.disjuncts, unsafe.region, self._deadline)
            if goal is not None:
                question = Question(unsafe.region, goal, unsafe.region.low)
                yield RefutationProblem(self.core, question, is_continuum=True)

    def check_witness(self, values: Any) -> None:
        point = parse_numbers(values, "the witness", self._model.n_features)
        replays = (
            WitnessReplay(self._model, self._inputs, unsafe, None, self._deadline)
            for unsafe in self._specification.unsafe_regions
        )
        is_confirmed = (np.array_equal(replay.confirm_point(point), point) for replay in replays)  # type: ignore[arg-type]
        require(any(is_confirmed), "the witness does not satisfy the assertions")
