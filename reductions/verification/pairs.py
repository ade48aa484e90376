"""Questions about two rows or two models, posed on the product of their cores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np

from ...errors import SolverError, UnsupportedError
from ...models.classifier import Classifier, Core
from ...models.constraints.feasible_set import FeasibleSet
from ...models.exact import to_fractions
from ...models.features import Point, Region
from ...models.forest import Forest
from ...models.goal import Goal
from ...models.product.pair import ProductModel, split_point
from ...models.question import Question
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.contract import Outcome
from ...solvers.oracle import Oracle
from ...solvers.oracles.selection import SolverChoice, open_oracle
from ..context import Provenance, SolveContext
from .goals import MAX_GOAL_WEIGHTS, get_midpoint

type _Rows = tuple[Floats, Floats, Bools]
"""The weights, offsets and strictness of a conjunction."""


class SubquerySolver:
    """Solves one query's questions about transformed cores, with that query's solver."""

    def __init__(self, context: SolveContext, solver: SolverChoice) -> None:
        self.deadline = context.deadline
        self._context, self._solver, self._has_solved = context, solver, False

    def __call__(self, core: Core) -> Callable[[Question, Deadline], Outcome]:
        return partial(self._call_oracle, open_oracle(core, self._solver), core)

    def get_provenance(self) -> Provenance:
        """The solver is `direct` if the model's structure decided the query."""
        provenance = self._context.get_provenance()
        return provenance if self._has_solved else {**provenance, "solver": "direct"}

    def _call_oracle(
        self, oracle: Oracle, core: Core, question: Question, deadline: Deadline
    ) -> Outcome:
        self._context.oracle, self._context.core, self._has_solved = oracle, core, True
        return self._context.find(question, deadline)


