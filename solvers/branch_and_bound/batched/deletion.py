"""Anytime deletion-based search for a minimal reason among hundreds of numeric features."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....bounds.batched.device_graph import DeviceGraph
from ....models.features import Point
from ....models.question import Question
from ....runtime.arrays import Bools, Ints
from ....runtime.clock import Deadline
from ....runtime.tensors import to_numpy
from ...contract import Outcome, ReasonOutcome, Stop
from .disjuncts import Disjuncts

_FIRST_CALL_FRACTION, _MAX_FIRST_CALL_SECONDS, _CALL_TIME_GROWTH = 1 / 25, 1.0, 3.0
_MAX_TIMEOUTS_PER_ROUND = 2
_COARSE_STEP_FRACTION = 1 / 64
"""After a timeout on a batch this small, relative to the freed set, calls get more time."""
_WIDTH_WEIGHT, _RISK_EXPONENT = 0.3, 4
_MAX_RANKED_DISJUNCTS, _SAMPLE_COUNT, _PROBE_BATCH = 8, 4, 128


class DeletionSearch:
    """Frees features by ascending sensitivity, by bisection, with a growing time limit per call.

    The features must be the input columns themselves. `fixed_mask` is sufficient at all times.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        question: Question,
        find: Callable[[Question, Deadline], Outcome],
        deadline: Deadline,
    ) -> None:
        self._graph, self._question, self._find, self._deadline = graph, question, find, deadline
        self._disjuncts = Disjuncts.from_goal(question.goal)
        self.fixed_mask = question.region.free_mask.copy()
        self._is_necessary = np.zeros_like(self.fixed_mask)

    def run(self) -> ReasonOutcome:
        deadline = self._deadline
        seconds = min(_FIRST_CALL_FRACTION * deadline.remaining_seconds, _MAX_FIRST_CALL_SECONDS)
        step = len(self.fixed_mask)
        while len(candidates := self._rank_candidates()) and not deadline.expired:
            step, has_timed_out = self._run_round(candidates, step, seconds)
            if not has_timed_out:
                break
            seconds *= _CALL_TIME_GROWTH
        is_minimal = not (self.fixed_mask & ~self._is_necessary).any()
        return ReasonOutcome(Stop.SOLVED if is_minimal else Stop.LIMIT, self.fixed_mask)

    def _run_round(self, candidates: Ints, step: int, seconds: float) -> tuple[int, bool]:
        """Return the first step of the next round, and whether more time per call could help."""
        timeout_count, success_count, is_bisecting = 0, 0, False
        while len(candidates := candidates[~self._is_necessary[candidates]]):
            freed_count = int((self._question.region.free_mask & ~self.fixed_mask).sum())
            coarse_step = max(int(_COARSE_STEP_FRACTION * freed_count), 1)
            if timeout_count >= _MAX_TIMEOUTS_PER_ROUND or self._deadline.expired:
                return 4 * coarse_step, True
            batch, limit = candidates[:step], self._deadline.limit_to(seconds)
            mask = self.fixed_mask.copy()
            mask[batch] = False
            outcome = self._find(self._fix_features(mask), limit)
            if outcome.stop is Stop.INFEASIBLE:
                self.fixed_mask, success_count = mask, success_count + 1
                candidates = candidates[len(batch) :]
                step = max(step // 2, 1) if is_bisecting and step > coarse_step else step
                step *= 2 if (success_count > 1 and step <= coarse_step) or not is_bisecting else 1
                continue
            step, success_count, is_bisecting = max(len(batch) // 2, 1), 0, True
            if outcome.point is not None:
                self._probe_neighbors(outcome.point, candidates)
                self._is_necessary[batch] |= len(batch) == 1
            elif len(batch) <= coarse_step:
                timeout_count += limit.expired
                candidates = candidates[len(batch) == 1 :]
        return 1, timeout_count > 0

    def _fix_features(self, mask: Bools) -> Question:
        question = self._question
        return replace(question, region=question.region.fix_features(mask, question.anchor))

    def _rank_candidates(self) -> Ints:
        """Sort by the fraction of the nearest disjuncts' margins that a feature can use up."""
        graph, question, disjuncts = self._graph, self._question, self._disjuncts
        low, high, anchor = (
            a[:, None] for a in (question.region.low, question.region.high, question.anchor)
        )
        margins = disjuncts.weights @ self._graph.evaluate(anchor) + disjuncts.offsets[:, None]
        rows = disjuncts.rows[margins[disjuncts.rows, 0].argmin(0), np.arange(len(disjuncts))]
        rows = np.repeat(rows[np.argsort(-margins[rows, 0])[:_MAX_RANKED_DISJUNCTS]], _SAMPLE_COUNT)
        points = low + np.random.default_rng(0).random((len(low), len(rows))) * (high - low)
        convert = graph.backend.convert
        for _ in range(2):  # the second gradient is taken halfway to the first one's optimum
            values = graph.double.evaluate_nodes(convert(points))
            gradients = to_numpy(
                graph.double.compute_gradient(values, convert(disjuncts.weights[rows].T))
            )
            points = (points + np.where(gradients > 0, high, low)) / 2
        gains = np.maximum(gradients * (high - anchor), gradients * (low - anchor))
        sensitivities = (gains + _WIDTH_WEIGHT * abs(gradients) * (high - low)) / (
            abs(margins[rows, 0]) + 1e-12
        )
        risks = sensitivities.sum(0) / (sensitivities.sum(0).max() + 1e-300)
        order = np.argsort(np.nan_to_num(sensitivities @ risks**_RISK_EXPONENT), kind="stable")
        return np.asarray(order[(self.fixed_mask & ~self._is_necessary)[order]])

    def _probe_neighbors(self, witness: Point, candidates: Ints) -> None:
        """Mark each candidate that alone completes the freed part of `witness` to a solution."""
        question = self._question
        base = np.where(self.fixed_mask, question.anchor, witness)
        features = np.tile(candidates, 2)
        values = np.concatenate([question.region.low[candidates], question.region.high[candidates]])
        for start in range(0, len(features), _PROBE_BATCH):
            chunk = slice(start, start + _PROBE_BATCH)
            points = np.repeat(base[:, None], len(features[chunk]), 1)
            points[features[chunk], np.arange(points.shape[1])] = values[chunk]
            is_promising = self._disjuncts.compute_margins(self._graph.evaluate(points)).max(0) >= 0
            if not is_promising.any() and not start and len(candidates) > _PROBE_BATCH:
                return
            for feature, point in zip(
                features[chunk][is_promising], points.T[is_promising], strict=True
            ):
                if self._deadline.expired:
                    return
                if not self._is_necessary[feature]:
                    self._is_necessary[feature] = question.goal.accepts(point)
