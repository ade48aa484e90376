"""Reads a skops file, trusting only an allow-list of types."""

import re
from typing import Any

import numpy as np
from skops import io

from ..errors import InputError

_TRUSTED_TYPES = re.compile(
    r"""numpy\.dtype | collections\.(OrderedDict|defaultdict) | functools\.partial
    | sklearn\.tree\._tree\.Tree
    | sklearn\.ensemble\._hist_gradient_boosting\.predictor\.TreePredictor
    | sklearn\.neural_network\._stochastic_optimizers\.(Adam|SGD)Optimizer
    | sklearn\.compose\._column_transformer\.make_column_selector
    | sklearn\.feature_selection\._univariate_selection\.(chi2|f_classif|f_regression)
    | sklearn\.feature_selection\._mutual_info\.mutual_info_(classif|regression)
    | sklearn\.metrics\._scorer\._(Passthrough)?Scorer
    | sklearn\.metrics\._(classification|ranking|regression)\.[a-z0-9_]+_(score|loss|error)
    | sklearn\.model_selection\._split\.\w*(KFold|Split)
    | sklearn\.calibration\._(CalibratedClassifier|SigmoidCalibration|TemperatureScaling)
    | sklearn\.metrics\._scorer\._CurveScorer
    | sklearn\.utils\._metadata_requests\.(Method)?MetadataRequest
    | sklearn\.utils\._bunch\.Bunch | sklearn\.utils\.validation\.check_array
    | xgboost\.(core\.Booster|sklearn\.XGB(RF)?(Classifier|Regressor))
    | lightgbm\.(basic\.Booster|sklearn\.LGBM(Classifier|Regressor))""",
    re.VERBOSE,
)
"""What ordinary fitted models hold beyond skops's own list. None of it runs foreign code."""


def read_skops(name: str, *, trust_all: bool) -> Any:
    untrusted_types = io.get_untrusted_types(file=name)
    if not trust_all and (
        unknown := [kind for kind in untrusted_types if not _TRUSTED_TYPES.fullmatch(kind)]
    ):
        raise InputError(
            f"{name} holds {', '.join(unknown[:8])}, which could run code; if you trust its "
            "source, pass --trust-pickle, or use load(path, trust_pickle=True) in Python"
        )
    model = io.load(name, trusted=untrusted_types)
    if not _has_valid_trees(model, 0, set()):
        raise InputError(
            f"{name} is damaged: a tree has a child or feature index out of range; save it again"
        )
    return model


def _has_valid_trees(value: Any, n_features: int, visited_ids: set[int]) -> bool:
    """skops leaves trees out of its list because `predict` follows their indices unchecked."""
    if id(value) in visited_ids:
        return True
    visited_ids.add(id(value))
    if type(value).__name__ == "Tree":
        nodes = value.__getstate__()["nodes"]
        inner = nodes["left_child"] != -1
        return _has_valid_indices(
            nodes, inner, ("left_child", "right_child", "feature"), n_features
        )
    if type(value).__name__ == "TreePredictor":
        nodes, inner = value.nodes, value.nodes["is_leaf"] == 0
        bitset_indices = nodes["bitset_idx"][inner & (nodes["is_categorical"] != 0)]
        has_valid_bitsets = bool((bitset_indices < len(value.raw_left_cat_bitsets)).all())
        return has_valid_bitsets and _has_valid_indices(
            nodes, inner, ("left", "right", "feature_idx"), n_features
        )
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.dtype == object else []
    elif not isinstance(value, list | tuple):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        declared_count = fields.get("n_features_in_", n_features)
        n_features = min(declared_count, n_features or declared_count)
        # Only an ensemble's width binds its members: a pipeline's steps each have their own.
        ensemble = {"tree_", "estimators_", "_predictors"} & fields.keys()
        return all(
            _has_valid_trees(v, n_features if ensemble else 0, visited_ids) for v in fields.values()
        )
    return all(_has_valid_trees(item, n_features, visited_ids) for item in value)


def _has_valid_indices(
    nodes: Any, inner: Any, fields: tuple[str, str, str], n_features: int
) -> bool:
    left, right, feature = (nodes[field][inner].astype(np.int64) for field in fields)
    is_acyclic = (np.minimum(left, right) > np.flatnonzero(inner)).all()
    is_in_range = (np.maximum(left, right) < len(nodes)).all()
    return bool(
        len(nodes)
        and is_acyclic
        and is_in_range
        and ((feature >= 0) & (feature < n_features)).all()
    )