@dataclass(frozen=True, eq=False)
class ModelPair:
    """Two classifiers over one space, on rows that differ at most in `differing_features`."""

    first: Classifier
    second: Classifier
    differing_features: Ints
    constraints: FeasibleSet | None
    deadline: Deadline

    @cached_property
    def product(self) -> ProductModel:
        cores = self.first.core, self.second.core
        return ProductModel.from_factors(*cores, self.differing_features, self.deadline)

    @cached_property
    def copy_indices(self) -> dict[int, int]:
        """The product's index of the second row's copy of each differing feature."""
        features = self.differing_features.tolist()
        return {feature: len(self.first.space) + rank for rank, feature in enumerate(features)}

    @property
    def rounding_tolerance(self) -> float:
        return max(
            model.get_target_goal(0).rounding_tolerance for model in (self.first, self.second)
        )

    def build_goal(
        self, class_pairs: Iterable[tuple[int, int]], *, ignore_rounding: bool = False
    ) -> Goal | None:
        """Return the goal that the classes are one of these pairs, or `None` if they cannot be.

        Identical margins rule a pair out only in exact arithmetic, or if `ignore_rounding`.
        """
        pairs, tolerance, disjuncts = list(class_pairs), self.rounding_tolerance, []
        output_count = self.first.core.n_outputs + self.second.core.n_outputs
        if len(pairs) * output_count**2 > MAX_GOAL_WEIGHTS:
            raise UnsupportedError("the model has too many classes to compare each with each")
        for a, b in pairs:
            self.deadline.raise_if_expired()
            for weights, offsets, strict in self._join_disjuncts(a, b):
                if (rows := self._find_opposing_rows(a, b, len(offsets))) is None:
                    disjuncts.append((weights, offsets, strict))
                    continue
                is_exact = ignore_rounding or not tolerance
                if is_exact and strict[rows].any() and not offsets[rows].sum():
                    scaled = not offsets[rows].any()
                    if are_margins_opposed(self.product.core, *weights[rows], scaled=scaled):
                        continue
                # Shared terms cancel in the sum of the two rows, which tightens linear bounds.
                factor = 0.5 if tolerance else 1.0
                weights = np.vstack([weights, factor * weights[rows].sum(axis=0)])
                offsets = np.r_[offsets, factor * offsets[rows].sum()]
                disjuncts.append((weights, offsets, np.r_[strict, strict[rows].any()]))
        if not disjuncts:
            return None
        weights, offsets, strict = map(np.concatenate, zip(*disjuncts, strict=True))
        start = np.cumsum([0, *(len(rows[1]) for rows in disjuncts)])
        accepts = partial(self._has_classes, frozenset(pairs))
        goal = Goal(weights, offsets, strict, start, accepts, tolerance)
        return goal if tolerance else goal.with_grid(self.product.core.grid)

    def build_question(self, goal: Goal, first: Region, second: Region) -> Question:
        region = self.product.join_regions(first, second)
        anchor = get_midpoint(region, self.product.core.cells.integral)
        constraints = self.constraints and self.constraints.add_second_row(self.copy_indices)
        return Question(region, goal, anchor, constraints=constraints)

    def replay_witness(self, point: Point) -> Floats:
        """Split a product's point into two rows, and confirm their classes on the user's models."""
        points = split_point(point, self.differing_features)
        for classifier, row in zip((self.first, self.second), points, strict=True):
            if classifier.reference_predict(row[None])[0] != classifier.classify_point(row):
                raise SolverError("the model's own predict refutes the answer, so none is given")
        return points

    def _join_disjuncts(self, a: int, b: int) -> list[_Rows]:
        first, second = self.first.get_target_goal(a), self.second.get_target_goal(b)
        left = np.pad(first.weights, [(0, 0), (0, self.second.core.n_outputs)])
        right = np.pad(second.weights, [(0, 0), (self.first.core.n_outputs, 0)])
        slices = (map(goal.get_rows, range(goal.n_disjuncts)) for goal in (first, second))
        return [
            (
                np.vstack([left[i], right[j]]),
                np.r_[first.offsets[i], second.offsets[j]],
                np.r_[first.strict[i], second.strict[j]],
            )
            for i, j in product(*slices)
        ]

    def _has_classes(self, class_pairs: frozenset[tuple[int, int]], point: Point) -> bool:
        first, second = split_point(point, self.differing_features)
        return (self.first.classify_point(first), self.second.classify_point(second)) in class_pairs

    def _find_opposing_rows(self, a: int, b: int, row_count: int) -> list[int] | None:
        """Return the row of each side in which its class beats the other side's class."""
        first, second = self.first.classes, self.second.classes
        if (
            row_count != len(first) + len(second) - 2
            or second[b] not in first
            or first[a] not in second
        ):
            return None
        i, j = first.index(second[b]), second.index(first[a])
        return [i - (i > a), len(first) - 1 + j - (j > b)]


def are_margins_opposed(core: Core, first: Floats, second: Floats, *, scaled: bool = True) -> bool:
    """Whether one margin is minus the other or, if `scaled`, a negative multiple of it."""
    if isinstance(core, Forest):
        table = np.vstack([core.leaf_values, core.base])
    elif core.layers[-1].relu_mask.any():
        return False
    else:
        table = np.vstack(core.layers[-1].exact_parameters)
    has_unit_weights = np.isin([first, second], (-1, 0, 1)).all()
    if has_unit_weights and all(
        np.array_equal(table[:, first == sign], table[:, second == -sign]) for sign in (1, -1)
    ):
        return True
    a, b = (table.astype(np.float64) @ row for row in (first, second))
    pivot = np.abs(a).argmax()
    if not scaled or not np.allclose(a * b[pivot], b * a[pivot]):
        return False
    a, b = (
        to_fractions(table[:, row != 0]) @ to_fractions(row[row != 0]) for row in (first, second)
    )
    return bool(a[pivot] * b[pivot] < 0 and (a * b[pivot] == b * a[pivot]).all())
