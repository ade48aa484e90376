"""A user's model in neutral form: a core that computes scores, and a decision rule on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Protocol

import numpy as np

from ..errors import InputError
from ..runtime.arrays import Floats, Ints
from .decision import Argmax, DecisionRule
from .features import FeatureSpace, Point
from .forest import Forest
from .goal import Goal
from .graph.network import GraphNetwork
from .network import Network
from .response import Response

type Core = Network | GraphNetwork | Forest
type Target = tuple[float | None, float | None]

_MAX_CACHED_RULES = 8


@dataclass(frozen=True, eq=False)
class Classifier:
    """A regressor has no `classes`; `with_target` makes it a classifier of two."""

    space: FeatureSpace
    core: Core
    classes: tuple[Any, ...]
    reference_predict: Callable[[Floats], Ints]
    """The user's own `predict`, from rows of points to indices into `classes`."""
    rule: DecisionRule = field(default_factory=Argmax)
    rounding_tolerance: float = 0.0
    """`reference_predict` follows `rule` on the exact scores wherever the margin exceeds this.

    At 0 it does so everywhere in the space, ties included.
    """
    probability: Response | None = None
    """The probability of the second of two classes."""
    prediction: Response | None = None
    """The number that a regressor, or a network with one output, returns."""
    threshold: float = 0.5
    """The value of `probability` at the decision boundary."""
    target: Target | None = None
    """If set, class 1 means that `prediction` lies in this interval."""
    _goals: dict[tuple[bool, int], Goal] = field(default_factory=dict, init=False, repr=False)
    _variants: dict[Any, Classifier] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_regressor(cls, space: FeatureSpace, core: Core, prediction: Response) -> Classifier:
        return cls(space, core, (), _reject_classification, prediction=prediction)

    @property
    def is_regressor(self) -> bool:
        return not self.classes

    @property
    def outcome_name(self) -> str:
        """What a class means, for sentences."""
        return "class" if self.target is None else f"outcome of target={self.target}"

    def with_threshold(self, threshold: Any) -> Classifier:
        """Return a classifier that picks the second class iff `probability >= threshold`."""
        if not (_is_finite_number(threshold) and 0 <= threshold <= 1):
            raise InputError(f"threshold must be a probability from 0 to 1, not {threshold!r}")
        classifier = self._with_interval(self._get_probability("threshold"), float(threshold), None)
        return replace(classifier, threshold=float(threshold))

    def with_target(self, target: Any) -> Classifier:
        """Return a classifier whose class 1 is `target[0] <= prediction <= target[1]`."""
        if self.prediction is None:
            raise InputError(
                f"target={target!r} is an interval, which needs a regressor or a network with one "
                f"output; the classes of this model are {list(self.classes)}"
            )
        return self._with_target(_validate_target(target))

    def with_margin(self, class_index: int, margin: Any) -> Classifier:
        """Return a classifier that gives `class_index` only `margin` past the decision boundary."""
        if not (_is_finite_number(margin) and margin >= 0):
            raise InputError(f"margin must be a finite number, at least 0, not {margin!r}")
        if not margin:
            return self
        shift = float(margin) if class_index else -float(margin)
        if self.target is not None:
            low, high = self.target
            return self._with_target(
                (None if low is None else low + shift, None if high is None else high - shift)
            )
        probability = self._get_probability("margin")
        return self._with_interval(probability, self.threshold + shift, None, not class_index)

    def classify(self, points: Floats) -> Ints:
        """Return what `reference_predict` would, but call it only near the decision boundary."""
        indices, margins = self.rule.decide(*self.core.compute_scores(points))
        is_close = ~(margins > self.rounding_tolerance)
        if is_close.any():
            indices[is_close] = self.reference_predict(points[is_close])
        return indices

    def classify_point(self, point: Point) -> int:
        if self.is_regressor:
            _reject_classification(point)
        return int(self.classify(point[None])[0])

    def get_class_index(self, label: Any) -> int:
        if self.is_regressor:
            _reject_classification(label)
        if np.ndim(label) or label not in self.classes:
            raise InputError(f"unknown class {label!r}; the classes are {list(self.classes)}")
        return self.classes.index(label)

    def get_target_goal(self, target: int) -> Goal:
        """Return the goal of getting the class with index `target`."""
        return self._get_goal(True, target)

    def get_flip_goal(self, predicted_class: int) -> Goal:
        """Return the goal of getting any class but the one with index `predicted_class`."""
        return self._get_goal(False, predicted_class)

    def _get_goal(self, is_target: bool, class_index: int) -> Goal:
        if self.is_regressor:
            _reject_classification(class_index)
        if (is_target, class_index) not in self._goals:
            accepts = partial(self._has_class, class_index, is_target)
            tolerance = self.rounding_tolerance
            goal = self.rule.make_goal(
                self.core.n_outputs, class_index, is_target, accepts, tolerance
            )
            grid = 0.0 if goal.rounding_tolerance else self.core.grid
            self._goals[is_target, class_index] = goal.with_grid(grid)
        return self._goals[is_target, class_index]

    def _has_class(self, class_index: int, expected: bool, point: Point) -> bool:
        return (self.classify_point(point) == class_index) == expected

    def _get_probability(self, option: str) -> Response:
        if self.is_regressor:
            raise InputError(f"{option} is for classifiers; a regressor takes target=(low, high)")
        if len(self.classes) != 2:
            raise InputError(f"{option} needs two classes, but this model has {len(self.classes)}")
        if self.probability is None:
            raise InputError(
                f"{option} applies to a probability, and this model has none that can be encoded; "
                "wrap it in CalibratedClassifierCV, or end the network with a sigmoid"
            )
        return self.probability

    def _with_target(self, target: Target) -> Classifier:
        assert self.prediction is not None
        if target not in self._variants:
            classifier = self._with_interval(self.prediction, *target)
            self._cache_variant(target, replace(classifier, classes=(False, True), target=target))
        return self._variants[target]

    def _with_interval(
        self, response: Response, low: float | None, high: float | None, strict: bool = False
    ) -> Classifier:
        if (key := (response, low, high, strict)) not in self._variants:
            rule, tolerance = response.make_rule(self.core, self.space.domain, low, high, strict)
            predict = partial(response.is_within, low, high, strict)
            classifier = replace(
                self, reference_predict=predict, rule=rule, rounding_tolerance=tolerance
            )
            self._cache_variant(key, classifier.with_rowwise_ties())
        return self._variants[key]

    def with_rowwise_ties(self) -> Classifier:
        """Return a classifier that predicts each row near the boundary in a call of its own.

        BLAS rounds a batch differently from a single row, and witnesses are single rows.
        """
        if isinstance(self.core, Forest) or not self.rounding_tolerance:
            return self
        return replace(self, reference_predict=self._predict_ties_rowwise)

    def _predict_ties_rowwise(self, points: Floats) -> Ints:
        indices = self.reference_predict(points)
        if len(points) > 1:
            margins = self.rule.decide(*self.core.compute_scores(points))[1]
            for row in np.flatnonzero(~(margins > self.rounding_tolerance)):
                indices[row] = self.reference_predict(points[row : row + 1])[0]
        return indices

    def _cache_variant(self, key: Any, classifier: Classifier) -> None:
        if len(self._variants) >= 2 * _MAX_CACHED_RULES:
            self._variants.clear()
        self._variants[key] = classifier


