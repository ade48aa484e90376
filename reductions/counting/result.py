"""Result types of the counting queries."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ...display.text import format_count
from ...solvers.oracle import Proof
from ..results import Reason, Result, Status, join_truncated

_MAX_JSON_BITS = 14_000
"""Python refuses to write or read an integer of more than 4,300 digits."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Count(Result):
    """`lower <= true count <= upper`: for certain, or with probability at least `1 - delta`.

    An approximate `value` is within a factor `1 + epsilon` of both bounds. `distribution` is
    empty for the uniform one. Under weights, only the ratios to `total` have a meaning.
    """

    label: Any
    value: int
    lower: int
    upper: int
    total: int
    epsilon: float
    delta: float
    distribution: str = ""
    is_weighted: bool = field(default=False, metadata={"hidden": True})

    @property
    def probability(self) -> float:
        return self.value / self.total

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain JSON, with counts of thousands of digits as strings."""
        record = super().to_dict()
        record["probability"] = self.probability
        for name in ("value", "lower", "upper", "total"):
            if record[name].bit_length() > _MAX_JSON_BITS:
                record[name] = str(Decimal(record[name]))
        return record

    def __str__(self) -> str:
        def format_count(count: int) -> str:
            return _format_ratio(count, self.total) if self.is_weighted else _format_integer(count)

        confidence = f"with confidence {1 - self.delta:.10g}"
        certainty = "for certain" if self.proof is Proof.EXACT else confidence
        bounds = f"between {format_count(self.lower)} and {format_count(self.upper)}"
        probability = _format_ratio(self.value, self.total)
        ends = [end for end in self.scope.target or () if end is not None]
        outcome = self.scope.format_class(ends[0] if ends else self.label)
        if self.is_weighted:
            claim = f"{outcome} has probability"
            sentences = (
                f"{claim[0].upper()}{claim[1:]} {probability}",
                f"{claim[0].upper()}{claim[1:]} about {probability}, {bounds} {certainty}",
                f"Undecided: {claim} {bounds} {certainty}",
            )
        else:
            claim = f"of {_format_integer(self.total)} completions get {outcome}"
            estimate = f"probability {probability}; {bounds} {certainty}"
            sentences = (
                f"Exactly {format_count(self.value)} {claim} (probability {probability})",
                f"About {format_count(self.value)} {claim} ({estimate})",
                f"Undecided: {bounds} {claim}, {certainty}",
            )
        sentence = sentences[[Status.EXACT, Status.APPROXIMATE, Status.TIMEOUT].index(self.status)]
        return f"{sentence}{self.domain_clause}. Distribution: {self.distribution or 'uniform'}."


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ProbableReason(Reason):
    threshold: float
    probability: float
    """A lower bound on the probability of the class when only `features` are fixed."""
    delta: float
    distribution: str = ""

    def __str__(self) -> str:
        claim = "proved" if self.proof is Proof.EXACT else f"confidence {1 - self.delta:.10g}"
        if self.status is Status.TIMEOUT:
            claim += "; time ran out, so fewer may do"
        outcome = self.scope.format_class(self.label)
        claim += f"; distribution: {self.distribution or 'uniform'}"
        probability = max(math.floor(self.probability * 10**4) / 10**4, self.threshold)
        conditions = join_truncated([condition.text for condition in self.conditions], " and ")
        return (
            f"With {format_count(self.size, 'feature')} held, {outcome} has probability "
            f"at least {probability:.10g} ({claim}){': ' if self.size else '.'}{conditions}"
        )


def _format_integer(count: int) -> str:
    return f"{count:,}" if count < 10**21 else _format_ratio(count, 1)


def _format_ratio(numerator: int, denominator: int) -> str:
    """Format a ratio to four significant digits, also outside the float range."""
    power = math.log10(numerator) - math.log10(denominator) if numerator else 0
    if abs(power) < 300:
        return f"{numerator / denominator:.4g}"
    return f"{10 ** (power % 1):.4g}e{math.floor(power):+}"
