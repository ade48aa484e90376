"""The resumable, parallel driver of the input-splitting kernels."""

import math
import os
from contextlib import suppress

import numpy as np

from ....errors import TimeLimitError
from ....models.features import Point, get_changed_mask
from ....models.network import Network
from ....models.question import Question
from ....runtime.arrays import Floats
from ....runtime.clock import Deadline
from ....runtime.jit.status import KernelStatus
from ...contract import Outcome, Stop
from ...distance import compute_distance
from ..threads import LockstepPool
from .exact_bounds import ExactNode
from .state import WorkerState
from .tree import explore_nodes, init_search

_SLICE_WORK = 10_000_000
"""Processor cycles between two deadline checks."""
_SEQUENTIAL_SLICES = 3
_MAX_STACK_BYTES = 400_000_000
"""Shared by all threads."""
_MAX_TIES = 200
"""After this many nodes near a tie on real features, only decisive solutions are searched for."""
_MAX_TIES_WHEN_MINIMIZING = 20
_MAX_DROPPED = 20_000
_SLICES_AFTER_TIE = 2
_IMPROVEMENT_FACTOR = 1 - 1e-6
"""A solution improves on the incumbent only below this fraction of its distance."""
_INFEASIBLE = Outcome(Stop.INFEASIBLE)


def _run_slice(worker: WorkerState, work: int) -> KernelStatus:
    return explore_nodes(worker, worker.constraints, work)


