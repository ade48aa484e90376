"""The ±1 features around one row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...display.text import format_feature
from ...errors import InputError
from ...importers.tabular.black_box import BlackBox, to_finite_array
from ...importers.tabular.row_formats import RowLayout, unpack_row
from ...models.features import Name
from ...runtime.arrays import Bools, Floats, Ints
from .samples import check_feature_count


class LocalFeatures(NamedTuple):
    names: Sequence[Name]
    texts: Sequence[str]
    """The condition that the row meets, for each feature."""
    signs: Floats
    """Each feature's value at the row."""
    varying_indices: Ints
    """The features that samples may flip."""
    build_rows: Callable[[Bools, np.random.Generator], Any]
    """Builds the model's input from a flip mask over `varying_indices`."""


def format_conditions(names: Sequence[Name], values: Floats) -> list[str]:
    pairs = zip(names, values.tolist(), strict=True)
    return [f"{format_feature(name)} = {value:+g}" for name, value in pairs]


def localize_signs(x: Any, model: BlackBox) -> LocalFeatures:
    """Return the features of a row whose values are already -1 and +1."""
    labels = model.columns or (list(x.keys()) if hasattr(x, "keys") else None)
    if labels is not None:
        x = unpack_row(RowLayout(labels, {len(labels): range(len(labels))}), x).values
    signs = to_finite_array(x, "without data, the values of x")
    signs = signs[0] if signs.ndim == 2 and len(signs) == 1 else signs
    if signs.ndim != 1 or not len(signs) or np.any(np.abs(signs) != 1):
        raise InputError("without data, x must be one row of -1 and +1; pass data= to bin a table")
    check_feature_count(len(signs))
    names: Sequence[Name] = labels or range(len(signs))

    def build_rows(flips: Bools, _: np.random.Generator) -> Any:
        points = np.where(flips, -signs, signs)
        if model.columns is None:
            return points
        import pandas as pd

        return pd.DataFrame(points, columns=model.columns)

    texts = format_conditions(names, signs)
    return LocalFeatures(names, texts, signs, np.arange(len(signs)), build_rows)
