"""Seeded pipelines over a small mixed table, one for each supported transformer."""

import random
import re
import warnings
from importlib import import_module
from importlib.util import find_spec
from itertools import product

import numpy as np
import pandas as pd
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import sufficit as sf
from helpers.reference_models import TIME_LIMIT, ReferenceModel, make_labels

VALUES = {"city": ["a", "b", "c"], "age": [*range(1, 8)], "size": [*range(2, 6)]}
NUMERIC = [1, 2]


def encode_cyclic(table):
    return np.column_stack([np.sin(table), np.cos(table)])


def on_columns(transformer, columns=NUMERIC):
    encoder = pre.OneHotEncoder(sparse_output=False)
    return make_column_transformer((encoder, [0]), (transformer, columns), remainder="passthrough")


def create_step(path, *args, **options):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(*args, **options)


def from_feature_engine(path, *args, **options):
    encoder = "feature_engine.encoding.OrdinalEncoder"
    return lambda: [
        create_step(f"feature_engine.{path}", *args, **options),
        *([] if "Encoder" in path and "Rare" not in path else [create_step(encoder)]),
    ]


def from_sklearn(make_transformer, columns=NUMERIC):
    return lambda: [on_columns(make_transformer(), columns)]


STEPS = {
    "log1p": from_sklearn(lambda: pre.FunctionTransformer(np.log1p)),
    "expression": from_sklearn(
        lambda: pre.FunctionTransformer(lambda x: 3 - np.clip(x, 2, 6) ** 2 / 4)
    ),
    "comparison": from_sklearn(lambda: pre.FunctionTransformer(lambda x: (x >= 4).astype(float))),
    "pandas methods": from_sklearn(
        lambda: pre.FunctionTransformer(lambda x: x.fillna(0).clip(upper=4))
    ),
    "modulo": from_sklearn(lambda: pre.FunctionTransformer(lambda x: x % 3)),
    "two outputs": from_sklearn(lambda: pre.FunctionTransformer(encode_cyclic), [1]),
    "text function": from_sklearn(
        lambda: pre.FunctionTransformer(lambda s: s.map({"a": 2, "b": 0, "c": 7}).to_frame()),
        "city",
    ),
    "yeo-johnson": from_sklearn(pre.PowerTransformer),
    "box-cox": from_sklearn(lambda: pre.PowerTransformer("box-cox")),
    "quantile": from_sklearn(lambda: pre.QuantileTransformer(n_quantiles=20)),
    "normal quantile": from_sklearn(
        lambda: pre.QuantileTransformer(n_quantiles=9, output_distribution="normal")
    ),
    "spline": from_sklearn(lambda: pre.SplineTransformer(3, 2, include_bias=False)),
    "periodic spline": from_sklearn(lambda: pre.SplineTransformer(4, extrapolation="periodic")),
}
if find_spec("category_encoders"):
    STEPS |= {
        f"category_encoders.{name}": lambda name=name: [
            create_step(f"category_encoders.{name}Encoder", cols=["city", "size"])
        ]
        for name in [
            "OneHot",
            "Ordinal",
            "Binary",
            "Count",
            "Target",
            "WOE",
            "CatBoost",
            "Sum",
            "Summary",
        ]
    }
if find_spec("feature_engine"):
    STEPS |= {
        f"feature_engine.{path}": from_feature_engine(path, **options)
        for path, options in {
            "encoding.OneHotEncoder": {"drop_last": True},
            "encoding.MeanEncoder": {},
            "encoding.RareLabelEncoder": {"tol": 0.3, "n_categories": 1, "max_n_categories": 1},
            "imputation.MeanMedianImputer": {},
            "imputation.AddMissingIndicator": {"missing_only": False},
            "discretisation.EqualWidthDiscretiser": {"bins": 3},
            "discretisation.DecisionTreeDiscretiser": {
                "param_grid": {"max_depth": [2]},
                "cv": 2,
                "regression": False,
            },
            "outliers.Winsorizer": {
                "capping_method": "quantiles",
                "tail": "both",
                "fold": 0.2,
                "add_indicators": True,
            },
            "transformation.LogCpTransformer": {},
            "transformation.BoxCoxTransformer": {},
            "transformation.ReciprocalTransformer": {},
            "creation.CyclicalFeatures": {"drop_original": True},
            "scaling.MeanNormalizationScaler": {},
            "selection.DropFeatures": {"features_to_drop": ["size"]},
            "wrappers.SklearnTransformerWrapper": {"transformer": pre.StandardScaler()},
        }.items()
    }
ESTIMATORS = {
    "forest": lambda seed: RandomForestClassifier(3, max_depth=4, random_state=seed),
    "linear": lambda seed: LogisticRegression(),
    "mlp": lambda seed: MLPClassifier((4,), solver="lbfgs", max_iter=15, random_state=seed),
}


def fit_transformer_model(step_name, estimator_name, seed):
    """Return a fitted Pipeline and its table, which has every combination of `VALUES`."""
    rows = list(product(*VALUES.values()))
    data = pd.DataFrame(rows, columns=list(VALUES))
    model = make_pipeline(*STEPS[step_name](), ESTIMATORS[estimator_name](seed))
    with warnings.catch_warnings(action="ignore"):
        return model.fit(data, make_labels(random.Random(seed), rows, 2)), data


def build_transformer_model(seed):
    """For the differential run, whose features are numbered: the Pipeline is fitted on an array."""
    rng, values = random.Random(seed), [[0, 1, 2], VALUES["age"], VALUES["size"]]
    names = [name for name in STEPS if not re.search("text|pandas|encoding|Drop", name)]
    name, rows = names[seed % len(names)], list(product(*values))
    steps = STEPS[name]()
    if name.startswith("category_encoders"):
        steps = [steps[0].set_params(cols=[0, 2], return_df=False)]
    elif name.startswith("feature_engine"):
        steps = [on_columns(steps[0])]
    model = make_pipeline(*steps, rng.choice(list(ESTIMATORS.values()))(seed))
    with warnings.catch_warnings(action="ignore"):
        model.fit(np.array(rows), make_labels(rng, rows, 2))
    explainer = sf.Explainer(model, np.array(rows), time_limit=TIME_LIMIT)
    return ReferenceModel(explainer, values, lambda rows: model.predict(np.array(rows)))