class InputSplittingSearch:
    """Solves one question at a time. Threads run in lockstep, so results are deterministic."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._workers = [WorkerState(network)]
        self._thread_count = os.process_cpu_count() or 1
        self.finished = True
        """Whether more time would change nothing."""

    def start(self, question: Question) -> None:
        main_worker = self._workers[0]
        main_worker.load_question(question)
        init_search(main_worker)
        main_worker.crown.query.check_overflow()
        self._question, self._active_workers = question, [main_worker]
        self._incumbent: Point | None = None
        self._weights: Floats | None = None
        self._slice_count = self._tie_count = 0
        self._last_slice: int | None = None
        self.finished = False

    def start_minimizing_distance(self, question: Question, weights: Floats, start: Point) -> None:
        """Start the search of `Oracle.closest`, with the solution `start` as the incumbent."""
        self.start(question)
        self._weights, main_worker = weights, self._workers[0]
        main_worker.distance_weights[:], main_worker.crown.query.moves_from_anchor = weights, 1
        scores = self._network.compute_scores(question.anchor[None])[0]
        self._anchor_violation = abs(float(question.goal.compute_margins(scores)[0])) or 1.0
        self._update_distance_limit(start)

    def run_initial_slice(self, deadline: Deadline, work: int) -> Outcome:
        """Search on one thread for about `work` processor cycles, directly after `start`."""
        [main_worker] = self._active_workers
        work_limit = main_worker.crown.work + work
        while True:
            status = _run_slice(main_worker, work_limit - main_worker.crown.work)
            self._handle_status(main_worker, status, deadline)
            if self.finished or not main_worker.depth:
                return self._finish_search()
            if main_worker.crown.work > work_limit or deadline.expired:
                return self._get_partial_outcome()

    def advance(self, deadline: Deadline, time_slice: float = math.inf) -> Outcome:
        """Search for `time_slice` seconds, and for at least one slice of work."""
        step_deadline = deadline.limit_to(time_slice)
        with LockstepPool(self._thread_count) as pool:
            while True:
                statuses = pool.run_slices(_run_slice, self._active_workers, _SLICE_WORK)
                for worker, status in zip(self._active_workers, statuses, strict=True):
                    self._handle_status(worker, status, deadline)
                self._slice_count += KernelStatus.PAUSED in statuses
                if self.finished or not any(worker.depth for worker in self._active_workers):
                    return self._finish_search()
                if step_deadline.expired:
                    return self._get_partial_outcome()
                if self._slice_count >= _SEQUENTIAL_SLICES:
                    self._balance_work()

    def _get_partial_outcome(self) -> Outcome:
        is_solved = self._incumbent is not None and self._weights is None
        return Outcome(Stop.SOLVED if is_solved else Stop.LIMIT, self._incumbent)

    def _finish_search(self) -> Outcome:
        self.finished = True
        is_complete = not any(worker.depth for worker in self._active_workers)
        if self._weights is not None:
            return Outcome(Stop.SOLVED if is_complete else Stop.LIMIT, self._incumbent)
        if (
            self._incumbent is None
            and is_complete
            and not any(worker.dropped_count for worker in self._active_workers)
        ):
            return _INFEASIBLE
        return self._get_partial_outcome()

    def _handle_status(self, worker: WorkerState, status: KernelStatus, deadline: Deadline) -> None:
        if status == KernelStatus.EXHAUSTED or self.finished:
            return
        if status == KernelStatus.PAUSED:
            is_overdue = self._last_slice is not None and self._slice_count >= self._last_slice
            self.finished = is_overdue or worker.dropped_count > _MAX_DROPPED
        elif status == KernelStatus.STACK_FULL:
            max_capacity = _MAX_STACK_BYTES // (8 * worker.node_size * len(self._active_workers))
            self.finished = worker.capacity >= max_capacity
            if not self.finished:
                worker.reserve_nodes(min(2 * worker.capacity, max_capacity))
        else:
            point = worker.crown.point.coordinates.copy()
            if status == KernelStatus.FOUND or (
                worker.is_candidate and self._question.goal.accepts(point)
            ):
                self._record_solution(
                    point,
                    is_decisive=status != KernelStatus.NEAR_TIE or not worker.has_real_feature,
                )
            elif status == KernelStatus.NEAR_TIE:
                self._resolve_tie(worker, point, deadline)
            if status == KernelStatus.NEAR_TIE and worker.has_real_feature:
                self._tie_count += 1
                if self._tie_count >= (
                    _MAX_TIES if self._weights is None else _MAX_TIES_WHEN_MINIMIZING
                ):
                    self._require_decisive_margin()

    def _resolve_tie(self, worker: WorkerState, point: Point, deadline: Deadline) -> None:
        if self._weights is not None or (
            worker.crown.moves.n_free < 3 and not worker.has_real_feature
        ):
            return
        node = ExactNode(self._network, self._question, worker)
        rounded = node.round_point(point)
        if get_changed_mask(rounded, point).any() and self._question.goal.accepts(rounded):
            self._record_solution(rounded, is_decisive=False)
            return
        with suppress(TimeLimitError):
            worker.depth -= node.is_refuted(deadline)

    def _record_solution(self, point: Point, *, is_decisive: bool) -> None:
        if self._weights is not None:
            self._update_distance_limit(point)
            return
        self._incumbent, self.finished = point, is_decisive
        if not is_decisive:
            self._last_slice = self._slice_count + _SLICES_AFTER_TIE
            self._require_decisive_margin()

    def _require_decisive_margin(self) -> None:
        for worker in self._active_workers:
            worker.drops_ties = 1

    def _update_distance_limit(self, point: Point) -> None:
        assert self._weights is not None
        point_distance = compute_distance(point, self._question.anchor, self._weights)
        if self._incumbent is None or point_distance <= self._workers[0].max_distance:
            self._incumbent = point
            for worker in self._active_workers:
                worker.max_distance = point_distance * _IMPROVEMENT_FACTOR
                worker.distance_scale = self._anchor_violation / (point_distance or 1)
                worker.depth *= point_distance > 0

    def _balance_work(self) -> None:
        """Work stealing: each idle worker takes every second node of the deepest stack."""
        main_worker = self._workers[0]
        while (
            len(self._active_workers) < self._thread_count
            and max(worker.depth for worker in self._active_workers) > 1
        ):
            if len(self._workers) == len(self._active_workers):
                self._workers.append(WorkerState(self._network))
            new_worker = self._workers[len(self._active_workers)]
            new_worker.load_question(self._question)
            init_search(new_worker)
            new_worker.distance_weights[:] = main_worker.distance_weights
            new_worker.max_distance = main_worker.max_distance
            new_worker.distance_scale = main_worker.distance_scale
            new_worker.crown.query.moves_from_anchor = main_worker.crown.query.moves_from_anchor
            new_worker.depth, new_worker.drops_ties = 0, main_worker.drops_ties
            self._active_workers.append(new_worker)
            self._steal_nodes(new_worker)
        for worker in self._active_workers:
            if not worker.depth:
                self._steal_nodes(worker)

    def _steal_nodes(self, thief: WorkerState) -> None:
        victim = max(self._active_workers, key=lambda worker: worker.depth)
        indices = np.arange(victim.depth)
        stolen, kept = indices[-2::-2][::-1], indices[::-2][::-1]
        if thief.capacity < victim.capacity:
            thief.reserve_nodes(victim.capacity)
        nodes, metadata = victim.open_nodes, victim.open_metadata
        for worker, selected in (thief, stolen), (victim, kept):
            worker.depth = len(selected)
            worker.open_nodes[:], worker.open_metadata[:] = nodes[selected], metadata[selected]
