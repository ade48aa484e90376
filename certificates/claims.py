"""Checks the answer to a query about one row, from its witnesses and its refutation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..models.features import Point
from ..models.forest import Forest
from ..models.network import Network
from ..models.question import Question
from ..runtime.arrays import Bools
from .hitting_sets import check_hitting_set_bound
from .refutation import RefutationProblem, check_refutation
from .validation import parse_index, parse_list, parse_numbers, require


@dataclass(frozen=True, eq=False)
class Claim:
    """What an answer asserts about `question`, whose solutions are the changes of the row."""

    core: Network | Forest
    question: Question
    refuted: Question | None = None
    """A restriction of `question` that has no solution."""
    witnessed: Question | None = None
    """A restriction of `question` that the first witness solves."""
    minimal_mask: Bools | None = None
    """A reason in which, for each feature, some witness changes that feature and no other."""
    min_reason_size: int | None = None
    """No smaller set of features meets the changes of all witnesses."""


def check_claim(claim: Claim, proof: Any) -> None:
    require(isinstance(proof, dict), "the proof must be an object")
    question, changes = claim.question, []
    for index, moves in enumerate(parse_list(proof.get("witnesses"), "witnesses")):
        point = _parse_witness(claim, moves, f"witness {index}")
        scope = claim.witnessed if claim.witnessed is not None and not index else question
        require(scope.is_feasible(point), f"witness {index} is outside the domain or the limits")
        require(question.goal.accepts(point), f"witness {index} does not get the required class")
        changes.append(to_bit_mask(question.get_changed_mask(point)))
    require(claim.witnessed is None or changes, "the witness is missing")
    if claim.minimal_mask is not None:
        reason = to_bit_mask(claim.minimal_mask)
        overlaps = {change & reason for change in changes}
        for feature in np.flatnonzero(claim.minimal_mask).tolist():
            require(1 << feature in overlaps, f"no witness shows that feature {feature} is needed")
    if claim.min_reason_size is not None:
        check_hitting_set_bound(changes, claim.min_reason_size, proof.get("hitting_sets"))
    if claim.refuted is not None:
        check_refutation(RefutationProblem(claim.core, claim.refuted), proof.get("refutation"))


def _parse_witness(claim: Claim, moves: Any, name: str) -> Point:
    question = claim.question
    point = question.anchor.copy()
    for move in parse_list(moves, name):
        feature, value = parse_list(move, name, 2)
        feature = parse_index(feature, f"a feature of {name}", len(point))
        point[feature] = parse_numbers([value], f"a value of {name}", 1, nullable=True)[0]
    if question.constraints is not None:
        point = question.constraints.recompute_derived(point)
    is_fractional = claim.core.cells.integral & (np.floor(point) < point)
    require(not is_fractional.any(), f"{name} has a fraction for an integer feature")
    return point


def encode_witness(question: Question, point: Point) -> list[list[Any]]:
    features = np.flatnonzero(question.get_changed_mask(point))
    pairs = zip(features.tolist(), point[features].tolist(), strict=True)
    return [[feature, value if value == value else None] for feature, value in pairs]


def to_bit_mask(mask: Bools) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def make_claim(
    core: Network | Forest,
    question: Question,
    query: str,
    status: str,
    fixed_mask: Bools,
    size: Any,
) -> Claim:
    """`size` is `k` for `has_change`, and the cost in integer units for `minimum_change`."""
    claim = Claim(core, question)
    restricted = question.fix_features(fixed_mask)
    match query, status:
        case ("check_reason" | "check_robust", "holds") | ("minimum_change", "impossible"):
            return replace(claim, refuted=restricted)
        case "check_reason" | "check_robust", "fails":
            return replace(claim, witnessed=restricted)
        case "minimal_reason", "minimal":
            return replace(claim, refuted=restricted, minimal_mask=fixed_mask)
        case "minimum_reason", "optimal":
            return replace(claim, refuted=restricted, min_reason_size=int(fixed_mask.sum()))
    budget = parse_index(size, "the size", 2**53)
    within_budget = replace(question, budget=budget)
    if (query, status) == ("has_change", "fails"):
        return replace(claim, refuted=within_budget)
    if (query, status) == ("has_change", "holds"):
        return replace(claim, witnessed=within_budget)
    require((query, status) == ("minimum_change", "optimal"), "the query or its status is unknown")
    return replace(claim, witnessed=within_budget, refuted=replace(question, budget=budget - 1))
