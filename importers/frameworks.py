"""Detects the framework of a model, without importing any that it does not use."""

from enum import Enum, auto
from typing import Any

from ..errors import UnsupportedError
from ..models.native.base import VectorModel
from .registry import get_class_key, get_package
from .tabular.schema import Schema


class Framework(Enum):
    VECTOR = auto()
    """A native model, or a network that has been imported already."""
    ONNX = auto()
    TORCH = auto()
    ESTIMATOR = auto()


def detect_framework(model: Any) -> Framework:
    if isinstance(model, VectorModel):
        return Framework.VECTOR
    packages = set(map(get_package, type(model).__mro__))
    if "onnx" in packages:
        from .onnx.model import is_pipeline

        return Framework.ESTIMATOR if is_pipeline(model) else Framework.ONNX
    if "torch" in packages:
        return Framework.TORCH
    from .estimators.registry import is_estimator

    if is_estimator(model):
        return Framework.ESTIMATOR
    raise UnsupportedError(
        f"cannot import a {type(model).__name__} ({get_class_key(type(model))}): a model is a "
        "Perceptron, MLP or DecisionDiagram, a fitted scikit-learn, XGBoost, LightGBM, CatBoost, "
        "EBM or statsmodels model, an ONNX or PyTorch network, or a path; sparse_explanation "
        "takes any function"
    )


def import_vector_model(model: Any, shape: int | tuple[int, ...] | None = None) -> Any:
    """Import an ONNX or PyTorch network, and return any other model as it is."""
    match detect_framework(model):
        case Framework.ONNX:
            from .onnx.model import import_onnx

            return import_onnx(model)
        case Framework.TORCH:
            from .torch.model import import_torch

            return import_torch(model, shape)
        case _:
            return model


def get_schema(model: Any) -> Schema:
    """Describe the inputs of a classifier or a regressor, whether or not it can be encoded."""
    if detect_framework(model) is Framework.ESTIMATOR:
        from .estimators.schema import get_estimator_schema

        return get_estimator_schema(model)
    model = import_vector_model(model)
    return Schema(model.n_features, optional_names=model.input_names)
