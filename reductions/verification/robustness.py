"""Local robustness under the L∞ norm, and the largest radius at which it holds."""

import math
from dataclasses import dataclass
from typing import Any

from ...models.features import Point
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome
from ..ball import compute_linf_distance, validate_distance
from ..context import ExplainedInstance, SolveContext
from ..results import Check, Move, Result, Status
from .bisection import BisectionInterval
from .goals import get_claim_status

_RELATIVE_TOLERANCE, _MIN_RELATIVE_WIDTH = 1e-3, 1e-12


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Radius(Result):
    """It is `optimal` with bounds within the tolerance, and `impossible` if no row differs."""

    label: Any
    radius: float
    """The class is proved to stay the same up to this distance."""
    upper_bound: float
    """The distance of the counterexample. It is infinite if none is known."""
    counterexample: Any = None
    moves: tuple[Move, ...] = ()

    def __str__(self) -> str:
        statement = self.scope.format_statement(self.label).replace("the", "The", 1)
        coverage = f"{self.scope.held_clause}{self.domain_clause}"
        if self.status is Status.IMPOSSIBLE and self.scope.held_features:
            return f"{statement} at every distance{coverage}."
        if self.status is Status.IMPOSSIBLE:
            domains = self.domain_clause.replace(" in ", " throughout ", 1)
            return f"{statement}{domains or ' throughout the domains'}."
        finding = f"changes at {self.upper_bound}" if self.moves else "is undecided further out"
        sentence = f"{statement} within distance {self.radius}{coverage}, and {finding}."
        return f"{sentence} {self.scope.clipping_note}".strip()


def check_robust(context: SolveContext, instance: ExplainedInstance) -> Check:
    outcome = context.find(instance.build_question())
    instance.replay_witness(outcome.point)
    fields = instance.get_scope()
    scope = fields["scope"]
    radius = scope.format_radius(instance.radius, "distance")
    return Check(
        status=get_claim_status(outcome),
        claim=f"{scope.format_statement(instance.label)}{radius}",
        negation=f"{scope.format_class(instance.label)} is lost{radius}",
        note=scope.clipping_note if outcome.point is None else "",
        counterexample=None if outcome.point is None else instance.restore(outcome.point),
        moves=instance.list_moves(outcome.point),
        **fields,
        **context.get_provenance(),
    )


def find_safe_radius(
    context: SolveContext, instance: ExplainedInstance, tolerance: Any = None
) -> Radius:
    """Bisect on the radius. `instance.ball` has an infinite one."""
    assert instance.ball is not None
    space, region, deadline = instance.classifier.space, instance.ball.region, context.deadline
    tolerance = None if tolerance is None else validate_distance(tolerance, "tolerance")

    def compute_distance(point: Point) -> float:
        rounded = space.round_to_dtype(point)
        return compute_linf_distance(space, instance.point, rounded, instance.derived_features)

    def find_adversarial_point(radius: float, step_deadline: Deadline) -> Outcome:
        return context.find(instance.with_radius(radius).build_question(), step_deadline)

    def get_tolerance(upper: float) -> float:
        default = 0.0 if is_integer else _RELATIVE_TOLERANCE * upper
        floor = max(is_integer, _MIN_RELATIVE_WIDTH * max_radius, math.ulp(upper))
        return max(default if tolerance is None else tolerance, floor)

    max_radius = max(compute_distance(region.low), compute_distance(region.high))
    is_integer = not (
        instance.build_question().variable_mask & (~space.integral | space.enumerated_mask)
    ).any()
    interval = BisectionInterval(find_adversarial_point, compute_distance, get_tolerance, lower=0.0)
    interval.probe_level(max_radius, deadline.limit_to(deadline.remaining_seconds / 4))
    interval.tighten(deadline, max_radius, is_integer=is_integer)
    if interval.point is None and interval.lower < max_radius:
        interval.probe_level(max_radius, deadline)
    instance.replay_witness(interval.point)
    is_constant = interval.point is None and interval.lower == max_radius
    status = Status.OPTIMAL if interval.is_closed else Status.TIMEOUT
    # The sentence covers every distance below the counterexample's, also between integers.
    covered_radius = interval.lower + 0.5 * (is_integer and interval.point is not None)
    return Radius(
        status=Status.IMPOSSIBLE if is_constant else status,
        label=instance.label,
        radius=math.inf if is_constant else float(interval.lower),
        upper_bound=float(interval.upper),
        counterexample=None if interval.point is None else instance.restore(interval.point),
        moves=instance.list_moves(interval.point),
        **instance.with_radius(covered_radius).get_scope(),
        **context.get_provenance(),
    )
