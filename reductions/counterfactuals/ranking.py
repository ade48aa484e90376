"""Reason codes: features ranked by responsiveness, the share of their moves that succeed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from ...display.text import format_feature
from ...errors import TimeLimitError, UnsupportedError
from ...models.classifier import Classifier
from ...models.features import Name, get_changed_mask
from ...models.forest import Forest
from ...models.network import Network
from ...runtime.arrays import Floats, Ints
from ...runtime.clock import Deadline, clock
from ...solvers.contract import Proof
from ..context import ExplainedInstance, SolveContext
from ..results import Result, Status, join_truncated
from .breakpoints import MAX_POINTS, Path
from .minimum_change import Plausibility, validate_size
from .query import INLIER_LABEL, CounterfactualQuery

_MAX_ENUMERATED_MOVES = 600
_BISECTION_COST_FACTOR = 8
"""Breakpoints of a feature under constraints cost about this much more to find."""
_MAX_BATCH_VALUES = 2**22
_GAIN_DIGITS = 9
"""Gains that differ only by rounding tie, and keep the order of the columns."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Ranking(Result):
    """On a timeout, only the features that were scored by then are ranked."""

    row: Any = field(metadata={"hidden": True})
    label: Any
    features: tuple[Name, ...]
    scores: tuple[float, ...]
    """The share of each feature's allowed single moves that reach the target."""
    gains: tuple[float, ...]
    """The most by which each feature alone moves the model's score towards the target."""

    def __str__(self) -> str:
        if not self.features:
            return (
                "No feature has an allowed move."
                if self.status is Status.EXACT
                else "Undecided: no feature was scored."
            )
        parts = [
            f"{format_feature(n)} {s:.1%}" for n, s in zip(self.features, self.scores, strict=True)
        ]
        extent = "" if self.status is Status.EXACT else ", of the features scored in time"
        subject = f"Share of single moves that reach the target{self.domain_clause}{extent}"
        return f"{subject}: {join_truncated(parts, ', ')}"


def rank_features(
    context: SolveContext,
    instance: ExplainedInstance,
    query: CounterfactualQuery,
    plausibility: Plausibility | None,
    k: int,
) -> Ranking:
    k, space, status = validate_size(k), instance.classifier.space, Status.EXACT
    scorer = _MoveScorer(instance, query, plausibility, context.deadline)
    for feature in np.flatnonzero(query.question.variable_mask).tolist():
        try:
            if feature not in space.ignored:
                scorer.add_feature(feature)
        except TimeLimitError:
            status = Status.TIMEOUT
            if context.deadline.expired:
                break
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cannot rank {space.names[feature]!r} exactly, since {error}; limit it to "
                f"{MAX_POINTS:,} values with steps=, or freeze it"
            ) from None
    entries = scorer.list_entries()
    entries = sorted(entries, key=lambda e: (-e[0], -round(e[1], _GAIN_DIGITS)))[:k]
    return Ranking(
        status=status,
        row=instance.point,
        label=instance.label,
        features=tuple(space.names[entry[2]] for entry in entries),
        scores=tuple(entry[0] for entry in entries),
        gains=tuple(entry[1] for entry in entries),
        solver="direct",
        seconds=context.deadline.elapsed,
        proof=Proof.EXACT,
        **instance.get_scope(),
    )


class _Moves(NamedTuple):
    path: Path
    values: Floats
    weights: Floats
    """The count or length of the interval that each value represents."""


type _Scorer = Callable[[Floats, list[tuple[Path, slice]]], tuple[Floats, Floats]]
"""Maps points, and the slice of them that each path has, to scores and their errors."""