class ModelSource(Protocol):
    """An imported model. It can be lowered again when a row widens its feature space."""

    @property
    def space(self) -> FeatureSpace: ...

    def lower(self, space: FeatureSpace) -> Classifier: ...


def require_dense_form(core: Core, subject: str) -> Network | Forest:
    """Return `core`, unless it is an operator graph, which `subject` does not support."""
    if isinstance(core, GraphNetwork):
        raise core.make_dense_form_error(subject)
    return core


def _reject_classification(_: Any) -> Ints:
    raise InputError(
        "the model is a regressor, so it has no classes; pass target=(low, high), the interval "
        "for its prediction, with None for an open end"
    )


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _validate_target(target: Any) -> Target:
    """Return `target` as floats, with `None` for an infinite end."""
    if isinstance(target, tuple | list | np.ndarray) and len(target) == 2:
        low, high = (
            None if end is None or (isinstance(end, Real) and end == limit) else end
            for end, limit in zip(target, (-math.inf, math.inf), strict=True)
        )
        if low is None and high is None:
            raise InputError(f"target={target!r} admits every prediction; give it a finite end")
        if all(end is None or _is_finite_number(end) for end in (low, high)):
            if low is not None and high is not None and low > high:
                raise InputError(f"target={target!r} is empty, since low exceeds high")
            return None if low is None else float(low), None if high is None else float(high)
    raise InputError(
        f"target must be an interval (low, high) of numbers, with None for an open end, "
        f"not {target!r}"
    )
