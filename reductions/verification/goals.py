"""Goals on a core's exact scores, sampling, and time slicing over several subqueries."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ...models.classifier import Classifier, Core
from ...models.decision import Argmax
from ...models.features import Point, Region
from ...models.goal import Goal
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome, Stop
from ..results import Status

type Subquery = Callable[[Deadline], Outcome]

MAX_GOAL_WEIGHTS = 2**25
_MIN_TIME_SLICE = 1.0
_MAX_SAMPLED_VALUES = 10**5


def build_score_goal(
    core: Core, weights: Floats, offsets: Floats, strict: Bools, start: Ints
) -> Goal:
    """Return the goal that the margins alone decide. Each disjunct has at least one row."""
    return Goal(
        weights, offsets, strict, start, _ExactMarginTest(core, weights, offsets, strict, start)
    )


@dataclass(frozen=True, slots=True, eq=False)
class _ExactMarginTest:
    core: Core
    weights: Floats
    offsets: Floats
    strict: Bools
    start: Ints

    def __call__(self, point: Point) -> bool:
        scores, error = (array[0] for array in self.core.compute_scores(point[None]))
        sizes = np.abs(self.weights)
        rounding = (len(scores) + 2) * np.spacing(sizes @ np.abs(scores) + np.abs(self.offsets))
        margins, error_bounds = self.weights @ scores + self.offsets, sizes @ error + rounding
        met, possible = margins > error_bounds, ~(margins < -error_bounds)
        if self._is_any_disjunct_met(met) or not self._is_any_disjunct_met(possible):
            return self._is_any_disjunct_met(met)
        exact = self.core.compute_exact_scores(point)
        for row in np.flatnonzero(possible & ~met).tolist():
            factors = enumerate(self.weights[row].tolist())
            margin = sum((Fraction(w) * exact[i] for i, w in factors), Fraction(self.offsets[row]))
            met[row] = margin > 0 or (margin == 0 and not self.strict[row])
        return self._is_any_disjunct_met(met)

    def _is_any_disjunct_met(self, met: Bools) -> bool:
        return bool(np.logical_and.reduceat(met, self.start[:-1]).any())


def get_score_error(classifier: Classifier) -> float:
    """Bound the difference between a score of the user's model and that of its core."""
    responses = classifier.prediction, classifier.probability
    errors = [response.rounding_tolerance for response in responses if response is not None]
    return max(
        errors
        if not isinstance(classifier.rule, Argmax) and errors
        else [classifier.rounding_tolerance, *errors]
    )


def get_midpoint(region: Region, integral: Bools) -> Point:
    """Return the middle of a region."""
    middle = np.clip(region.low / 2 + region.high / 2, region.low, region.high)
    return np.where(integral, np.floor(middle), middle)


def sample_points(region: Region, integral: Bools, count: int) -> Floats:
    """Return seeded points of a region, of which many lie on its faces."""
    count = min(count, _MAX_SAMPLED_VALUES // len(integral) + 1)
    fractions = np.random.default_rng(0).uniform(-0.25, 1.25, (count, len(integral)))
    points = np.clip(region.low + fractions * (region.high - region.low), region.low, region.high)
    return np.where(integral, np.round(points), points)


def get_claim_status(outcome: Outcome) -> Status:
    """Return the status of the claim that a question is infeasible."""
    if outcome.point is not None:
        return Status.FAILS
    return Status.HOLDS if outcome.stop is Stop.INFEASIBLE else Status.TIMEOUT


def find_first_witness(subqueries: Iterable[Subquery], deadline: Deadline) -> Outcome:
    """Return a solution of any subquery, or `INFEASIBLE` if none has one.

    Each first gets a time slice, so that a hard one does not hide an easy witness.
    """
    pending, stop = list(subqueries), Stop.INFEASIBLE
    for is_first_pass in (True, False):
        interrupted = []
        for index, subquery in enumerate(pending):
            if deadline.expired:
                return Outcome(Stop.LIMIT)
            time_slice = max(deadline.remaining_seconds / (len(pending) - index), _MIN_TIME_SLICE)
            step_deadline = deadline.limit_to(time_slice) if is_first_pass else deadline
            outcome = subquery(step_deadline)
            if outcome.point is not None:
                return outcome
            if outcome.stop is Stop.LIMIT:
                if is_first_pass and step_deadline.expired:
                    interrupted.append(subquery)
                else:
                    stop = Stop.LIMIT
        pending = interrupted
    return Outcome(stop)
