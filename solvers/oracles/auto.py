"""The oracle of the solver `auto`, which selects a back end from the model's structure."""

from contextlib import suppress

from ...errors import UnsupportedError
from ...models.classifier import Core
from ...models.metric import Metric
from ...models.network import Network
from ...models.question import Question
from ...models.sparsity import has_small_integer_weights, is_boolean_circuit
from ...runtime.clock import Deadline
from ..contract import Outcome, Proof
from ..oracle import DelegatingOracle, Oracle, OracleCall, attribute_result
from .backends import OracleKind, OraclePool
from .polynomial.selection import has_polynomial_algorithm
from .portfolio import PortfolioOracle

_MAX_SEARCH_ONLY_FEATURES = 16
"""Branch and bound is fast on this many features for any network."""
_LARGE_LAYER_WEIGHT_COUNT = 500_000
_SMALL_NETWORK_NEURON_COUNT = 32
"""With this few binary variables, a MILP solver can be faster than branch and bound."""
_MAX_SEARCH_KNOTS = 64
"""On a linear model, a percentile metric with more steps than this goes to the MILP solver."""


def open_auto_oracle(core: Core) -> Oracle:
    backends = OraclePool(core)
    if not isinstance(core, Network) or core.cells.n_features <= _MAX_SEARCH_ONLY_FEATURES:
        return AutoOracle(backends)
    if is_boolean_circuit(core):
        is_large = core.layers[0].weights.size > _LARGE_LAYER_WEIGHT_COUNT
        return PortfolioOracle(backends, is_large=is_large)
    is_small = sum(len(layer.bias) for layer in core.layers) <= _SMALL_NETWORK_NEURON_COUNT
    if is_small and has_small_integer_weights(core):
        return AutoOracle(backends, PortfolioOracle(backends, OracleKind.SEARCH))
    return AutoOracle(backends)


class AutoOracle(DelegatingOracle):
    """Delegates each call to the first back end that supports it.

    With many ties, branch and bound can stall under a budget. `budget_portfolio` then answers
    the questions that have one.
    """

    proof, has_minimal_witnesses = Proof.EXACT, True

    def __init__(
        self, backends: OraclePool, budget_portfolio: PortfolioOracle | None = None
    ) -> None:
        self._backends, self._budget_portfolio = backends, budget_portfolio
        self._order = [OracleKind.SEARCH, OracleKind.MILP]
        self.name = "search"
        if has_polynomial_algorithm(backends.core):
            self._order.insert(0, OracleKind.POLYNOMIAL)
            self.name = "direct"

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        if self._budget_portfolio and question.budget is not None:
            with suppress(UnsupportedError):
                return self._budget_portfolio.find(question, deadline)
        return super().find(question, deadline)

    def minimize_metric(
        self, question: Question, metric: Metric, cutoff: float, deadline: Deadline
    ) -> Outcome | None:
        knot_count = sum(len(transform.knots) for transform in metric.transforms.values())
        core = self._backends.core
        is_linear = isinstance(core, Network) and has_polynomial_algorithm(core)
        if not is_linear or knot_count <= _MAX_SEARCH_KNOTS:
            return super().minimize_metric(question, metric, cutoff, deadline)
        milp = self._backends.get(OracleKind.MILP)
        return attribute_result(milp.minimize_metric(question, metric, cutoff, deadline), milp)

    def delegate[Result](self, call: OracleCall[Result]) -> Result:
        for backend in self._order[:-1]:
            with suppress(UnsupportedError):
                oracle = self._backends.get(backend)
                return attribute_result(call.invoke(oracle), oracle)
        oracle = self._backends.get(self._order[-1])
        return attribute_result(call.invoke(oracle), oracle)

    def reset(self) -> None:
        (self._budget_portfolio or self._backends).reset()
