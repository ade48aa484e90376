"""`CalibratedClassifierCV`: Platt scaling, isotonic regression and temperature scaling."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn import calibration

from ...models.link import AffineStage, IncreasingStage, Link, get_eps, make_affine, make_sigmoid
from ...models.response import Response
from ...runtime.arrays import Floats
from ..estimators.adapter import (
    DECISION,
    PROBABILITY,
    EstimatorAdapter,
    Lowering,
    Preprocessing,
    ScoreModel,
)
from ..estimators.registry import create_adapter
from ..estimators.weighted_sum import WeightedSum
from ..tabular.table_space import TableSpace

# Newer releases prefer probabilities, and calibrate their logits.
_METHODS = getattr(calibration, "_CLASSIFIER_RESPONSE_METHODS", (DECISION, PROBABILITY))
_CALIBRATES_LOGITS = hasattr(calibration, "_ensure_logits")


class CalibrationAdapter(EstimatorAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._folds = model.calibrated_classifiers_
        self.members = [create_adapter(fold.estimator) for fold in self._folds]

    def check_supported(self) -> None:
        is_single_temperature = len(self._folds) == 1 and self._folds[0].method == "temperature"
        if len(self.classes) > 2 and not is_single_temperature:
            raise self.make_unsupported_error(
                "with more than two classes", "use method='temperature' with ensemble=False"
            )

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        lowerings = [member.lower(preprocessing) for member in self.members]
        return partial(self._build_calibrated_model, lowerings, WeightedSum(self.name))

    def _build_calibrated_model(
        self, lowerings: list[Lowering], weighted_sum: WeightedSum, space: TableSpace
    ) -> ScoreModel:
        models = [lowering(space) for lowering in lowerings]
        if len(self.classes) > 2:
            # A temperature keeps the largest score, unless rounding merges it with another.
            (model,), beta = models, float(self._folds[0].calibrators[0].beta_)
            error = 64 * get_eps(model.dtype) * max(1, 1 / beta) / (model.probability_scale or 1)
            magnitude = np.abs(model.core.bound_scores(space.domain)).max() + 1
            tolerance = model.rounding_tolerance + error * float(magnitude)
            return replace(model, rounding_tolerance=tolerance, probability_scale=None)
        responses = list(map(_calibrate_fold, self._folds, self.members, models, strict=True))
        model, response = models[0], responses[0]
        if len(models) > 1:
            weights = np.full(len(models), 1 / len(models))
            model, response = weighted_sum.add_responses(models, responses, weights)
        model = replace(model, responses={PROBABILITY: response})
        return model.with_cutoff(response, 0.5, strict=True)


def _calibrate_fold(fold: Any, member: EstimatorAdapter, model: ScoreModel) -> Response:
    method, response = member.get_response(model, _METHODS)
    calibrator, dtype, eps = fold.calibrators[0], model.dtype, get_eps(model.dtype)
    if fold.method == "isotonic":
        return response.compose(_read_isotonic_link(calibrator))
    if method == PROBABILITY and _CALIBRATES_LOGITS:
        # The clipping threshold is the eps of the probabilities, which may be wider than `dtype`.
        response = response.compose(_ClippedLogit(eps))
    elif method == PROBABILITY and fold.method == "temperature":
        response = response.compose(IncreasingStage(_compute_smoothed_logit, 8 * eps, 64 * eps))
    if fold.method == "temperature":
        scale = calibrator.beta_ * (1 if method == PROBABILITY else 2)
        return response.compose(make_affine(scale, 0.0, dtype), make_sigmoid(dtype))
    return response.compose(make_affine(-calibrator.a_, -calibrator.b_, dtype), make_sigmoid(dtype))


def _compute_smoothed_logit(probabilities: Floats) -> Floats:
    probabilities = np.clip(probabilities, 0, 1)
    return np.log(probabilities + 1e-12) - np.log(1 - probabilities + 1e-12)


@dataclass(frozen=True, eq=False)
class _ClippedLogit:
    """`logit(clip(p, e, 1 - e))`, for any `e` from the eps of float64 up to `eps`."""

    eps: float
    increasing = True

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        least = get_eps(np.float64)
        low, high = np.clip(low, least, 1 - self.eps), np.clip(high, self.eps, 1 - least)
        return IncreasingStage(logit, 8 * self.eps, 8 * self.eps).bound(low, high)


def _read_isotonic_link(calibrator: Any) -> Link:
    knots, values = calibrator.X_thresholds_, calibrator.y_thresholds_
    if knots.dtype == np.float64:
        return Link((_Interpolation(knots, values),))
    function, eps = partial(np.interp, xp=knots, fp=values), get_eps(knots.dtype)
    return Link(
        (AffineStage(relative_error=eps), IncreasingStage(function, 0.0, 8 * eps, 0.0, 1.0))
    )


@dataclass(frozen=True, eq=False)
class _Interpolation:
    """`np.interp` on non-decreasing values, without an error term.

    It is exact on the plateaus, which often equal the threshold. Rounding can make it overshoot
    just before a knot, so the bounds use its running extremes.
    """

    knots: Floats
    values: Floats
    increasing = True

    def bound(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        knots, values = self.knots, self.values
        peaks = np.maximum.accumulate(np.interp(np.nextafter(knots, -np.inf), knots, values))
        next_knot = np.minimum(np.searchsorted(knots, low), len(knots) - 1)
        last_knot = np.maximum(np.searchsorted(knots, high, side="right") - 1, 0)
        return (
            np.minimum(np.interp(low, knots, values), values[next_knot]),
            np.maximum(np.interp(high, knots, values), peaks[last_knot]),
        )
