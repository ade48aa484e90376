"""The values of each ordered column of `data`, from which distances are scaled."""

from typing import Any

import numpy as np

from ..models.features import FeatureSpace
from ..runtime.arrays import Floats
from .tabular.data import select_columns, to_table
from .tabular.table_space import TableSpace
from .tabular.values import is_missing, is_sparse_matrix


def select_model_columns(space: FeatureSpace, data: Any) -> Any:
    """Return the model's input columns of `data` as a DataFrame, under the space's names."""
    import pandas as pd

    names = space.column_names
    table = select_columns(to_table(data), names if space.has_names else None, len(names)).table
    frame = pd.DataFrame(table.toarray() if is_sparse_matrix(table) else table)
    return frame.set_axis(list(names), axis=1).infer_objects()


def read_sorted_columns(space: FeatureSpace, data: Any) -> list[Floats]:
    """Return each feature's values, or its codes if ordinal, without the missing ones.

    Categorical and ignored features get none.
    """
    frame, table_space, columns = (
        select_model_columns(space, data),
        TableSpace.from_space(space),
        [],
    )
    for feature, name in enumerate(space.names):
        values: Any = []
        if space.get_kind(feature) != "categorical" and feature not in space.ignored:
            values = frame[name].dropna()
            if feature in space.sentinels:
                values = values[values != space.sentinels[feature].value]
            if feature in space.labels:
                codes = {
                    v: table_space.get_code(feature, v)
                    for v in values.unique()
                    if not is_missing(v)
                }
                values = values.astype(object).map(codes).dropna()
        columns.append(np.sort(np.asarray(values, np.float64)))
    return columns
