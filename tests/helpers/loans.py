"""A small table of loans with a pipeline fitted on it."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


@cache
def make_loan_data():
    rng, n = np.random.default_rng(0), 60
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "net income": rng.uniform(900, 4000, n).round(2),
            "housing": rng.choice(["own", "rent", "NA", "None", "007"], n),
            "debt": rng.random(n).round(3),
        }
    )
    score = table["net income"] / 1000 - 3 * table.debt + (table.housing == "007") + table.age / 40
    return table, np.where(score > score.median(), "yes", "no")


def fit_pipeline(model, table, labels):
    text = [name for name in table if table[name].dtype.kind not in "ifb"]
    prepare = make_column_transformer((OneHotEncoder(), text), remainder=StandardScaler())
    return make_pipeline(prepare, model).fit(table, labels)


@cache
def fit_loan_model():
    return fit_pipeline(LogisticRegression(), *make_loan_data())
