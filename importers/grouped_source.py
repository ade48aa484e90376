"""Lowers an imported model over a feature space that may have one-hot groups."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..errors import UnsupportedError
from ..models.classifier import Classifier, Core, ModelSource
from ..models.features import FeatureSpace
from ..models.forest import Forest
from ..models.grouping import Grouping, group_core
from ..runtime.arrays import Floats
from .tabular.groups import GroupedSpace

_MAX_CACHED_CORES = 8


@dataclass(frozen=True, eq=False)
class GroupedSource:
    source: ModelSource
    """The model over its own columns."""
    space: FeatureSpace
    _cores: dict[Hashable, Core] = field(default_factory=dict, init=False, repr=False)

    def lower(self, space: FeatureSpace) -> Classifier:
        classifier = self.source.lower(space.ungrouped)
        if not isinstance(space, GroupedSpace):
            return classifier
        if not supports_groups(classifier.core):
            raise UnsupportedError(
                "one-hot groups cannot be encoded for a decision diagram that shares nodes; "
                "pass groups=None"
            )
        grouping = space.grouping
        key = (
            classifier.core,
            *(a.tobytes() for a in (grouping.feature, grouping.code, grouping.sizes)),
        )
        if key not in self._cores:
            if len(self._cores) > _MAX_CACHED_CORES:  # the first is for the data's own space
                del self._cores[list(self._cores)[1]]
            self._cores[key] = group_core(classifier.core, grouping)
        probability, prediction = (
            replace(response, predict=partial(_call_expanded, response.predict, grouping))
            if response and response.predict
            else response
            for response in (classifier.probability, classifier.prediction)
        )
        return replace(
            classifier,
            space=space,
            core=self._cores[key],
            reference_predict=partial(_call_expanded, classifier.reference_predict, grouping),
            probability=probability,
            prediction=prediction,
        )


def supports_groups(core: Core) -> bool:
    """A diagram that shares nodes must test each feature once per path, which a group breaks."""
    return not (isinstance(core, Forest) and core.shares_nodes)


def _call_expanded(function: Callable[[Floats], Any], grouping: Grouping, points: Floats) -> Any:
    return function(grouping.expand_points(points))
