"""Branching rules of the spatial branch and bound."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..models.cells import Cells
from ..models.classifier import Core
from ..models.constraints.feasible_set import FeasibleSet
from ..models.constraints.formulas import Disjunction, list_conjuncts
from ..models.features import Point, Region, get_changed_mask
from ..models.forest import Forest
from ..models.metric import Metric
from ..models.question import Question
from ..runtime.arrays import Bools


@dataclass(frozen=True, eq=False)
class BoxSplitter:
    core: Core
    question: Question

    def split_violated(
        self, box: Region, constraints: FeasibleSet, point: Point
    ) -> list[tuple[Region, FeasibleSet]]:
        """Cover a box with smaller subproblems, on the way to excluding the infeasible `point`."""
        completed = constraints.recompute_derived(point)
        violated = next((f for f in constraints.formulas if not f.evaluate(completed)), None)
        if isinstance(violated, Disjunction):
            others = [formula for formula in constraints.formulas if formula is not violated]
            return [
                (box, replace(constraints, formulas=(*others, *list_conjuncts(part))))
                for part in violated.parts
            ]
        if violated is not None:
            features = [variable.feature for variable in violated.variables]
        else:
            features = self._find_mismatched_column(box, point, completed)
        if features:
            mask = _get_free_sources(box, constraints, features)
            boxes = self._split_features(box, mask, constraints, point) if mask.any() else []
        else:
            boxes = self._split_off_grid(box, constraints, point)
        return [(part, constraints) for part in boxes]

    def find_violated_features(
        self, box: Region, constraints: FeasibleSet, point: Point
    ) -> list[int]:
        """Return the free source features of the constraints that `point` violates."""
        completed = constraints.recompute_derived(point)
        violated = [formula for formula in constraints.formulas if not formula.evaluate(completed)]
        features = [variable.feature for formula in violated for variable in formula.variables]
        derived = constraints.derived_features
        is_inside = (box.low[derived] <= completed[derived]) & (
            completed[derived] <= box.high[derived]
        )
        mask = _get_free_sources(box, constraints, [*features, *derived[~is_inside]])
        mask[derived] = False
        return list(np.flatnonzero(mask).tolist())

    def split_dominated(
        self, box: Region, corner: Point, point: Point, metric: Metric, bisect: bool
    ) -> list[Region]:
        """Cover the points of `box` that are nearer than the solution `point` in some feature."""
        terms = [metric.compute_terms(np.arange(len(point)), p) for p in (point, corner)]
        features = np.flatnonzero(terms[0] > terms[1]).tolist()
        if missing := [feature for feature in features if box.missing[feature]]:
            return _split_missing(box, missing[0])
        ordered = [feature for feature in features if not metric.unordered_mask[feature]]
        if bisect and len(ordered) > 1:
            # Along a sloped boundary, dominance cuts alone converge slowly.
            widths = (box.high - box.low) * metric.weights
            return self._bisect_box(box, max(ordered, key=widths.__getitem__), point)
        boxes = []
        for feature in features:
            direction = 1 if point[feature] > corner[feature] else -1
            start = self._get_next_value(feature, corner[feature], direction)
            if feature in ordered:
                level_start = metric.find_level_start(feature, point[feature])
                start = direction * max(direction * start, direction * level_start)
                start = (
                    direction * math.ceil(direction * start) if self._is_integer(feature) else start
                )
            cut = start if direction < 0 else self._get_next_value(feature, start, -1)
            nearer, box = self._split_at(box, feature, cut)[::direction]
            boxes.append(nearer)
        return boxes

    def split_between(
        self, box: Region, constraints: FeasibleSet, cells: Cells, first: Point, second: Point
    ) -> list[Region]:
        """Split a box on a feature in which two of its points lie in different `cells`."""
        first_cells, second_cells = cells.locate(np.array([first, second]))
        mask = first_cells != second_cells
        if (mask & box.missing).any():
            return _split_missing(box, int(np.argmax(mask & box.missing)))
        source_mask = mask.copy()
        source_mask[constraints.derived_features] = False
        if boxes := self._split_at_anchor(box, source_mask, first):
            return boxes
        feature = int(np.argmax(np.abs(first_cells - second_cells) / np.diff(cells.start)))
        cut = cells.high[(first_cells[feature] + second_cells[feature] - 1) // 2]
        return self._order_children(self._split_at(box, feature, cut), feature, second)

    def _split_at_anchor(self, box: Region, mask: Bools, point: Point) -> list[Region]:
        """Under a budget, branch on whether a feature of `mask` changes, if that is still open."""
        anchor = self.question.anchor
        is_uncharged = mask & (box.low <= anchor) & (anchor <= box.high)
        if self.question.budget is None or not is_uncharged.any():
            return []
        feature = int(np.argmax(is_uncharged * (1 + (point == anchor))))
        low, value, high = box.low[feature], anchor[feature], box.high[feature]
        below, above = (self._get_next_value(feature, value, sign) for sign in (-1, 1))
        intervals = [(value, value), (low, below), (above, high)]
        return [replace_interval(box, feature, a, b) for a, b in intervals if a <= b]

    def _find_mismatched_column(self, box: Region, point: Point, completed: Point) -> list[int]:
        """Return the derived column whose relaxed value matters most, if the mismatch matters."""
        is_mismatched = get_changed_mask(point, completed)
        if not is_mismatched.any() or (
            box.contains(completed) and self.question.goal.accepts(completed)
        ):
            return []
        cells, region = self.core.cells, self.question.region
        is_outside = ~((box.low <= completed) & (completed <= box.high))
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(point - completed) / (region.high - region.low), posinf=1.0)
        scores = gaps + 2 * (is_outside | (cells.locate(point) != cells.locate(completed)))
        return [int(np.argmax(np.where(is_mismatched, scores, -1)))]

    def _split_off_grid(self, box: Region, constraints: FeasibleSet, point: Point) -> list[Region]:
        if (steps := constraints.steps) is None or not (
            mask := steps.get_violation_mask(point)
        ).any():
            return []
        feature = int(steps.features[mask][0])
        if box.missing[feature]:
            return _split_missing(box, feature)
        boxes = self._split_at(box, feature, point[feature])
        return boxes[::-1] if point[feature] > steps.reference[feature] else boxes

    def _split_features(
        self, box: Region, mask: Bools, constraints: FeasibleSet, point: Point
    ) -> list[Region]:
        """Branch on missing values, "unchanged", cells or the widest range, in this order."""
        question, cells = self.question, self.core.cells
        if (mask & box.missing).any():
            return _split_missing(box, int(np.argmax(mask & box.missing)))
        source_mask = mask.copy()
        source_mask[constraints.derived_features] = False
        if boxes := self._split_at_anchor(box, source_mask, point):
            return boxes
        if isinstance(self.core, Forest):
            first, last = cells.locate(np.array([box.low, box.high]))
            feature = int(np.argmax(spans := np.where(mask, last - first, 0)))
            if spans[feature]:
                cut = cells.high[(first[feature] + last[feature] - 1) // 2]
                return self._order_children(self._split_at(box, feature, cut), feature, point)
        with np.errstate(all="ignore"):
            widths = (box.high - box.low) / (question.region.high - question.region.low)
        candidates = source_mask if source_mask.any() else mask
        return self._bisect_box(box, int(np.argmax(np.where(candidates, widths, -1))), point)

    def _bisect_box(self, box: Region, feature: int, point: Point) -> list[Region]:
        low, high = box.low[feature], box.high[feature]
        middle = min(max(low, low / 2 + high / 2), self._get_next_value(feature, high, -1))
        cut = math.floor(middle) if self._is_integer(feature) else middle
        return self._order_children(self._split_at(box, feature, cut), feature, point)

    def _split_at(self, box: Region, feature: int, cut: float) -> list[Region]:
        """Return the parts with values up to `cut`, and above it."""
        above = self._get_next_value(feature, cut, 1)
        intervals = (box.low[feature], cut), (above, box.high[feature])
        return [replace_interval(box, feature, low, high) for low, high in intervals]

    def _order_children(self, boxes: list[Region], feature: int, point: Point) -> list[Region]:
        return boxes if point[feature] <= boxes[0].high[feature] else boxes[::-1]

    def _is_integer(self, feature: int) -> bool:
        return bool(self.core.cells.integral[feature])

    def _get_next_value(self, feature: int, value: float, direction: int) -> float:
        if self._is_integer(feature) and abs(value) < 2**53:
            return value + direction
        return math.nextafter(value, direction * math.inf)


def replace_interval(box: Region, feature: int, low: float, high: float) -> Region:
    """Return the box with one feature in `[low, high]`, or missing if those are NaN."""
    result = Region(box.low.copy(), box.high.copy(), box.missing.copy())
    result.low[feature], result.high[feature], result.missing[feature] = low, high, low != low
    return result


def _split_missing(box: Region, feature: int) -> list[Region]:
    intervals = (box.low[feature], box.high[feature]), (np.nan, np.nan)
    return [replace_interval(box, feature, low, high) for low, high in intervals]


def _get_free_sources(box: Region, constraints: FeasibleSet, features: list[int]) -> Bools:
    mask = np.zeros(len(box.low), bool)
    mask[constraints.list_sources(features)] = True
    return mask & box.free_mask
