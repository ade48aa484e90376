"""Intersection of the bounds that several algorithms produce for one count."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction

from ...errors import TimeLimitError, UnsupportedError
from ...solvers.contract import ModelCount
from .problem import CountingProblem, make_certain_bounds


class BoundTracker:
    def __init__(
        self, problem: CountingProblem, is_sufficient: Callable[[ModelCount], bool]
    ) -> None:
        self.problem, self.is_sufficient = problem, is_sufficient
        self.proved = self.statistical = self.latest = make_certain_bounds(
            0, problem.distribution.total
        )
        self.solvers: dict[str, None] = {}

    @property
    def best(self) -> ModelCount:
        """The deterministic bounds if they are sufficient, otherwise the statistical ones."""
        return self.proved if self.is_sufficient(self.proved) else self.statistical

    @property
    def is_converged(self) -> bool:
        return self.is_sufficient(self.best)

    @property
    def is_finished(self) -> bool:
        return self.is_converged or self.problem.deadline.expired

    @contextmanager
    def require_exact(self) -> Iterator[None]:
        """Replace the convergence criterion by `is_exact` inside the `with` block."""
        previous_criterion, self.is_sufficient = self.is_sufficient, is_exact
        try:
            yield
        finally:
            self.is_sufficient = previous_criterion

    def run_algorithm(
        self, name: str, algorithm: Iterable[ModelCount], steps: int | None = None
    ) -> bool:
        """Merge up to `steps` bounds from `algorithm`. Return whether it should be resumed."""
        step_count = 0
        with suppress(TimeLimitError):
            for bounds in () if self.is_finished else algorithm:
                self._merge_bounds(name, bounds)
                if self.is_finished:
                    break
                if (step_count := step_count + 1) == steps:
                    return True
        return False

    def try_algorithm(
        self, name: str, algorithm: Iterable[ModelCount], steps: int | None = None
    ) -> bool:
        """Like `run_algorithm`, but return `False` if `algorithm` does not support the problem."""
        try:
            return self.run_algorithm(name, algorithm, steps)
        except UnsupportedError:
            return False

    def _merge_bounds(self, name: str, bounds: ModelCount) -> None:
        old, self.latest = (self.proved, self.statistical), bounds
        if bounds.certain:
            self.proved = _intersect_bounds(self.proved, bounds) or bounds
        elif not bounds.upper:  # zero is reported only when proved
            bounds = ModelCount(1, 0, 1, certain=False)
        # Statistical bounds can be wrong, so on a contradiction the later ones replace them.
        self.statistical = (
            _intersect_bounds(self.statistical, bounds)
            or _intersect_bounds(self.proved, bounds)
            or self.proved
        )
        if (self.statistical.lower, self.statistical.upper) == (
            self.proved.lower,
            self.proved.upper,
        ):
            self.statistical = self.proved
        if self.is_sufficient(bounds):
            self.solvers.clear()
        if (self.proved, self.statistical) != old:
            self.solvers[name] = None


def _intersect_bounds(old: ModelCount, new: ModelCount) -> ModelCount | None:
    lower, upper = max(old.lower, new.lower), min(old.upper, new.upper)
    if lower > upper:
        return None
    if old.certain and new.certain:
        return make_certain_bounds(lower, upper)
    value = old.value if new.certain else new.value
    return ModelCount(min(max(value, lower, 1), upper), lower, upper, certain=False)


def select_estimate(epsilon: float, bounds: ModelCount) -> ModelCount | None:
    """Return `bounds` with an estimate within a factor `1 + epsilon` of both, or `None`.

    Deterministic bounds must also satisfy `upper <= (1 + epsilon) * lower`.
    """
    factor = 1 + Fraction(epsilon)
    min_value = -(-bounds.upper * factor.denominator // factor.numerator)
    max_value = bounds.lower * factor.numerator // factor.denominator
    if min_value > max_value or (bounds.certain and bounds.upper > max_value):
        return None
    return ModelCount(
        min(max(bounds.value, min_value), max_value), bounds.lower, bounds.upper, bounds.certain
    )


def is_exact(bounds: ModelCount) -> bool:
    return bounds.certain and bounds.lower == bounds.upper
