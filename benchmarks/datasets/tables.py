"""Classification tables, and the pipelines fitted on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

from ...errors import InputError

TABLE_NAMES = ("german_credit", "adult", "kr_vs_kp", "mushroom", "tic_tac_toe", "house_votes")
"""Each is a CSV file whose last column holds one of two classes."""


@dataclass(frozen=True, eq=False)
class ClassificationTable:
    name: str
    inputs: pd.DataFrame
    numeric: list[Any]
    categorical: list[Any]
    labels: Any
    training_indices: Any
    test_indices: Any

    @classmethod
    def from_csv(cls, path: Path, seed: int) -> ClassificationTable:
        frame = pd.read_csv(path, keep_default_na=False)
        labels, classes = pd.factorize(frame.iloc[:, -1], sort=True)
        if len(classes) != 2:
            raise InputError(f"the last column of {path} must hold two classes")
        return cls._from_frame(path.stem, frame.iloc[:, :-1], labels, seed)

    @classmethod
    def generate(cls, seed: int) -> ClassificationTable:
        """Return 5,000 synthetic rows of 30 real and 10 categorical columns."""
        values, labels = make_classification(
            5000, 40, n_informative=15, n_redundant=5, flip_y=0.05, random_state=seed
        )
        inputs = pd.DataFrame(values.round(2)).add_prefix("x")
        for index, name in enumerate(inputs.columns[30:]):
            inputs[name] = pd.qcut(inputs[name], 3 + index, labels=False).map("c{}".format)
        return cls._from_frame("synthetic_40", inputs, labels, seed)

    @classmethod
    def _from_frame(
        cls, table_name: str, inputs: pd.DataFrame, labels: Any, seed: int
    ) -> ClassificationTable:
        split = train_test_split(range(len(inputs)), test_size=0.2, random_state=seed)
        numeric = [
            name for name, column in inputs.select_dtypes("number").items() if column.nunique() > 2
        ]
        others = [name for name in inputs if name not in numeric]
        return cls(table_name, inputs[numeric + others], numeric, others, labels, *split)

    def get_test_rows(self, count: int) -> Any:
        return self.inputs.iloc[self.test_indices[:count]]

    def fit_pipeline(self, estimator: Any, scaler: Any = None) -> Any:
        """Fit a pipeline. By default it encodes the columns as OCEAN does."""
        values = [sorted(self.inputs[name].unique()) for name in self.categorical]
        encoder = OneHotEncoder(categories=values, drop="if_binary", sparse_output=False)
        numbers = "numbers", scaler or MinMaxScaler((-0.5, 0.5)), self.numeric
        columns = ColumnTransformer([numbers, ("categories", encoder, self.categorical)])
        return self.fit_estimator(make_pipeline(columns, estimator))

    def fit_estimator(self, estimator: Any) -> Any:
        indices = self.training_indices
        return estimator.fit(self.inputs.iloc[indices], self.labels[indices])
