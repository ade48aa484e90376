"""The deletion algorithm for a minimal reason, with speculation to save proofs.

Simulated annealing decides which features to free, and only the result is proved. A
counterexample that it missed backtracks to the last feature that the counterexample changes. The
result therefore equals that of sequential deletion.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....errors import UnsupportedError
from ....models.features import Point, get_changed_mask
from ....models.network import Network
from ....models.question import Question
from ....models.sensitivity import estimate_sensitivity
from ....runtime.arrays import Bools, Ints
from ....runtime.clock import Deadline
from ...contract import Outcome, ReasonOutcome, Stop
from .annealing import AnnealingState, PointPool, update_pool
from .program import ProgramBuilder

_POOL_SIZE = 3
"""The number of points kept per disjunct."""
_INITIAL_RESTART_WORK = 300_000
"""Multiplications per feature for annealing restarts. It increases if proofs are slow."""
_WORK_PER_SECOND = 3e9
_MAX_WORK = 100_000_000
_QUICK_PROOF_FRACTION = 1 / 60
"""The fraction of the remaining time that a quick proof may use."""
_FALLBACK_ATTEMPTS = 4

type FindFunction = Callable[[Question, Deadline], Outcome]


def find_minimal_reason(
    network: Network, question: Question, deadline: Deadline, find: FindFunction
) -> ReasonOutcome | None:
    """Implement `Oracle.blockers` with `fewest=False`. Return `None` if unsupported."""
    goal = question.goal
    if question.budget is not None or not goal.n_disjuncts or goal.accepts(question.anchor):
        return None
    try:
        loop = _SpeculativeDeletion(network, question, deadline, find)
    except UnsupportedError:
        return None
    return loop.run(deadline)


class _SpeculativeDeletion:
    """Features are indexed by deletion order. Each one decided is freed or has a witness."""

    def __init__(
        self, network: Network, question: Question, deadline: Deadline, find: FindFunction
    ) -> None:
        self.network, self.question, self.find, goal = network, question, find, question.goal
        self.builder = builder = ProgramBuilder(network, question)
        self.program = program = builder.build_program(slice(None))
        if builder.features is None or goal.n_disjuncts * program.rows.size > _MAX_WORK:
            raise UnsupportedError("annealing supports only numeric features and small networks")
        sensitivities = estimate_sensitivity(network, question, deadline)[builder.features]
        self.columns: Ints = np.argsort(sensitivities, kind="stable")
        self.features = builder.features[self.columns]
        self.freed = np.zeros(len(self.columns), bool)
        self.witnesses: dict[int, Ints] = {}
        self.has_skipped_proof = self.has_fallback = False
        self.fallback: Ints = np.zeros(0, np.int64)
        """The largest set of indices proved free out of order, which is used on a timeout."""
        self.decided_count = 0
        self.proved_count = 0
        self.restart_budget = 0
        self.restart_work = _INITIAL_RESTART_WORK
        start = goal.start + (len(program.bias) - len(goal.offsets))
        self.anchor = np.zeros(len(program.low))
        self.anchor[: len(self.columns)] = question.anchor[builder.features]
        self.annealing = AnnealingState(self.anchor.copy(), self.anchor.copy())
        points = np.tile(self.anchor, (goal.n_disjuncts, _POOL_SIZE, 1))
        self.pool = PointPool(points, np.zeros(points.shape[:2]), start)
        self._update_pool(-1, self.pool)

    def run(self, deadline: Deadline) -> ReasonOutcome:
        count, annealing_seconds = len(self.freed), np.inf
        while self.proved_count < count and not deadline.expired:
            self._free_by_annealing(
                deadline.limit_to(min(annealing_seconds, deadline.remaining_seconds / 2))
            )
            timer = Deadline()
            if self._prove_quickly(deadline):
                # If proofs are cheap, limit how far annealing can speculate beyond them.
                annealing_seconds = timer.elapsed + 1e-3
            else:
                self._prove_hard_prefix(deadline)
        is_complete = self.proved_count == count and not self.has_skipped_proof
        fixed_mask = self._get_fixed_mask(
            self._get_freed_before(self.proved_count) if is_complete else self._get_largest_proved()
        )
        return ReasonOutcome(Stop.SOLVED if is_complete else Stop.LIMIT, fixed_mask)

    def _prove_quickly(self, deadline: Deadline) -> bool:
        """Prove the freed features up to the first mistake. Return `False` if a proof is slow."""
        skipped = 0
        while len(pending := self._get_unproved()):
            last_index = int(pending[max(len(pending) - 1 - skipped, (len(pending) - 1) // 2)])
            stop = self._prove_prefix(last_index, deadline, _QUICK_PROOF_FRACTION)
            if stop is Stop.LIMIT:
                return False
            skipped = 3 * skipped + 1 if stop is Stop.SOLVED else skipped // 2
        self.proved_count = self.decided_count
        return True

    def _prove_hard_prefix(self, deadline: Deadline) -> None:
        """Prove a fallback, spend most of the time on all freed features, and then bisect."""
        if not self.has_fallback:
            self.has_fallback = True
            self._prove_fallback(deadline, _QUICK_PROOF_FRACTION)
            self._bisect_prefix(deadline, _QUICK_PROOF_FRACTION, 3)
        self._free_by_annealing(deadline.limit_to(deadline.remaining_seconds / 2))
        if not len(pending := self._get_unproved()):
            return
        if self._prove_prefix(int(pending[-1]), deadline, 3 / 4) is Stop.LIMIT:
            self._prove_fallback(deadline, 1 / 5)
            self._bisect_prefix(deadline, 1 / 3, len(pending))

    def _prove_fallback(self, deadline: Deadline, time_fraction: float) -> None:
        """Prove a large subset of the freed features, in ascending order of influence."""
        program, indices = self.program, self._get_freed_before(self.decided_count)
        columns = self.columns[indices]
        influence = np.abs(program.columns[columns]).sum(1) * (program.high - program.low)[columns]
        indices, upper_bound = indices[np.argsort(influence, kind="stable")], len(indices)
        for _ in range(_FALLBACK_ATTEMPTS):
            lower_bound = len(self._get_largest_proved())
            if (count := (lower_bound + upper_bound) // 2) <= lower_bound or deadline.expired:
                return
            stop = self._check_freed(indices[:count], deadline, time_fraction)
            if stop is Stop.SOLVED:
                return
            if stop is Stop.INFEASIBLE:
                self.fallback = indices[:count]
            else:
                upper_bound = count

    def _bisect_prefix(self, deadline: Deadline, time_fraction: float, attempts: int) -> None:
        """Bisect for the longest prefix that is proved in time. Fix a feature that times out."""
        upper_bound = len(self.freed)
        for _ in range(attempts):
            pending = self._get_unproved()
            if not len(pending := pending[pending < upper_bound]):
                return
            last_index = int(pending[(len(pending) - 1) // 2])
            if self._prove_prefix(last_index, deadline, time_fraction) is not Stop.LIMIT:
                continue
            if deadline.expired:
                return
            upper_bound = last_index + 1
            if last_index == pending[0]:
                if time_fraction > _QUICK_PROOF_FRACTION:
                    self.has_skipped_proof = True
                    self._backtrack_to(last_index, self.pool)
                return

    def _get_unproved(self) -> Ints:
        return self.proved_count + np.flatnonzero(
            self.freed[self.proved_count : self.decided_count]
        )

    def _prove_prefix(self, last_index: int, deadline: Deadline, time_fraction: float) -> Stop:
        """Check the freed features up to `last_index`, and update `proved_count`."""
        stop = self._check_freed(self._get_freed_before(last_index + 1), deadline, time_fraction)
        if stop is Stop.INFEASIBLE:
            self.proved_count = last_index + 1
        return stop

    def _check_freed(self, indices: Ints, deadline: Deadline, time_fraction: float) -> Stop:
        """Call `find` with the features `indices` free, and backtrack on a counterexample."""
        question = self.question
        step_deadline = deadline.limit_to(deadline.remaining_seconds * time_fraction)
        region = question.region.fix_features(self._get_fixed_mask(indices), question.anchor)
        outcome = self.find(replace(question, region=region), step_deadline)
        if outcome.stop is not Stop.INFEASIBLE:
            restart_work = step_deadline.elapsed * _WORK_PER_SECOND / len(self.freed)
            self.restart_work = max(self.restart_work, int(restart_work))
            self._backtrack_on_witness(outcome.point)
        return outcome.stop

    def _get_freed_before(self, end: int) -> Ints:
        return np.flatnonzero(self.freed[:end])

    def _get_largest_proved(self) -> Ints:
        return max(self._get_freed_before(self.proved_count), self.fallback, key=len)

    def _get_fixed_mask(self, indices: Ints) -> Bools:
        fixed_mask = self.question.region.free_mask.copy()
        fixed_mask[self.features[indices]] = False
        return fixed_mask

    def _free_by_annealing(self, deadline: Deadline) -> None:
        """Free each further feature for which annealing finds no witness."""
        while self.decided_count < len(self.freed) and not deadline.expired:
            index, self.decided_count = self.decided_count, self.decided_count + 1
            if index in self.witnesses and self.freed[self.witnesses[index]].all():
                continue
            column, self.freed[index] = int(self.columns[index]), True
            self.annealing.low[column] = self.program.low[column]
            self.annealing.high[column] = self.program.high[column]
            saved_pool = PointPool(
                self.pool.points.copy(), self.pool.margins.copy(), self.pool.start
            )
            if (witness := self._update_pool(column, self.pool)) is None:
                continue
            if self._record_witness(witness) == index:
                self.pool = saved_pool
                self._fix_features(index)
            else:
                self._backtrack_on_witness(witness)

    def _update_pool(self, column: int, pool: PointPool) -> Point | None:
        points, margins = pool.points, pool.margins
        self.restart_budget = min(self.restart_budget, 0) + self.restart_work
        self.restart_budget = update_pool(
            self.program, self.annealing, pool, column, self.restart_budget
        )
        best = int(margins.argmax())
        if not margins.flat[best] >= 0:
            return None
        point = self.builder.decode_point(points[divmod(best, margins.shape[1])])
        return point if self.question.goal.accepts(point) else None

    def _record_witness(self, witness: Point) -> int:
        """Record `witness` for the last feature that it changes, and return its index."""
        changed = np.flatnonzero(get_changed_mask(witness, self.question.anchor)[self.features])
        self.witnesses[int(changed[-1])] = changed[:-1]
        return int(changed[-1])

    def _backtrack_on_witness(self, witness: Point | None) -> None:
        """Backtrack for as long as annealing turns the truncated `witness` into another."""
        while witness is not None:
            goal = self.question.goal
            rows = goal.weights @ self.network.compute_scores(witness[None])[0][0] + goal.offsets
            disjunct = np.minimum.reduceat(rows, goal.start[:-1]).argmax()
            points, margins, start = self.pool.points, self.pool.margins, self.pool.start
            point = points[disjunct, margins[disjunct].argmin()]
            point[self.columns] = witness[self.features]
            single_pool = PointPool(point[None, None], np.zeros((1, 1)), start[disjunct:])
            while witness is not None:
                witness = self._backtrack_to(self._record_witness(witness), single_pool)
            witness = self._update_pool(-1, self.pool)

    def _fix_features(self, indices: int | slice) -> None:
        columns, self.freed[indices] = self.columns[indices], False
        self.annealing.low[columns] = self.annealing.high[columns] = self.anchor[columns]

    def _backtrack_to(self, index: int, pool: PointPool) -> Point | None:
        self._fix_features(slice(index, None))
        self.decided_count = index + 1
        columns = self.columns[index:]
        self.pool.points[:, :, columns] = self.anchor[columns]
        return self._update_pool(-1, pool)
