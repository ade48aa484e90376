"""Sufficient reasons (abductive explanations): checking (CSR) and minimising (MSR)."""

import math

import numpy as np

from ...display.text import format_count
from ...models.classifier import Classifier
from ...models.question import Question
from ...runtime.arrays import Bools
from ...solvers.contract import ReasonOutcome, Stop
from ..context import ExplainedInstance, SolveContext
from ..counterfactuals.minimum_change import validate_size
from ..results import Check, Reason, Status, format_features
from .deletion import find_minimal_fixed_set
from .intervals import build_conditions


def check_reason(context: SolveContext, instance: ExplainedInstance, fixed_mask: Bools) -> Check:
    outcome = context.find(instance.build_question().fix_features(fixed_mask))
    instance.replay_witness(outcome.point)
    status = Status.HOLDS if outcome.stop is Stop.INFEASIBLE else Status.TIMEOUT
    fields = instance.get_scope(fixed_mask)
    scope, names = fields["scope"], format_features(fields["space"].get_names(fixed_mask))
    effect = f"force {scope.format_class(instance.label)}{scope.format_radius(instance.radius)}"
    return Check(
        status=status if outcome.point is None else Status.FAILS,
        claim=f"the features {{{names}}} {effect}",
        negation=f"the features {{{names}}} do not {effect}",
        note=scope.clipping_note if outcome.point is None else "",
        counterexample=None if outcome.point is None else instance.restore(outcome.point),
        moves=instance.list_moves(outcome.point),
        **fields,
        **context.get_provenance(),
    )


def find_minimal_reason(context: SolveContext, instance: ExplainedInstance) -> Reason:
    return build_reason(
        context,
        instance,
        find_minimal_fixed_set(context, instance.classifier, instance.build_question()),
        Status.MINIMAL,
    )


def find_minimum_reason(context: SolveContext, instance: ExplainedInstance) -> Reason:
    return build_reason(
        context,
        instance,
        find_minimum_fixed_set(context, instance.classifier, instance.build_question()),
        Status.OPTIMAL,
    )


def has_reason(context: SolveContext, instance: ExplainedInstance, k: int) -> Check:
    space = instance.classifier.space
    outcome = find_minimum_fixed_set(
        context, instance.classifier, instance.build_question(), target_size=validate_size(k)
    )
    features = space.get_names(outcome.fixed_mask)
    is_refuted = outcome.stop is Stop.SOLVED or (outcome.bound or 0) > k
    status = Status.FAILS if is_refuted else Status.TIMEOUT
    fields = instance.get_scope(outcome.fixed_mask if len(features) <= k else None)
    scope, size = fields["scope"], format_count(k, "feature")
    effect = f"force {scope.format_class(instance.label)}{scope.format_radius(instance.radius)}"
    return Check(
        status=Status.HOLDS if len(features) <= k else status,
        claim=f"at most {size} can {effect}",
        negation=f"it takes more than {size} to {effect}",
        note=scope.clipping_note,
        witness=features if len(features) <= k else None,
        **fields,
        **context.get_provenance(),
    )


def build_reason(
    context: SolveContext, instance: ExplainedInstance, outcome: ReasonOutcome, solved: Status
) -> Reason:
    """Decode a reason. It gets the status `solved` unless the search timed out."""
    fixed_mask = outcome.fixed_mask
    size = int(np.count_nonzero(fixed_mask))
    status = solved if outcome.stop is Stop.SOLVED else Status.TIMEOUT
    lower = math.ceil(outcome.bound or 0)
    if status is not Status.TIMEOUT:
        lower = size if status is Status.OPTIMAL else max(lower, min(size, 1))
    context.record_bounds(lower, size)
    return Reason(
        status=status,
        row=instance.point,
        label=instance.label,
        size=size,
        features=instance.classifier.space.get_names(fixed_mask),
        conditions=build_conditions(context, instance, fixed_mask),
        radius=instance.radius,
        lower_bound=lower,
        history=tuple(context.history),
        **instance.get_scope(fixed_mask),
        **context.get_provenance(),
    )


def find_minimum_fixed_set(
    context: SolveContext,
    classifier: Classifier,
    question: Question,
    target_size: int | None = None,
) -> ReasonOutcome:
    """Return a minimum-cardinality set of features whose fixing makes `question` infeasible."""
    if (outcome := context.find_blockers(question, fewest=True, max_size=target_size)) is not None:
        return outcome
    from .cegar import CegarLoop  # loads Numba, which the polynomial cases do without

    return CegarLoop(context, classifier, question).solve(target_size)
