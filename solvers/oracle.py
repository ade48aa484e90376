"""The interface between the query algorithms and the back ends that answer a `Question`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from ..models.classifier import Core
from ..models.features import Point
from ..models.metric import Metric
from ..models.question import Question
from ..runtime.arrays import Floats
from ..runtime.clock import Deadline
from .contract import Attributed, Outcome, Proof, ReasonOutcome, Solver

__all__ = ["DelegatingOracle", "ModelSolver", "Oracle", "OracleCall", "Proof", "attribute_result"]


class Oracle(ABC):
    """Answers questions about one model, and may cache state between them. Not thread-safe.

    Every returned point satisfies `question.is_feasible` and `question.goal.accepts`. `LIMIT` means
    a timeout or, on real features, an answer within rounding error of the decision boundary.
    """

    name: str
    proof: Proof
    """`name` and `proof` apply to each outcome that does not set its own."""
    has_minimal_witnesses = False
    """Whether `find` reverts redundant changes, so that a CEGAR loop need not."""
    supports_constraints = False
    """Whether it is given `question.constraints` and costs of 0, instead of `question.relax()`.

    It may enforce any part of the constraints: the caller checks each point, and branches.
    """

    @abstractmethod
    def find(self, question: Question, deadline: Deadline) -> Outcome:
        """Return any solution, preferably one close to `question.anchor`."""

    def guess(self, question: Question) -> Point | None:
        """Return a solution of low cost if a fast heuristic finds one."""
        return None

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        """Return features that make the question infeasible when fixed at the anchor.

        If solved, the set is subset-minimal or, with `fewest`, of minimum cardinality. `None`
        makes the caller search over sets with `find`.
        """
        return None

    def find_bounded_reason(
        self, question: Question, max_size: int, deadline: Deadline
    ) -> ReasonOutcome | None:
        """Like `blockers` with `fewest`, but stop at `max_size` features or a bound above that.

        `None` makes the caller use `blockers`.
        """
        return None

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        """Return the solution of minimum cost or, on a timeout, a lower bound on that cost.

        `None` makes the caller search over budgets with `find`.
        """
        return None

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        """Return the solution of minimum `distance.compute_distance`, given the solution `start`.

        `None` makes the caller search over smaller regions with `find`.
        """
        return None

    def minimize_metric(
        self, question: Question, metric: Metric, cutoff: float, deadline: Deadline
    ) -> Outcome | None:
        """Return the nearest solution under `metric`, or `INFEASIBLE` if none is below `cutoff`.

        `None` makes the caller use `find` and `closest`.
        """
        return None

    def adapt_question(self, question: Question) -> Question:
        return question if self.supports_constraints else question.relax()

    def reset(self) -> None:  # noqa: B027 - most oracles have no such state
        """Discard the state by which earlier questions could influence later solutions."""


class ModelSolver(Solver, Protocol):
    def open_oracle(self, core: Core) -> Oracle:
        """Return an oracle for the model, or raise `UnsupportedError`."""


@dataclass(slots=True, eq=False)
class OracleCall[Result]:
    """A call of an `Oracle` method with its arguments bound."""

    method: str
    question: Question
    deadline: Deadline
    invoke: Callable[[Oracle], Result]


class DelegatingOracle(Oracle):
    """The base of oracles that wrap others. Every method goes through `delegate`."""

    supports_constraints = True

    @abstractmethod
    def delegate[Result](self, call: OracleCall[Result]) -> Result: ...

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        return self.delegate(
            OracleCall(
                "find", question, deadline, lambda o: o.find(o.adapt_question(question), deadline)
            )
        )

    def guess(self, question: Question) -> Point | None:
        return self.delegate(
            OracleCall("guess", question, Deadline(0), lambda o: o.guess(question))
        )

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        def invoke(oracle: Oracle) -> ReasonOutcome | None:
            return oracle.blockers(question, deadline, fewest=fewest)

        return self.delegate(OracleCall("blockers", question, deadline, invoke))

    def find_bounded_reason(
        self, question: Question, max_size: int, deadline: Deadline
    ) -> ReasonOutcome | None:
        def invoke(oracle: Oracle) -> ReasonOutcome | None:
            return oracle.find_bounded_reason(question, max_size, deadline)

        return self.delegate(OracleCall("blockers", question, deadline, invoke))

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome | None:
        return self.delegate(
            OracleCall("cheapest", question, deadline, lambda o: o.cheapest(question, deadline))
        )

    def closest(
        self, question: Question, weights: Floats, start: Point, deadline: Deadline
    ) -> Outcome | None:
        def invoke(oracle: Oracle) -> Outcome | None:
            return oracle.closest(oracle.adapt_question(question), weights, start, deadline)

        return self.delegate(OracleCall("closest", question, deadline, invoke))

    def minimize_metric(
        self, question: Question, metric: Metric, cutoff: float, deadline: Deadline
    ) -> Outcome | None:
        def invoke(oracle: Oracle) -> Outcome | None:
            return oracle.minimize_metric(oracle.adapt_question(question), metric, cutoff, deadline)

        return self.delegate(OracleCall("minimize_metric", question, deadline, invoke))


def attribute_result[Result](result: Result, oracle: Oracle) -> Result:
    """Fill in the `solver` and `proof` that an outcome from `oracle` leaves unset."""
    if not isinstance(result, Attributed) or (result.solver and result.proof):
        return result
    return replace(result, solver=result.solver or oracle.name, proof=result.proof or oracle.proof)
