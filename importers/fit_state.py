"""Reads the fitted state that scikit-learn estimators and transformers have in common."""

from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ..errors import InputError


def check_fitted(model: Any) -> None:
    try:
        check_is_fitted(model)
    except NotFittedError:
        raise InputError(f"this {type(model).__name__} is not fitted; call fit first") from None


def get_input_names(step: Any) -> tuple[str, ...] | None:
    """Return `feature_names_in_`. Other libraries store a list, and indices after an array."""
    names = getattr(step, "feature_names_in_", None)
    if names is None or not all(isinstance(name, str) for name in names):
        return None
    return tuple(map(str, names))
