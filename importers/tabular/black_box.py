"""Wraps any model as a function from a batch of rows to numeric outputs."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ...errors import InputError, SufficitError
from ...runtime.arrays import Floats
from .values import get_fitted_names


class BlackBox:
    def __init__(self, model: Any, threshold: float | None = None) -> None:
        if isinstance(model, str | os.PathLike):
            from ..files import load

            model = load(model)
        self.model = model
        self.columns = get_fitted_names(model)
        """The column names at fit time, if the model stores them."""
        self.expects_array = self.columns is None and _has_feature_count(model)
        self.classes = getattr(model, "classes_", None) if hasattr(model, "predict_proba") else None
        self._call = (
            model.predict_proba if self.classes is not None else _get_predict_function(model)
        )
        if threshold is not None:
            if (
                isinstance(threshold, bool)
                or not isinstance(threshold, Real)
                or not 0 <= threshold <= 1
            ):
                raise InputError(f"threshold must be a probability from 0 to 1, not {threshold!r}")
            if self.classes is None or len(self.classes) != 2:
                raise InputError("threshold needs a classifier with predict_proba and two classes")
        self._threshold = threshold

    def find_explained_output(self, rows: Any, outputs: Floats) -> int:
        """Return the column of `outputs` for the class that the first of `rows` is assigned."""
        if self._threshold is not None:
            return int(outputs[0, 1] >= self._threshold)
        if self.classes is None or not hasattr(self.model, "predict"):
            return int(outputs[0].argmax())
        return list(self.classes).index(np.ravel(self.model.predict(rows[:1]))[0])

    def match_columns(self, available: Sequence[Any]) -> list[Any] | None:
        """Return `columns` as `available` spells them. Boosters store names as text, and LightGBM
        replaces spaces with underscores.
        """
        spelling = {str(label).replace(" ", "_"): label for label in available}
        spelling |= {str(label): label for label in available}
        return self.columns and [spelling.get(name, name) for name in self.columns]

    def __call__(self, rows: Any) -> Floats:
        """Return a column of outputs or, for a classifier, one of probabilities for each class."""
        try:
            result = self._call(rows)
        except SufficitError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"the model failed on a {type(rows).__name__} of shape {rows.shape}: "
                f"{type(error).__name__}: {error}"
            ) from error
        outputs = to_finite_array(result, "the model's outputs")
        width = 1 if self.classes is None else len(self.classes)
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        if outputs.shape != (len(rows), width):
            raise InputError(
                f"the model must return one number per row, but for {len(rows)} rows it returned "
                f"shape {np.shape(result)}; wrap it in a function that picks one output"
            )
        if np.abs(outputs).max() > 1e100:
            raise InputError("the model's outputs exceed 1e100 in magnitude; rescale them")
        return outputs


def to_finite_array(values: Any, description: str) -> Floats:
    """Convert `values` to finite floats, or raise an `InputError` that names `description`."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{description} must be an array of real numbers: {error}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{description} must be finite, but there is a NaN or an infinity")
    return array


def _get_predict_function(model: Any) -> Callable[[Any], Any]:
    if hasattr(model, "inplace_predict"):  # an XGBoost Booster's predict takes only a DMatrix
        return lambda rows: model.inplace_predict(rows)
    if callable(getattr(model, "scores", None)):
        return lambda rows: model.scores(rows)
    if callable(getattr(model, "predict", None)):
        return lambda rows: model.predict(rows)
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        # In training mode, dropout is random and the samples would alter batch statistics.
        model = copy.deepcopy(model).eval().requires_grad_(False)
        template = next(model.parameters(), torch.empty(0))
        return lambda rows: model(template.new_tensor(np.array(rows, float))).detach().cpu().numpy()
    if callable(model):
        return lambda rows: model(rows)
    raise InputError(f"a {type(model).__name__} has no predict method and cannot be called")


def _has_feature_count(model: Any) -> bool:
    """Return whether the model records its input width, as one fitted on an array does."""
    return any(hasattr(model, name) for name in ("n_features_in_", "n_features", "num_features"))
