"""Deletion-based search for a subset-minimal sufficient reason, with an adaptive batch size."""

import numpy as np

from ...models.classifier import Classifier
from ...models.question import Question
from ...runtime.arrays import Bools, Floats
from ...solvers.contract import ReasonOutcome, Stop
from ..context import SolveContext


def find_minimal_fixed_set(
    context: SolveContext, classifier: Classifier, question: Question
) -> ReasonOutcome:
    """Return a subset-minimal set of features whose fixing makes `question` infeasible."""
    if (outcome := context.find_blockers(question, fewest=False)) is not None:
        return outcome
    return shrink_reason(
        context,
        question,
        question.variable_mask,
        context.get_sensitivities(classifier.core, question),
    )


def shrink_reason(
    context: SolveContext,
    question: Question,
    fixed_mask: Bools,
    sensitivities: Floats,
    known_changes: list[Bools] | None = None,
) -> ReasonOutcome:
    """Free features by ascending sensitivity. Append each change found to `known_changes`."""
    fixed_mask = fixed_mask.copy()
    order = np.flatnonzero(fixed_mask)
    order = order[np.argsort(sensitivities[order], kind="stable")]
    step, streak, stop = max(1, len(order) // 8), 0, Stop.SOLVED
    while len(order):
        if context.deadline.expired:
            return ReasonOutcome(Stop.LIMIT, fixed_mask)
        batch = order[:step]
        fixed_mask[batch] = False
        # A batch gets part of the time, so that a hard one leaves time for single features.
        step_deadline = context.deadline.limit_to(
            context.deadline.remaining_seconds / (8 if len(batch) > 1 else 1)
        )
        outcome = context.find(question.fix_features(fixed_mask), step_deadline)
        if outcome.stop is Stop.INFEASIBLE:
            order, streak = order[step:], streak + 1
            step *= 2 if streak > 1 else 1
            continue
        fixed_mask[batch] = True
        step, streak = max(1, len(batch) // 2), 0
        if outcome.point is None:
            if len(batch) == 1:
                order, stop = order[1:], Stop.LIMIT
            continue
        change_mask = question.get_changed_mask(outcome.point)
        if known_changes is not None:
            known_changes.append(change_mask)
        if len(changed_in_batch := batch[change_mask[batch]]) == 1:
            order = order[order != changed_in_batch[0]]
    return ReasonOutcome(stop, fixed_mask)
