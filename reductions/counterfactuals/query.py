"""A counterfactual query: the question for the oracle, and what its cost means to the user."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ...errors import SolverError
from ...models.classifier import Classifier
from ...models.features import Point
from ...models.goal import Goal
from ...models.metric import Metric
from ...models.question import Question
from ..context import ExplainedInstance
from .objectives import DataStatistics
from .options import ChangeOptions, exclude_sentinels, scale_costs

INLIER_LABEL = 1


@dataclass(frozen=True, slots=True, eq=False)
class CounterfactualQuery:
    question: Question
    target: int | None
    cost_unit: Fraction
    """The user's cost for 1 of `question.costs`."""
    classifier: Classifier
    """The model with its decision boundary moved by `margin`."""
    metric: Metric | None = None
    """The objective, unless that is the cost of the changed features."""
    is_restricted: bool = False
    """Whether the options rule out some changes."""
    detector: Classifier | None = None
    """The outlier detector that must accept a change. Its scores follow the model's in the goal."""

    @classmethod
    def from_options(
        cls,
        instance: ExplainedInstance,
        options: ChangeOptions,
        get_statistics: Callable[[str], DataStatistics] | None = None,
    ) -> CounterfactualQuery:
        classifier, point, space = instance.classifier, instance.point, instance.classifier.space
        target = None if options.target is None else classifier.get_class_index(options.target)
        if options.margin is not None:
            favored_class = int(not instance.predicted_class) if target is None else target
            classifier = classifier.with_margin(favored_class, options.margin)
        if target is None:
            goal = classifier.get_flip_goal(instance.predicted_class)
        else:
            goal = classifier.get_target_goal(target)
        derived, user_costs = instance.derived_features, options.read_costs(space)
        costs, unit, metric = None, Fraction(1), None
        if options.objective != "size":
            assert get_statistics is not None
            weights = np.ones(len(space))
            weights[list(user_costs)], weights[derived] = list(map(float, user_costs.values())), 0
            metric = get_statistics(options.objective).build_metric(
                options.objective, point, weights
            )
            user_costs = {}
        if user_costs or len(derived):
            costs, unit = scale_costs(user_costs, len(space))
            costs[derived] = 0
        region = options.build_region(space, point, derived)
        constraints = options.add_steps(space, point, instance.constraints)
        constraints = exclude_sentinels(space, point, region, constraints)
        question = Question(region, goal, point, None, costs, constraints)
        return cls(question, target, unit, classifier, metric, options.is_restrictive)

    def with_detector(self, detector: Classifier) -> CounterfactualQuery:
        """Return the query on the product of the model and `detector`."""
        goal = self.question.goal
        inlier = detector.get_target_goal(detector.get_class_index(INLIER_LABEL))
        widths = goal.weights.shape[1], inlier.weights.shape[1]
        ends = np.repeat(goal.start[1:], len(inlier.offsets))
        extra_rows = np.tile(
            np.pad(inlier.weights, [(0, 0), (widths[0], 0)]), (goal.n_disjuncts, 1)
        )
        joint_goal = Goal(
            weights=np.insert(np.pad(goal.weights, [(0, 0), (0, widths[1])]), ends, extra_rows, 0),
            offsets=np.insert(goal.offsets, ends, np.tile(inlier.offsets, goal.n_disjuncts)),
            strict=np.insert(goal.strict, ends, np.tile(inlier.strict, goal.n_disjuncts)),
            start=goal.start + len(inlier.offsets) * np.arange(len(goal.start)),
            accepts=partial(_accepts_both, goal, inlier),
            rounding_tolerance=max(goal.rounding_tolerance, inlier.rounding_tolerance),
            nonlinear=goal.nonlinear,
        )
        return replace(self, question=replace(self.question, goal=joint_goal), detector=detector)

    def is_solved_by_row(self, instance: ExplainedInstance) -> bool:
        question, point = self.question, instance.point
        is_at_target = self.target == instance.predicted_class
        return is_at_target and question.is_feasible(point) and question.goal.accepts(point)

    def replay_witness(self, instance: ExplainedInstance, point: Point) -> Any:
        """Confirm the class, the margin and plausibility on the user's models; return the class."""
        label = instance.replay_witness(point, self.target)
        checks = []
        if self.classifier is not instance.classifier:  # a margin implies two classes
            checks.append(
                (
                    self.classifier,
                    1 - instance.predicted_class if self.target is None else self.target,
                )
            )
        if self.detector is not None:
            checks.append((self.detector, self.detector.get_class_index(INLIER_LABEL)))
        for classifier, expected in checks:
            if classifier.reference_predict(point[None])[0] != expected:
                raise SolverError("the model's own output refutes the margin or the plausibility")
        return label

    def compute_cost(self, point: Point) -> float:
        """Return the objective at `point`, in the units of the solver."""
        if self.metric is None:
            return self.question.compute_cost(point)
        return self.metric.compute_distance(point)

    def to_user_units(self, cost: float) -> float:
        if math.isinf(cost) or self.metric is not None:
            return float(cost)
        if self.cost_unit.denominator == 1:
            return int(cost) * self.cost_unit.numerator
        exact = int(cost) * self.cost_unit
        return int(exact) if exact.denominator == 1 else float(exact)


def _accepts_both(first: Goal, second: Goal, point: Point) -> bool:
    return first.accepts(point) and second.accepts(point)
