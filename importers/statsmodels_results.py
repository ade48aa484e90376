"""The fitted results of statsmodels' Logit, Probit, GLM, Poisson and least-squares models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr
from sklearn.preprocessing import FunctionTransformer

from ..models.classifier import Core
from ..models.features import FeatureSpace, Name
from ..models.link import IDENTITY, IncreasingStage, Link, get_eps, make_exp, make_sigmoid
from ..models.network import Layer
from ..runtime.arrays import Floats, Ints
from .estimators.adapter import PREDICTION, PROBABILITY, Lowering, Preprocessing, ScoreModel
from .estimators.network_lowering import NetworkAdapter, make_layer
from .registry import get_package
from .tabular.columns import Column
from .tabular.knowledge import Categories
from .tabular.values import get_distinct, get_float_dtype
from .transformers.tracer import ColumnTracer

_MODEL_LINKS = {
    "Logit": "Logit", "Probit": "Probit", "Poisson": "Log",
    "OLS": "Identity", "WLS": "Identity", "GLS": "Identity",
}  # fmt: skip
_VARIABLE = r"""(?:Q\(['"](?P<quoted>[^'"]+)['"]\)|(?P<name>\w+))"""
_TERM = re.compile(
    rf"(?:(?:np\.(?P<function>\w+)|C)\()?{_VARIABLE}(?:,[^\[]*)?\)?(?P<level>\[(?:(?!\]:).)*\])?"
)
"""The name of a design column that depends on one variable, such as `C(grade)[T.2]`."""


def _invert_cloglog(scores: Floats) -> Floats:
    return -np.expm1(-np.exp(scores))


def _make_links(dtype: Any) -> dict[str, Link]:
    error = 16 * get_eps(dtype)
    return {
        "Identity": IDENTITY,
        "Log": make_exp(dtype),
        "Logit": make_sigmoid(dtype),
        "Probit": Link((IncreasingStage(ndtr, 0.0, error, 0.0, 1.0),)),
        "CLogLog": Link((IncreasingStage(_invert_cloglog, 0.0, error, 0.0, 1.0),)),
    }


class StatsmodelsAdapter(NetworkAdapter):
    """A binomial model has the classes 0 and 1, and predicts 1 above a probability of 0.5."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        inner = model.model
        self.name, self._terms = type(inner).__name__, list(inner.exog_names or ())
        family = inner.family if self.name == "GLM" else None
        self._link = type(family.link).__name__ if family else _MODEL_LINKS.get(self.name)
        self._is_binomial = self.name in ("Logit", "Probit") or type(family).__name__ == "Binomial"
        self._has_formula = hasattr(inner, "formula")
        self._intercept = "Intercept" if self._has_formula else "const"
        self._is_named = self._has_formula or hasattr(model.params, "index")
        self._adds_intercept = self._is_named and self._intercept in self._terms

    def check_supported(self) -> None:
        if (
            self._link not in _make_links(np.float64)
            or get_package(type(self.model.model)) != "statsmodels"
        ):
            option = f"with the link {self._link}" if self.name == "GLM" else "from statsmodels"
            raise self.make_unsupported_error(
                option,
                "use Logit, Probit, Poisson, OLS, or a GLM with an identity, log, logit, "
                "probit or cloglog link",
            )
        for term, match in self._matches.items():
            function = match and match["function"]
            if not match or (function and not isinstance(getattr(np, function, None), np.ufunc)):
                option = f"with the formula term {term!r}"
                raise self.make_unsupported_error(option, "add it to the table as a column")

    @cached_property
    def _matches(self) -> dict[str, re.Match[str] | None]:
        terms = [term for term in self._terms if term != self._intercept]
        return {term: _TERM.fullmatch(term) for term in terms} if self._has_formula else {}

    @cached_property
    def _input_names(self) -> list[str]:
        if self._has_formula:
            names = [m["quoted"] or m["name"] for m in self._matches.values() if m]
            frame = getattr(self.model.model.data, "frame", None)
            in_order = [name for name in (() if frame is None else frame) if name in names]
            return list(dict.fromkeys([*in_order, *names]))
        return [t for t in self._terms if not (self._adds_intercept and t == self._intercept)]

    @cached_property
    def classes(self) -> tuple[Any, ...]:
        return (0, 1) if self._is_binomial else ()

    @property
    def n_features(self) -> int:
        return len(self._input_names)

    def get_feature_names(self, available_names: Sequence[Name]) -> Sequence[Name] | None:
        spelling = {str(name): name for name in available_names}
        return tuple(spelling.get(n, n) for n in self._input_names) if self._is_named else None

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        super().trace_inputs(_Design(self).trace(columns, None, tracer)[0], tracer)

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return super().lower(preprocessing.append(_Design(self)))

    @cached_property
    def _is_intercept(self) -> Any:
        return np.array([self._adds_intercept and term == self._intercept for term in self._terms])

    def read_layers(self) -> list[Layer]:
        weights = np.asarray(self.model.params, np.float64)
        return [make_layer(weights[~self._is_intercept, None], weights[self._is_intercept].sum())]

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, np.asarray(self.model.params).dtype)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        link = _make_links(dtype)[str(self._link)]
        return {PREDICTION: link} | ({PROBABILITY: link} if self.classes else {})

    def make_score_model(
        self, space: FeatureSpace, core: Core, tolerance: float, dtype: Any
    ) -> ScoreModel:
        model = super().make_score_model(space, core, tolerance, dtype)
        return (
            model.with_cutoff(model.responses[PROBABILITY], 0.5, strict=True)
            if self.classes
            else model
        )

    def call_method(self, model: Any, method: str, table: Any) -> Any:
        if not self._has_formula:
            table = np.asarray(table, np.float64)
            table = np.insert(table, np.flatnonzero(self._is_intercept), 1.0, axis=1)
        outputs = np.asarray(model.predict(table))
        if np.isnan(outputs).any():
            raise ValueError("the prediction is NaN")
        return outputs

    def predict(self, model: Any, table: Any) -> Ints:
        return np.asarray(self.compute_response(model, PROBABILITY, table) > 0.5, np.int64)


@dataclass(frozen=True, eq=False)
class _Design:
    """The design matrix, without the intercept."""

    adapter: StatsmodelsAdapter

    def trace(
        self, columns: list[Column], table: Any, tracer: ColumnTracer | None = None
    ) -> tuple[list[Column], Any]:
        adapter, tracer, outputs = self.adapter, tracer or ColumnTracer(), []
        training_data = getattr(adapter.model.model.data, "frame", None)
        for match in filter(None, adapter._matches.values()):
            index = adapter._input_names.index(name := match["quoted"] or match["name"])
            if match["level"]:
                known = () if training_data is None else get_distinct(training_data[name])
                hint = Categories(known, rejects_unknown=bool(known))
                outputs.append(tracer.mark_categorical(columns[index], hint, adapter.name))
            elif match["function"]:
                step = FunctionTransformer(getattr(np, match["function"])).fit(np.ones((1, 1)))
                values = None if table is None else table.iloc[:, [index]].to_numpy()
                outputs += tracer.trace_step(step, [columns[index]], values)[0]
            else:
                outputs.append(columns[index])
        return outputs or columns, None if table is None else self.transform(table)

    def transform(self, table: Any) -> Any:
        if not self.adapter._has_formula:
            return table
        return self.adapter.model._transform_predict_exog(table)[0][:, ~self.adapter._is_intercept]
