"""The parts shared by the MILP encodings of networks and forests: goal, budget and objective.

An encoding is a relaxation: infeasibility is a proof, and a solution is a candidate that must be
replayed. All variables are nonnegative, and measure the deviation from the anchor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ...models.cells import Cells
from ...models.features import FeatureSpace, Point, get_changed_mask
from ...models.question import Question
from ...runtime.arrays import Floats, Ints
from .constraints import ConstraintRows, FeatureStates
from .program import Milp, MilpBuilder
from .scaling import scale_rows

type DistanceFunction = Callable[[Floats, Ints], Floats]
"""Maps values and their feature indices to distances from the anchor."""

_ROW_RELAXATION = 2e-5
"""The relaxation of a margin's row, relative to its largest term. It exceeds solver tolerances."""
_DECISIVE_MARGIN = 2e-3
"""A relative margin at which a solution almost always replays."""


class ObjectiveKind(Enum):
    FEASIBILITY = auto()
    """Maximise the margin, which guides the solver, up to `_DECISIVE_MARGIN`."""
    COST = auto()
    DISTANCE = auto()


@dataclass(frozen=True, slots=True, eq=False)
class MarginRows:
    """Rows of a goal, each within `error` of `constant + v @ terms`, and at most `upper_bound`."""

    terms: Floats
    constant: Floats
    error: Floats
    upper_bound: Floats
    variable_bounds: Floats
    """The upper bound of each variable."""


class MilpEncoding(ABC):
    """One program and its decoder. The question's anchor may lie outside its region."""

    def __init__(self, question: Question) -> None:
        self.question, self.builder = question, MilpBuilder()
        self.base_point = project_anchor(question)
        """The point of the all-zero solution."""
        self.forced_mask = get_changed_mask(self.base_point, question.anchor)
        self.indicator_variables = self.indicator_features = np.empty(0, np.int64)
        """Binaries and their features. A feature is changed if one of its indicators is 1."""
        self._margin_variable, self._margin_target = np.empty(0, np.int64), 0.0
        self.constraint_rows: ConstraintRows | None = None

    def decode(self, solution: Floats) -> Point:
        point = self._decode_model_variables(solution)
        return (
            point if self.constraint_rows is None else self.constraint_rows.decode(solution, point)
        )

    @abstractmethod
    def _decode_model_variables(self, solution: Floats) -> Point: ...

    @abstractmethod
    def add_no_good_cut(self, solution: Floats) -> bool:
        """Exclude a solution that the goal rejects. Return `False` if no cut can."""

    @abstractmethod
    def describe_variables(self, space: FeatureSpace) -> Iterator[tuple[int, str]]:
        """Yield each feature variable with a one-line ASCII description."""

    @abstractmethod
    def _get_distance_terms(self, distance_function: DistanceFunction) -> tuple[Ints, Floats]:
        """Return variables and their coefficients in the distance from the anchor."""

    def add_budget_cut(self, solution: Floats) -> None:
        """Cut off a solution that exceeds the budget by less than the solver's tolerance."""
        changed_features = self.indicator_features[solution[self.indicator_variables] > 0.5]
        row = self.builder.add_rows(1, high=len(changed_features) - 1)
        self.builder.add_entries(
            row, self.indicator_variables[np.isin(self.indicator_features, changed_features)], 1
        )

    def build_program(
        self, objective_kind: ObjectiveKind, distance_function: DistanceFunction | None = None
    ) -> Milp:
        """Return the program. `DISTANCE` needs a `distance_function`."""
        milp = scale_rows(self.builder.build())
        cost, offset = np.zeros(len(milp.cost)), 0.0
        if objective_kind is ObjectiveKind.FEASIBILITY:
            cost[self._margin_variable] = -1
            return replace(milp, cost=cost, enough=-self._margin_target)
        if distance_function is None:
            cost[self.indicator_variables] = self._get_indicator_costs()
            offset = self.question.compute_cost(self.base_point)
        else:
            variables, distances = self._get_distance_terms(distance_function)
            cost[variables] = distances
            if self.constraint_rows is not None:
                self.constraint_rows.set_distance_costs(cost, distance_function)
            offset = float(
                distance_function(self.base_point, np.arange(len(self.base_point))).sum()
            )
        return replace(milp, cost=cost, offset=float(offset))

    def _get_indicator_costs(self) -> Floats:
        costs = self.question.costs
        change_costs = (
            np.ones(len(self.indicator_features))
            if costs is None
            else costs[self.indicator_features]
        )
        return np.where(self.forced_mask[self.indicator_features], 0.0, change_costs)

    def _add_constraints(self, cells: Cells, get_states: Callable[[int], FeatureStates]) -> None:
        """A constrained feature's change is charged to its indicator in `ConstraintRows`."""
        if (constraints := self.question.constraints) is None:
            return
        rows = self.constraint_rows = ConstraintRows(
            self.builder, constraints, cells, self.question.region, self.base_point, get_states
        )
        is_kept = ~np.isin(self.indicator_features, rows.features)
        features, variables = np.array([*rows.indicators.items()], np.int64).reshape(-1, 2).T
        self.indicator_variables = np.append(self.indicator_variables[is_kept], variables)
        self.indicator_features = np.append(self.indicator_features[is_kept], features)

    def _add_budget(self) -> None:
        if self.question.budget is not None:
            remaining_budget = self.question.budget - self.question.compute_cost(self.base_point)
            change_costs = self._get_indicator_costs()
            # Capping costs just above the budget keeps the row well scaled, and equivalent.
            row = self.builder.add_rows(1, high=remaining_budget)
            self.builder.add_entries(
                row, self.indicator_variables, np.minimum(change_costs, 2 * remaining_budget + 1)
            )

    def _add_goal(
        self, disjuncts: Sequence[int], margins: MarginRows, objective_kind: ObjectiveKind
    ) -> None:
        """Require one of `disjuncts`. `margins` has their rows, in that order."""
        builder, goal = self.builder, self.question.goal
        extreme_terms = margins.terms * margins.variable_bounds[:, None]
        scale = np.abs(extreme_terms).max(axis=0, initial=0)
        # On a coarse grid, the next value short of the goal is far outside any tolerance.
        relaxation = np.where(goal.grid > 10 * _ROW_RELAXATION * scale, 0.0, _ROW_RELAXATION)
        if objective_kind is ObjectiveKind.DISTANCE:  # the optimum lies on the boundary
            relaxation /= 100
        required_margins = get_margin_thresholds(self.question)[
            get_disjunct_rows(self.question, disjuncts)
        ]
        row_low = required_margins - margins.constant - margins.error - relaxation * scale
        variables = np.arange(len(extreme_terms))[:, None]
        if len(disjuncts) == 1:
            rows = builder.add_rows(len(row_low), row_low)
        else:
            selectors = builder.add_variables(len(disjuncts), integral=True)
            builder.add_entries(builder.add_rows(1, 1, 1), selectors, 1)
            lowest = np.minimum(np.minimum(extreme_terms, 0).sum(axis=0), row_low)
            rows = builder.add_rows(len(row_low), lowest)
            sizes = np.diff(goal.start)[list(disjuncts)]
            builder.add_entries(rows, np.repeat(selectors, sizes), lowest - row_low)
        builder.add_entries(rows, variables, margins.terms)
        if objective_kind is ObjectiveKind.FEASIBILITY and (nonzero_mask := scale > 0).any():
            highest = np.minimum(
                margins.upper_bound - margins.constant, np.maximum(extreme_terms, 0).sum(0)
            )
            with np.errstate(over="ignore"):
                excess = ((highest - row_low)[nonzero_mask] / scale[nonzero_mask]).min()
                error = 2 * (goal.rounding_tolerance + margins.error[nonzero_mask])
                decisive_margin = _DECISIVE_MARGIN + error / scale[nonzero_mask]
            if excess > _ROW_RELAXATION:
                self._margin_variable = builder.add_variables(
                    1, high=min(excess, len(extreme_terms))
                )
                builder.add_entries(rows, self._margin_variable, -scale)
                self._margin_target = float(
                    np.where(relaxation[nonzero_mask] > 0, decisive_margin, 0.0).max()
                )