class _MoveScorer:
    """Splits a feature's moves into intervals of one outcome, and weighs each by its size."""

    def __init__(
        self,
        instance: ExplainedInstance,
        query: CounterfactualQuery,
        plausibility: Plausibility | None,
        deadline: Deadline,
    ) -> None:
        self._instance, self._query, self._deadline = instance, query, deadline
        self._models = [
            query.classifier,
            *([] if plausibility is None else [plausibility.detector]),
        ]
        self._scorers = list(map(self._create_scorer, self._models))
        scores = query.classifier.core.compute_scores(instance.point[None])[0]
        self._base_margin = float(query.question.goal.compute_margins(scores)[0])
        self._batch_size = max(1, _MAX_BATCH_VALUES // len(instance.point))
        self._pending: list[_Moves] = []
        self._results: dict[int, list[Floats]] = {}

    def add_feature(self, feature: int) -> None:
        """Queue a feature's moves. One evaluation serves many features, as each has few moves."""
        self._deadline.raise_if_expired()
        path = Path(self._query.question, feature)
        values, weights = self._list_moves(path)
        try:
            for start in range(0, len(values), self._batch_size):
                part = slice(start, start + self._batch_size)
                if sum(len(m.values) for m in self._pending) + len(values[part]) > self._batch_size:
                    self._evaluate_pending()
                    self._deadline.raise_if_expired()
                self._pending.append(_Moves(path, values[part], weights[part]))
        except TimeLimitError:
            self._results.pop(feature, None)
            raise

    def list_entries(self) -> list[tuple[float, float, int]]:
        """Return the responsiveness, largest gain and index of each feature that can move."""
        self._evaluate_pending()
        entries = []
        for feature, batches in self._results.items():
            weights, is_reached, margins = np.hstack(batches)
            if len(weights):
                weights = weights if weights.any() else np.ones(len(weights))
                successes, failures = weights @ is_reached, weights @ (1 - is_reached)
                gain = float(margins.max()) - self._base_margin
                entries.append((float(successes / (successes + failures)), gain, feature))
        return entries

    def _list_moves(self, path: Path) -> tuple[Floats, Floats]:
        """Return a value from each interval of moves, and the interval's count or length."""
        question, feature = path.question, path.feature
        low, high, anchor = (
            question.region.low[feature],
            question.region.high[feature],
            question.anchor[feature],
        )
        steps, cores = path.constraints.steps, [model.core for model in self._models]
        has_step = steps is not None and bool(steps.numerators[feature])
        if not has_step and not cores[0].cells.integral[feature] and low < high:
            if question.goal.nonlinear is not None and not isinstance(cores[0], Forest):
                raise UnsupportedError("the model's output is a nonlinear sum")
            cuts = path.find_breakpoints(cores, 0.0, self._deadline)
            values = np.column_stack([cuts[:-1], cuts[:-1] / 2 + cuts[1:] / 2]).ravel()
            weights = np.column_stack([np.zeros(len(cuts) - 1), np.diff(cuts)]).ravel()
            return np.r_[values, high], np.r_[weights, 0.0]
        numerator, denominator = (
            (steps.numerators[feature], steps.denominators[feature])
            if steps and has_step
            else (1.0, 1.0)
        )

        def to_values(indices: Floats) -> Floats:
            values = indices * numerator / denominator
            return (
                values.astype(f"f{steps.widths[feature]}").astype(float)
                if steps and has_step
                else values
            )

        # Each boundary gets single values around it, so that rounding cannot misplace it.
        first, last = (
            np.floor(low * denominator / numerator),
            np.ceil(high * denominator / numerator),
        )
        starts = np.zeros(0) if np.isnan(low) else None
        if last - first > _MAX_ENUMERATED_MOVES * _BISECTION_COST_FACTOR**path.is_coupled:
            try:
                cuts = path.find_breakpoints(cores, numerator / denominator, self._deadline)
            except UnsupportedError:
                if last - first > MAX_POINTS:
                    raise
            else:
                centers = np.floor(
                    np.r_[cuts, np.nan_to_num(anchor, nan=low)] * denominator / numerator
                )
                starts = np.unique(np.clip(centers[:, None] + np.arange(-1, 3), first, last))
                starts = self._expand_ties(path, starts, last, to_values)
        starts = np.arange(first, last + 1) if starts is None else starts
        values, weights = to_values(starts), np.diff(starts, append=last + 1)
        if question.region.missing[feature]:
            return np.r_[values, np.nan], np.r_[weights, 1.0]
        return values, weights

    def _expand_ties(
        self, path: Path, starts: Floats, last: float, to_values: Callable[[Floats], Floats]
    ) -> Floats:
        """Enumerate the intervals within a network's rounding tolerance of the boundary."""
        core, goal = self._models[0].core, path.question.goal
        if isinstance(core, Forest) or not goal.rounding_tolerance:
            return starts
        counts = np.diff(starts, append=last + 1)
        starts_of_runs, counts = starts[counts > 1], counts[counts > 1]
        scores = core.compute_scores(path.build_points(to_values(starts_of_runs + counts // 2)))[0]
        is_tie = np.abs(goal.compute_margins(scores)) <= goal.rounding_tolerance
        if counts[is_tie].sum() > MAX_POINTS:
            raise TimeLimitError("too many moves lie within the model's rounding error of a tie")
        runs = map(
            np.arange, starts_of_runs[is_tie], (starts_of_runs + counts)[is_tie], strict=True
        )
        return np.unique(np.concatenate([starts, *runs]))

    def _evaluate_pending(self) -> None:
        """Store three rows for the allowed moves of each feature: weight, success and margin."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        question, paths = self._query.question, [moves.path for moves in pending]
        points = np.vstack([moves.path.build_points(moves.values) for moves in pending])
        path_indices = np.repeat(np.arange(len(paths)), [len(moves.values) for moves in pending])
        is_allowed = np.concatenate([moves.path.get_valid_mask(moves.values) for moves in pending])
        if (constraints := question.constraints) is not None:
            region, derived = question.region, constraints.derived_features
            columns = points[:, derived]
            is_inside = (region.low[derived] <= columns) & (columns <= region.high[derived])
            is_inside |= region.missing[derived] & np.isnan(columns)
            is_inside |= ~get_changed_mask(columns, question.anchor[derived])
            is_allowed &= is_inside.all(axis=1) & constraints.contains(points)

        def get_allowed_parts() -> list[tuple[Path, slice]]:
            counts = np.bincount(path_indices[is_allowed], minlength=len(paths)).tolist()
            slices = starmap(slice, pairwise(accumulate(counts, initial=0)))
            return [(p, s) for p, s in zip(paths, slices, strict=True) if s.start < s.stop]

        if len(self._models) > 1 and is_allowed.any():
            classes = self._classify_points(1, points[is_allowed], get_allowed_parts())[0]
            is_allowed[is_allowed] = classes == self._models[1].get_class_index(INLIER_LABEL)
        if not (parts := get_allowed_parts()):
            return
        classes, scores = self._classify_points(0, points[is_allowed], parts)
        target, current = self._query.target, self._instance.predicted_class
        is_reached = classes != current if target is None else classes == target
        weights = np.concatenate([moves.weights for moves in pending])[is_allowed]
        rows = np.array([weights, is_reached, question.goal.compute_margins(scores)])
        for path, part in parts:
            self._results.setdefault(path.feature, []).append(rows[:, part])

    def _classify_points(
        self, model_index: int, points: Floats, parts: list[tuple[Path, slice]]
    ) -> tuple[Ints, Floats]:
        model = self._models[model_index]
        scores, error = self._scorers[model_index](points, parts)
        classes, margins = model.rule.decide(scores, error)
        if (is_tie := ~(margins > model.rounding_tolerance)).any():
            classes[is_tie] = model.classify(points[is_tie])
        return classes, scores

    def _create_scorer(self, model: Classifier) -> _Scorer:
        core, anchor = model.core, self._instance.point
        if isinstance(core, Network):
            on_columns = Network.from_layers(core.layers, np.zeros(core.n_columns, bool))
            base = core.encode_points(anchor[None])[0]
            return lambda points, parts: on_columns.compute_scores(
                np.vstack([path.encode_points(core, points[part], base) for path, part in parts])
            )
        if not isinstance(core, Forest):
            return lambda points, _: core.compute_scores(points)
        with clock.paused():  # importing Numba takes longer than the query
            from .forest_sweep import ForestSweep
        sweep = ForestSweep(core, anchor)

        def score_forest(points: Floats, parts: list[tuple[Path, slice]]) -> tuple[Floats, Floats]:
            pairs = [sweep.compute_scores(points[part], p.moving_features) for p, part in parts]
            scores, errors = zip(*(np.broadcast_arrays(*pair) for pair in pairs), strict=True)
            return np.vstack(scores), np.vstack(errors)

        return score_forest
