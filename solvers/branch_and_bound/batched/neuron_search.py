"""β-CROWN branch and bound over the neurons of a reduced program, with filtered smart branching."""

from dataclasses import dataclass, fields

import numpy as np

from ....bounds.batched.dual import DualSolution, DualSolver, Subproblems
from ....bounds.batched.reduction import Reduction
from ....runtime.arrays import Bools, Floats, Ints
from ....runtime.clock import Deadline
from ....runtime.tensors import Array, to_numpy
from .disjuncts import Disjuncts
from .stack import NodeStack

_ROOT_STEPS, _NODE_STEPS = 10, 3
_ROOT_ALPHA_STEP, _NODE_ALPHA_STEP = 0.4, 0.25
_CANDIDATE_COUNTS = 1, 2
"""The rows that each of the two branching scores nominates."""
_CPU_BATCH, _GPU_BATCH = 64, 4096
_MIN_CPU_BATCH_ELEMENTS, _MAX_BATCH_ELEMENTS = 2**15, 2**24
_MIN_RELATIVE_WIDTH = 1e-5
"""A narrower interval is not split, since bounds are stored in float32."""


@dataclass(eq=False)
class _OpenNodes(Subproblems):
    branching_row: Array


class NeuronSearch:
    """Proves that no input in the reduction's box meets any of `disjuncts`.

    The objective is minus the margin, so a node closes when its certified bound is positive.
    """

    def __init__(self, reduction: Reduction, disjuncts: Disjuncts, deadline: Deadline) -> None:
        backend = self._backend = reduction.graph.backend
        self.program, self._disjuncts = reduction.program, disjuncts
        self.objective, mass = reduction.reduce_outputs(-disjuncts.weights, -disjuncts.offsets)
        self._solver = DualSolver(self.program, self.objective, mass, backend)
        self.stack: NodeStack[_OpenNodes] = NodeStack()
        self.is_incomplete = False
        """Whether a node without any neuron to split was left undecided."""
        self.candidates: tuple[Floats, Ints] | None = None
        """The latest relaxed optima, as deviations of the free inputs, with their disjuncts."""
        self._undecided: set[int] = set()
        self._disjunct_by_rows = {
            tuple(rows): i for i, rows in enumerate(disjuncts.rows.T.tolist())
        }
        width = max(self.program.variable_count, 1)
        usual = _GPU_BATCH if backend.is_gpu else max(_CPU_BATCH, _MIN_CPU_BATCH_ELEMENTS // width)
        self._batch_size = max(min(usual, _MAX_BATCH_ELEMENTS // width), 1)
        for start in range(0, len(disjuncts), 2 * self._batch_size):
            roots = self._solver.create_roots(
                disjuncts.rows[:, start : start + 2 * self._batch_size]
            )
            self._solver.optimize(roots, _ROOT_STEPS, _ROOT_ALPHA_STEP, deadline, target=0.0)
            roots.lower, roots.upper = roots.lower + roots.beta, roots.upper + roots.beta
            self._push_open_nodes(roots)

    @property
    def is_proved(self) -> bool:
        return not self.stack and not self.is_incomplete

    def get_open_disjuncts(self) -> Ints:
        groups = (self._get_disjuncts(batch).tolist() for batch in self.stack.batches)
        return np.array(sorted(self._undecided.union(*groups)), np.int64)

    def expand_batch(self, deadline: Deadline) -> None:
        """Split one batch of open nodes, and bound their children."""
        parents = self.stack.pop(self._batch_size)
        children = self._split_nodes(parents, parents.branching_row)
        self._solver.optimize(children, _NODE_STEPS, _NODE_ALPHA_STEP, deadline, target=0.0)
        self._push_open_nodes(children)

    def _get_disjuncts(self, batch: Subproblems) -> Ints:
        rows = to_numpy(batch.objective_rows).T.tolist()
        return np.array([self._disjunct_by_rows[tuple(row)] for row in rows], np.int64)

    def _push_open_nodes(self, batch: Subproblems) -> None:
        solver = self._solver
        is_open = to_numpy(~(batch.bound > 0))
        if len(closing := np.flatnonzero(~is_open)):
            is_open[closing] = to_numpy(~(solver.certify_bounds(batch.select(closing)) > 0))
        if not is_open.any():
            return
        order = np.argsort(-to_numpy(batch.bound))
        batch = batch.select(order[is_open[order]])
        solution = solver.solve(batch, solver.relax(batch.lower, batch.upper))
        variables, rows = solver.recover_primal(solution)
        worst = slice(-_CPU_BATCH // 8, None)
        inputs = to_numpy(variables[: len(self.program.free_inputs), worst]).astype(np.float64)
        self.candidates = inputs, self._get_disjuncts(batch.select(worst))
        can_split = np.zeros(len(batch), bool)
        if self.program.stages:
            branching_rows, can_split = self._choose_rows(batch, solution, rows)
            nodes = _OpenNodes(**vars(batch), branching_row=branching_rows)
            self.stack.push(nodes if can_split.all() else nodes.select(np.flatnonzero(can_split)))
        if not can_split.all():
            self.is_incomplete = True
            self._undecided.update(self._get_disjuncts(batch)[~can_split].tolist())

    def _choose_rows(
        self, batch: Subproblems, solution: DualSolution, rows: Array
    ) -> tuple[Array, Bools]:
        """Shortlist rows by two scores, and pick the one whose children bound best in one pass."""
        xp, solver = self._backend.namespace, self._solver
        columns = self._backend.convert(np.arange(len(batch)))
        candidates: list[Array] = []
        all_scores = self._score_rows(batch, solution, rows)
        for scores, count in zip(all_scores, _CANDIDATE_COUNTS, strict=True):
            can_split = to_numpy(xp.amax(scores, 0) >= 0)
            first = scores.argmax(0)
            for _ in range(count):
                for candidate_rows in candidates:
                    scores[candidate_rows, columns] = -1
                row = scores.argmax(0)
                candidates.append(xp.where(scores[row, columns] >= 0, row, first))
        gains = []
        for row in candidates:
            children = self._split_nodes(batch, row)
            bounds = solver.solve(children, solver.relax(children.lower, children.upper)).bound
            gain = bounds.reshape(2, -1) - solution.bound
            gains.append(gain.sum(0))
        return xp.stack(candidates)[xp.nan_to_num(xp.stack(gains)).argmax(0), columns], can_split

    def _score_rows(
        self, batch: Subproblems, solution: DualSolution, rows: Array
    ) -> tuple[Array, Array]:
        """Return each neuron's relaxation gap at the relaxed optimum and at its split point.

        Both are weighted by the neuron's coefficient. A row that cannot be split scores -1.
        """
        xp = self._backend.namespace
        scores: tuple[list[Array], list[Array]] = [], []
        for stage, (_, slopes, intercept) in zip(
            self._solver.program.stages, solution.planes, strict=True
        ):
            function, factors = stage.function, solution.coefficients[stage.variables]
            lower, upper, optimum = (
                stage.split_arguments(array[stage.rows])
                for array in (batch.lower, batch.upper, rows)
            )
            width = upper - lower
            can_split = function.mark_unstable(lower, upper)
            can_split = can_split & (width > _MIN_RELATIVE_WIDTH * xp.maximum(-lower, upper))
            argument_weight = function.weigh_arguments(
                lower, upper, stage.split_arguments(stage.upper - stage.lower)
            )
            points = (
                xp.minimum(xp.maximum(optimum, lower), upper),
                function.choose_split(lower, upper),
            )
            for point, collected in zip(points, scores, strict=True):
                plane = ((slopes + stage.slopes) * point).sum(0) + intercept + stage.offset
                gap = xp.nan_to_num(abs(factors * (function.evaluate(point) - plane)))
                score = (gap + 1e-4 * abs(factors) * width) * argument_weight
                collected.append(xp.where(can_split, score, -1.0).reshape(-1, len(batch)))
        return xp.concatenate(scores[0]), xp.concatenate(scores[1])

    def _split_nodes(self, parents: Subproblems, row: Array) -> Subproblems:
        """Return the lower children, followed by the upper ones."""
        xp, count = self._backend.namespace, len(parents)
        columns = self._backend.convert(np.arange(count))
        lower, upper = parents.lower[row, columns], parents.upper[row, columns]
        point = lower
        for stage in self.program.stages:
            point = xp.where(
                row >= stage.first_row, stage.function.choose_split(lower, upper), point
            )
        children = Subproblems(*parents.get_arrays()[: len(fields(Subproblems))])
        children = children.concatenate(children)
        children.upper[row, columns] = point
        children.lower[row, columns + count] = point
        return children
