"""Monotonicity of the score behind the class: a slope proof, or a search over pairs of rows."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from ...display.text import format_feature
from ...errors import TimeLimitError, UnsupportedError
from ...models.constraints.feasible_set import FeasibleSet
from ...models.goal import Goal
from ...models.network import Network
from ...models.product.pair import split_point
from ...models.response import Response
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..context import list_moves
from ..results import Check, Scope
from .dependence import PairSearch, PairwiseQuery
from .goals import build_score_goal, get_claim_status, get_score_error
from .slopes import SlopeAnalysis

_UNCONFIRMED_ADVICE = (
    "a raw score moves the wrong way, but the model's output does not at the rows found"
)


def check_score_monotone(query: PairwiseQuery, feature: int, *, increasing: bool) -> Check:
    """The score is the prediction, or the probability of the second class, if the model has one.

    Otherwise it is the margin of each class over each earlier one.
    """
    space, verb = query.classifier.space, "lower" if increasing else "raise"
    region = query.get_ordered_region(feature)
    search = _ScoreSearch(query, region, [feature], 1 if increasing else -1)
    try:
        outcome = search(query.solver.deadline)
    except TimeLimitError:
        outcome = Outcome(Stop.LIMIT)
    rows, note, advice = None, "", "raise time_limit"
    if outcome.point is not None:
        rows = split_point(outcome.point, search.pair.differing_features)
        if (scores := search.replay_scores(rows)) is None:
            rows, outcome, advice = None, Outcome(Stop.LIMIT), _UNCONFIRMED_ADVICE
            note = f"{advice.capitalize()}."
        else:
            note = "It goes from {!r} to {!r}.".format(*scores)
    subject = f"raising {format_feature(space.names[feature])}"
    rounding = f" by more than its rounding error ({4 * search.error:.1g})" if search.error else ""
    derived = (query.constraints or FeasibleSet()).derived_features
    return Check(
        status=get_claim_status(outcome),
        claim=f"{subject} never {verb}s {search.score_name}{rounding}",
        negation=f"{subject} can {verb} {search.score_name}",
        counterexample=None if rows is None else tuple(map(space.to_row, rows)),
        moves=() if rows is None else list_moves(space, rows[0], rows[1], derived),
        note=note,
        advice=advice,
        space=space,
        scope=Scope(has_constraints=query.constraints is not None),
        **query.solver.get_provenance(),
    )


class _ScoreSearch(PairSearch):
    """Searches for two rows whose exact scores go against `direction` by more than `2 * error`.

    The model's computed scores then do so too. If there are none, they do by at most `4 * error`.
    """

    @cached_property
    def error(self) -> float:
        return get_score_error(self.classifier)

    @property
    def _response(self) -> Response | None:
        return self.classifier.prediction or self.classifier.probability

    @property
    def score_name(self) -> str:
        classes, response = self.classifier.classes, self._response
        if response is None or response is self.classifier.prediction:
            return "the score"
        return f"the score (the probability of class {classes[1]})"

    @cached_property
    def _score_weights(self) -> Floats:
        """Rows of weights on the core's outputs. If none of them falls, the score does not."""
        if (response := self._response) is None:
            return self.classifier.rule.get_boundaries(self.classifier.core.n_outputs)[0]
        directions = [summand.direction for summand in response.summands]
        weights = np.diag(directions) if directions else np.array([response.weights])
        return np.asarray(weights * response.link.direction, np.float64)

    def replay_scores(self, rows: Floats) -> list[float] | None:
        """Return the model's scores of both rows, if they go against `direction`."""
        if (response := self._response) is not None and response.predict is not None:
            scores = np.array([np.ravel(response.predict(row[None])) for row in rows])
        else:
            scores = self.classifier.core.compute_scores(rows)[0] @ self._score_weights.T
        drops = self.direction * (scores[0] - scores[1])
        return list(map(float, scores[:, drops.argmax()])) if drops.max() > 0 else None

    @cached_property
    def _analysis(self) -> SlopeAnalysis:
        weights = self._score_weights
        return SlopeAnalysis(self.classifier, self.region, self.feature, self.direction, weights)

    def _decide_pair(self, deadline: Deadline) -> Outcome:
        is_single = len(self.pair.differing_features) == 1
        if not self.region.free_mask[self.feature]:
            return Outcome(Stop.INFEASIBLE)
        if is_single and self._analysis.is_structurally_monotone(deadline):
            return Outcome(Stop.INFEASIBLE)
        outcome = self._sweep_feature(
            self.region, deadline.limit_to(deadline.remaining_seconds / 4)
        )
        if outcome.point is None and is_single and isinstance(self.classifier.core, Network):
            with suppress(UnsupportedError):  # phase splitting needs a solver for real features
                outcome = self._split_phases(deadline.limit_to(deadline.remaining_seconds / 2))
        return self._search_subqueries(deadline) if outcome.stop is Stop.LIMIT else outcome

    def _bound_outputs(self, points: Floats) -> tuple[Floats, Floats]:
        scores, errors = self.classifier.core.compute_scores(points)
        if (response := self._response) is not None:
            low, high = response.bound(scores, errors)
            return low[:, None], high[:, None]
        margins, weights = scores @ self._score_weights.T, np.abs(self._score_weights).T
        radii = (errors + np.spacing(np.abs(scores))) @ weights + self.error
        return margins - radii, margins + radii

    def _build_goal(self) -> Goal:
        weights = self.direction * np.hstack([self._score_weights, -self._score_weights])
        count = len(weights)
        offsets, strict = np.full(count, -2 * self.error), np.ones(count, bool)
        return build_score_goal(
            self.pair.product.core, weights, offsets, strict, np.arange(count + 1)
        )
