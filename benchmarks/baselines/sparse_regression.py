"""Baselines for sparse linear explanations: Gurobi, LIME and MAPLE."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

from ...reductions.sparse_regression.samples import LabelledSamples
from ...runtime.arrays import Floats
from ..datasets.regression import SAMPLES

type Surrogate = Callable[[Floats], Floats]

GUROBI_MAX_FEATURES = 100
"""Its free licence takes 200 variables in a quadratic model."""


@cache
def get_gurobi_environment() -> Any:
    import gurobipy

    return gurobipy.Env(params={"OutputFlag": 0})


def fit_gurobi(samples: LabelledSamples, k: int, seconds: float) -> tuple[Floats | None, bool]:
    """Solve the MIQP on the Gram matrix; return the weights and whether they are optimal."""
    import gurobipy

    z, y = samples.z, samples.y
    with gurobipy.Model(env=get_gurobi_environment()) as model:
        model.Params.TimeLimit = seconds
        w = model.addMVar(z.shape[1], lb=-1, ub=1)
        s = model.addMVar(z.shape[1], vtype="B")
        model.addConstr(w <= s)
        model.addConstr(w >= -s)
        model.addConstr(s.sum() <= k)
        model.addConstr(samples.x @ w == samples.fx)
        model.setObjective(w @ (z.T @ z / len(y)) @ w - 2 * (y @ z / len(y)) @ w + y @ y / len(y))
        model.optimize()
        return (np.asarray(w.X) if model.SolCount else None), model.Status == gurobipy.GRB.OPTIMAL


def make_lime_explainer(rows: Floats, categorical: Sequence[int], seed: int) -> Any:
    from lime.lime_tabular import LimeTabularExplainer

    return LimeTabularExplainer(
        rows, mode="regression", categorical_features=list(categorical), random_state=seed
    )


def fit_lime(explainer: Any, model: Surrogate, x: Floats, k: int) -> Surrogate:
    """Return LIME's linear model, with its intercept, as a function of rows."""
    result = explainer.explain_instance(x, model, num_features=k, num_samples=SAMPLES)
    features, weights = map(list, zip(*result.local_exp[1], strict=True))
    binned = explainer.discretizer.discretize

    def surrogate(rows: Floats) -> Floats:
        return np.asarray((binned(rows) == binned(x))[:, features] @ weights + result.intercept[1])

    return surrogate


def fit_maple(samples: LabelledSamples, k: int) -> Surrogate:
    """MAPLE (Plumb, Molitor and Talwalkar, 2018) on our samples, held to its `k` best features.

    A forest weighs each sample by the leaves that it shares with x, and ranks the features by the
    impurity that they remove at the roots. A weighted linear model on those is the explanation.
    """
    sample_weights, ranking = _compute_supervised_neighbourhood(samples)
    kept = ranking[:k]
    local = Ridge(alpha=1e-4).fit(samples.z[:, kept], samples.y, sample_weight=sample_weights)
    return lambda rows: np.asarray(local.predict(rows[:, kept]))


@lru_cache(maxsize=1)
def _compute_supervised_neighbourhood(samples: LabelledSamples) -> tuple[Floats, Any]:
    forest = RandomForestRegressor(200, max_features=0.5, min_samples_leaf=10, random_state=0)
    forest.fit(samples.z, samples.y)
    shared = forest.apply(samples.z) == forest.apply(samples.x[None])
    scores = np.zeros(len(samples.x))
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        if tree.node_count > 1:
            mass = tree.impurity * tree.weighted_n_node_samples
            children = mass[tree.children_left[0]] + mass[tree.children_right[0]]
            scores[tree.feature[0]] += mass[0] - children
    # Few features ever reach a root, so importance in the whole forest orders the rest.
    ranking = np.lexsort((-forest.feature_importances_, -scores))
    return (shared / shared.sum(axis=0)).mean(axis=1), ranking
