"""Combines the score models of an ensemble's members into one."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ...errors import UnsupportedError
from ...models.classifier import Core, require_dense_form
from ...models.decision import Argmax
from ...models.exact import ROUNDOFF
from ...models.forest import Forest
from ...models.link import IDENTITY, AffineStage, Link, get_eps, make_affine, make_perturbation
from ...models.link_sum import LinkSum
from ...models.network import Layer, Network
from ...models.product.concatenation import concatenate_cores, get_concatenation_key
from ...models.response import Response
from ...runtime.arrays import Floats
from .adapter import ScoreModel


class WeightedSum:
    """Keeps the combined core between feature spaces, so that its oracles stay warm."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._cached: tuple[Hashable, Core, Floats] | None = None

    def add_scores(
        self, models: Sequence[ScoreModel], matrices: Sequence[Floats], bias: Floats
    ) -> ScoreModel:
        """Return the argmax of `sum(scores @ matrix) + bias`."""
        core, error = self._project_scores(models, np.vstack(matrices), bias)
        relative_error = (sum(map(len, matrices)) + 8) * get_eps(_get_coarsest_dtype(models))
        error = error + relative_error * np.abs(bias)
        for model, matrix in zip(models, matrices, strict=True):
            magnitude = np.abs(model.core.bound_scores(model.space.domain)).max(axis=0)
            error = error + (model.rounding_tolerance + relative_error * magnitude) @ np.abs(matrix)
        rule, tolerance = Argmax(zero_is_positive=False), 2 * float(error.max())
        return ScoreModel(models[0].space, core, rule, tolerance, _get_coarsest_dtype(models))

    def add_responses(
        self,
        models: Sequence[ScoreModel],
        responses: Sequence[Response],
        weights: Floats,
        bias: float = 0.0,
    ) -> tuple[ScoreModel, Response]:
        """Return `weights @ responses + bias`, with one score for all affine terms together."""
        dtype, starts = (
            _get_coarsest_dtype(models),
            np.cumsum([0, *(m.core.n_outputs for m in models)]),
        )
        relative_error, identity = (len(models) + 8) * get_eps(dtype), np.eye(starts[-1])
        affine_column, columns, links = np.zeros(starts[-1]), [], []
        tolerance = relative_error * abs(bias)
        for index, (model, response) in enumerate(zip(models, responses, strict=True)):
            outputs = identity[starts[index] : starts[index + 1]]
            weighting = AffineStage(float(weights[index]), relative_error=relative_error)
            link = make_perturbation(response.rounding_tolerance).compose(response.link, weighting)
            if link.slope is None:
                if response.summands:
                    raise UnsupportedError(
                        f"{self._name} applies a nonlinear function to a member that is itself a "
                        "nonlinear ensemble, which cannot be encoded exactly; flatten the ensembles"
                    )
                columns.append(response.weights @ outputs)
                links.append(link)
                continue
            intercept, error = _linearize_link(link, model, response)
            bias, tolerance = bias + intercept, tolerance + error
            if response.summands:
                columns += list(outputs)
                links += [term.compose(make_affine(link.slope)) for term in response.summands]
            else:
                affine_column += link.slope * (response.weights @ outputs)
        has_affine_output = affine_column.any() or not links
        if has_affine_output:
            columns, links = [*columns, affine_column], [*links, IDENTITY]
        offsets = np.append(np.zeros(len(links) - 1), bias * has_affine_output)
        core, errors = self._project_scores(models, np.array(columns).T, offsets)
        summands = tuple(
            make_perturbation(e).compose(link) for e, link in zip(errors, links, strict=True)
        )
        tolerance = max(tolerance, ROUNDOFF * float(np.abs(weights).sum()))
        if not has_affine_output:
            response = Response(make_affine(1.0, bias), None, tolerance, summands=summands)
        elif len(links) > 1:
            response = Response(IDENTITY, None, tolerance, summands=summands)
        else:
            response = Response(IDENTITY, None, tolerance + float(errors[0]))
        return ScoreModel(models[0].space, core, Argmax(), tolerance, dtype), response

    def _project_scores(
        self, models: Sequence[ScoreModel], matrix: Floats, bias: Floats
    ) -> tuple[Core, Floats]:
        """Return a core with the outputs `scores @ matrix + bias`, and a bound on their error."""
        cores, region = [model.core for model in models], models[0].space.domain
        if not all(isinstance(core, Forest | Network) for core in cores):
            raise UnsupportedError(
                f"{self._name} over a tanh or logistic network cannot be encoded exactly; use "
                "activation='relu', or explain that member alone"
            )
        key = get_concatenation_key(cores, region), bias.tobytes()
        if self._cached is None or self._cached[0] != key:
            try:
                core, error = concatenate_cores(cores, region)
            except UnsupportedError as cause:
                raise UnsupportedError(f"{self._name} cannot be encoded: {cause}") from cause
            core, error = require_dense_form(core, self._name), error @ np.abs(matrix)
            if isinstance(core, Forest):
                magnitude = len(core.roots) * np.abs(core.leaf_values).max(axis=0) + np.abs(
                    core.base
                )
                error += (len(matrix) + 2) * ROUNDOFF * (magnitude @ np.abs(matrix) + np.abs(bias))
                core = replace(
                    core, leaf_values=core.leaf_values @ matrix, base=core.base @ matrix + bias
                )
            elif bias.any() or not np.array_equal(matrix, np.eye(len(matrix))):
                core = replace(core, layers=(*core.layers, Layer.from_arrays(matrix, bias, False)))
            self._cached = key, core, error
        return self._cached[1:]


def _get_coarsest_dtype(models: Sequence[ScoreModel]) -> object:
    return max((model.dtype for model in models), key=get_eps)


def _linearize_link(link: Link, model: ScoreModel, response: Response) -> tuple[float, float]:
    """Return the intercept of an affine `link`, and its largest error over the model's scores."""
    assert link.slope is not None
    low, high = model.core.bound_scores(model.space.domain)
    if response.summands:
        low, high = LinkSum(response.summands, low, high).bound(low, high)
    ends = np.array([-1.0, 1.0]) * float(np.maximum(-low, high).sum())
    errors = np.abs(np.array(link.bound(ends, ends)) - (link.slope * ends + link.intercept))
    return link.intercept, float(errors.max()) * 1.25
