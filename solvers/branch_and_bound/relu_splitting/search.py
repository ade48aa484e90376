"""The resumable, parallel driver of the ReLU-splitting kernels."""

import os
from typing import NamedTuple

import numpy as np

from ....models.features import Point
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ....runtime.jit.status import KernelStatus
from ...contract import Outcome, Stop
from ...distance import compute_distance
from ..threads import LockstepPool
from .annealing import AnnealingState, improve_point
from .distance_columns import DistanceLimit
from .program import ProgramBuilder, ReluProgram
from .state import NodeStage, ReluTree, SimplexNode, SimplexWorkspace, compute_node_bytes
from .tree import explore_nodes

_SLICE_WORK = 50_000_000
"""Multiplications between two deadline checks: a few milliseconds."""
_SEQUENTIAL_SLICES = 4
"""After this many slices, the search uses all cores and simulated annealing."""
_MAX_STACK_BYTES = 400_000_000
_MAX_ACTIVE_DISJUNCTS = 16
"""The number of disjuncts searched round-robin, so that a hard one delays no solution of another.
"""


class _Subproblem(NamedTuple):
    program: ReluProgram
    node: Floats | None = None
    """`low`, `high` and `dual` of a node other than the root."""
    parent: ReluTree | None = None
    """The tree whose pseudocosts are inherited."""


class _SubproblemWorker:
    """A depth-first search of one subproblem, with at most `max_nodes` open nodes."""

    def __init__(self, subproblem: _Subproblem, max_nodes: int) -> None:
        self.program, self._max_nodes = subproblem.program, max_nodes
        program, node, parent = subproblem
        size, root = len(program.low), SimplexNode(*program.rows.shape)
        self.annealing = AnnealingState(program.low, program.high)
        self.tree = tree = ReluTree(nodes=[root], capacity=1, depth=1)
        tree.candidate, tree.workspace = np.zeros(size), SimplexWorkspace(size)
        for name in "bound_decreases", "removed_errors", "tightening_multipliers":
            setattr(tree, name, getattr(parent, name).copy() if parent else np.zeros(2 * size))
        if node is None:
            root.low[:], root.high[:] = program.low, program.high
        else:
            (root.low[:], root.high[:], root.dual[:]), root.stage = node, NodeStage.COLD

    @property
    def depth(self) -> int:
        return self.tree.depth

    def run_slice(self, use_annealing: bool) -> KernelStatus:
        program, tree = self.program, self.tree
        tree.remaining_work = _SLICE_WORK
        while (status := explore_nodes(program, tree)) is KernelStatus.STACK_FULL:
            if tree.capacity == self._max_nodes:
                break
            tree.nodes = [*tree.nodes, SimplexNode(*program.rows.shape)]
            tree.capacity += 1
        if status is KernelStatus.PAUSED and use_annealing and tree.candidate.any():
            margin = improve_point(program, self.annealing, tree.candidate, _SLICE_WORK // 8)
            return KernelStatus.CANDIDATE if margin >= 0 else status
        return status

    def pop_oldest_node(self) -> _Subproblem:
        """Remove the node at the bottom of the stack, and return it as a subproblem."""
        tree = self.tree
        oldest, *others = tree.nodes
        tree.nodes, tree.depth = [*others, oldest], tree.depth - 1
        return _Subproblem(self.program, np.array([oldest.low, oldest.high, oldest.dual]), tree)


class ReluSplittingSearch:
    """Solves one question. Threads run in lockstep, so results are deterministic."""

    def __init__(
        self, network: Network, question: Question, limit: DistanceLimit | None = None
    ) -> None:
        self.question, self._limit = question, limit
        self._builder = ProgramBuilder(network, question, limit)
        self._disjuncts = list(range(question.goal.n_disjuncts))[::-1]
        self._subproblems: list[_Subproblem] = []
        self._workers: list[_SubproblemWorker] = []
        self._slice_count, self._undecided = 0, False
        m, n = self._builder.shape
        max_nodes = _MAX_STACK_BYTES // compute_node_bytes(m, m + n)
        self._thread_count = max(min(os.process_cpu_count() or 1, max_nodes // 6), 1)
        self._max_workers = max(
            min(max_nodes // 16, _MAX_ACTIVE_DISJUNCTS, len(self._disjuncts)), self._thread_count
        )
        self._capacity = min(max(max_nodes // self._max_workers - 2, 3), 64)

    @property
    def finished(self) -> bool:
        """Whether further calls of `advance` cannot change the outcome."""
        return not (self._disjuncts or self._subproblems or self._workers)

    def advance(self, deadline: Deadline) -> Outcome:
        """Search until `deadline`, and for at least one slice of work."""
        with LockstepPool(self._thread_count) as pool:
            while not self.finished:
                is_parallel = self._slice_count >= _SEQUENTIAL_SLICES
                use_annealing = is_parallel and self._builder.features is not None
                workers = self._schedule_workers(self._thread_count if is_parallel else 1)
                statuses = pool.run_slices(_SubproblemWorker.run_slice, workers, use_annealing)
                if (solution := self._handle_statuses(workers, statuses)) is not None:
                    self._undecided = True  # its node may be closed, so no proof can follow
                    return Outcome(Stop.SOLVED, solution)
                if deadline.expired:
                    break
        return Outcome(Stop.INFEASIBLE if self.finished and not self._undecided else Stop.LIMIT)

    def _schedule_workers(self, count: int) -> list[_SubproblemWorker]:
        """Return the next `count` workers in round-robin order, and create them if necessary."""
        queue, goal = self._workers, self.question.goal
        for _ in range(count):
            if self._disjuncts and len(queue) < self._max_workers:
                subproblem = _Subproblem(
                    self._builder.build_program(goal.get_rows(self._disjuncts.pop()))
                )
            elif len(queue) >= count:
                break
            elif self._subproblems:
                subproblem = self._subproblems.pop()
            elif (victim := max(queue, key=lambda worker: worker.depth)).depth > 1:
                subproblem = victim.pop_oldest_node()
            else:
                break
            queue.insert(0, _SubproblemWorker(subproblem, self._capacity))
        self._workers = queue[count:] + queue[:count]
        return queue[:count]

    def _handle_statuses(
        self, workers: list[_SubproblemWorker], statuses: list[KernelStatus]
    ) -> Point | None:
        solution = None
        for worker, status in zip(workers, statuses, strict=True):
            self._undecided |= bool(worker.tree.is_undecided)
            if status == KernelStatus.STACK_FULL:
                self._subproblems.append(worker.pop_oldest_node())
            elif status == KernelStatus.CANDIDATE and solution is None:
                point = self._builder.decode_point(worker.tree.candidate)
                solution = point if self._is_solution(point) else None
        self._workers = [worker for worker in self._workers if worker.depth]
        self._slice_count += KernelStatus.PAUSED in statuses
        return solution

    def _is_solution(self, point: Point) -> bool:
        question, limit = self.question, self._limit
        if limit and compute_distance(point, question.anchor, limit.weights) > limit.value * (
            1 + 1e-8
        ):
            return False
        return question.is_feasible(point) and question.goal.accepts(point)
