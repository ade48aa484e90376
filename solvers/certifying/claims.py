"""Builds the proof of a claim: its witnesses, its hitting-set tree and its refutation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...certificates.claims import Claim, encode_witness, to_bit_mask
from ...certificates.refutation import RefutationProblem
from ...models.features import Point
from ...models.question import Question
from ...runtime.arrays import Bools
from ...runtime.clock import Deadline
from .hitting_sets import prove_hitting_set_bound
from .search import find_refutation


def prove_claim(
    claim: Claim, witness: Point | None, find_witness: Callable[[Bools], Point], deadline: Deadline
) -> dict[str, Any]:
    """`find_witness(fixed_mask)` returns a solution that leaves those features unchanged."""
    question, proof = claim.question, dict[str, Any]()
    witnesses, indices = [] if witness is None else [witness], np.arange(len(question.anchor))
    if claim.minimal_mask is not None:
        for feature in np.flatnonzero(claim.minimal_mask):
            witnesses.append(find_witness(claim.minimal_mask & (indices != feature)))
    if claim.min_reason_size is not None:

        def find_change(selected: int) -> int:
            fixed_mask = np.array([selected >> index & 1 for index in indices.tolist()], bool)
            witnesses.append(_shrink_change(question, find_witness(fixed_mask), deadline))
            return to_bit_mask(question.get_changed_mask(witnesses[-1]))

        proof["hitting_sets"] = prove_hitting_set_bound(
            [], claim.min_reason_size, find_change, deadline
        )
    if claim.refuted is not None:
        proof["refutation"] = find_refutation(
            RefutationProblem(claim.core, claim.refuted), deadline
        )
    return proof | {"witnesses": [encode_witness(question, point) for point in witnesses]}


def _shrink_change(question: Question, point: Point, deadline: Deadline) -> Point:
    """Revert each feature that the change does not need, since small sets prune more."""
    for feature in np.flatnonzero(question.get_changed_mask(point)):
        deadline.raise_if_expired()
        trial = point.copy()
        trial[feature] = question.anchor[feature]
        if question.constraints is not None:
            trial = question.constraints.recompute_derived(trial)
        if question.is_feasible(trial) and question.goal.accepts(trial):
            point = trial
    return point
