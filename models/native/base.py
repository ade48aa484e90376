"""Base classes of the models that take a vector of numbers."""

import os
from abc import ABC, abstractmethod
from typing import Any

from ...errors import InputError
from ...runtime.arrays import Exact, Floats
from ..classifier import Classifier
from ..exact import to_exact_array
from ..features import FeatureSpace
from .storage import write_model


class VectorModel(ABC):
    """A model over a vector of numbers, without feature names or domains."""

    n_features: int
    input_names: tuple[str, ...] = ()
    """A name for each feature, if the model's file has them. They need not be the user's."""

    @abstractmethod
    def lower(self, space: FeatureSpace) -> Classifier:
        """Return the neutral form over a space of `n_features` features."""

    def predict(self, x: Any) -> Any:
        """Return the class of one row, or a list with the class of each of several."""
        rows = to_exact_array(x, "the values of a row")
        if rows.ndim not in (1, 2) or rows.shape[-1] != self.n_features:
            raise InputError(
                f"the model takes {self.n_features} features, but the row has shape {rows.shape}"
            )
        return self._predict_rows(rows) if rows.ndim == 2 else self._predict_rows(rows[None])[0]

    @abstractmethod
    def _predict_rows(self, rows: Floats | Exact) -> list[Any]: ...


class NativeModel(VectorModel):
    """A model with exact rational semantics and a JSON file of its own."""

    @abstractmethod
    def serialize(self) -> dict[str, Any]:
        """Return the file's `type` and the constructor's arguments, as JSON values."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that `sufficit.load` reads back without loss."""
        write_model(self.serialize(), path)
