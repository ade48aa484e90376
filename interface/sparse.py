"""Sparse linear explanations of any regressor."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from ..importers.tabular.black_box import BlackBox, to_finite_array
from ..models.features import Name
from ..reductions.results import Status
from ..reductions.sparse_regression.local_features import (
    LocalFeatures,
    format_conditions,
    localize_signs,
)
from ..reductions.sparse_regression.methods import FitMethod, SparseSolution
from ..reductions.sparse_regression.neighbourhood import Neighbourhood
from ..reductions.sparse_regression.quality import PathPoint, estimate_quality
from ..reductions.sparse_regression.result import SparseExplanation, SparseFit, Term
from ..reductions.sparse_regression.samples import LabelledSamples
from ..runtime.arrays import Bools, Floats
from ..runtime.clock import Deadline, validate_time_limit
from ..solvers.contract import Solver
from ..solvers.oracle import Proof

_MAX_SAMPLE_CELLS = 10**8
_MAX_PATH_LENGTH = 10
_PATH_TIME_LIMIT = 10.0


def sparse_fit(
    Z: Any,
    y: Any,
    x: Any,
    fx: float,
    k: int,
    *,
    method: str = "auto",
    solver: str | Solver = "auto",
    time_limit: float = 60.0,
) -> SparseFit:
    """Minimise `mean((Z @ w - y)**2)` with `w @ x == fx`, `-1 <= w <= 1` and `k` non-zeros at most.

    `method` is `auto`, `search`, `mip`, `iht` or `convex`; `solver` is the one that `mip` uses.
    """
    deadline = Deadline(validate_time_limit(time_limit))
    fit_method, k = FitMethod.from_options(method, solver), _check_integer("k", k, 1)
    points, outputs, anchor = map(to_finite_array, (Z, y, x), "Zyx", strict=True)
    if points.ndim != 2 or not points.size:
        raise InputError(f"Z must have one row per sample, but it has shape {points.shape}")
    m, d = points.shape
    if outputs.shape not in ((m,), (m, 1)) or anchor.shape not in ((d,), (1, d)):
        raise InputError(
            f"Z has shape {points.shape}, so y needs {m} values and x needs {d}, "
            f"but their shapes are {outputs.shape} and {anchor.shape}"
        )
    if (target := to_finite_array(fx, "fx")).size != 1:
        raise InputError(f"fx must be one number, but it has shape {target.shape}")
    samples = LabelledSamples(points, outputs.ravel(), anchor.ravel(), target.item())
    solution = fit_method.solve(samples, k, deadline)
    names = list(getattr(Z, "columns", range(d)))
    texts = format_conditions(names, samples.x)
    rule = _build_result_fields(solution, names, texts, samples.x, fit_method, deadline)
    return SparseFit(**rule, k=k, samples=m, prediction=samples.fx)


def sparse_explanation(
    model: Any,
    x: Any,
    data: Any = None,
    *,
    k: int = 7,
    samples: int = 1000,
    sigma: float = 1.0,
    method: str = "auto",
    solver: str | Solver = "auto",
    seed: int = 0,
    time_limit: float = 60.0,
    baseline: bool | None = None,
    threshold: float | None = None,
) -> SparseExplanation:
    """Explain a model's output at `x` by at most `k` weighted conditions that add up to it.

    `model` is a regressor or a function of a batch of rows. With `data`, a table of inputs, its
    columns are binned; without, `x` is in {-1, +1}^d. A larger `sigma` keeps samples closer to `x`.
    `baseline` says whether the rule also has a constant; by default it has one if there is `data`.
    A classifier is explained by the probability of the class that `predict` or `threshold` gives.
    """
    return SparseExplainer(model, data, threshold=threshold).explain(
        x, k=k, samples=samples, sigma=sigma, method=method, solver=solver, seed=seed,
        time_limit=time_limit, baseline=baseline,
    )  # fmt: skip


class SparseExplainer:
    """A model and a table, binned once, for explaining many rows."""

    def __init__(self, model: Any, data: Any = None, *, threshold: float | None = None) -> None:
        self._model = BlackBox(model, threshold)
        self._table = None
        if data is not None:
            from ..reductions.sparse_regression.binned_table import BinnedTable

            self._table = BinnedTable(data, self._model)

    def explain(
        self,
        x: Any,
        *,
        k: int = 7,
        samples: int = 1000,
        sigma: float = 1.0,
        method: str = "auto",
        solver: str | Solver = "auto",
        seed: int = 0,
        time_limit: float = 60.0,
        baseline: bool | None = None,
    ) -> SparseExplanation:
        """Explain one row. The arguments are those of `sparse_explanation`."""
        deadline = Deadline(validate_time_limit(time_limit))
        fit_method = FitMethod.from_options(method, solver)
        k, seed = _check_integer("k", k, 1), _check_integer("seed", seed, 0)
        requested_count = _check_integer("samples", samples, 1)
        if isinstance(sigma, bool) or not isinstance(sigma, Real) or not 0 <= float(sigma) < np.inf:
            raise InputError(f"sigma must be a finite number, at least 0, not {sigma!r}")
        sigma = float(sigma)
        features = self._table.localize(x) if self._table else localize_signs(x, self._model)
        names, texts, signs, varying, _ = features
        if requested_count * len(names) > _MAX_SAMPLE_CELLS:
            raise UnsupportedError(f"samples times features can be at most {_MAX_SAMPLE_CELLS:,}")
        label = _SampleLabeller(self._model, features)
        has_baseline = self._table is not None if baseline is None else bool(baseline)
        rng = np.random.default_rng([seed, 0])
        neighbourhood = Neighbourhood.sample(
            label, len(varying), requested_count, sigma, rng, deadline, has_baseline=has_baseline
        )
        solution, shift, scale = neighbourhood.fit(k, fit_method, deadline)
        local_weights, count, fx = solution.weights, len(neighbourhood.outputs), neighbourhood.fx
        weights = np.zeros(len(names))
        weights[varying] = local_weights * signs[varying] + 0.0
        weights.flags.writeable = False
        status = solution.status if count == requested_count else Status.TIMEOUT
        solution = solution._replace(weights=weights, status=status)
        path_time_limit = min(deadline.remaining_seconds, _PATH_TIME_LIMIT)
        fresh_rng = np.random.default_rng([seed, 1])
        return SparseExplanation(
            **_build_result_fields(solution, names, texts, signs, fit_method, deadline),
            k=k,
            samples=count,
            prediction=fx,
            baseline=shift,
            output=label.output,
            scale=scale,
            sigma=sigma,
            seed=seed,
            compute_quality=lambda: estimate_quality(
                label, local_weights, fx, sigma, count, fresh_rng
            ),
            compute_path=lambda: _compute_path(
                neighbourhood, fit_method, Deadline(path_time_limit)
            ),
        )


class _SampleLabeller:
    """Labels samples with the model's output, or the probability of the first row's class."""

    def __init__(self, model: BlackBox, local_features: LocalFeatures) -> None:
        self._model, self._features = model, local_features
        self._column: int | None = None

    def __call__(self, flips: Bools, rng: np.random.Generator) -> Floats:
        rows = self._features.build_rows(flips, rng)
        outputs = self._model(rows)
        if self._column is None:
            self._column = self._model.find_explained_output(rows, outputs)
        return outputs[:, self._column].copy()

    @property
    def output(self) -> str:
        classes = self._model.classes
        return "prediction" if classes is None else f"class {classes[self._column]} probability"


def _compute_path(
    neighbourhood: Neighbourhood, method: FitMethod, deadline: Deadline
) -> tuple[PathPoint, ...]:
    method = FitMethod("search") if method.name == "mip" else method  # faster, same optima
    fits = {
        k: neighbourhood.fit(k, method, deadline).solution for k in range(1, _MAX_PATH_LENGTH + 1)
    }
    return tuple(PathPoint(k, solution.fidelity, solution.status) for k, solution in fits.items())


def _build_result_fields(
    solution: SparseSolution,
    names: Sequence[Name],
    texts: Sequence[str],
    x: Floats,
    method: FitMethod,
    deadline: Deadline,
) -> dict[str, Any]:
    support = np.flatnonzero(solution.weights).tolist()
    terms = [Term(names[i], texts[i], float(solution.weights[i] * x[i])) for i in support]
    return solution._asdict() | {
        "features": tuple(term.feature for term in terms),
        "terms": tuple(sorted(terms, key=lambda term: -abs(term.weight))),
        "method": method.name,
        "solver": method.solver_name,
        "proof": Proof.TOLERANCE,
        "seconds": deadline.elapsed,
    }


def _check_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number, at least {minimum}, not {value!r}")
    return int(value)
