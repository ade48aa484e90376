"""Rewrites constraints on a network's outputs as linear constraints on its logits."""

import math
from fractions import Fraction

from ...errors import UnsupportedError
from ...models.graph.heads import Head, OutputActivation
from ...models.specification import Disjunction, OutputConstraint

_LOG_ERROR = 1e-11
"""Bounds the rounding of two logarithms of the longest numbers that a property may hold."""
_ZERO, _ONE = Fraction(), Fraction(1)


def is_linear_in_logits(constraint: OutputConstraint, head: Head) -> bool:
    """Whether it compares two outputs, or a sigmoid or a two-way softmax with a number."""
    if head.labels or head.activation is OutputActivation.NONE:
        return True
    match constraint.terms:
        case terms if all(index < 0 for index, _ in terms):
            return True
        case [(index, first_factor), (_, second_factor)]:
            return index >= 0 and first_factor == -second_factor and not constraint.constant
        case [_]:
            return head.activation is OutputActivation.SIGMOID or _is_two_way(head)
    return False


def rewrite_on_logits(disjuncts: Disjunction, head: Head, tolerance: float) -> Disjunction:
    """Each constraint must be linear in the logits. `tolerance` relaxes levels of probabilities."""
    if head.labels:
        return _rewrite_label(disjuncts, head)
    if head.activation is OutputActivation.NONE:
        return disjuncts
    return [
        tuple(_invert_activation(constraint, head, tolerance) for constraint in constraints)
        for constraints in disjuncts
    ]


def _rewrite_label(disjuncts: Disjunction, head: Head) -> Disjunction:
    labels, rewritten = head.labels or (), []
    for winner, label in enumerate(labels):
        if isinstance(label, str):
            raise UnsupportedError("the network's only output is a text label, not a number")
        wins = tuple(
            _compare_logits(head, winner, other, _ZERO, strict=(other < winner) != head.last_wins)
            for other in range(len(labels))
            if other != winner
        )
        for constraints in disjuncts:
            rewritten.append(
                wins + tuple(_substitute_output(c, Fraction(label)) for c in constraints)
            )
    return rewritten


def _substitute_output(constraint: OutputConstraint, output: Fraction) -> OutputConstraint:
    input_terms = tuple((index, factor) for index, factor in constraint.terms if index < 0)
    constant = constraint.constant + dict(constraint.terms).get(0, 0) * output
    return OutputConstraint(input_terms, constant, constraint.strict)


def _invert_activation(
    constraint: OutputConstraint, head: Head, tolerance: float
) -> OutputConstraint:
    if all(index < 0 for index, _ in constraint.terms):
        return constraint
    (index, factor), *other_terms = constraint.terms
    sign, strict = 1 if factor > 0 else -1, constraint.strict
    if other_terms:
        larger, smaller = (index, other_terms[0][0])[::sign]
        return _compare_logits(head, larger, smaller, _ZERO, strict=strict)
    level = -constraint.constant / factor - sign * Fraction(tolerance)
    if not 0 < level < 1:  # a probability lies strictly between
        return OutputConstraint((), _ONE if (level <= 0) == (sign > 0) else -_ONE, False)
    log_odds = math.log(level.numerator) - math.log(level.denominator - level.numerator)
    constant = Fraction(-sign * log_odds + (0 if 2 * level == 1 else _LOG_ERROR))
    if _is_two_way(head):
        larger, smaller = (index, 1 - index)[::sign]
        return _compare_logits(head, larger, smaller, constant, strict=strict)
    return OutputConstraint(((index, Fraction(sign)),), constant, strict)


def _compare_logits(
    head: Head, larger: int, smaller: int, constant: Fraction, *, strict: bool
) -> OutputConstraint:
    """Return `logit[larger] + constant >= logit[smaller]`. A single logit is the second's lead."""
    if len(head.logits) == 1:
        return OutputConstraint(((0, Fraction(larger - smaller)),), constant, strict)
    return OutputConstraint(((larger, _ONE), (smaller, -_ONE)), constant, strict)


def _is_two_way(head: Head) -> bool:
    is_softmax = head.activation is OutputActivation.SOFTMAX
    return head.activation is OutputActivation.PAIR or (is_softmax and len(head.logits) == 2)
