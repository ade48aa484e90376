"""What `sparse_fit` and `sparse_explanation` return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ...display.text import format_count
from ...errors import InputError
from ...models.features import Name
from ...runtime.arrays import Floats
from ..results import Result, Status, join_truncated, to_json_value
from .quality import PathPoint, Quality, compute_sample_bound

_HIDDEN = {"hidden": True}


class Term(NamedTuple):
    """A condition that the row meets. It counts `weight` where it holds, else `-weight`."""

    feature: Name
    text: str
    weight: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SparseFit(Result):
    method: str
    k: int
    samples: int
    weights: Floats
    features: tuple[Name, ...]
    """The features with a non-zero weight, in column order."""
    terms: tuple[Term, ...]
    """The weighted rule, heaviest first. With `baseline`, it adds up to `prediction`."""
    prediction: float
    baseline: float = 0.0
    fidelity: float
    """The mean squared error on the samples."""
    lower_bound: float
    """No `k` weights have a lower error on these samples."""

    @property
    def is_sparse(self) -> bool:
        return len(self.features) <= self.k

    def sample_bound(self, epsilon: float = 0.1, delta: float = 0.05) -> int:
        """Return the sample count for accuracy `epsilon` with probability 1 - `delta`."""
        if not (epsilon >= 1e-50 and 0 < delta < 1):
            raise InputError("epsilon must be positive, and delta between 0 and 1")
        return compute_sample_bound(
            len(self.weights), min(self.k, len(self.weights)), epsilon, delta
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"type": "sparse", "is_sparse": self.is_sparse}

    def __str__(self) -> str:
        return self._format_rule("prediction")

    def _format_rule(self, output: str) -> str:
        claim = {
            Status.OPTIMAL: "proved optimal",
            Status.FEASIBLE: "not proved optimal",
            Status.RELAXED: "convex relaxation",
        }.get(self.status, f"time ran out; none is below {self.lower_bound:.4g}")
        if not self.is_sparse:
            claim += f", not {self.k}-sparse"
        lines = [f"{term.text}: {_format_signed(term.weight)}" for term in self.terms]
        start = [f"baseline: {_format_signed(self.baseline)}"] if self.baseline else []
        head = (
            f"{format_count(len(lines), 'weight')} for the {output} {self.prediction:.6g}, "
            f"with mean squared error {self.fidelity:.4g} ({claim})"
        )
        return join_truncated([head, *start, *lines], "\n  ")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SparseExplanation(SparseFit):
    """`quality` calls the model and `path` solves again, so both are computed lazily."""

    output: str
    """The explained quantity: the prediction, or the probability of a class."""
    scale: float
    """The outputs were divided by this, so no weight is larger."""
    sigma: float
    seed: int
    compute_quality: Callable[[], Quality] = field(metadata=_HIDDEN)
    compute_path: Callable[[], tuple[PathPoint, ...]] = field(metadata=_HIDDEN)

    @cached_property
    def quality(self) -> Quality:
        return self.compute_quality()

    @cached_property
    def path(self) -> tuple[PathPoint, ...]:
        """The error on the same samples for k = 1 to 10."""
        return self.compute_path()

    @property
    def fresh_fidelity(self) -> float:
        return self.quality.fresh_fidelity

    @property
    def precision_error(self) -> float:
        return self.quality.precision_error

    @property
    def precision_bound(self) -> float:
        return self.quality.precision_bound

    def to_dict(self) -> dict[str, Any]:
        statistics = {"path": to_json_value(self.path), "sample_bound": self.sample_bound()}
        return super().to_dict() | dict(to_json_value(self.quality)) | statistics

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the computed statistics instead of the model, which may be large or a lambda."""
        statistics = {"quality": self.quality, "path": self.path}
        return vars(self) | statistics | {"compute_quality": None, "compute_path": None}

    def __str__(self) -> str:
        return self._format_rule(self.output)


def _format_signed(weight: float) -> str:
    return f"{weight:+.2f}" if 0.1 <= abs(weight) < 1e9 else f"{weight:+#.2g}"