class MilpEncoder(ABC):
    """The preprocessing of one question, shared by the programs of its disjuncts."""

    question: Question
    margin_upper_bounds: Floats
    """An upper bound on each of the goal's margins."""

    @abstractmethod
    def encode(self, disjuncts: Sequence[int], objective_kind: ObjectiveKind) -> MilpEncoding: ...

    def get_open_disjuncts(self) -> list[int]:
        """Return the disjuncts that the bounds do not refute, by descending upper bound."""
        goal = self.question.goal
        excess = self.margin_upper_bounds - get_margin_thresholds(self.question)
        min_excess = [excess[goal.get_rows(a)].min(initial=np.inf) for a in range(goal.n_disjuncts)]
        return sorted(
            (a for a in range(len(min_excess)) if not min_excess[a] < 0),
            key=lambda a: -min_excess[a],
        )


def get_margin_thresholds(question: Question) -> Floats:
    """Return the least value of each margin at which a point may meet the goal."""
    goal = question.goal
    # The grid is rounded where its denominator is no power of two.
    return np.where(goal.strict, goal.grid * (1 - 1e-15), 0.0) - goal.rounding_tolerance


def get_disjunct_rows(question: Question, disjuncts: Sequence[int]) -> Ints:
    start = question.goal.start
    row_ranges = [np.arange(start[a], start[a + 1]) for a in disjuncts]
    return np.concatenate([np.empty(0, np.int64), *row_ranges])


def project_anchor(question: Question) -> Point:
    region, anchor = question.region, question.anchor
    inside = np.clip(anchor, region.low, region.high)
    return np.where(np.isnan(anchor) & ~region.missing, region.low, inside)
