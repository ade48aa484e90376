"""The incremental CNF encoding of a model, its goals and its budgets."""

import math
from fractions import Fraction
from functools import cached_property

import numpy as np

from ...models.classifier import Core, require_dense_form
from ...models.constraints.feasible_set import FeasibleSet
from ...models.exact import find_common_denominator, scale_to_integers
from ...models.goal import Goal
from ...models.network import Network
from ...models.question import Question
from ...models.relevance import get_relevant_features
from ...runtime.arrays import Ints
from ...runtime.clock import Deadline
from .arithmetic import ArithmeticBuilder, PseudoBooleanSum
from .constraints import ConstraintCnf, get_value_encoded_mask
from .forest import ForestCnf
from .formula import Terms
from .gates import FALSE
from .inputs import CnfInputs
from .network import NetworkCnf
from .pseudo_boolean import PseudoBooleanBuilder

INITIAL_BITS = 8


class ModelCnf:
    """Encodes a model over `question.region`, with long weights rounded to `bits` bits.

    With `every_value`, each point of the region has its own assignment, as a count requires.
    With `pseudo_boolean`, sums go to `circuit.linear_constraints`. An exception in any method
    leaves the encoding unusable.
    """

    def __init__(
        self,
        core: Core,
        question: Question,
        deadline: Deadline,
        bits: int = INITIAL_BITS,
        *,
        every_value: bool = False,
        pseudo_boolean: bool = False,
    ) -> None:
        core = require_dense_form(core, "a CNF")
        self.bits, self.is_rounded = bits, False
        self.circuit = (PseudoBooleanBuilder if pseudo_boolean else ArithmeticBuilder)(deadline)
        self._constrained_mask = get_value_encoded_mask(
            question.constraints or FeasibleSet(), question.region, core.cells.integral
        )
        is_independent = np.ones(core.cells.n_features, bool)
        is_independent[question.derived_features] = False
        by_value = (self._constrained_mask | (every_value & is_independent))[core.cells.feature]
        if isinstance(core, Network):
            by_value |= (core.value_column >= 0) & get_relevant_features(core)[core.cells.feature]
        self.inputs = CnfInputs(self.circuit, core.cells, question.region, by_value)
        self.model = (
            NetworkCnf(core, question, self.inputs, bits)
            if isinstance(core, Network)
            else ForestCnf(core, self.inputs, bits)
        )
        self._anchor = question.anchor
        self._combinations: dict[tuple[int, ...], PseudoBooleanSum] = {}

    @cached_property
    def constraints(self) -> ConstraintCnf:
        return ConstraintCnf(self.inputs, self._constrained_mask, self._anchor)

    def can_encode(self, constraints: FeasibleSet | None) -> bool:
        """Whether the features of `constraints` have the codes that `ConstraintCnf` needs."""
        if constraints is None:
            return True
        needed = get_value_encoded_mask(constraints, self.inputs.region, self.inputs.cells.integral)
        return bool((needed <= self._constrained_mask).all())

    def encode_solutions(self, question: Question, *, underapproximate: bool = False) -> int:
        """Return a literal for the goal, budget and constraints, approximated like the goal."""
        conjuncts = [self.encode_goal(question.goal, underapproximate=underapproximate)]
        if question.constraints is not None:
            conjuncts.append(self.constraints.encode(question.constraints, underapproximate))
        if question.budget is not None:
            changes = [-unchanged for unchanged in self.inputs.encode_equalities(question.anchor)]
            conjuncts.append(self.encode_budget(changes, question.costs, question.budget))
        return self.circuit.make_and(conjuncts)

    def encode_cost(self, question: Question) -> Terms:
        """Return the objective that equals `question.compute_cost`."""
        changes = [-unchanged for unchanged in self.inputs.encode_equalities(question.anchor)]
        costs = [1] * len(changes) if question.costs is None else question.costs.tolist()
        terms = zip(changes, costs, strict=True)
        return tuple((literal, cost) for literal, cost in terms if literal != FALSE and cost)

    def encode_goal(self, goal: Goal, *, underapproximate: bool = False) -> int:
        """Return a literal that `goal.accepts` implies or, if `underapproximate`, that implies it.

        Both are the same literal if no weight is rounded and `goal.rounding_tolerance` is 0.
        """
        rows = [
            self._encode_goal_row(goal, row, underapproximate) for row in range(len(goal.offsets))
        ]
        disjuncts = (rows[goal.get_rows(a)] for a in range(goal.n_disjuncts))
        return self.circuit.make_or(map(self.circuit.make_and, disjuncts))

    def encode_budget(self, changes: list[int], costs: Ints | None, budget: int) -> int:
        """Return a literal for: the true `changes`, one per feature, cost at most `budget`."""
        total_cost = PseudoBooleanSum()
        change_costs = [1] * len(changes) if costs is None else costs.tolist()
        for literal, cost in zip(changes, change_costs, strict=True):
            total_cost.add_literal(literal, cost)
        return -self.circuit.encode_at_least(total_cost, budget + 1)

    def _encode_goal_row(self, goal: Goal, row: int, underapproximate: bool) -> int:
        self.circuit.check_limits()
        denominator = find_common_denominator(goal.weights[row])
        factors = scale_to_integers(goal.weights[row], denominator).tolist()
        # A row and its opposite share one circuit.
        sign = -1 if next(filter(None, factors), 0) < 0 else 1
        if (key := tuple(sign * factor for factor in factors)) not in self._combinations:
            self._combinations[key] = self.model.combine_outputs(list(key))
        value = self._combinations[key]
        self.is_rounded |= value.error > 0
        tolerance = Fraction(
            goal.rounding_tolerance if underapproximate else -goal.rounding_tolerance
        )
        bound = (tolerance - Fraction(goal.offsets[row])) * denominator * self.model.scale
        bound += value.error if underapproximate else -value.error
        strict = underapproximate if goal.rounding_tolerance else goal.strict[row]
        threshold = math.floor(bound) + 1 if strict else math.ceil(bound)
        if sign > 0:
            return self.circuit.encode_at_least(value, threshold)
        return -self.circuit.encode_at_least(value, 1 - threshold)
