"""Opens a model file of any supported format."""

import codecs
import json
import os
import re
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import InputError, SufficitError, UnsupportedError
from ..models.native.loading import deserialize_model, read_json

_PICKLE_SUFFIXES = {".pkl", ".pickle", ".joblib", ".sav"}
_PICKLE_SIGNATURES = (
    b"\x80",
    b"\x78",
    b"\x1f\x8b",
    b"BZh",
    b"\xfd7zXZ",
    b"\x5d\x00",
    b"\x04\x22\x4d",
)
"""A pickle, and each way in which joblib compresses one."""
_UBJSON_SIGNATURES = b"{L", b"{i", b"{U", b"{#"
_LIGHTGBM_PARAMETERS = re.compile(r"(\s*\[\w+: .*\]\n)*+\s*end of parameters\s*")


def load(path: str | os.PathLike[str], *, trust_pickle: bool = False) -> Any:
    """Read a model: our JSON, ONNX, skops, or a file of XGBoost, LightGBM or CatBoost.

    Loading a pickle or joblib file, or a skops file with unknown types, runs the code in it. So
    those need `trust_pickle=True`.
    """
    name = os.fspath(path)
    if name.lower().endswith((".onnx", ".onnx.gz")):
        from .onnx.model import load_onnx

        return load_onnx(path)
    try:
        with Path(name).open("rb") as file:
            header = file.read(16)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    try:
        with redirect_stdout(sys.stderr):  # LightGBM prints warnings about older files
            return _read_model(name, header, trust_pickle)
    except SufficitError, MemoryError:
        raise
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{name} needs the package {error.name}; install it") from error
    except Exception as error:  # each library has its own ways to fail on a damaged file
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        raise InputError(
            f"{name} is damaged, or from another version of its library ({cause}); save it again"
        ) from error


def _read_model(name: str, header: bytes, trust_pickle: bool) -> Any:
    suffix = Path(name).suffix.lower()
    if header.startswith(b"PK") and suffix not in (".pt", ".pth", ".xlsx"):
        from .skops_file import read_skops

        return read_skops(name, trust_all=trust_pickle)
    if header.startswith(b"CBM1"):
        return _read_catboost(Path(name).read_bytes(), "cbm")
    if header.removeprefix(codecs.BOM_UTF8).startswith((b"tree\n", b"tree\r")):
        return _read_lightgbm(name)
    if header.startswith(_UBJSON_SIGNATURES):
        return _read_xgboost(Path(name).read_bytes())
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or suffix == ".json":
        document = read_json(name)
        if isinstance(document, dict) and "learner" in document:
            return _read_xgboost(_read_as_utf8(name))
        if isinstance(document, dict) and "features_info" in document:
            return _read_catboost(_read_as_utf8(name), "json")
        if isinstance(document, dict) and "tree_info" in document:
            raise InputError(f"{name} is from LightGBM's dump_model; use its save_model instead")
        return deserialize_model(document, name)
    is_table = suffix in (".csv", ".tsv")
    if suffix in _PICKLE_SUFFIXES or (header.startswith(_PICKLE_SIGNATURES) and not is_table):
        if not trust_pickle:
            raise InputError(
                f"{name} is a pickle, and loading one runs its code; if you trust its source, "
                "pass --trust-pickle, or use load(path, trust_pickle=True) in Python"
            )
        return import_module("joblib").load(name)
    raise InputError(
        f"{name} is damaged or not a model file; use sufficit's JSON, .onnx, skops, joblib, or "
        "save_model of XGBoost, LightGBM or CatBoost"
    )


def _read_lightgbm(name: str) -> Any:
    text = Path(name).read_text(encoding="utf-8-sig")
    # LightGBM trusts the header's sizes and the parameters' syntax, and crashes if they are wrong.
    _, has_trees, trailer = text.partition("\nend of trees")
    if not (has_trees and _is_complete_trailer(trailer, is_version_2="\nversion=v2\n" in text)):
        raise InputError(f"{name} is a truncated or damaged LightGBM model; save it again")
    lines = (line for line in text.split("\n") if not line.startswith("tree_sizes="))
    return import_module("lightgbm").Booster(model_str="\n".join(lines))


def _is_complete_trailer(trailer: str, *, is_version_2: bool) -> bool:
    """Check what follows the trees. Only Python writes categories; version 2 may lack both."""
    rest, has_categories, _ = trailer.partition("\npandas_categorical:")
    _, has_parameters, parameters = rest.partition("\nparameters:")
    if has_parameters:
        return bool(_LIGHTGBM_PARAMETERS.fullmatch(parameters))
    return bool(has_categories) or is_version_2


def _read_xgboost(content: bytes) -> Any:
    xgboost = import_module("xgboost")
    booster = xgboost.Booster(model_file=bytearray(content))
    # An estimator stops at its best iteration and a Booster does not, so restore what was saved.
    saved_by = booster.attr("scikit_learn") or ""
    if "classifier" not in saved_by and "regressor" not in saved_by:
        return booster
    model = xgboost.XGBClassifier() if "classifier" in saved_by else xgboost.XGBRegressor()
    model.load_model(bytearray(content))
    return model


def _read_catboost(content: bytes, file_format: str) -> Any:
    catboost = import_module("catboost")
    with TemporaryDirectory() as directory:
        (path := Path(directory, "model")).write_bytes(content)
        model = catboost.CatBoost().load_model(str(path), format=file_format)
    # The file does not record the estimator's class, which decides what `predict` returns.
    loss = model.get_all_params().get("loss_function", "RMSE")
    is_classifier = len(model.classes_) > 0 or loss == "CrossEntropy"
    return (catboost.to_classifier if is_classifier else catboost.to_regressor)(model)


def _read_as_utf8(name: str) -> bytes:
    """The libraries' JSON parsers take neither a byte-order mark nor leading white space."""
    content = Path(name).read_bytes()
    return content.decode(json.detect_encoding(content)).lstrip().encode()
