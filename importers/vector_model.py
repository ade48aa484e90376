"""Lowers the models whose input is a vector of numbers: native, ONNX and PyTorch ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..models.classifier import Classifier
from ..models.features import FeatureSpace
from ..models.graph.network import FoldedNetwork, GraphNetwork
from ..models.native.base import VectorModel
from ..models.network import ColumnEncoding, Network
from ..models.response import Response
from ..runtime.arrays import Floats
from .tabular.table_space import TableSpace


@dataclass(frozen=True, eq=False)
class VectorSource:
    model: VectorModel
    space: TableSpace

    @cached_property
    def _initial_classifier(self) -> Classifier:
        return self.model.lower(self.space)

    def lower(self, space: FeatureSpace) -> Classifier:
        if space is self.space:
            classifier = self._initial_classifier
        elif space.domain is self.space.domain and space.integral is self.space.integral:
            classifier = replace(self._initial_classifier, space=space)
        else:
            classifier = self.model.lower(space)
            if self._can_reuse_network(classifier):
                classifier = replace(classifier, core=self._initial_classifier.core)
        return _cover_table_rounding(classifier, TableSpace.from_space(space))

    def _can_reuse_network(self, classifier: Classifier) -> bool:
        """A network depends on the kinds of the features, but not on their ranges."""
        space = classifier.space
        has_same_kinds = np.array_equal(space.integral, self.space.integral)
        core, initial_core = classifier.core, self._initial_classifier.core
        is_network = isinstance(core, ColumnEncoding) and type(core) is type(initial_core)
        if isinstance(core, FoldedNetwork) and isinstance(initial_core, FoldedNetwork):
            # The oracle subtracts the reused core's tolerance from that of the wider space.
            is_network = core.runtime_tolerance >= initial_core.runtime_tolerance
        return is_network and has_same_kinds and space.labels is self.space.labels


def _cover_table_rounding(classifier: Classifier, table: TableSpace) -> Classifier:
    """A changed row is stored in the table's float type, so the model runs on the rounded row."""
    core, tolerance = classifier.core, 0.0
    if not isinstance(core, Network | GraphNetwork) or table.common_width == 8:
        return classifier
    if not (feature_errors := table.get_rounding_error()).any():
        return classifier
    if isinstance(core, Network):
        error = np.zeros(core.n_columns + 1)  # the last column absorbs index -1
        error[core.value_column] = feature_errors[core.cells.feature]
        error = error[:-1]
        for layer in core.layers:
            error = error @ layer.abs_weights
        tolerance = 2 * float(error.max())
    elif (roundoff := float(np.finfo(f"f{table.common_width}").eps) / 2) > core.roundoff:
        core = replace(core, roundoff=roundoff)

    def cover_response(response: Response | None) -> Response | None:
        if response is None or response.predict is None:
            return response
        return replace(
            response,
            predict=partial(_predict_rounded, response.predict, table),
            rounding_tolerance=response.rounding_tolerance + tolerance,
        )

    return replace(
        classifier,
        core=core,
        reference_predict=partial(_predict_rounded, classifier.reference_predict, table),
        rounding_tolerance=classifier.rounding_tolerance + tolerance,
        probability=cover_response(classifier.probability),
        prediction=cover_response(classifier.prediction),
    )


def _predict_rounded(predict: Callable[[Floats], Any], space: TableSpace, points: Floats) -> Any:
    return predict(space.round_to_dtype(points))
