"""A source problem reduced to a query, with the decoder of the query's result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ...errors import InputError, TimeLimitError
from ...interface.explainer import Explainer
from ...models.native.base import NativeModel
from ...solvers.oracles.selection import SolverChoice
from ..results import Result, Status

type Query = Literal[
    "minimum_change", "has_change", "minimum_reason", "has_reason", "check_reason", "count"
]


@dataclass(frozen=True, eq=False)
class Problem[Answer]:
    model: NativeModel
    query: Query
    """The `Explainer` method to call. `check_reason` is asked of no features at all."""
    translate: Callable[[Any], Answer]
    instance: list[int] | None = None
    k: int = 0
    """For `has_change` and `has_reason`."""

    @property
    def partial(self) -> list[None]:
        """The argument of `count`: every feature is free."""
        return [None] * self.model.n_features

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional arguments of the query."""
        extra: dict[str, list[Any]]
        extra = {"check_reason": [()], "has_change": [self.k], "has_reason": [self.k]}
        return () if self.query == "count" else (self.instance, *extra.get(self.query, []))

    def solve(self, solver: SolverChoice = "auto", time_limit: float = 60.0) -> Answer:
        """Run the query on the model, and return the answer in the source problem's terms."""
        return self.decode(self.run(solver, time_limit))

    def decode(self, result: Result) -> Answer:
        """Turn the query's result into the source problem's answer."""
        if result.status is Status.APPROXIMATE:
            raise InputError(f"only an exact count can be decoded; pass epsilon=0. {result}")
        if result.status is Status.TIMEOUT:
            raise TimeLimitError(
                f"the time limit was reached before the answer was proved. {result}"
            )
        return self.translate(result)

    def run(self, solver: SolverChoice = "auto", time_limit: float = 60.0) -> Result:
        """Return the query's own result."""
        explainer = Explainer(self.model, solver=solver, time_limit=time_limit)
        options = {"epsilon": 0} if self.query == "count" else {}
        result: Result = getattr(explainer, self.query)(*self.arguments, **options)
        return result


def get_count_value(result: Any) -> int:
    return int(result.value)
