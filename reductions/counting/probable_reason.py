"""Probable reasons: features that keep a row's class with at least a given probability."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from ...display.text import format_feature
from ...errors import InputError, TimeLimitError
from ...models.sensitivity import estimate_sensitivity
from ...runtime.arrays import Bools, Floats, Ints
from ...runtime.clock import Deadline
from ...solvers.contract import ModelCount, Proof, Solver, Stop
from ..context import ExplainedInstance, SolveContext
from ..results import Condition, Status, format_feature_value
from ..sufficient_reasons.deletion import find_minimal_fixed_set
from .evaluation import compute_scores
from .populations import CountRequest, Population
from .query import create_population, is_non_boolean_number, validate_delta, validate_seed
from .result import ProbableReason

_SUFFICIENT_REASON_TIMEOUT = 2.0
_EXACT_SECONDS_PER_TEST = 0.05
_RANKING_ROWS = 128


def find_probable_reason(
    context: SolveContext,
    instance: ExplainedInstance,
    threshold: float,
    *,
    delta: float | None = None,
    seed: int = 0,
    probabilities: Any = None,
    background: Floats | None = None,
    solver: str | Solver = "auto",
) -> ProbableReason:
    """Shrink a sufficient reason by deletion while the class probability meets `threshold`."""
    if not (is_non_boolean_number(threshold) and 0 < threshold <= 1):
        raise InputError(f"threshold must be a probability above 0, at most 1, not {threshold!r}")
    classifier, question, deadline = (
        instance.classifier,
        instance.build_question(),
        context.deadline,
    )
    space, seed = classifier.space, validate_seed(seed)
    if background is not None:  # shuffled, so that a failing test fails early on sorted tables
        background = np.random.default_rng(seed).permutation(background)
    population = create_population(
        classifier, space.domain, probabilities, background, instance.constraints
    )
    tester = _ThresholdTester(
        instance,
        population,
        deadline,
        Fraction(repr(float(threshold))),
        validate_delta(delta),
        seed,
        solver,
    )
    if background is None:
        seconds = min(_SUFFICIENT_REASON_TIMEOUT, deadline.remaining_seconds / 4)
        start = SolveContext(
            context.oracle, deadline if threshold == 1 else deadline.limit_to(seconds), context.core
        )
        outcome = find_minimal_fixed_set(start, classifier, question)
        fixed, is_finished, provenance = (
            outcome.fixed_mask,
            outcome.stop is Stop.SOLVED,
            start.get_provenance(),
        )
    else:
        fixed, is_finished, provenance = question.variable_mask, False, context.get_provenance()
    importance = np.zeros(len(space))
    # A sufficient reason also excludes counterexamples of probability 0, so it may be too large.
    if threshold < 1 or population.has_improbable_points(tester.request):
        if background is None:
            importance = estimate_sensitivity(classifier.core, question, deadline)
        else:
            importance = _estimate_importance(instance, background[:_RANKING_ROWS], deadline)
        order = np.argsort(importance, kind="stable")
        # Probability is not monotone in the fixed set, so repeat until a pass frees nothing.
        while _run_deletion_pass(tester, fixed, order[fixed[order]]):
            pass
        is_finished = not deadline.expired
    features = np.flatnonzero(fixed)
    ranked = features[np.argsort(-importance[features], kind="stable")]
    values = zip(space.get_names(ranked), space.decode_values(instance.point, ranked), strict=True)
    final_status = Status.MINIMAL if tester.all_certain else Status.APPROXIMATE
    proof = provenance["proof"] if tester.probability == 1 else Proof.EXACT
    return ProbableReason(
        status=final_status if is_finished else Status.TIMEOUT,
        row=instance.point,
        label=instance.label,
        size=len(features),
        features=space.get_names(features),
        conditions=tuple(
            Condition(name, v, v, v, f"{format_feature(name)} is {format_feature_value(v)}")
            for name, v in values
        ),
        lower_bound=0,
        threshold=float(threshold),
        probability=tester.probability,
        delta=0.0 if tester.probability_is_certain else tester.request.delta,
        distribution=population.description,
        solver="+".join(tester.solvers) or provenance["solver"],
        seconds=deadline.elapsed,
        proof=proof if tester.probability_is_certain else Proof.STATISTICAL,
        **instance.get_scope(),
    )


def _estimate_importance(instance: ExplainedInstance, rows: Floats, deadline: Deadline) -> Floats:
    """Return how much fixing each feature lowers the margin of the other classes.

    It is measured with a random half of the other features fixed, as a Banzhaf value is.
    """
    classifier, point = instance.classifier, instance.point
    goal, importance = classifier.get_flip_goal(instance.predicted_class), np.zeros(len(point))
    rows = np.resize(rows, (_RANKING_ROWS, len(point)))
    mixed = np.where(np.random.default_rng(0).random(rows.shape) < 0.5, point, rows)
    step_deadline = deadline.limit_to(deadline.remaining_seconds / 4)
    with suppress(TimeLimitError):
        for start in range(0, len(point), 16):
            step_deadline.raise_if_expired()
            is_varied = (np.arange(start, len(point))[:16, None] == np.arange(len(point)))[:, None]
            points = np.array([np.where(is_varied, values, mixed) for values in (rows, point)])
            points = points.reshape(-1, len(point))
            if instance.constraints is not None:
                points = instance.constraints.recompute_derived(points)
            margins = goal.compute_margins(compute_scores(classifier, points)[0])
            free, fixed = margins.reshape(2, -1, _RANKING_ROWS)
            importance[start : start + 16] = (free - fixed).mean(axis=1)
    return importance


def _run_deletion_pass(tester: _ThresholdTester, fixed: Bools, order: Ints) -> bool:
    """Try to free each feature of `order`, in adaptive batches. Return whether `fixed` changed."""
    step, freed = len(order), False
    while len(order) and not tester.request.deadline.expired:
        batch = order[:step]
        fixed[batch] = False
        if tester.meets_threshold(fixed):
            order, step, freed = order[step:], 2 * step, True
        else:
            fixed[batch] = True
            order, step = order[int(len(batch) == 1) :], max(1, len(batch) // 2)
    return freed


class _ThresholdTester:
    """Union bound: test `i` errs with probability `delta / (i (i + 1))`."""

    def __init__(
        self,
        instance: ExplainedInstance,
        population: Population,
        deadline: Deadline,
        threshold: Fraction,
        delta: float,
        seed: int,
        solver: str | Solver,
    ) -> None:
        self._point, self._population, self._threshold = instance.point, population, threshold
        self._indifference_width, self._test_count = min(threshold, 1 - threshold) / 4, 0
        self.request = CountRequest(
            instance.classifier, instance.predicted_class, deadline, self._is_decided,
            float(self._indifference_width) / 3, delta, seed, solver, _EXACT_SECONDS_PER_TEST,
            threshold,
        )  # fmt: skip
        self.probability, self.probability_is_certain, self.all_certain = 1.0, True, True
        self.solvers: dict[str, None] = {}

    def meets_threshold(self, fixed: Bools) -> bool:
        """Return whether the lower bound on the class probability reaches the threshold."""
        self._test_count += 1
        request = replace(
            self.request,
            delta=self.request.delta / (self._test_count * (self._test_count + 1)),
            seed=self.request.seed << 20 | self._test_count,
        )
        population = self._population.fix_features(fixed, self._point)
        bounds, total, solvers, *_ = population.count_class(request)
        self.solvers |= dict.fromkeys(solvers)
        self.all_certain &= bounds.certain and self._is_decided(bounds, total)
        if passed := total > 0 and bounds.lower >= self._threshold * total:
            self.probability, self.probability_is_certain = bounds.lower / total, bounds.certain
        return passed

    def _is_decided(self, bounds: ModelCount, total: int) -> bool:
        is_narrow = bounds.upper - bounds.lower < self._indifference_width * total
        is_open = bounds.lower < self._threshold * total <= bounds.upper
        return not is_open or (is_narrow and not bounds.certain)
