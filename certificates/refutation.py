"""Checks a refutation: a tree of splits which proves that a `Question` has no solution."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..models.exact import ROUNDOFF, UNDERFLOW, to_fractions
from ..models.forest import Forest
from ..models.network import Network
from ..models.question import Question
from ..runtime.arrays import Bools, Floats, Ints
from .boxes import BoxBatch, Subdomain
from .forest_bounds import ForestBounder
from .network_bounds import NetworkBounder
from .validation import (
    InvalidProofError,
    parse_index,
    parse_indices,
    parse_list,
    parse_number,
    parse_numbers,
    require,
)

MAX_EXACT_WEIGHTS = 20_000
MAX_DEPTH = 20_000
_MAX_STACK_NUMBERS = 1 << 26
_MIN_ROW_WEIGHT, _MAX_ROW_WEIGHT = 1e-100, 1e100
_NUMBERS_PER_BATCH = 1 << 18


class Bound(NamedTuple):
    """The claim that a weighted sum of one disjunct's margins is negative on `subdomain`."""

    subdomain: Subdomain
    disjunct: int
    row_weights: Floats
    indices: Ints
    multipliers: Floats


@dataclass(frozen=True, eq=False)
class RefutationProblem:
    core: Network | Forest
    question: Question
    is_continuum: bool = False
    """Whether the inputs are real numbers, and not only floats, as in VNN-LIB."""

    @cached_property
    def bounder(self) -> NetworkBounder | ForestBounder:
        if isinstance(self.core, Network):
            return NetworkBounder(self.core)
        return ForestBounder(self.core, self.question.anchor)

    @cached_property
    def exact_bounder(self) -> NetworkBounder | None:
        if isinstance(self.core, Forest):
            return None
        weight_count = sum(layer.weights.size for layer in self.core.layers)
        return NetworkBounder(self.core, exact=True) if weight_count <= MAX_EXACT_WEIGHTS else None

    @property
    def batch_size(self) -> int:
        return max(1, min(512, _NUMBERS_PER_BATCH // self.bounder.size))

    def make_boxes(self, subdomains: Sequence[Subdomain]) -> BoxBatch:
        return BoxBatch.from_subdomains(self.core.cells, self.question, subdomains)

    def split_feature(self, parent: Subdomain, feature: int, threshold: float) -> list[Subdomain]:
        is_integer = bool(self.core.cells.integral[feature]) and not self.is_continuum
        return list(
            parent.split_feature(
                feature, threshold, is_integer=is_integer, is_continuum=self.is_continuum
            )
        )

    def bound_margins(
        self, relaxation: Any, rows: Any, row_weights: Floats, multipliers: Floats | None = None
    ) -> Floats:
        """Bound `row_weights @ (margins[rows] + tolerance)`, for (batch, function, row) weights."""
        goal = self.question.goal
        weights, offsets = goal.weights[rows], goal.tie_free_offsets[rows]
        error = (row_weights.shape[-1] + 4) * ROUNDOFF
        # The weighted rows are rounded too, in proportion to their number.
        abs_weights = row_weights @ abs(weights) * (1 + error / relaxation.bounder.relative_error)
        bounds: Floats = relaxation.bound_scores(row_weights @ weights, abs_weights, multipliers)
        offsets = (
            offsets + goal.rounding_tolerance + error * (abs(offsets) + goal.rounding_tolerance)
        )
        bounds += row_weights @ (offsets + UNDERFLOW)
        return bounds

    def verify_bounds(self, bounds: Sequence[Bound]) -> Bools:
        """Return which bounds, all of one disjunct, hold with the rounding allowance."""
        relaxation = self.bounder.bind(self.make_boxes([bound.subdomain for bound in bounds]))
        row_weights = np.array([bound.row_weights for bound in bounds])[:, None]
        rows = self.question.goal.get_rows(bounds[0].disjunct)
        return (
            self.bound_margins(relaxation, rows, row_weights, self._densify_multipliers(bounds))[
                :, 0
            ]
            < 0
        )

    def verify_exactly(self, bound: Bound) -> bool:
        """Return whether `bound` holds in rational arithmetic, where a strict row excludes 0."""
        goal, boxes = self.question.goal, self.make_boxes([bound.subdomain])
        if self.exact_bounder is None or not np.isfinite([boxes.cell_low, boxes.cell_high]).all():
            return False
        if boxes.is_empty[0]:
            return True
        rows, row_weights = goal.get_rows(bound.disjunct), to_fractions(bound.row_weights)
        weights = (row_weights @ to_fractions(goal.weights[rows]))[None, None]
        maximum = self.exact_bounder.bind(boxes).bound_scores(
            weights, np.zeros(weights.shape), self._densify_multipliers([bound])
        )[0, 0]
        offsets = to_fractions(goal.offsets[rows]) + to_fractions(
            np.array([goal.rounding_tolerance])
        )
        if isinstance(maximum, float):
            return maximum == -np.inf
        is_strict = not goal.rounding_tolerance and bound.row_weights[goal.strict[rows]].any()
        maximum += row_weights @ offsets
        return bool(maximum <= 0 if is_strict else maximum < 0)

    def verify_point(self, subdomain: Subdomain) -> bool:
        """Return whether the model is constant on `subdomain`, and fails the goal there."""
        boxes = self.make_boxes([subdomain])
        if boxes.is_empty[0]:
            return True
        if self.is_continuum or not self.bounder.is_constant(boxes)[0]:
            return False
        return not self.question.goal.accepts(boxes.nearest_points[0])

    def _densify_multipliers(self, bounds: Sequence[Bound]) -> Floats | None:
        if not any(len(bound.indices) for bound in bounds):
            return None
        multipliers = np.full((len(bounds), self.bounder.multiplier_count), np.nan)
        for row, bound in zip(multipliers, bounds, strict=True):
            row[bound.indices] = bound.multipliers
        return multipliers


def check_refutation(problem: RefutationProblem, steps: Any) -> None:
    """Raise `InvalidProofError` unless `steps`, in preorder, close every disjunct everywhere."""
    checker = _RefutationChecker(problem)
    with np.errstate(all="ignore"):
        for index, step in enumerate(parse_list(steps, "refutation")):
            try:
                checker.apply_step(index, parse_list(step, "a step"))
            except InvalidProofError as error:
                raise InvalidProofError(f"refutation step {index}: {error}") from None
            checker.verify_pending(problem.batch_size)
        checker.verify_pending(1)
    require(not checker.stack, f"the refutation leaves {len(checker.stack)} subdomains open")


class _RefutationChecker:
    def __init__(self, problem: RefutationProblem) -> None:
        self.problem, question = problem, problem.question
        open_disjuncts = (1 << question.goal.n_disjuncts) - 1
        root = Subdomain.from_region(question.region)
        self.stack = [(root, open_disjuncts)] if open_disjuncts else []
        self._max_depth = min(MAX_DEPTH, _MAX_STACK_NUMBERS // max(len(root.low), 1))
        self._pending: list[tuple[int, Bound]] = []

    def apply_step(self, index: int, step: list[Any]) -> None:
        require(self.stack, "it follows the end of the tree")
        require(len(self.stack) < self._max_depth, f"the tree is deeper than {self._max_depth}")
        problem, (subdomain, open_disjuncts) = self.problem, self.stack.pop()
        children: Sequence[Subdomain] = ()
        match step:
            case ["split", feature, threshold]:
                feature = parse_index(feature, "feature", len(subdomain.low))
                children = problem.split_feature(
                    subdomain, feature, parse_number(threshold, "threshold")
                )
            case ["relu", neuron]:
                relu_mask = problem.bounder.relu_mask
                require(relu_mask[parse_index(neuron, "neuron", len(relu_mask))], "it is no ReLU")
                require(neuron not in dict(subdomain.phases), "the neuron is already split")
                children = subdomain.split_neuron(neuron)
            case ["point"]:
                require(
                    problem.verify_point(subdomain),
                    "the box is neither empty nor one rejected point",
                )
            case ["bound" | "exact" as kind, *arguments] if len(arguments) in (2, 4):
                bound = self._parse_bound(subdomain, *arguments)
                if kind == "exact":
                    require(problem.verify_exactly(bound), "the exact bound is not negative")
                else:
                    self._pending.append((index, bound))
                open_disjuncts &= ~(1 << bound.disjunct)
                children = [subdomain] if open_disjuncts else []
            case _:
                raise InvalidProofError("unknown step")
        self.stack += [(child, open_disjuncts) for child in reversed(children)]

    def _parse_bound(
        self, subdomain: Subdomain, disjunct: Any, weights: Any, indices: Any = (), values: Any = ()
    ) -> Bound:
        goal = self.problem.question.goal
        rows = goal.get_rows(parse_index(disjunct, "disjunct", goal.n_disjuncts))
        row_weights = parse_numbers(weights, "row weights", rows.stop - rows.start)
        require((row_weights >= 0).all(), "a row weight is negative")
        # Any non-negative weights are sound, and in this range their products stay normal.
        row_weights = np.minimum(row_weights, _MAX_ROW_WEIGHT) * (row_weights >= _MIN_ROW_WEIGHT)
        if indices == ():
            return Bound(subdomain, disjunct, row_weights, np.zeros(0, np.int64), np.zeros(0))
        indices = parse_indices(
            indices, "multiplier indices", self.problem.bounder.multiplier_count
        )
        multipliers = parse_numbers(values, "multipliers", len(indices))
        return Bound(subdomain, disjunct, row_weights, indices, multipliers)

    def verify_pending(self, min_count: int) -> None:
        if len(self._pending) < min_count:
            return
        for disjunct in {bound.disjunct for _, bound in self._pending}:
            group = [entry for entry in self._pending if entry[1].disjunct == disjunct]
            is_valid = self.problem.verify_bounds([bound for _, bound in group])
            index = group[int(np.argmin(is_valid))][0]
            require(is_valid.all(), f"refutation step {index}: the bound is not negative")
        self._pending.clear()
