"""The state of one query: its oracle, deadline and provenance, and the row that it explains."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict

import numpy as np

from ..errors import SolverError, TimeLimitError
from ..models.classifier import Classifier, Core
from ..models.constraints.feasible_set import UNCONSTRAINED, FeasibleSet
from ..models.features import FeatureSpace, Point, get_changed_mask
from ..models.forest import Forest
from ..models.metric import Metric
from ..models.question import Question
from ..models.sensitivity import estimate_sensitivity
from ..runtime.arrays import Bools, Floats, Ints
from ..runtime.clock import Deadline
from ..solvers.contract import Attributed, Outcome, Proof, ReasonOutcome, Stop
from ..solvers.oracle import Oracle, attribute_result
from .ball import Ball
from .results import Move, Scope
from .spatial_search import SpatialSearch


class Provenance(TypedDict):
    solver: str
    seconds: float
    proof: Proof


class ScopeFields(TypedDict):
    space: FeatureSpace
    scope: Scope


class SolveContext:
    def __init__(self, oracle: Oracle, deadline: Deadline, core: Core | None = None) -> None:
        """`core` is the oracle's model, which questions with constraints or a metric need."""
        self.oracle, self.deadline, self.core = oracle, deadline, core
        self.detector_oracle: Oracle | None = None
        self.sensitivities: Floats | None = None
        """The cached `estimate_sensitivity` of a query for reasons."""
        self.history: list[tuple[float, float, float | None]] = []
        self._proof = Proof.EXACT
        self._solvers: dict[str, None] = {}

    def get_core(self) -> Core:
        assert self.core is not None
        return self.core

    def find(self, question: Question, deadline: Deadline | None = None) -> Outcome:
        if question.constraints is not None:
            outcome = self.create_search(question, deadline).solve()
            return Outcome(outcome.stop, outcome.point)
        result = self.call_oracle(
            question, lambda: self.oracle.find(question, deadline or self.deadline)
        )
        assert result is not None
        return result

    def create_search(
        self, question: Question, deadline: Deadline | None = None, metric: Metric | None = None
    ) -> SpatialSearch:
        deadline = deadline or self.deadline
        call_oracle = partial(self._call_relaxed, self.oracle)
        call_detector = partial(self._call_relaxed, self.detector_oracle or self.oracle)
        return SpatialSearch(
            call_oracle, self.get_core(), question, deadline, metric, call_detector
        )

    def get_sensitivities(self, core: Core, question: Question) -> Floats:
        if self.sensitivities is None:
            self.sensitivities = estimate_sensitivity(core, question, self.deadline)
        return self.sensitivities

    def _call_relaxed(
        self,
        oracle: Oracle,
        question: Question,
        invoke: Callable[[Oracle, Question], Outcome | None],
    ) -> Outcome | None:
        adapted = oracle.adapt_question(question)
        return self.call_oracle(
            replace(question, constraints=None),
            lambda: attribute_result(invoke(oracle, adapted), oracle),
        )

    def call_oracle(self, question: Question, call: Callable[[], Outcome | None]) -> Outcome | None:
        """Call the oracle, record the provenance, and check that the point is feasible."""
        try:
            outcome = call()
        except TimeLimitError:
            outcome = Outcome(Stop.LIMIT)
        if outcome is None:
            return None
        name = self.record_provenance(outcome)
        if outcome.point is not None and not question.is_feasible(outcome.point):
            raise SolverError(f"solver {name!r} returned a point that question.is_feasible rejects")
        return outcome

    def find_blockers(
        self, question: Question, *, fewest: bool, max_size: int | None = None
    ) -> ReasonOutcome | None:
        """Call `Oracle.blockers`. `None` means that it declined or found nothing in time."""
        if question.constraints is not None:
            return None
        try:
            outcome = None
            if max_size is not None:
                outcome = self.oracle.find_bounded_reason(question, max_size, self.deadline)
            if outcome is None:
                outcome = self.oracle.blockers(question, self.deadline, fewest=fewest)
        except TimeLimitError:
            return None
        if outcome is not None:
            self.record_provenance(outcome)
        return outcome

    def record_provenance(self, outcome: Attributed) -> str:
        """Add the outcome's solver and proof level to those of the query, and return the solver."""
        self._solvers[name := outcome.solver or self.oracle.name] = None
        if (proof := outcome.proof or self.oracle.proof) is not Proof.EXACT:
            self._proof = proof
        return name

    def restart(self) -> SolveContext:
        """Return a context for the next result: a new deadline, and the proof level so far."""
        context = SolveContext(self.oracle, self.deadline.restart(), self.core)
        context.detector_oracle = self.detector_oracle
        context._proof, context.sensitivities = self._proof, self.sensitivities
        return context

    def record_bounds(self, lower: float, upper: float | None) -> None:
        """Record the bounds reached so far."""
        if not self.history or self.history[-1][1:] != (lower, upper):
            self.history.append((self.deadline.elapsed, lower, upper))

    def get_provenance(self) -> Provenance:
        solver = "+".join(self._solvers) or self.oracle.name
        return {"solver": solver, "seconds": self.deadline.elapsed, "proof": self._proof}


