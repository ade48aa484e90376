"""A synthetic credit table of 44 columns, with one-hot groups and a ratio."""

from typing import Any

import numpy as np
import pandas as pd

_CATEGORIES = {
    "housing": ["free", "mortgage", "own", "rent"],
    "purpose": ["business", "car", "education", "furniture", "holiday", "repairs"],
    "region": ["centre", "east", "north", "south", "west"],
    "sector": ["farming", "industry", "public", "retail", "services"],
}
_BUREAU_COLUMN_COUNT = 12


def make_credit_table(row_count: int, seed: int) -> tuple[pd.DataFrame, Any]:
    """Return 24 numeric and 4 categorical columns, and whether each application is accepted."""
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 76, row_count)
    income = rng.lognormal(10.6, 0.45, row_count).round(-2).astype(int)
    value = rng.lognormal(12.2, 0.35, row_count).round(-3).astype(int)
    loan = (value * rng.uniform(0.3, 1, row_count)).round(-3).astype(int)
    credit_lines = rng.poisson(5, row_count)
    credit_limit = rng.lognormal(9.2, 0.6, row_count).round(-2).astype(int)
    table = pd.DataFrame(
        {
            "age": age,
            "years_employed": ((age - 16) * rng.beta(1.5, 3, row_count)).astype(int),
            "income": income,
            "savings": rng.lognormal(8.8, 1, row_count).round(-2).astype(int),
            "debt": (income * rng.beta(2, 5, row_count)).round(-2).astype(int),
            "loan": loan,
            "value": value,
            "ltv": loan / value,
            "credit_lines": credit_lines,
            "late_accounts": rng.binomial(credit_lines, 0.15),
            "credit_limit": credit_limit,
            "balance": (credit_limit * rng.beta(2, 3, row_count) // 100 * 100).astype(int),
        }
        | {f"bureau{i}": rng.integers(0, 100, row_count) for i in range(_BUREAU_COLUMN_COUNT)}
        | {name: rng.choice(labels, row_count) for name, labels in _CATEGORIES.items()}
    )
    encoded = pd.get_dummies(table, dtype=int)
    standardized = (encoded - encoded.mean()) / encoded.std()
    weights: Any = pd.Series(rng.normal(0, 0.15, encoded.shape[1]), encoded.columns)
    weights[["income", "savings", "years_employed"]] = [0.9, 0.5, 0.4]
    weights[["ltv", "debt", "late_accounts", "balance"]] = [-0.9, -0.7, -0.6, -0.4]
    score = standardized @ weights - 0.4 * standardized["ltv"] * standardized["debt"]
    return table, (score + rng.logistic(0, 0.4, row_count) > 0).to_numpy(int)
