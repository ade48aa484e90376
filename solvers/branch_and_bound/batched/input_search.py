"""Batched branch and bound over the input features, for few inputs, budgets and discrete ones."""

from collections.abc import Sequence

import numpy as np

from ....bounds.batched.device_graph import DeviceGraph
from ....bounds.batched.propagation import MAX_CHUNK_ELEMENTS, GraphBounds
from ....bounds.batched.reduction import MAX_GENERATORS
from ....bounds.batched.specialization import Specialization
from ....models.features import Point
from ....models.network import ColumnEncoding
from ....models.question import Question
from ....runtime.arrays import Floats, Ints
from ....runtime.clock import Deadline
from ....runtime.tensors import Array, to_numpy
from .boxes import Boxes, BoxGeometry, mark_wide
from .disjuncts import Disjuncts
from .stack import NodeStack

_MAX_CPU_BATCH, _GPU_SCALE = 512, 32
_MAX_BATCH_COST = 2**31
"""The multiplications in one batch, which keep it well below a second."""
_MAX_TIGHTENED_ROWS, _MAX_TIGHTENING_COST = 64, 2**31
_MAX_UNDECIDED_BOXES = 64
_MAX_CHECKED_POINTS = 8


class InputSearch:
    """Searches several questions at once. Their goals may differ only in their offsets."""

    def __init__(
        self,
        graph: DeviceGraph,
        core: ColumnEncoding,
        questions: Sequence[Question],
        specialization: Specialization | None = None,
    ) -> None:
        """`specialization` has one set of parameters per question, which may have no budget."""
        graph, self._specialization = (
            specialization.graph if specialization else graph,
            specialization,
        )
        self._graph, self._core, self._questions = graph, core, questions
        goals = [Disjuncts.from_goal(question.goal) for question in questions]
        self._disjuncts, self._offsets = goals[0], np.stack([goal.offsets for goal in goals], 1)
        self._anchors = np.stack([question.anchor for question in questions], 1)
        roots = Boxes.from_questions(questions, len(self._disjuncts))
        self._root_widths = np.where(roots.high > roots.low, roots.high - roots.low, 1.0)
        free_count = int(mark_wide(roots.low, roots.high).sum(0).max())
        has_few_inputs = core.has_identity_encoding and free_count <= MAX_GENERATORS
        self._generator_count = free_count if has_few_inputs else 0
        self._max_rows = _MAX_TIGHTENED_ROWS if has_few_inputs else 2**31
        if specialization:
            self._max_rows = 0
        if 2 * graph.pass_cost * _MAX_TIGHTENED_ROWS > _MAX_TIGHTENING_COST:
            self._max_rows = min(self._max_rows, _MAX_TIGHTENING_COST // graph.pass_cost)
        self.stack: NodeStack[Boxes] = NodeStack()
        self.stack.push(roots)
        self.witness: tuple[int, Point] | None = None
        """The index of a question, and a solution of it."""
        self._undecided_questions: list[int] = []
        self._batch_size = max(min(len(questions), self._get_max_batch_size()), 1)

    @property
    def is_proved(self) -> bool:
        return not self.stack and not self._undecided_questions

    @property
    def is_finished(self) -> bool:
        is_stuck = len(self._undecided_questions) > _MAX_UNDECIDED_BOXES or self.stack.is_full
        return not self.stack or self.witness is not None or is_stuck

    def get_open_questions(self) -> list[int]:
        question_indices = (batch.question_index.tolist() for batch in self.stack.batches)
        return sorted(set(self._undecided_questions).union(*question_indices))

    def expand_batch(self, deadline: Deadline, *, tighten: bool = True) -> None:
        """Bound one batch of boxes, and split those that stay open. May raise `TimeLimitError`."""
        boxes = self.stack.pop(self._batch_size)
        self._batch_size = min(2 * self._batch_size, self._get_max_batch_size())
        geometry = self._create_geometry(boxes)
        try:
            coefficients = self._bound_boxes(geometry, self._max_rows * tighten, deadline)
        except BaseException:
            self.stack.push(boxes)
            raise
        if not len(kept := np.flatnonzero(boxes.is_open.any(0))):
            return
        kept = kept[np.argsort(-boxes.bound[kept])]
        boxes, coefficients = boxes.select(kept), coefficients[:, kept]
        geometry = self._create_geometry(boxes)
        self._try_points(boxes, geometry.find_minimizers(coefficients))
        self._try_points(boxes, geometry.find_centers())
        can_split = geometry.mark_splittable().any(0)
        for box in np.flatnonzero(~can_split).tolist():
            if self.witness is None and self._check_point(
                boxes.question_index[box], boxes.low[:, box]
            ):
                continue
            if boxes.free_mask[:, box].any():
                self._undecided_questions.append(int(boxes.question_index[box]))
        if can_split.any():
            boxes = boxes.select(np.flatnonzero(can_split))
            geometry, widths = (
                self._create_geometry(boxes),
                self._root_widths[:, boxes.question_index],
            )
            children = geometry.split(geometry.choose_features(coefficients[:, can_split], widths))
            self.stack.push(children.select(np.argsort(-children.bound, kind="stable")))

    def _get_max_batch_size(self) -> int:
        graph = self._graph
        pass_count = 4 + self._generator_count + len(self._disjuncts.weights)
        by_memory = 4 * MAX_CHUNK_ELEMENTS // (graph.activation_count * pass_count)
        by_cost = _MAX_BATCH_COST // (graph.pass_cost * (pass_count + min(self._max_rows, 256)))
        size = max(min(_MAX_CPU_BATCH, by_memory, by_cost), 1)
        return size * _GPU_SCALE if graph.backend.is_gpu else size

    def _create_geometry(self, boxes: Boxes) -> BoxGeometry:
        return BoxGeometry(self._core, boxes, self._anchors[:, boxes.question_index])

    def _bound_boxes(self, geometry: BoxGeometry, max_rows: int, deadline: Deadline) -> Floats:
        """Close refuted disjuncts, and return the input coefficients of each box's critical row."""
        graph, boxes, table = self._graph, geometry.boxes, self._disjuncts.rows
        convert, output = graph.backend.convert, len(graph.host.nodes) - 1
        box = self._convert_boxes(*geometry.bound_columns(), boxes.question_index)
        bounds = GraphBounds(graph, box[0], box[1], self._generator_count)

        def minimize(coefficients: Array) -> Array:
            return convert(geometry.minimize_rows(to_numpy(coefficients)))

        is_box = self._core.has_identity_encoding and not geometry.has_budget
        bounds.propagate_all(max_rows, None if is_box else minimize, deadline)
        rows = np.unique(table[:, boxes.is_open.any(1)])
        weights = -self._disjuncts.weights[rows]
        objective = convert(np.repeat(weights.T[:, :, None], len(boxes), 2))
        coefficients, constant = bounds.backsubstitute_rows(output, objective)
        linear = to_numpy(
            constant + (bounds.minimize_over_box if is_box else minimize)(coefficients)
        )
        lower, upper = to_numpy(bounds.lower[output]), to_numpy(bounds.upper[output])
        interval = weights.clip(0, None) @ lower + weights.clip(None, 0) @ upper
        interval -= graph.float64_rate * (abs(weights) @ np.maximum(-lower, upper))
        row_bounds = np.full((len(self._offsets), len(boxes)), -np.inf)
        row_bounds[rows] = np.fmax(np.fmax(linear, interval), -np.inf)
        row_bounds -= self._offsets[:, boxes.question_index]
        disjunct_bounds = row_bounds[table].max(0)
        boxes.is_open &= ~(disjunct_bounds > 0)
        worst = np.where(boxes.is_open, disjunct_bounds, np.inf).argmin(0)
        columns = np.arange(len(boxes))
        boxes.bound = disjunct_bounds[worst, columns]
        critical = table[row_bounds[table[:, worst], columns].argmax(0), worst]
        slots = np.searchsorted(rows, critical).clip(None, len(rows) - 1)
        slopes = np.nan_to_num(to_numpy(coefficients)[:, slots, columns], posinf=0, neginf=0)
        if self._specialization is None:
            return np.asarray(slopes)
        free_inputs, full = self._specialization.free_inputs, np.zeros_like(boxes.low)
        full[free_inputs] = slopes[: len(free_inputs)]
        return full

    def _convert_boxes(self, lower: Floats, upper: Floats, question_indices: Ints) -> list[Array]:
        box = [lower, upper]
        if self._specialization:
            box = self._specialization.convert_boxes(lower, upper, question_indices)
        return list(map(self._graph.backend.convert, box))

    def _try_points(self, boxes: Boxes, points: Floats) -> None:
        graph = self._graph
        columns = np.ascontiguousarray(self._core.encode_points(points.T).T)
        inputs = self._convert_boxes(columns, columns, boxes.question_index)[0]
        outputs = to_numpy(graph.double.evaluate_nodes(inputs)[-1])
        margins = self._disjuncts.weights @ outputs + self._offsets[:, boxes.question_index]
        # The runtime may round a slightly negative margin up to a solution.
        noise = 4 * graph.roundoff * (abs(self._disjuncts.weights) @ abs(outputs))
        best = (margins + noise)[self._disjuncts.rows].min(0).max(0)
        for box in np.argsort(-best)[:_MAX_CHECKED_POINTS].tolist():
            if self.witness is None and best[box] >= 0:
                self._check_point(boxes.question_index[box], points[:, box])

    def _check_point(self, question_index: int, point: Point) -> bool:
        question, point = self._questions[question_index], point.copy()
        if is_solution := question.is_feasible(point) and question.goal.accepts(point):
            self.witness = int(question_index), point
        return is_solution