@dataclass(frozen=True, slots=True, eq=False)
class ExplainedInstance:
    """A row to explain, and the class it has."""

    classifier: Classifier
    point: Point
    predicted_class: int
    restore: Callable[[Point], Any]
    """Converts a point to a row of the type that the user passed."""
    ball: Ball | None = None
    """If set, only its points count."""
    constraints: FeasibleSet | None = None
    _predictions: dict[bytes, float] = field(default_factory=dict, repr=False)

    @classmethod
    def from_point(
        cls, classifier: Classifier, point: Point, restore: Callable[[Point], Any] | None = None
    ) -> ExplainedInstance:
        return cls(
            classifier,
            point,
            classifier.classify_point(point),
            restore or classifier.space.decode_values,
        )

    @property
    def label(self) -> Any:
        return self._get_label(self.predicted_class, self.point)

    @property
    def derived_features(self) -> Ints:
        return (self.constraints or UNCONSTRAINED).derived_features

    @property
    def radius(self) -> Any:
        return None if self.ball is None else self.ball.radius

    def with_radius(self, radius: Any) -> ExplainedInstance:
        ball = Ball.from_radius(self.classifier.space, self.point, radius, self.derived_features)
        return replace(self, ball=ball)

    def build_question(self) -> Question:
        """Return the question whether any feasible point has another class."""
        goal = self.classifier.get_flip_goal(self.predicted_class)
        region = self.classifier.space.domain if self.ball is None else self.ball.region
        return Question(region, goal, self.point, constraints=self.constraints)

    def get_scope(self, fixed_mask: Bools | None = None) -> ScopeFields:
        """Return what a claim covers. The radius does not apply to the features in `fixed_mask`."""
        space = self.classifier.space
        scope = Scope(self.classifier.target, self.constraints is not None)
        if (ball := self.ball) is not None:
            mask = np.ones(len(space), bool) if fixed_mask is None else ~fixed_mask
            held, clipped = (
                space.get_names(m & mask) for m in (ball.fixed_mask, ball.clipped_mask)
            )
            scope = replace(scope, held_features=held, clipped_features=clipped)
        return {"space": space, "scope": scope}

    def list_moves(self, point: Point | None) -> tuple[Move, ...]:
        return list_moves(self.classifier.space, self.point, point, self.derived_features)

    def replay_witness(self, witness: Point | None, target: int | None = None) -> Any:
        """Confirm with `predict` that a witness has class `target`, or another; return it."""
        if witness is None:
            return None
        before, after = self._predict_classes(np.array([self.point, witness])).tolist()
        if before != self.predicted_class or (
            after == before if target is None else after != target
        ):
            raise SolverError(
                "the model's own predict refutes the answer, so none is given; "
                "if the model was changed or refitted, make a new Explainer"
            )
        return self._get_label(after, witness)

    def _predict_classes(self, points: Floats) -> Ints:
        """Call the user's model. A forest's predictions are kept, as no batch changes them."""
        target, response = self.classifier.target, self.classifier.prediction
        if target is None or not isinstance(self.classifier.core, Forest):
            return self.classifier.reference_predict(points)
        assert response is not None and response.predict is not None
        outputs = response.predict(points)
        self._predictions.update(zip(map(bytes, points), map(float, outputs), strict=True))
        return response.compare_outputs(outputs, *target)

    def _get_label(self, class_index: int, point: Point) -> Any:
        """Return a point's class or, under a target interval, its prediction."""
        if self.classifier.target is None:
            return self.classifier.classes[class_index]
        if bytes(point) not in self._predictions:
            self._predictions[bytes(point)] = predict_value(self.classifier, point)
        return self._predictions[bytes(point)]


def predict_value(classifier: Classifier, point: Point) -> float:
    """Return the number that a regressor, or a network with one output, gives a point."""
    assert classifier.prediction is not None and classifier.prediction.predict is not None
    return float(classifier.prediction.predict(point[None])[0])


def list_moves(
    space: FeatureSpace, before: Point, after: Point | None, derived_features: Ints
) -> tuple[Move, ...]:
    """Return the differences between two points, except in derived columns."""
    if after is None:
        return ()
    mask = get_changed_mask(after, before)
    mask[derived_features] = False
    features = np.flatnonzero(mask)
    old_values, new_values = (space.decode_values(point, features) for point in (before, after))
    return tuple(map(Move, space.get_names(features), old_values, new_values, strict=True))
