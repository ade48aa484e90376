"""`TransformedTargetRegressor`, whose inverse transform becomes part of the link."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special
from sklearn import preprocessing as scalers
from sklearn.pipeline import Pipeline

from ...models.link import (
    IDENTITY,
    AffineStage,
    IncreasingStage,
    Link,
    get_eps,
    make_affine,
    make_exp,
    make_sigmoid,
)
from ...runtime.arrays import Floats
from ..estimators.adapter import PREDICTION, EstimatorAdapter, Lowering, Preprocessing, ScoreModel
from ..estimators.registry import create_adapter
from ..tabular.table_space import TableSpace

_INCREASING = np.expm1, np.exp2, special.exp10, np.sinh, np.arcsinh, np.cbrt, np.tanh
_LINEAR_SCALERS = (
    scalers.StandardScaler, scalers.RobustScaler, scalers.MinMaxScaler, scalers.MaxAbsScaler
)  # fmt: skip


class TransformedTargetAdapter(EstimatorAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.members = [create_adapter(model.regressor_)]

    def check_supported(self) -> None:
        self._read_link(self.model.transformer_, np.float64)

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return partial(self._append_link, self.members[0].lower(preprocessing))

    def _append_link(self, lowering: Lowering, space: TableSpace) -> ScoreModel:
        inner = lowering(space)
        response = self.members[0].get_response(inner, [PREDICTION])[1]
        link = self._read_link(self.model.transformer_, inner.dtype)
        return replace(inner, responses={PREDICTION: response.compose(link)})

    def _read_link(self, transformer: Any, dtype: Any) -> Link:
        cls, eps = type(transformer), get_eps(dtype)
        description = cls.__name__
        if cls is Pipeline:
            return IDENTITY.compose(
                *(self._read_link(s, dtype) for _, s in transformer.steps[::-1])
            )
        if cls in _LINEAR_SCALERS:
            shift, distant = transformer.inverse_transform(np.array([[0.0], [2.0**200]]))[:, 0]
            return make_affine(distant / 2.0**200, shift, dtype)
        if cls is scalers.PowerTransformer:
            unscaled = (
                self._read_link(transformer._scaler, dtype) if transformer.standardize else IDENTITY
            )
            exponent = float(transformer.lambdas_[0])
            # Rounding `exponent * x + 1` perturbs `x` by about `eps / exponent`.
            distances = [abs(exponent), abs(2 - exponent)]
            absolute_error = 8 * eps / min(d for d in [*distances, 1.0] if d > np.spacing(1.0))
            function = partial(_invert_power, exponent, transformer.method == "box-cox")
            return unscaled.compose(
                AffineStage(relative_error=8 * eps, absolute_error=absolute_error),
                IncreasingStage(function, 512 * eps, 8 * eps, is_partial=True),
            )
        if cls is scalers.QuantileTransformer:
            quantiles = transformer.quantiles_[:, 0]
            function = partial(np.interp, xp=transformer.references_, fp=quantiles)
            is_normal = transformer.output_distribution == "normal"
            # It maps references within 1e-7 of either end to that end's quantile.
            return Link((IncreasingStage(special.ndtr),) if is_normal else ()).compose(
                AffineStage(absolute_error=8 * eps + 1e-7),
                IncreasingStage(
                    function, 8 * eps, 8 * eps * float(np.diff(quantiles).max(initial=0))
                ),
            )
        if cls is scalers.FunctionTransformer and not transformer.inv_kw_args:
            function = transformer.inverse_func
            links: dict[Any, Link] = {
                None: IDENTITY,
                np.exp: make_exp(dtype),
                special.expit: make_sigmoid(dtype),
            }
            links |= {
                f: Link((IncreasingStage(f, 8 * eps, float(np.finfo(dtype).tiny)),))
                for f in _INCREASING
            }
            if function in links:
                return links[function]
            description = f"inverse_func={getattr(function, '__name__', function)}"
        raise self.make_unsupported_error(
            f"with {description}",
            "use a scaler, PowerTransformer, QuantileTransformer, or an increasing ufunc such as "
            "np.exp or np.expm1 as inverse_func",
        )


def _invert_power(exponent: float, is_box_cox: bool, scores: Floats) -> Floats:
    """Return an infinity of the score's sign where the transformer returns NaN."""
    if is_box_cox:
        values = special.inv_boxcox(scores, exponent)
    else:
        positive = special.inv_boxcox1p(scores, exponent)
        values = np.where(scores >= 0, positive, -special.inv_boxcox1p(-scores, 2 - exponent))
    return np.where(np.isnan(values), np.copysign(np.inf, scores), values)
